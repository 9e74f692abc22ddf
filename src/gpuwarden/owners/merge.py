"""Puts every source's owners on one cycle's devices."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from gpuwarden.integrations.job_files.resolver import JobFileResolver
from gpuwarden.integrations.job_files.state import JobFiles
from gpuwarden.integrations.kubernetes.resolver import KubeletResolver
from gpuwarden.integrations.kubernetes.state import KubernetesState
from gpuwarden.integrations.slurm.observed_use import ObservedUse
from gpuwarden.integrations.slurm.resolver import SlurmResolver
from gpuwarden.integrations.slurm.state import SlurmState
from gpuwarden.model import catalogue
from gpuwarden.model.devices import ProfilingState
from gpuwarden.model.owners import JOB_FILES, SLURM, Owner, PodName
from gpuwarden.model.sample import Readings
from gpuwarden.model.snapshot import Claims, Device, DeviceKey, SlurmFindings
from gpuwarden.model.units import Drop
from gpuwarden.owners.inventory import Inventory
from gpuwarden.owners.resolver import AllocationState, ProcessView, Resolver
from gpuwarden.owners.use import unallocated_use

_ALLOCATED = {AllocationState.FREE: False, AllocationState.HELD: True}
_NO_SIGHTINGS = ObservedUse()


class Schedulers(NamedTuple):
    """What each has said so far. None is one that is not there."""

    kubernetes: KubernetesState | None = None
    slurm: SlurmState | None = None
    job_files: JobFiles | None = None


class Attribution(NamedTuple):
    devices: tuple[Device, ...]
    unresolved: dict[str, Claims]
    newly_claimed: dict[DeviceKey, float]
    # The pods that were given each device.
    pods: dict[DeviceKey, set[PodName]]
    slurm: SlurmFindings | None
    # To be handed back in the next cycle.
    sightings: ObservedUse


def build_resolvers(
    inventory: Inventory,
    said: Schedulers,
    sight: ProcessView,
    now: float,
    sightings: ObservedUse = _NO_SIGHTINGS,
) -> list[Resolver]:
    kubelet = said.kubernetes and KubeletResolver(inventory, said.kubernetes, sight, now)
    pods = kubelet.holding_pods() if kubelet else {}
    slurm = said.slurm and SlurmResolver(inventory, said.slurm, sight, pods, sightings)
    files = said.job_files and JobFileResolver(inventory, said.job_files)
    return [resolver for resolver in (kubelet, slurm, files) if resolver]


def attribute(
    inventory: Inventory, resolvers: Sequence[Resolver], sight: ProcessView
) -> Attribution:
    pods = next(
        (
            resolver.holding_pods()
            for resolver in resolvers
            if isinstance(resolver, KubeletResolver)
        ),
        {},
    )
    slurm = next((resolver for resolver in resolvers if isinstance(resolver, SlurmResolver)), None)

    newly_claimed: dict[DeviceKey, float] = {}
    for key, since in (item for resolver in resolvers for item in resolver.newly_claimed.items()):
        newly_claimed[key] = max(since, newly_claimed.get(key, since))
    return Attribution(
        tuple(_attributed(device, resolvers, sight) for device in inventory.devices),
        {resolver.source: resolver.unresolved for resolver in resolvers if resolver.is_known},
        newly_claimed,
        pods,
        slurm.findings() if slurm else None,
        slurm.sightings if slurm else _NO_SIGHTINGS,
    )


def _attributed(device: Device, resolvers: Sequence[Resolver], sight: ProcessView) -> Device:
    tenancies = [resolver.tenancy(device) for resolver in resolvers]
    readings = device.readings
    if any(each.since > readings.window_start for each in tenancies):
        readings = _without_window(readings)
    owners = _each_job_once([owner for each in tenancies for owner in each.owners])
    vote = max((each.vote for each in tenancies), default=AllocationState.NOT_OURS)
    return replace(
        device,
        readings=readings,
        owners=(*owners, *unallocated_use(readings, tenancies, sight)),
        allocated=_ALLOCATED.get(vote) if device.allocatable else None,
        doubted_by=tuple(
            resolver.source
            for resolver, each in zip(resolvers, tenancies, strict=True)
            if each.vote is AllocationState.UNKNOWN
        ),
    )


def _each_job_once(owners: list[Owner]) -> list[Owner]:
    """A prolog may still be writing job files for the jobs that Slurm itself names."""
    if SLURM in {owner.source for owner in owners}:
        return [owner for owner in owners if owner.source != JOB_FILES]
    return owners


def _without_window(readings: Readings) -> Readings:
    """The request to drop the baseline reached the worker too late for this window."""
    profiled = {name for name in readings.values if catalogue.FIELDS[name].is_profiled}
    return replace(
        readings,
        values={name: value for name, value in readings.values.items() if name not in profiled},
        absent=readings.absent | dict.fromkeys(profiled, Drop.NO_BASELINE.value),
        profiling=ProfilingState.WARMING,
    )
