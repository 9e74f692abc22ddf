"""The report on who leaves the most GPU-hours idle. The server does the sums."""

import math
from collections import defaultdict

from msgspec import Struct

from gpuwarden.base.durations import format_duration
from gpuwarden.base.errors import InputError
from gpuwarden.reports.idle_queries import queries
from gpuwarden.reports.period import Period, format_time
from gpuwarden.reports.promql import JOB_FILES, KUBELET, SLURM
from gpuwarden.reports.server import Series, Server, in_parts

# Multiples of the agent's usual interval, so that every step has equally many readings.
_STEPS = (5, 10, 15, 30, 60, 120, 300)
_ENOUGH_STEPS = 200
_STEPS_AT_ONCE = 144
_MAX_STEPS = 1_000_000

_Sums = dict[tuple[str, ...], float]


# Labels and sources. Each reads only one scheduler, so that a Slurm job inside a pod counts once.
GROUPINGS: dict[str, tuple[tuple[str, ...], tuple[str, ...]]] = {
    "job": (("job_id", "user"), (SLURM, JOB_FILES)),
    "user": (("user",), (SLURM,)),
    "account": (("account",), (SLURM,)),
    "namespace": (("namespace",), (KUBELET,)),
    "pod": (("namespace", "pod"), (KUBELET,)),
}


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
    ranking: list[IdleOwner]
    unmeasured: list[IdleOwner]
    omitted: int
    warnings: list[str]


def idle_report(
    server: Server,
    by: str,
    period: Period,
    filters: tuple[str, ...],
    step: int | None,
    top: int | None,
) -> IdleReport:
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
    held, measured, idle = (defaultdict[tuple[str, ...], float](float) for _ in range(3))
    for source in sources:
        asked = queries(source, filters, step)
        if _add_up(server, asked.held, labels, step, steps, held):
            _add_up(server, asked.measured, labels, step, steps, measured)
            _add_up(server, asked.idle, labels, step, steps, idle)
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
        ranking=ranking[:top],
        unmeasured=unmeasured[:top],
        omitted=len(rows) - len(ranking[:top]) - len(unmeasured[:top]),
        warnings=server.warnings,
    )


def _add_up(
    server: Server, query: str, labels: tuple[str, ...], step: int, steps: range, sums: _Sums
) -> bool:
    """Add the query's values at all steps to `sums`. Return whether there were any."""

    def ask(first: int, last: int) -> list[Series]:
        subquery = f"[{(last - first + 1) * step}s:{step}s]"
        total = f"sum_over_time(sum by ({', '.join(labels)}) ({query}){subquery})"
        # Between two steps, where Prometheus 2 and 3 agree on which ones a range includes.
        return server.at(total, last * step + 0.5)

    found = False
    for each in in_parts(ask, steps[0], steps[-1], _STEPS_AT_ONCE):
        for _, seconds in each.points:
            sums[tuple(each.labels.get(name, "") for name in labels)] += seconds
            found = True
    return found


def _idle_owner(
    labels: dict[str, str], held: float, measured: float, idle: float | None
) -> IdleOwner:
    ratio = min(1.0, max(0.0, idle / measured)) if measured and idle is not None else None
    # Readings and scrapes are out of step, so a little more may be measured than was held.
    measured = 0.0 if ratio is None else min(measured, held)
    return IdleOwner(
        owner={name: text or None for name, text in labels.items()},
        gpu_hours=_hours(held),
        idle_gpu_hours=None if ratio is None else _hours(ratio * measured),
        unmeasured_gpu_hours=_hours(held - measured),
        idle_ratio=None if ratio is None else round(ratio, 4),
    )


def _hours(seconds: float) -> float:
    return round(seconds / 3600, 6)
