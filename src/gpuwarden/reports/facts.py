"""Turns the parts of a report into the facts that findings rest on. It does no I/O."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from gpuwarden.reports.figures import RunFigures
from gpuwarden.reports.findings import (
    MIN_COVERAGE,
    MIN_MEASURED,
    DeviceFacts,
    FindingCause,
    FindingKind,
    JobFinding,
    findings_of,
    gravest_first,
)
from gpuwarden.reports.parts import Part, ScrapedDevice

# Scrapes explain a node's activity if they miss at most this part of it.
_UNEXPLAINED = 0.05


def findings_in(runs: Sequence[tuple[RunFigures, Sequence[Part]]]) -> list[JobFinding]:
    """Return the findings about each run. If there are several, each finding names its run."""
    has_jobs = len({run.id for run, _ in runs}) > 1
    has_reruns = len({run.run for run, _ in runs}) > 1
    found = []
    for run, parts in runs:
        names = [f"job {run.id}"] * has_jobs + [f"run {run.run}"] * has_reruns
        prefix = f"{', '.join(names).capitalize()}: " if names else ""
        found += [replace(each, text=prefix + each.text) for each in _of_run(run, parts)]
    return found if len(runs) == 1 else list(gravest_first(found))


def _of_run(run: RunFigures, parts: Sequence[Part]) -> Iterator[JobFinding]:
    devices = [_facts(part, seen, run.is_running) for part in parts for seen in part.seen]
    unseen = [part.whole for part in parts if not part.seen]
    for each in findings_of(devices):
        if each.kind is not FindingKind.SMALLER_SLICE:
            yield each
        elif not unseen:
            caveat = " But scrapes can miss a brief peak of memory." if run.is_estimate else ""
            yield replace(each, text=each.text + caveat)
    for node in unseen:
        needed = max(MIN_MEASURED, node.held_seconds * MIN_COVERAGE)
        if node.mean_activity == 0 and node.activity_measured_seconds >= needed:
            yield JobFinding(
                FindingKind.UNUSED, FindingCause.PROGRAM, f"No GPU on {node.node_name} was used."
            )


def _facts(part: Part, seen: ScrapedDevice, is_running: bool) -> DeviceFacts:
    row, whole = seen.row, part.whole
    gpu = row.gpu or seen.device[0]
    facts = DeviceFacts(
        node_name=row.node_name or "",
        gpu=f"{gpu}.{row.gpu_instance_id}" if row.gpu_instance_id else gpu,
        model=row.model or "",
        profile=row.profile or "",
        held_seconds=whole.held_seconds,
        peak_memory_bytes=whole.peak_memory_bytes,
        is_shared=seen.usage.is_shared,
        is_running=is_running,
        throttled_seconds=seen.usage.throttled_seconds,
        xids=seen.xids,
        issues=seen.usage.issues,
    )
    measured = whole.activity_measured_seconds
    if whole.uuid is not None:
        return replace(facts, measured_seconds=measured, activity=whole.mean_activity)
    if not _scrapes_explain(part):
        return facts
    # The node's peak may have been on any device that did work.
    memory = whole.peak_memory_bytes if row.mean_activity else row.peak_memory_bytes
    if whole.mean_activity == 0:
        return replace(facts, measured_seconds=measured, activity=0, peak_memory_bytes=memory)
    measured = min(measured, row.activity_measured_seconds * _stretch(part))
    return replace(
        facts, measured_seconds=measured, activity=row.mean_activity, peak_memory_bytes=memory
    )


def _scrapes_explain(part: Part) -> bool:
    """Tell whether the devices' own activities account for the node's, which is exact."""
    if (exact := part.whole.mean_activity) is None:
        return False
    weights = [each.usage.weight or 0 for each in part.seen]
    busy = sum((x.row.mean_activity or 0) * w for x, w in zip(part.seen, weights, strict=True))
    return busy >= exact * sum(weights) * (1 - _UNEXPLAINED)


def _stretch(part: Part) -> float:
    """Return by how much the part lasted longer than its scrapes show."""
    scraped = max(each.row.held_seconds for each in part.seen)
    return part.whole.held_seconds / scraped if scraped else 0
