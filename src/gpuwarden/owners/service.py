"""Asks all sources of owners, and merges what they report about each device."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Sequence

from msgspec.structs import replace

from gpuwarden.base.tasks import Tasks
from gpuwarden.model import catalogue
from gpuwarden.model.devices import ProfilingState
from gpuwarden.model.diagnosis import Notice
from gpuwarden.model.owners import Owner
from gpuwarden.model.sample import Readings
from gpuwarden.model.snapshot import Device, DeviceKey, Family, Snapshot, SourceStatus
from gpuwarden.model.units import Drop
from gpuwarden.owners.inventory import Inventory
from gpuwarden.owners.resolver import AllocationState, DeviceOwners, ProcessView, Resolver
from gpuwarden.owners.source import OwnerSource
from gpuwarden.owners.use import unallocated_use

_ALLOCATED = {AllocationState.FREE: False, AllocationState.HELD: True}
# Cycles are further apart than this only when the agent stood still.
_LONGEST_STEP = 10.0


class _Failed(Resolver):
    """Stands in for a source that has raised an exception: any device may be held."""

    def __init__(self, source: str, inventory: Inventory) -> None:
        super().__init__(inventory, is_known=False)
        self.source = source

    def owners_of(self, device: Device) -> DeviceOwners:
        pids = (process.pid for process in device.readings.processes or ())
        return DeviceOwners((), AllocationState.UNKNOWN, processes=dict.fromkeys(pids))


class Allocations:
    """What is kept about allocations from one cycle to the next."""

    def __init__(self, report_new_owner: Callable[[DeviceKey], None]) -> None:
        self._report_new_owner = report_new_owner
        self._reported: dict[DeviceKey, float] = {}
        self._seconds: dict[tuple[DeviceKey, object], float] = {}
        self._allocated: set[tuple[DeviceKey, object]] = set()
        self._counted_until = 0.0

    def advance(
        self,
        devices: Sequence[Device],
        resolvers: Sequence[Resolver],
        now: float,
        partly_read: Collection[str],
    ) -> tuple[Device, ...]:
        """Return the devices with their allocated seconds, where their allocation is known.

        A slice that is missing from a `partly_read` GPU may still exist, and keeps its seconds.
        """
        newest: dict[DeviceKey, float] = {}
        for key, since in (item for each in resolvers for item in each.newly_allocated.items()):
            newest[key] = max(since, newest.get(key, since))
        for key, since in newest.items():
            if self._reported.get(key) != since:
                self._report_new_owner(key)
        self._reported = newest

        step, self._counted_until = now - self._counted_until, now
        present: dict[tuple[DeviceKey, object], Device] = {
            (each.key, each.slice and each.slice.identity): each for each in devices
        }
        counted = self._allocated if step <= _LONGEST_STEP else set()
        unseen = {key: kept for key, kept in self._seconds.items() if key[0][0] in partly_read}
        self._seconds = unseen | {
            identity: self._seconds.get(identity, 0.0) + (step if identity in counted else 0.0)
            for identity in present
        }
        self._allocated = {identity for identity, device in present.items() if device.allocated}
        return tuple(
            device
            if device.allocated is None
            else replace(device, allocated_seconds=round(self._seconds[identity], 3))
            for identity, device in present.items()
        )


class OwnerService:
    """Asks every source. One that raises an exception is down, and the others go on."""

    def __init__(
        self, sources: Sequence[OwnerSource], tasks: Tasks, allocations: Allocations
    ) -> None:
        self.sources = sources
        # The last cycle's result of each source that is in use.
        self.resolvers: Sequence[Resolver] = ()
        self._confirming = [e for e in sources if type(e).confirm is not OwnerSource.confirm]
        self._tasks = tasks
        self._allocations = allocations

    @property
    def node_name(self) -> str | None:
        return next((each.node_name for each in self.resolvers if each.node_name), None)

    def unresolved(self) -> dict[str, dict[str, int]]:
        """Count the unresolved allocations by source and reason, zeros included."""
        return {
            each.source: dict.fromkeys(map(str, each.reasons), 0)
            | Counter(each.unresolved.values())
            for each in self.resolvers
            if each.is_known
        }

    async def confirm(self, moment: float, timeout: float) -> None:
        """Wait until the allocations are known as of `moment`, but for `timeout` at most."""
        await self._ask(self._confirming, "confirm", lambda each: each.confirm(moment, timeout))

    async def refresh(self, timeout: float) -> None:
        """Bring the allocations up to date for a repair."""
        await self._ask(self.sources, "refresh", lambda each: each.refresh(timeout))

    def statuses(self) -> list[SourceStatus]:
        found: list[SourceStatus] = []
        for source in self.sources:
            with self._tasks.isolated(source.name, "status"):
                found += source.statuses()
        return found

    def families(self, node_name: str) -> tuple[Family, ...]:
        """Collect the sources' own metrics for the last cycle."""
        found: list[Family] = []
        for resolver in self.resolvers:
            with self._tasks.isolated(resolver.source, "families"):
                found += resolver.families(node_name)
        return tuple(found)

    def notices(self, snapshot: Snapshot) -> list[Notice]:
        """Collect what the log should say about the last cycle's allocations."""
        down, found = {each.name for each in snapshot.sources if not each.up}, list[Notice]()
        for resolver in self.resolvers:
            with self._tasks.isolated(resolver.source, "notices"):
                found += (*resolver.warnings(is_down=resolver.source in down), *resolver.notices())
        return found

    def resolve(
        self, inventory: Inventory, processes: ProcessView, now: float, partly_read: Collection[str]
    ) -> tuple[Device, ...]:
        """Return this cycle's devices with their owners."""
        resolvers: list[Resolver] = []
        reports: list[list[DeviceOwners]] = []
        for source in self.sources:
            if found := self._resolve(source, inventory, processes, resolvers):
                resolvers.append(found[0])
                reports.append(found[1])
        self.resolvers = resolvers
        if not resolvers:
            return self._with_host_owners(tuple(inventory.devices), processes, set())
        merged = [
            _with_owners(device, resolvers, of_device, processes)
            for device, *of_device in zip(inventory.devices, *reports, strict=True)
        ]
        devices = self._allocations.advance(merged, resolvers, now, partly_read)
        claimed = {pid for of_source in reports for each in of_source for pid in each.processes}
        return self._with_host_owners(devices, processes, claimed)

    async def doubts(self, devices: Sequence[Device], snapshot: Snapshot) -> list[str]:
        """List why these devices may be held although they have no owner."""
        found: list[str] = []
        failed = {each.source for each in self.resolvers if isinstance(each, _Failed)}
        for source in self.sources:
            doubts: Sequence[str] = [snapshot.doubt_of(source.name)]
            if source.name not in failed and not self._tasks.has_failed(source.name, "refresh"):
                with self._tasks.isolated(source.name, "doubts"):
                    doubts = await source.doubts(devices, snapshot)
            found += doubts
        return found

    def _with_host_owners(
        self, devices: tuple[Device, ...], processes: ProcessView, claimed: set[int]
    ) -> tuple[Device, ...]:
        for source in self.sources:
            with self._tasks.isolated(source.name, "host_owners"):
                if found := source.host_owners(devices, processes.origins, claimed):
                    return tuple(
                        replace(each, host_owners=found[each.key]) if each.key in found else each
                        for each in devices
                    )
        return devices

    def _resolve(
        self,
        source: OwnerSource,
        inventory: Inventory,
        processes: ProcessView,
        earlier: Sequence[Resolver],
    ) -> tuple[Resolver, list[DeviceOwners]] | None:
        # After a failed `confirm`, the source's allocations may be old.
        if not self._tasks.has_failed(source.name, "confirm"):
            with self._tasks.isolated(source.name, "resolve"):
                found = source.resolve(inventory, processes, earlier)
                return (found, list(map(found.owners_of, inventory.devices))) if found else None
        failed = _Failed(source.name, inventory)
        return failed, [failed.owners_of(each) for each in inventory.devices]

    async def _ask(
        self,
        sources: Sequence[OwnerSource],
        call: str,
        ask: Callable[[OwnerSource], Awaitable[None]],
    ) -> None:
        async def isolated(source: OwnerSource) -> None:
            with self._tasks.isolated(source.name, call):
                await ask(source)

        await asyncio.gather(*map(isolated, sources))


