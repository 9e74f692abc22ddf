"""Reads and prints durations such as 90s, 1.5h and 2d3h."""

import re

from gpuwarden.base.errors import InputError
from gpuwarden.base.text import quoted, without_blanks

DAY = 86_400.0
WEEK = 7 * DAY
# Go's units, and days and weeks. Go takes both the micro sign and the Greek letter.
_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "μs": 1e-6, "ms": 1e-3}
_SECONDS |= {"s": 1, "m": 60, "h": 3600, "d": DAY, "w": WEEK}
_NUMBER = r"[0-9]{1,19}(?:\.[0-9]*)?|\.[0-9]+"
_PART = re.compile(f"({_NUMBER})({'|'.join(_SECONDS)})")
_MAX_LENGTH = 50


def parse_duration(text: str, *, needs_unit: bool = False) -> float:
    """Return the seconds in a duration. Raises InputError.

    A bare number counts as seconds. With `needs_unit` it is refused unless it is 0, as in Go.
    """
    spelled = without_blanks(text.lower()).removeprefix("+")
    if len(spelled) > _MAX_LENGTH or re.search(r"(?<![0-9.])[0-9]{20}", spelled):
        raise InputError(
            f"{quoted(text)} is not a duration of up to {_MAX_LENGTH} characters and 19 digits "
            "before a point; write 500ms, 5s or 1.5h"
        )
    if re.fullmatch(_NUMBER, spelled):
        if needs_unit and spelled != "0":
            raise InputError(f"{quoted(text)} has no unit; write 500ms, 5s or 1.5h")
        spelled += "s"
    if not spelled or _PART.sub("", spelled):
        raise InputError(f"{quoted(text)} is not a duration; write 500ms, 5s or 1.5h")
    return round(sum(float(number) * _SECONDS[unit] for number, unit in _PART.findall(spelled)), 9)


def format_duration(seconds: float) -> str:
    """Print a duration in its two largest units, such as 2d3h."""
    left, parts = round(seconds), list[str]()
    for unit in "dhms":
        number, left = divmod(left, int(_SECONDS[unit]))
        if number or parts:
            parts.append(f"{number}{unit}" if number else "")
    return "".join(parts[:2]) or "0s"
