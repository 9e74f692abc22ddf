"""Puts owners on one cycle's devices.

A claim counts for a reading only if the kubelet listed it before that reading began. On a DRA
slice it must also be listed after the reading ended, because NVML cannot tell a slice from one
re-created in its place.
"""

import math
from collections import defaultdict
from typing import NamedTuple

from msgspec.structs import replace

from gpuwarden.model import catalogue
from gpuwarden.model.claims import Claim, DraDevice, Evidence, Listing, Pod, PodName
from gpuwarden.model.devices import ProfilingState
from gpuwarden.model.owners import Unresolved
from gpuwarden.model.sample import Readings
from gpuwarden.model.snapshot import Device, DeviceKey
from gpuwarden.model.units import Drop
from gpuwarden.ownership.holders import Held, holders_of, proven_containers
from gpuwarden.ownership.inventory import Inventory, Miss
from gpuwarden.ownership.pods import PodIndex
from gpuwarden.ownership.resolve import resolve
from gpuwarden.ownership.use import Sight, owners_of

# How long the last listing stands in for a kubelet that does not answer.
OUTAGE_MEMORY = 60.0
_FINISHED = ("Succeeded", "Failed")


class Attribution(NamedTuple):
    devices: tuple[Device, ...]
    # None while there is no listing to judge by.
    unresolved: dict[str | DraDevice, Unresolved] | None
    # For each device that got a claim after its last reading began, when that was.
    newly_claimed: dict[DeviceKey, float]


def listing_expires(evidence: Evidence) -> float:
    if evidence.listing and not evidence.kubelet_up:
        return evidence.listing.asked + OUTAGE_MEMORY
    return math.inf


def attribute(inventory: Inventory, evidence: Evidence, sight: Sight, now: float) -> Attribution:
    listing = evidence.listing if now < listing_expires(evidence) else None
    book = _Book(inventory, evidence, listing or Listing(-math.inf, frozenset(), {}))
    devices = tuple(book.attributed(device, sight) for device in inventory.devices)
    return Attribution(devices, book.unresolved if listing else None, book.newly_claimed)


class _Book:
    """Every claim, entered under its device."""

    def __init__(self, inventory: Inventory, evidence: Evidence, listing: Listing) -> None:
        self.unresolved: dict[str | DraDevice, Unresolved] = {}
        self.newly_claimed: dict[DeviceKey, float] = {}
        self._up = evidence.kubelet_up
        self._listing = listing
        self._pods = PodIndex(evidence)
        self._proven: dict[DeviceKey, list[Held]] = defaultdict(list)
        self._claimants: dict[DeviceKey, set[PodName]] = defaultdict(set)
        self._in_doubt: set[DeviceKey] = set()
        self._pods_in_doubt: set[PodName] = set()
        self._pods_with_dra: set[PodName] = set()
        # A slice that is younger than the readings cannot be expected in them.
        self._oldest_reading = min(
            (each.read_from for each in inventory.devices if each.up), default=math.inf
        )
        for claim, container in proven_containers(listing.since).items():
            since = listing.since[claim]
            pod = self._pods.named(claim.pod, since)
            held = Held(claim, container, max(since, pod.replaced_at) if pod else since, pod)
            if isinstance(claim.device, DraDevice):
                self._pods_with_dra.add(claim.pod)
            if held.pod and held.pod.phase in _FINISHED:
                continue
            found = resolve(claim.device, inventory, evidence)
            if isinstance(found, Miss):
                self._enter_miss(held, found)
            else:
                self._enter(held, found)

    def attributed(self, device: Device, sight: Sight) -> Device:
        key, readings = device.key, device.readings
        held = self._proven[key]
        if any(each.since > readings.window_start for each in held):
            readings = _without_window(readings)
        owners = owners_of(
            readings,
            holders_of(device, held),
            sight,
            self._pods,
            lambda pod: self._has_no_allocation(pod, device),
        )
        return replace(device, readings=readings, owners=owners, allocated=self._allocated(device))

    def _enter_miss(self, held: Held, miss: Miss) -> None:
        if miss.reason is None:
            return
        early = miss.reason is Unresolved.NOT_FOUND and held.since > self._oldest_reading
        self.unresolved[held.claim.device] = Unresolved.UNCONFIRMED if early else miss.reason
        self._in_doubt.update(suspect.key for suspect in miss.suspects)
        self._pods_in_doubt.add(held.claim.pod)

    def _enter(self, held: Held, device: Device) -> None:
        key = device.key
        is_new = held.since > device.read_from
        if is_new:
            self.newly_claimed[key] = max(held.since, self.newly_claimed.get(key, held.since))
        if _may_be_recreated(held.claim, device):
            proven = self._up and not is_new and self._listing.asked >= device.read_until
        else:
            # A device that is down has no values that a new owner could inherit.
            proven = not is_new or not device.up
        if proven:
            self._proven[key].append(held)
        else:
            slow = self._up and not is_new
            self.unresolved[held.claim.device] = (
                Unresolved.SLOW_KUBELET if slow else Unresolved.UNCONFIRMED
            )
        if proven or self._up:
            self._claimants[key].add(held.claim.pod)

    def _allocated(self, device: Device) -> bool | None:
        if not device.allocatable:
            return None
        if self._claimants[device.key]:
            return True
        # Whether a pod that was given a partitioned GPU whole uses its slices, nobody can tell.
        in_doubt = device.key in self._in_doubt or self._claimants[device.gpu.uuid, None]
        return False if self._up and not in_doubt else None

    def _has_no_allocation(self, pod: Pod, device: Device) -> bool:
        """The kubelet omits init containers, force-deleted pods and, before 1.34, DRA."""
        return (
            self._up
            and self._pods.is_live
            and self._listing.asked >= device.read_until
            and pod.phase == "Running"
            and not pod.terminating
            and pod.name in self._listing.pods
            and pod.name not in self._pods_in_doubt
            and pod.name not in self._claimants[device.key]
            and pod.name not in self._claimants[device.gpu.uuid, None]
            and (pod.name in self._pods_with_dra or not pod.uses_dra)
        )


def _may_be_recreated(claim: Claim, device: Device) -> bool:
    return isinstance(claim.device, DraDevice) and device.slice is not None


def _without_window(readings: Readings) -> Readings:
    """The request to drop the baseline reached the worker too late for this window."""
    profiled = {name for name in readings.values if catalogue.FIELDS[name].is_profiled}
    return replace(
        readings,
        values={name: value for name, value in readings.values.items() if name not in profiled},
        absent=readings.absent | dict.fromkeys(profiled, Drop.NO_BASELINE.value),
        profiling=ProfilingState.WARMING,
    )
