"""An owner is proven or unknown, and never has its predecessor's values."""

from soak import limits
from soak.checks.values import is_mean_of
from soak.checks.view import MEMORY_BYTES, Shown, View
from soak.delays import KUBELET, CheckCounts
from soak.node import ACTIVITY
from soak.page import Sample
from soak.truth import Device, Fault, GpuState, Place

CHECKS = (
    _HELD := "an owner held the device within the delay",
    _OWN_MEMORY := "an owner's memory is not from before its time",
    _OWN_ACTIVITY := "an owner's activity is not from before its time",
    _DRA_MEMORY := "the memory of a DRA slice is its owner's own",
    _ALLOCATED := "a device was allocated, or free, as it says",
    _APPEARS := "a settled owner is named",
    _FREE := "a settled free device is called free",
)
_OWNER, _IS_ALLOCATED = "gpuwarden_owner_info", "gpuwarden_device_allocated"


def check(view: View, checks: CheckCounts) -> None:
    delays = view.delays
    listed = view.since(delays.oldest_list(*KUBELET))
    for shown in view.shown.values():
        for owner in shown.samples.get(_OWNER, ()):
            _check_owner(view, shown, owner, _at(shown.place, listed), checks)
        if sample := shown.samples.find(_IS_ALLOCATED):
            if sample.value:
                was = _at(shown.place, listed)
                checks.expect(_ALLOCATED, any(each.pods for each in was), sample, was)
            elif view.is_up:  # else its layout may be of any age
                # While the kubelet is down, no device is called free.
                oldest = min(view.oldest, delays.oldest_list(Fault.SLOW_KUBELET))
                was = shown.within(view.since(oldest))
                checks.expect(_ALLOCATED, any(not each.pods for each in was), sample, was)
    if delays.periods(limits.NEW_OWNER, *KUBELET):
        return
    for history, samples in view.lasting(limits.NEW_OWNER):
        for pod in history[0].pods.keys() & history[-1].pods.keys():
            is_named = samples.find(_OWNER, pod=pod.name) and samples.value(_IS_ALLOCATED) == 1
            checks.expect(_APPEARS, is_named, f"{pod.name} on GPU {view.gpu.index}", samples)
        if not any(each.pods for each in history):
            checks.expect(_FREE, samples.value(_IS_ALLOCATED) == 0, history[-1], samples)


def _check_owner(
    view: View, shown: Shown, owner: Sample, was: list[Device], checks: CheckCounts
) -> None:
    name = owner.series.labels.get("pod")

    def is_held(device: Device) -> bool:
        return any(pod.name == name for pod in device.pods)

    held = [each for each in was if is_held(each)]
    checks.expect(_HELD, held, owner, was)

    def from_its_start(states: list[GpuState]) -> list[Device]:
        """Return the owner's loads, and those of successors that may not be listed yet."""
        devices = shown.within(states)
        if held[0].is_dynamic:
            return [each for each in devices if is_held(each)]
        first = next((at for at, each in enumerate(devices) if is_held(each)), 0)
        return devices[first:]

    if memory := shown.samples.find(MEMORY_BYTES):
        loads = from_its_start(view.readable)
        holds = any(memory.value == each.memory for each in loads)
        checks.expect(
            _DRA_MEMORY if held[0].is_dynamic else _OWN_MEMORY, holds, owner, memory, loads
        )
    if activity := shown.samples.find(ACTIVITY):
        loads = from_its_start(view.since(view.window_start()))
        checks.expect(
            _OWN_ACTIVITY, is_mean_of(activity.value, loads, view), owner, activity, loads
        )


def _at(place: Place, states: list[GpuState]) -> list[Device]:
    return [each.devices[place] for each in states if place in each.devices]
