"""The report on one job or pod."""

from collections.abc import Iterator, Sequence

from msgspec import Struct

from gpuwarden.base.durations import format_duration
from gpuwarden.base.errors import InputError
from gpuwarden.base.text import quoted
from gpuwarden.reports import search
from gpuwarden.reports.period import Period, format_time
from gpuwarden.reports.promql import LONGEST_GAP
from gpuwarden.reports.scrapes import Download, Scrape
from gpuwarden.reports.search import Subject
from gpuwarden.reports.server import Server
from gpuwarden.reports.usage import Activity, mean_activity, timeline, usage_of

_MAX_BARS = 24
_SHORTEST_BAR = 5
# The agent's interval leaves a few seconds unmeasured at the ends of a hold. That gets no note.
_USUAL_LOSS = 15


class HoldPeriod(Struct):
    start: str
    end: str


class DeviceUse(Struct):
    """What the job or pod used of one device. None means unknown."""

    node_name: str | None
    gpu: str | None
    uuid: str
    gpu_instance_id: str | None
    model: str | None
    profile: str | None
    held_seconds: float
    shared_seconds: float
    gpu_hours: float | None
    mean_activity: float | None
    activity_measured_seconds: float
    peak_memory_bytes: int | None
    memory_total_bytes: int | None
    energy_joules: float | None
    energy_measured_seconds: float
    energy_is_estimate: bool
    tenures: list[HoldPeriod]
    timeline: list[float | None]


class Total(Struct):
    gpu_hours: float | None
    mean_activity: float | None
    peak_memory_bytes: int | None
    energy_joules: float | None
    energy_is_estimate: bool


class HoldingReport(Struct):
    """The output of `report job` and `report pod`. The field names are the keys of its JSON."""

    report: str
    name: str
    owners: list[dict[str, str]]
    start: str
    end: str
    timeline_step_seconds: float
    total: Total
    devices: list[DeviceUse]
    notes: list[str]
    warnings: list[str]


def holding_report(server: Server, subject: Subject, period: Period) -> HoldingReport:
    """Report what a job or pod used of each device that it held. Raises InputError."""
    found = search.find(server, subject, period)
    if found is None:
        raise _unknown(server, subject, period)
    lifetime, batches = found
    bars = max(1, min(_MAX_BARS, int(lifetime.seconds / _SHORTEST_BAR)))
    edges = [lifetime.start + lifetime.seconds * bar / bars for bar in range(bars + 1)]
    devices: list[DeviceUse] = []
    activity: list[Activity] = []
    owners: list[dict[str, str]] = []
    for batch in batches:
        download = Download(server, subject, batch)
        for stretch in batch.stretches:
            download.fetch(stretch, search.skips(server, subject, batch, stretch, edges))
        owners += [each for each in download.owners if each not in owners]
        for device, scrapes in download.scrapes.items():
            use, measured = _device_use(device, scrapes, edges)
            devices.append(use)
            activity.append(measured)
    if not devices:
        raise _unknown(server, subject, period)
    devices.sort(key=_place)
    return HoldingReport(
        report=subject.kind,
        name=subject.name,
        owners=owners,
        start=format_time(lifetime.start),
        end=format_time(lifetime.end),
        timeline_step_seconds=round(lifetime.seconds / bars, 3),
        total=_total(devices, activity),
        devices=devices,
        notes=[*_notes_on_whole(subject, owners, lifetime, period), *_notes_on(devices)],
        warnings=server.warnings,
    )


def _unknown(server: Server, subject: Subject, period: Period) -> InputError:
    return InputError(
        f"{server.url} knows no {subject.kind} {quoted(subject.name)} that held a GPU "
        f"from {period}; check {subject.advice} and --since"
    )


