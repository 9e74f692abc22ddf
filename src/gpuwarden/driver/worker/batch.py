"""Reads all the fields that `nvmlDeviceGetFieldValues` has, in one call."""

import ctypes
import math
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any

import pynvml
from pynvml import NVMLError

from gpuwarden.driver.worker.errors import permanent_item_reason, permanent_reason
from gpuwarden.driver.worker.library import (
    Handle,
    driver_version,
    function_pointer,
    has_renumbered_fields,
)
from gpuwarden.driver.worker.read_result import ReadResult, is_usable_window
from gpuwarden.model import units
from gpuwarden.model.field import Batched, Field
from gpuwarden.model.units import Drop, InvalidReadingError

# A field id and a link.
Item = tuple[int, int]

UNION_MEMBERS = {
    pynvml.NVML_VALUE_TYPE_DOUBLE: "dVal",
    pynvml.NVML_VALUE_TYPE_UNSIGNED_INT: "uiVal",
    pynvml.NVML_VALUE_TYPE_UNSIGNED_LONG: "ulVal",
    pynvml.NVML_VALUE_TYPE_UNSIGNED_LONG_LONG: "ullVal",
    pynvml.NVML_VALUE_TYPE_SIGNED_LONG_LONG: "sllVal",
    pynvml.NVML_VALUE_TYPE_SIGNED_INT: "siVal",
    pynvml.NVML_VALUE_TYPE_UNSIGNED_SHORT: "usVal",
}
# For the drivers of `has_renumbered_fields`, the other id of each slowdown time and of each
# setting of power smoothing.
_RENUMBERED = {269: 251, 270: 252, 271: 253} | {number: number + 5 for number in range(251, 269)}


class _Answer(ctypes.Structure):
    """NVML's nvmlFieldValue_t. pynvml's class runs Python code for each access to a member."""

    _fields_ = pynvml.c_nvmlFieldValue_t._fields_


def field_values(handle: Handle, items: tuple[Item, ...]) -> Any:
    """Do what pynvml's `nvmlDeviceGetFieldValues` does, in a fraction of its time."""
    blank = _blank_request(items)
    answers = type(blank).from_buffer_copy(blank)
    call = function_pointer("nvmlDeviceGetFieldValues")
    if code := call(handle, ctypes.c_int32(len(items)), ctypes.byref(answers)):
        raise NVMLError(code)
    return answers


@lru_cache(maxsize=32)
def _blank_request(items: tuple[Item, ...]) -> ctypes.Array[_Answer]:
    return (_Answer * len(items))(*(_Answer(*each) for each in items))


class BatchReader:
    """Reads one device's batched fields, and stops asking for those that it refuses."""

    def __init__(self, interval: float, clock: Callable[[], float]) -> None:
        self._interval = interval
        self._clock = clock
        self._refused: dict[Item, str] = {}
        self._has_worked: set[Item] = set()
        self._totals: dict[str, tuple[float, int | float]] = {}
        self.choose(())

    def choose(self, fields: Iterable[Field]) -> None:
        self._fields = [
            (field, source, [(number, link) for number in source.ids for link in source.links])
            for field in fields
            if isinstance(source := field.source, Batched)
        ]
        # For each item, how long its number is kept, that number, and when it is due again.
        self._holds: dict[Item, float] = {}
        self._numbers: dict[Item, int | float] = {}
        self._due: dict[Item, float] = {}
        for _, source, items in self._fields:
            self._holds |= {e: min(source.hold, self._holds.get(e, math.inf)) for e in items}
        self._ids: dict[int, int] | None = None

    def forget(self) -> None:
        """Ask again for what was refused."""
        self._refused.clear()
        self._has_worked.clear()
        self._due.clear()

    def read(self, handle: Handle, result: ReadResult) -> None:
        if not self._fields:
            return
        errors, numbers = self._fetch(handle, result), self._numbers
        now = self._clock()
        for field, source, items in self._fields:
            if len(items) == 1 and not source.rate:  # as most are
                if (item := items[0]) in numbers:
                    result.record(field, numbers[item])
                elif item in self._refused:
                    result.absent[field.name] = self._refused[item]
                else:
                    result.fail([field], errors[item])
                continue
            before = self._totals.pop(field.name, None)
            terms = [numbers[item] for item in items if item in numbers]
            if len(terms) < len(items) and self._is_incomplete(field, items, errors, result):
                continue
            try:  # each term is checked, since a sum would hide a sentinel
                total = sum(map(units.NUMBER.value_of, terms))
            except InvalidReadingError as error:
                result.drop([field], error.reason)
                continue
            if not source.rate:
                result.record(field, total)
            else:
                self._totals[field.name] = (now, total)
                if before and is_usable_window(now - before[0], self._interval):
                    result.record(field, (total - before[1]) / (now - before[0]))
                else:
                    result.drop([field], Drop.NO_BASELINE)

    def _is_incomplete(
        self, field: Field, items: list[Item], errors: dict[Item, int], result: ReadResult
    ) -> bool:
        """Mark a sum as absent if it lacks one of its ids. A GPU may lack some links, though."""
        present = [item for item in items if item not in self._refused]
        if {number for number, _ in present} != {number for number, _ in items}:
            result.omit([field], next(self._refused[i] for i in items if i in self._refused))
        elif codes := [errors[item] for item in present if item in errors]:
            result.fail([field], codes[0])
        else:
            return False
        return True

    def _fetch(self, handle: Handle, result: ReadResult) -> dict[Item, int]:
        """Renew the numbers that are due. Returns the error codes of those that failed."""
        began, numbers, due, refused = self._clock(), self._numbers, self._due, self._refused
        for item in self._has_worked.intersection(refused):  # it may work again
            del refused[item]
        wanted = [e for e in self._holds if e not in refused and due.get(e, began) <= began]
        if not wanted:
            return {}
        try:
            ids = self._driver_ids()
            asked = [(ids.get(number, number), link) for number, link in wanted] if ids else wanted
            answers = field_values(handle, tuple(asked))
        except NVMLError as error:
            for item in wanted:
                numbers.pop(item, None)
            if reason := permanent_reason(error.value):
                refused.update(dict.fromkeys(wanted, reason))
            return dict.fromkeys(wanted, error.value)
        errors = {}
        for item, answer in zip(wanted, answers, strict=True):
            code, member = answer.nvmlReturn, UNION_MEMBERS.get(answer.valueType)
            if code == pynvml.NVML_SUCCESS and member:
                numbers[item], due[item] = getattr(answer.value, member), began + self._holds[item]
                self._has_worked.add(item)
                result.answered = True
                continue
            numbers.pop(item, None)
            if reason := permanent_item_reason(code):
                refused[item] = reason
            else:
                errors[item] = code or pynvml.NVML_ERROR_UNKNOWN
        return errors

    def _driver_ids(self) -> dict[int, int]:
        if self._ids is None:
            affected = any(number in _RENUMBERED for number, _ in self._holds)
            self._ids = _RENUMBERED if affected and has_renumbered_fields(driver_version()) else {}
        return self._ids
