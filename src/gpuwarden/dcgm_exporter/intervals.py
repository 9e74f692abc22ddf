"""Gives each counter its own interval, from the YAML file's entries, overrides and watch groups."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from gpuwarden.agent.options import LONGEST_INTERVAL, SHORTEST_INTERVAL
from gpuwarden.base.errors import InputError
from gpuwarden.base.patterns import Matcher, Pattern
from gpuwarden.dcgm_exporter.flags import FlagValue
from gpuwarden.dcgm_exporter.series.derived import HEALTH_STATUS
from gpuwarden.model.counters import Counter

# The health watches look for growth within a minute, so that must hold two readings.
_LONGEST_PERIODS = {HEALTH_STATUS: 30.0}


class Group(NamedTuple):
    """The fields whose names match one of the patterns, and their interval in milliseconds."""

    patterns: tuple[Pattern, ...]
    interval: FlagValue


def seconds_of(interval: FlagValue, warnings: list[str]) -> float:
    """Give the nearest interval that the agent can keep, and add a warning if that differs."""
    asked = interval.milliseconds / 1000
    seconds = min(max(asked, SHORTEST_INTERVAL), LONGEST_INTERVAL)
    if seconds != asked:
        warnings.append(f"{interval.origin} is out of range, so the interval is {seconds:g} s")
    return seconds


def with_periods(
    counters: Sequence[Counter], usual: float, groups: Iterable[Group], warnings: list[str]
) -> list[Counter]:
    """Give each counter the shortest interval of its groups, or else the usual one."""
    periods: dict[str, float] = {}
    for patterns, interval in groups:
        names = list(filter(Matcher(patterns).matches, (each.name for each in counters)))
        seconds = seconds_of(interval, warnings)
        periods |= {name: min(seconds, periods.get(name, seconds)) for name in names}
        if counters and not names:
            warnings.append(f"{interval.origin} applies to no field; correct the names to match")
    return [replace(each, period=periods.get(each.name, usual)) for each in counters]


def merged(counters: Iterable[Counter], interval: float) -> list[Counter]:
    """Keep one counter of each name, with its shortest period. Raises InputError."""
    by_name: dict[str, Counter] = {}
    for each in counters:
        first = by_name.setdefault(each.name, each)
        if first.kind is not each.kind:
            raise InputError(
                f"two entries under metrics give {each.name} different types; keep one of them"
            )
        period = min(first.period, each.period, _LONGEST_PERIODS.get(each.name, LONGEST_INTERVAL))
        by_name[each.name] = replace(first, period=period if period > interval else 0)
    return list(by_name.values())
