"""One client's view of the simulated DCGM engine: its groups, watches and cache."""

import itertools
import os
import re
import time
from collections.abc import Callable, Sequence
from enum import IntEnum
from pathlib import Path

from gpuwarden.sim.dcgm import fields, switches
from gpuwarden.sim.nvml.abi import NvmlError
from gpuwarden.sim.nvml.session import Session
from gpuwarden.sim.state import XID_EVENT, Dcgm, Gpu, Instance, State

Entity = tuple[int, int]
Sample = tuple[int, float, fields.Value]

# The engine has two of its own.
_MAX_GROUPS = 62
_MAX_PROFILED_FIELDS = 64
# How often the engine looks at the layout and the kernel log.
_EVENT_PERIOD = 1.0
_MIN_INFOROM_PERIOD = 30.0
_OF_SWITCH_MODULE = (switches.SWITCH, switches.LINK)
_ENTITY_OK, _ENTITY_LOST = 1, 4
_XID_LINE = re.compile(r"^\d+,\d+,(\d+),.*;NVRM: Xid \(PCI:(\S+)\): (\d+),", re.MULTILINE)


class Status(IntEnum):
    BAD_ARGUMENT = -1
    GENERIC_ERROR = -3
    NOT_SUPPORTED = -6
    UNINITIALISED = -10
    WRONG_VERSION = -12
    NO_DATA = -14
    NOT_WATCHED = -16
    GPU_LOST = -18
    NO_FUNCTION = -20
    NO_CONNECTION = -21
    LIMIT_REACHED = -24
    NAME_TAKEN = -26
    BUFFER_TOO_SMALL = -31
    NO_MODULE = -33
    NO_PROFILING = -36
    PROFILING_FAILED = -37
    NO_NVML = -56


class StatusError(Exception):
    """Ends a simulated call with this status."""

    def __init__(self, status: Status) -> None:
        self.status = status


def require(condition: object, otherwise: Status) -> None:
    if not condition:
        raise StatusError(otherwise)


def _gpu_link(entity: Entity) -> int | None:
    """Return the number of a link that belongs to a GPU, and None for any other entity."""
    kind, number = entity
    return number >> 8 & 0xFFFF if kind == switches.LINK and number & 0xFF == 1 else None


def _is_of_switch(entity: Entity) -> bool:
    return entity[0] in _OF_SWITCH_MODULE and _gpu_link(entity) is None


