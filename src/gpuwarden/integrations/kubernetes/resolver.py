"""Matches the pods' allocations to the devices.

A ResourceClaim with admin access only looks at its device, so it is not an owner.

On a slice of DRA or HAMi an assignment must also be listed after the reading ended, because NVML
cannot tell a slice from one re-created in its place. DCGM's values wait for such a listing too.
"""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from operator import itemgetter
from typing import ClassVar

from msgspec import Struct

from gpuwarden.integrations.kubernetes import hami
from gpuwarden.integrations.kubernetes import state as kubernetes
from gpuwarden.integrations.kubernetes.device_names import find_device, is_hami_id, parse_plugin_id
from gpuwarden.integrations.kubernetes.findings import explain, explain_hami, explain_init_device
from gpuwarden.integrations.kubernetes.state import (
    Assignment,
    DraDevice,
    HamiDevice,
    KubernetesState,
    Pod,
)
from gpuwarden.model.devices import Slice
from gpuwarden.model.diagnosis import MORE_RIGHTS
from gpuwarden.model.owners import KUBELET, Labels, Owner, PodName, Unresolved
from gpuwarden.model.sample import Process
from gpuwarden.model.snapshot import Device, DeviceKey
from gpuwarden.owners.inventory import Inventory, Unmatched
from gpuwarden.owners.resolver import AllocationState, DeviceOwners, ProcessView, Resolver
from gpuwarden.owners.use import with_use

# How long the last listing stays valid while the kubelet does not answer.
LISTING_KEPT_FOR = 60.0
_SLOW_KUBELET = "slow_kubelet"
_REPLICA = re.compile(r"(?:::|/vgpu)([0-9]+)$")


class MatchedAssignment(Struct, frozen=True, gc=False):
    """An assignment and its pod. `container` is empty where that is not proven."""

    assignment: Assignment
    container: str
    since: float
    pod: Pod | None
    hami: HamiDevice | None = None


class Holder(Struct, frozen=True, gc=False):
    """A container that holds a device. Its `owner` lacks the figures of its own use."""

    owner: Owner
    container: str
    pod: Pod | None


class _Described(Struct, frozen=True):
    """The holders that were made of some assignments, once these had been matched to a slice."""

    held: list[MatchedAssignment]
    slice: Slice | None
    holders: list[Holder]
    since: float


