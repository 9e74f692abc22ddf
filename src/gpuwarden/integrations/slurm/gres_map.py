"""Maps a GRES index (not NVML's index, nor the minor) to its device, and checks that map."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from gpuwarden.integrations.slurm.autodetect import SeenGpu, UnknownOrderError, detected_order
from gpuwarden.integrations.slurm.state import Detection, Grant, GresEntry, GresOrder, Job
from gpuwarden.model.owners import Unresolved
from gpuwarden.model.snapshot import Device, DeviceKey
from gpuwarden.owners.inventory import IGNORED, Inventory, Unmatched

_REMEDY = "give --gres-map"

# The reason of a job that is unresolved because the order is unknown.
NO_MAP = "no_map"


class GresMap:
    """The GRES map of one Slurm node. A slurmd in a pod sees only the `visible` devices."""

    def __init__(
        self, order: GresOrder, inventory: Inventory, visible: Collection[DeviceKey] | None = None
    ) -> None:
        # Why some or all indexes have no device, and the remedy.
        self.problem = order.problem
        self._inventory = inventory
        self.entries = order.entries
        if order.detection:
            try:
                addresses = detected_order(self._gpus(order, visible), order)
                self.entries = tuple(map(GresEntry, addresses))
            except UnknownOrderError as error:
                self.entries = ()
                self.problem = f"AutoDetect's order is unknown: {error}; {_REMEDY}"
        if not self.problem and any(entry.address is None for entry in self.entries):
            self.problem = (
                "gres.conf has files that name no GPU, or slices while the driver's "
                f"nvidia-caps/mig-minors cannot be read; {_REMEDY}"
            )
        self._found = [inventory.find(e.address) if e.address else None for e in self.entries]
        self._keys = {found.key for found in self._found if isinstance(found, Device)}

    def find(self, grant: Grant) -> Device | Unmatched:
        index = grant.index
        if index is None:
            self.problem = self.problem or "Slurm only counts the GPUs; set File= in gres.conf"
            return Unmatched(NO_MAP, self._inventory.devices)
        if index >= len(self._found) or (found := self._found[index]) is None:
            self.problem = self.problem or f"Slurm has more devices than are listed; {_REMEDY}"
            return Unmatched(NO_MAP, self._inventory.devices)
        listed_as = self.entries[index].type
        if grant.type and listed_as and grant.type != listed_as:
            return Unmatched(Unresolved.CONFLICT, self._inventory.devices)
        return found

    def devices_of_type(self, kind: str) -> list[Device]:
        """List the devices that a job which asked for this type, or for none, may have had."""
        found = [each for _, each in self._of_type(kind)]
        devices = {each.key: each for each in found if isinstance(each, Device)}.values()
        # AutoDetect names a slice's type after its profile.
        slices = [each for each in devices if each.slice and each.slice.profile in kind]
        return slices or list(devices)

    def unmatched_of_type(self, kind: str) -> list[GresEntry]:
        """List the further entries of that type, whose devices are unknown or not watched."""
        return [entry for entry, each in self._of_type(kind) if not isinstance(each, Device)]

    def has_unwatched(self, kind: str) -> bool:
        """Whether --devices leaves out a device of that type."""
        return any(each is IGNORED for _, each in self._of_type(kind))

    def has(self, device: Device) -> bool:
        return device.key in self._keys

    def _of_type(self, kind: str) -> list[tuple[GresEntry, Device | Unmatched | None]]:
        pairs = zip(self.entries, self._found, strict=True)
        return [(entry, each) for entry, each in pairs if not kind or entry.type in ("", kind)]

    def _gpus(self, order: GresOrder, visible: Collection[DeviceKey] | None) -> list[SeenGpu]:
        """Return the GPUs that slurmd can see, in NVML's order. Raises UnknownOrderError."""
        inventory, seen = self._inventory, []
        keys = visible or ()
        uuids = {uuid for uuid, _ in keys}
        gpus = [gpu for gpu in inventory.gpus if visible is None or gpu.uuid in uuids]
        # If a GPU that the agent does not read were partitioned, the count would not match.
        is_counted = order.count == len(gpus) or (
            order.count is not None and not any(entry.file for entry in order.entries)
        )
        may_assume_whole = is_counted or order.detection is Detection.NVIDIA
        for gpu in gpus:
            whole, slices = inventory.live(gpu.uuid), inventory.slices_of(gpu)
            is_seen = slices or (whole and (whole.allocatable or slices is not None))
            if gpu.minor is None or not (is_seen or may_assume_whole):
                raise UnknownOrderError("a GPU is down or outside --devices")
            sees_all = visible is None or (gpu.uuid, None) in keys
            parts = [e.slice for e in slices or () if e.slice and (sees_all or e.key in keys)]
            if parts or not slices:
                seen.append(SeenGpu(gpu, parts))
        return seen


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


class MapCheck:
    """One cycle's comparison of the GRES maps with the devices that jobs use.

    It goes on from the `earlier` cycle's, or a wrong owner would return when processes pause.
    """

    def __init__(self, earlier: "MapCheck | None", order_of: Callable[[str], GresOrder]) -> None:
        # For each job on a device that it was not given, that device.
        self.contradicted: dict[str, str] = {}
        # Where each run of a job was seen, by the job's name and `since`.
        self._seen: dict[tuple[str, float], dict[DeviceKey, str]] = {}
        self._seen_earlier = earlier._seen if earlier else {}
        self._order_of = order_of
        # By Slurm node.
        self.conflicts: dict[str, MapConflict] = {
            node: each
            for node, each in (earlier.conflicts.items() if earlier else ())
            if order_of(node) == each.order
        }

    def compare(
        self, all_held: Sequence[JobDevice], used: Collection[Device], *, is_confined: bool
    ) -> None:
        """Compare all that one job holds with what it uses. Only a confined job tests the map."""
        job = all_held[0].job
        earlier = self._seen_earlier.get((job.name, job.since), {})
        seen = self._seen[job.name, job.since] = {each.key: each.title for each in used} | earlier
        given = {held.device.key for held in all_held}
        elsewhere = [title for key, title in seen.items() if key not in given]
        if elsewhere:
            self.contradicted[job.job_id] = elsewhere[0]
        for node in {held.node for held in all_held} if is_confined else ():
            indexes = frozenset(held.grant.index for held in all_held if held.node == node)
            conflict = MapConflict(self._order_of(node), indexes)
            if elsewhere:
                self.conflicts.setdefault(node, conflict)
            # The same indexes now lead to the expected devices, so slurmd has caught up.
            elif seen.keys() == given and self.conflicts.get(node) == conflict:
                del self.conflicts[node]

    def is_trusted(self, held: JobDevice) -> bool:
        seen = self._seen.get((held.job.name, held.job.since), {})
        return held.node not in self.conflicts or held.device.key in seen
