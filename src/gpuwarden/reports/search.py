"""Finds when and where a job or pod held devices, and which samples are worth fetching."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple

from gpuwarden.reports import promql
from gpuwarden.reports.period import HOUR, Period
from gpuwarden.reports.promql import DEVICE, OwnerSelection, one_of, select
from gpuwarden.reports.server import PrometheusClient, Series
from gpuwarden.reports.subjects import Member, Subject, member_of

_CELL = 600
# Neighbouring cells overlap, so that no change can hide on the line between them.
_CELL_WITH_OVERLAP = 780
# A quiet cell has a scrape in every minute, so this much beside a skip holds one.
_MARGIN = 60
_SHORTEST_SKIP = 300
# With fewer readings in a cell, a skip could begin before the subject's first.
_FEWEST_READINGS = 5
_GPUS_AT_ONCE = 32


class Sighting(NamedTuple):
    """An hour in which scrapes listed an owner on a GPU."""

    member: Member
    node_name: str
    uuid: str
    # When the hour ends.
    hour: int
    samples: int


class Batch(NamedTuple):
    """GPUs that are fetched together, and the stretches in which any of them was held."""

    uuids: list[str]
    stretches: list[Period]

    @property
    def matcher(self) -> str:
        return one_of("UUID", self.uuids)


def sightings(
    server: PrometheusClient, subject: Subject, period: Period
) -> tuple[Subject, list[Sighting]]:
    """Count the owners' samples in each hour, so that even the shortest job is found.

    The subject comes back without the selectors that match nothing.
    """
    query = "sum by (cluster, job_id, node_name, UUID) (count_over_time({}{}))"
    owners, found = scan(server, subject.owners, promql.OWNER, query, period)
    return subject._replace(owners=owners), [
        Sighting(member_of(x), x.get("node_name", ""), x.get("UUID", ""), hour_of(time), int(count))
        for x, points in found
        for time, count in points
    ]


def scan(
    server: PrometheusClient, owners: OwnerSelection, name: str, query: str, period: Period
) -> tuple[OwnerSelection, list[Series]]:
    """Evaluate a query hourly. Its two {} take a selector and a range.

    Also return the choices of `owners` that gave a result, which saves later queries.
    """
    choices, found = [], []
    for done, choice in enumerate(owners.choices):
        server.progress("Searching", done, len(owners.choices))
        if series := hourly(server, partial(query.format, select(name, *choice)), period):
            choices.append(choice)
            found += series
    return OwnerSelection(tuple(choices)), found


def hourly(server: PrometheusClient, query: Callable[[str], str], period: Period) -> list[Series]:
    """Evaluate a query over each hour of the period. It is given the range, such as [3600s]."""
    found = server.every(HOUR, query(f"[{HOUR}s]"), period.start, period.end)
    if rest := period.end % HOUR:
        found += server.at(query(f"[{math.ceil(rest)}s]"), period.end)
    return found


def hour_of(time: float) -> int:
    """Return the end of the hour that a time lies in."""
    return math.ceil(time / HOUR) * HOUR


def hour_within(end: int, bounds: Period) -> Period:
    return _within(Period(end - HOUR, end), bounds)


def lifetime(
    server: PrometheusClient, subject: Subject, seen: Sequence[Sighting], period: Period
) -> Period | None:
    """Return the time from the subject's first scrape to its last, if it had any."""

    def span(hour: int) -> Period | None:
        times = [
            time
            for owner in subject.owners.selectors(promql.OWNER)
            for each in server.samples(owner, *hour_within(hour, period))
            for time, _ in each.points
        ]
        return Period(min(times), max(times)) if times else None

    hours = sorted({each.hour for each in seen})
    first = next(filter(None, map(span, hours)), None)
    last = first and next(filter(None, map(span, reversed(hours))), None)
    return Period(first.start, last.end) if first and last else None


def batches(seen: Sequence[Sighting], lifetime: Period, period: Period) -> list[Batch]:
    """Group the GPUs. Each stretch includes the scrape after it, which shows how a hold ended."""
    hours: dict[str, set[int]] = defaultdict(set)
    for each in sorted(seen, key=lambda each: each.node_name):
        hours[each.uuid].add(each.hour)
    gpus, found = list(hours), []
    for offset in range(0, len(gpus), _GPUS_AT_ONCE):
        uuids = gpus[offset : offset + _GPUS_AT_ONCE]
        ends = (end for uuid in uuids for end in hours[uuid])
        held = (_within(each, lifetime) for each in _joined(ends, HOUR))
        stretches = [Period(a, min(b + promql.LONGEST_GAP, period.end)) for a, b in held if a <= b]
        found.append(Batch(uuids, stretches))
    return found


def skips(
    server: PrometheusClient,
    subject: Subject,
    batch: Batch,
    stretch: Period,
    edges: Sequence[float],
) -> Iterator[Period]:
    """Yield the periods between `edges` in which nothing changed, so that their ends suffice."""
    query = _quiet(subject, batch)
    found = server.every(_CELL, query, stretch.start + _CELL_WITH_OVERLAP, stretch.end)
    for quiet in _joined((round(time) for each in found for time, _ in each.points), _CELL):
        cuts = [quiet.start, *(each for each in edges if quiet.start < each < quiet.end), quiet.end]
        for start, end in pairwise(cuts):
            if end - start >= _SHORTEST_SKIP:
                yield Period(math.ceil(start) + _MARGIN, math.floor(end) - _MARGIN)


def _quiet(subject: Subject, batch: Batch) -> str:
    window = f"[{_CELL_WITH_OVERLAP}s]"

    def over(function: str, name: str, *matchers: str) -> str:
        return f"{function}({select(name, batch.matcher, *matchers)}{window})"

    def count_owners(name: str, window: str) -> str:
        owners = subject.owners.where(batch.matcher)
        return owners.query(name, lambda each: f"count_over_time({each}{window})")

    listings = count_owners(promql.OWNER, window)
    sizes = over("count_over_time", promql.SIZE)
    minutes = f"count_over_time({count_owners(promql.OWNER, '[1m]')}[{_CELL_WITH_OVERLAP - 1}s:1m])"
    changes = (
        f"max by ({DEVICE}) ({listings}) unless max by ({DEVICE}) ({listings})"
        f" == max by ({DEVICE}) ({sizes})",
        f"{minutes} < {_CELL_WITH_OVERLAP // 60}",
        count_owners(promql.OWNER_SHARE, window),
        over("count_over_time", promql.PROFILING, 'state="warming"'),
        f"{over('count_over_time', promql.BUSY)} != {sizes}",
        f"{over('count_over_time', promql.ISSUE)} != ignoring (reason, action) group_left {sizes}",
        f"{over('resets', promql.BUSY)} > 0",
        f"{over('changes', promql.SIZE)} > 0",
        f"{over('changes', promql.READ_AT)} < {_FEWEST_READINGS}",
    )
    any_change = " or ".join(f"({each})" for each in changes)
    return (
        f"count({listings}) unless count(({any_change}) and on ({DEVICE}) {listings})"
        f" unless count({over('resets', promql.ENERGY)} > 0)"
        f" unless count({over('resets', promql.THROTTLED)} > 0)"
    )


def _joined(ends: Iterable[int], width: int) -> list[Period]:
    periods: list[Period] = []
    for end in sorted(set(ends)):
        start = periods.pop().start if periods and periods[-1].end == end - width else end - width
        periods.append(Period(start, end))
    return periods


def _within(period: Period, bounds: Period) -> Period:
    return Period(max(period.start, bounds.start), min(period.end, bounds.end))
