"""Times and durations, as they are typed and as they are printed."""

import re
from datetime import UTC, datetime
from typing import NamedTuple

from gpuwarden.base.errors import InputError
from gpuwarden.base.text import quoted

_SECONDS = {"w": 604_800, "d": 86_400, "h": 3600, "m": 60, "s": 1}
_PART = re.compile(r"([0-9]{1,12})([wdhms])")


class Period(NamedTuple):
    start: float
    end: float

    @property
    def seconds(self) -> float:
        return self.end - self.start

    def __str__(self) -> str:
        return f"{stamp(self.start)} to {stamp(self.end)}"


def parse_period(since: str, until: str | None, now: float) -> Period:
    """A duration counts back from now for `until`, and from the end for `since`."""
    end = min(now, _moment("--until", until, now)) if until else now
    start = _moment("--since", since, end)
    if not 0 <= start < end:
        raise InputError("--since must lie after 1970, in the past and before --until; correct it")
    return Period(start, end)


def parse_duration(text: str) -> int | None:
    if _PART.sub("", text) or not text:
        return None
    return sum(int(number) * _SECONDS[unit] for number, unit in _PART.findall(text))


def stamp(time: float) -> str:
    return datetime.fromtimestamp(time, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def spell(seconds: float) -> str:
    """In its two largest units, such as 2d3h."""
    left, parts = round(seconds), list[str]()
    for unit in "dhms":
        number, left = divmod(left, _SECONDS[unit])
        if number or parts:
            parts.append(f"{number}{unit}" if number else "")
    return "".join(parts[:2]) or "0s"


def _moment(flag: str, text: str, origin: float) -> float:
    if (seconds := parse_duration(text)) is not None:
        return origin - seconds
    try:
        moment = datetime.fromisoformat(text)
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    except ValueError as error:
        raise InputError(
            f"{flag}: {quoted(text)} is no time; "
            "write 90m, 7d, 2026-03-01 or 2026-03-01T14:00+01:00"
        ) from error
