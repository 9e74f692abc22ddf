"""Clocks that the hardware or heat hold down, and the time lost to each reason."""

from collections import defaultdict

from msgspec.structs import replace

from gpuwarden.health.trends import LASTING, RecentPoints, is_busy
from gpuwarden.model.checks import Check, NodeState
from gpuwarden.model.health import Action, Fault, Figures, GpuHealth, GpuState

_MASK = "DCGM_FI_DEV_CLOCKS_EVENT_REASONS"
_ECC_ERRORS = "DCGM_FI_DEV_ECC_SBE_VOL_TOTAL"
_COUNTER = "DCGM_FI_DEV_CLOCKS_EVENT_REASON_{}_NS".format
# By the label `reason`, its bit in the mask and the driver's counter of nanoseconds.
_REASONS = {
    "power_cap": (0x04, _COUNTER("SW_POWER_CAP")),
    "hw_slowdown": (0x08, ""),
    "sw_thermal": (0x20, _COUNTER("SW_THERM_SLOWDOWN")),
    "hw_thermal": (0x40, _COUNTER("HW_THERM_SLOWDOWN")),
    "hw_power_brake": (0x80, _COUNTER("HW_POWER_BRAKE_SLOWDOWN")),
}
# Each of these also sets the bit of hw_slowdown, which is kept for the causes without a name.
_NAMED_HARDWARE_BITS = 0x40 | 0x80
# Two looks at the mask that are further apart say too little about the time between them.
_LONGEST_GAP = 16.0
_WINDOW = 50.0
# The shares of the window at which an issue begins and ends.
_BEGINS, _ENDS = LASTING / _WINDOW, 0.2

_POWER_BRAKE = Fault(
    "power_brake",
    Action.INSPECT,
    "The power supply's brake signal keeps the GPU slow",
    "have the node's power supplies and cables inspected",
)
_HEAT = Fault(
    "thermal_slowdown",
    Action.INSPECT,
    "The GPU keeps slowing down because it is too hot",
    "have its cooling inspected",
)
_HARDWARE = Fault(
    "hardware_slowdown",
    Action.INSPECT,
    "The hardware keeps slowing the GPU down",
    "have its power supply and its cooling inspected",
)


class _Meter:
    """Adds up one GPU's throttled time from 0, so that a reset of the GPU takes none back."""

    def __init__(self) -> None:
        # The totals that the last reading has measured, by reason.
        self.served: dict[str, float] = {}
        self._totals = dict.fromkeys(_REASONS, 0.0)
        # For the issues. These also count long gaps, and a bit whose counter stands still.
        self._suspected = dict.fromkeys(_REASONS, 0.0)
        self.window = RecentPoints[dict[str, float]](_WINDOW)
        # The last mask and the last value of each counter, with their times.
        self._mask: tuple[float, int] | None = None
        self._counters: dict[str, tuple[float, int]] = {}

    def take(self, gpu: GpuState) -> None:
        at, served, suspected = gpu.read_at, self._totals, self._suspected
        if not gpu.values or not self.window.is_due(at):
            return
        gap, bits = self._lasting_bits(gpu)
        measured, judged = {}, {}
        for reason, (bit, field) in _REASONS.items():
            sampled = gap if bits & bit else 0.0
            counted = self._growth(field, gpu)
            if counted is not None:
                served[reason] = measured[reason] = served[reason] + counted
            elif field not in self._counters and _MASK in gpu.values and gap <= _LONGEST_GAP:
                served[reason] = measured[reason] = served[reason] + sampled
            if reason != "sw_thermal" or not _may_save_power(gpu):
                suspected[reason] += max(sampled, counted or 0.0)
            if counted is not None or _MASK in gpu.values:
                judged[reason] = suspected[reason]
        self.served = {reason: round(seconds, 3) for reason, seconds in measured.items()}
        if judged:
            self.window.add(at, judged)

    def _lasting_bits(self, gpu: GpuState) -> tuple[float, int]:
        """Return the time since the last mask, and the bits that were set then and are now."""
        if not isinstance(mask := gpu.values.get(_MASK), int):
            return 0.0, 0
        mask &= ~0x08 if mask & _NAMED_HARDWARE_BITS else ~0
        (then, before), self._mask = self._mask or (gpu.read_at, 0), (gpu.read_at, mask)
        return gpu.read_at - then, before & mask

    def _growth(self, field: str, gpu: GpuState) -> float | None:
        if not isinstance(count := gpu.values.get(field), int):
            return None
        then, before = self._counters.get(field, (gpu.read_at, count))
        self._counters[field] = gpu.read_at, count
        seconds = (count - before) / 1e9
        # It has started again, or has leapt by more time than there was.
        return seconds if 0 <= seconds <= gpu.read_at - then + _LONGEST_GAP else 0.0


def _may_save_power(gpu: GpuState) -> bool:
    """Whether it may be a laptop's, which has no ECC and shows a thermal slowdown while idle."""
    return _ECC_ERRORS not in gpu.values and not is_busy(gpu)


class ThrottledTimeCheck(Check):
    """Finds no fault. It measures for the metrics and for each `SlowdownCheck`."""

    fields = (_MASK, _ECC_ERRORS, *(field for _, field in _REASONS.values() if field))
    faults = ()

    def __init__(self) -> None:
        self.meters: dict[str, _Meter] = defaultdict(_Meter)

    def compare(self, node: NodeState, now: float) -> None:
        for gpu in node.gpus:
            self.meters[gpu.gpu.uuid].take(gpu)

    def run(self, gpu: GpuState, stored: GpuHealth | None, now: float) -> None:
        return None

    def clear(self, gpu: GpuState | None, stored: GpuHealth, *, was_reset: bool) -> None:
        if gpu and was_reset:
            self.meters[gpu.gpu.uuid].window.points.clear()

    def add_figures(self, gpu: GpuState, figures: Figures) -> Figures:
        return replace(figures, throttled_seconds=self.meters[gpu.gpu.uuid].served)


class SlowdownCheck(Check):
    """Reports one fault while a GPU is slowed for most of the time, for any of some reasons."""

    def __init__(self, time: ThrottledTimeCheck, fault: Fault, *reasons: str) -> None:
        self.faults, self._meters, self._reasons = (fault,), time.meters, reasons

    def run(self, gpu: GpuState, stored: GpuHealth | None, now: float) -> list[Fault] | None:
        window = self._meters[gpu.gpu.uuid].window
        if not gpu.values or not (span := window.span):
            return None
        first, last = window.points[0].value, window.points[-1].value
        slowed = [
            last[each] - first[each] for each in self._reasons if each in first and each in last
        ]
        if not slowed:
            return None
        if max(slowed) >= _BEGINS * max(span, _WINDOW):
            return list(self.faults)
        return [] if window.is_full and max(slowed) <= _ENDS * span else None


def create_checks() -> list[Check]:
    """Create the checks. The software power cap has none, since a full load should reach it."""
    time = ThrottledTimeCheck()
    return [
        time,
        SlowdownCheck(time, _POWER_BRAKE, "hw_power_brake"),
        SlowdownCheck(time, _HEAT, "hw_thermal", "sw_thermal"),
        SlowdownCheck(time, _HARDWARE, "hw_slowdown"),
    ]
