"""A value is fresh and true, or absent; and it is absent only with a cause."""

from soak import limits
from soak.checks.view import MEMORY_BYTES, UP, Shown, View
from soak.delays import CheckCounts
from soak.node import ACTIVITY, LAST_XID, MEMORY, POWER
from soak.truth import Device, Fault, Gpu, GpuState

CHECKS = (
    _MEMORY := "memory is one that the device had within the delay",
    _POWER := "power is one that the GPU drew within the delay",
    _ACTIVITY := "activity lies among the device's recent loads",
    _EXISTS := "a slice that is up existed within the delay",
    DOWN := "a GPU that is lost or hangs is down",
    NO_VALUES := "a device that is down has no values",
    _APPEAR := "a readable device has its values",
    _ACTIVITY_APPEARS := "a device with a settled owner has activity",
    _DCGM_APPEARS := "a device without GPM has activity from DCGM",
)
_MEASURED = ("DCGM_FI_", "gpuwarden_device_memory", "gpuwarden_device_busy", "gpuwarden_board")
# The simulated GPU's shortest profiling window, and the rounding of a served ratio.
_MIN_WINDOW, _ROUNDING = 0.1, 1e-4


class Values:
    def __init__(self, checks: CheckCounts) -> None:
        self._tally = checks
        self._last_activity: dict[tuple[int, int | None], float] = {}

    def check(self, view: View) -> None:
        if not view.readable:
            self._tally.expect(DOWN, not view.is_up, view.gpu_samples[UP])
        for shown in view.shown.values():
            if view.is_up:
                self._compare(view, shown)
            else:
                left = [e for e in shown.samples if e.startswith(_MEASURED) and e != LAST_XID]
                is_empty = not left and shown.samples.value(UP) == 0
                self._tally.expect(NO_VALUES, is_empty, shown.samples)
        self._require(view)

    def _compare(self, view: View, shown: Shown) -> None:
        expect, samples, was = self._tally.expect, shown.samples, shown.within(view.readable)
        if shown.gi is not None:
            expect(_EXISTS, was, samples["gpuwarden_device_info"], view.states)
        for name, unit in ((MEMORY_BYTES, 1), (MEMORY, 2**20)):
            for sample in samples.get(name, ()):
                expect(_MEMORY, any(sample.value == e.memory // unit for e in was), sample, was)
        for sample in samples.get(POWER, ()):
            drawn = [_watts(view.gpu, each) for each in view.readable]
            expect(_POWER, any(abs(sample.value - each) < 0.002 for each in drawn), sample, drawn)
        for sample in samples.get(ACTIVITY, ()):
            key = view.gpu.index, shown.gi
            self._last_activity[key] = max(self._last_activity.get(key, 0.0), view.delays.received)
            loads = shown.within(view.since(view.window_start()))
            expect(_ACTIVITY, is_mean_of(sample.value, loads, view), sample, loads)

    def _require(self, view: View) -> None:
        expect, delays = self._tally.expect, view.delays
        if delays.is_readable(view.gpu, limits.VALUE):
            expect(
                _APPEAR,
                POWER in view.gpu_samples,
                f"no power of GPU {view.gpu.index}",
                view.gpu_samples,
            )
        for history, samples in view.lasting(limits.VALUE):
            has_all = MEMORY_BYTES in samples and MEMORY in samples
            expect(_APPEAR, has_all, f"no memory on GPU {view.gpu.index}", history[-1], samples)
        check, delay, faults = _ACTIVITY_APPEARS, limits.NEW_ACTIVITY, view.owner_faults
        if not view.gpu.model.gpm:
            check, delay, faults = _DCGM_APPEARS, limits.DCGM_ACTIVITY, (*faults, Fault.DCGM)
            # The slices of a GPU share one watch, which starts again when any of them changes.
            layouts = {
                frozenset((device.serial, *device.pods) for device in each.devices.values())
                for each in view.since(delays.ago(2 * delay))
            }
            if len(layouts) > 1 and view.gpu.model.profiles:
                return
        if delays.periods(delay, *faults):
            return
        # One page may lack it: two readings can come too close together for a window.
        for history, samples in view.lasting(delay):
            if history[0].pods.keys() == history[-1].pods.keys() and len(history[0].pods) == 1:
                seen = self._last_activity.get((view.gpu.index, history[0].gi), 0.0)
                expect(check, seen >= delays.ago(delay), history[-1], samples)


def is_mean_of(activity: float, loads: list[Device], view: View) -> bool:
    if not loads:
        return False
    # The simulated counters include a change from its beginning, and show it only from its end.
    slack = _ROUNDING + view.gpu.states.longest_change(view.window_start()) / _MIN_WINDOW
    ratios = [each.ratio for each in loads]
    if loads[0].gi is None and not view.gpu.model.gpm:
        # DCGM can have measured a GPU after NVML last saw it whole.
        states = view.since(view.oldest)
        ratios += [_ratio(view.gpu, each) for each in states if None not in each.devices]
    return min(ratios) - slack <= activity <= max(ratios) + slack


def _ratio(gpu: Gpu, state: GpuState) -> float:
    return sum(each.ratio * gpu.size_of(each.profile) for each in state.devices.values())


def _watts(gpu: Gpu, state: GpuState) -> float:
    model = gpu.model
    return model.idle_watts + _ratio(gpu, state) * (model.max_watts - model.idle_watts)
