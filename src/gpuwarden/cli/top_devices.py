"""The table of GPUs and slices in `gpuwarden top`, and the history of the chosen one."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rich.text import Text

from gpuwarden.base.text import counted
from gpuwarden.cli.arguments import can_draw
from gpuwarden.cli.terminal import (
    STYLES,
    bar,
    chart,
    column_widths,
    fit,
    format_activity,
    row,
    text,
)
from gpuwarden.model import status_words as words
from gpuwarden.model.status import (
    DeviceStatus,
    GpuStatus,
    History,
    MissingGpuStatus,
    NodeStatus,
    SliceStatus,
)

_HEADINGS = ("GPU / SLICE", "ACTIVITY", "MEMORY GiB", "WATTS", "TEMP", "HEALTH", "OWNER")
_FLEXIBLE, _RIGHT = (0, 6), (1, 2, 3, 4)
# From this width on, there is room for bars.
_WIDE = 110
_BAR = 10
_LABEL, _SCALE = 9, 11

_Values = Sequence[float | None]


class DeviceRow(NamedTuple):
    """A GPU, or with `part` one of its slices."""

    gpu: GpuStatus | MissingGpuStatus
    part: SliceStatus | None = None

    @property
    def key(self) -> tuple[object, int | None]:
        return name_of(self.gpu), self.part.instance_id if self.part else None

    @property
    def title(self) -> str:
        part = f" slice {self.part.instance_id} ({self.part.profile})" if self.part else ""
        return name_of(self.gpu) + part


def name_of(gpu: GpuStatus | MissingGpuStatus) -> str:
    return f"GPU {gpu.index if isinstance(gpu, GpuStatus) else gpu.pci_bus_id}"


def state_of(gpu: GpuStatus | MissingGpuStatus) -> words.Phrase:
    return words.gpu_state(gpu) if isinstance(gpu, GpuStatus) else words.missing_state(gpu)


def device_rows(status: NodeStatus, *, with_slices: bool) -> list[DeviceRow]:
    rows = []
    for gpu in words.in_order(status):
        slices = gpu.slices if with_slices and isinstance(gpu, GpuStatus) else ()
        rows += [DeviceRow(gpu), *(DeviceRow(gpu, each) for each in slices)]
    return rows


class DeviceTable:
    """Lays devices out in columns that together are at most `width` wide."""

    def __init__(self, rows: Sequence[DeviceRow], width: int) -> None:
        self._headings = [text(each) for each in _HEADINGS]
        self._cells = [_cells(each, has_bars=width >= _WIDE) for each in rows]
        self._widths = column_widths([self._headings, *self._cells], width, _FLEXIBLE)

    def heading(self) -> Text:
        return row(self._headings, self._widths, _RIGHT)

    def line(self, number: int, name_style: str) -> Text:
        """Return a row. Only its name takes the style, since reverse video inverts a chart."""
        name, *others = self._cells[number]
        name = fit(name, self._widths[0])
        name.stylize(name_style)
        return row([name, *others], self._widths, _RIGHT)


def _cells(device: DeviceRow, *, has_bars: bool) -> list[Text]:
    gpu, part = device
    number = name_of(gpu).removeprefix("GPU ")
    if part:
        name = text(f"  {f'{number}.{part.instance_id}':<4} {part.profile}")
        figures = _figures(part, has_bars=has_bars)
        return [name, *figures, Text(), Text(), _phrase(_slice_state(part)), _owners(part)]
    model = (gpu.model or "").removeprefix("NVIDIA ")
    name, state = text(f"{number} {model}", "bold"), state_of(gpu)
    if isinstance(gpu, MissingGpuStatus):
        return [name, *(text(words.UNKNOWN) for _ in _RIGHT), _phrase(state), Text()]
    degrees = gpu.temperature_celsius
    unit = "°C" if can_draw() else "C"
    return [
        name,
        *(_figures_of_slices(gpu) if gpu.slices else _figures(gpu, has_bars=has_bars)),
        text(words.power(gpu).removesuffix(" W")),
        text(words.UNKNOWN if degrees is None else f"{degrees:.0f}{unit}"),
        _phrase(state),
        _owners_of_slices(gpu) if gpu.mig and not gpu.owners else _owners(gpu),
    ]


def _phrase(phrase: words.Phrase) -> Text:
    return text(phrase.text, STYLES[phrase.severity])


def _slice_state(part: SliceStatus) -> words.Phrase:
    if part.healthy is False:
        return words.Phrase("unhealthy", words.Severity.BAD)
    if words.advice_on_device(part):
        return words.Phrase("has issues", words.Severity.WARNING)
    if part.healthy:
        return words.Phrase("healthy", words.Severity.GOOD)
    return words.Phrase("health unknown", words.Severity.PLAIN)


def _figures(device: DeviceStatus, *, has_bars: bool) -> tuple[Text, Text]:
    activity, memory = text(format_activity(device)), _memory(device)
    if has_bars:
        activity = Text.assemble(bar(device.activity_ratio, _BAR, "blue"), f"{activity.plain:>6}")
        memory = Text.assemble(
            bar(words.memory_ratio(device), _BAR, "magenta"), f" {memory.plain:>9}"
        )
    return activity, memory


def _memory(device: DeviceStatus) -> Text:
    return text(words.memory(device).replace(" GiB", ""))


def _figures_of_slices(gpu: GpuStatus) -> tuple[Text, Text]:
    """Draw one column for the activity of each slice, and add up their memory."""
    ratios = [each.activity_ratio for each in gpu.slices]
    if all(each is None for each in ratios):
        return text(words.UNKNOWN), _memory(_together(gpu.slices))
    return Text(chart(ratios, gap="?"), "blue"), _memory(_together(gpu.slices))


def _owners(device: DeviceStatus) -> Text:
    holders = words.holders(device) or [words.UNKNOWN]
    count = f"{len(holders)}: " if len(holders) > 1 else ""
    return text(count + ", ".join(holders), "" if device.owners else "dim")


def _owners_of_slices(gpu: GpuStatus) -> Text:
    count, allocated = len(gpu.slices), [each.allocated for each in gpu.slices]
    free = "" if None in allocated or not count else f", {allocated.count(False)} free"
    return text(counted(count, "slice") + free, "dim")


def _sum(values: _Values) -> float | None:
    """Add up the values, or return None if any is unknown."""
    known = [each for each in values if each is not None]
    return sum(known) if len(known) == len(values) else None


def _together(slices: Sequence[SliceStatus]) -> DeviceStatus:
    used = _sum([each.memory_used_bytes for each in slices])
    total = _sum([each.memory_total_bytes for each in slices])
    return DeviceStatus(
        memory_used_bytes=None if used is None else int(used),
        memory_total_bytes=None if total is None else int(total),
    )


def history_lines(device: DeviceRow, width: int) -> Iterator[Text]:
    """Chart the activity, the memory and the power, each from 0 to its limit."""
    gpu = device.gpu
    if isinstance(gpu, MissingGpuStatus):
        yield text("NVML does not list this GPU, so it has no history.", "dim")
        return
    parts: Sequence[DeviceStatus] = [device.part] if device.part else gpu.slices or [gpu]
    histories = [each.history for each in parts if each.history]
    if len(histories) < len(parts):
        yield text("The agent's release keeps no history; restart it.", "dim")
        return
    total = _sum([words.memory_sizes(each)[1] for each in parts])
    # A GPU of which only slices are watched has no history of its own.
    watts = gpu.history.power_watts if gpu.history else ()
    limit = gpu.power_limit_watts or max(filter(None, watts), default=None)
    memory = [_sum(step) for step in zip(*map(words.memory_history, histories), strict=True)]
    total = total or max(filter(None, memory), default=None)
    kind = "unified" if histories[0].unified_memory_used_bytes else "memory"
    charts = (
        ("activity", _mean_activity(parts, histories), 1.0, "100%", "blue"),
        (kind, memory, total, f"{(total or 0) / 2**30:.0f} GiB", "magenta"),
        ("GPU power" if device.part else "power", watts, limit, f"{limit or 0:.0f} W", "cyan"),
    )
    room = max(1, width - _LABEL - _SCALE)
    for label, values, most, scale, style in charts:
        if not most or all(each is None for each in values):
            yield text(f"{label:<{_LABEL}} {words.UNKNOWN}", "dim")
            continue
        repeat = max(1, room // len(values))
        columns = "".join(each * repeat for each in chart(values, most))[-room:]
        yield Text.assemble(fit(text(label), _LABEL + 1), (columns, style), (f" 0-{scale}", "dim"))


def history_span(device: DeviceRow, width: int) -> str:
    """Say how far back the charts reach."""
    parts = (device.gpu, *device.gpu.slices) if isinstance(device.gpu, GpuStatus) else ()
    history = next((each.history for each in parts if each.history), None)
    if history is None:
        return ""
    steps = min(len(history.power_watts), max(1, width - _LABEL - _SCALE))
    return f"last {steps * history.step_seconds / 60:.2g} min"


def _mean_activity(parts: Sequence[DeviceStatus], histories: Sequence[History]) -> _Values:
    """Weigh the slices of a GPU by their sizes."""
    weights = [(e.share_ratio or 1.0) if isinstance(e, SliceStatus) else 1.0 for e in parts]
    return [
        None
        if None in step
        else sum(a * b for a, b in zip(step, weights, strict=True)) / sum(weights)
        for step in zip(*(each.activity_ratio for each in histories), strict=True)
    ]