def _with_owners(
    device: Device,
    resolvers: Sequence[Resolver],
    reports: Sequence[DeviceOwners],
    processes: ProcessView,
) -> Device:
    """Merge the reports, one of each resolver. A device is free only if no source is in doubt."""
    readings, node_name, state = device.readings, "", AllocationState.NOT_MANAGED
    owners: list[Owner] = []
    doubted_by: list[str] = []
    for resolver, each in zip(resolvers, reports, strict=True):
        if not (resolver.yields_to and any(e.source in resolver.yields_to for e in owners)):
            owners += each.owners
        if each.state is AllocationState.UNKNOWN:
            doubted_by.append(resolver.source)
        if each.since > readings.window_start:
            readings = _without_profiling(readings)
        state, node_name = max(state, each.state), node_name or each.node_name
    return replace(
        device,
        readings=readings,
        owners=(*owners, *unallocated_use(readings, reports, processes)),
        allocated=_ALLOCATED.get(state) if device.allocatable else None,
        doubted_by=tuple(doubted_by),
        node_name=node_name,
    )


def _without_profiling(readings: Readings) -> Readings:
    """Drop the profiled values, whose window began before the present owner came."""
    profiled = {name for name in readings.values if catalogue.FIELDS[name].is_profiled}
    return replace(
        readings,
        values={name: value for name, value in readings.values.items() if name not in profiled},
        absent=readings.absent | dict.fromkeys(profiled, Drop.NO_BASELINE.value),
        profiling=ProfilingState.WARMING,
    )
