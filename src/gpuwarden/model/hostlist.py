"""Slurm's short form for lists of names: gpu[01-04,7],login1."""

import re
from itertools import product

MOST_NAMES = 100_000

_ITEM = re.compile(r"(?:[^\[\],\s]|\[[^\[\]]*\])+")
_RANGE = re.compile(r"([0-9]{1,10})(?:-([0-9]{1,10}))?")


def expand(text: str) -> list[str]:
    """The names in the order in which they are written. Raises ValueError."""
    if _ITEM.sub("", text).replace(",", "").strip():
        raise ValueError(f"the brackets of {text[:80]!r} do not pair up")
    names: list[str] = []
    for item in _ITEM.findall(text):
        room, choices = MOST_NAMES - len(names), []
        for position, part in enumerate(re.split(r"[\[\]]", item)):
            choices.append(numbers(part, room) if position % 2 else [part])
            room //= len(choices[-1])
        names += map("".join, product(*choices))
    return names


def numbers(text: str, most: int = MOST_NAMES) -> list[str]:
    """Expands "01-03,7", keeping the zeros. Raises ValueError."""
    found: list[str] = []
    for part in text.split(","):
        span = _RANGE.fullmatch(part)
        if not span or int(span[2] or span[1]) < int(span[1]):
            raise ValueError(f"{part[:80]!r} is no number or range")
        members = range(int(span[1]), int(span[2] or span[1]) + 1)
        if len(found) + len(members) > most:
            raise ValueError(f"{text[:80]!r} makes the list too long")
        found += (str(member).zfill(len(span[1])) for member in members)
    return found
