"""Slurm's short form for lists of names: gpu[01-04,7],login1."""

import re
from collections.abc import Iterator
from itertools import product

from gpuwarden.base.text import quoted

MAX_NAMES = 100_000
LONGEST_NAME = 256
LONGEST_LIST = 2**20

_ITEM = re.compile(r"(?:[^\[\],\s]++|\[[^\[\]]*+\])++")
_RANGE = re.compile(r"([0-9]{1,10})(?:-([0-9]{1,10}))?")


class TooLongError(ValueError):
    pass


def expand(text: str, most: int = MAX_NAMES) -> list[str]:
    """The names in the order in which they are written. Raises ValueError."""
    if len(text) > LONGEST_LIST:
        raise TooLongError(f"the list {quoted(text)} is longer than 1 MiB")
    if _ITEM.sub("", text).replace(",", "").strip():
        raise ValueError(f"the brackets of {quoted(text)} do not pair up")
    names: list[str] = []
    for item in _ITEM.finditer(text):
        if len(names) == most:
            raise TooLongError(f"{quoted(item[0])} makes the list too long")
        names += map("".join, product(*_choices(item[0], most - len(names))))
    return names


def _choices(item: str, room: int) -> Iterator[list[str]]:
    length = 0
    for position, part in enumerate(re.split(r"[\[\]]", item)):
        choices = numbers(part, room) if position % 2 else [part]
        room //= len(choices)
        length += max(map(len, choices))
        if length > LONGEST_NAME:
            raise TooLongError(f"{quoted(item)} has a name of over {LONGEST_NAME} characters")
        yield choices


def numbers(text: str, most: int) -> list[str]:
    """Expands "01-03,7", keeping the zeros. Raises ValueError."""
    found: list[str] = []
    for part in text.split(",", most):
        if len(found) == most:
            raise TooLongError(f"{quoted(text)} makes the list too long")
        span = _RANGE.fullmatch(part)
        if not span or int(span[2] or span[1]) < int(span[1]):
            raise ValueError(f"{quoted(part)} is no number or range")
        members = range(int(span[1]), int(span[2] or span[1]) + 1)
        if len(found) + len(members) > most:
            raise TooLongError(f"{quoted(text)} makes the list too long")
        found += (str(member).zfill(len(span[1])) for member in members)
    return found
