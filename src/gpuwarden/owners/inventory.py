"""Finds devices in one cycle's inventory. Nothing is kept, since ids and UUIDs are reused."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gpuwarden.model.addresses import Address
from gpuwarden.model.devices import Gpu
from gpuwarden.model.owners import Unresolved
from gpuwarden.model.selector import Selector
from gpuwarden.model.snapshot import Device


class Unmatched(NamedTuple):
    """An allocation that matches no device for certain. It may be on any of the `candidates`."""

    # None for a device that is not watched.
    reason: str | None
    candidates: Sequence[Device] = ()


IGNORED = Unmatched(None)


class Inventory:
    """The devices of one cycle, by the names that schedulers use for them."""

    def __init__(self, devices: Sequence[Device], gpus: Sequence[Gpu], selector: Selector) -> None:
        """`gpus` includes those that are not watched."""
        self.devices = devices
        self.gpus = gpus
        self._selector = selector
        self._by_uuid: dict[str, Device] = {}
        self._slices: dict[str, list[Device]] = defaultdict(list)
        for device in devices:
            uuids = device.slice.uuids if device.slice else (device.gpu.uuid,)
            self._by_uuid.update(dict.fromkeys(uuids, device))
            if device.slice:
                self._slices[device.gpu.uuid].append(device)

    def live(self, uuid: str | None) -> Device | None:
        return self._by_uuid.get(uuid) if uuid else None

    def slices_of(self, gpu: Gpu) -> Sequence[Device] | None:
        """Return the GPU's slices, or None unless all of them are watched."""
        selector = self._selector
        all_seen = selector.all_slices or gpu.uuid in selector.whole_gpus
        return self._slices[gpu.uuid] if all_seen else None

    def find(self, address: Address) -> Device | Unmatched:
        if address.is_mig_uuid:
            return self.live(address.uuid) or self.not_found()
        gpus = self.gpus_at(address)
        if len(gpus) > 1:
            return Unmatched(
                Unresolved.CONFLICT, [each for each in self.devices if each.gpu in gpus]
            )
        if not gpus:
            unknown = [each for each in self.devices if each.gpu.minor is None]
            return Unmatched(Unresolved.NOT_FOUND, () if address.uuid else unknown)
        if address.is_whole_gpu:
            return self.live(gpus[0].uuid) or IGNORED
        return self._slice_at(gpus[0], address)

    def not_found(self, parent: Gpu | None = None) -> Unmatched:
        """Report a missing slice, unless it may just be one that is not watched."""
        all_seen = self._selector.all_slices or (parent and self.slices_of(parent) is not None)
        return Unmatched(Unresolved.NOT_FOUND) if all_seen else IGNORED

    def gpus_at(self, address: Address) -> list[Gpu]:
        if address.uuid:
            return [gpu for gpu in self.gpus if gpu.uuid == address.uuid]
        if address.index is None:
            gpus = [gpu for gpu in self.gpus if gpu.uuid and gpu.minor == address.minor]
        else:
            gpus = [gpu for gpu in self.gpus if gpu.uuid and gpu.index == address.index]
        if len(gpus) > 1:  # the number of a GPU that is not being read may have passed to another
            answering = {each.gpu for each in self.devices if each.up}
            return [gpu for gpu in gpus if gpu in answering] or gpus
        return gpus

    def _slice_at(self, gpu: Gpu, address: Address) -> Device | Unmatched:
        unplaced = []
        for device in self._slices[gpu.uuid]:
            assert device.slice is not None
            place = device.slice.placement
            if address.instance_id is not None:
                if device.slice.instance_id == address.instance_id:
                    return device
            elif place is None:
                unplaced.append(device)
            elif (place.profile_id, place.start) == (address.profile_id, address.start) and (
                address.size in (None, place.size)
            ):
                return device
        return Unmatched(Unresolved.NO_PLACEMENT, unplaced) if unplaced else self.not_found(gpu)


def explain_address(subject: str, address: Address | None, inventory: Inventory) -> Iterator[str]:
    if address is None:
        yield f"{subject} does not say where the device is"
        return
    yield f"{subject} means {_spelled(address)}"
    if isinstance(found := inventory.find(address), Device):
        yield f"that is {found.title}"
    elif address.is_mig_uuid:
        yield "no slice here has that UUID"
    elif not (gpus := inventory.gpus_at(address)):
        known = ", ".join(f"GPU {gpu.index} (minor {gpu.minor})" for gpu in inventory.gpus)
        yield f"there is no such GPU among {known or 'none'}"
    else:
        for gpu in gpus:
            slices = [_layout_of(each) for each in inventory.devices if each.gpu == gpu]
            yield f"{gpu.title} matches, and has {', '.join(filter(None, slices)) or 'no slices'}"


def _spelled(address: Address) -> str:
    gpu = address.uuid or (
        f"the GPU with minor {address.minor}" if address.index is None else f"GPU {address.index}"
    )
    if address.instance_id is not None:
        return f"slice {address.instance_id} of {gpu}"
    if address.profile_id is not None:
        return f"the slice with profile id {address.profile_id} at slot {address.start} of {gpu}"
    return gpu


def _layout_of(device: Device) -> str:
    if (part := device.slice) is None:
        return ""
    place = part.placement
    where = f"profile id {place.profile_id} at slot {place.start}" if place else "placement unknown"
    return f"slice {part.instance_id} ({part.profile}, {where})"
