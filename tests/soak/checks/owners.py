"""An owner is proven or unknown, and never has its predecessor's values."""

from soak import limits
from soak.checks.values import is_mean_of
from soak.checks.view import MEMORY_BYTES, Shown, View
from soak.delays import CheckCounts
from soak.node import ACTIVITY
from soak.page import Sample
from soak.truth import Device, Fault, GpuState, Place, Truth

CHECKS = (
    _HELD := "an owner held the device within the delay",
    _OWN_MEMORY := "an owner's memory is not from before its time",
    _OWN_ACTIVITY := "an owner's activity is not from before its time",
    _DRA_MEMORY := "the memory of a DRA slice is its owner's own",
    _ALLOCATED := "a device was allocated, or free, as it says",
    _APPEARS := "a settled pod is named",
    _JOB_APPEARS := "a settled Slurm job is named",
    _FREE := "a settled free device is called free",
)
_OWNER, _IS_ALLOCATED = "gpuwarden_owner_info", "gpuwarden_device_allocated"


class Owners:
    def __init__(self, checks: CheckCounts, truth: Truth) -> None:
        self._tally, self._truth = checks, truth
        self._last_free: dict[tuple[int, int | None], float] = {}

    def check(self, view: View) -> None:
        self._compare(view)
        if not view.delays.periods(limits.NEW_OWNER, *view.owner_faults):
            self._require(view)

    def _compare(self, view: View) -> None:
        delays, checks = view.delays, self._tally
        listed = view.since(delays.oldest_list(*view.owner_faults))
        for shown in view.shown.values():
            for owner in shown.samples.get(_OWNER, ()):
                _check_owner(view, shown, owner, _at(shown.place, listed), checks)
            if not (sample := shown.samples.find(_IS_ALLOCATED)):
                continue
            if sample.value:
                was = _at(shown.place, listed)
                checks.expect(_ALLOCATED, any(each.pods for each in was), sample, was)
            elif view.is_up:  # else its layout may be of any age
                key = view.gpu.index, shown.gi
                self._last_free[key] = max(self._last_free.get(key, 0.0), delays.received)
                # While the kubelet is down, no device is called free.
                oldest = min(view.oldest, delays.oldest_list(Fault.SLOW_KUBELET))
                was = shown.within(view.since(oldest))
                checks.expect(_ALLOCATED, any(not each.pods for each in was), sample, was)

    def _require(self, view: View) -> None:
        gpu, since = view.gpu, view.delays.ago(limits.NEW_OWNER)
        check, label = (_JOB_APPEARS, "job_id") if gpu.is_slurms else (_APPEARS, "pod")
        has_controller = not view.delays.periods(limits.NEW_OWNER, Fault.NO_CONTROLLER)
        for history, samples in view.lasting(limits.NEW_OWNER):
            allocated = samples.value(_IS_ALLOCATED)
            for pod in history[0].pods.keys() & history[-1].pods.keys():
                holds = samples.find(_OWNER, **{label: pod.name}) and allocated == 1
                self._tally.expect(check, holds, f"{pod.name} on GPU {gpu.index}", samples)
            if has_controller and not any(each.pods for each in history):
                # While a new job waits for the controller's answer, no device is called free.
                last_free = self._last_free.get((gpu.index, history[0].gi), 0.0)
                may_wait = allocated is None and min(self._truth.last_job_start, last_free) >= since
                self._tally.expect(_FREE, allocated == 0 or may_wait, history[-1], samples)


def _check_owner(
    view: View, shown: Shown, owner: Sample, was: list[Device], checks: CheckCounts
) -> None:
    name = owner.series.labels.get("job_id" if view.gpu.is_slurms else "pod")

    def is_held(device: Device) -> bool:
        return any(pod.name == name for pod in device.pods)

    held = [each for each in was if is_held(each)]
    checks.expect(_HELD, held, owner, was)

    def from_its_start(states: list[GpuState], *, is_average: bool = False) -> list[Device]:
        """Return the owner's loads, and those of successors that may not be listed yet."""
        devices = shown.within(states)
        if held[0].is_dynamic:
            # Its slice is idle for a moment between the pod's end and its own.
            idle = [e for e in devices if e.serial == held[0].serial and not e.pods]
            return [each for each in devices if is_held(each)] + idle * is_average
        first = next((at for at, each in enumerate(devices) if is_held(each)), 0)
        return devices[first:]

    if memory := shown.samples.find(MEMORY_BYTES):
        loads = from_its_start(view.readable)
        holds = any(memory.value == each.memory for each in loads)
        checks.expect(
            _DRA_MEMORY if held[0].is_dynamic else _OWN_MEMORY, holds, owner, memory, loads
        )
    if activity := shown.samples.find(ACTIVITY):
        loads = from_its_start(view.since(view.window_start()), is_average=True)
        checks.expect(
            _OWN_ACTIVITY, is_mean_of(activity.value, loads, view), owner, activity, loads
        )


def _at(place: Place, states: list[GpuState]) -> list[Device]:
    return [each.devices[place] for each in states if place in each.devices]
