"""Maps a GRES index, which is neither NVML's index nor the minor, to its device."""

from collections.abc import Collection, Sequence

from gpuwarden.integrations.slurm.autodetect import SeenGpu, UnknownOrderError, detected_order
from gpuwarden.integrations.slurm.state import Detection, Grant, GresEntry, GresOrder
from gpuwarden.model.devices import Gpu
from gpuwarden.model.owners import Unresolved
from gpuwarden.model.snapshot import Device, DeviceKey
from gpuwarden.owners.inventory import Inventory, Unmatched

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
        self._visible = visible
        self.entries = self._detect(order) if order.detection else order.entries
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

    def has(self, device: Device) -> bool:
        return device.key in self._keys

    def _detect(self, order: GresOrder) -> Sequence[GresEntry]:
        try:
            return [GresEntry(address) for address in detected_order(self._gpus(order), order)]
        except UnknownOrderError as error:
            self.problem = f"AutoDetect's order is unknown: {error}; {_REMEDY}"
            return ()

    def _gpus(self, order: GresOrder) -> list[SeenGpu]:
        """Return the GPUs that slurmd can see, in NVML's order. Raises UnknownOrderError."""
        inventory, seen = self._inventory, []
        gpus = [gpu for gpu in inventory.gpus if self._is_visible(gpu)]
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
            parts = [each.slice for each in slices or () if each.slice and self._may_see(each)]
            if parts or not slices:
                seen.append(SeenGpu(gpu, parts))
        return seen

    def _is_visible(self, gpu: Gpu) -> bool:
        return self._visible is None or any(uuid == gpu.uuid for uuid, _ in self._visible)

    def _may_see(self, part: Device) -> bool:
        visible = self._visible
        return visible is None or part.key in visible or (part.gpu.uuid, None) in visible
