"""Reads Slurm's short form for lists of names, such as gpu[01-04,7],login1."""

import re
from collections.abc import Collection, Iterator
from itertools import accumulate, product, takewhile

from gpuwarden.base.text import quoted

MAX_NAMES = 100_000
_MAX_NAME_LENGTH = 256
_MAX_LIST_LENGTH = 2**20

_PAIRED = re.compile(r"(?:[^\[\]]++|\[[^\[\]]*+\])*+")
_ITEM = re.compile(r"(?:[^\[\],\s]++|\[[^\[\]]*+\])++")
_RANGE = re.compile(r"([0-9]{1,10})(?:-([0-9]{1,10}))?")


def expand(text: str, limit: int = MAX_NAMES) -> list[str]:
    """Return the names in the order in which they are written. Raises ValueError."""
    names: list[str] = []
    for item in _items(text):
        if len(names) == limit:
            raise ValueError(f"{quoted(item)} makes the list too long")
        names += map("".join, product(*_choices(item, limit - len(names))))
    return names


def listed(text: str, names: Collection[str]) -> set[str]:
    """Return those of `names` that the list has. Raises ValueError.

    It does not expand the list, since a few short lines can stand for billions of names.
    """
    return {name for item in set(_items(text)) for name in names if _stands_for(item, name)}


def numbers(text: str, limit: int) -> list[str]:
    """Expand "01-03,7", keeping the zeros. Raises ValueError."""
    found: list[str] = []
    for part in text.split(",", limit):
        if len(found) == limit or len(found) + len((span := _range(part))[0]) > limit:
            raise ValueError(f"{quoted(text)} makes the list too long")
        found += (str(member).zfill(span[1]) for member in span[0])
    return found


def _items(text: str) -> list[str]:
    if len(text) > _MAX_LIST_LENGTH:
        raise ValueError(f"the list {quoted(text)} is longer than 1 MiB")
    if not _PAIRED.fullmatch(text):
        raise ValueError(f"the brackets of {quoted(text)} do not pair up")
    return _ITEM.findall(text)


def _range(text: str) -> tuple[range, int]:
    """Parse "01-03" into its numbers, and the width that they are padded to."""
    span = _RANGE.fullmatch(text)
    if not span or not (members := range(int(span[1]), int(span[2] or span[1]) + 1)):
        raise ValueError(f"{quoted(text)} is not a number or a range")
    return members, len(span[1])


def _choices(item: str, room: int) -> Iterator[list[str]]:
    length = 0
    for position, part in enumerate(re.split(r"[\[\]]", item)):
        choices = numbers(part, room) if position % 2 else [part]
        room //= len(choices)
        length += max(map(len, choices))
        if length > _MAX_NAME_LENGTH:
            raise ValueError(f"{quoted(item)} has a name of over {_MAX_NAME_LENGTH} characters")
        yield choices


def _stands_for(item: str, name: str) -> bool:
    prefix, bracket, rest = item.partition("[")
    if not bracket or not name.startswith(prefix):
        return item == name
    ranges, _, rest = rest.partition("]")
    spans, name = [*map(_range, set(ranges.split(",")))], name.removeprefix(prefix)
    # Two brackets may follow each other, so the number can end after any digit.
    return any(
        any(
            int(digits) in each and digits == str(int(digits)).zfill(width) for each, width in spans
        )
        and _stands_for(rest, name.removeprefix(digits))
        for digits in takewhile(str.isdecimal, accumulate(name[:10]))
    )
