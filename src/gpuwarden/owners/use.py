"""Who really uses a device: each owner's own part, and use without an allocation."""

from collections import defaultdict
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from gpuwarden.model.owners import OVERFLOW, PROCESS, Labels, Owner
from gpuwarden.model.sample import Process, Readings
from gpuwarden.owners.resolver import DeviceOwners, ProcessView

MAX_UNALLOCATED = 8


class Sharer(Struct, frozen=True, gc=False):
    """One of the owners of a device. None means unknown."""

    labels: Labels
    share: float | None
    processes: list[Process] | None


def sharers(source: str, owners: Sequence[Sharer], readings: Readings) -> list[Owner]:
    """Make the owners of a device. Each gets figures of its own only if there are several."""
    if len(owners) == 1:
        return [Owner(source, owners[0].labels)]
    return [with_use(Owner(source, e.labels, e.share), e.processes, readings) for e in owners]


def with_use(owner: Owner, used: list[Process] | None, readings: Readings) -> Owner:
    """Give one of a device's several owners the figures of its processes."""
    memory, utilisation = totals_of(used, readings.has_process_utilisation)
    return replace(owner, memory=memory, utilisation=utilisation)


def unallocated_use(
    readings: Readings, reports: Sequence[DeviceOwners], processes: ProcessView
) -> list[Owner]:
    """Make owners of the processes that use a device which is not allocated to them."""
    unallocated: dict[Labels, list[Process]] = defaultdict(list)
    for process in readings.processes or ():
        known = [each.processes[process.pid] for each in reports if process.pid in each.processes]
        origin = processes.origins.get(process.pid)
        if labels := next(filter(None, known), None):
            unallocated[labels].append(process)
        elif not known and origin and not origin.pod_uid:
            unallocated[()].append(process)
    if not unallocated:
        return []
    users = [Sharer(labels, None, used) for labels, used in _bounded(unallocated).items()]
    return [
        replace(owner, is_allocation=False, pids=tuple(e.pid for e in user.processes or ()))
        for owner, user in zip(sharers(PROCESS, users, readings), users, strict=True)
    ]


def _bounded(unallocated: dict[Labels, list[Process]]) -> dict[Labels, list[Process]]:
    """Merge the surplus into one owner. The first by name stay, and so keep their series."""
    surplus = sorted(labels for labels in unallocated if labels)[MAX_UNALLOCATED:]
    kept = {labels: unallocated[labels] for labels in sorted(unallocated.keys() - surplus)}
    if surplus:
        kept[OVERFLOW] = [process for labels in surplus for process in unallocated[labels]]
    return kept


def totals_of(used: list[Process] | None, has_utilisation: bool) -> tuple[int | None, float | None]:
    """Add up the processes' memory and utilisation. A sum with an unknown term is unknown."""
    if used is None:
        return None, None
    sizes = [each.memory for each in used if each.memory is not None]
    ratios = [each.utilisation for each in used if each.utilisation is not None]
    return (
        sum(sizes) if len(sizes) == len(used) else None,
        round(min(1.0, sum(ratios)), 6) if has_utilisation and len(ratios) == len(used) else None,
    )
