"""Reads all the fields that `nvmlDeviceGetFieldValues` has, in one call."""

import ctypes
import math
from collections.abc import Callable, Iterable
from functools import lru_cache
from itertools import product
from typing import Any

import pynvml
from msgspec import Struct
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


class _Entry(Struct, gc=False):
    """What is known of one item. A reading leaves it with a number, a refusal or an error code."""

    item: Item
    # How long its number is kept, and when it is due again.
    hold: float = math.inf
    due: float = -math.inf
    number: int | float | None = None
    refusal: str | None = None
    error_code: int = pynvml.NVML_ERROR_UNKNOWN
    # If so it may work again, and is asked for in spite of a refusal.
    has_worked: bool = False

    def fail(self, code: int, refusal: str | None) -> None:
        self.number, self.refusal = None, refusal
        self.error_code = code or pynvml.NVML_ERROR_UNKNOWN


class BatchReader:
    """Reads one device's batched fields, and stops asking for those that it refuses."""

    def __init__(self, interval: float, clock: Callable[[], float]) -> None:
        self._interval = interval
        self._clock = clock
        self._entries: dict[Item, _Entry] = {}
        self._totals: dict[str, tuple[float, int | float]] = {}
        self.choose(())

    def choose(self, fields: Iterable[Field]) -> None:
        """Read these fields from now on. What was refused stays so."""
        earlier, self._entries = self._entries, {}
        self._fields: list[tuple[Field, Batched, list[_Entry]]] = []
        for field in fields:
            if isinstance(source := field.source, Batched):
                items = product(source.ids, source.links)
                entries = [self._entries.setdefault(each, _Entry(each)) for each in items]
                for each in entries:
                    each.hold = min(each.hold, source.hold)
                self._fields.append((field, source, entries))
        for item in earlier.keys() & self._entries.keys():
            entry, known = self._entries[item], earlier[item]
            entry.refusal, entry.has_worked = known.refusal, known.has_worked
        self._ids: dict[int, int] | None = None

    def forget(self) -> None:
        """Ask again for what was refused."""
        for each in self._entries.values():
            each.refusal, each.has_worked, each.due = None, False, -math.inf

    def read(self, handle: Handle, result: ReadResult) -> None:
        if not self._fields:
            return
        self._fetch(handle, result)
        now = self._clock()
        for field, source, entries in self._fields:
            if source.rate or len(entries) > 1:
                self._add_up(field, entries, result, now, is_rate=source.rate)
            elif (number := entries[0].number) is not None:
                result.record(field, number)
            elif refusal := entries[0].refusal:
                result.absent[field.name] = refusal
            else:
                result.fail([field], entries[0].error_code)

    def _add_up(
        self, field: Field, entries: list[_Entry], result: ReadResult, now: float, *, is_rate: bool
    ) -> None:
        before = self._totals.pop(field.name, None)
        terms = [each.number for each in entries if each.number is not None]
        if len(terms) < len(entries) and _is_incomplete(field, entries, result):
            return
        try:  # each term is checked, since a sum would hide a sentinel
            total = sum(map(units.NUMBER.value_of, terms))
        except InvalidReadingError as error:
            result.drop([field], error.reason)
            return
        if not is_rate:
            result.record(field, total)
            return
        self._totals[field.name] = (now, total)
        if before and is_usable_window(now - before[0], self._interval):
            result.record(field, (total - before[1]) / (now - before[0]))
        else:
            result.drop([field], Drop.NO_BASELINE)

    def _fetch(self, handle: Handle, result: ReadResult) -> None:
        """Renew the numbers that are due."""
        began, entries = self._clock(), self._entries.values()
        wanted = [e for e in entries if e.due <= began and (e.has_worked or not e.refusal)]
        if not wanted:
            return
        try:
            items = [each.item for each in wanted]
            if ids := self._driver_ids():
                items = [(ids.get(number, number), link) for number, link in items]
            answers = field_values(handle, tuple(items))
        except NVMLError as error:
            for entry in wanted:
                entry.fail(error.value, permanent_reason(error.value))
            return
        for entry, answer in zip(wanted, answers, strict=True):
            code, member = answer.nvmlReturn, UNION_MEMBERS.get(answer.valueType)
            if code == pynvml.NVML_SUCCESS and member:
                entry.number, entry.refusal = getattr(answer.value, member), None
                entry.due = began + entry.hold
                entry.has_worked = result.answered = True
            else:
                entry.fail(code, permanent_item_reason(code))

    def _driver_ids(self) -> dict[int, int]:
        if self._ids is None:
            affected = any(number in _RENUMBERED for number, _ in self._entries)
            self._ids = _RENUMBERED if affected and has_renumbered_fields(driver_version()) else {}
        return self._ids


def _is_incomplete(field: Field, entries: list[_Entry], result: ReadResult) -> bool:
    """Mark a sum as absent if it lacks one of its ids. A GPU may lack some links, though."""
    present = [each for each in entries if not each.refusal]
    if {each.item[0] for each in present} != {each.item[0] for each in entries}:
        result.omit([field], next(each.refusal for each in entries if each.refusal))
    elif codes := [each.error_code for each in present if each.number is None]:
        result.fail([field], codes[0])
    else:
        return False
    return True