class Engine:
    """One connection to the engine. Its methods raise StatusError."""

    def __init__(self, folder: Path, clock: Callable[[], float], *, is_embedded: bool) -> None:
        self.groups: dict[int, list[Entity]] = {}
        self.field_groups: dict[int, tuple[bytes, Sequence[int]]] = {}
        # The seconds of history that each watch asked for.
        self.keep_ages: set[float] = set()
        self._folder, self._clock = folder, clock
        # A host engine is another process, with an environment of its own.
        self._environ = dict(os.environ) if is_embedded else {}
        self._session = Session(folder, time.monotonic)
        self._handles = itertools.count(2**33)
        # When each watch began, and its period.
        self._watches: dict[tuple[Entity, int], tuple[float, float]] = {}
        self._cache: dict[tuple[Entity, int], Sample] = {}
        # One reading of a device serves all of its fields.
        self._last_plain: tuple[State | None, object, dict[int, fields.Value]] = None, None, {}
        self.switches = switches.SwitchModule()
        self._starts = self.dcgm.starts
        # The slices of the last discovery, including those destroyed since.
        self.layout = self._discover()
        self._looked_at = clock()
        self._lines_read = 0
        self._calls_driver = True
        self._last_event = self.state.last_serial if is_embedded else 0
        if not is_embedded:  # it has run for a while
            self._take_events(clock() - 60)
            self._read_kernel_log()
        self.contact()
        if is_embedded:  # it has the driver open, and so blocks a reset
            try:
                self._session.open()
            except NvmlError:
                raise StatusError(Status.NO_NVML) from None

    @property
    def state(self) -> State:
        if not (state := self._session.store.current()):
            raise StatusError(Status.NO_CONNECTION)
        return state

    @property
    def dcgm(self) -> Dcgm:
        if not (dcgm := self.state.dcgm):
            raise StatusError(Status.NO_CONNECTION)
        return dcgm

    @property
    def release(self) -> tuple[int, ...]:
        return fields.release_of(self.dcgm.version)

    def contact(self) -> "Engine":
        """Bring the engine up to date and return it. It blocks while the engine is frozen."""
        while self.dcgm.mode == "freeze":
            time.sleep(0.05)
        require(self.dcgm.mode != "stop" and self.dcgm.starts == self._starts, Status.NO_CONNECTION)
        now = self._clock()
        if abs(now - self._looked_at) >= _EVENT_PERIOD:  # the wall clock may have been set back
            self._looked_at = now
            self._read_kernel_log()
            self.layout = self._discover() if self._calls_driver else self.layout
        if self._calls_driver:
            self._take_events(now)
        return self

    def sample_switches(self) -> None:
        if self.dcgm.mode != "stall":
            self.switches.sample(self.state, self._clock())

    def _discover(self) -> dict[int, tuple[int, Instance]]:
        """Number the slices in the order of discovery, which is not the order of their ids."""
        return {
            gpu.index * gpu.model.compute_slices + position: (gpu.index, instance)
            for gpu in self.state.gpus
            for position, instance in enumerate(sorted(gpu.instances, key=lambda e: -e.start))
        }

    def _read_kernel_log(self) -> None:
        """Take new XIDs from the machine's file `kmsg`. Like DCGM, it begins at the boot."""
        path, booted = self._folder / "kmsg", self._clock() - time.monotonic()
        watched = {79, 119, 120} - self._excluded_xids("__DCGM_XID_KMSG__")
        fatal = {119} - self._excluded_xids("__DCGM_FATAL_XIDS__")
        fatal = fatal if self.release >= (4, 1) else {119, 120}
        lines = _XID_LINE.findall(path.read_text() if path.exists() else "")
        new, self._lines_read = lines[self._lines_read :], len(lines)
        for (stamp, bus, code), gpu in itertools.product(new, self.state.gpus):
            if int(code) in watched and gpu.bus_id.lower().endswith(f"{bus}.0"):
                self._append((1, gpu.index), fields.XID, booted + int(stamp) / 1e6, int(code))
                self._calls_driver &= int(code) not in fatal

    def _excluded_xids(self, variable: str) -> set[int]:
        return {int(code) for code in re.findall(r"-(\d+)", self._environ.get(variable, ""))}

    def _take_events(self, at: float) -> None:
        """Cache the new XIDs. Those of a slice are filed under its first compute instance."""
        state = self.state
        for gpu in state.gpus:
            by_gi: dict[int | None, Entity] = {None: (1, gpu.index)}
            by_gi |= {e.gi: (5, 8 * n) for n, (i, e) in self.layout.items() if i == gpu.index}
            for event in gpu.events:
                is_new = event.serial > self._last_event
                if is_new and event.kind == XID_EVENT and event.gi in by_gi:
                    self._append(by_gi[event.gi], fields.XID, at, event.xid)
        self._last_event = state.last_serial

    def _append(self, entity: Entity, field: int, at: float, value: fields.Value) -> None:
        if (entity, field) not in self._cache or at >= self._cache[entity, field][1]:
            self._cache[entity, field] = 0, at, value

    def find(self, entity: Entity) -> tuple[Gpu, Instance | None]:
        kind, number = entity
        if _gpu_link(entity) is not None:
            kind, number = 1, number >> 24
        if kind == 1 and number < len(self.state.gpus):
            return self.state.gpus[number], None
        kind, number = (4, number // 8) if kind == 5 else entity
        require(kind == 4 and number in self.layout, Status.BAD_ARGUMENT)
        index, listed = self.layout[number]
        gpu = self.state.gpus[index]
        return gpu, next((each for each in gpu.instances if each.serial == listed.serial), listed)

    def status_of(self, entity: Entity) -> int:
        """Return an entity's status. Before release 4, the engine never sees that a GPU is lost."""
        gpu, _ = self.find(entity)
        return _ENTITY_LOST if gpu.lost and self.release >= (4,) else _ENTITY_OK

    def check_fields(self, ids: Sequence[int], otherwise: Status) -> None:
        newest = 1717 if self.release >= (4, 7) else 1600 if self.release >= (4,) else 1100
        require(all(0 < each < newest for each in ids), otherwise)

    def new_group(self) -> int:
        require(len(self.groups) < _MAX_GROUPS, Status.LIMIT_REACHED)
        self.groups[handle := next(self._handles)] = []
        return handle

    def entities(self, kind: int) -> list[int]:
        """List the switches, or their links, which only NVSDM can."""
        require(kind in _OF_SWITCH_MODULE, Status.BAD_ARGUMENT)
        require(ports := switches.ports_of(self.state), Status.NO_MODULE)
        if kind == switches.SWITCH:
            return list(ports)
        require(switches.backend_of(self.state) == "NVSDM", Status.NOT_SUPPORTED)
        return list(switches.links_of(self.state))

    def add(self, group: int, entity: Entity) -> None:
        if _is_of_switch(entity):
            require(switches.exists(self.state, entity), Status.BAD_ARGUMENT)
        else:
            require(self.status_of(entity) != _ENTITY_LOST, Status.GPU_LOST)
        require(len(self.groups[group]) < 64, Status.LIMIT_REACHED)
        self.groups[group].append(entity)

    def new_field_group(self, ids: Sequence[int], name: bytes) -> int:
        require(0 < len(ids) < 128, Status.BAD_ARGUMENT)
        require(all(name != taken for taken, _ in self.field_groups.values()), Status.NAME_TAKEN)
        self.check_fields(ids, Status.BAD_ARGUMENT)
        self.field_groups[handle := next(self._handles)] = (name, ids)
        return handle

    def watch(self, group: int, field_group: int, period: float, keep_age: float) -> None:
        """Watch fields on all entities of a group, or on none if one of them fails."""
        ids = self.field_groups[field_group][1]
        require(sum(map(fields.is_profiled, ids)) <= _MAX_PROFILED_FIELDS, Status.GENERIC_ERROR)
        keys = list(itertools.product(self.groups[group], ids))
        if of_switches := [key for key in keys if _is_of_switch(key[0])]:
            self.switches.watch(of_switches, self._clock(), period)
            keys = [key for key in keys if not _is_of_switch(key[0])]
        for entity, field in keys:
            gpu, instance = self.find(entity)
            if fields.is_profiled(field):
                require(fields.can_profile(gpu), Status.NO_PROFILING)
                require(not (gpu.gpm_fault or (instance or gpu).gpm_fault), Status.PROFILING_FAILED)
        self.keep_ages.add(keep_age)
        for entity, field in keys:
            shortest = _MIN_INFOROM_PERIOD if field == fields.INFOROM_VALID else 0
            self._watches[entity, field] = self._clock(), max(period, shortest)
            if field == 1001 and (entity, field) in self._cache:
                self._end_ghost_fault(*self.find(entity))

    def _end_ghost_fault(self, gpu: Gpu, instance: Instance | None) -> None:
        """End the false activity of an idle device, as watching it again does."""
        if (instance or gpu).dcgm_fault == "ghost":
            with self._session.store.changing(self._session.clock) as state:
                gpu = state.gpus[gpu.index]
                same = (each for each in gpu.instances if instance and each.gi == instance.gi)
                next(same, gpu).dcgm_fault = ""

    def unwatch(self, group: int, field_group: int) -> None:
        ids = self.field_groups[field_group][1]
        for key in itertools.product(self.groups[group], ids):
            self._watches.pop(key, None)
            if _is_of_switch(key[0]):  # it ends all of the client's watches there
                self.switches.watches.clear()
        require(1 not in ids or len(self.groups[group]) < 2, Status.NOT_WATCHED)

    def latest(self, entity: Entity, field: int, *, is_live: bool) -> Sample:
        """Return a field's last sample, which is still served after its watch has ended."""
        key, now = (entity, field), self._clock()
        if _is_of_switch(entity):
            if key in self.switches.cache:
                return 0, *self.switches.cache[key]
            status = Status.NO_DATA if key in self.switches.watches else Status.NOT_WATCHED
            return status, 0, switches.blank(field)
        try:
            self.find(entity)
        except StatusError:
            return Status.NOT_WATCHED, 0, fields.blank(field)
        if is_live:
            return 0, now, self._sample(entity, field, now)
        if key in self._watches and self.dcgm.mode != "stall":
            since, period = self._watches[key]
            at = now - (now - since) % period
            if field == fields.XID:
                # Events fill this field, but an engine that has given up overwrites them.
                if not self._calls_driver or self.status_of(entity) == _ENTITY_LOST:
                    self._append(entity, field, at, fields.blank(field))
            # The wall clock may have been set back.
            elif key not in self._cache or abs(at - self._cache[key][1]) > 1e-4:
                is_first = fields.is_profiled(field) and abs(at - since) < 1e-3
                value = fields.blank(field) if is_first else self._sample(entity, field, at)
                self._cache[key] = 0, at, value
        status = Status.NO_DATA if key in self._watches else Status.NOT_WATCHED
        return self._cache.get(key, (status, 0, fields.blank(field)))

    def _sample(self, entity: Entity, field: int, at: float) -> fields.Value:
        """Read a field. Whatever NVML refuses becomes a blank with status 0."""
        gpu, instance = self.find(entity)
        is_gone = gpu.lost or (instance is not None and instance not in gpu.instances)
        # The engine has these in tables of its own.
        is_remembered = (field == fields.MIG_MODE and self.release < (4,)) or (
            field == 50 and instance is not None
        )
        if not self._calls_driver or (is_gone and not (field in fields.HOST_WIDE or is_remembered)):
            return fields.blank(field)
        state, moment = self.state, (entity, round(at, 3))
        at += time.monotonic() - self._clock()
        if (link := _gpu_link(entity)) is not None:
            known = fields.of_link(state, gpu, link)
            return known.get(field, fields.blank(field, is_unsupported=True))
        if fields.is_profiled(field):
            return fields.profiled(gpu, instance, field, at)
        if instance and entity[0] == 5 and field == fields.UUID:
            return gpu.mig_uuid(instance, entity[1] % 8)
        if self._last_plain[0] is not state or self._last_plain[1] != moment:
            self._last_plain = state, moment, fields.plain(state, gpu, instance, at)
        return self._last_plain[2].get(field, fields.blank(field, is_unsupported=True))
