"""A GPU's setup, which is everything that a reset wipes."""

from msgspec import Struct


class ComputeInstanceSpec(Struct, frozen=True, omit_defaults=True):
    """A compute instance of `size` compute slices. In a request, None lets the driver choose."""

    size: int
    profile_id: int | None = None
    # Also None where the driver cannot place compute instances.
    start: int | None = None
    compute_mode: int | None = None

    def satisfies(self, wanted: "ComputeInstanceSpec") -> bool:
        """Compare all but the compute mode, which can be changed in place."""
        is_placed = None in (self.start, wanted.start) or self.start == wanted.start
        return (
            is_placed and self.size == wanted.size and wanted.profile_id in (None, self.profile_id)
        )


class Instance(Struct, frozen=True):
    """A GPU instance. `start` and `size` count memory slices."""

    profile: str
    profile_id: int
    compute_slices: int
    start: int
    size: int
    parts: tuple[ComputeInstanceSpec, ...]

    @property
    def place(self) -> tuple[int, int]:
        return self.profile_id, self.start

    def satisfies(self, wanted: "Instance") -> bool:
        if (self.place, len(self.parts)) != (wanted.place, len(wanted.parts)):
            return False
        return all(part.satisfies(spec) for part, spec in self.paired_parts(wanted))

    def paired_parts(
        self, wanted: "Instance"
    ) -> list[tuple[ComputeInstanceSpec, ComputeInstanceSpec]]:
        """Pair each compute instance with its counterpart in `wanted`, which must have as many."""
        return list(zip(_by_size(self.parts), _by_size(wanted.parts), strict=True))

    def __str__(self) -> str:
        """Write it in the notation of `mig apply`."""
        if [part.size for part in self.parts] in ([], [self.compute_slices]):
            return f"{self.profile}@{self.start}"
        return ",".join(f"{part.size}c.{self.profile}@{self.start}" for part in self.parts)


def _by_size(parts: tuple[ComputeInstanceSpec, ...]) -> list[ComputeInstanceSpec]:
    return sorted(parts, key=lambda part: (part.size, part.profile_id or 0, part.start or 0))


class Traits(Struct, frozen=True, omit_defaults=True):
    """The fixed facts about a GPU. They are stored, since a GPU that hangs cannot be asked."""

    pci_device_id: int = 0
    pci_subsystem_id: int = 0
    # The major number of its compute capability: 8 is Ampere.
    generation: int = 0
    is_guest: bool = False
    is_passthrough: bool = False
    # The bus ids at the other ends of its NVLinks.
    peers: tuple[str, ...] = ()
    has_switch: bool = False


class Setup(Struct, frozen=True, omit_defaults=True):
    """A GPU's MIG layout and settings. None is a setting that this GPU does not have."""

    mig: bool | None = None
    mig_pending: bool | None = None
    instances: tuple[Instance, ...] = ()
    persistence: bool | None = None
    compute_mode: int | None = None
    # In milliwatts.
    power_limit: int | None = None
    traits: Traits = Traits()

    @property
    def layout(self) -> str:
        slices = ",".join(map(str, self.instances)) or "MIG on, without slices"
        return slices if self.mig else "MIG off"


class MigProfile(Struct, frozen=True):
    """A kind of slice. A GPU holds `most` of them, each `size` slots long, from one of `starts`."""

    name: str
    id: int
    compute_slices: int
    most: int
    size: int
    starts: tuple[int, ...]
