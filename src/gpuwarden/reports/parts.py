"""Joins what scrapes saw of each device with the agents' totals. It does no I/O."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from gpuwarden.model.usage import RecordedXid
from gpuwarden.reports.figures import Accuracy, DeviceUse, HoldPeriod, rounded
from gpuwarden.reports.period import Period, format_time, hours
from gpuwarden.reports.scrapes import Holding, Scrape
from gpuwarden.reports.subjects import Member
from gpuwarden.reports.totals import NodeTotals
from gpuwarden.reports.usage import Usage, mean_activity, timeline, usage_of

# A scrape may list an owner this long before the scheduler's start, or after its end.
_SLACK = 15
# The nodes of one run are scraped at different times. Slurm waits longer to start the next run.
_PAUSE_BETWEEN_RUNS = 60


@dataclass
class ScrapedDevice:
    """What scrapes showed of one device, during one run."""

    member: Member
    device: tuple[str, str]
    totals: NodeTotals | None
    row: DeviceUse
    usage: Usage
    size: float | None
    first: Scrape
    last: Scrape
    xids: list[RecordedXid] = field(default_factory=list)


@dataclass
class Part:
    """A term of a report's total: a run's totals on one node, or else one device's scrapes."""

    member: Member
    period: Period
    totals: NodeTotals | None
    seen: list[ScrapedDevice]
    # The part as one row, and as the report shows it.
    whole: DeviceUse
    rows: list[DeviceUse]
    run: int = 0


def summarise(
    holding: Holding,
    scrapes: Sequence[Scrape],
    totals: Sequence[NodeTotals],
    edges: Sequence[float],
) -> Iterator[ScrapedDevice]:
    """Divide one device's scrapes by run. `totals` are those of the same job or pod."""
    member, _ = holding
    groups: list[tuple[NodeTotals | None, list[Scrape]]] = []
    for scrape in scrapes:
        before = groups[-1][0] if groups else None
        counted = _covering(scrape, totals)
        if counted is None and before and before.has_ended and scrape.continues:
            counted = before  # the job's cgroup lingers
        is_next_run = scrape.is_return and member.job_id and counted is None
        if not groups or counted is not before or is_next_run:
            groups.append((counted, []))
        # The totals prove that the owner held the device through an outage.
        is_bridged = counted and not scrape.is_return
        groups[-1][1].append(scrape._replace(continues=True) if is_bridged else scrape)
    for counted, group in groups:
        yield _seen(holding, counted, group, edges)


def join(seen: Sequence[ScrapedDevice], totals: Sequence[NodeTotals], bars: int) -> list[Part]:
    """Return the parts, each with the number of its run."""
    covered: dict[int, list[ScrapedDevice]] = defaultdict(list)
    by_member: dict[Member, list[Part]] = defaultdict(list)
    for each in seen:
        if each.totals:
            covered[id(each.totals)].append(each)
        else:
            period = Period(each.usage.holds[0].start, each.usage.holds[-1].end)
            part = Part(each.member, period, None, [each], each.row, [each.row])
            by_member[each.member].append(part)
    for counted in totals:
        by_member[counted.place[0]].append(_counted_part(counted, covered[id(counted)], bars))
    for member, parts in by_member.items():
        if member.job_id:
            _number_runs(parts)
    return [part for parts in by_member.values() for part in parts]


def _covering(scrape: Scrape, totals: Sequence[NodeTotals]) -> NodeTotals | None:
    def distance(each: NodeTotals) -> float:
        # Totals go by the node's clock, as the time of the reading does.
        start, end = each.period
        return min(max(start - x, x - end) for x in (scrape.time, scrape.read_at or scrape.time))

    here = (each for each in totals if each.place[1] == scrape.info.get("node_name"))
    nearest = min(here, key=distance, default=None)
    return nearest if nearest and distance(nearest) <= _SLACK else None


def _seen(
    holding: Holding, totals: NodeTotals | None, scrapes: Sequence[Scrape], edges: Sequence[float]
) -> ScrapedDevice:
    def values_of(label: str) -> str | None:
        """List a label's values. There are several if an index or instance id was reused."""
        texts = dict.fromkeys(each.info.get(label) for each in scrapes)
        return ", ".join(filter(None, texts)) or None

    member, device = holding
    usage = usage_of(scrapes)
    capacity = max((each.capacity for each in scrapes if each.capacity), default=None)
    row = DeviceUse(
        node_name=values_of("node_name"),
        gpu=values_of("gpu"),
        uuid=device[0],
        gpu_instance_id=device[1] or None,
        model=values_of("model"),
        profile=values_of("profile"),
        held_seconds=round(sum(each.seconds for each in usage.holds), 3),
        shared_seconds=round(usage.shared_seconds, 3),
        gpu_hours=_hours(usage.gpu_seconds),
        mean_activity=rounded(mean_activity(usage.activity), 4),
        activity_measured_seconds=round(sum(each.seconds for each in usage.activity), 3),
        peak_memory_bytes=None if usage.peak_memory is None else int(usage.peak_memory),
        memory_total_bytes=None if capacity is None else int(capacity),
        energy_joules=rounded(usage.joules, 1),
        energy_measured_seconds=round(usage.energy_seconds, 3),
        energy_is_estimate=bool(device[1]) or usage.shared_seconds > 0,
        tenures=[_hold_period(each) for each in usage.holds],
        timeline=[rounded(each, 3) for each in timeline(usage.activity, edges)],
    )
    size = max((each.size for each in scrapes if each.size), default=None)
    # The activity of each scrape is too much to keep for every device of a large job.
    usage = usage._replace(activity=[])
    return ScrapedDevice(member, device, totals, row, usage, size, scrapes[0], scrapes[-1])


