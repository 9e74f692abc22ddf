"""From what a claim calls its device to the device."""

from gpuwarden.integrations.kubernetes.device_names import (
    is_passed_through,
    parse_dra_name,
    parse_plugin_id,
    uuid_within,
)
from gpuwarden.integrations.kubernetes.state import DraDevice, KubernetesState
from gpuwarden.model.owners import Unresolved
from gpuwarden.model.snapshot import Device
from gpuwarden.owners.inventory import IGNORED, Inventory, Unmatched


def resolve(
    named: str | DraDevice, inventory: Inventory, evidence: KubernetesState
) -> Device | Unmatched:
    if isinstance(named, DraDevice):
        return _resolve_dra(named, inventory, evidence)
    if address := parse_plugin_id(named):
        return inventory.find(address)
    mentioned = inventory.live(uuid_within(named))
    return Unmatched(Unresolved.UNKNOWN_NAME, [mentioned]) if mentioned else IGNORED


def _resolve_dra(
    named: DraDevice, inventory: Inventory, evidence: KubernetesState
) -> Device | Unmatched:
    if is_passed_through(named.name):
        return IGNORED
    published = evidence.slice_uuids.get((named.pool, named.name))
    reported = evidence.status_uuids.get(named)
    by_slice, by_status = inventory.live(published), inventory.live(reported)
    # A claim's status has no schema: a partitioned GPU's UUID in it only names the parent.
    if by_status and not by_status.allocatable:
        by_status = None
    by_uuid = [device for device in (by_slice, by_status) if device]

    address = parse_dra_name(named.name)
    if address is None:
        if by_uuid:
            return _if_unanimous(by_uuid)
        if published or reported:
            return inventory.not_found()
        return Unmatched(Unresolved.UNKNOWN_NAME, inventory.devices)

    by_name = inventory.find(address)
    if isinstance(by_name, Device):
        return _if_unanimous([by_name, *by_uuid])
    if not by_uuid:
        return by_name
    # The name could not be followed to its end, and the UUID is one of the devices it may mean.
    if any(by_uuid[0] is suspect for suspect in by_name.candidates):
        return _if_unanimous(by_uuid)
    return Unmatched(Unresolved.CONFLICT, [*by_uuid, *by_name.candidates])


def _if_unanimous(devices: list[Device]) -> Device | Unmatched:
    agreed = all(device is devices[0] for device in devices)
    return devices[0] if agreed else Unmatched(Unresolved.CONFLICT, devices)
