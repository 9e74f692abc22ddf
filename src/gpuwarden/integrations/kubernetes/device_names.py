"""Matches the names that device plugins and NVIDIA's DRA driver use to the node's devices."""

import re
from functools import lru_cache

from gpuwarden.integrations.kubernetes.state import DraDevice, KubernetesState
from gpuwarden.model.addresses import Address
from gpuwarden.model.devices import DEVICE_UUID, UUID_DIGITS
from gpuwarden.model.owners import Unresolved
from gpuwarden.model.snapshot import Device
from gpuwarden.owners.inventory import IGNORED, Inventory, Unmatched

_MAX_ID_LENGTH = 256
_N = r"([0-9]{1,6})"
_REPLICA = r"(?:::)?"
_BY_UUID = re.compile(rf"({DEVICE_UUID}){_REPLICA}")
_BEFORE_R470 = re.compile(rf"MIG-(GPU-{UUID_DIGITS})/{_N}/[0-9]+{_REPLICA}")
_GKE = re.compile(rf"nvidia{_N}(?:/gi{_N})?(?:/vgpu[0-9]+)?")
_HAMI = re.compile(rf"GPU-{UUID_DIGITS}-[0-9]+")

_DRA_GPU = re.compile(rf"gpu-{_N}")
# The old form has three bare numbers. The new one starts with a profile, which only its id names.
_DRA_OLD_MIG = re.compile(rf"gpu-{_N}-mig-{_N}-{_N}-{_N}")
_DRA_MIG = re.compile(rf"gpu-{_N}-mig-(?:[0-9]+c)?[0-9]+g[0-9]+gb(?:-[a-z][a-z0-9]*)*-{_N}-{_N}")
# A GPU that is passed through to a virtual machine, so that NVML does not see it.
_DRA_VFIO = re.compile(r"gpu-vfio-[0-9]+")


def find_device(
    named: str | DraDevice, inventory: Inventory, state: KubernetesState
) -> Device | Unmatched:
    """Return the device that a plugin's id or a DRA name stands for, if that is proven."""
    if isinstance(named, DraDevice):
        return _find_dra_device(named, inventory, state)
    if address := parse_plugin_id(named):
        return inventory.find(address)
    mentioned = inventory.live(uuid_within(named))
    return Unmatched(Unresolved.UNKNOWN_NAME, [mentioned]) if mentioned else IGNORED


def _find_dra_device(
    named: DraDevice, inventory: Inventory, state: KubernetesState
) -> Device | Unmatched:
    if _DRA_VFIO.fullmatch(named.name):
        return IGNORED
    published = state.slice_uuids.get((named.pool, named.name))
    reported = state.status_uuids.get(named)
    by_slice, by_status = inventory.live(published), inventory.live(reported)
    # A claim's status has no schema: a partitioned GPU's UUID in it only names the parent.
    if by_status and not by_status.allocatable:
        by_status = None
    by_uuid = [device for device in (by_slice, by_status) if device]

    address = parse_dra_name(named.name)
    if address is None:
        if by_uuid:
            return _if_all_agree(by_uuid)
        if published or reported:
            return inventory.not_found()
        return Unmatched(Unresolved.UNKNOWN_NAME, inventory.devices)

    by_name = inventory.find(address)
    if isinstance(by_name, Device):
        return _if_all_agree([by_name, *by_uuid])
    if not by_uuid:
        return by_name
    # The name could not be followed to its end, and the UUID is one of the devices it may mean.
    if any(by_uuid[0] is each for each in by_name.candidates):
        return _if_all_agree(by_uuid)
    return Unmatched(Unresolved.CONFLICT, [*by_uuid, *by_name.candidates])


def _if_all_agree(devices: list[Device]) -> Device | Unmatched:
    agreed = all(device is devices[0] for device in devices)
    return devices[0] if agreed else Unmatched(Unresolved.CONFLICT, devices)


def is_hami_id(named: str | DraDevice) -> bool:
    """Whether it is an id of HAMi's plugin. The UUID in it need not be that of the pod's GPU."""
    return isinstance(named, str) and _HAMI.fullmatch(named) is not None


def parse_plugin_id(text: str) -> Address | None:
    """Return the device that a plugin's id names, or None for another vendor's device."""
    name, mark, replica = text.partition("::")
    if len(name) > _MAX_ID_LENGTH or (mark and not (replica.isascii() and replica.isdigit())):
        return None
    return _parse_without_replica(name + mark)


@lru_cache(maxsize=4096)
def _parse_without_replica(text: str) -> Address | None:
    if found := _BY_UUID.fullmatch(text):
        return Address(uuid=found[1])
    if found := _BEFORE_R470.fullmatch(text):
        return Address(uuid=found[1], instance_id=int(found[2]))
    if found := _GKE.fullmatch(text):
        return Address(minor=int(found[1]), instance_id=int(found[2]) if found[2] else None)
    return None


@lru_cache(maxsize=4096)
def parse_dra_name(text: str) -> Address | None:
    """Return the device that a DRA name stands for, or None if the name does not locate it."""
    if found := _DRA_GPU.fullmatch(text):
        return Address(minor=int(found[1]))
    if found := _DRA_OLD_MIG.fullmatch(text) or _DRA_MIG.fullmatch(text):
        minor, profile_id, start, *size = map(int, found.groups())
        return Address(minor=minor, profile_id=profile_id, start=start, size=next(iter(size), None))
    return None


def uuid_within(text: str) -> str | None:
    """Find a device's UUID inside an id of an unknown form."""
    found = re.search(DEVICE_UUID, text)
    return found[0] if found else None