def _counted_part(totals: NodeTotals, seen: list[ScrapedDevice], bars: int) -> Part:
    member, node_name = totals.place
    seconds, held = totals.period.seconds, totals.gpu_seconds
    has_all = bool(seen) and _accounts_for(seen, totals)
    if has_all and held and all(each.size and not each.usage.is_shared for each in seen):
        # The owner may have given its devices up for a while.
        seconds = min(seconds, held / sum(each.size or 0 for each in seen))
    measured = seconds * min(1.0, totals.measured_gpu_seconds / held) if held else 0.0
    if has_all and len(seen) == 1:
        known = seen[0].row
    else:
        known = DeviceUse(node_name=node_name or None, timeline=[None] * bars)
    whole = replace(
        known,
        held_seconds=round(seconds, 3),
        gpu_hours=_hours(held),
        mean_activity=rounded(totals.activity, 4),
        activity_measured_seconds=round(measured, 3),
        peak_memory_bytes=None if totals.peak_memory is None else int(totals.peak_memory),
        energy_joules=rounded(totals.joules, 1),
        energy_measured_seconds=None,
        energy_is_estimate=totals.energy_is_estimate,
        tenures=[_hold_period(totals.period)],
        accuracy=Accuracy.EXACT if totals.is_complete else Accuracy.ESTIMATE,
    )
    rows = list(_divided(whole, seen)) if has_all and len(seen) > 1 else []
    return Part(member, totals.period, totals, seen, whole, rows or [whole], totals.run)


def _accounts_for(seen: Sequence[ScrapedDevice], totals: NodeTotals) -> bool:
    """Tell whether these devices are enough for the GPU-seconds, or scrapes missed another."""
    most = sum(each.size or 1 for each in seen) * (totals.period.seconds + 2)
    return (totals.gpu_seconds or 0) <= most * 1.01


def _divided(whole: DeviceUse, seen: Sequence[ScrapedDevice]) -> Iterator[DeviceUse]:
    """Divide a node's hours and energy among its devices, unless scrapes say too little."""
    weights = [each.usage.weight or 0 for each in seen]
    watts = [(x.usage.joules or 0) / (x.usage.energy_seconds or 1) for x in seen]
    if not all(weights) or (whole.energy_joules is not None and not all(watts)):
        return
    for each, weight, power in zip(seen, weights, watts, strict=True):
        held, joules = whole.gpu_hours, whole.energy_joules
        yield replace(
            each.row,
            held_seconds=whole.held_seconds,
            gpu_hours=held and round(held * weight / sum(weights), 6),
            energy_joules=joules and round(joules * power / sum(watts), 1),
            energy_measured_seconds=None,
            tenures=whole.tenures,
            accuracy=Accuracy.DIVIDED if whole.accuracy is Accuracy.EXACT else whole.accuracy,
        )


def _number_runs(parts: list[Part]) -> None:
    """Number the runs of one job. Parts with totals know theirs, and others go by time."""
    parts.sort(key=lambda each: each.period)
    runs = [[parts[0]]]
    for part in parts[1:]:
        if _is_next_run(part, runs[-1]):
            runs.append([])
        runs[-1].append(part)
    number = -1
    for run in runs:
        number = next((each.run for each in run if each.totals), number + 1)
        for part in run:
            part.run = number


def _is_next_run(part: Part, run: Sequence[Part]) -> bool:
    known = next((each.run for each in run if each.totals), None)
    if part.totals and known is not None:
        return part.run != known
    pause = part.period.start - max(each.period.end for each in run)
    if pause <= 0:
        return False
    if {x.device for x in part.seen} & {x.device for each in run for x in each.seen}:
        return any(each.first.is_return for each in part.seen)
    # A run keeps its devices, and one scrape lists all that it has on a node.
    is_same_node = any(each.whole.node_name == part.whole.node_name for each in run)
    return is_same_node or pause > _PAUSE_BETWEEN_RUNS


def _hours(seconds: float | None) -> float | None:
    return None if seconds is None else hours(seconds)


def _hold_period(period: Period) -> HoldPeriod:
    return HoldPeriod(*map(format_time, period))
