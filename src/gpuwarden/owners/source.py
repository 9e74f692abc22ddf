"""The interface of a source of owners, such as a scheduler."""

import time
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import NamedTuple

from gpuwarden.model.owners import Origin, Owner
from gpuwarden.model.snapshot import Device, DeviceKey, Snapshot, SourceStatus
from gpuwarden.model.usage import Run, UsageRecord
from gpuwarden.owners.inventory import Inventory
from gpuwarden.owners.resolver import ProcessView, Resolver

# The longest that a cycle waits for a source on a local disk, which answers at once or not soon.
LOCAL_TIMEOUT = 0.25


class Unused(NamedTuple):
    """Why a source names no owners on this node, and how to turn it on."""

    cause: str
    remedy: str
    is_scheduler: bool = True


class OwnerSource:
    """Follows one scheduler's allocations, and matches them to the devices of each cycle."""

    # The value of the label `source`.
    name: str
    # The longest that it takes to notice a change while it works.
    period = 1.0

    def start(self) -> None:
        """Hand the source's tasks to `Tasks.supervise`."""

    async def confirm(self, moment: float, timeout: float) -> None:
        """Wait until the allocations are known as of `moment`, but for `timeout` at most."""

    def resolve(
        self, inventory: Inventory, processes: ProcessView, earlier: Sequence[Resolver]
    ) -> Resolver | None:
        """Match the allocations to this cycle's devices. None if the scheduler is not here.

        `earlier` has the results of the sources that stand before this one in the registry.
        """
        return None

    def host_owners(
        self, devices: Sequence[Device], origins: Mapping[int, Origin], claimed: Container[int]
    ) -> Mapping[DeviceKey, tuple[Owner, ...]]:
        """Name who uses the devices outside any pod or job, once all sources have resolved.

        `claimed` has the PIDs that some scheduler takes for its own.
        """
        return {}

    def statuses(self) -> Sequence[SourceStatus]:
        """Report whether the source is up, for `gpuwarden_source_up`."""
        return ()

    def is_current(self) -> bool:
        """Whether the owners that it shows are up to date, so that usage may be counted."""
        return all(each.up for each in self.statuses() if each.name == self.name)

    def follow_runs(self, since: float | None, running: Sequence[UsageRecord]) -> None:
        """Begin to keep `runs`. It is called once, and only in an agent that counts usage.

        After a restart, also find the runs that have ended `since` that Unix time, and the ends
        of the records that were still `running`.
        """

    def runs(self) -> Iterable[Run]:
        """List what the scheduler itself says about the runs that hold devices, or just did.

        It is called in each cycle. Keep an ended run for at least a minute. Leave out one whose
        end cannot be found out, and its records end when it was last shown.
        """
        return ()

    def is_starting(self, snapshot: Snapshot) -> bool:
        """Whether the snapshot lacks a first answer that is due, so a command should wait."""
        return False

    def unused(self) -> Unused | None:
        """Tell `doctor` why the source names no owners here. None while it is in use."""
        return None

    async def refresh(self, timeout: float) -> None:
        """Bring the allocations up to date for a repair, which can wait longer than a cycle."""
        await self.confirm(time.monotonic(), timeout)

    async def doubts(self, devices: Sequence[Device], snapshot: Snapshot) -> Sequence[str]:
        """List why these devices may be held although they have no owner. A reset waits on each."""
        # Any allocation that matches no device may be on a GPU that has never been read.
        is_unread = any(device.read_until < 0 for device in devices)
        if any(self.name in device.doubted_by for device in devices) or (
            is_unread and snapshot.unresolved_count(self.name)
        ):
            return [snapshot.doubt_of(self.name)]
        return []


class SourceOff(OwnerSource):
    """Stands in for a source that the settings turn off, so that `doctor` can say so."""

    def __init__(self, name: str, cause: str, remedy: str, *, is_scheduler: bool = True) -> None:
        self.name = name
        self._unused = Unused(cause, remedy, is_scheduler)

    def unused(self) -> Unused:
        return self._unused
