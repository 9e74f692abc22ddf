"""Checks the map of GRES indexes against the devices that jobs are seen on."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from gpuwarden.integrations.slurm.state import Grant, GresOrder, Job
from gpuwarden.model.snapshot import Device, DeviceKey

# A job's name, and since when this run of it is here.
_Run = tuple[str, float]


class JobDevice(NamedTuple):
    """A device that a job holds according to the GRES map."""

    job: Job
    named: str
    device: Device
    node: str
    grant: Grant


class MapConflict(NamedTuple):
    """The order that a confined job contradicted, and that job's GRES indexes."""

    order: GresOrder
    indexes: frozenset[int | None]


class ObservedUse(NamedTuple):
    """Where jobs were seen. It is kept, or a wrong owner would return when processes pause."""

    devices: Mapping[_Run, Mapping[DeviceKey, str]] = {}
    # By Slurm node.
    conflicts: Mapping[str, MapConflict] = {}


class MapCheck:
    """One cycle's comparison of the GRES maps with the devices that jobs use."""

    def __init__(self, earlier: ObservedUse, orders: Mapping[str, GresOrder]) -> None:
        # For each job on a device that it was not given, that device.
        self.contradicted: dict[str, str] = {}
        self._earlier = earlier.devices
        self.devices: dict[_Run, Mapping[DeviceKey, str]] = {}
        self._orders = orders
        self.conflicts = {
            node: each for node, each in earlier.conflicts.items() if orders.get(node) == each.order
        }

    def compare(
        self, all_held: Sequence[JobDevice], used: Collection[Device], *, is_confined: bool
    ) -> None:
        """Compare all that one job holds with what it uses. Only a confined job tests the map."""
        job = all_held[0].job
        seen = {each.key: each.title for each in used} | {**self._earlier.get(_run(job), {})}
        self.devices[_run(job)] = seen
        given = {held.device.key for held in all_held}
        elsewhere = [title for key, title in seen.items() if key not in given]
        if elsewhere:
            self.contradicted[job.job_id] = elsewhere[0]
        for node in {held.node for held in all_held} if is_confined else ():
            indexes = frozenset(held.grant.index for held in all_held if held.node == node)
            if elsewhere:
                self.conflicts.setdefault(node, MapConflict(self._orders[node], indexes))
            # The same indexes now lead to the expected devices, so slurmd has caught up.
            elif seen.keys() == given and self.conflicts.get(node) == (self._orders[node], indexes):
                del self.conflicts[node]

    def is_trusted(self, held: JobDevice) -> bool:
        seen = self.devices.get(_run(held.job), {})
        return held.node not in self.conflicts or held.device.key in seen


def _run(job: Job) -> _Run:
    return job.name, job.since
