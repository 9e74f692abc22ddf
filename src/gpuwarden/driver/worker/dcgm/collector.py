"""Follows the engine's devices and sends their values. A frozen engine freezes only this."""

import math
import time
from collections import Counter
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import NamedTuple, NoReturn

from msgspec.structs import replace

from gpuwarden.driver.protocol import CHECK_PERIOD, Command, DropBaseline, Plan
from gpuwarden.driver.worker.dcgm import abi
from gpuwarden.driver.worker.dcgm.devices import Board, Directory
from gpuwarden.driver.worker.dcgm.engine import Answer, DcgmError, Engine, Entity, chunks
from gpuwarden.driver.worker.dcgm.reader import EntityReader
from gpuwarden.driver.worker.dcgm.values import dcgm_id
from gpuwarden.driver.worker.dcgm.watches import Watches, Wish
from gpuwarden.driver.worker.errors import DriverGoneError
from gpuwarden.driver.worker.findings import Findings
from gpuwarden.model import catalogue
from gpuwarden.model.devices import Gpu, ProfilingState, Slice, Status
from gpuwarden.model.field import Field, Role
from gpuwarden.model.sample import Events, GpuReport, Readings, Sample, SliceReport, Xid

_MIG_MODE = "DCGM_FI_DEV_MIG_MODE"
_CANNOT_PROFILE = (abi.NOT_SUPPORTED, abi.NO_MODULE, abi.NO_PROFILING)
_XID = 230
_ASK_AGAIN = 30.0


class _Target(NamedTuple):
    entity: Entity
    gpu: Gpu
    part: Slice | None
    reader: EntityReader
    plain: list[Field]
    profiled: list[Field]
    # DCGM files a slice's XIDs under its compute instances.
    xid_bearers: tuple[Entity, ...] = ()

    @property
    def profiling(self) -> Wish:
        return Wish((self.entity,), _ids(self.profiled), (self.part, self.reader.generation))


