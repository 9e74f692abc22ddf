"""What a catalogue row says: a field's names, where it belongs and where NVML keeps it."""

import math
from enum import Enum, StrEnum, auto

from msgspec import Struct

from gpuwarden.model.units import Unit

# A dict holds one value per NVLink.
Value = int | float | str | dict[int, int | float]

ALL_LINKS = 0xFFFFFFFF


class Kind(StrEnum):
    """How a field is served."""

    GAUGE = "gauge"
    COUNTER = "counter"
    LABEL = "label"


class Role(Enum):
    WHOLE_GPU = auto()
    MIG_PARENT = auto()
    SLICE = auto()


class FieldScope(Enum):
    """The devices that have a value of their own, chosen so that sums are right."""

    BOARD = (Role.WHOLE_GPU, Role.MIG_PARENT)
    UNPARTITIONED = (Role.WHOLE_GPU,)
    ALLOCATABLE = (Role.WHOLE_GPU, Role.SLICE)
    EVERY_DEVICE = (Role.WHOLE_GPU, Role.MIG_PARENT, Role.SLICE)

    def covers(self, role: Role) -> bool:
        return role in self.value


class Getter(Struct, frozen=True):
    """One NVML function. `part` picks from its result, which is kept for `hold` seconds."""

    function: str
    args: tuple[int, ...] = ()
    part: str | int | None = None
    hold: float = 0


def constant(function: str, *args: int, part: str | int | None = None) -> Getter:
    """Make a getter whose result never changes, so that it is called only once."""
    return Getter(function, args, part, hold=math.inf)


class Batched(Struct, frozen=True):
    """The sum of some `nvmlDeviceGetFieldValues` ids over some links, or that sum's rate."""

    ids: tuple[int, ...]
    links: tuple[int, ...] = (0,)
    rate: bool = False
    # As for a getter.
    hold: float = 0


class LinkCall(Enum):
    """The NVML function that has a link's number."""

    FIELD_VALUES = auto()
    ERROR_COUNTER = auto()
    PRM_COUNTERS = auto()


class PerLink(Struct, frozen=True):
    """For each NVLink, the sum of some ids of one function, or that sum's rate."""

    call: LinkCall
    ids: tuple[int, ...]
    rate: bool = False
    # As for a getter.
    hold: float = 0


class Gpm(Struct, frozen=True):
    metric: int


class GpmPerLink(Struct, frozen=True):
    """One GPM metric for each NVLink, in link order."""

    metrics: tuple[int, ...]


class XidEvents(Struct, frozen=True):
    """NVML's XID events."""


class Retired(Struct, frozen=True):
    """A name that DCGM accepts and never fills."""

    use_instead: str


Source = Getter | Batched | PerLink | Gpm | GpmPerLink | XidEvents | Retired


class Field(Struct, frozen=True):
    """A row of the catalogue. `name` is the classic name, and `renamed` DCGM 4.6's if different."""

    id: int | None
    name: str
    unit: Unit
    source: Source
    help: str
    kind: Kind = Kind.GAUGE
    scope: FieldScope = FieldScope.BOARD
    renamed: str | None = None
    other_names: tuple[str, ...] = ()
    # False if only a health check reads it. A failed reading then is no dropped value.
    is_served: bool = True

    @property
    def spellings(self) -> tuple[str, ...]:
        return (self.name, *([self.renamed] if self.renamed else []), *self.other_names)

    @property
    def is_profiled(self) -> bool:
        return isinstance(self.source, Gpm | GpmPerLink)

    @property
    def is_average(self) -> bool:
        """Whether its value is measured between two cycles."""
        return self.is_profiled or (isinstance(self.source, Batched | PerLink) and self.source.rate)

    @property
    def is_activity(self) -> bool:
        """Whether it is a profiled ratio that each slice has of its own."""
        return self.is_profiled and self.scope is FieldScope.ALLOCATABLE

    @property
    def fits_in_a_label(self) -> bool:
        return not isinstance(self.source, PerLink | GpmPerLink)
