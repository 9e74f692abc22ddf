"""An owner is proven or unknown, and never has its predecessor's values."""

from soak import promises
from soak.allowance import KUBELET, Tally
from soak.checks.values import is_mean_of
from soak.checks.view import MEMORY_BYTES, Shown, View
from soak.node import ACTIVITY
from soak.page import Sample
from soak.truth import Device, GpuState, Place, Trouble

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


def check(view: View, tally: Tally) -> None:
    allowance = view.allowance
    listed = view.since(allowance.oldest_list(*KUBELET))
    for shown in view.shown.values():
        for owner in shown.samples.get(_OWNER, ()):
            _check_owner(view, shown, owner, _at(shown.place, listed), tally)
        if sample := shown.samples.find(_IS_ALLOCATED):
            if sample.value:
                was = _at(shown.place, listed)
                tally.expect(_ALLOCATED, any(each.pods for each in was), sample, was)
            elif view.is_up:  # else its layout may be of any age
                # During an outage no device is called free.
                oldest = min(view.oldest, allowance.oldest_list(Trouble.SLOW_KUBELET))
                was = shown.within(view.since(oldest))
                tally.expect(_ALLOCATED, any(not each.pods for each in was), sample, was)
    if allowance.spells(promises.NEW_OWNER, *KUBELET):
        return
    for life, samples in view.lasting(promises.NEW_OWNER):
        for pod in life[0].pods.keys() & life[-1].pods.keys():
            is_named = samples.find(_OWNER, pod=pod.name) and samples.value(_IS_ALLOCATED) == 1
            tally.expect(_APPEARS, is_named, f"{pod.name} on GPU {view.gpu.index}", samples)
        if not any(each.pods for each in life):
            tally.expect(_FREE, samples.value(_IS_ALLOCATED) == 0, life[-1], samples)


def _check_owner(view: View, shown: Shown, owner: Sample, was: list[Device], tally: Tally) -> None:
    name = owner.series.labels.get("pod")

    def is_held(device: Device) -> bool:
        return any(pod.name == name for pod in device.pods)

    tenancy = [each for each in was if is_held(each)]
    tally.expect(_HELD, tenancy, owner, was)

    def from_its_start(states: list[GpuState]) -> list[Device]:
        """Its own loads, and those of successors that the kubelet may not have listed yet."""
        devices = shown.within(states)
        if tenancy[0].is_dynamic:
            return [each for each in devices if is_held(each)]
        first = next((at for at, each in enumerate(devices) if is_held(each)), 0)
        return devices[first:]

    if memory := shown.samples.find(MEMORY_BYTES):
        loads = from_its_start(view.readable)
        holds = any(memory.value == each.memory for each in loads)
        tally.expect(
            _DRA_MEMORY if tenancy[0].is_dynamic else _OWN_MEMORY, holds, owner, memory, loads
        )
    if activity := shown.samples.find(ACTIVITY):
        loads = from_its_start(view.since(view.window_start()))
        tally.expect(_OWN_ACTIVITY, is_mean_of(activity.value, loads, view), owner, activity, loads)


def _at(place: Place, states: list[GpuState]) -> list[Device]:
    return [each.devices[place] for each in states if place in each.devices]
