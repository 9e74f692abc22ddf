"""Reads all the fields that `nvmlDeviceGetFieldValues` has, in one call."""

from collections.abc import Callable, Iterable
from typing import Any

import pynvml
from pynvml import NVMLError

from gpuwarden.driver.worker.errors import lasting_item_reason, lasting_reason
from gpuwarden.driver.worker.layout import Handle
from gpuwarden.driver.worker.read_result import ReadResult
from gpuwarden.driver.worker.versions import driver_version
from gpuwarden.driver.worker.windows import Windows
from gpuwarden.model import units
from gpuwarden.model.field import Batched, Field
from gpuwarden.model.units import Drop, InvalidReadingError

# A field id and a link.
Item = tuple[int, int]

_UNION_MEMBERS = {
    pynvml.NVML_VALUE_TYPE_DOUBLE: "dVal",
    pynvml.NVML_VALUE_TYPE_UNSIGNED_INT: "uiVal",
    pynvml.NVML_VALUE_TYPE_UNSIGNED_LONG: "ulVal",
    pynvml.NVML_VALUE_TYPE_UNSIGNED_LONG_LONG: "ullVal",
    pynvml.NVML_VALUE_TYPE_SIGNED_LONG_LONG: "sllVal",
    pynvml.NVML_VALUE_TYPE_SIGNED_INT: "siVal",
    pynvml.NVML_VALUE_TYPE_UNSIGNED_SHORT: "usVal",
}
# pynvml's structures look each attribute up in Python, which costs more than the call itself.
_code_of = pynvml.c_nvmlFieldValue_t.nvmlReturn.__get__
_type_of = pynvml.c_nvmlFieldValue_t.valueType.__get__
_value_of = pynvml.c_nvmlFieldValue_t.value.__get__

# Drivers from 575 to before 580.82 keep these three counters under other ids, and answer the
# usual ids with power-smoothing settings.
_RENUMBERED = {269: 251, 270: 252, 271: 253}


class BatchReader:
    def __init__(self, fields: Iterable[Field], windows: Windows, clock: Callable[[], float]):
        self._windows = windows
        self._clock = clock
        self._refused: dict[Item, str] = {}
        self._has_worked: set[Item] = set()
        self._totals: dict[str, tuple[float, int | float]] = {}
        self.choose(fields)

    def choose(self, fields: Iterable[Field]) -> None:
        self._fields = [
            (field, source, [(number, link) for number in source.ids for link in source.links])
            for field in fields
            if isinstance(source := field.source, Batched)
        ]
        self._items = list(dict.fromkeys(item for _, _, items in self._fields for item in items))
        self._ids: dict[int, int] | None = None

    def forget(self) -> None:
        """Ask again for what was refused."""
        self._refused.clear()
        self._has_worked.clear()

    def read(self, handle: Handle, result: ReadResult) -> None:
        if not self._fields:
            return
        numbers, errors = self._fetch(handle)
        now = self._clock()
        result.answered |= bool(numbers)
        for field, source, items in self._fields:
            before = self._totals.pop(field.name, None)
            terms = [numbers[item] for item in items if item in numbers]
            if len(terms) < len(items) and self._is_spoilt(field, items, errors, result):
                continue
            if (total := _sum(field, terms, result)) is None:
                continue
            if not source.rate:
                result.record(field, total)
            else:
                self._totals[field.name] = (now, total)
                if before and self._windows.accepts(now - before[0]):
                    result.record(field, (total - before[1]) / (now - before[0]))
                else:
                    result.drop([field], Drop.NO_BASELINE)

    def _is_spoilt(
        self, field: Field, items: list[Item], errors: dict[Item, int], result: ReadResult
    ) -> bool:
        """A GPU may lack some links, but a sum that lacks one of its ids is wrong."""
        present = [item for item in items if item not in self._refused]
        if {number for number, _ in present} != {number for number, _ in items}:
            result.omit([field], next(self._refused[i] for i in items if i in self._refused))
        elif codes := [errors[item] for item in present if item in errors]:
            result.fail([field], codes[0])
        else:
            return False
        return True

    def _fetch(self, handle: Handle) -> tuple[dict[Item, int | float], dict[Item, int]]:
        numbers: dict[Item, int | float] = {}
        errors: dict[Item, int] = {}
        for item in self._has_worked.intersection(self._refused):  # it may work again
            del self._refused[item]
        wanted = [item for item in self._items if item not in self._refused]
        if not wanted:
            return numbers, errors
        try:
            ids = self._driver_ids()
            answers = pynvml.nvmlDeviceGetFieldValues(
                handle, [(ids.get(number, number), link) for number, link in wanted]
            )
        except NVMLError as error:
            if reason := lasting_reason(error.value):
                self._refused.update(dict.fromkeys(wanted, reason))
            return numbers, dict.fromkeys(wanted, error.value)
        for item, answer in zip(wanted, answers, strict=True):
            code = _code_of(answer)
            if code == pynvml.NVML_SUCCESS and (number := _number(answer)) is not None:
                numbers[item] = number
                self._has_worked.add(item)
            elif reason := lasting_item_reason(code):
                self._refused[item] = reason
            else:
                errors[item] = code or pynvml.NVML_ERROR_UNKNOWN
        return numbers, errors

    def _driver_ids(self) -> dict[int, int]:
        if self._ids is None:
            affected = any(number in _RENUMBERED for number, _ in self._items)
            version = driver_version() if affected else ()
            self._ids = _RENUMBERED if (575,) <= version < (580, 82) else {}
        return self._ids


def _number(answer: Any) -> int | float | None:
    member = _UNION_MEMBERS.get(_type_of(answer))
    return getattr(_value_of(answer), member) if member else None


def _sum(field: Field, terms: list[int | float], result: ReadResult) -> int | float | None:
    """Each term is checked, since a sentinel no longer looks like one inside a sum."""
    try:
        return sum(map(units.NUMBER.value_of, terms))
    except InvalidReadingError as error:
        result.drop([field], error.reason)
        return None
