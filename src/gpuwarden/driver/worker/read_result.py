"""The result of reading one device, and the time windows that rates are measured over."""

from collections.abc import Iterable
from typing import NamedTuple

from msgspec import Struct

from gpuwarden.driver.worker.errors import describe
from gpuwarden.model import units
from gpuwarden.model.field import Field, Value
from gpuwarden.model.sample import NOT_SUPPORTED
from gpuwarden.model.units import Drop, InvalidReadingError

# NVML refreshes its profiling counters this often.
_SHORTEST_WINDOW = 0.1


class Window(NamedTuple):
    """The time between two samples, on the monotonic clock."""

    start: float
    end: float


class Windows(Struct, frozen=True):
    """Decides whether two readings may be compared, at one interval."""

    interval: float

    def accepts(self, seconds: float) -> bool:
        """Refuse readings that are too close to differ, or that a stall has pushed apart."""
        return _SHORTEST_WINDOW < seconds <= self.longest

    @property
    def longest(self) -> float:
        return 2 * self.interval + 1


class ReadResult:
    """Collects the values of one reading, and the reason for each that is absent."""

    def __init__(self) -> None:
        self.values: dict[str, Value] = {}
        self.absent: dict[str, str] = {}
        self.dropped: list[Drop] = []
        # Together these tell a dead GPU from a failing field. Profiling has no say in that.
        self.answered = False
        self.error_codes: list[int] = []

    def record(self, field: Field, raw: Value) -> None:
        """Convert and keep a raw value, or drop it if it cannot be true."""
        if isinstance(raw, dict):
            self.values[field.name] = raw
            return
        if isinstance(raw, str) or field.unit is units.TEXT:
            if raw == "":
                self.absent[field.name] = "the driver gives an empty text"
            else:
                self.values[field.name] = str(raw)
            return
        if raw == field.unit.blank:
            self.omit([field], NOT_SUPPORTED)
            return
        try:
            self.values[field.name] = field.unit.value_of(raw)
        except InvalidReadingError as error:
            self.drop([field], error.reason)

    def omit(self, fields: Iterable[Field], reason: str) -> None:
        """Mark fields as absent for a reason that is not a failure."""
        self.absent.update((field.name, reason) for field in fields)

    def drop(self, fields: Iterable[Field], why: Drop, detail: str = "") -> None:
        """Mark fields as absent, and count them as dropped."""
        for field in fields:
            self.absent[field.name] = detail or why
            self.dropped.append(why)

    def fail(self, fields: Iterable[Field], code: int) -> None:
        """Drop fields because NVML returned this error code."""
        self.error_codes.append(code)
        self.drop(fields, Drop.READ_FAILED, describe(code))
