"""Works out which devices slurmd keeps under AutoDetect, and in which order.

slurmd matches the devices that it finds against the records of its configuration. It sorts those
that it keeps by their own position in Links, and then by the names of their device files.
"""

import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from gpuwarden.integrations.slurm.state import SLICES_LAST_SINCE, Detection, GresEntry, GresOrder
from gpuwarden.model.addresses import Address
from gpuwarden.model.devices import Gpu, Slice

# Before this version, slurmd sorts files in another way.
_SLICES_KNOWN_SINCE = (22, 5, 0)
_OTHER_COUNT = "slurm.conf counts other devices than this node has"
_CAPABILITY = ",/dev/nvidia-caps/nvidia-cap"


class UnknownOrderError(Exception):
    """The order cannot be proven. The message names the cause."""


class SeenGpu(NamedTuple):
    """A GPU that slurmd can see, with those of its slices that slurmd can see."""

    gpu: Gpu
    slices: Sequence[Slice]


class _Device(NamedTuple):
    address: Address | None
    # Its device files, in a form that sorts as slurmd sorts them.
    file_key: str
    # The type names that slurmd may give it.
    names: tuple[str, ...] = ()
    link_index: float = math.inf
    is_detected_slice: bool = False
    # NVML's index of a slice within its GPU.
    mig_index: int | None = None


def detected_order(gpus: Sequence[SeenGpu], order: GresOrder) -> list[Address | None]:
    """Return each GRES index's device. `gpus` are in NVML's order. Raises UnknownOrderError."""
    if order.detection is Detection.NVIDIA:
        return _by_driver_files(gpus, order)
    by_nvml = _by_nvml(gpus, order)
    if order.detection is Detection.FULL:
        try:
            by_files = _by_driver_files(gpus, order)
        except UnknownOrderError:
            return by_nvml
        if by_files != by_nvml:
            raise UnknownOrderError("AutoDetect=full may order these GPUs in two ways")
    return by_nvml


def _by_driver_files(gpus: Sequence[SeenGpu], order: GresOrder) -> list[Address | None]:
    """Return the order under AutoDetect=nvidia, which finds neither slices nor links."""
    return _sorted(_kept([_whole(each.gpu, math.inf) for each in gpus], order))


def _by_nvml(gpus: Sequence[SeenGpu], order: GresOrder) -> list[Address | None]:
    found = [
        device
        for index, each in enumerate(gpus)
        for device in _compute_instances(each) or [_whole(each.gpu, index)]
    ]
    kept, version = _kept(found, order), order.version
    recent = _sorted(kept)
    # Every Slurm that has AutoDetect=full is recent.
    is_recent = order.detection is Detection.FULL or (version and version >= SLICES_LAST_SINCE)
    if is_recent or not any(each.is_detected_slice for each in kept):
        return recent
    if version and version < _SLICES_KNOWN_SINCE:
        raise UnknownOrderError("Slurm before 22.05 orders slices in a way that is not supported")
    older = _with_linked_slices(kept, found)
    if older is not None and (version or older == recent):
        return older
    raise UnknownOrderError(
        "this Slurm sorts slices by NVML's index of each, which the agent cannot read here"
        if version
        else "it depends on slurmd's version, which 'scontrol show node' has not reported"
    )


def _with_linked_slices(
    kept: Sequence[_Device], found: Sequence[_Device]
) -> list[Address | None] | None:
    """Return the order up to 23.02.6, in which the GPUs' slices alternate. None if unknown."""
    slices = [each for each in kept if each.is_detected_slice]
    # A file is matched to its slice, and not to one compute instance there.
    is_partial = Counter(each.address for each in slices).items() - (
        Counter(each.address for each in found).items()
    )
    if is_partial or any(each.mig_index is None for each in slices):
        return None
    return _sorted([e if e.mig_index is None else e._replace(link_index=e.mig_index) for e in kept])


def _sorted(devices: Sequence[_Device]) -> list[Address | None]:
    return [each.address for each in sorted(devices, key=lambda e: (e.link_index, e.file_key))]


def _file_key(files: str) -> str:
    """Pad the numbers, so that text sorts as in slurmd: nvidia-caps, nvidia2, nvidia10."""
    return re.sub("[0-9]{1,9}", lambda number: number[0].zfill(9), files)


def _whole(gpu: Gpu, link_index: float) -> _Device:
    file_key = _file_key(f"/dev/nvidia{gpu.minor}")
    return _Device(Address(minor=gpu.minor), file_key, (_type_name(gpu.model),), link_index)


