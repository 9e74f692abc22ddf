"""Finds the devices of pods under HAMi.

The kubelet's ids prove how many devices a container has, but may name other GPUs than it got.
Only the pod's annotation says which they are.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from gpuwarden.integrations.kubernetes.device_names import is_hami_id
from gpuwarden.integrations.kubernetes.hami_annotation import DEVICES
from gpuwarden.integrations.kubernetes.state import Assignment, HamiDevice, HamiGrant, Pod
from gpuwarden.model.addresses import Address
from gpuwarden.model.owners import PodName, Unresolved
from gpuwarden.model.snapshot import Device
from gpuwarden.owners.inventory import Inventory, Unmatched

NO_POD_METADATA, BAD_ANNOTATION = "no_pod_metadata", "bad_annotation"


class Unproven(NamedTuple):
    """Why a pod's devices are unknown: a value of the label `reason`, and a step for `doctor`."""

    reason: str
    cause: str


class InitDevice(NamedTuple):
    """A device of an init container that may still run. The kubelet does not list those."""

    pod: PodName
    container: str
    device: HamiDevice

    def __str__(self) -> str:
        return self.device.gpu_uuid


def hami_assignments(listed: Iterable[Assignment]) -> dict[PodName, list[Assignment]]:
    found = defaultdict(list)
    for each in listed:
        if is_hami_id(each.device):
            found[each.pod].append(each)
    return found


def match(
    listed: Sequence[Assignment], pod: Pod | None, *, is_watching: bool
) -> Mapping[Assignment, HamiDevice] | Unproven:
    """Pair each of a pod's assignments with one device of its annotation."""
    if pod is None and is_watching:
        return Unproven(Unresolved.UNCONFIRMED, "the API server does not list that pod")
    if pod is None:
        return Unproven(NO_POD_METADATA, "the agent has not read the pod's annotation")
    grant = pod.hami or HamiGrant(problem=f"the pod has no annotation {DEVICES}")
    if grant.problem:
        return Unproven(BAD_ANNOTATION, grant.problem)
    by_container = defaultdict(list)
    for each in listed:
        by_container[each.container].append(each)
    groups = _groups_by_container(grant, [e for e in grant.containers if e in by_container])
    if groups is None or any(len(groups.get(e, ())) != len(by_container[e]) for e in by_container):
        # While it admits a pod, the kubelet lists only some of its containers.
        reason = Unresolved.UNCONFIRMED if pod.times.admitted is None else BAD_ANNOTATION
        return Unproven(reason, f"{DEVICES} has other numbers of devices than the kubelet")
    return {
        assignment: device
        for name, assignments in by_container.items()
        for assignment, device in zip(assignments, groups[name], strict=True)
    }


def _groups_by_container(
    grant: HamiGrant, listed: Sequence[str]
) -> dict[str, tuple[HamiDevice, ...]] | None:
    """Hand out the groups in order, as HAMi's device plugin does. None if they do not fit.

    Positions alone do not tell: some releases leave out containers without a GPU, and those before
    2.9 leave out init containers.
    """
    filled = [(position, group) for position, group in enumerate(grant.groups) if group]
    if (first := len(filled) - len(listed)) < 0:
        return None
    found = dict(zip(listed, (group for _, group in filled[first:]), strict=True))
    for position, group in filled[:first]:
        if position >= len(grant.init) or str(len(group)) not in grant.init[position].counts:
            return None
        found[grant.init[position].name] = group
    return found


def init_devices(pod: Pod, listed: Sequence[Assignment]) -> list[InitDevice]:
    """List the devices that a pod's init containers may be using without the kubelet's word."""
    if pod.hami is None:
        return []
    seen = {each.container for each in listed}
    return [
        InitDevice(pod.name, container.name, device)
        for container, group in zip(pod.hami.init, pod.hami.groups, strict=False)
        if not container.has_ended and container.name not in seen
        if str(len(group)) in container.counts
        for device in group
    ]


def find_hami_device(named: HamiDevice, inventory: Inventory) -> Device | Unmatched:
    gpu = inventory.find(Address(uuid=named.gpu_uuid))
    if isinstance(gpu, Unmatched) and gpu.reason:
        # The pod has some GPU of this node, whatever its annotation says.
        return Unmatched(gpu.reason, inventory.devices)
    return _slice(named, inventory) if named.is_slice else gpu


def _slice(named: HamiDevice, inventory: Inventory) -> Device | Unmatched:
    on_gpu = [each for each in inventory.devices if each.gpu.uuid == named.gpu_uuid]
    for device in on_gpu:
        part = device.slice
        if part and (named.slice_uuid in part.uuids or named.slice_index in part.device_indexes):
            return device
    reason = inventory.not_found(on_gpu[0].gpu).reason if on_gpu else None
    is_being_made = reason and named.slice_uuid == ""
    return Unmatched(Unresolved.UNCONFIRMED if is_being_made else reason, on_gpu)
