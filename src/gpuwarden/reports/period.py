"""The period that a report covers."""

import contextlib
from datetime import UTC, datetime
from typing import NamedTuple

from gpuwarden.base.durations import parse_duration
from gpuwarden.base.errors import InputError
from gpuwarden.base.text import quoted

HOUR = 3600


class Period(NamedTuple):
    """A span of time, in seconds since 1970."""

    start: float
    end: float

    @property
    def seconds(self) -> float:
        return self.end - self.start

    def __str__(self) -> str:
        return f"{format_time(self.start)} to {format_time(self.end)}"


def parse_period(since: str, until: str | None, now: float) -> Period:
    """Read the period. A duration counts back from now in `until`, and from the end in `since`."""
    end = min(now, parse_moment("--until", until, now)) if until else now
    start = parse_moment("--since", since, end)
    if not 0 <= start < end:
        raise InputError("--since must lie after 1970, in the past and before --until; correct it")
    return Period(start, end)


def format_time(time: float) -> str:
    return datetime.fromtimestamp(time, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def parse_moment(flag: str, text: str, origin: float) -> float:
    """Read a date, or a duration before `origin`. Raises InputError."""
    with contextlib.suppress(InputError):
        # A bare number may be a date, such as 20260301.
        return origin - parse_duration(text, needs_unit=True)
    try:
        moment = datetime.fromisoformat(text)
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    except ValueError as error:
        raise InputError(
            f"{flag}: {quoted(text)} is not a time; "
            "write 90m, 7d, 2026-03-01 or 2026-03-01T14:00+01:00"
        ) from error


def hours(seconds: float) -> float:
    """Convert to hours, as exact as the reports give them."""
    return round(seconds / HOUR, 6)
