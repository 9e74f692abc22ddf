"""PromQL for the GPU-seconds that owners held, and left idle, in one step.

A step runs from the last scrape before it to the last scrape in it, so that steps add up without
gap or overlap. Only scrapes in the step that list the owner count for it. Scrapers are merged by
`max` or `avg`, and never added. Activity goes by the time between the readings that those two
scrapes show.
"""

from typing import NamedTuple

from gpuwarden.reports import promql
from gpuwarden.reports.promql import (
    BUSY,
    DEVICE,
    LONGEST_GAP,
    READ_AT,
    OwnerSelection,
    equal,
    select,
)

_OWNER_LABELS = {
    promql.SLURM: "job_id, user, account, partition",
    promql.JOB_FILES: "job_id",
    promql.KUBELET: "owner_namespace, owner_pod",
}
_BY_DEVICE = f"on ({DEVICE}) group_left ()"
_BY_GPU = "on (UUID) group_left ()"
# How far beyond a step to look for the reading before it, or the one after it.
_REACH = 60


class Queries(NamedTuple):
    """Three queries in GPU-seconds, each with one series for each device and owner."""

    held: str
    measured: str
    idle: str


def queries(source: str, selection: OwnerSelection, step: int) -> Queries:
    owner = f"{DEVICE}, {_OWNER_LABELS[source]}"
    holder = ", ".join((owner, *map(promql.owner_label, promql.HOLDER_LABELS)))
    # A millisecond short, since Prometheus 2 includes both ends of a range.
    window = f"[{step * 1000 - 1}ms]"
    before = f"offset {step}s"

    def own(name: str, around: str = "{}") -> str:
        """Query the chosen owners' series of a family. `around` has {} for each selector."""
        found = selection.where(equal("source", source)).query(name, around.format)
        return promql.with_owner_labels(
            found, promql.POD_LABELS if source == promql.KUBELET else ()
        )

    def count(selector: str) -> str:
        return f"count_over_time({selector}{window})"

    def added(name: str) -> str:
        of_each = own(name, f"sum_over_time({{}}{window})")
        return f"sum by ({owner}) (max by ({holder}) ({of_each}))"

    listings = own(promql.OWNER, count("{}"))
    # Counted by GPU, since a slice may have come or gone within the step.
    scrapes = f"max by (UUID) ({count(promql.INFO)})"
    seconds = (
        f"(max by (UUID) (timestamp({promql.INFO}))"
        f" - max by (UUID) (timestamp({promql.INFO} {before})) <= {step + LONGEST_GAP})"
    )
    size = f"min by ({DEVICE}) (min_over_time({promql.SIZE}{window}))"

    listed = f"max by ({owner}) ({listings})"
    if source == promql.JOB_FILES:
        slurm = select(promql.OWNER, equal("source", promql.SLURM))
        listed = f"({listed} unless on ({DEVICE}) {count(slurm)})"
    shares = own(promql.OWNER_SHARE, count("{}"))
    # In scrapes, like `listed`. Rounded shares leave a little over for an owner that has all.
    given_away = f"(max by ({owner}) ({shares}) - {added(promql.OWNER_SHARE)} > 0.01)"
    held = (
        f"(({listed} - {given_away} or {listed})"
        f" * {_BY_GPU} ({seconds} / {scrapes}) * {_BY_DEVICE} {size})"
    )

    # The counter's step must begin no sooner than the owner was listed, and end with it listed.
    # An old reading is the owner's own if the owner was listed with the one before it.
    earlier = f"offset {step + max(step, _REACH)}s"
    old = f"abs(timestamp({READ_AT} {before}) - {READ_AT} {before}) > {promql.YOUNG_READING}"
    outlasted = (
        f"{own(promql.OWNER, '{} ' + earlier)}"
        f" and on ({DEVICE}) {READ_AT} {earlier} < {READ_AT} {before}"
    )
    listed_before = (
        f"min by ({owner}) ({own(promql.OWNER, 'timestamp({} ' + before + ')')})"
        f" <= {_BY_DEVICE} min by ({DEVICE}) (timestamp({BUSY} {before}))"
    )
    throughout = (
        f"(({listed} / {_BY_GPU} {scrapes} == 1) and ({listed_before})"
        f" unless (max by ({owner}) ({own(promql.OWNER, '{} ' + before)}"
        f" and on ({DEVICE}) {old})"
        f" unless on ({owner}) ({outlasted})))"
    )
    # Longer than a short step, in which even a busy counter may stand still.
    works = f"(changes({BUSY}[{step + LONGEST_GAP}s]) > 0)"
    alone = f"({throughout} unless ({given_away} and on ({DEVICE}) {works}))"
    of_sharer = (
        f"clamp_max({added(promql.OWNER_UTILISATION)} / ({added(promql.OWNER_SHARE)} > 0)"
        f" and {given_away} unless on ({owner}) ({listings}"
        f" unless {listings} == {own(promql.OWNER_UTILISATION, count('{}'))}), 1)"
    )
    still = f"({listed} ^ 0 and on ({DEVICE}) {_stood_still(step)})"

    def part(for_sharer: str, seconds: str) -> str:
        of_device = f"{alone} * {_BY_DEVICE} {_part_of_step(seconds, window, before)}"
        return f"{held} * ({for_sharer} or {of_device} or {still})"

    read = _seconds_read(step, before)
    return Queries(
        held,
        measured=part(f"{of_sharer} ^ 0", read),
        idle=part(f"1 - {of_sharer}", f"({read} - ({BUSY} - {BUSY} {before}))"),
    )


def _seconds_scraped(before: str) -> str:
    return f"(timestamp({BUSY}) - timestamp({BUSY} {before}) > 0)"


def _seconds_read(step: int, before: str) -> str:
    """Query the seconds between the readings at the two ends of a step.

    The result is absent if the clock was set. Without the readings' times, the scrapes' are used.
    """
    read, scraped = f"({READ_AT} - {READ_AT} {before} >= 0)", _seconds_scraped(before)
    return (
        f"({read} and abs({read} - {scraped}) <= {max(step, _REACH) + promql.YOUNG_READING}"
        f" or {scraped} unless {READ_AT})"
    )


def _part_of_step(seconds: str, window: str, before: str) -> str:
    """Query `seconds` as a part of the step, which can exceed 1. `rate` would extrapolate."""
    return (
        f"avg by ({DEVICE}) ({seconds} / {_seconds_scraped(before)}"
        f" and min_over_time({BUSY}{window}) >= {BUSY} {before}"
        f" and resets({BUSY}{window}) == 0 and {_measured(window)})"
    )


def _stood_still(step: int) -> str:
    """Query the devices whose busy counter stood still, so that even brief owners were idle.

    It looks up to a later reading, since a step's last scrape misses the work just before it.
    """
    before, after = f"offset {step}s", f"offset -{_REACH}s"
    window = f"[{step + _REACH}s] {after}"
    return (
        f"(changes({BUSY}{window}) == 0 and {BUSY} == {BUSY} {before}"
        f" and timestamp({BUSY} {before}) >= timestamp({promql.SIZE} {before})"
        f" and timestamp({BUSY} {after}) > timestamp({BUSY})"
        f" and {_measured(window)} unless {READ_AT} {after} == {READ_AT})"
    )


def _measured(window: str) -> str:
    warming = select(promql.PROFILING, 'state="warming"')
    return (
        f"(count_over_time({BUSY}{window}) == count_over_time({promql.SIZE}{window})"
        f" unless on ({DEVICE}) count_over_time({warming}{window}))"
    )