class KubeletResolver(Resolver):
    """The allocations of one answer of the kubelet."""

    source = KUBELET
    reasons: ClassVar = {
        **Resolver.reasons,
        Unresolved.NO_PLACEMENT: f"its name gives a placement; to read those, {MORE_RIGHTS}",
        Unresolved.CONFLICT: "its name and its UUID mean different devices; restart the DRA driver",
        Unresolved.UNKNOWN_NAME: "its name has no known form; under DRA, grant ResourceSlices",
        _SLOW_KUBELET: "the kubelet confirms it too late; find out why the kubelet is so busy",
        hami.NO_POD_METADATA: (
            "under HAMi only a pod's annotation names its GPU; give --pod-metadata (in the chart, "
            "podMetadata.enabled), and check that the source pods is up"
        ),
        hami.BAD_ANNOTATION: (
            "HAMi's annotation on the pod is missing or not to be trusted, so the pod may be on "
            "any GPU; delete the pod, and have HAMi's scheduler place it again"
        ),
    }

    def __init__(
        self,
        inventory: Inventory,
        state: KubernetesState,
        processes: ProcessView,
        now: float,
        last: "KubeletResolver | None" = None,
    ) -> None:
        """Everything is matched afresh. The `last` resolver only saves building equal labels."""
        listing = state.listing
        if listing and not state.kubelet_up:
            if now < listing.asked + LISTING_KEPT_FOR:
                self.expires = listing.asked + LISTING_KEPT_FOR
            else:
                listing = None
        super().__init__(inventory, is_known=listing is not None)
        self._state = state
        self._up = state.kubelet_up
        self._listing = listing = listing or kubernetes.Listing(-math.inf, frozenset(), {})
        self._processes = processes
        self._is_watching = state.pods_true_until == math.inf
        self._pods_by_cgroup = {pod.cgroup_uid: pod for pod in state.pods}
        self._is_named_after_pods = False
        self._proven: dict[DeviceKey, list[MatchedAssignment]] = defaultdict(list)
        self._holding: dict[DeviceKey, set[PodName]] = defaultdict(set)
        self._described: dict[DeviceKey, _Described] = {}
        self._described_last = last._described if last else {}
        # The slices whose profiled values are newer than the listing, and may be a successor's.
        self._profiled_later: set[DeviceKey] = set()
        self._pods_in_doubt: set[PodName] = set()
        self._pods_with_dra: set[PodName] = set()
        pods = {pod.name: pod for pod in state.pods}
        self._under_hami = hami.hami_assignments(listing.since)
        self._hami_matches: dict[PodName, Mapping[Assignment, HamiDevice] | hami.Unproven] = {}
        for assignment, container in _proven_containers(listing.since).items():
            named, since = assignment.device, listing.since[assignment]
            # An assignment that is newer than the watch may be a new pod's, under the same name.
            pod = pods.get(assignment.pod) if since <= state.pods_true_until else None
            since = max(since, pod.replaced_at) if pod else since
            if isinstance(named, DraDevice):
                self._pods_with_dra.add(assignment.pod)
                if state.admin_access.get(named):
                    continue
            if pod and pod.phase in kubernetes.FINISHED:
                continue
            found, given = self._find(assignment, pod)
            if named in state.access_pending and not isinstance(found, Unmatched):
                found = Unmatched(Unresolved.UNCONFIRMED, [found])
            if not isinstance(found, Unmatched):
                self._enter(MatchedAssignment(assignment, container, since, pod, given), found)
            elif found.reason:
                self.reject(named, found, since)
                self._pods_in_doubt.add(assignment.pod)
        self._doubt_init_containers()

    def name_after_pods(self) -> None:
        """Name each device after the one pod that holds it, and the node after one that holds all.

        For Slurm inside Kubernetes, the node is the pod that has the GPUs.
        """
        self._is_named_after_pods = True
        self.node_name = _only_name(pod for pods in self._holding.values() for pod in pods)

    def holding_pods(self) -> dict[DeviceKey, set[PodName]]:
        return {key: pods for key, pods in self._holding.items() if pods}

    def owners_of(self, device: Device) -> DeviceOwners:
        described = self._describe(device)
        own, known = self._sort_processes(device, described.holders)
        owners = [each.owner for each in described.holders]
        if own and len(owners) > 1:
            owners = [with_use(each, own.get(each.labels), device.readings) for each in owners]
        name = self._pod_name(device) if self._is_named_after_pods else ""
        since = math.inf if device.key in self._profiled_later else described.since
        return DeviceOwners(owners, self._state_of(device, known), since, known, name)

    def explain(self, allocation: Hashable) -> Iterator[str]:
        if isinstance(allocation, hami.InitDevice):
            return explain_init_device(allocation)
        for name, listed in self._under_hami.items():
            for each in listed:
                if each.device == allocation and (found := self._hami_matches.get(name)):
                    return explain_hami(each, found)
        assert isinstance(allocation, str | DraDevice)
        return explain(self._state, self.inventory, allocation)

    def _describe(self, device: Device) -> _Described:
        key = device.key
        held, found = self._proven[key], self._described_last.get(key)
        if found is None or found.held != held or found.slice != device.slice:
            since = max((each.since for each in held), default=-math.inf)
            found = _Described(held, device.slice, _holders_of(device, held), since)
        self._described[key] = found
        return found

    def _find(
        self, assignment: Assignment, pod: Pod | None
    ) -> tuple[Device | Unmatched, HamiDevice | None]:
        """Find an assignment's device, and under HAMi what the pod's annotation says of it."""
        listed = self._under_hami.get(assignment.pod, ())
        if not (listed and is_hami_id(assignment.device)):
            return find_device(assignment.device, self.inventory, self._state), None
        if (found := self._hami_matches.get(assignment.pod)) is None:
            found = hami.match(listed, pod, is_watching=self._is_watching)
            self._hami_matches[assignment.pod] = found
        if isinstance(found, hami.Unproven):
            return Unmatched(found.reason, self.inventory.devices), None
        return hami.find_hami_device(found[assignment], self.inventory), found[assignment]

    def _doubt_init_containers(self) -> None:
        """HAMi may give an init container another GPU than the rest of its pod."""
        devices = [
            each
            for pod in self._state.pods
            if pod.hami and pod.phase not in kubernetes.FINISHED
            for each in hami.init_devices(pod, self._under_hami.get(pod.name, ()))
        ]
        # Where another plugin hands out the GPUs, such an annotation means nothing.
        ids = (each.device for each in self._listing.since if isinstance(each.device, str))
        if not devices or any(e.startswith("GPU-") and parse_plugin_id(e) for e in ids):
            return
        for each in devices:
            found = hami.find_hami_device(each.device, self.inventory)
            on = [found] if isinstance(found, Device) else found.candidates
            if on := [e for e in on if each.pod not in self._holding[e.key]]:
                self.reject(each, Unmatched(Unresolved.UNCONFIRMED, on), math.inf)
                self._pods_in_doubt.add(each.pod)

    def _enter(self, held: MatchedAssignment, device: Device) -> None:
        named = held.assignment.device
        proven = self.accept(named, device, held.since)
        if (isinstance(named, DraDevice) or held.hami) and device.slice:
            is_new = held.since > device.read_from
            proven = self._up and not is_new and self._listing.asked >= device.read_until
            if not proven:
                slow = self._up and not is_new
                self.unresolved[named] = _SLOW_KUBELET if slow else Unresolved.UNCONFIRMED
            elif device.profiled_at > self._listing.asked:
                self._profiled_later.add(device.key)
        key = device.key
        if proven:
            self._proven[key].append(held)
        if proven or self._up:
            self._holding[key].add(held.assignment.pod)

    def _pod_name(self, device: Device) -> str:
        uuid = device.gpu.uuid
        pods = self._holding[device.key] or self._holding[uuid, None]
        if not pods and not device.slice:
            pods = {pod for key, each in self._holding.items() if key[0] == uuid for pod in each}
        return _only_name(pods) or ""

    def _state_of(self, device: Device, uninvited: Mapping[int, Labels | None]) -> AllocationState:
        if self._holding[device.key]:
            return AllocationState.HELD
        is_free = self._up and not self.is_in_doubt(device)
        # A pod under HAMi that works here may have been given this GPU, whatever it claims.
        for labels in map(dict, filter(None, uninvited.values())):
            is_free &= PodName(labels["namespace"], labels["pod"]) not in self._under_hami
        return AllocationState.FREE if is_free else AllocationState.UNKNOWN

    def _sort_processes(
        self, device: Device, found: Sequence[Holder]
    ) -> tuple[dict[Labels, list[Process]], dict[int, Labels | None]]:
        """Return each holder's processes, where all are known, and the other pods' PIDs."""
        processes, view = device.readings.processes, self._processes
        measured = view.lists_are_whole and processes is not None
        own: dict[Labels, list[Process]] = {e.owner.labels: [] for e in found if e.pod and measured}
        known: dict[int, Labels | None] = {}
        for process in processes or ():
            origin = view.origins.get(process.pid)
            if origin is None:  # it may be anybody's
                own.clear()
            elif pod := self._pods_by_cgroup.get(origin.pod_uid):
                container = pod.containers.get(origin.container_id, "")
                of_pod = [each for each in found if each.pod and each.pod.uid == pod.uid]
                candidates = [e for e in of_pod if not container or e.container in (container, "")]
                if len(candidates) == 1:
                    own.get(candidates[0].owner.labels, []).append(process)
                elif candidates:
                    for each in candidates:
                        own.pop(each.owner.labels, None)
                elif self._has_no_allocation(pod, device):
                    known[process.pid] = _pod_labels(pod.name, container, pod)
            elif origin.pod_uid and not self._is_watching:  # a new pod under a holder's name?
                own.clear()
        return own, known

    def _has_no_allocation(self, pod: Pod, device: Device) -> bool:
        """Whether the pod surely has not been given the device.

        The kubelet omits init containers, force-deleted pods and, before 1.34, DRA.
        """
        return (
            self._up
            and self._is_watching
            and self._listing.asked >= device.read_until
            and pod.phase == "Running"
            and not pod.terminating
            and pod.name in self._listing.pods
            and pod.name not in self._pods_in_doubt
            and pod.name not in self._holding[device.key]
            and pod.name not in self._holding[device.gpu.uuid, None]
            and (pod.name in self._pods_with_dra or not pod.uses_dra)
        )


