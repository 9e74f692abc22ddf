"""Keeps one worker running, and passes on what it says."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from enum import Enum, auto
from typing import NoReturn, TypeVar

from msgspec.structs import replace

from gpuwarden.base.errors import ActionError
from gpuwarden.base.timeouts import wait_event
from gpuwarden.driver.probe_worker import GpuResponses, ProbeWorker
from gpuwarden.driver.process import Said, WorkerGoneError, WorkerProcess
from gpuwarden.driver.protocol import (
    CHECK_PERIOD,
    DropBaseline,
    ListProcesses,
    ReadNow,
    Recheck,
    WorkerConfig,
)
from gpuwarden.model import catalogue
from gpuwarden.model.sample import CallTrace, Events, Message, Outage, Sample

log = logging.getLogger(__name__)

MAX_ABANDONED = 3
# Without persistence mode, NVML takes seconds per GPU to start.
START_LIMIT = 60.0
# How long a replacement may take before its predecessor's values are withdrawn.
HANDOVER = 2.0
EXTRA_SILENCE = 3.5
KILL_TIMEOUT = 1.0
LONGEST_RETRY = 4.0
RELEASE_LIMIT = 30.0
SCOUT_PERIOD = 4.0
RECHECK_TIMEOUT = 1.0
# The longest that a GPU which new workers could not see either is left alone.
FUTILE_PAUSE = 300.0
# A worker that lasted this long did not die of a fault that its replacement will meet at once.
SETTLED = 10.0
_TRANSCRIPT_INTERVAL = 0.5

_Result = TypeVar("_Result")


class _End(Enum):
    FAILED = auto()
    NO_DRIVER = auto()
    OUTDATED = auto()
    RELEASED = auto()


_SLOW_NVML = "NVML is slow to start; persistence mode speeds it up"
_SLOW_DCGM = "DCGM does not answer yet; if that lasts, restart its engine"
_RELEASED = Outage("the driver is released for a reset", is_release=True)


class Supervisor:
    """Calls `deliver` at least every 10 s, with a sample or with the reason for having none.

    `prepare` is awaited with each sample just before that.
    """

    def __init__(
        self,
        plan: WorkerConfig,
        deliver: Callable[[Message], None],
        prepare: Callable[[Sample], Awaitable[None]] | None = None,
    ) -> None:
        self._prepare = prepare
        self._plan = plan
        self._deliver = deliver
        self._probe_worker = ProbeWorker(plan)
        self._worker: WorkerProcess | None = None
        self._abandoned: list[WorkerProcess] = []
        # The UUIDs to look for while they do not answer.
        self.expected: set[str] = set()
        # For each GPU that has not answered since: when, and the pause before the next time.
        self._replaced_for: dict[str, tuple[float, float]] = {}
        self._last_failure = ""
        self._last_events_at: float | None = None
        self.restarts = 0
        # From a release until the next worker has spoken.
        self.is_resuming = False
        # Whether NVML was out of reach at the last try.
        self.has_given_up = False
        self._release_wanted = asyncio.Event()
        self._resume_wanted = asyncio.Event()
        self._idle = asyncio.Event()

    @property
    def abandoned(self) -> int:
        self._abandoned = [worker for worker in self._abandoned if not worker.is_gone()]
        return len(self._abandoned)

    @property
    def worker_pid(self) -> int | None:
        return self._worker.pid if self._worker else None

    @property
    def is_stuck(self) -> bool:
        """Whether a worker that was killed still has the driver open."""
        return self.abandoned > 0 or (self._idle.is_set() and self._probe_worker.is_running)

    def hold(self) -> None:
        """Do without the driver until `resume`."""
        self._resume_wanted.clear()
        self._release_wanted.set()

    async def release(self) -> None:
        """Also waits until the worker is killed. Raises ActionError."""
        self.hold()
        await wait_event(RELEASE_LIMIT, self._idle)
        if not self._idle.is_set():
            raise ActionError("the agent could not let go of the driver; see its log")

    def resume(self) -> None:
        self._release_wanted.clear()
        self._resume_wanted.set()

    def report_failure(self, problem: str) -> None:
        """Withdraw all values, since `run` has raised."""
        self.is_resuming, self.has_given_up = False, True
        self._deliver(Outage(problem))

    def read_now(self, gpu_uuids: Iterable[str]) -> None:
        if self._worker:
            self._worker.send(ReadNow(tuple(gpu_uuids)))

    def drop_baseline(self, gpu_uuid: str, instance_id: int | None = None) -> None:
        """Make a device's next profiling window begin after now."""
        if self._worker:
            self._worker.send(DropBaseline(gpu_uuid, instance_id))

    def list_processes(self) -> None:
        """Add each device's processes to the samples, of this worker and all later ones."""
        if not self._plan.with_processes:
            self._plan = replace(self._plan, with_processes=True)
            if self._worker:
                self._worker.send(ListProcesses())

    def change_fields(self, plan: WorkerConfig) -> None:
        """Read its fields from the next cycle on."""
        self._plan = replace(
            self._plan, fields=plan.fields, inherited_fields=plan.inherited_fields, dcgm=plan.dcgm
        )
        if self._worker:
            self._worker.send(self._plan)

    async def transcribe(self, hanging: frozenset[int]) -> CallTrace:
        """Has another worker read every field. It gives way to a release."""
        if self._plan.dcgm or self._release_wanted.is_set() or self.abandoned:
            return CallTrace(problem="NVML is not used, is released, or has a worker stuck in it")
        plan = replace(
            self._plan,
            for_transcript=True,
            interval=_TRANSCRIPT_INTERVAL,
            fields=tuple(catalogue.FIELDS),
            with_processes=True,
            skipped_indexes=hanging,
        )
        try:
            worker = WorkerProcess(plan)
        except OSError as error:
            return CallTrace(problem=f"cannot start a worker: {error}")
        try:
            with worker:
                return await _first_of(_transcript_from(worker), self._transcript_cut_short())
        finally:
            await self._reap(worker)

    async def _transcript_cut_short(self) -> CallTrace:
        await self._release_wanted.wait()
        return CallTrace(problem=_RELEASED.reason)

    async def run(self) -> NoReturn:
        delay = 0.0
        while True:
            await self._while_released()
            began = time.monotonic()
            end = await self._run_worker()
            self.has_given_up = end is _End.NO_DRIVER
            if end in (_End.OUTDATED, _End.RELEASED) or time.monotonic() - began > SETTLED:
                delay = 0.0
            if end is _End.FAILED and delay:
                self.has_given_up = True
                self._deliver(Outage(f"the worker keeps failing{self._last_failure}; see the log"))
            if end is not _End.RELEASED:
                self.is_resuming = False
                await wait_event(delay, self._release_wanted)
                delay = min(max(2 * delay, 0.25), LONGEST_RETRY)

    async def _while_released(self) -> None:
        while self._release_wanted.is_set():
            self.is_resuming = True
            self._deliver(_RELEASED)
            self._idle.set()
            await wait_event(LONGEST_RETRY, self._resume_wanted)
        self._idle.clear()

    async def _await_release(self) -> _End:
        await self._release_wanted.wait()
        self._deliver(_RELEASED)
        return _End.RELEASED

    async def _run_worker(self) -> _End:
        if self.abandoned >= MAX_ABANDONED:
            self._deliver(
                Outage(f"{MAX_ABANDONED} workers are stuck in the driver; reboot the node")
            )
            return _End.NO_DRIVER
        plan = self._plan
        if plan.dcgm:
            plan = replace(plan, dcgm=replace(plan.dcgm, xids_known_until=self._last_events_at))
        try:
            worker = WorkerProcess(plan)
        except OSError as error:
            log.warning("cannot start a worker: %s", error)
            self._last_failure = f" ({error})"
            return _End.FAILED
        try:
            self._last_failure = ""
            with worker as self._worker:
                try:
                    end = await self._supervise(worker)
                finally:
                    for said in worker.unread():
                        if isinstance(said, Events):  # NVML tells of an XID only once
                            self._last_events_at = time.monotonic()
                            self._deliver(said)
        finally:
            self._worker = None
            await self._reap(worker)
        self.restarts += end in (_End.FAILED, _End.OUTDATED)
        return end

    async def _reap(self, worker: WorkerProcess) -> None:
        if not await worker.wait_until_gone(KILL_TIMEOUT):
            log.warning("worker %d cannot be killed and is abandoned", worker.pid)
            self._abandoned.append(worker)

    async def _supervise(self, worker: WorkerProcess) -> _End:
        attendance = GpuResponses(self._plan.selector)
        return await _first_of(
            self._listen(worker, attendance),
            self._await_return_of_a_gpu(worker, attendance),
            self._await_release(),
        )

    async def _listen(self, worker: WorkerProcess, attendance: GpuResponses) -> _End:
        silence = min(self._plan.interval, CHECK_PERIOD) + EXTRA_SILENCE
        try:
            message = await self._first_message(worker)
            while not isinstance(message, Outage):
                assert isinstance(message, Sample | Events)
                if isinstance(message, Sample):
                    if self._prepare:
                        await self._prepare(message)
                    attendance.note(message)
                    self.is_resuming = self.has_given_up = False
                else:
                    self._last_events_at = time.monotonic()
                for uuid in attendance.answering:
                    self._replaced_for.pop(uuid, None)
                self._deliver(message)
                message = await worker.receive(silence)
        except WorkerGoneError:
            log.warning("worker %d died and is replaced", worker.pid)
            return _End.FAILED
        except TimeoutError:
            self._deliver(Outage("the worker stopped answering and is replaced"))
            return _End.FAILED
        self._deliver(message)
        return _End.NO_DRIVER

    async def _first_message(self, worker: WorkerProcess) -> Said:
        deadline = time.monotonic() + START_LIMIT
        while True:
            try:
                return await worker.receive(HANDOVER)
            except TimeoutError:
                if time.monotonic() > deadline:
                    raise
                reason = _SLOW_DCGM if self._plan.dcgm else _SLOW_NVML
                self._deliver(Outage(reason, self.is_resuming))

    async def _await_return_of_a_gpu(self, worker: WorkerProcess, attendance: GpuResponses) -> _End:
        while True:
            await asyncio.sleep(SCOUT_PERIOD)
            while not (attendance.complete or self._plan.dcgm):  # noqa: ASYNC110 (only at first)
                await asyncio.sleep(SCOUT_PERIOD / 16)
            if self._plan.dcgm or not (attendance.down or self.expected - attendance.heard_of):
                continue
            found = await self._probe_worker.survey(attendance, START_LIMIT)
            now = time.monotonic()
            found -= {uuid for uuid, (at, pause) in self._replaced_for.items() if now < at + pause}
            if found - attendance.answering:
                worker.send(Recheck())
                await asyncio.sleep(RECHECK_TIMEOUT)
            if returned := found - attendance.answering:
                for uuid in returned:
                    # Short at first: it may just be lost again while the new worker starts.
                    _, pause = self._replaced_for.get(uuid, (now, SCOUT_PERIOD / 4))
                    self._replaced_for[uuid] = (now, min(4 * pause, FUTILE_PAUSE))
                log.info("a GPU has come back; starting a new worker, which can see it")
                return _End.OUTDATED


async def _transcript_from(worker: WorkerProcess) -> CallTrace:
    try:
        said = await worker.receive(START_LIMIT)
    except (OSError, WorkerGoneError):  # OSError includes TimeoutError
        return CallTrace(problem="its worker died, or did not answer")
    assert isinstance(said, CallTrace | Outage)
    return CallTrace(problem=said.reason) if isinstance(said, Outage) else said


async def _first_of(*rivals: Coroutine[None, None, _Result]) -> _Result:
    async with asyncio.TaskGroup() as tasks:
        running = [tasks.create_task(each) for each in rivals]
        done, pending = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
        for task in pending:
            task.cancel()
    return done.pop().result()