class DcgmCollector:
    def __init__(self, engine: Engine, plan: Plan, send: Callable[[Sample | Events], None]) -> None:
        assert plan.dcgm
        self._engine, self._plan, self._send = engine, plan, send
        self._is_only_source = plan.dcgm.is_only_source
        # Twice as often as the engine samples, so that none of its samples is missed.
        self._tick = plan.interval / max(2, math.ceil(plan.interval / CHECK_PERIOD))
        self._inbox: SimpleQueue[Command] = SimpleQueue()
        self._directory = Directory(engine)
        self._watches = Watches(engine, plan.interval)
        self._readers: dict[tuple[Entity, str, Slice | None], EntityReader] = {}
        self._offers: dict[int, tuple[frozenset[int] | DcgmError, float]] = {}
        self._is_known: dict[int, bool] = {}
        self._partitioned: dict[int, bool] = {}

    def submit(self, command: Command) -> None:
        self._inbox.put(command)

    def run(self) -> NoReturn:
        """Raises DriverGoneError."""
        try:
            version = self._engine.version()
            while True:
                next_tick = time.monotonic() + self._tick
                self._poll(version)
                while (rest := next_tick - time.monotonic()) > 0:
                    try:
                        self._obey(self._inbox.get(timeout=rest))
                    except Empty:
                        break
        except DcgmError as error:
            raise DriverGoneError(f"{error}; see DCGM's log") from error

    def _obey(self, command: Command) -> None:
        if isinstance(command, Plan):
            self._plan = command
        elif isinstance(command, DropBaseline) and not self._is_only_source:
            for (_, uuid, part), reader in self._readers.items():
                if (uuid, part and part.instance_id) == (command.gpu_uuid, command.instance_id):
                    reader.generation += 1

    def _poll(self, version: str) -> None:
        boards = self._directory.boards()
        if not boards:
            raise DriverGoneError("the DCGM engine sees no GPU; check its driver")
        by_board = [self._targets_of(board) for board in boards]
        targets = [target for some in by_board for target in some]
        self._readers = {(e.entity, e.gpu.uuid, e.part): e.reader for e in targets}
        self._watches.keep(self._wishes(targets), time.monotonic())
        reports = tuple(map(self._report, boards, by_board))
        now = time.monotonic()
        xids = tuple(
            Xid(
                each.gpu.uuid,
                each.part.instance_id if each.part else None,
                code,
                now,
                now,
                1,
                each.part,
            )
            for each in targets
            if (code := each.reader.new_xid)
        )
        if self._is_only_source:
            self._send(Events(xids, {board.gpu.uuid: False for board in boards if board.gpu.uuid}))
        count = max(board.gpu.index for board in boards) + 1
        self._send(Sample(now, count, reports, version=version))

    def _targets_of(self, board: Board) -> list[_Target]:
        plan, gpu = self._plan, board.gpu
        assert plan.dcgm
        is_ours = (
            plan.selector.concerns(gpu) if self._is_only_source else gpu.uuid in plan.dcgm.gpus
        )
        if not (gpu.uuid and is_ours):
            return []
        is_parent = bool(board.slices) or self._partitioned.get(gpu.index, False)
        names = plan.fields if plan.selector.watches_board(gpu) else plan.inherited_fields
        role = Role.MIG_PARENT if is_parent else Role.WHOLE_GPU
        return [
            self._target((abi.GPU, gpu.index), gpu, None, role, (*names, _MIG_MODE)),
            *(
                self._target(
                    (abi.GPU_INSTANCE, number), gpu, part, Role.SLICE, plan.fields
                )._replace(xid_bearers=board.members[number] * self._is_only_source)
                for number, part in board.slices.items()
                if not self._is_only_source or plan.selector.watches_slice(gpu, part, number)
            ),
        ]

    def _target(
        self, entity: Entity, gpu: Gpu, part: Slice | None, role: Role, names: tuple[str, ...]
    ) -> _Target:
        own = [
            f for name in dict.fromkeys(names) if (f := catalogue.FIELDS[name]).scope.covers(role)
        ]
        offered = self._offer(gpu.index)
        offered = frozenset() if isinstance(offered, DcgmError) else offered
        reader = self._readers.get((entity, gpu.uuid, part))
        return _Target(
            entity,
            gpu,
            part,
            reader or EntityReader(self._plan.interval, self._tick, is_slice=part is not None),
            [e for e in own if self._is_only_source and not e.is_profiled and self._knows(e)],
            [each for each in own if each.is_profiled and dcgm_id(each) in offered],
        )

    def _offer(self, gpu_id: int) -> frozenset[int] | DcgmError:
        offer, until = self._offers.get(gpu_id, (frozenset[int](), -math.inf))
        if time.monotonic() >= until:
            try:
                offer, until = self._engine.profiled_fields(gpu_id), math.inf
            except DcgmError as error:
                offer, until = error, time.monotonic() + _ASK_AGAIN
            self._offers[gpu_id] = offer, until
        return offer

    def _knows(self, field: Field) -> bool:
        """One id that is too new for the engine would fail a whole field group."""
        number = dcgm_id(field)
        if number and number not in self._is_known:
            try:
                self._engine.destroy_field_group(self._engine.new_field_group([number]))
                self._is_known[number] = True
            except DcgmError as error:
                if error.status not in (abi.BAD_ARGUMENT, abi.UNKNOWN_FIELD):
                    raise
                self._is_known[number] = False
        return bool(number and self._is_known[number])

    def _wishes(self, targets: list[_Target]) -> list[Wish]:
        alike: dict[tuple[int, ...], list[_Target]] = {}
        for target in targets:
            alike.setdefault(_ids(target.plain), []).append(target)
        wishes = [
            Wish(tuple(each.entity for each in some), ids, tuple(each.part for each in some))
            for fields, those in alike.items()
            for ids in chunks(fields, abi.MOST_FIELDS)
            for some in chunks(those, abi.MOST_ENTITIES)
        ]
        bearers = [entity for each in targets for entity in each.xid_bearers]
        layout = tuple(each.part for each in targets)
        wishes += [Wish(some, (_XID,), layout) for some in chunks(bearers, abi.MOST_ENTITIES)]
        # Should groups run out, slices matter more than the traffic of their GPUs.
        by_need = sorted(targets, key=lambda each: not any(f.is_activity for f in each.profiled))
        return wishes + [each.profiling for each in by_need if each.profiled]

    def _report(self, board: Board, targets: list[_Target]) -> GpuReport:
        if not targets:
            status = Status.UP if board.gpu.uuid else Status.UNREADABLE
            return GpuReport(board.gpu, status, "DCGM cannot name it" * (not board.gpu.uuid))
        findings = [Findings() for _ in targets]
        own, *slices = map(self._read, targets, findings)
        sampled = [at for each in targets for at in each.reader.sampled]
        if self._is_only_source and not targets[0].reader.sampled:
            is_lost = abi.GPU_LOST in findings[0].error_codes
            status = Status.LOST if is_lost else Status.UNREADABLE
            problems = self._watches.problems.items()
            causes = (str(why) for wish, why in problems if targets[0].entity in wish.entities)
            return GpuReport(board.gpu, status, next(causes, "DCGM has no fresh value of it"))
        was_parent = bool(board.slices) or self._partitioned.get(board.gpu.index, False)
        self._partitioned[board.gpu.index] = has_mig = own.values.get(_MIG_MODE) == 1
        if has_mig and not was_parent:  # it was read as a whole GPU
            return GpuReport(board.gpu, Status.UNREADABLE, "its MIG mode is new")
        return GpuReport(
            board.gpu,
            Status.UP,
            partitioned=was_parent,
            board=own,
            slices=tuple(
                SliceReport(each.part, read)
                for each, read in zip(targets[1:], slices, strict=True)
                if each.part
            ),
            layout_problem=self._directory.layout_problem * was_parent,
            dropped=dict(Counter(why for each in findings for why in each.dropped)),
            began=min(sampled, default=-math.inf),
            ended=max(sampled, default=-math.inf),
        )

    def _read(self, target: _Target, findings: Findings) -> Readings:
        offer = self._offer(target.gpu.index)
        error = offer if isinstance(offer, DcgmError) else None
        error = error or self._watches.problems.get(target.profiling)
        fields = target.plain + ([] if error else target.profiled)
        try:
            answers = self._engine.read(target.entity, _ids(fields))
            for bearer in target.xid_bearers if _XID in answers else ():
                rivals = answers[_XID], self._engine.read(bearer, [_XID])[_XID]
                answers[_XID] = max(rivals, key=lambda each: (not each.status, each.microseconds))
        except DcgmError as failure:
            answers = dict.fromkeys(_ids(fields), Answer(failure.status, 0, None))
        findings.error_codes += [each.status for each in answers.values() if each.status]
        readings = target.reader.read(fields, answers, findings)
        if target.profiled and not error:
            return readings
        is_lasting = not error or error.status in _CANNOT_PROFILE
        return replace(
            readings,
            profiling=ProfilingState.UNSUPPORTED if is_lasting else ProfilingState.FAILING,
            profiling_problem=str(error or "DCGM offers none of the metrics asked for"),
        )


def _ids(fields: list[Field]) -> tuple[int, ...]:
    return tuple(sorted({number for field in fields if (number := dcgm_id(field))}))