def _proven_containers(listed: Collection[Assignment]) -> dict[Assignment, str]:
    """Return each assignment's container, or an empty name where it is not proven.

    A container may use part of a ResourceClaim, and is listed with all of it regardless.
    """
    claimed = [(each, each.device) for each in listed if isinstance(each.device, DraDevice)]
    users = defaultdict(set)
    for each, dra in claimed:
        users[dra.claim].add((each.pod, each.container))
    shared = {each for each, dra in claimed if dra.claim_size > 1 and len(users[dra.claim]) > 1}
    return {each: "" if each in shared else each.container for each in listed}


def _holders_of(device: Device, held: Sequence[MatchedAssignment]) -> list[Holder]:
    """Return one holder for each set of labels, with its share of the allocated replicas.

    Under HAMi the shares go by the memory that each was given.
    """
    by_labels: dict[Labels, tuple[MatchedAssignment, dict[str | DraDevice, int]]] = {}
    is_by_memory = all(each.hami and each.hami.mib for each in held)
    for each in held:
        labels = _pod_labels(each.assignment.pod, each.container, each.pod)
        if isinstance(name := each.assignment.device, DraDevice):
            labels += _dra_labels(name, device)
        weight = each.hami.mib if each.hami and is_by_memory else 1
        by_labels.setdefault(labels, (each, {}))[1][name] = weight
    total = sum([sum(named.values()) for _, named in by_labels.values()])
    holders = []
    for labels, (first, named) in sorted(by_labels.items(), key=itemgetter(0)):
        share = sum(named.values()) / total if len(by_labels) > 1 else None
        of_pod = first.pod.labels if first.pod else ()
        owner = Owner(KUBELET, labels, share, replicas=_replicas(named), pod_labels=of_pod)
        holders.append(Holder(owner, first.container, first.pod))
    return holders


def _replicas(names: Iterable[str | DraDevice]) -> tuple[str, ...]:
    found = [_REPLICA.search(each) for each in names if isinstance(each, str)]
    return tuple(sorted([each[1] for each in found if each]))


def _dra_labels(dra: DraDevice, device: Device) -> Labels:
    labels: Labels = (
        ("dra_claim_name", dra.claim_name),
        ("dra_claim_namespace", dra.claim_namespace),
        ("dra_driver_name", kubernetes.NVIDIA_DRA_DRIVER),
        ("dra_pool_name", dra.pool),
        ("dra_device_name", dra.name),
    )
    if part := device.slice:
        uuid = next(iter(part.uuids), "")
        labels += (("dra_mig_profile", part.profile), ("dra_mig_device_uuid", uuid))
    return labels


def _pod_labels(name: PodName, container: str, pod: Pod | None) -> Labels:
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


def _only_name(pods: Iterable[PodName]) -> str | None:
    names = {pod.name for pod in pods}
    return names.pop() if len(names) == 1 else None
