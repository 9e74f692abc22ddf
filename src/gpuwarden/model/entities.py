"""Hardware that is no GPU, such as a switch: its fields, its selector and its readings.

An entity is a whole (a switch, a CPU) or a part of one (a link, a core).
"""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from msgspec import Struct

from gpuwarden.base.errors import InputError
from gpuwarden.base.text import quoted
from gpuwarden.model.field import Kind
from gpuwarden.model.selector import parse_selector

EntityValue = int | float | str
_FORMS = "use f, g, i, g:0,2-3, i:0-17, g+i or off"


class EntityField(NamedTuple):
    """A field of DCGM. `names` begins with its classic name, and ends with that of DCGM 4.6."""

    id: int
    names: tuple[str, ...]
    help: str
    # The type label means that the value is text.
    kind: Kind = Kind.GAUGE
    is_default: bool = False
    # For a field that is the one with this id in another unit.
    convert: Callable[[float], float] | None = None

    def value_in(self, values: Mapping[int, EntityValue]) -> EntityValue:
        """Pick this field from an entity's values. Returns an empty text if it is absent."""
        value = values.get(self.id, "")
        return self.convert(value) if self.convert and not isinstance(value, str) else value


def by_spelling(fields: Iterable[EntityField]) -> dict[str, EntityField]:
    return {name: field for field in fields for name in field.names}


class EntitySelector(Struct, frozen=True):
    """The numbers of the chosen wholes and parts. None is all of them."""

    wholes: frozenset[int] | None = None
    parts: frozenset[int] | None = None

    @property
    def is_off(self) -> bool:
        return self.wholes == self.parts == frozenset()

    def has_whole(self, whole: int) -> bool:
        return self.wholes is None or whole in self.wholes

    def has_part(self, whole: int, part: int) -> bool:
        """Whether the part is chosen. If wholes are named, only their parts can be."""
        is_in_reach = not self.wholes or whole in self.wholes
        return is_in_reach and (self.parts is None or part in self.parts)


def parse_entity_selector(text: str) -> EntitySelector:
    """Parse the value of dcgm-exporter's -s or -p. Raises InputError."""
    if text.lower() == "off":
        return EntitySelector(frozenset(), frozenset())
    wrong = InputError(f"{quoted(text)} is not a selector; {_FORMS}")
    if not re.fullmatch(r"[fgi0-9:,+\s-]+", text):
        raise wrong
    try:
        chosen = parse_selector(text)
    except InputError as error:
        if "UUID" in str(error):  # that advice is for GPUs
            raise wrong from error
        raise
    return EntitySelector(
        None if chosen.all_boards else frozenset(map(int, chosen.boards)),
        None if chosen.all_slices else chosen.slice_numbers,
    )


class Entity(Struct, frozen=True):
    """The labels that identify an entity, and its values by field id."""

    labels: tuple[tuple[str, str], ...]
    values: dict[int, EntityValue]


class Absence(Struct, frozen=True):
    """Fields that some entities lack. `reason` is the cause, and after "; " the remedy."""

    reason: str
    fields: tuple[int, ...]
    titles: tuple[str, ...]


class EntityReadings(Struct, frozen=True):
    """All that one source has read."""

    entities: tuple[Entity, ...] = ()
    absences: tuple[Absence, ...] = ()
    # Why the source as a whole has no values, with the remedy.
    problem: str = ""
    # With a problem: nothing shows that the node has such hardware, so nobody should be paged.
    is_declined: bool = False
    # Whether more values are expected soon.
    is_warming_up: bool = False
    # What `doctor` should add, such as a unit that depends on the node.
    note: str = ""
    # On the agent's monotonic clock.
    expires: float = math.inf


class ReadingsBuilder:
    """Collects entities, and groups those that lack the same fields for the same reason."""

    def __init__(self) -> None:
        self._entities: list[Entity] = []
        self._absent: dict[tuple[str, tuple[int, ...]], list[str]] = {}

    def add(self, title: str, entity: Entity, absent: Mapping[int, str]) -> None:
        if entity.values:
            self._entities.append(entity)
        for reason in dict.fromkeys(absent.values()):
            fields = tuple(field for field, why in absent.items() if why == reason)
            self._absent.setdefault((reason, fields), []).append(title)

    def readings(self) -> EntityReadings:
        absences = (Absence(*key, tuple(titles)) for key, titles in self._absent.items())
        return EntityReadings(tuple(self._entities), tuple(absences))
