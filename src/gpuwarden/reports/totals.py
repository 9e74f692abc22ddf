"""Reads the totals that agents with --owner-totals count for each owner, run and node."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from gpuwarden.reports import search
from gpuwarden.reports.period import Period
from gpuwarden.reports.promql import LONGEST_GAP, SLURM, one_of
from gpuwarden.reports.server import PrometheusClient, Series
from gpuwarden.reports.subjects import Member, Subject, member_of

_START = "gpuwarden_owner_start_timestamp_seconds"
_END = "gpuwarden_owner_end_timestamp_seconds"
_HELD = "gpuwarden_owner_gpu_seconds_total"
_MEASURED = "gpuwarden_owner_measured_gpu_seconds_total"
_BUSY = "gpuwarden_owner_busy_gpu_seconds_total"
_ENERGY = "gpuwarden_owner_energy_joules_total"
_MEMORY = "gpuwarden_owner_peak_memory_bytes"
_FAMILIES = one_of("__name__", (_START, _END, _HELD, _MEASURED, _BUSY, _ENERGY, _MEMORY))
# Stands for the energy's series with the label `estimate`.
_ESTIMATED_ENERGY = "estimate"
# How long the agent serves an owner's totals after its end.
_KEPT = 600
# A period that ended this recently means "until now".
_JUST_NOW = 5


class NodeTotals(NamedTuple):
    """What one run of an owner used on one node. None means unmeasured."""

    labels: Mapping[str, str]
    # Without `has_ended`, this ends at the last scrape.
    period: Period
    has_ended: bool
    is_running: bool
    gpu_seconds: float | None
    measured_gpu_seconds: float
    activity: float | None
    joules: float | None
    energy_is_estimate: bool
    peak_memory: float | None

    @property
    def place(self) -> tuple[Member, str]:
        return member_of(self.labels), self.labels.get("node_name", "")

    @property
    def run(self) -> int:
        text = self.labels.get("run", "")
        return int(text) if text.isdecimal() else 0

    @property
    def is_complete(self) -> bool:
        """False if the owner's end was never scraped, so that it may have used more."""
        return self.has_ended or self.is_running


class _Sample(NamedTuple):
    """The values of one owner's series from one target."""

    labels: Mapping[str, str]
    # Unless `is_raw`, the end of the hour whose last values these are.
    time: float
    is_raw: bool
    values: dict[str, float]

    @property
    def recency(self) -> tuple[float, ...]:
        """Order the samples. The agent's pod may have been replaced within an hour."""
        progress = _END in self.values, self.values.get(_HELD, 0)
        return search.hour_of(self.time), self.is_raw, self.time, *progress


def find(
    server: PrometheusClient, subject: Subject, period: Period
) -> tuple[list[NodeTotals], list[NodeTotals]]:
    """Return the totals that lie within the period, and those that reach beyond it."""
    if "container" in subject.owners.pod_labels:
        return [], []  # totals are those of whole pods
    now = time.time()
    ends_now = now - period.end < _JUST_NOW
    # An owner that ended just before the period did is scraped for the last time after it.
    bounds = Period(period.start, period.end if ends_now else min(now, period.end + _KEPT))
    within, cut = [], []
    for each in _distinct(_last_samples(server, subject, bounds), bounds.end):
        start, end = each.period
        if start >= period.start and (ends_now or end <= period.end):
            within.append(each)
        elif end > period.start and start < period.end:
            cut.append(each)
    return within, cut


