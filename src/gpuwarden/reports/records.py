"""Names usage records, adds them up, and works out their findings. It does no I/O."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from gpuwarden.model.owners import HOST, host_title
from gpuwarden.model.usage import UsageRecord
from gpuwarden.reports.figures import Total
from gpuwarden.reports.findings import DeviceFacts, JobFinding, findings_of
from gpuwarden.reports.period import HOUR
from gpuwarden.reports.subjects import slurm_id

# The agent's interval leaves a little unmeasured at the ends of any record.
_USUALLY_UNMEASURED = 0.1


def title_of(record: UsageRecord) -> str:
    """Name the owner as its user knows it: job 17_0, job 23+1 or pod NAMESPACE/NAME."""
    owner = record.owner
    if job := slurm_id({**owner, **record.details}):
        return f"job {job}"
    if "pod" in owner:
        return f"pod {owner.get('namespace', '')}/{owner['pod']}"
    return host_title(owner) if is_of_host(record) else " ".join(owner.values())


def is_of_host(record: UsageRecord) -> bool:
    return record.owner.get("source") == HOST


def device_of(record: UsageRecord) -> str:
    if (gpu := record.gpu).index is None:
        return "unknown"
    return f"{gpu.index}" if gpu.instance_id is None else f"{gpu.index}.{gpu.instance_id}"


def runs_of(records: Iterable[UsageRecord]) -> list[list[UsageRecord]]:
    """Group the records by pod, or by job and run."""
    runs = defaultdict(list)
    for each in records:
        run = each.run_id or each.details.get("run")
        runs[title_of(each), each.owner.get("source"), run].append(each)
    return list(runs.values())


def total_of(records: Sequence[UsageRecord]) -> Total:
    """Add up the records that have a figure. It is None only if none has it."""
    measured = _measured(records)
    # Each record weighs as much as it held, however much of that was measured.
    held = sum(each.gpu_seconds or 0 for each in measured)
    busy = sum(
        (each.busy_gpu_seconds or 0) / each.measured_gpu_seconds * (each.gpu_seconds or 0)
        for each in measured
    )
    peaks = [each.peak_memory_bytes for each in records if each.peak_memory_bytes is not None]
    seconds = _sum(each.gpu_seconds for each in records)
    return Total(
        gpu_hours=None if seconds is None else seconds / HOUR,
        mean_activity=min(1.0, busy / held) if held > 0 else None,
        peak_memory_bytes=max(peaks, default=None),
        energy_joules=_sum(each.energy_joules for each in records),
        energy_is_estimate=any(e.energy_is_estimate and e.energy_joules for e in records),
    )


def unmeasured_part(records: Sequence[UsageRecord]) -> float | None:
    """Return the fraction of the GPU-seconds without a measured activity, if it is unusual."""
    coverage = _coverage(records)
    part = 0 if coverage is None else 1 - coverage
    return part if part > _USUALLY_UNMEASURED else None


def findings_of_run(records: Iterable[UsageRecord]) -> list[JobFinding]:
    by_device = defaultdict(list)
    for each in (record for record in records if record.gpu.index is not None):
        by_device[each.gpu.uuid, each.gpu.instance_id, each.gpu.profile].append(each)
    return findings_of([_facts(each) for each in by_device.values()])


def _facts(records: Sequence[UsageRecord]) -> DeviceFacts:
    """Join one owner's records of one device."""
    first, total = records[0], total_of(records)
    held = sum(each.end - each.start for each in records)
    throttled: dict[str, float] = defaultdict(float)
    for each in records:
        for reason, seconds in each.throttled_seconds.items():
            throttled[reason] += seconds
    return DeviceFacts(
        node_name=first.node_name,
        gpu=device_of(first),
        model=first.gpu.model,
        profile=first.gpu.profile,
        held_seconds=held,
        measured_seconds=held * (_coverage(records) or 0),
        activity=total.mean_activity,
        peak_memory_bytes=total.peak_memory_bytes,
        is_shared=any(each.was_shared for each in records),
        is_running=any(each.is_running for each in records),
        throttled_seconds=throttled,
        xids=[xid for each in records for xid in each.xids],
        issues=[issue for each in records for issue in each.issues],
    )


def _measured(records: Sequence[UsageRecord]) -> list[UsageRecord]:
    return [e for e in records if e.busy_gpu_seconds is not None and e.measured_gpu_seconds]


def _coverage(records: Sequence[UsageRecord]) -> float | None:
    """Return the fraction of the GPU-seconds that has a measured activity."""
    held = _sum(each.gpu_seconds for each in records)
    return sum(each.measured_gpu_seconds for each in _measured(records)) / held if held else None


def _sum(figures: Iterable[float | None]) -> float | None:
    known = [each for each in figures if each is not None]
    return sum(known) if known else None
