"""What one reading of one device turns up."""

from collections.abc import Iterable

from gpuwarden.driver.worker.errors import describe
from gpuwarden.model import units
from gpuwarden.model.field import Field, Value
from gpuwarden.model.sample import NOT_SUPPORTED
from gpuwarden.model.units import Drop, InvalidReadingError


class ReadResult:
    def __init__(self) -> None:
        self.values: dict[str, Value] = {}
        self.absent: dict[str, str] = {}
        self.dropped: list[Drop] = []
        # Together these tell a dead GPU from a failing field. Profiling has no say in that.
        self.answered = False
        self.error_codes: list[int] = []

    def record(self, field: Field, raw: Value) -> None:
        """Take a raw reading if it can be true."""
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
        self.absent.update((field.name, reason) for field in fields)

    def drop(self, fields: Iterable[Field], why: Drop, detail: str = "") -> None:
        for field in fields:
            self.absent[field.name] = detail or why
            self.dropped.append(why)

    def fail(self, fields: Iterable[Field], code: int) -> None:
        self.error_codes.append(code)
        self.drop(fields, Drop.READ_FAILED, describe(code))
