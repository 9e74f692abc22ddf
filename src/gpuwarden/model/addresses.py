"""The ways in which users and schedulers name a GPU or a slice."""

import re
from collections.abc import Sequence

from msgspec import Struct

from gpuwarden.base.errors import InputError
from gpuwarden.base.text import quoted
from gpuwarden.model.devices import DEVICE_UUID, Gpu
from gpuwarden.model.snapshot import NO_INDEX

_BY_INDEX = re.compile(r"([0-9]{1,6})(?:\.([0-9]{1,6}))?")
_BY_FILE = re.compile(r"(?:.*/)?nvidia([0-9]{1,6})")


class Address(Struct, frozen=True):
    """A GPU by `uuid`, `minor` or `index`, and maybe one of its slices. A MIG UUID stands alone."""

    uuid: str | None = None
    minor: int | None = None
    index: int | None = None
    instance_id: int | None = None
    profile_id: int | None = None
    start: int | None = None
    size: int | None = None

    @property
    def is_mig_uuid(self) -> bool:
        return self.uuid is not None and self.uuid.startswith("MIG-")

    @property
    def is_whole_gpu(self) -> bool:
        return not self.is_mig_uuid and self.instance_id is None and self.profile_id is None


def parse_device_name(text: str) -> Address | None:
    """Read an index, index.instance or a UUID. Return None for any other text."""
    if found := _BY_INDEX.fullmatch(text):
        return Address(index=int(found[1]), instance_id=int(found[2]) if found[2] else None)
    uuid = text[:4].upper() + text[4:].lower()
    return Address(uuid=uuid) if text.isascii() and re.fullmatch(DEVICE_UUID, uuid) else None


def parse_device_file(path: str) -> Address | None:
    """Read a path such as /dev/nvidia3. Return None for any other text."""
    found = _BY_FILE.fullmatch(path)
    return Address(minor=int(found[1])) if found else None


def find_gpu(name: str, gpus: Sequence[Gpu]) -> Gpu:
    """Find a GPU by its index, UUID or PCI bus id. Raises InputError."""
    wanted = name.strip().upper()
    found = [gpu for gpu in gpus if wanted in spellings(gpu)]
    if len(found) > 1:
        raise InputError(f"{quoted(name)} has named more than one GPU; give the UUID")
    if not found:
        indexes = (
            ", ".join(str(gpu.index) for gpu in gpus if gpu.index != NO_INDEX) or "none so far"
        )
        raise InputError(
            f"there is no GPU {quoted(name)}; give its index (known: {indexes}), UUID or PCI bus id"
        )
    return found[0]


def spellings(gpu: Gpu) -> set[str]:
    """List the names of a GPU, in upper case."""
    bus = gpu.pci_bus_id.upper()
    shorter = (bus.removeprefix(zeros) for zeros in ("0000", "00000000:"))
    return {str(gpu.index), gpu.uuid.upper(), bus, *shorter} - {"", str(NO_INDEX)}
