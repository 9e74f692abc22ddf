"""Puts what every source reports about a device on that device."""

from collections.abc import Sequence

from msgspec.structs import replace

from gpuwarden.model import catalogue
from gpuwarden.model.devices import ProfilingState
from gpuwarden.model.owners import Owner
from gpuwarden.model.sample import Readings
from gpuwarden.model.snapshot import Device
from gpuwarden.model.units import Drop
from gpuwarden.owners.resolver import AllocationState, DeviceClaims, ProcessView, Resolver
from gpuwarden.owners.use import unallocated_use

_ALLOCATED = {AllocationState.FREE: False, AllocationState.HELD: True}


def with_owners(
    device: Device,
    resolvers: Sequence[Resolver],
    claims: Sequence[DeviceClaims],
    processes: ProcessView,
) -> Device:
    """Merge the claims, one of each resolver. A device is free only if no source is in doubt."""
    readings, node_name, state = device.readings, "", AllocationState.NOT_MANAGED
    owners: list[Owner] = []
    doubted_by: list[str] = []
    for resolver, each in zip(resolvers, claims, strict=True):
        if not (resolver.yields_to and any(e.source in resolver.yields_to for e in owners)):
            owners += each.owners
        if each.state is AllocationState.UNKNOWN:
            doubted_by.append(resolver.source)
        state, node_name = max(state, each.state), node_name or each.node_name
    if any(each.since > readings.window_start for each in claims):
        readings = _without_profiling(readings)
    return replace(
        device,
        readings=readings,
        owners=(*owners, *unallocated_use(readings, claims, processes)),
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
