"""Turns the readings of one source of entities into families, a status and findings."""

import asyncio
import time
from collections.abc import Callable, Iterator, Sequence

from msgspec.structs import replace

from gpuwarden.agent.settings import Settings
from gpuwarden.base.text import first_few
from gpuwarden.base.timeouts import wait_event
from gpuwarden.driver.process import Launcher
from gpuwarden.integrations import EntityContext, EntityIntegration
from gpuwarden.model.absent_values import NO_ACTION
from gpuwarden.model.counters import Counter, Naming
from gpuwarden.model.diagnosis import SEE_LOG, Area, Finding, Level, finding_of
from gpuwarden.model.entities import EntityField, EntityReadings
from gpuwarden.model.field import Kind
from gpuwarden.model.owners import Labels
from gpuwarden.model.snapshot import Family, Series, SourceStatus, next_status

# How long `doctor` waits for a source that has just started.
_SETTLE_TIMEOUT = 6.0
_MAX_TITLES = 8
_STARTING = EntityReadings(problem="it is starting; try again", is_declined=True)
_TOO_OLD = EntityReadings(problem="its last reading is too old; see the log")


class EntityFeed:
    """One integration's source, with its chosen fields and its last readings."""

    def __init__(
        self,
        integration: EntityIntegration,
        settings: Settings,
        launcher: Launcher,
        changed: Callable[[], None],
        clock: Callable[[], float],
    ) -> None:
        self._integration, self._changed, self._clock = integration, changed, clock
        self._interval = settings.interval
        # By the name under which it is served.
        self._served: dict[str, tuple[Counter, EntityField]] = {}
        self._periods: dict[int, float] = {}
        self._readings = _STARTING
        self._status: SourceStatus | None = None
        self._has_settled = asyncio.Event()
        root, dcgm = settings.driver_root, (settings.dcgm, settings.dcgm_engine)
        self.source = integration.source(EntityContext(self.take, clock, launcher, root, *dcgm))

    @property
    def readings(self) -> EntityReadings:
        return self._readings if self._clock() <= self._readings.expires else _TOO_OLD

    @property
    def status(self) -> SourceStatus | None:
        if self._status and self.readings is _TOO_OLD:
            return replace(self._status, up=False, problem=_TOO_OLD.problem)
        return self._status

    def choose(self, counters: Sequence[Counter]) -> None:
        integration = self._integration
        chosen = [(each, integration.fields()[each.name]) for each in counters]
        self._served = {
            name: (counter, field)
            for counter, field in chosen
            for name in _names(counter, field, integration.naming)
        }
        periods: dict[int, float] = {}
        for counter, field in () if integration.selector.is_off else chosen:
            period = max(counter.period, self._interval)
            periods[field.id] = min(period, periods.get(field.id, period))
        if periods != self._periods:
            self._periods = periods
            self._has_settled.clear()
            self.source.choose(periods)
        if not periods:
            self._readings, self._status = _STARTING, None

    def take(self, readings: EntityReadings) -> None:
        if not self._periods:
            return
        is_new = readings != self._readings
        self._readings = readings
        name = self._integration.source_name
        status = next_status(self._status, name, readings.problem, time.time())
        self._status = replace(status, declined=readings.is_declined)
        if not readings.is_warming_up:
            self._has_settled.set()
        if is_new:
            self._changed()

    def withdraw(self, problem: str) -> None:
        self.take(EntityReadings(problem=problem))

    def families(self, host: Labels) -> list[Family]:
        """Build the chosen fields' families. Those of the type label go on the others."""
        served = self._served.items()
        texts = sorted((name, e) for name, (counter, e) in served if counter.kind is Kind.LABEL)
        # --host-labels may have a name that means the hardware here, such as cpu.
        taken = {name for each in self.readings.entities for name, _ in each.labels}
        host = tuple(pair for pair in host if pair[0] not in taken)
        labelled = []
        for each in self.readings.entities:
            own = ((name, str(field.value_in(each.values))) for name, field in texts)
            labelled.append((each.values, (*each.labels, *host, *own)))
        families = []
        for name, (counter, field) in served:
            if counter.kind is not Kind.LABEL:
                series: list[Series] = [
                    (labels, value)
                    for values, labels in labelled
                    if isinstance(value := field.value_in(values), int | float)
                ]
                families.append(Family(name, counter.kind, counter.help, series))
        return families

    async def findings(self) -> list[Finding]:
        if self._periods:
            await wait_event(_SETTLE_TIMEOUT, self._has_settled)
        return list(self._explain()) if self._served else []

    def _explain(self) -> Iterator[Finding]:
        readings, title = self.readings, self._integration.title
        option = f"--{self._integration.options[0].name}"
        if not self._periods:
            text = f"no {title} field has a value, because {option} is off"
            yield Finding(Level.NOTE, Area.FIELDS, text, "leave that option out")
            return
        if readings.problem:
            level = Level.NOTE if readings.is_declined else Level.PROBLEM
            text = f"no {title} field has a value: {readings.problem}"
            yield finding_of(level, Area.FIELDS, text, SEE_LOG)
        if count := sum(len(each.values) for each in readings.entities):
            text = f"{len(self._periods)} {title} fields are configured, and give {count} values"
            yield Finding(
                Level.OK, Area.FIELDS, f"{text} ({readings.note})" if readings.note else text
            )
        explained = {number for each in readings.entities for number in each.values}
        for absence in readings.absences:
            explained.update(absence.fields)
            cause, _, remedy = absence.reason.partition("; ")
            where = first_few(absence.titles, _MAX_TITLES)
            text = f"fields absent from {where} ({cause}): {self._names_of(absence.fields)}"
            yield Finding(Level.NOTE, Area.FIELDS, text, remedy or NO_ACTION)
        if not readings.problem and (rest := [e for e in self._periods if e not in explained]):
            text = f"{option} chooses nothing on this node that has: {self._names_of(rest)}"
            yield Finding(Level.NOTE, Area.FIELDS, text, f"give {option} f")

    def _names_of(self, numbers: Sequence[int]) -> str:
        return ", ".join(name for name, (_, field) in self._served.items() if field.id in numbers)


def _names(counter: Counter, field: EntityField, naming: Naming) -> tuple[str, ...]:
    """Name a counter as it is spelled, as DCGM 4.6 does, or in all three ways."""
    return {
        Naming.CLASSIC: (counter.name,),
        Naming.CURRENT: (field.names[-1],),
        Naming.BOTH: (counter.name, field.names[0], field.names[-1]),
    }[naming]
