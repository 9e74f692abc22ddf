"""Reads the CPUs at each interval. A file that hangs costs only the fields of its own kind."""

import asyncio
import math
from collections.abc import Callable, Collection, Mapping
from functools import partial
from statistics import fmean

from msgspec.structs import replace

from gpuwarden.base.threads import SerialIO
from gpuwarden.base.timeouts import wait_event
from gpuwarden.integrations import EntityContext
from gpuwarden.integrations.grace import fields, files
from gpuwarden.integrations.grace.files import Absent, Cpu, Reading, Readings, Topology
from gpuwarden.model.entities import Entity, EntityReadings, EntitySelector, ReadingsBuilder

READ_TIMEOUT = 3.0
# Until the second reading, which gives the first utilisation.
_FIRST_PAUSE = 1.0
_OTHER_MAKER_PAUSE = 600.0
_OF_CORES = frozenset({*fields.SHARES, fields.CLOCK})
_KINDS: tuple[Collection[int], ...] = (
    fields.SHARES,
    (fields.CLOCK,),
    fields.TEMPERATURES,
    fields.POWERS,
)
_NO_WINDOW = Absent("it needs two readings of a core that is online; wait for the next interval")
_NO_SOCKET = Absent("the kernel does not tell the CPU's socket; check that /sys is the host's")
_NO_SENSOR = Absent(
    "the kernel lists no such sensor; load its modules thermal and acpi_power_meter, or leave the "
    "field out"
)


class CpuSource:
    """Implements `EntitySource`."""

    supervisor = None

    def __init__(self, selector: EntitySelector, context: EntityContext) -> None:
        self._selector, self._context = selector, context
        self._wanted: Collection[int] = ()
        self._period = math.inf
        self._chosen = asyncio.Event()
        self._topology_io = SerialIO(READ_TIMEOUT)
        self._ios = [SerialIO(READ_TIMEOUT) for _ in _KINDS]
        self._ticks: dict[int, files.Ticks] = {}
        self._has_read = False

    def choose(self, periods: Mapping[int, float]) -> None:
        self._wanted, self._period = tuple(periods), min(periods.values(), default=math.inf)
        self._has_read = False
        if not any(each in fields.SHARES for each in periods):  # no window may span that pause
            self._ticks = {}
        self._chosen.set()

    async def run(self) -> None:
        while True:
            self._chosen.clear()
            pause, began = math.inf, self._context.clock()
            if self._wanted:
                readings = await self.read()
                self._context.deliver(readings)
                pause = min(self._period, _FIRST_PAUSE) if readings.is_warming_up else self._period
                pause = _OTHER_MAKER_PAUSE if readings.is_declined else pause
            await wait_event(began + pause - self._context.clock(), self._chosen)

    async def read(self) -> EntityReadings:
        """Read every chosen field once."""
        context, wanted = self._context, self._wanted
        expires = context.clock() + self._period + 2 * READ_TIMEOUT + 1
        try:
            topology = await self._topology_io.run(partial(files.read_topology, context.root))
        except files.NotNvidiaError:
            problem = "this node has no NVIDIA CPU; leave the CPU fields out, or use node_exporter"
            return EntityReadings(problem=problem, is_declined=True)
        except (OSError, ValueError) as error:
            self._ticks = {}
            return EntityReadings(problem=f"the CPUs cannot be listed ({error}); check /sys")
        cores = [n for e in topology.cpus for n in e.cores if self._selector.has_part(e.number, n)]
        is_first, self._has_read = not self._has_read, True
        of_kinds = await asyncio.gather(
            self._read_kind(0, wanted, self._read_shares),
            self._read_kind(1, wanted, partial(files.read_clocks, context.root, cores)),
            self._read_kind(2, wanted, partial(files.read_temperatures, context.root, wanted)),
            self._read_kind(3, wanted, partial(files.read_powers, context.root, wanted)),
        )
        by_field = {n: found for ids, found in zip(_KINDS, of_kinds, strict=True) for n in ids}
        is_warming_up = is_first and any(each in fields.SHARES for each in wanted)
        readings = self._readings(topology, wanted, by_field)
        return replace(readings, expires=expires, is_warming_up=is_warming_up)

    async def _read_kind(
        self, kind: int, wanted: Collection[int], read: Callable[[], Readings]
    ) -> Readings | Absent:
        if not any(each in _KINDS[kind] for each in wanted):
            return {}
        try:
            return await self._ios[kind].run(read)
        except TimeoutError:
            return Absent("reading the kernel's files hangs; see the kernel log")
        except OSError as error:
            return Absent(f"the kernel's files cannot be read: {error}; check /proc and /sys")

    def _read_shares(self) -> Readings:
        # Dropped first, so that no window spans a failure.
        before, self._ticks = self._ticks, {}
        self._ticks = after = files.read_ticks(self._context.root)
        return {
            (core, field): share
            for core in before.keys() & after.keys()
            for field, share in (files.shares_of(before[core], after[core]) or {}).items()
        }

    def _readings(
        self, topology: Topology, wanted: Collection[int], found: Mapping[int, Readings | Absent]
    ) -> EntityReadings:
        builder = ReadingsBuilder()

        def add(title: str, labels: dict[str, int], readings: dict[int, Reading]) -> None:
            values = {n: e for n, e in readings.items() if not isinstance(e, Absent)}
            absent = {n: e.reason for n, e in readings.items() if isinstance(e, Absent)}
            rounded = {n: round(e, 6) if isinstance(e, float) else e for n, e in values.items()}
            texts = tuple((name, str(number)) for name, number in labels.items())
            builder.add(title, Entity(texts, rounded), absent)

        def of_core(core: int, field: int) -> Reading:
            source = found[field]
            return source if isinstance(source, Absent) else source.get((core, field), _NO_WINDOW)

        def of_cpu(cpu: Cpu, field: int) -> Reading:
            if field in (fields.VENDOR, fields.MODEL):
                return "Nvidia" if field == fields.VENDOR else topology.model
            if isinstance(source := found[field], Absent):
                return source
            if field in fields.SHARES:
                shares = [e for n in cpu.cores if isinstance(e := of_core(n, field), float)]
                return fmean(shares) if shares else _NO_WINDOW
            return _NO_SOCKET if cpu.socket is None else source.get((cpu.socket, field), _NO_SENSOR)

        for cpu in topology.cpus:
            if self._selector.has_whole(cpu.number):
                readings = {n: of_cpu(cpu, n) for n in wanted if n != fields.CLOCK}
                add(f"CPU {cpu.number}", {"cpu": cpu.number}, readings)
            for core in (n for n in cpu.cores if self._selector.has_part(cpu.number, n)):
                readings = {n: of_core(core, n) for n in wanted if n in _OF_CORES}
                add(f"core {core}", {"cpucore": core, "cpu": cpu.number}, readings)
        return builder.readings()
