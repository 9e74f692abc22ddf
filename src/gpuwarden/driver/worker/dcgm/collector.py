"""The main loop of a worker that reads DCGM. An engine that freezes blocks only that worker."""

import contextlib
import math
import time
from collections import Counter
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import NoReturn

from msgspec.structs import replace

from gpuwarden.driver import protocol
from gpuwarden.driver.protocol import CHECK_PERIOD, Command, DcgmConfig, DropBaseline
from gpuwarden.driver.worker.dcgm import abi
from gpuwarden.driver.worker.dcgm.devices import EngineGpu, GpuDirectory
from gpuwarden.driver.worker.dcgm.engine import DcgmError, Engine, Entity, FieldValue
from gpuwarden.driver.worker.dcgm.gpu_links import GpuLinks
from gpuwarden.driver.worker.dcgm.reader import FABRIC_MEMBERSHIP, FABRIC_STATUS, EntityReader
from gpuwarden.driver.worker.dcgm.values import dcgm_id, reading_of
from gpuwarden.driver.worker.dcgm.watches import XID, EntityTarget, Watches, ids_of, watch_requests
from gpuwarden.driver.worker.errors import DriverGoneError
from gpuwarden.driver.worker.library import has_renumbered_fields, parse_version
from gpuwarden.driver.worker.read_result import ReadResult
from gpuwarden.model import catalogue
from gpuwarden.model.devices import Gpu, ProfilingState, Slice, Status
from gpuwarden.model.field import Field, Role
from gpuwarden.model.sample import Events, GpuReport, Readings, Sample, SliceReport, Xid
from gpuwarden.model.selector import Selector

_MIG_MODE = "DCGM_FI_DEV_MIG_MODE"
_CANNOT_PROFILE = (abi.NOT_SUPPORTED, abi.NO_MODULE, abi.NO_PROFILING)
_DRIVER_VERSION = 1
# See `has_renumbered_fields`. An engine asks for the usual ids from 4.6 on, and else the others.
_RENUMBERED_FIELDS = range(1422, 1443)
_ASKS_FOR_USUAL_IDS = (4, 6)
_ASK_AGAIN = 30.0
# How far a new worker looks back for XIDs. After a longer outage the GPU may have been reset.
_LONGEST_GAP = 60.0

_Config = DcgmConfig | protocol.DcgmProfilerConfig


