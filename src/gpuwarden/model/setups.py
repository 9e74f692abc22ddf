"""How a GPU is set up: all that a reset wipes."""

from msgspec import Struct


class ComputeInstanceSpec(Struct, frozen=True, omit_defaults=True):
    """A compute instance of `size` compute slices. In a wish, None leaves it to the driver."""

    size: int
    profile_id: int | None = None
    # Also None where the driver cannot place compute instances.
    start: int | None = None
    compute_mode: int | None = None

    def satisfies(self, wish: "ComputeInstanceSpec") -> bool:
        """The compute mode is left out, since it can be changed in place."""
        is_placed = None in (self.start, wish.start) or self.start == wish.start
        return is_placed and self.size == wish.size and wish.profile_id in (None, self.profile_id)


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

    def satisfies(self, wish: "Instance") -> bool:
        if (self.place, len(self.parts)) != (wish.place, len(wish.parts)):
            return False
        return all(part.satisfies(wanted) for part, wanted in self.paired_parts(wish))

    def paired_parts(
        self, wish: "Instance"
    ) -> list[tuple[ComputeInstanceSpec, ComputeInstanceSpec]]:
        """Each compute instance with its counterpart in `wish`, which must have as many."""
        return list(zip(_by_size(self.parts), _by_size(wish.parts), strict=True))

    def __str__(self) -> str:
        """As `mig apply` takes it."""
        if [part.size for part in self.parts] in ([], [self.compute_slices]):
            return f"{self.profile}@{self.start}"
        return ",".join(f"{part.size}c.{self.profile}@{self.start}" for part in self.parts)


def _by_size(parts: tuple[ComputeInstanceSpec, ...]) -> list[ComputeInstanceSpec]:
    return sorted(parts, key=lambda part: (part.size, part.profile_id or 0, part.start or 0))


class Traits(Struct, frozen=True, omit_defaults=True):
    """What no reset changes, and a GPU that hangs cannot be asked for."""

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
    """None is a setting that this GPU does not have."""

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
    name: str
    id: int
    compute_slices: int
    most: int
    size: int
    starts: tuple[int, ...]
