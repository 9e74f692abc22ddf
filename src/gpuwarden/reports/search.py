"""Finds when and where a job or pod held devices, and which samples are worth fetching."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from gpuwarden.base.errors import InputError
from gpuwarden.base.text import quoted
from gpuwarden.reports import promql
from gpuwarden.reports.period import Period
from gpuwarden.reports.promql import DEVICE, JOB_FILES, KUBELET, SLURM, equal, one_of, select
from gpuwarden.reports.server import Series, Server

_HOUR = 3600
_CELL = 600
# Neighbouring cells overlap, so that no change can hide on the line between them.
_CELL_WITH_OVERLAP = 780
# A quiet cell has a scrape in every minute, so this much beside a skip holds one.
_MARGIN = 60
_SHORTEST_SKIP = 300
# With fewer readings in a cell, a skip could begin before the subject's first.
_FEWEST_READINGS = 5
_GPUS_AT_ONCE = 32


class Subject(NamedTuple):
    """The job or pod that a report is about."""

    kind: str
    name: str
    # These match only allocations, since use without an allocation is never billed.
    matchers: tuple[str, ...]
    # The labels that tell jobs or pods of the same name apart.
    identity: tuple[str, ...]
    # What the user should check if nothing is found.
    advice: str


def job(job_id: str, filters: tuple[str, ...]) -> Subject:
    if not job_id:
        raise InputError("the job id is empty; give one")
    return Subject(
        "job",
        job_id,
        (one_of("source", (SLURM, JOB_FILES)), equal("job_id", job_id), *filters),
        ("source", "user", "account", "partition", "cluster"),
        "the id (for an array task, sacct's JobIDRaw)",
    )


def pod(name: str, filters: tuple[str, ...]) -> Subject:
    namespace, _, pod = name.partition("/")
    if not namespace or not pod:
        raise InputError(f"{quoted(name)} does not name a pod; write NAMESPACE/NAME")
    return Subject(
        "pod",
        name,
        (equal("source", KUBELET), equal("namespace", namespace), equal("pod", pod), *filters),
        ("source", "pod_uid", "cluster"),
        "the name, the scrape's honor_labels",
    )


class Batch(NamedTuple):
    """GPUs that are fetched together, and the stretches in which any of them was held."""

    uuids: list[str]
    stretches: list[Period]

    @property
    def matcher(self) -> str:
        return one_of("UUID", self.uuids)


def find(server: Server, subject: Subject, period: Period) -> tuple[Period, list[Batch]] | None:
    """Return the time from the subject's first scrape to its last, and its GPUs, if it had any."""
    owner = select(promql.OWNER, *subject.matchers)
    hours: dict[str, set[int]] = defaultdict(set)
    instances: dict[str, set[str]] = defaultdict(set)
    for labels, points in _hourly(server, owner, period):
        uuid = labels.get("UUID", "")
        hours[uuid].update(math.ceil(time / _HOUR) * _HOUR for time, _ in points)
        instances[uuid].add(labels.get("instance", ""))
    held = sorted(set[int]().union(*hours.values()))
    first = next(filter(None, (_seen(server, owner, end, period) for end in held)), None)
    last = next(filter(None, (_seen(server, owner, end, period) for end in held[::-1])), None)
    if not first or not last:
        return None
    lifetime = Period(first.start, last.end)
    gpus = sorted(hours, key=lambda uuid: min(instances[uuid]))
    batches = []
    for offset in range(0, len(gpus), _GPUS_AT_ONCE):
        uuids = gpus[offset : offset + _GPUS_AT_ONCE]
        ends = (end for uuid in uuids for end in hours[uuid])
        stretches = [_within(each, lifetime) for each in _joined(ends, _HOUR)]
        batches.append(Batch(uuids, [each for each in stretches if each.seconds >= 0]))
    return lifetime, batches


def skips(
    server: Server, subject: Subject, batch: Batch, stretch: Period, edges: Sequence[float]
) -> Iterator[Period]:
    """Yield the periods between `edges` in which nothing changed, so that their ends suffice."""
    query = _quiet(subject, batch)
    found = server.every(_CELL, query, stretch.start + _CELL_WITH_OVERLAP, stretch.end)
    for quiet in _joined((round(time) for each in found for time, _ in each.points), _CELL):
        cuts = [quiet.start, *(each for each in edges if quiet.start < each < quiet.end), quiet.end]
        for start, end in pairwise(cuts):
            if end - start >= _SHORTEST_SKIP:
                yield Period(math.ceil(start) + _MARGIN, math.floor(end) - _MARGIN)


def _hourly(server: Server, owner: str, period: Period) -> list[Series]:
    """Count the owner's samples in each hour, so that even the shortest job is found."""

    def query(seconds: int) -> str:
        return f"count by (UUID, instance) (count_over_time({owner}[{seconds}s]))"

    found = server.every(_HOUR, query(_HOUR), period.start, period.end)
    if rest := period.end % _HOUR:
        found += server.at(query(math.ceil(rest)), period.end)
    return found


def _seen(server: Server, owner: str, end: int, period: Period) -> Period | None:
    found = server.samples(owner, *_within(Period(end - _HOUR, end), period))
    times = [time for each in found for time, _ in each.points]
    return Period(min(times), max(times)) if times else None


def _quiet(subject: Subject, batch: Batch) -> str:
    window = f"[{_CELL_WITH_OVERLAP}s]"

    def over(function: str, name: str, *matchers: str) -> str:
        return f"{function}({select(name, batch.matcher, *matchers)}{window})"

    listings = over("count_over_time", promql.OWNER, *subject.matchers)
    sizes = over("count_over_time", promql.SIZE)
    owner = select(promql.OWNER, batch.matcher, *subject.matchers)
    minutes = f"count_over_time(count_over_time({owner}[1m])[{_CELL_WITH_OVERLAP - 1}s:1m])"
    changes = (
        f"max by ({DEVICE}) ({listings}) unless max by ({DEVICE}) ({listings})"
        f" == max by ({DEVICE}) ({sizes})",
        f"{minutes} < {_CELL_WITH_OVERLAP // 60}",
        over("count_over_time", promql.OWNER_SHARE, *subject.matchers),
        over("count_over_time", promql.PROFILING, 'state="warming"'),
        f"{over('count_over_time', promql.BUSY)} != {sizes}",
        f"{over('resets', promql.BUSY)} > 0",
        f"{over('changes', promql.SIZE)} > 0",
        f"{over('changes', promql.READ_AT)} < {_FEWEST_READINGS}",
    )
    any_change = " or ".join(f"({each})" for each in changes)
    return (
        f"count({listings}) unless count(({any_change}) and on ({DEVICE}) {listings})"
        f" unless count({over('resets', promql.ENERGY)} > 0)"
    )


def _joined(ends: Iterable[int], width: int) -> list[Period]:
    periods: list[Period] = []
    for end in sorted(set(ends)):
        start = periods.pop().start if periods and periods[-1].end == end - width else end - width
        periods.append(Period(start, end))
    return periods


def _within(period: Period, bounds: Period) -> Period:
    return Period(max(period.start, bounds.start), min(period.end, bounds.end))