class DcgmCollector:
    """Reads every field of the watched devices from one engine, and reports their XIDs."""

    def __init__(self, engine: Engine, config: _Config, send: Callable[[Sample | Events], None]):
        self._engine, self._config, self._send = engine, config, send
        # Twice as often as the engine samples, so that none of its samples is missed.
        self._interval = config.reading.interval
        self._tick = self._interval / max(2, math.ceil(self._interval / CHECK_PERIOD))
        self.inbox: SimpleQueue[Command] = SimpleQueue()
        self._directory = GpuDirectory(engine)
        self._watches = Watches(engine)
        self._targets: list[EntityTarget] = []
        # How far the engine's wall clock is ahead of this node's.
        self._skew = 0.0
        self._driver_release: tuple[int, ...] = ()
        self._readers: dict[tuple[Entity, str, Slice | None], EntityReader] = {}
        self._supported: dict[int, tuple[frozenset[int] | DcgmError, float]] = {}
        self._partitioned: dict[int, bool] = {}
        self._links = GpuLinks(engine, lambda: self._new_reader(None))
        # By field id, for the fields that are sampled less often. The readers share it.
        self._periods: dict[int, float] = {}
        self._xids_known_until = config.xids_known_until if isinstance(config, DcgmConfig) else None

    def run(self) -> NoReturn:
        """Poll the engine and handle commands, until that raises DriverGoneError."""
        while True:
            next_tick = time.monotonic() + self._tick
            self.poll()
            with contextlib.suppress(Empty):
                while (rest := next_tick - time.monotonic()) > 0:
                    self._handle(self.inbox.get(timeout=rest))

    def poll(self) -> None:
        """Read every device once, and send the result. Raises DriverGoneError."""
        try:
            self._poll()
        except DcgmError as error:
            raise DriverGoneError(self._engine.explain_refusal(error)) from error

    def _handle(self, command: Command) -> None:
        if isinstance(command, _Config):
            self._config = command

    def _wanted(self) -> Selector:
        return self._config.reading.selector

    def _plain_fields(self, fields: list[Field]) -> list[Field]:
        return [each for each in fields if not (each.is_profiled and each.fits_in_a_label)]

    def _poll(self) -> None:
        gpus = self._directory.gpus()
        if not gpus:
            raise DriverGoneError("the DCGM engine sees no GPU; check its driver")
        # After the GPUs were asked, or an engine that stops meanwhile would make one count as lost.
        self._check_driver(gpus[0].gpu)
        self._follow_periods()
        by_gpu = [self._targets_of(listed) for listed in gpus]
        links = [self._links_of(some[0]) if some else {} for some in by_gpu]
        self._targets = targets = [target for some in by_gpu for target in some]
        self._readers = {(e.entity, e.gpu.uuid, e.part): e.reader for e in targets}
        self._xids_known_until = None
        of_links = [target for some in links for target in some.values()]
        requests = (watch_requests(e, self._interval, self._periods) for e in (targets, of_links))
        self._watches.keep([each for some in requests for each in some], time.monotonic())
        reports = tuple(map(self._report, gpus, by_gpu, links))
        # The engine may have renumbered slices meanwhile, and answered for their neighbours.
        if unsure := self._directory.renumbered(gpus):
            self._targets = [
                e for e in targets if (e.gpu.uuid, e.part and e.part.instance_id) not in unsure
            ]
            reports = tuple(_without(each, unsure) for each in reports)
        self._send_xids({listed.gpu.uuid: False for listed in gpus if listed.gpu.uuid})
        count = max(listed.gpu.index for listed in gpus) + 1
        self._send(Sample(time.monotonic(), count, reports, version=self._engine.version))

    def _follow_periods(self) -> None:
        """As with NVML, an average over one cycle has no period of its own."""
        reading, wanted = self._config.reading, list[tuple[float, int]]()
        for field in map(reading.field, reading.fields if reading.periods else ()):
            is_fixed = field.is_average or field.name in (_MIG_MODE, FABRIC_STATUS)
            wanted.append(
                (0 if is_fixed else reading.periods.get(field.name, 0), dcgm_id(field) or 0)
            )
        shortest = {number: period for period, number in sorted(wanted, reverse=True)}
        self._periods.clear()
        self._periods.update((number, period) for number, period in shortest.items() if period)

    def _links_of(self, gpu: EntityTarget) -> dict[int, EntityTarget]:
        return self._links.targets(gpu.gpu, list(gpu.per_link)) if gpu.per_link else {}

    def _check_driver(self, any_gpu: Gpu) -> None:
        """See that the engine still calls the driver, and read its clock."""
        entity = abi.GPU, any_gpu.index
        answer = self._engine.read(entity, [_DRIVER_VERSION], live=True)[_DRIVER_VERSION]
        if reading_of(answer) is None:
            for target in self._targets:  # for the XID that made it stop
                self._read(target, ReadResult())
            self._send_xids({})
            raise DriverGoneError(self._engine.explain_no_values())
        self._driver_release = parse_version(str(answer.content))
        self._skew = answer.microseconds / 1e6 - time.time()

    def _send_xids(self, watching: dict[str, bool]) -> None:
        now = time.monotonic()
        xids = tuple(
            Xid(e.gpu.uuid, e.part.instance_id if e.part else None, code, now, now, 1, e.part)
            for e in self._targets
            if (code := e.reader.new_xid)
        )
        self._send(Events(xids, watching))

    def _targets_of(self, listed: EngineGpu) -> list[EntityTarget]:
        reading, gpu = self._config.reading, listed.gpu
        if not (gpu.uuid and self._wanted().concerns(gpu)):
            return []
        is_parent = bool(listed.slices) or self._partitioned.get(gpu.index, False)
        names = reading.fields if reading.selector.watches_board(gpu) else reading.inherited_fields
        names += (_MIG_MODE, catalogue.LAST_XID)
        if not FABRIC_MEMBERSHIP.isdisjoint(names):
            names += (FABRIC_STATUS,)
        role = Role.MIG_PARENT if is_parent else Role.WHOLE_GPU
        targets = [self._target((abi.GPU, gpu.index), gpu, None, role, names)]
        names = (*reading.fields, catalogue.LAST_XID)
        for number, part in listed.slices.items():
            if self._wanted().watches_slice(gpu, part, number):
                target = self._target((abi.GPU_INSTANCE, number), gpu, part, Role.SLICE, names)
                targets.append(target._replace(xid_entities=listed.members[number]))
        return targets

    def _target(
        self, entity: Entity, gpu: Gpu, part: Slice | None, role: Role, names: tuple[str, ...]
    ) -> EntityTarget:
        fields = map(self._config.reading.field, dict.fromkeys(names))
        own = [field for field in fields if field.scope.covers(role)]
        supported = self._supported_metrics(gpu.index)
        supported = frozenset() if isinstance(supported, DcgmError) else supported
        plain = self._plain_fields(own)
        lacking = {each.name: why for each in plain if (why := self._why_lacking(each))}
        per_link = tuple(e for e in plain if not e.fits_in_a_label and e.name not in lacking)
        plain = [each for each in plain if each.fits_in_a_label and each.name not in lacking]
        whole = (each for each in own if each.fits_in_a_label)
        profiled = [each for each in whole if each.is_profiled and dcgm_id(each) in supported]
        reader = self._readers.get((entity, gpu.uuid, part)) or self._new_reader(part)
        return EntityTarget(entity, gpu, part, reader, plain, profiled, lacking, per_link=per_link)

    def _new_reader(self, part: Slice | None) -> EntityReader:
        since = time.monotonic()
        # Not for a slice, since the XID may be that of another which had its entity id.
        if self._xids_known_until is not None and part is None:
            since = max(self._xids_known_until, since - _LONGEST_GAP)
        return EntityReader(
            self._interval, self._tick, since, self._periods, is_slice=part is not None
        )

    def _supported_metrics(self, gpu_id: int) -> frozenset[int] | DcgmError:
        metrics, until = self._supported.get(gpu_id, (frozenset[int](), -math.inf))
        if time.monotonic() >= until:
            try:
                metrics, until = self._engine.profiled_fields(gpu_id), math.inf
            except DcgmError as error:
                metrics, until = error, time.monotonic() + _ASK_AGAIN
            self._supported[gpu_id] = metrics, until
        return metrics

    def _why_lacking(self, field: Field) -> str:
        if not ((number := dcgm_id(field)) and self._engine.has_field(number)):
            return "this DCGM does not have it"
        if not field.fits_in_a_label:
            return self._links.why_lacking(field)
        if number in _RENUMBERED_FIELDS:
            asks_for_usual_ids = parse_version(self._engine.version) >= _ASKS_FOR_USUAL_IDS
            if asks_for_usual_ids == has_renumbered_fields(self._driver_release):
                return "this DCGM reads another value in its place on this driver"
        return ""

    def _report(
        self, listed: EngineGpu, targets: list[EntityTarget], links: dict[int, EntityTarget]
    ) -> GpuReport:
        results = [ReadResult() for _ in targets]
        readings = list(map(self._read, targets, results))  # even if it is down, for its XID
        if listed.status is not Status.UP or not targets:
            return GpuReport(listed.gpu, listed.status, listed.problem)
        own, sampled = readings[0], [at for each in targets for at in each.reader.sampled]
        if targets[0].plain and not targets[0].reader.sampled:
            cause = self._watches.problem(targets[0].entity, ids_of(targets[0].plain))
            problem = str(cause or "DCGM has no fresh value of it")
            return GpuReport(listed.gpu, Status.UNREADABLE, problem)
        was_parent = bool(listed.slices) or self._partitioned.get(listed.gpu.index, False)
        self._partitioned[listed.gpu.index] = has_mig = own.values.get(_MIG_MODE) == 1
        if has_mig and not was_parent:  # it was read as a whole GPU
            return GpuReport(listed.gpu, Status.UNREADABLE, "its MIG mode has just changed")
        self._links.read(links, targets[0].per_link, results[0], self._skew)
        slices = (SliceReport(e.part, r) for e, r in zip(targets, readings, strict=True) if e.part)
        return GpuReport(
            listed.gpu,
            Status.UP,
            partitioned=was_parent,
            board=own,
            slices=tuple(slices),
            layout_problem=listed.layout_problem if was_parent else "",
            dropped=dict(Counter(why for each in results for why in each.dropped)),
            began=min(sampled, default=-math.inf),
            ended=max(sampled, default=-math.inf),
        )

    def _read(self, target: EntityTarget, result: ReadResult) -> Readings:
        metrics = self._supported_metrics(target.gpu.index)
        error = metrics if isinstance(metrics, DcgmError) else None
        error = error or self._watches.problem(target.entity, ids_of(target.profiled))
        fields = target.plain + ([] if error else target.profiled)
        try:
            answers = self._engine.read(target.entity, ids_of(fields))
            for member in target.xid_entities if XID in answers else ():
                both = answers[XID], self._engine.read(member, [XID])[XID]
                answers[XID] = max(both, key=lambda each: (not each.status, each.microseconds))
        except DcgmError as failure:
            answers = dict.fromkeys(ids_of(fields), FieldValue(failure.status, 0, None))
        result.absent |= target.lacking
        readings = target.reader.read(fields, answers, result, self._skew)
        if target.profiled and not error:
            return readings
        is_permanent = not error or error.status in _CANNOT_PROFILE
        return replace(
            readings,
            profiling=ProfilingState.UNSUPPORTED if is_permanent else ProfilingState.FAILING,
            profiling_problem=str(error or "DCGM offers none of the metrics asked for"),
        )


def _without(report: GpuReport, unsure: set[tuple[str, int]]) -> GpuReport:
    kept = tuple(e for e in report.slices if (report.gpu.uuid, e.slice.instance_id) not in unsure)
    if len(kept) == len(report.slices):
        return report
    return replace(report, slices=kept, layout_problem="its slices changed while they were read")


class DcgmProfiler(DcgmCollector):
    """Reads only the profiled fields of some GPUs. Another worker has the rest from NVML."""

    _config: protocol.DcgmProfilerConfig

    def _handle(self, command: Command) -> None:
        super()._handle(command)
        if isinstance(command, DropBaseline):
            for (_, uuid, part), reader in self._readers.items():
                if (uuid, part and part.instance_id) == (command.gpu_uuid, command.instance_id):
                    reader.generation += 1

    def _wanted(self) -> Selector:
        return Selector(whole_gpus=self._config.gpu_uuids)

    def _plain_fields(self, fields: list[Field]) -> list[Field]:
        return []

    def _send_xids(self, watching: dict[str, bool]) -> None:
        """Send none, since NVML reports them."""
