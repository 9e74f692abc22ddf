"""The main loop of the worker that reads NVSwitches and their links from DCGM."""

import contextlib
import math
import time
from collections import defaultdict
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import NamedTuple, NoReturn

from msgspec.structs import replace

from gpuwarden.driver.protocol import CHECK_PERIOD, Command, SwitchConfig
from gpuwarden.driver.worker.dcgm import abi
from gpuwarden.driver.worker.dcgm.engine import DcgmError, Engine, Entity, FieldValue, chunks
from gpuwarden.driver.worker.dcgm.switch_plan import (
    LAST_ERRORS,
    LINK_STATUS,
    NSCQ,
    NVSDM,
    PHYSICAL_ID,
    SwitchDirectory,
    SwitchPlan,
    plan_reads,
)
from gpuwarden.driver.worker.dcgm.values import reading_of
from gpuwarden.driver.worker.dcgm.watches import Watches, WatchRequest
from gpuwarden.driver.worker.errors import DriverGoneError
from gpuwarden.model import entities
from gpuwarden.model.entities import EntityReadings, EntityValue, ReadingsBuilder
from gpuwarden.model.sample import Sample

_TEMPERATURES, _HOTTEST = range(858, 861), 200
_ACTIVE = 2
_EXTRA_AGE = 2.0
# After new watches, the engine is polled more often for this long, until it has all values.
_WARM_UP, _WARM_UP_TICK = 3.0, 0.25
_UNITS = {
    NSCQ: "NSCQ counts throughput in Mibit",
    NVSDM: "NVSDM gives throughput as the ports' raw counters",
}
_UNKNOWN_BACKEND = (
    "DCGM does not tell how it reads the switches; install the engine's release of the library"
)
_BLANK = "the switch's driver gives no value; leave the field out"
_NO_SAMPLE = "DCGM has no fresh value; see DCGM's log"
_NO_VALUES = (
    "DCGM has no fresh value of any switch; check Fabric Manager, and restart DCGM's engine"
)


class _Sample(NamedTuple):
    """The last sample of a value: DCGM's time, and two times on this node's monotonic clock."""

    microseconds: int
    taken: float
    seen: float