def _last_samples(server: PrometheusClient, subject: Subject, bounds: Period) -> list[_Sample]:
    """Fetch one sample an hour, and raw ones only where that says too little."""
    families = subject.owners.where(_FAMILIES)
    owners, found = search.scan(server, families, "", "last_over_time({}{})", bounds)
    if not found:
        return []

    def raw(periods: Sequence[Period]) -> Iterator[_Sample]:
        for done, each in enumerate(periods):
            server.progress("Reading totals", done, len(periods))
            series = [x for s in owners.selectors("") for x in server.samples(s, *each)]
            yield from _samples(series, is_raw=True)

    def hours(times: Iterable[float]) -> list[Period]:
        return [search.hour_within(x, bounds) for x in sorted(set(map(search.hour_of, times)))]

    def reused(window: str) -> str:
        changes = subject.owners.query(_START, lambda each: f"changes({each}{window})")
        return f"count({changes} > 0)"

    latest = _latest(_samples(found, is_raw=False))
    # Pods of one name that follow each other can share their series.
    crowded = [time for each in search.hourly(server, reused, bounds) for time, _ in each.points]
    recent = Period(max(bounds.start, bounds.end - LONGEST_GAP), bounds.end)
    latest = _latest([*latest, *raw([*hours(crowded), recent])])
    unended = [each.time for each in latest if _END not in each.values and not each.is_raw]
    return _latest([*latest, *raw(hours(unended))])


def _samples(found: Iterable[Series], *, is_raw: bool) -> Iterator[_Sample]:
    by_target: dict[frozenset[tuple[str, str]], dict[float, dict[str, float]]]
    by_target = defaultdict(lambda: defaultdict(dict))
    for labels, points in found:
        name = labels.pop("__name__", "")
        if name == _ENERGY and labels.pop("estimate", "") == "true":
            name = _ESTIMATED_ENERGY
        by_time = by_target[frozenset(labels.items())]
        for moment, value in points:
            by_time[moment][name] = value
    for pairs, by_time in by_target.items():
        labels = dict(pairs)
        yield from (_Sample(labels, at, is_raw, x) for at, x in by_time.items() if _START in x)


def _latest(samples: Iterable[_Sample]) -> list[_Sample]:
    """Keep the last sample for each owner, run, node and start, whatever target it came from."""
    names = ("source", "cluster", "job_id", "pod_uid", "run", "node_name")
    latest: dict[tuple[object, ...], _Sample] = {}
    for each in samples:
        key = *map(each.labels.get, names), each.values[_START]
        if key not in latest or latest[key].recency < each.recency:
            latest[key] = each
    return list(latest.values())


def _distinct(samples: Sequence[_Sample], horizon: float) -> Iterator[NodeTotals]:
    """Leave out totals that count the time of others again, such as a Slurm job's job file."""
    kept: dict[tuple[Member, str, int], list[NodeTotals]] = defaultdict(list)
    best_first = sorted(samples, key=lambda x: (x.labels.get("source") == SLURM, x.recency))[::-1]
    for each in (_totals(sample, horizon) for sample in best_first):
        others = kept[*each.place, each.run]
        if not any(_repeats(each, other) for other in others):
            others.append(each)
            yield each


def _repeats(a: NodeTotals, b: NodeTotals) -> bool:
    if len({each.labels.get("pod_uid") for each in (a, b)} - {None}) > 1:
        return False
    overlap = min(a.period.end, b.period.end) - max(a.period.start, b.period.start)
    shorter = min(a.period.seconds, b.period.seconds)
    return a.period.start == b.period.start or overlap > shorter / 2


def _totals(sample: _Sample, horizon: float) -> NodeTotals:
    values = sample.values
    start, measured, busy = values[_START], values.get(_MEASURED, 0), values.get(_BUSY)
    return NodeTotals(
        labels=sample.labels,
        period=Period(start, max(start, values.get(_END, sample.time))),
        has_ended=_END in values,
        is_running=_END not in values and horizon - sample.time <= LONGEST_GAP,
        gpu_seconds=values.get(_HELD),
        measured_gpu_seconds=measured,
        activity=min(1.0, busy / measured) if measured and busy is not None else None,
        joules=values.get(_ESTIMATED_ENERGY, values.get(_ENERGY)),
        energy_is_estimate=_ESTIMATED_ENERGY in values,
        peak_memory=values.get(_MEMORY),
    )