def _compute_instances(seen: SeenGpu) -> list[_Device]:
    minor, model = seen.gpu.minor, _type_name(seen.gpu.model).partition("-")[0]
    indexes = sorted(index for part in seen.slices for index in part.device_indexes)
    # slurmd stops at a gap in the indexes, so it cannot have seen a layout that has one.
    has_indexes = indexes == list(range(sum(len(part.uuids) for part in seen.slices)))
    return [
        _Device(
            Address(minor=minor, instance_id=part.instance_id),
            # The numbers of capability files rise with the instance id.
            _file_key(f"/dev/nvidia{minor}{_CAPABILITY}{part.instance_id}"),
            tuple(f"{model}_{profile}" for profile in _profile_names(part, position)),
            is_detected_slice=True,
            mig_index=part.device_indexes[position] if has_indexes else None,
        )
        for part in seen.slices
        for position in range(len(part.uuids))
    ]


def _profile_names(part: Slice, position: int) -> list[str]:
    """Return NVML's name, and those that Slurm before 23.02.6 may make by rounding the memory."""
    names = [part.members[position].profile if part.members else part.profile]
    if sizes := re.fullmatch(r"(\d+g)\.(\d+)gb", part.dcgm_profile):
        names += [part.dcgm_profile, f"{sizes[1]}.{int(sizes[2]) - 1}gb"]
    return names


def _type_name(model: str) -> str:
    return model.lower().replace(" ", "_")


def _kept(found: Sequence[_Device], order: GresOrder) -> list[_Device]:
    """Return the devices that slurmd keeps. Raises UnknownOrderError."""
    records = order.entries
    if not records and order.count is None:
        if len({each.names[0] for each in found if not each.is_detected_slice}) > 1:
            raise UnknownOrderError("the GPUs differ, and slurm.conf has no Gres= for this node")
        return list(found)
    wanted = Counter(each.type for each in records if not each.file)
    if wanted.total() == len(records) == len(found) and all(
        each.is_detected_slice or _fits(each, wanted) for each in found
    ):
        return list(found)

    free = _labelled(found, records)
    kept: list[_Device] = []
    undetected: list[GresEntry] = []
    for record in sorted(records, key=lambda each: not each.file):
        if match := next((each for each in free if _matches(record, *each)), None):
            free.remove(match)
            kept.append(match[0])
        elif record.file:
            undetected.append(record)
        else:
            raise UnknownOrderError(_OTHER_COUNT)
    # slurmd would take the first ones, but it may as well have seen other devices than the agent.
    if any(_fits(device, wanted) for device, _ in free):
        raise UnknownOrderError(_OTHER_COUNT)
    return kept + [_as_configured(record, kept) for record in undetected]


def _fits(device: _Device, types: Collection[str]) -> bool:
    """Whether the device has one of the types. A GPU whose model is unknown may have any."""
    return any(not name or kind in name for kind in types for name in device.names)


def _labelled(found: Sequence[_Device], records: Sequence[GresEntry]) -> list[tuple[_Device, str]]:
    """Give each device the longest unused type that is part of its name, longest names first."""
    unused = Counter(each.type for each in records if each.type)
    types = sorted(unused, key=lambda kind: (-len(kind), kind))
    named = [
        (next((name for kind in types for name in e.names if kind in name), e.names[0]), e)
        for e in found
    ]
    labelled = []
    for name, device in sorted(named, key=lambda e: (-len(e[0]), e[0], e[1].file_key)):
        label = next((kind for kind in types if unused[kind] > 0 and kind in name), name)
        unused[label] -= 1
        labelled.append((device, label))
    return sorted(labelled, key=lambda each: each[0].file_key)


def _matches(record: GresEntry, device: _Device, label: str) -> bool:
    if record.type not in ("", label):
        return False
    if not record.file:
        return True
    # slurmd compares the text, so only its own way of writing the files matches.
    capabilities = f"({_CAPABILITY}[0-9]+){{2}}" if device.is_detected_slice else ""
    return record.address == device.address and bool(
        re.fullmatch(f"/dev/nvidia[0-9]+{capabilities}", record.file)
    )


def _as_configured(record: GresEntry, detected: Sequence[_Device]) -> _Device:
    """Make a device of a record whose file matches no detected one, which slurmd keeps as it is."""
    file_key = _file_key(record.file)
    gpu_file, names_slice, _ = file_key.partition(_CAPABILITY)
    if names_slice and any(each.file_key.startswith(gpu_file + _CAPABILITY) for each in detected):
        raise UnknownOrderError("gres.conf matches only some of the detected slices of one GPU")
    link_index = math.inf if record.link_index is None else record.link_index
    return _Device(record.address, file_key, link_index=link_index)
