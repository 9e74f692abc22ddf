"""Finds the devices of NVIDIA's DRA driver through which a pod could get a fenced GPU."""

from collections.abc import Sequence
from typing import NamedTuple

from gpuwarden.integrations.kubernetes import api
from gpuwarden.integrations.kubernetes.device_names import parse_dra_name
from gpuwarden.integrations.kubernetes.resource_slices import attributes_of
from gpuwarden.model.devices import Gpu, Slice
from gpuwarden.model.fencing import Scope


class OfferedDevice(NamedTuple):
    """A device in a ResourceSlice. What the driver does not say about it is empty."""

    pool: str
    name: str
    uuid: str
    parent_uuid: str
    pci_bus_id: str

    def is_on(self, gpu: Gpu) -> bool | None:
        """Whether it is that GPU or a part of it. None is unknown."""
        # The made-up UUID of a device for virtual machines has no prefix.
        uuid = self.parent_uuid or (self.uuid if self.uuid.startswith("GPU-") else "")
        if uuid and gpu.uuid:
            return uuid == gpu.uuid
        if self.pci_bus_id and gpu.pci_bus_id:  # the domain has 4 or 8 digits
            return self.pci_bus_id.upper().lstrip("0") == gpu.pci_bus_id.upper().lstrip("0")
        address = parse_dra_name(self.name)
        return address.minor == gpu.minor if address and gpu.minor is not None else None


def reduce_offers(body: api.Body) -> list[OfferedDevice]:
    """List the devices of one ResourceSlice."""
    pool, found = body["spec"]["pool"]["name"], []
    for device in body["spec"].get("devices") or ():
        texts = attributes_of(device)
        bus_id = texts.get("resource.kubernetes.io/pciBusID") or texts.get("pcieBusID", "")
        uuids = texts.get("uuid", ""), texts.get("parentUUID", "")
        found.append(OfferedDevice(pool, device["name"], *uuids, bus_id))
    return found


def devices_in(scope: Scope, offered: Sequence[OfferedDevice]) -> dict[OfferedDevice, Gpu] | None:
    """Return the devices that cover `scope`, each with its GPU. None if that is not certain."""
    subjects: list[tuple[Gpu, Slice | None]] = [(gpu, None) for gpu in scope.gpus]
    found: dict[OfferedDevice, Gpu] = {}
    for gpu, part in (*subjects, *scope.slices):
        if not (devices := _devices_of(gpu, part, offered)):
            return None
        found |= dict.fromkeys(devices, gpu)
    return found


def _devices_of(
    gpu: Gpu, part: Slice | None, offered: Sequence[OfferedDevice]
) -> list[OfferedDevice]:
    if part and (exact := [each for each in offered if each.uuid in part.uuids]):
        return exact
    # Under dynamic MIG many devices overlap a slice, and none has its UUID.
    if any(each.is_on(gpu) is None for each in offered):
        return []
    return [each for each in offered if each.is_on(gpu)]
