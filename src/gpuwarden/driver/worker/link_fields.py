"""Reads the fields that have a value for each NVLink of a GPU."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import pynvml
from pynvml import NVMLError

from gpuwarden.driver.worker.batch import UNION_MEMBERS, field_values
from gpuwarden.driver.worker.errors import permanent_item_reason
from gpuwarden.driver.worker.library import Handle
from gpuwarden.driver.worker.read_result import ReadResult, is_usable_window
from gpuwarden.model import units
from gpuwarden.model.catalogue.each_link import STATE_ID
from gpuwarden.model.field import Field, LinkCall, PerLink
from gpuwarden.model.sample import NO_LINK_UP, NOT_SUPPORTED
from gpuwarden.model.units import Drop, InvalidReadingError

_LINKS = range(pynvml.NVML_NVLINK_MAX_LINKS)
# No call begins after this many seconds, so that slow counters cannot make the GPU look silent.
_TIME_LIMIT = 1.0
_TOO_SLOW = "the driver is too slow to read every link in one cycle"


class _Item(NamedTuple):
    call: LinkCall
    id: int
    link: int


class _Reading(NamedTuple):
    at: float
    number: int | float


# A return code, and the number if that is success.
_Answer = tuple[int, int | float]


class LinkFieldReader:
    """Reads the state of every link, and the other fields of those that have been up."""

    def __init__(
        self, fields: Iterable[Field], interval: float, clock: Callable[[], float]
    ) -> None:
        self._interval = interval
        self._clock = clock
        self._readings: dict[_Item, _Reading] = {}
        self._refused: dict[_Item, str] = {}
        self._has_been_up: set[int] = set()
        self._totals: dict[tuple[str, int], _Reading] = {}
        # The items of this cycle that have no number, each with its return code if it was asked.
        self._failed: dict[_Item, int | None] = {}
        self.choose(fields)

    def choose(self, fields: Iterable[Field]) -> None:
        """Read these fields from now on. At least one must have a value for each link."""
        self._fields = [(e, e.source) for e in fields if isinstance(e.source, PerLink)]
        self._holds: dict[tuple[LinkCall, int], float] = {}
        for _, source in self._fields:
            for key in ((source.call, each) for each in source.ids):
                self._holds[key] = min(source.hold, self._holds.get(key, math.inf))
        shortest = min(self._holds.values())
        self._state_hold = self._holds.pop((LinkCall.FIELD_VALUES, STATE_ID), shortest)

    def forget(self) -> None:
        """Ask again for what was refused."""
        self._refused.clear()
        self._readings.clear()

    def read(self, handle: Handle, result: ReadResult) -> None:
        began, self._failed = self._clock(), {}
        states = {_Item(LinkCall.FIELD_VALUES, STATE_ID, link): self._state_hold for link in _LINKS}
        self._refresh(handle, states, began, result)
        self._has_been_up.update(
            item.link for item in states if item in self._readings and self._readings[item].number
        )
        # A driver that does not tell the states refuses the links that the GPU lacks.
        links = _LINKS if self._refused.keys() >= states.keys() else sorted(self._has_been_up)
        holds = {_Item(*key, link): hold for key, hold in self._holds.items() for link in links}
        self._refresh(handle, holds, began, result)
        totals, self._totals = self._totals, {}
        for field, source in self._fields:
            self._record(field, source, _LINKS if STATE_ID in source.ids else links, totals, result)

    def _refresh(
        self, handle: Handle, holds: dict[_Item, float], began: float, result: ReadResult
    ) -> None:
        """Read the items that are due, the oldest first."""
        read_at = {e: self._readings[e].at if e in self._readings else -math.inf for e in holds}
        due = [e for e in holds if e not in self._refused and read_at[e] + holds[e] <= began]
        self._failed |= dict.fromkeys(due)
        for items in _by_call(sorted(due, key=read_at.__getitem__)):
            if self._clock() - began > _TIME_LIMIT:
                return
            try:
                answers = _CALLS[items[0].call](handle, items)
            except NVMLError as error:
                answers = [(error.value, 0)] * len(items)
            for item, (code, number) in zip(items, answers, strict=True):
                self._take(item, code, _Reading(self._clock(), number), result)
            result.contact.raise_if_paused()
            # Each further call would hold the driver's lock for seconds.
            if any(code == pynvml.NVML_ERROR_TIMEOUT for code, _ in answers):
                return

    def _take(self, item: _Item, code: int, reading: _Reading, result: ReadResult) -> None:
        if code == pynvml.NVML_SUCCESS:
            self._readings[item] = reading
            del self._failed[item]
            result.answered = True
            result.contact.note_answer()
        elif item not in self._readings and (reason := permanent_item_reason(code)):
            self._refused[item] = reason
        else:  # what has worked may work again
            self._failed[item] = code

    def _record(
        self,
        field: Field,
        source: PerLink,
        links: Iterable[int],
        totals: dict[tuple[str, int], _Reading],
        result: ReadResult,
    ) -> None:
        values: dict[int, int | float] = {}
        reason, drop, error_code = NO_LINK_UP, None, None
        for link in links:
            items = [_Item(source.call, each, link) for each in source.ids]
            if refused := [self._refused[e] for e in items if e in self._refused]:
                reason = refused[0]
            elif codes := [self._failed[e] for e in items if e in self._failed]:
                if codes[0] and not permanent_item_reason(codes[0]):
                    error_code = codes[0]
                reason = NOT_SUPPORTED if codes[0] else _TOO_SLOW
            else:
                try:
                    number = self._sum(items)
                    if source.rate:
                        key, now = (field.name, link), self._readings[items[0]].at
                        self._totals[key] = _Reading(now, number)
                        number = self._rate(totals.get(key), self._totals[key])
                    values[link] = field.unit.value_of(number)
                except InvalidReadingError as error:
                    drop = error.reason
        if error_code:
            result.fail([field], error_code)
        elif drop:
            result.drop([field], drop)
        elif not values:
            result.omit([field], reason)
        if values:
            result.absent.pop(field.name, None)
            result.values[field.name] = values

    def _sum(self, items: list[_Item]) -> int | float:
        """Add up the items. Each is checked, since a sum would hide a sentinel."""
        return sum(units.NUMBER.value_of(self._readings[each].number) for each in items)

    def _rate(self, before: _Reading | None, total: _Reading) -> float:
        if not before or not is_usable_window(total.at - before.at, self._interval):
            raise InvalidReadingError(Drop.NO_BASELINE)
        return (total.number - before.number) / (total.at - before.at)


def _by_call(items: list[_Item]) -> Iterator[list[_Item]]:
    """Group the items into calls: all field values first, then the registers link by link."""
    if batch := [each for each in items if each.call is LinkCall.FIELD_VALUES]:
        yield batch
    calls: dict[object, list[_Item]] = {}
    for item in (each for each in items if each.call is not LinkCall.FIELD_VALUES):
        calls.setdefault(item.link if item.call is LinkCall.PRM_COUNTERS else item, []).append(item)
    yield from calls.values()


def _answer(code: int, value_type: int, union: Any) -> _Answer:
    if code == pynvml.NVML_SUCCESS and value_type in UNION_MEMBERS:
        return code, getattr(union, UNION_MEMBERS[value_type])
    return code or pynvml.NVML_ERROR_UNKNOWN, 0


def _field_values(handle: Handle, items: list[_Item]) -> list[_Answer]:
    answers = field_values(handle, tuple((each.id, each.link) for each in items))
    return [_answer(each.nvmlReturn, each.valueType, each.value) for each in answers]


def _error_counter(handle: Handle, items: list[_Item]) -> list[_Answer]:
    count = pynvml.nvmlDeviceGetNvLinkErrorCounter(handle, items[0].link, items[0].id)
    return [(pynvml.NVML_SUCCESS, count)]


def _prm_counters(handle: Handle, items: list[_Item]) -> list[_Answer]:
    counters = (pynvml.c_nvmlPRMCounter_v1_t * len(items))()
    for counter, item in zip(counters, items, strict=True):
        # The registers number their ports from 1.
        counter.counterId, counter.inputValue.localPort = item.id, item.link + 1
    request = pynvml.c_nvmlPRMCounterList_v1_t(len(items), counters)
    pynvml.nvmlDeviceReadPRMCounters_v1(handle, request)
    outputs = (each.outputValue for each in counters)
    return [_answer(each.status, each.outputType, each.outputValue) for each in outputs]


_CALLS = {
    LinkCall.FIELD_VALUES: _field_values,
    LinkCall.ERROR_COUNTER: _error_counter,
    LinkCall.PRM_COUNTERS: _prm_counters,
}