class SwitchCollector:
    """Reads the chosen fields of the chosen switches and links from one engine."""

    def __init__(self, engine: Engine, config: SwitchConfig, send: Callable[[Sample], None]):
        self._engine, self._config, self._send = engine, config, send
        self.inbox: SimpleQueue[Command] = SimpleQueue()
        self._directory: SwitchDirectory | None = None
        self._watches = Watches(engine)
        self._samples: dict[tuple[Entity, int], _Sample] = {}
        self._planned: tuple[list[SwitchPlan], SwitchConfig] | None = None
        self._generation = 0
        self._warm_at = math.inf
        self._is_warming_up = True
        # The links that NVSDM reports as active.
        self._active: set[Entity] = set()

    @property
    def _tick(self) -> float:
        """Half of the engine's period at most, so that none of its samples is missed."""
        return min(self._config.reading.interval / 2, CHECK_PERIOD)

    def run(self) -> NoReturn:
        """Poll the engine until no field is chosen any more. Raises DriverGoneError."""
        while self._config.periods:
            began = time.monotonic()
            self.poll()
            pause = min(self._tick, _WARM_UP_TICK) if self._is_warming_up else self._tick
            with contextlib.suppress(Empty):
                command = self.inbox.get(timeout=max(0, began + pause - time.monotonic()))
                self._config = command if isinstance(command, SwitchConfig) else self._config
        raise DriverGoneError("no field of a switch is chosen")

    def poll(self) -> None:
        """Read every switch and link once, and send the result. Raises DriverGoneError."""
        try:
            readings = self._poll(time.monotonic())
        except DcgmError as error:
            if error.status == abi.NO_MODULE:
                raise _no_switch("DCGM's NVSwitch module does not load") from error
            raise DriverGoneError(self._engine.explain_refusal(error)) from error
        self._send(Sample(time.monotonic(), 0, (), entities=readings))

    def _poll(self, now: float) -> EntityReadings:
        directory = self._directory = self._directory or SwitchDirectory(self._engine)
        if not (switches := directory.switches()):
            raise _no_switch("DCGM lists no NVSwitch")
        if directory.backend not in _UNITS:
            raise DriverGoneError(_UNKNOWN_BACKEND)
        config, active = self._config, frozenset(self._active)
        plans = list(plan_reads(directory, switches, config, active))
        if (plans, config) != self._planned:
            self._planned, self._generation = (plans, config), self._generation + 1
            self._warm_at = now + _WARM_UP
        self._watches.keep(self._requests(plans), now)
        readings, has_values = self._read(plans)
        is_waiting = any(each.reason == _NO_SAMPLE for each in readings.absences)
        self._is_warming_up = active != self._active or (is_waiting and now < self._warm_at)
        if not (has_values or self._is_warming_up) and any(each.watched for each in plans):
            return EntityReadings(problem=_NO_VALUES)
        return replace(readings, is_warming_up=self._is_warming_up, note=_UNITS[directory.backend])

    def _period(self, plan: SwitchPlan, field: int) -> float:
        """Give a field's period. One that the others depend on has the shortest of all."""
        return self._config.reading.interval if field in plan.extra else self._config.periods[field]

    def _requests(self, plans: list[SwitchPlan]) -> list[WatchRequest]:
        groups: dict[tuple[tuple[int, ...], float], list[Entity]] = defaultdict(list)
        for plan in plans:
            periods = {each: self._period(plan, each) for each in plan.watched}
            for period in dict.fromkeys(periods.values()):
                fields = tuple(each for each, its in periods.items() if its == period)
                groups[fields, period].append(plan.entity)
        # Ending one watch of a switch ends all of this client's, so they all begin again together.
        return [
            WatchRequest(some, fields, period, self._generation)
            for (fields, period), members in groups.items()
            for some in chunks(members, abi.MAX_ENTITIES)
        ]

    def _read(self, plans: list[SwitchPlan]) -> tuple[EntityReadings, bool]:
        """Return the readings, and whether the engine has any fresh value."""
        builder, has_values = ReadingsBuilder(), False
        answering: set[int] = set()
        for plan in plans:
            values, absent = self._read_entity(plan)
            has_values |= not LAST_ERRORS.issuperset(values)
            if plan.link is None and PHYSICAL_ID in values:
                answering.add(plan.switch)
            if plan.switch not in answering:
                absent |= dict.fromkeys(LAST_ERRORS.intersection(plan.watched), _NO_SAMPLE)
            if self._directory and self._directory.backend == NVSDM and plan.link is not None:
                # A link that has failed may spoil the very round that would report its state.
                if values.get(LINK_STATUS) == _ACTIVE:
                    self._active.add(plan.entity)
                else:
                    self._active.discard(plan.entity)
            served = {
                n: value for n, value in values.items() if n in plan.served and n not in absent
            }
            absent = {n: why for n, why in absent.items() if n in plan.served}
            builder.add(plan.title, entities.Entity(plan.labels, served), absent | plan.lacking)
        return builder.readings(), has_values

    def _read_entity(self, plan: SwitchPlan) -> tuple[dict[int, EntityValue], dict[int, str]]:
        """Return the fresh values, and for each other field the cause and the remedy."""
        try:
            if error := self._watches.problem(plan.entity, plan.watched):
                raise error.with_traceback(None)
            answers = self._engine.read(plan.entity, plan.watched)
        except DcgmError as failure:
            return {}, dict.fromkeys(plan.watched, f"{failure}; see DCGM's log")
        values: dict[int, EntityValue] = {}
        absent: dict[int, str] = {}
        for field in plan.watched:
            answer = answers.get(field, FieldValue(abi.NO_DATA, 0, None))
            value, is_fresh = reading_of(answer), self._is_fresh(plan, field, answer)
            if field in LAST_ERRORS and value is None:
                absent[field] = "DCGM has reported no error"
            elif answer.status == abi.NOT_SUPPORTED:
                absent[field] = _BLANK
            elif not (is_fresh or field in LAST_ERRORS):
                absent[field] = _NO_SAMPLE
            elif value is None:
                absent[field] = _BLANK
            elif not _is_possible(field, value):
                absent[field] = "DCGM gives an impossible value; see DCGM's log"
            else:
                values[field] = value
        return values, absent

    def _is_fresh(self, plan: SwitchPlan, field: int, answer: FieldValue) -> bool:
        """Whether the sample is recent. The engine's clock may be another node's."""
        key = plan.entity, field
        now, last = time.monotonic(), self._samples.get(key)
        if answer.status:
            # Where there was no sample yet, the next one is new. An error hides an older one.
            if answer.status == abi.NO_DATA and not (last and last.microseconds):
                self._samples[key] = _Sample(0, -math.inf, now)
            return False
        if last and last.microseconds == answer.microseconds:
            taken = last.taken
        else:
            age = time.time() - answer.microseconds / 1e6
            by_its_clock = now - max(age, 0) if age > -1 else -math.inf
            # It is newer than the last poll that saw another one.
            taken = max(by_its_clock, last.seen if last else -math.inf)
        self._samples[key] = _Sample(answer.microseconds, taken, now)
        return now - taken <= 1.5 * self._period(plan, field) + _EXTRA_AGE


def _is_possible(field: int, value: EntityValue) -> bool:
    if isinstance(value, str):  # NSCQ passes a UUID's raw bytes off as text
        return value.isascii() and value.isprintable()
    if field in _TEMPERATURES:
        return 0 < value <= _HOTTEST
    return value >= (-1 if field == LINK_STATUS else 0)


def _no_switch(cause: str) -> DriverGoneError:
    error = DriverGoneError(
        f"{cause}; if the node has switches, run as root and install libnvidia-nscq, or from "
        "Blackwell on libnvsdm"
    )
    error.outage = replace(error.outage, lists_no_switch=True)
    return error
