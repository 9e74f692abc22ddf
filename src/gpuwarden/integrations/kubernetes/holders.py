"""Works out which containers hold a device, and the labels and names that follow from that."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from operator import itemgetter

from msgspec import Struct

from gpuwarden.integrations.kubernetes.state import NVIDIA_DRA_DRIVER, Assignment, DraDevice, Pod
from gpuwarden.model.owners import Labels, PodName
from gpuwarden.model.snapshot import Device, DeviceKey

_REPLICA = re.compile(r"(?:::|/vgpu)([0-9]+)$")


class MatchedAssignment(Struct, frozen=True, gc=False):
    """An assignment and its pod. `container` is empty where that is not proven."""

    assignment: Assignment
    container: str
    since: float
    pod: Pod | None


class Holder(Struct, frozen=True, gc=False):
    """A container that holds a device, with its share of it."""

    labels: Labels
    container: str
    pod: Pod | None
    share: float
    replicas: tuple[str, ...]


def proven_containers(listed: Collection[Assignment]) -> dict[Assignment, str]:
    """Return each assignment's container, or an empty name where it is not proven.

    A container may use part of a ResourceClaim, and is listed with all of it regardless.
    """
    users = defaultdict(set)
    for each in listed:
        if isinstance(dra := each.device, DraDevice):
            users[dra.claim_namespace, dra.claim_name].add((each.pod, each.container))
    proven = {}
    for each in listed:
        is_shared = isinstance(dra := each.device, DraDevice) and (
            dra.claim_size > 1 and len(users[dra.claim_namespace, dra.claim_name]) > 1
        )
        proven[each] = "" if is_shared else each.container
    return proven


def holders_of(device: Device, held: Iterable[MatchedAssignment]) -> list[Holder]:
    """Return one holder for each set of labels, with its share of the allocated replicas."""
    by_labels: dict[Labels, tuple[MatchedAssignment, set[str | DraDevice]]] = {}
    for each in held:
        labels = pod_labels(each.assignment.pod, each.container, each.pod)
        if isinstance(name := each.assignment.device, DraDevice):
            labels += _dra_labels(name, device)
        by_labels.setdefault(labels, (each, set()))[1].add(name)
    total = sum([len(named) for _, named in by_labels.values()])
    return [
        Holder(labels, first.container, first.pod, len(named) / total, _replicas(named))
        for labels, (first, named) in sorted(by_labels.items(), key=itemgetter(0))
    ]


def _replicas(names: Iterable[str | DraDevice]) -> tuple[str, ...]:
    found = [_REPLICA.search(each) for each in names if isinstance(each, str)]
    return tuple(sorted([each[1] for each in found if each]))


def _dra_labels(dra: DraDevice, device: Device) -> Labels:
    labels: Labels = (
        ("dra_claim_name", dra.claim_name),
        ("dra_claim_namespace", dra.claim_namespace),
        ("dra_driver_name", NVIDIA_DRA_DRIVER),
        ("dra_pool_name", dra.pool),
        ("dra_device_name", dra.name),
    )
    if part := device.slice:
        uuid = next(iter(part.uuids), "")
        labels += (("dra_mig_profile", part.profile), ("dra_mig_device_uuid", uuid))
    return labels


def pod_labels(name: PodName, container: str, pod: Pod | None) -> Labels:
    named = (("namespace", name.namespace), ("pod", name.name), ("container", container))
    if pod is None:
        return named
    labels = {"pod_uid": pod.uid}
    for key, value in sorted(pod.labels):
        # The prefix keeps them apart from the agent's own labels, and a count from each other.
        label = plain = "label_" + re.sub(r"[^A-Za-z0-9_]", "_", key)
        clashes = 0
        while label in labels:
            clashes += 1
            label = f"{plain}_conflict{clashes}"
        labels[label] = value
    return (*named, *labels.items())


class PodNames:
    """Names each device after the one pod that holds it, and the node after one that holds all.

    For Slurm inside Kubernetes, the node is the pod that has the GPUs.
    """

    def __init__(self, pods: Mapping[DeviceKey, set[PodName]]) -> None:
        self._of_device = {key: {pod.name for pod in holders} for key, holders in pods.items()}
        self._of_gpu: dict[str, set[str]] = defaultdict(set)
        for (uuid, _), names in self._of_device.items():
            self._of_gpu[uuid] |= names
        self.of_node = _only(set[str]().union(*self._of_device.values()))

    def of(self, device: Device) -> str:
        uuid = device.gpu.uuid
        names = self._of_device.get(device.key) or self._of_device.get((uuid, None))
        return _only(names or (set() if device.slice else self._of_gpu[uuid])) or ""


def _only(names: set[str]) -> str | None:
    return min(names) if len(names) == 1 else None
