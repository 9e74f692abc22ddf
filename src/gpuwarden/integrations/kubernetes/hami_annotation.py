"""Reads from a pod's annotations which GPUs HAMi's scheduler has given it.

A pod's author can write them too, so no content may raise an exception.
"""

import re

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from gpuwarden.integrations.kubernetes.replies import Body, annotations_of
from gpuwarden.integrations.kubernetes.state import HamiContainer, HamiDevice, HamiGrant
from gpuwarden.model.devices import UUID_DIGITS

DEVICES, SLICES = "hami.io/vgpu-devices-allocated", "hami.io/vgpu-mig-allocations"
# The scheduler writes it together with the devices.
_ASSIGNED_AT = "hami.io/vgpu-time"
MAX_LENGTH = 32_768
# Up to HAMi 2.9, a slice is [LAYOUT-INDEX] after its GPU. Then come the type, MiB and percent.
_DEVICE = re.compile(
    rf"(GPU-{UUID_DIGITS})(?:\[[0-9]{{1,6}}-([0-9]{{1,6}})\])?,[^,]*,([0-9]{{1,10}}),[0-9]{{1,10}}"
)
# Some releases write this for a container without a GPU.
_NO_DEVICE = ",,0,0"

Groups = tuple[tuple[HamiDevice, ...], ...]


class _Slice(Struct):
    container: int = msgspec.field(name="containerIndex")
    device: int = msgspec.field(name="deviceIndex")
    gpu_uuid: str = msgspec.field(name="gpuUUID")
    # The device plugin adds it once it has made the slice.
    uuid: str = msgspec.field(name="migUUID", default="")


def grant_of(pod: Body) -> HamiGrant | None:
    """Return what the annotations say, or None for a pod that has none of HAMi's."""
    annotations = annotations_of(pod)
    if DEVICES not in annotations:
        return None
    if _was_edited(pod["metadata"]):
        return HamiGrant(problem=f"{DEVICES} was changed after HAMi wrote it")
    try:
        groups = parse_groups(annotations[DEVICES], annotations.get(SLICES))
    except ValueError as error:
        return HamiGrant(problem=str(error))
    spec, status = pod.get("spec") or {}, pod.get("status") or {}
    statuses = status.get("initContainerStatuses") or ()
    done = {each.get("name") for each in statuses if _has_succeeded(each)}
    init = tuple(_init_container(each, done) for each in spec.get("initContainers") or ())
    return HamiGrant(groups, init, tuple(each["name"] for each in spec.get("containers") or ()))


def parse_groups(devices: str, slices: str | None = None) -> Groups:
    """Parse the annotations into each container's devices. Raises ValueError."""
    for key, text in ((DEVICES, devices), (SLICES, slices or "")):
        if len(text) > MAX_LENGTH:
            raise ValueError(f"{key} is longer than {MAX_LENGTH} characters")
    groups = [
        [_parse_device(each) for each in group.split(":") if each not in ("", _NO_DEVICE)]
        for group in devices.rstrip(";").split(";")
    ]
    for each in _parse_slices(slices) if slices else ():
        group = groups[each.container] if 0 <= each.container < len(groups) else []
        device = group[each.device] if 0 <= each.device < len(group) else None
        if device is None or device.gpu_uuid != each.gpu_uuid or device.is_slice:
            raise ValueError(f"{SLICES} does not agree with {DEVICES}")
        group[each.device] = replace(device, slice_uuid=each.uuid)
    return tuple(map(tuple, groups))


def _parse_device(text: str) -> HamiDevice:
    if not (found := _DEVICE.fullmatch(text)):
        raise ValueError(f"{DEVICES} has an entry that is not UUID,TYPE,MIB,PERCENT")
    return HamiDevice(found[1], int(found[3]), int(found[2]) if found[2] else None)


def _parse_slices(text: str) -> list[_Slice]:
    try:
        return msgspec.json.decode(text, type=list[_Slice])
    except (msgspec.DecodeError, ValueError, RecursionError):
        raise ValueError(f"{SLICES} is not a list of slices") from None


def _init_container(container: Body, done: set[str]) -> HamiContainer:
    limits = (container.get("resources") or {}).get("limits") or {}
    counts = frozenset(str(count) for name, count in limits.items() if "/" in name)
    is_sidecar = container.get("restartPolicy") == "Always"
    return HamiContainer(container["name"], counts, container["name"] in done and not is_sidecar)


def _has_succeeded(status: Body) -> bool:
    return ((status.get("state") or {}).get("terminated") or {}).get("exitCode") == 0


def _was_edited(metadata: Body) -> bool:
    """Whether the API server has noted a later writer of the devices than HAMi's scheduler."""
    written: dict[str, str] = {}
    for entry in metadata.get("managedFields") or ():
        keys = entry.get("fieldsV1")
        for step in ("f:metadata", "f:annotations"):
            keys = keys.get(step) if isinstance(keys, dict) else None
        for key in (DEVICES, _ASSIGNED_AT):
            # The times are all in UTC, so they sort as text. The first writer of a value counts.
            if isinstance(keys, dict) and f"f:{key}" in keys and (at := entry.get("time")):
                written[key] = min(at, written.get(key, at))
    return _ASSIGNED_AT in written and written.get(DEVICES, "") > written[_ASSIGNED_AT]
