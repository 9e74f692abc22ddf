"""The report on who leaves the most GPU-hours idle.

It reads the teams' counters where they exist. Elsewhere it has the server add up the scrapes.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from msgspec import Struct

from gpuwarden.base.durations import format_duration
from gpuwarden.base.errors import InputError
from gpuwarden.reports.idle_queries import Queries, queries
from gpuwarden.reports.period import Period, format_time, hours
from gpuwarden.reports.promql import JOB_FILES, KUBELET, SLURM, OwnerSelection, owner_label
from gpuwarden.reports.server import PrometheusClient, Series, in_parts
from gpuwarden.reports.team_counters import (
    TEAMS,
    CounterKey,
    NodeKey,
    can_select,
    on_nodes,
    read_growth,
)
from gpuwarden.reports.uncounted import uncounted_nodes

# Multiples of the agent's usual interval, so that every step has equally many readings.
_STEPS = (5, 10, 15, 30, 60, 120, 300)
_ENOUGH_STEPS = 200
_STEPS_AT_ONCE = 144
_MAX_STEPS = 1_000_000

_Sums = dict[tuple[str, ...], float]

# Labels and sources. Each reads only one scheduler, so that a Slurm job inside a pod counts once.
GROUPINGS = {
    "job": (("job_id", "user"), (SLURM, JOB_FILES)),
    **TEAMS,
    "pod": (("namespace", "pod"), (KUBELET,)),
}


class _Seconds(NamedTuple):
    """GPU-seconds by owner."""

    held: _Sums
    measured: _Sums
    idle: _Sums


class IdleOwner(Struct):
    """One owner's held and idle GPU-hours. None means unknown."""

    owner: dict[str, str | None]
    gpu_hours: float
    idle_gpu_hours: float | None
    unmeasured_gpu_hours: float
    idle_ratio: float | None


class IdleReport(Struct):
    """The output of `report idle`. The field names are the keys of its JSON."""

    report: str
    by: str
    start: str
    end: str
    step_seconds: int
    # "counters", "scrapes" or "both". Only the scrapes have steps, and give an estimate.
    method: str
    ranking: list[IdleOwner]
    unmeasured: list[IdleOwner]
    omitted: int
    warnings: list[str]


def idle_report(
    server: PrometheusClient,
    by: str,
    period: Period,
    selection: OwnerSelection,
    step: int | None,
    top: int | None,
) -> IdleReport:
    """Rank the owners by their idle GPU-hours, and keep the `top` ones. Raises InputError."""
    if step is None:
        step = max((x for x in _STEPS if x * _ENOUGH_STEPS <= period.seconds), default=_STEPS[0])
    # Subqueries are evaluated at the multiples of their step.
    steps = range(math.ceil(period.start / step) + 1, math.floor(period.end / step) + 1)
    if not steps:
        raise InputError(
            f"no whole step of {format_duration(step)} fits into the period; use a shorter --step"
        )
    if len(steps) > _MAX_STEPS:
        raise InputError(
            f"the period has over {_MAX_STEPS:,} steps of {format_duration(step)}; "
            "use a longer --step or a shorter period"
        )
    covered = Period((steps[0] - 1) * step, steps[-1] * step)
    labels, sources = GROUPINGS[by]
    held, measured, idle = seconds = _Seconds(*(defaultdict(float) for _ in range(3)))
    has_counters, parts = False, [(selection, steps)]
    if set(labels) <= set(CounterKey._fields) and can_select(selection):
        growth = read_growth(server, covered, selection)
        for counter, amounts in growth.amounts.items():
            if counter.source in sources and amounts.held:
                key = tuple(getattr(counter, name) for name in labels)
                held[key] += amounts.held
                measured[key] += amounts.measured
                idle[key] += amounts.measured - amounts.busy
        if has_counters := bool(held):
            since = uncounted_nodes(server, covered, selection, sources, growth)
            parts = list(_before_counters(selection, since, step, steps))
    progress = _Progress(server, len(sources) * sum(len(part) for _, part in parts))
    for source in sources:
        for chosen, part in parts:
            _add_scrapes(progress, queries(source, chosen, step), labels, step, part, seconds)
    if not held:
        other = "job" if KUBELET in sources else "namespace"
        raise InputError(
            f"{server.url} knows no {by} that held a GPU from {covered}; "
            f"check --since, or try --by {other}"
        )
    rows = [
        _idle_owner(dict(zip(labels, key, strict=True)), held[key], measured[key], idle.get(key))
        for key in sorted(held, key=lambda key: (-held[key], key))
    ]
    ranking = [each for each in rows if each.idle_gpu_hours is not None]
    ranking.sort(key=lambda each: -(each.idle_gpu_hours or 0))
    unmeasured = [each for each in rows if each.idle_gpu_hours is None]
    return IdleReport(
        report="idle",
        by=by,
        start=format_time(covered.start),
        end=format_time(covered.end),
        step_seconds=step,
        method=("both" if parts else "counters") if has_counters else "scrapes",
        ranking=ranking[:top],
        unmeasured=unmeasured[:top],
        omitted=len(rows) - len(ranking[:top]) - len(unmeasured[:top]),
        warnings=server.warnings,
    )


