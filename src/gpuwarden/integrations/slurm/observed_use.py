"""Checks the map of GRES indexes against the devices that jobs are seen on."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from gpuwarden.integrations.slurm.state import Grant, GresOrder, Job
from gpuwarden.model.snapshot import Device, DeviceKey

# A job's name, and since when this run of it is here.
_Run = tuple[str, float]


class JobClaim(NamedTuple):
    job: Job
    named: str
    device: Device
    node: str
    grant: Grant


class MapConflict(NamedTuple):
    order: GresOrder
    indexes: frozenset[int | None]


class ObservedUse(NamedTuple):
    """Kept from cycle to cycle, or a wrong owner would return whenever processes pause."""

    devices: Mapping[_Run, Mapping[DeviceKey, str]] = {}
    # By Slurm node.
    refuted: Mapping[str, MapConflict] = {}


class Check:
    def __init__(self, earlier: ObservedUse, orders: Mapping[str, GresOrder]) -> None:
        # For each job that strayed, where to.
        self.contradicted: dict[str, str] = {}
        self._earlier = earlier.devices
        self._devices: dict[_Run, Mapping[DeviceKey, str]] = {}
        self._orders = orders
        self.refuted = {
            node: each for node, each in earlier.refuted.items() if orders.get(node) == each.order
        }

    @property
    def sightings(self) -> ObservedUse:
        return ObservedUse(self._devices, self.refuted)

    def compare(
        self, claims: Sequence[JobClaim], used: Collection[Device], *, is_confined: bool
    ) -> None:
        """`claims` are all of one job's. One that can open any GPU says nothing about the map."""
        job = claims[0].job
        seen = {each.key: each.title for each in used} | {**self._earlier.get(_run(job), {})}
        self._devices[_run(job)] = seen
        given = {claim.device.key for claim in claims}
        strayed = [title for key, title in seen.items() if key not in given]
        if strayed:
            self.contradicted[job.job_id] = strayed[0]
        for node in {claim.node for claim in claims} if is_confined else ():
            indexes = frozenset(claim.grant.index for claim in claims if claim.node == node)
            if strayed:
                self.refuted.setdefault(node, MapConflict(self._orders[node], indexes))
            # The same indexes have now come true, so slurmd must have caught up with the map.
            elif seen.keys() == given and self.refuted.get(node) == (self._orders[node], indexes):
                del self.refuted[node]

    def is_credible(self, claim: JobClaim) -> bool:
        seen = self._devices.get(_run(claim.job), {})
        return claim.node not in self.refuted or claim.device.key in seen


def _run(job: Job) -> _Run:
    return job.name, job.since
