"""Says what the figures of a report on jobs or a pod leave out."""

from collections.abc import Iterator, Sequence

from gpuwarden.base.durations import format_duration
from gpuwarden.base.text import first_few
from gpuwarden.reports.figures import Accuracy, DeviceUse
from gpuwarden.reports.findings import USUAL_LOSS
from gpuwarden.reports.gathering import Gathered
from gpuwarden.reports.parts import Part
from gpuwarden.reports.period import Period, format_time
from gpuwarden.reports.promql import LONGEST_GAP
from gpuwarden.reports.subjects import Subject, slurm_id


def on_sources(found: Gathered) -> Iterator[str]:
    """Say why figures are estimates, or missing, where the reader would not expect that."""
    if found.is_cut:
        yield (
            "The agent's totals reach beyond this period, so scrapes stand in for them. "
            "For exact figures, widen --since or --until."
        )
    if nodes := _nodes([x for x in found.parts if x.totals and not x.totals.is_complete]):
        yield (
            f"Prometheus never scraped the final totals from {nodes}, so the figures may be "
            "too low. Run 'gpuwarden usage' there for the whole record."
        )
    if not found.has_readings and not all(each.totals for each in found.parts):
        yield (
            "These jobs have too many samples to read, so those without totals show only their "
            "hours. For the rest, report one job or a shorter period."
        )


def on_whole(subject: Subject, found: Gathered, period: Period) -> Iterator[str]:
    """Say if the report may have only a part of its subject, or several of that name."""
    if any(not x.totals and x.period.start - period.start < LONGEST_GAP for x in found.parts):
        yield f"The {subject.kind} may have begun before this period. Try an earlier --since."
    for label in ("user", "pod_uid", "cluster"):
        # An owner's own labels may arrive late, but series without a cluster count apart.
        owners = (each for each in found.owners if label in each or label == "cluster")
        if len({each.get(label) for each in owners}) > 1:
            yield (
                f"This report adds up several {subject.kind}s of the same name. "
                f"Choose one with --label {label}=VALUE, --since or --until."
            )
            break
    ids = {member.job_id: slurm_id(labels) for member, labels in found.labels.items()}
    if len(ids) > 1 and subject.name in ids:
        yield (
            f"This report adds up {len(ids)} jobs. For the one whose own id is {subject.name}, "
            f"give {ids[subject.name]}, or add --raw."
        )


def on_nodes(found: Gathered) -> Iterator[str]:
    """Say where a node has only totals or only scrapes, or where they were combined."""
    parts = found.parts
    if any(each.totals for each in parts) and (nodes := _nodes([x for x in parts if not x.totals])):
        yield f"The figures from {nodes} are estimates, since no totals cover that time."
    if nodes := _nodes([each for each in parts if not each.seen]):
        cause = "No scrape saw" if found.has_readings else "The report is too large to look up"
        yield (
            f"{cause} which devices were held on {nodes}, so their XIDs and issues are unknown. "
            "Run 'gpuwarden usage' there to see them."
        )
    if any(row.accuracy is Accuracy.DIVIDED for each in parts for row in each.rows):
        yield (
            "A divided row has its share of the node's exact hours and energy. Its activity and "
            "peak memory are only what scrapes saw, so the exact total can differ."
        )
    late = (
        xid
        for part in parts
        for seen in part.seen
        for xid in seen.xids
        if not part.totals and xid.at > part.period.end
    )
    if xid := next(late, None):
        yield (
            f"XID {xid.code} at {format_time(xid.at)} came between this owner's last scrape and "
            "the next, which showed the device as free. It could be that of a very short job."
        )


def on_devices(devices: Sequence[DeviceUse]) -> Iterator[str]:
    """Say which devices were held with gaps, or shared."""
    if count := sum(len(each.tenures) > 1 for each in devices):
        yield (
            f"There are gaps on {_some(count, len(devices))}, in which this owner did not hold the "
            "device or Prometheus did not scrape it. The figures leave those gaps out."
        )
    if count := sum(bool(each.shared_seconds) for each in devices):
        yield (
            f"Other owners shared {_some(count, len(devices))}. For that time, GPU-hours and "
            "energy are divided by share. Activity and memory count only if they are known to be "
            "this owner's."
        )


def on_unmeasured(parts: Sequence[Part]) -> Iterator[str]:
    """Say for how long activity and energy were not measured, if that is longer than usual."""
    rows = [each.whole for each in parts]
    count = sum(len(each.rows) for each in parts)
    for what, figure, measured in (
        ("Activity", "average", [each.activity_measured_seconds for each in rows]),
        ("Energy", "total", [each.energy_measured_seconds for each in rows]),
    ):
        gaps = [
            gap
            for part, seconds in zip(parts, measured, strict=True)
            if seconds is not None
            and (gap := part.whole.held_seconds - seconds) > USUAL_LOSS * len(part.whole.tenures)
            for _ in part.rows
        ]
        if gaps:
            length = f"{'up to ' if len(gaps) > 1 else ''}{format_duration(max(gaps))}"
            yield (
                f"{what} was not measured for {length} on {_some(len(gaps), count)}. "
                f"The {figure} leaves that time out."
            )
    counted = [each.whole for each in parts if each.totals]
    if any(x.held_seconds - x.activity_measured_seconds > USUAL_LOSS for x in counted):
        yield "If the agent was not running then, energy and peak memory leave that time out too."


def _some(count: int, devices: int) -> str:
    return f"{count} of the {devices} devices" if devices > 1 else "the device"


def _nodes(parts: Sequence[Part]) -> str:
    return first_few(sorted({each.whole.node_name or "an unnamed node" for each in parts}))
