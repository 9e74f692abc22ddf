"""The identity and the status of GPUs and slices."""

from enum import StrEnum

from msgspec import Struct

# What follows "GPU-" or "MIG-" in a device's UUID, as a regular expression.
UUID_DIGITS = r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
DEVICE_UUID = rf"(?:GPU|MIG)-{UUID_DIGITS}"

# The oldest branch of the driver that is supported.
MINIMUM_DRIVER = 470


class Gpu(Struct, frozen=True):
    """A physical GPU. One that has never answered may have nothing but its index."""

    index: int
    uuid: str = ""
    pci_bus_id: str = ""
    model: str = ""
    minor: int | None = None

    @property
    def title(self) -> str:
        return f"GPU {self.index} ({self.uuid or 'UUID unknown'})"

    @property
    def has_unified_memory(self) -> bool:
        """Whether it has no memory of its own. NVML's refusal to report any would not prove it."""
        return "GB10" in self.model.replace("-", " ").split()


class Placement(Struct, frozen=True):
    """Where a GPU instance lies, in memory slices. Reading it needs privilege."""

    profile_id: int
    start: int
    size: int


class ComputeInstance(Struct, frozen=True):
    id: int | None
    # Such as 1c.3g.40gb, or just its slice's if it fills that.
    profile: str


class Slice(Struct, frozen=True):
    """A MIG GPU instance, with the UUID of each compute instance in it."""

    instance_id: int
    uuids: tuple[str, ...]
    profile: str
    share: float | None = None
    placement: Placement | None = None
    # One for each UUID.
    members: tuple[ComputeInstance, ...] = ()
    # DCGM makes a name of its own from the sizes, such as 7g.79gb for a 7g.80gb.
    dcgm_profile: str = ""
    # The memory slices of its GPU. Known with the placement.
    slots: int | None = None
    # Its SMs, and how many of them its compute instances have.
    multiprocessors: int | None = None
    usable_multiprocessors: int | None = None
    # NVML's MIG device index for each UUID. It can change while the slice lasts.
    device_indexes: tuple[int, ...] = ()

    @property
    def shortfall(self) -> str:
        return describe_shortfall(self.usable_multiprocessors, self.multiprocessors)

    @property
    def identity(self) -> tuple[int, tuple[str, ...], str]:
        """Distinguishes it from other slices. Leaves out what may be unreadable for a while."""
        return self.instance_id, self.uuids, self.profile


def describe_shortfall(usable: int | None, total: int | None) -> str:
    """Say how many SMs an undersized slice can use. Returns an empty text for any other."""
    return (
        f"can use only {usable} of its {total} SMs" if usable and total and usable < total else ""
    )


class Status(StrEnum):
    """Whether a GPU answers, and if not, why."""

    UP = "up"
    LOST = "lost"
    HUNG = "hung"
    AWAITING_RESET = "awaiting a reset"
    # Through no fault of its own.
    UNREADABLE = "unreadable"
    RELEASED = "released"
    # Another driver has it, such as vfio-pci.
    PASSED_ON = "passed on"
    # Only in a worker's reports. The agent decides whether the GPU hangs.
    SILENT = "silent"
    TIMED_OUT = "timing out"
    PAUSED = "paused"


class ProfilingState(StrEnum):
    ACTIVE = "active"
    WARMING = "warming"
    UNSUPPORTED = "unsupported"
    FAILING = "failing"
