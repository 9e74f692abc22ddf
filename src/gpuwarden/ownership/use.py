"""Who really uses a device: the sharers' own parts, and use without an allocation."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from gpuwarden.model.claims import Origin, Pod
from gpuwarden.model.owners import KUBELET, PROCESS, Labels, Owner
from gpuwarden.model.sample import Process, Readings
from gpuwarden.ownership.holders import Holder
from gpuwarden.ownership.pods import PodIndex, pod_labels

MOST_UNALLOCATED_PODS = 8
_OVERFLOW: Labels = (("overflow", "true"),)


class Sight(NamedTuple):
    """The processes that could be looked up, and whether NVML's lists are known to be whole."""

    origins: Mapping[int, Origin]
    lists_are_whole: bool


def owners_of(
    readings: Readings,
    holders: Sequence[Holder],
    sight: Sight,
    pods: PodIndex,
    has_no_allocation: Callable[[Pod], bool],
) -> tuple[Owner, ...]:
    own: dict[Labels, list[Process]] = defaultdict(list)
    strangers: dict[Labels, list[Process]] = defaultdict(list)
    measurable = {each.labels for each in holders if each.pod and sight.lists_are_whole}
    if readings.processes is None:
        measurable.clear()
    for process in readings.processes or ():
        origin = sight.origins.get(process.pid)
        if origin is None:  # it may be anybody's
            measurable.clear()
        elif not origin.pod_uid:
            strangers[()].append(process)
        elif pod := pods.in_cgroup(origin.pod_uid):
            container = pod.containers.get(origin.container_id, "")
            if candidates := _candidates(holders, pod, container):
                own[candidates[0].labels].append(process)
                if len(candidates) > 1:
                    measurable -= {each.labels for each in candidates}
            elif has_no_allocation(pod):
                strangers[pod_labels(pod.name, container, pod)].append(process)
        elif not pods.is_live:  # it may be a new pod under a holder's name
            measurable.clear()

    allocated = [
        (each.labels, each.share, own[each.labels] if each.labels in measurable else None)
        for each in holders
    ]
    unallocated = [(labels, None, used) for labels, used in _bounded(strangers).items()]
    return (*_owners(KUBELET, allocated, readings), *_owners(PROCESS, unallocated, readings))


def _owners(
    source: str,
    members: Sequence[tuple[Labels, float | None, list[Process] | None]],
    readings: Readings,
) -> list[Owner]:
    """From each one's labels, share and processes. One that is alone has no figures."""
    if len(members) == 1:
        return [Owner(source, members[0][0])]
    return [
        Owner(source, labels, share, *_totals(used, readings.has_process_utilisation))
        for labels, share, used in members
    ]


def _candidates(holders: Sequence[Holder], pod: Pod, container: str) -> list[Holder]:
    of_pod = [each for each in holders if each.pod and each.pod.uid == pod.uid]
    return [each for each in of_pod if not container or each.container in (container, "")]


def _bounded(strangers: dict[Labels, list[Process]]) -> dict[Labels, list[Process]]:
    """Chosen by name, so that the same pods keep their series from cycle to cycle."""
    surplus = sorted(labels for labels in strangers if labels)[MOST_UNALLOCATED_PODS:]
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
