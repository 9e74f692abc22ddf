"""PromQL for the GPU-seconds that owners held, and left idle, in one step.

A step runs from the last scrape before it to the last scrape in it, so that steps add up without
gap or overlap. Only scrapes in the step that list the owner count for it. Scrapers are merged by
`max` or `avg`, and never added.
"""

from typing import NamedTuple

from gpuwarden.reports import promql
from gpuwarden.reports.promql import DEVICE, LONGEST_GAP, equal, select

_OWNER_LABELS = {
    promql.SLURM: "job_id, user, account",
    promql.JOB_FILES: "job_id",
    promql.KUBELET: "namespace, pod",
}
_BY_DEVICE = f"on ({DEVICE}) group_left ()"
_BY_BOARD = "on (UUID) group_left ()"


class Queries(NamedTuple):
    """Each has a series per device and owner."""

    held: str
    measured: str
    idle: str


def queries(source: str, filters: tuple[str, ...], step: int) -> Queries:
    owner = f"{DEVICE}, {_OWNER_LABELS[source]}"
    holder = ", ".join((owner, *promql.HOLDER_LABELS))
    # A millisecond short, since Prometheus 2 includes both ends of a range.
    window = f"[{step * 1000 - 1}ms]"
    before = f"offset {step}s"

    def own(name: str) -> str:
        return select(name, equal("source", source), *filters)

    def count(selector: str) -> str:
        return f"count_over_time({selector}{window})"

    def added(name: str) -> str:
        return f"sum by ({owner}) (max by ({holder}) (sum_over_time({own(name)}{window})))"

    # By board, since a slice may have come or gone within the step.
    scrapes = f"max by (UUID) ({count(promql.INFO)})"
    seconds = (
        f"(max by (UUID) (timestamp({promql.INFO}))"
        f" - max by (UUID) (timestamp({promql.INFO} {before})) <= {step + LONGEST_GAP})"
    )
    size = f"min by ({DEVICE}) (min_over_time({promql.SIZE}{window}))"

    listed = f"max by ({owner}) ({count(own(promql.OWNER))})"
    if source == promql.JOB_FILES:
        slurm = select(promql.OWNER, equal("source", promql.SLURM))
        listed = f"({listed} unless on ({DEVICE}) {count(slurm)})"
    shares = count(own(promql.OWNER_SHARE))
    # In scrapes, like `listed`. Rounded shares leave a little over for an owner that has all.
    given_away = f"(max by ({owner}) ({shares}) - {added(promql.OWNER_SHARE)} > 0.01)"
    held = (
        f"(({listed} - {given_away} or {listed})"
        f" * {_BY_BOARD} ({seconds} / {scrapes}) * {_BY_DEVICE} {size})"
    )

    # The counter's step must begin no sooner than the owner was listed, and end with it listed.
    throughout = (
        f"(({listed} / {_BY_BOARD} {scrapes} == 1)"
        f" and (min by ({owner}) (timestamp({own(promql.OWNER)} {before}))"
        f" <= {_BY_DEVICE} min by ({DEVICE}) (timestamp({promql.BUSY} {before}))))"
    )
    # Longer than a short step, in which even a busy counter may stand still.
    works = f"(changes({promql.BUSY}[{step + LONGEST_GAP}s]) > 0)"
    of_device = (
        f"(({throughout} unless ({given_away} and on ({DEVICE}) {works}))"
        f" * {_BY_DEVICE} {_device_activity(window, before)})"
    )
    of_sharer = (
        f"clamp_max({added(promql.OWNER_UTILISATION)} / ({added(promql.OWNER_SHARE)} > 0)"
        f" and {given_away} unless on ({owner}) ({count(own(promql.OWNER))}"
        f" unless {count(own(promql.OWNER))} == {count(own(promql.OWNER_UTILISATION))}), 1)"
    )
    used = f"({of_sharer} or {of_device})"
    return Queries(held, f"{held} and {used}", f"{held} * (1 - {used})")


def _device_activity(window: str, before: str) -> str:
    """Not `rate`, which extrapolates. Not capped at 1 either: the counter moves in jumps."""
    busy, warming = promql.BUSY, select(promql.PROFILING, 'state="warming"')
    return (
        f"avg by ({DEVICE}) ("
        f"({busy} - {busy} {before}) / (timestamp({busy}) - timestamp({busy} {before}) > 0)"
        f" and count_over_time({busy}{window}) == count_over_time({promql.SIZE}{window})"
        f" and min_over_time({busy}{window}) >= {busy} {before}"
        f" and resets({busy}{window}) == 0"
        f" unless on ({DEVICE}) count_over_time({warming}{window}))"
    )
