"""Keeps one worker running, and delivers its messages."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from enum import Enum, auto
from typing import Any, NoReturn, TypeVar

from msgspec.structs import replace

from gpuwarden.base.backoff import Backoff
from gpuwarden.base.errors import ActionError
from gpuwarden.base.timeouts import wait_event
from gpuwarden.driver import protocol
from gpuwarden.driver.process import (
    KILL_TIMEOUT,
    START_LIMIT,
    Launcher,
    WorkerGoneError,
    WorkerMessage,
    WorkerProcess,
)
from gpuwarden.driver.protocol import CHECK_PERIOD, Command, ReadConfig, SourceConfig
from gpuwarden.model.devices import Gpu
from gpuwarden.model.sample import CallTrace, Events, Message, Outage, Sample
from gpuwarden.model.units import Drop

log = logging.getLogger(__name__)

MAX_ABANDONED = 3
# How long a replacement may take before its predecessor's values are withdrawn.
REPLACEMENT_GRACE = 2.0
EXTRA_SILENCE = 3.5
MAX_PAUSE = 4.0
RELEASE_LIMIT = 30.0
# A worker that lasted this long did not die of a fault that its replacement will meet at once.
STABLE_AFTER = 10.0

_Result = TypeVar("_Result")


class WorkerEnd(Enum):
    """Why a worker has ended."""

    FAILED = auto()
    SILENT = auto()
    NO_DRIVER = auto()
    OUTDATED = auto()
    RELEASED = auto()


RELEASED = Outage("the driver is released for a reset", is_release=True)


class Supervisor:
    """Runs one worker and replaces it when it fails. Each library has a subclass.

    It calls `deliver` at least every 10 s, with a sample or with the reason for having none.
    `prepare` is awaited with each sample just before that.
    """

    # The source's name, the reasons for which it drops values, and what to say of a slow start.
    name: str
    drop_reasons: tuple[Drop, ...]
    slow_start: str

    def __init__(
        self,
        launcher: Launcher,
        config: SourceConfig,
        deliver: Callable[[Message], None],
        prepare: Callable[[Sample], Awaitable[None]] | None = None,
    ) -> None:
        self._launcher = launcher
        self.config = config
        self._deliver = deliver
        self._prepare = prepare
        self._worker: WorkerProcess | None = None
        self._abandoned: list[WorkerProcess] = []
        # The UUIDs to look for while they do not answer.
        self.expected: set[str] = set()
        self._last_failure = ""
        self._last_events_at: float | None = None
        self.restarts = 0
        # From a release until the next worker has sent a sample.
        self.is_resuming = False
        # Whether the library was out of reach at the last try.
        self.has_given_up = False
        self._release_wanted = asyncio.Event()
        self._resume_wanted = asyncio.Event()
        self._idle = asyncio.Event()

    @property
    def abandoned(self) -> int:
        """The number of workers that were killed and still exist."""
        self._abandoned = [worker for worker in self._abandoned if not worker.is_gone()]
        return len(self._abandoned)

    @property
    def worker_pid(self) -> int | None:
        return self._worker.pid if self._worker else None

    @property
    def is_stuck(self) -> bool:
        """Whether a worker that was killed still has the driver open."""
        return self.abandoned > 0

    @property
    def has_library_mismatch(self) -> bool | None:
        """Whether NVML on disk and the kernel module differ in version. None is unknown."""
        return None

    def hold(self) -> None:
        """Begin to release the driver, and start no worker until `resume`."""
        self._resume_wanted.clear()
        self._release_wanted.set()

    async def release(self) -> None:
        """Release the driver, and wait until the worker is killed. Raises ActionError."""
        self.hold()
        await wait_event(RELEASE_LIMIT, self._idle)
        if not self._idle.is_set():
            raise ActionError("the agent could not release the driver; see its log")

    def resume(self) -> None:
        self._release_wanted.clear()
        self._resume_wanted.set()

    def report_failure(self, problem: str) -> None:
        """Withdraw all values, since `run` has raised."""
        self.is_resuming, self.has_given_up = False, True
        self._deliver(Outage(problem))

    def read_now(self, gpu_uuids: Iterable[str]) -> None:
        self._send(protocol.ReadNow(tuple(gpu_uuids)))

    def read_soon(self, gpu_uuid: str) -> None:
        self._send(protocol.ReadSoon(gpu_uuid))

    def pause_gpus(self, gpus: tuple[Gpu, ...], gpu_count: int) -> None:
        """Keep this worker and later ones from calling these GPUs, if the library allows that."""

    def search_for_gpus(self) -> None:
        """Find out soon whether a new worker would see more GPUs, and start one if so."""

    def drop_baseline(self, gpu_uuid: str, instance_id: int | None = None) -> None:
        self._send(protocol.DropBaseline(gpu_uuid, instance_id))

    def reconfigure(self, **changes: Any) -> None:
        """Change fields of the config, for the running worker and all later ones."""
        self.config = replace(self.config, **changes)
        self._send(self.config)

    def change_fields(self, reading: ReadConfig) -> None:
        with_processes = self.config.reading.with_processes
        self.reconfigure(reading=replace(reading, with_processes=with_processes))

    def list_processes(self) -> None:
        """Add each device's processes to all later samples, if the library can list them."""
        if not self.config.reading.with_processes:
            self.reconfigure(reading=replace(self.config.reading, with_processes=True))

    async def trace_calls(self, hanging: frozenset[int]) -> CallTrace:
        """Trace the NVML calls that read every field, on all GPUs but those at these indexes."""
        return CallTrace(problem="the agent does not read NVML")

    async def run(self) -> NoReturn:
        """Keep a worker running. The first restart is immediate, and later ones pause."""
        backoff, pause = Backoff(0.25, MAX_PAUSE), 0.0
        while True:
            await self._while_released()
            began = time.monotonic()
            end = await self._run_worker()
            self.has_given_up = end is WorkerEnd.NO_DRIVER
            has_lasted = time.monotonic() - began > STABLE_AFTER
            if has_lasted or end in (WorkerEnd.OUTDATED, WorkerEnd.RELEASED):
                backoff.reset()
                pause = 0.0
            if end in (WorkerEnd.FAILED, WorkerEnd.SILENT) and pause:
                self.has_given_up = True
                problem = f"the worker keeps failing{self._last_failure}; see the log"
                self._deliver(Outage(problem, is_stall=end is WorkerEnd.SILENT))
            if end is not WorkerEnd.RELEASED:
                self.is_resuming = False
                await self._wait_to_retry(pause)
                pause = backoff.next()

    def _next_config(self) -> SourceConfig:
        return self.config

    def _note(self, sample: Sample) -> None:
        """Look at a sample of the running worker before it is delivered."""

    def _note_outage(self, outage: Outage) -> None:
        """Look at a worker's last message before it is delivered."""

    async def _wait_to_retry(self, pause: float) -> None:
        await wait_event(pause, self._release_wanted)

    async def _supervise(self, worker: WorkerProcess) -> WorkerEnd:
        return await first_of(self._listen(worker), self._await_release())

    def _send(self, command: Command) -> None:
        if self._worker:
            self._worker.send(command)

    async def _while_released(self) -> None:
        while self._release_wanted.is_set():
            self.is_resuming = True
            self._deliver(RELEASED)
            self._idle.set()
            await wait_event(MAX_PAUSE, self._resume_wanted)
        self._idle.clear()

    async def _await_release(self) -> WorkerEnd:
        await self._release_wanted.wait()
        self._deliver(RELEASED)
        return WorkerEnd.RELEASED

    async def _run_worker(self) -> WorkerEnd:
        if self.abandoned >= MAX_ABANDONED:
            problem = f"{MAX_ABANDONED} workers are stuck in the driver; reboot the node"
            self._deliver(Outage(problem, is_stall=True))
            return WorkerEnd.NO_DRIVER
        try:
            worker = self._launcher.start(self._next_config())
        except OSError as error:
            log.warning("cannot start a worker: %s", error)
            self._last_failure = f" ({error})"
            return WorkerEnd.FAILED
        try:
            self._last_failure = ""
            with worker as self._worker:
                try:
                    end = await self._supervise(worker)
                finally:
                    for message in worker.unread():
                        if isinstance(message, Events):  # NVML reports an XID only once
                            self._last_events_at = time.monotonic()
                            self._deliver(message)
        finally:
            self._worker = None
            await self._reap(worker)
        self.restarts += end in (WorkerEnd.FAILED, WorkerEnd.SILENT, WorkerEnd.OUTDATED)
        return end

    async def _reap(self, worker: WorkerProcess) -> None:
        if not await worker.wait_until_gone(KILL_TIMEOUT):
            log.warning("worker %d cannot be killed and is abandoned", worker.pid)
            self._abandoned.append(worker)

    async def _listen(self, worker: WorkerProcess) -> WorkerEnd:
        silence = min(self.config.reading.interval, CHECK_PERIOD) + EXTRA_SILENCE
        try:
            message = await self._first_message(worker)
            while not isinstance(message, Outage):
                assert isinstance(message, Sample | Events)
                if isinstance(message, Sample):
                    if self._prepare:
                        await self._prepare(message)
                    self._note(message)
                    self.is_resuming = self.has_given_up = False
                else:
                    self._last_events_at = time.monotonic()
                self._deliver(message)
                message = await worker.receive(silence)
        except WorkerGoneError:
            log.warning("worker %d died and is replaced", worker.pid)
            return WorkerEnd.FAILED
        except TimeoutError:
            self._deliver(Outage("the worker stopped answering and is replaced", is_stall=True))
            return WorkerEnd.SILENT
        self._note_outage(message)
        self._deliver(message)
        return WorkerEnd.NO_DRIVER

    async def _first_message(self, worker: WorkerProcess) -> WorkerMessage:
        deadline = time.monotonic() + START_LIMIT
        while True:
            try:
                return await worker.receive(REPLACEMENT_GRACE)
            except TimeoutError:
                if time.monotonic() > deadline:
                    raise
                self._deliver(Outage(self.slow_start, self.is_resuming, is_stall=True))


async def first_of(*coroutines: Coroutine[None, None, _Result]) -> _Result:
    """Run the coroutines until one returns, and cancel the others."""
    async with asyncio.TaskGroup() as tasks:
        running = [tasks.create_task(each) for each in coroutines]
        done, pending = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
        for task in pending:
            task.cancel()
    return done.pop().result()
