"""Converts DCGM's values, and drops those that cannot be true."""

import functools
from collections.abc import Callable

from msgspec.structs import replace

from gpuwarden.driver.worker.dcgm import abi
from gpuwarden.driver.worker.dcgm.engine import FieldValue
from gpuwarden.driver.worker.read_result import ReadResult
from gpuwarden.model import catalogue, units
from gpuwarden.model.field import Field
from gpuwarden.model.sample import DCGM_GIVES, NO_PERMISSION, NOT_SUPPORTED
from gpuwarden.model.units import Drop, InvalidReadingError

_BLANK_INT64, _BLANK_INT32, _BLANK_DOUBLE = 0x7FFFFFFFFFFFFFF0, 0x7FFFFFF0, 2**47
_TEXT_BLANKS = ("<<<NULL>>>", "<<<NOT_FOUND>>>", "<<<NOT_SUPPORTED>>>", "<<<NOT_PERM>>>")
_BLANK_REASONS = {2: NOT_SUPPORTED, 3: NO_PERMISSION}
# From the unit of the classic field, which is DCGM's, where that is not NVML's.
_RESCALE: dict[units.Unit, Callable[[int | float], int | float]] = {
    units.BYTES: lambda mebibytes: mebibytes * 2**20,
    units.BYTES_PER_SECOND_OF_KIB: lambda rate: rate * 1000 * 2**10,
}


def dcgm_id(field: Field) -> int | None:
    """Return DCGM's id for a field, or None if DCGM has none."""
    return catalogue.FIELDS[catalogue.classic_name(field)].id


def blank_of(answer: FieldValue) -> int | None:
    """Return the kind of blank that DCGM has put in place of a value, or None for a value."""
    content = answer.content
    if isinstance(content, str):
        return _TEXT_BLANKS.index(content) if content in _TEXT_BLANKS else None if content else 0
    if isinstance(content, float):
        return int(min(content - _BLANK_DOUBLE, 4)) if content >= _BLANK_DOUBLE else None
    if content is None or content >= _BLANK_INT64:
        return (content or _BLANK_INT64) - _BLANK_INT64
    return content - _BLANK_INT32 if 0 <= content - _BLANK_INT32 < len(_TEXT_BLANKS) else None


def reading_of(answer: FieldValue | None) -> int | float | str | None:
    """Return the value, or None if there is only an error or a blank."""
    return answer.content if answer and not answer.status and blank_of(answer) is None else None


def explain_absence(field: Field, answer: FieldValue | None, result: ReadResult) -> None:
    """Note in `result` why a field has no value."""
    if answer is None:
        result.omit([field], "this DCGM does not have it")
    elif answer.status == abi.NOT_SUPPORTED:
        result.omit([field], NOT_SUPPORTED)
    elif answer.status not in (0, abi.NO_DATA):
        result.drop([field], Drop.READ_FAILED, f"{DCGM_GIVES} status {answer.status}")
    else:
        fallback = Drop.NO_BASELINE.value if field.is_profiled else "DCGM has no value"
        result.omit([field], _BLANK_REASONS.get(blank_of(answer) or 0, fallback))


def record(field: Field, content: int | float | str, result: ReadResult) -> None:
    """Convert and keep a value in DCGM's unit, or drop it if it cannot be true."""
    if field.unit is units.TEXT:
        result.record(field, str(content))
        return
    unit = _in_dcgm_units(catalogue.FIELDS[catalogue.classic_name(field)].unit)
    if isinstance(content, str):
        result.drop([field], Drop.READ_FAILED, f"{DCGM_GIVES} a text for this number")
    elif content == unit.blank:
        result.omit([field], NOT_SUPPORTED)
    else:
        try:
            value = unit.value_of(content)
        except InvalidReadingError as error:
            result.drop([field], error.reason)
            return
        if not field.id and (rescale := _RESCALE.get(field.unit, field.unit.convert)):
            value = rescale(value)
        is_tiny = field.unit is units.BIT_ERROR_RATIO
        result.values[field.name] = value if is_tiny else round(value, 6)


@functools.cache
def _in_dcgm_units(unit: units.Unit) -> units.Unit:
    """Adapt a unit's limits to values that DCGM has converted already."""
    if unit is units.BIT_ERROR_RATIO:
        return replace(unit, convert=None)
    if convert := unit.convert:
        low, high, highest = map(convert, (unit.low, unit.high, unit.high + unit.overshoot))
        return replace(unit, convert=None, low=low, high=high, overshoot=highest - high)
    return unit


class StuckDetector:
    """Finds activity that repeats to the last bit while all its peers move or are 0."""

    def __init__(self) -> None:
        self.stuck: dict[str, float] = {}
        self._last: dict[str, float] = {}

    def take(self, ratios: dict[str, float]) -> bool:
        """Look at one new sample. Returns True if another field has been found stuck."""
        self.stuck = {n: value for n, value in self.stuck.items() if ratios.get(n, value) == value}
        still = [n for n, value in ratios.items() if value and value == self._last.get(n)]
        candidates = [name for name in still if name not in self.stuck]
        self._last = ratios
        is_found = len(candidates) == 1 and len(ratios) > len(still) and ratios[candidates[0]] < 1
        if is_found:
            self.stuck[candidates[0]] = ratios[candidates[0]]
        return is_found
