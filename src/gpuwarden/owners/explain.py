"""Says in words how far an address could be followed towards its device, for `doctor`."""

from collections.abc import Iterator

from gpuwarden.model.addresses import Address
from gpuwarden.model.snapshot import Device
from gpuwarden.owners.inventory import Inventory


def explain_address(subject: str, address: Address | None, inventory: Inventory) -> Iterator[str]:
    if address is None:
        yield f"{subject} does not say where the device is"
        return
    yield f"{subject} means {_spelled(address)}"
    if isinstance(found := inventory.find(address), Device):
        yield f"that is {found.title}"
    elif address.uuid and address.uuid.startswith("MIG-"):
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
