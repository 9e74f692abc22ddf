"""The base class that matches one source's allocations to the devices of one cycle."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from enum import IntEnum
from typing import ClassVar, NamedTuple

from msgspec import Struct

from gpuwarden.model.diagnosis import Notice, warning
from gpuwarden.model.owners import Labels, Origin, Owner, PodName, Unresolved
from gpuwarden.model.snapshot import Device, DeviceKey, Family
from gpuwarden.owners.inventory import Inventory, Unmatched

COMMON_REASONS: Mapping[str, str] = {
    Unresolved.NOT_FOUND: "no such device exists now; compare with 'nvidia-smi -L'",
    Unresolved.UNCONFIRMED: (
        "the allocation is newer than the device's last reading, or its source is down; wait for "
        "the next cycle, and see the findings on the sources"
    ),
}


class ProcessView(NamedTuple):
    """The processes that could be looked up, and whether NVML's lists are known to be whole."""

    origins: Mapping[int, Origin]
    lists_are_whole: bool


class AllocationState(IntEnum):
    """Whether a device is allocated, according to one source. The highest of all counts."""

    NOT_MANAGED = 0
    FREE = 1
    UNKNOWN = 2
    HELD = 3


class DeviceOwners(Struct, frozen=True, gc=False):
    """What one source reports about one device."""

    owners: Sequence[Owner]
    state: AllocationState
    # When the last of the owners got the device. Infinity if it may have changed hands since.
    since: float = -math.inf
    # By PID, the processes that the source knows. Those without an allocation here have labels.
    processes: Mapping[int, Labels | None] = {}
    # The device's `node_name`, where it differs from the node's.
    node_name: str = ""


class Resolver(ABC):
    """One source's allocations, matched to the devices of one cycle.

    A subclass passes each allocation to `accept` or `reject`. An allocation is named by anything
    hashable whose `str` an operator understands.
    """

    source: str
    # Why an allocation may have no owner series: each value of the label `reason`, with its cause
    # and remedy.
    reasons: ClassVar[Mapping[str, str]] = COMMON_REASONS
    # This source's owners are left out on a device for which one of these sources names any.
    yields_to: Collection[str] = ()
    # What this source calls the node. The first source with a name decides.
    node_name: str | None = None
    # When to resolve again, even if nothing changes.
    expires = math.inf

    def __init__(self, inventory: Inventory, *, is_known: bool) -> None:
        self.inventory = inventory
        # False while the source has no list of allocations.
        self.is_known = is_known
        # The reason for each allocation that has no owner series.
        self.unresolved: dict[Hashable, str] = {}
        # For each device that was allocated after its last reading began, when that was.
        self.newly_allocated: dict[DeviceKey, float] = {}
        self._in_doubt: set[DeviceKey] = set()
        self._held_partitioned_gpus: set[str] = set()
        # A slice that is younger than the readings cannot be expected in them.
        self._oldest_reading = min(
            (each.read_from for each in inventory.devices if each.up), default=math.inf
        )

    @abstractmethod
    def owners_of(self, device: Device) -> DeviceOwners:
        """Report the device's owners, and whether it is allocated."""

    def explain(self, allocation: Hashable) -> Iterable[str]:
        """Tell `doctor` how far an unresolved allocation could be followed towards its device."""
        return ()

    def remedy(self, reason: str) -> str:
        return self.reasons.get(reason) or f"the reason is {reason}; run 'gpuwarden doctor'"

    def is_logged(self, reason: str, *, is_down: bool) -> bool:
        """Whether an unresolved allocation is worth a warning, given that the source `is_down`."""
        return reason != Unresolved.UNCONFIRMED

    def warnings(self, *, is_down: bool) -> Iterator[Notice]:
        """Name the allocations whose owners are not shown."""
        for allocation, reason in self.unresolved.items():
            if self.is_logged(reason, is_down=is_down):
                yield warning(f"the owner of {allocation} is not shown: {self.remedy(reason)}")

    def notices(self) -> Iterable[Notice]:
        """List what else the log and `doctor` should say about the source."""
        return ()

    def families(self, node_name: str) -> Iterable[Family]:
        """List the source's own metrics."""
        return ()

    def holding_pods(self) -> Mapping[DeviceKey, set[PodName]]:
        """List the pods that hold each device, for a scheduler that itself runs in a pod."""
        return {}

    def accept(self, allocation: Hashable, device: Device, since: float) -> bool:
        """Record an allocation of the device, and return whether to show its owner.

        It counts for a reading only if it was there before that reading began.
        """
        if not device.allocatable and device.slice is None:
            # Nobody can tell whether the owner of a partitioned GPU uses its slices.
            self._held_partitioned_gpus.add(device.gpu.uuid)
        if since <= device.read_from:
            return True
        self.newly_allocated[device.key] = max(since, self.newly_allocated.get(device.key, since))
        # A device that is down has no values that a new owner could inherit.
        if device.up:
            self.unresolved[allocation] = Unresolved.UNCONFIRMED
        return not device.up

    def reject(self, allocation: Hashable, unmatched: Unmatched, since: float) -> None:
        """Record an allocation that matches no device. Its candidates are then in doubt."""
        if reason := unmatched.reason:
            is_early = reason == Unresolved.NOT_FOUND and since > self._oldest_reading
            self.unresolved[allocation] = Unresolved.UNCONFIRMED if is_early else reason
            self._in_doubt.update(device.key for device in unmatched.candidates)

    def is_in_doubt(self, device: Device) -> bool:
        """Whether an allocation that was not matched to the device may cover it all the same."""
        return device.key in self._in_doubt or device.gpu.uuid in self._held_partitioned_gpus
