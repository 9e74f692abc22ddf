"""What the books of all sources have in common."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from enum import IntEnum
from typing import NamedTuple

from gpuwarden.integrations.kubernetes.state import DraDevice
from gpuwarden.model.owners import Labels, Origin, Owner, Unresolved
from gpuwarden.model.snapshot import Claims, Device, DeviceKey
from gpuwarden.owners.inventory import Inventory, Unmatched


class ProcessView(NamedTuple):
    """The processes that could be looked up, and whether NVML's lists are known to be whole."""

    origins: Mapping[int, Origin]
    lists_are_whole: bool


class AllocationState(IntEnum):
    """Whether a device is handed out. The highest of all sources counts."""

    NOT_OURS = 0
    FREE = 1
    UNKNOWN = 2
    HELD = 3


class DeviceClaims(NamedTuple):
    """One source's word on one device."""

    owners: list[Owner]
    vote: AllocationState
    # When the last of the owners came.
    since: float
    # By PID, the processes that it knows. Those without an allocation here have labels.
    processes: dict[int, Labels | None]


class Resolver(ABC):
    """One source's claims, each entered under its device.

    A claim counts for a reading only if it was there before that reading began.
    """

    source: str

    def __init__(self, inventory: Inventory, *, is_known: bool) -> None:
        self.inventory = inventory
        # False while there are no claims to judge by.
        self.is_known = is_known
        self.unresolved: Claims = {}
        # For each device that got a claim after its last reading began, when that was.
        self.newly_claimed: dict[DeviceKey, float] = {}
        self._in_doubt: set[DeviceKey] = set()
        self._whole_boards: set[str] = set()
        # A slice that is younger than the readings cannot be expected in them.
        self._oldest_reading = min(
            (each.read_from for each in inventory.devices if each.up), default=math.inf
        )

    @abstractmethod
    def tenancy(self, device: Device) -> DeviceClaims: ...

    def _note_miss(self, named: str | DraDevice, miss: Unmatched, since: float) -> None:
        if miss.reason:
            early = miss.reason is Unresolved.NOT_FOUND and since > self._oldest_reading
            self.unresolved[named] = Unresolved.UNCONFIRMED if early else miss.reason
            self._in_doubt.update(suspect.key for suspect in miss.candidates)

    def _note_claim(self, named: str | DraDevice, device: Device, since: float) -> bool:
        """Returns whether it counts for the device's last reading."""
        if not device.allocatable and device.slice is None:
            # Whether the owner of a partitioned GPU uses its slices, nobody can tell.
            self._whole_boards.add(device.gpu.uuid)
        if since <= device.read_from:
            return True
        self.newly_claimed[device.key] = max(since, self.newly_claimed.get(device.key, since))
        # A device that is down has no values that a new owner could inherit.
        if device.up:
            self.unresolved[named] = Unresolved.UNCONFIRMED
        return not device.up

    def _is_in_doubt(self, device: Device) -> bool:
        return device.key in self._in_doubt or device.gpu.uuid in self._whole_boards
