"""Which fields are served, and under which names."""

from collections.abc import Callable, Iterable, Sequence
from enum import StrEnum

from msgspec import Struct

from gpuwarden.model import catalogue, units
from gpuwarden.model.catalogue import check_periods
from gpuwarden.model.field import Field, Kind


class Naming(StrEnum):
    CLASSIC = "classic"
    CURRENT = "current"
    BOTH = "both"


class Counter(Struct, frozen=True):
    """One served family, or one extra label on every hardware series."""

    name: str
    kind: Kind
    help: str
    # For how many seconds a value may be kept. With 0 it is read in every cycle.
    period: float = 0

    @property
    def is_field(self) -> bool:
        """False for a family that is derived from fields, or that an integration serves."""
        return self.name in catalogue.BY_SPELLING

    @property
    def field(self) -> Field:
        return catalogue.BY_SPELLING[self.name]


def stock_counter(name: str, kind: Kind | None = None) -> Counter:
    """Return the counter for a known spelling, with the catalogue's help text."""
    field = catalogue.BY_SPELLING[name]
    self_evident = field.unit in (units.TEXT, units.NUMBER, units.COUNT, units.FLAG)
    unit = "" if self_evident else f" Unit: {field.unit.label}."
    return Counter(name, kind or field.kind, field.help + unit)


def default_counters() -> list[Counter]:
    return [stock_counter(name) for name in catalogue.DEFAULT_NAMES]


def apply_naming(counters: Iterable[Counter], naming: Naming) -> list[Counter]:
    """Serve each counter as spelled (classic), under its 4.9.0 name (current), or under all."""
    counters = list(counters)
    as_spelled = {counter.name: counter for counter in counters}
    named: dict[str, Counter] = {}
    for counter in counters:
        if not counter.is_field:
            named[counter.name] = counter
            continue
        current = catalogue.current_name(counter.field)
        names = {
            Naming.CLASSIC: [counter.name],
            Naming.CURRENT: [current],
            Naming.BOTH: [counter.name, catalogue.classic_name(counter.field), current],
        }[naming]
        for name in names:
            named.setdefault(name, as_spelled.get(name) or _renamed(counter, name))
    return list(named.values())


def periods_of(
    counters: Iterable[Counter],
    fields_of: Callable[[Sequence[Counter]], Iterable[str]],
    checked: Iterable[str],
) -> dict[str, float]:
    """Give the period of each field that neither a counter nor the agent needs in every cycle."""
    wanted = [(name, each.period) for each in counters for name in fields_of([each])]
    served = dict(wanted)
    wanted += [(name, 0) for name in (*catalogue.ACCOUNTING, *catalogue.STATUS_FIELDS)]
    wanted += [(name, check_periods.PERIODS.get(name, 0)) for name in checked if name in served]
    shortest = dict(sorted(wanted, key=lambda each: -each[1]))
    return {name: period for name, period in shortest.items() if period}


def _renamed(counter: Counter, name: str) -> Counter:
    if catalogue.BY_SPELLING[name] is counter.field:
        return Counter(name, counter.kind, counter.help)
    # The unit differs, so the row's own help text and type would mislead.
    return stock_counter(name, Kind.LABEL if counter.kind is Kind.LABEL else None)