def _device_use(
    device: tuple[str, str], scrapes: Sequence[Scrape], edges: Sequence[float]
) -> tuple[DeviceUse, Activity]:
    """Return one device's figures, and its total activity in GPU-seconds."""

    def values_of(label: str) -> str | None:
        """List a label's values. There are several if an index or instance id was reused."""
        texts = dict.fromkeys(each.info.get(label) for each in scrapes)
        return ", ".join(filter(None, texts)) or None

    usage = usage_of(scrapes)
    capacity = max((each.capacity for each in scrapes if each.capacity), default=None)
    use = DeviceUse(
        node_name=values_of("node_name"),
        gpu=values_of("gpu"),
        uuid=device[0],
        gpu_instance_id=device[1] or None,
        model=values_of("model"),
        profile=values_of("profile"),
        held_seconds=round(sum(each.seconds for each in usage.holds), 3),
        shared_seconds=round(usage.shared_seconds, 3),
        gpu_hours=None if usage.gpu_seconds is None else round(usage.gpu_seconds / 3600, 6),
        mean_activity=_rounded(mean_activity(usage.activity), 4),
        activity_measured_seconds=round(sum(each.seconds for each in usage.activity), 3),
        peak_memory_bytes=None if usage.peak_memory is None else int(usage.peak_memory),
        memory_total_bytes=None if capacity is None else int(capacity),
        energy_joules=_rounded(usage.joules, 1),
        energy_measured_seconds=round(usage.energy_seconds, 3),
        energy_is_estimate=bool(device[1]) or usage.shared_seconds > 0,
        tenures=[HoldPeriod(format_time(start), format_time(end)) for start, end in usage.holds],
        timeline=[_rounded(each, 3) for each in timeline(usage.activity, edges)],
    )
    seconds = sum(each.seconds * each.weight for each in usage.activity)
    busy = sum(each.busy * each.weight for each in usage.activity)
    return use, Activity(Period(edges[0], edges[-1]), seconds, busy, 1)


def _place(use: DeviceUse) -> tuple[str, ...]:
    numbers = ((each or "").zfill(6) for each in (use.gpu, use.gpu_instance_id))
    return use.node_name or "", *numbers, use.uuid


def _total(devices: Sequence[DeviceUse], activity: Sequence[Activity]) -> Total:
    peaks = [each.peak_memory_bytes for each in devices if each.peak_memory_bytes is not None]
    return Total(
        gpu_hours=_rounded(_sum([each.gpu_hours for each in devices]), 6),
        mean_activity=_rounded(mean_activity(activity), 4),
        peak_memory_bytes=max(peaks) if len(peaks) == len(devices) else None,
        energy_joules=_rounded(_sum([each.energy_joules for each in devices]), 1),
        energy_is_estimate=any(each.energy_is_estimate for each in devices),
    )


def _notes_on_whole(
    subject: Subject, owners: list[dict[str, str]], lifetime: Period, period: Period
) -> Iterator[str]:
    if lifetime.start - period.start < LONGEST_GAP:
        yield f"The {subject.kind} may have begun before this period. Try an earlier --since."
    for label in ("user", "pod_uid", "cluster"):
        if len({each[label] for each in owners if label in each}) > 1:
            yield (
                f"This report adds up several {subject.kind}s of the same name. "
                f"Choose one with --label {label}=VALUE, --since or --until."
            )
            return


def _notes_on(devices: Sequence[DeviceUse]) -> Iterator[str]:
    def some(count: int) -> str:
        return f"{count} of the {len(devices)} devices" if len(devices) > 1 else "the device"

    if count := sum(len(each.tenures) > 1 for each in devices):
        yield (
            f"There are gaps on {some(count)}, in which this owner did not hold the device or "
            "Prometheus did not scrape it. The figures leave those gaps out."
        )
    if count := sum(each.shared_seconds > 0 for each in devices):
        yield (
            f"Other owners shared {some(count)}. For that time, GPU-hours and energy are divided "
            "by share. Activity and memory count only if they are known to be this owner's."
        )
    for what, figure, measured in (
        ("Activity", "average", [each.activity_measured_seconds for each in devices]),
        ("Energy", "total", [each.energy_measured_seconds for each in devices]),
    ):
        gaps = [
            gap
            for use, seconds in zip(devices, measured, strict=True)
            if (gap := use.held_seconds - seconds) > _USUAL_LOSS * len(use.tenures)
        ]
        if gaps:
            length = f"{'up to ' if len(gaps) > 1 else ''}{format_duration(max(gaps))}"
            yield (
                f"{what} was not measured for {length} on {some(len(gaps))}. "
                f"The {figure} leaves that time out."
            )


def _sum(terms: Sequence[float | None]) -> float | None:
    """Add up the terms, or return None if any is unknown."""
    known = [term for term in terms if term is not None]
    return sum(known, 0.0) if len(known) == len(terms) else None


def _rounded(value: float | None, digits: int) -> float | None:
    return None if value is None else round(value, digits)
