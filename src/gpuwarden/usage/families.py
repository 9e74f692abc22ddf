"""The metrics of the team counters and the owner totals."""

from collections.abc import Iterable, Sequence

from gpuwarden.model.field import Kind
from gpuwarden.model.owners import Labels
from gpuwarden.model.snapshot import Family, Series
from gpuwarden.model.usage import TeamCounter, UsageRecord

# fmt: off
# By the field of TeamCounter.
TEAM_FAMILIES = {
    "gpu_seconds": Family(
        "gpuwarden_usage_gpu_seconds_total", Kind.COUNTER,
        "Time for which a team's jobs or pods have held devices, in whole GPUs."),
    "measured_gpu_seconds": Family(
        "gpuwarden_usage_measured_gpu_seconds_total", Kind.COUNTER,
        "The part of a team's GPU-seconds in which its activity was measured."),
    "busy_gpu_seconds": Family(
        "gpuwarden_usage_busy_gpu_seconds_total", Kind.COUNTER,
        "The part of a team's measured GPU-seconds in which the devices were busy."),
    "energy_joules": Family(
        "gpuwarden_usage_energy_joules_total", Kind.COUNTER,
        "Energy that a team's devices have used. Absent until some was measured."),
    "start": Family(
        "gpuwarden_usage_start_timestamp_seconds", Kind.GAUGE,
        "Unix time at which a team's counters were 0. They never decrease while it stays."),
}
# By the field of UsageRecord.
OWNER_FAMILIES = {
    "gpu_seconds": Family(
        "gpuwarden_owner_gpu_seconds_total", Kind.COUNTER,
        "Time for which a job or pod has held this node's devices, in whole GPUs."),
    "measured_gpu_seconds": Family(
        "gpuwarden_owner_measured_gpu_seconds_total", Kind.COUNTER,
        "The part of a job's or pod's GPU-seconds in which its activity was measured."),
    "busy_gpu_seconds": Family(
        "gpuwarden_owner_busy_gpu_seconds_total", Kind.COUNTER,
        "The part of a job's or pod's measured GPU-seconds in which the devices were busy."),
    "energy_joules": Family(
        "gpuwarden_owner_energy_joules_total", Kind.COUNTER,
        "Energy that a job's or pod's devices have used. It has the label estimate if a part is "
        "from a slice or a shared device."),
    "peak_memory_bytes": Family(
        "gpuwarden_owner_peak_memory_bytes", Kind.GAUGE,
        "The most memory that a job or pod has used on any one device."),
    "start": Family(
        "gpuwarden_owner_start_timestamp_seconds", Kind.GAUGE,
        "Unix time at which a job or pod got its first device on this node."),
    "end": Family(
        "gpuwarden_owner_end_timestamp_seconds", Kind.GAUGE,
        "Unix time at which a job or pod gave up its last device on this node. Absent until then."),
}
# fmt: on


def team_families(counters: Sequence[TeamCounter]) -> list[Family]:
    return [
        family._replace(
            series=[(e.labels, value) for e in counters if (value := getattr(e, name)) is not None]
        )
        for name, family in TEAM_FAMILIES.items()
    ]


def owner_families(runs: Iterable[tuple[Labels, Sequence[UsageRecord]]]) -> list[Family]:
    series: dict[str, list[Series]] = {name: [] for name in OWNER_FAMILIES}
    for labels, records in runs:
        is_estimate = any(each.energy_is_estimate for each in records)
        for name, value in _totals(records).items():
            more = (("estimate", "true"),) if is_estimate and name == "energy_joules" else ()
            series[name].append((labels + more, value))
    return [family._replace(series=series[name]) for name, family in OWNER_FAMILIES.items()]


def _totals(records: Sequence[UsageRecord]) -> dict[str, float]:
    def known(name: str) -> list[float]:
        return [value for each in records if (value := getattr(each, name)) is not None]

    totals = {"start": min(known("start"))}
    for name in ("gpu_seconds", "measured_gpu_seconds", "busy_gpu_seconds", "energy_joules"):
        if values := known(name):
            totals[name] = round(sum(values), 3)
    if len(known("gpu_seconds")) < len(records):
        totals.pop("gpu_seconds", None)
    if peaks := known("peak_memory_bytes"):
        totals["peak_memory_bytes"] = max(peaks)
    if not any(each.is_running for each in records):
        totals["end"] = max(known("end"))
    return totals