def _before_counters(
    selection: OwnerSelection, since: Mapping[NodeKey, float], step: int, steps: range
) -> Iterator[tuple[OwnerSelection, range]]:
    """Divide the steps so that in each part, the same nodes have no counters yet."""
    stops = {node: int(min(time / step + 1, steps.stop)) for node, time in since.items()}
    first = steps.start
    for stop in sorted(set(stops.values())):
        if stop > first:
            nodes = (node for node, its in stops.items() if its >= stop)
            yield on_nodes(selection, nodes), range(first, stop)
            first = stop


class _Progress:
    """Counts the steps that the server has added up."""

    def __init__(self, server: PrometheusClient, steps: int) -> None:
        self.server = server
        self._done, self._total = 0, steps * len(Queries._fields)

    def advance(self, steps: int) -> None:
        self._done += steps
        self.server.progress("Adding up the scrapes", self._done, self._total)


def _add_scrapes(
    progress: _Progress,
    asked: Queries,
    labels: tuple[str, ...],
    step: int,
    steps: range,
    seconds: _Seconds,
) -> None:
    """Add the values of the three queries at all steps to `seconds`."""
    names = list(map(owner_label, labels))

    def add(query: str, sums: _Sums) -> bool:
        def ask(first: int, last: int) -> list[Series]:
            subquery = f"[{(last - first + 1) * step}s:{step}s]"
            total = f"sum_over_time(sum by ({', '.join(names)}) ({query}){subquery})"
            # Between two steps, where Prometheus 2 and 3 agree on which ones a range includes.
            found = progress.server.at(total, last * step + 0.5)
            progress.advance(last - first + 1)
            return found

        found = False
        for each in in_parts(ask, steps[0], steps[-1], _STEPS_AT_ONCE):
            for _, value in each.points:
                sums[tuple(each.labels.get(name, "") for name in names)] += value
                found = True
        return found

    if add(asked.held, seconds.held):
        add(asked.measured, seconds.measured)
        add(asked.idle, seconds.idle)
    else:
        progress.advance(2 * len(steps))


def _idle_owner(
    labels: dict[str, str], held: float, measured: float, idle: float | None
) -> IdleOwner:
    ratio = min(1.0, max(0.0, idle / measured)) if measured and idle is not None else None
    # Readings and scrapes are out of step, so a little more may be measured than was held.
    measured = 0.0 if ratio is None else min(measured, held)
    return IdleOwner(
        owner={name: text or None for name, text in labels.items()},
        gpu_hours=hours(held),
        idle_gpu_hours=None if ratio is None else hours(ratio * measured),
        unmeasured_gpu_hours=hours(held - measured),
        idle_ratio=None if ratio is None else round(ratio, 4),
    )
