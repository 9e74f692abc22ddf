"""Tells the counting of usage when pods began and ended, by the API server's own times."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from gpuwarden.integrations.kubernetes.device_names import is_hami_id, parse_plugin_id, uuid_within
from gpuwarden.integrations.kubernetes.pod_times import FREE_START
from gpuwarden.integrations.kubernetes.state import FINISHED, KubernetesState, Pod
from gpuwarden.model.owners import Labels, PodName
from gpuwarden.model.snapshot import Device
from gpuwarden.model.usage import Run, UsageRecord, UsedGpu, fraction_of
from gpuwarden.owners.inventory import Inventory

# How long an ended run is listed, and how long records wait for a watch that is down.
ENDED_KEPT_FOR, WATCH_WAIT = 120.0, 60.0
# The kubelet's last answer may still have a pod for so long after its deletion.
_LISTED_AFTER_DELETION = 3.0

# The ids that the kubelet can allocate, by resource.
Offers = Mapping[str, Sequence[str]]
_Part = tuple[UsedGpu, float | None]


class _Noted(NamedTuple):
    pod: Pod
    # On the monotonic clock.
    at: float


class PodRuns:
    """Call `take` with each change of the pods, since a pod may end and go between two cycles."""

    def __init__(
        self,
        since: float | None,
        running: Sequence[UsageRecord],
        clock: Callable[[], float],
        wall: Callable[[], float],
    ) -> None:
        """`since` and `running` are as for `OwnerSource.follow_runs`."""
        self._clock, self._wall = clock, wall
        self._began, self._since = clock(), wall() if since is None else since
        # All by UID.
        self._pods: dict[str, Pod] = {}
        self._ended: dict[str, _Noted] = {}
        self._deleted: dict[str, _Noted] = {}
        # The pods that the kubelet has listed with a device, and those of an earlier agent.
        self._holders: set[str] = set()
        self._resumed = {
            each.run_id: PodName(each.owner["namespace"], each.owner["pod"])
            for each in running
            if each.run_id
        }

    @property
    def wants_offers(self) -> bool:
        return any(each.pod.resources for each in self._ended.values())

    def take(self, pods: Iterable[Pod]) -> None:
        now, before, self._pods = self._clock(), self._pods, {pod.uid: pod for pod in pods}
        for uid, pod in self._pods.items():
            if (end := pod.times.end) is not None and not (uid in before and before[uid].times.end):
                is_awaited = uid in self._holders or uid in self._resumed
                if is_awaited or (pod.resources and end >= math.floor(self._since)):
                    self._ended[uid] = _Noted(pod, now)
        for uid in before.keys() - self._pods.keys():
            if before[uid].phase in FINISHED:
                self._deleted[uid] = _Noted(before[uid], now)
        self._holders &= self._pods.keys()
        self._forget(now)

    def just_deleted(self) -> list[Pod]:
        """Return finished pods that are gone, but must not yet count as unknown owners."""
        self._forget(self._clock())
        names = {pod.name for pod in self._pods.values()} if self._deleted else ()
        return [each.pod for each in self._deleted.values() if each.pod.name not in names]

    def runs(self, state: KubernetesState, inventory: Inventory, offers: Offers) -> Iterator[Run]:
        self._forget(now := self._clock())
        wanted = {name for each in self._ended.values() for name, _ in each.pod.resources}
        parts = {name: _part_of(offers.get(name, ()), inventory) for name in wanted}
        for pod, _ in self._ended.values():
            # No pod can have had more than all.
            counts = ((name, min(n, len(offers.get(name, ())))) for name, n in pod.resources)
            devices = [
                part for name, count in counts if (part := parts[name]) for _ in range(count)
            ]
            yield self._run(pod, tuple(devices))
        # A run without an end keeps its records open, which is right only while an end can come.
        if now > max(state.pods_true_until, self._began) + WATCH_WAIT:
            return
        if state.pods_true_until == -math.inf:
            for uid, name in self._resumed.items():
                yield Run(id=uid, labels=_labels(name, uid))
        listed = {each.pod for each in state.listing.since} if state.listing else ()
        for uid, pod in self._pods.items():
            is_holder = pod.name in listed or uid in self._holders or uid in self._resumed
            if is_holder and pod.phase not in FINISHED and pod.times.end is None:
                self._holders.add(uid)
                yield self._run(pod)

    def _run(self, pod: Pod, devices: tuple[_Part, ...] = ()) -> Run:
        admitted, start = pod.times.admitted, pod.times.start
        if start is None and admitted is not None and self._wall() > admitted + FREE_START:
            start = admitted + FREE_START if pod.times.end is None else None
        return Run(
            id=pod.uid,
            labels=_labels(pod.name, pod.uid),
            start=start,
            end=pod.times.end,
            devices=devices,
            may_start_late=True,
        )

    def _forget(self, now: float) -> None:
        for noted, limit in (
            (self._ended, ENDED_KEPT_FOR),
            (self._deleted, _LISTED_AFTER_DELETION),
        ):
            for uid in [uid for uid, each in noted.items() if now > each.at + limit]:
                del noted[uid]


def _labels(name: PodName, uid: str) -> Labels:
    return ("namespace", name.namespace), ("pod", name.name), ("pod_uid", uid)


def _part_of(ids: Sequence[str], inventory: Inventory) -> _Part | None:
    """Describe what any one of a resource's ids stands for. None unless all are watched devices."""
    # HAMi's ids do not tell which GPU a pod had, but they do tell the GPUs that it may have had.
    names = [uuid_within(each) or "" if is_hami_id(each) else each for each in ids]
    found = [inventory.find(address) for each in names if (address := parse_plugin_id(each))]
    devices = [each for each in found if isinstance(each, Device)]
    if not devices or len(devices) < len(ids):
        return None
    models = {each.gpu.model for each in devices}
    profiles = {each.slice.profile if each.slice else "" for each in devices}
    fractions = set(map(fraction_of, devices))
    # A replica's share depends on who else was there.
    is_sized = len(fractions) == 1 and len({each.key for each in devices}) == len(ids)
    is_sized &= names == list(ids)
    gpu = UsedGpu(
        index=None,
        uuid="",
        model=models.pop() if len(models) == 1 else "",
        profile=profiles.pop() if len(profiles) == 1 else "",
    )
    return gpu, fractions.pop() if is_sized else None
