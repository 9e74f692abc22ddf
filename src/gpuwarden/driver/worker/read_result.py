"""The result of reading one device, and the time windows that rates are measured over."""

from collections.abc import Iterable

from msgspec import Struct

from gpuwarden.driver.worker.contact import Contact
from gpuwarden.driver.worker.errors import describe
from gpuwarden.model import units
from gpuwarden.model.field import Field, Value
from gpuwarden.model.sample import NOT_SUPPORTED
from gpuwarden.model.units import Drop, InvalidReadingError

# NVML refreshes its profiling counters this often.
_SHORTEST_WINDOW = 0.1


class SampleWindow(Struct, frozen=True, gc=False):
    """The time between two samples, on the monotonic clock."""

    start: float
    end: float


def longest_window(interval: float) -> float:
    return 2 * interval + 1


def is_usable_window(seconds: float, interval: float) -> bool:
    """Whether two readings are neither too close to differ, nor pushed apart by a stall."""
    return _SHORTEST_WINDOW < seconds <= longest_window(interval)


class ReadResult:
    """Collects the values of one reading, and the reason for each that is absent."""

    def __init__(self, contact: Contact | None = None) -> None:
        self.contact = contact or Contact()
        self.values: dict[str, Value] = {}
        self.absent: dict[str, str] = {}
        self.dropped: list[Drop] = []
        # Together these tell a dead GPU from a failing field. Profiling has no say in that.
        self.answered = False
        self.error_codes: list[int] = []

    def record(self, field: Field, raw: Value) -> None:
        """Convert and keep a raw value, or drop it if it cannot be true."""
        if isinstance(raw, (dict, str)):
            if raw == "":
                self.omit([field], "the driver gives an empty text")
            else:
                self.values[field.name] = raw
        elif (unit := field.unit) is units.TEXT:
            self.values[field.name] = str(raw)
        elif raw == unit.blank:
            self.omit([field], NOT_SUPPORTED)
        else:
            try:
                self.values[field.name] = unit.value_of(raw)
            except InvalidReadingError as error:
                self.drop([field], error.reason)

    def omit(self, fields: Iterable[Field], reason: str) -> None:
        """Mark fields as absent for a reason that is not a failure."""
        for field in fields:
            self.absent[field.name] = reason

    def drop(self, fields: Iterable[Field], why: Drop, detail: str = "") -> None:
        """Mark fields as absent, and count them as dropped."""
        for field in fields:
            self.absent[field.name] = detail or why
            if field.is_served:
                self.dropped.append(why)

    def fail(self, fields: Iterable[Field], code: int) -> None:
        """Drop fields because NVML returned this error code."""
        self.error_codes.append(code)
        self.drop(fields, Drop.READ_FAILED, describe(code))
