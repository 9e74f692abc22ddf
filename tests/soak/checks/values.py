"""A value is fresh and true, or absent; and it is absent only with a cause."""

from soak import promises
from soak.allowance import KUBELET, Tally
from soak.checks.view import MEMORY_BYTES, UP, Shown, View
from soak.node import ACTIVITY, LAST_XID, MEMORY, POWER
from soak.truth import Device, Gpu, GpuState

CHECKS = (
    _MEMORY := "memory is one that the device had within the delay",
    _POWER := "power is one that the board drew within the delay",
    _ACTIVITY := "activity lies among the device's recent loads",
    _EXISTS := "a slice that is up existed within the delay",
    _DOWN := "a GPU that is lost or hangs is down",
    _BARE := "a device that is down has no values",
    _APPEAR := "a readable device has its values",
    _ACTIVITY_APPEARS := "a device with a settled owner has activity",
)
_MEASURED = ("DCGM_FI_", "gpuwarden_device_memory", "gpuwarden_device_busy", "gpuwarden_board")
# The simulated GPU's shortest profiling window, and the rounding of a served ratio.
_SHORTEST_WINDOW, _ROUNDING = 0.1, 1e-4


class Values:
    def __init__(self, tally: Tally) -> None:
        self._tally = tally
        self._last_activity: dict[tuple[int, int | None], float] = {}

    def check(self, view: View) -> None:
        if not view.readable:
            self._tally.expect(_DOWN, not view.is_up, view.board[UP])
        for shown in view.shown.values():
            if view.is_up:
                self._compare(view, shown)
            else:
                left = [e for e in shown.samples if e.startswith(_MEASURED) and e != LAST_XID]
                is_bare = not left and shown.samples.value(UP) == 0
                self._tally.expect(_BARE, is_bare, shown.samples)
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
            self._last_activity[view.gpu.index, shown.gi] = view.allowance.received
            loads = shown.within(view.since(view.window_start()))
            expect(_ACTIVITY, is_mean_of(sample.value, loads, view), sample, loads)

    def _require(self, view: View) -> None:
        expect, allowance = self._tally.expect, view.allowance
        if allowance.is_readable(view.gpu, promises.VALUE):
            expect(_APPEAR, POWER in view.board, f"no power of GPU {view.gpu.index}", view.board)
        for life, samples in view.lasting(promises.VALUE):
            has_all = MEMORY_BYTES in samples and MEMORY in samples
            expect(_APPEAR, has_all, f"no memory on GPU {view.gpu.index}", life[-1], samples)
        if not view.gpu.model.gpm or allowance.spells(promises.NEW_ACTIVITY, *KUBELET):
            return
        # One page may lack it: two readings can come too close together for a window.
        for life, samples in view.lasting(promises.NEW_ACTIVITY):
            if life[0].pods.keys() == life[-1].pods.keys() and len(life[0].pods) == 1:
                seen = self._last_activity.get((view.gpu.index, life[0].gi), 0.0)
                is_recent = seen >= allowance.ago(promises.NEW_ACTIVITY)
                expect(_ACTIVITY_APPEARS, is_recent, life[-1], samples)


def is_mean_of(activity: float, loads: list[Device], view: View) -> bool:
    if not loads:
        return False
    # The simulated counters book a change from its beginning, and show it only from its end.
    slack = _ROUNDING + view.gpu.states.blur(view.window_start()) / _SHORTEST_WINDOW
    ratios = [each.ratio for each in loads]
    return min(ratios) - slack <= activity <= max(ratios) + slack


def _watts(gpu: Gpu, state: GpuState) -> float:
    model = gpu.model
    shares = {each.name: each.compute_slices / model.compute_slices for each in model.profiles}
    ratio = sum(each.ratio * shares.get(each.profile or "", 1) for each in state.devices.values())
    return model.idle_watts + ratio * (model.max_watts - model.idle_watts)
