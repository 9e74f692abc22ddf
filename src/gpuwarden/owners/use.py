"""Who really uses a device: the sharers' own parts, and use without an allocation."""

from collections import defaultdict
from collections.abc import Sequence

from msgspec import Struct

from gpuwarden.model.owners import PROCESS, Labels, Owner
from gpuwarden.model.sample import Process, Readings
from gpuwarden.owners.resolver import DeviceClaims, ProcessView

MAX_UNALLOCATED = 8
_OVERFLOW: Labels = (("overflow", "true"),)


class Sharer(Struct, frozen=True, gc=False):
    """None is unknown."""

    labels: Labels
    share: float | None
    processes: list[Process] | None


def sharers(source: str, members: Sequence[Sharer], readings: Readings) -> list[Owner]:
    """One that is alone has no figures."""
    if len(members) == 1:
        return [Owner(source, members[0].labels)]
    return [
        Owner(source, e.labels, e.share, *_totals(e.processes, readings.has_process_utilisation))
        for e in members
    ]


def unallocated_use(
    readings: Readings, tenancies: Sequence[DeviceClaims], sight: ProcessView
) -> list[Owner]:
    strangers: dict[Labels, list[Process]] = defaultdict(list)
    for process in readings.processes or ():
        known = [each.processes[process.pid] for each in tenancies if process.pid in each.processes]
        origin = sight.origins.get(process.pid)
        if labels := next(filter(None, known), None):
            strangers[labels].append(process)
        elif not known and origin and not origin.pod_uid:
            strangers[()].append(process)
    if not strangers:
        return []
    members = [Sharer(labels, None, used) for labels, used in _bounded(strangers).items()]
    return sharers(PROCESS, members, readings)


def _bounded(strangers: dict[Labels, list[Process]]) -> dict[Labels, list[Process]]:
    """Chosen by name, so that the same ones keep their series from cycle to cycle."""
    surplus = sorted(labels for labels in strangers if labels)[MAX_UNALLOCATED:]
    kept = {labels: strangers[labels] for labels in sorted(strangers.keys() - surplus)}
    if surplus:
        kept[_OVERFLOW] = [process for labels in surplus for process in strangers[labels]]
    return kept


def _totals(used: list[Process] | None, has_utilisation: bool) -> tuple[int | None, float | None]:
    """A sum with an unknown term is unknown."""
    if used is None:
        return None, None
    sizes = [each.memory for each in used if each.memory is not None]
    ratios = [each.utilisation for each in used if each.utilisation is not None]
    return (
        sum(sizes) if len(sizes) == len(used) else None,
        round(min(1.0, sum(ratios)), 6) if has_utilisation and len(ratios) == len(used) else None,
    )
