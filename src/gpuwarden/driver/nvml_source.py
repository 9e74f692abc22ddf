"""Supervises the worker that reads NVML, and replaces it for a GPU that only a new one can see."""

import asyncio
import logging
import time
from typing import Any

from msgspec.structs import replace

from gpuwarden.base.backoff import Backoff
from gpuwarden.base.timeouts import wait_event
from gpuwarden.driver.gpu_search import TIMING_OUT, GpuResponses, ProbeWorker, SearchSchedule
from gpuwarden.driver.library_watch import LibraryWatch
from gpuwarden.driver.process import START_LIMIT, Launcher, WorkerGoneError, WorkerProcess
from gpuwarden.driver.protocol import NvmlConfig, Recheck, TraceConfig
from gpuwarden.driver.supervisor import MAX_PAUSE, RELEASED, Supervisor, WorkerEnd, first_of
from gpuwarden.model import catalogue
from gpuwarden.model.devices import Gpu
from gpuwarden.model.sample import CallTrace, Outage, Sample
from gpuwarden.model.units import NVML_DROPS

log = logging.getLogger(__name__)

# The shortest time between two searches for a lost GPU.
PROBE_PERIOD = 4.0
RECHECK_TIMEOUT = 1.0
# The longest pause between replacements of the worker for a GPU that never answers the new one.
MAX_REPLACEMENT_PAUSE = 300.0
_TRACE_INTERVAL = 0.5


class NvmlSupervisor(Supervisor):
    """Keeps a worker reading NVML, and replaces it when a GPU has come back."""

    name, drop_reasons = "nvml", NVML_DROPS
    slow_start = "NVML is slow to start; persistence mode speeds it up"

    def __init__(self, launcher: Launcher, config: NvmlConfig, *callbacks: Any) -> None:
        super().__init__(launcher, config, *callbacks)
        self._probe_worker = ProbeWorker(launcher, config.reading)
        self._library = LibraryWatch(launcher)
        # What the last worker said, if it could not start for a mismatch of versions.
        self._mismatch: Outage | None = None
        self._responses = GpuResponses(config.reading.selector)
        self._is_search_wanted = False
        # For each GPU that has not answered since: when the worker may next be replaced for it.
        self._replaced_for: dict[str, tuple[float, Backoff]] = {}

    @property
    def is_stuck(self) -> bool:
        has_helper = self._probe_worker.is_running or self._library.is_running
        return super().is_stuck or (self._idle.is_set() and has_helper)

    @property
    def has_library_mismatch(self) -> bool | None:
        return self._library.is_mismatched

    def pause_gpus(self, gpus: tuple[Gpu, ...], gpu_count: int) -> None:
        assert isinstance(self.config, NvmlConfig)
        if gpus != self.config.paused:
            self.reconfigure(paused=gpus, gpu_count=gpu_count)

    def search_for_gpus(self) -> None:
        self._is_search_wanted = True

    async def trace_calls(self, hanging: frozenset[int]) -> CallTrace:
        if self._release_wanted.is_set() or self.abandoned:
            return CallTrace(problem="the driver is released, or a worker is stuck in it")
        reading = replace(
            self.config.reading, interval=_TRACE_INTERVAL, fields=tuple(catalogue.FIELDS)
        )
        try:
            worker = self._launcher.start(TraceConfig(reading, hanging))
        except OSError as error:
            return CallTrace(problem=f"cannot start a worker: {error}")
        try:
            with worker:
                return await first_of(_trace_from(worker), self._trace_cut_short())
        finally:
            await self._reap(worker)

    async def _trace_cut_short(self) -> CallTrace:
        await self._release_wanted.wait()
        return CallTrace(problem=RELEASED.reason)

    def _note(self, sample: Sample) -> None:
        if self._responses.is_empty:  # this worker has just started NVML
            self._library.is_mismatched = False
        self._responses.note(sample)
        for uuid in self._responses.answering if self._replaced_for else ():
            self._replaced_for.pop(uuid, None)

    def _note_outage(self, outage: Outage) -> None:
        if self._responses.is_empty:
            self._library.is_mismatched = outage.is_mismatch
            self._mismatch = outage if outage.is_mismatch else None

    async def _wait_to_retry(self, pause: float) -> None:
        await super()._wait_to_retry(pause)
        # A mismatch can last for weeks, which is too long to start a process every few seconds.
        mismatch, self._mismatch = self._mismatch, None
        while mismatch and not (self._release_wanted.is_set() or await self._library.is_due()):
            self._deliver(mismatch)
            await wait_event(MAX_PAUSE, self._release_wanted)

    async def _supervise(self, worker: WorkerProcess) -> WorkerEnd:
        self._responses = GpuResponses(self.config.reading.selector)
        await self._library.note_try()  # first, since a worker that fails at once would cancel it
        return await first_of(
            self._listen(worker),
            self._await_returned_gpu(),
            self._library.run(),
            self._await_release(),
        )

    async def _until_search_is_due(self, schedule: SearchSchedule) -> None:
        responses = self._responses
        while True:
            await asyncio.sleep(PROBE_PERIOD)
            while not responses.complete:  # noqa: ASYNC110 (only at first)
                await asyncio.sleep(PROBE_PERIOD / 16)
            lacking = responses.lacking(self.expected)
            if not (lacking or self._is_search_wanted):
                schedule.reset()
                continue
            if responses.indexes(*TIMING_OUT):  # NVML calls every GPU when it starts
                continue
            if await schedule.has_new_gpu() or self._is_search_wanted:
                schedule.reset(is_urgent=True)
            self._is_search_wanted = False
            if schedule.take_turn(time.monotonic(), were_all_read=lacking <= responses.read):
                return

    async def _await_returned_gpu(self) -> WorkerEnd:
        responses, schedule = self._responses, SearchSchedule(self._launcher.root, PROBE_PERIOD)
        await schedule.has_new_gpu()
        while True:
            await self._until_search_is_due(schedule)
            found = await self._probe_worker.probe(responses, START_LIMIT)
            now = time.monotonic()
            found -= {uuid for uuid, (due, _) in self._replaced_for.items() if now < due}
            if found - responses.answering:
                self._send(Recheck())
                await asyncio.sleep(RECHECK_TIMEOUT)
            if returned := found - responses.answering:
                for uuid in returned:
                    # Short at first: it may just be lost again while the new worker starts.
                    first = now, Backoff(PROBE_PERIOD, MAX_REPLACEMENT_PAUSE, factor=4)
                    _, backoff = self._replaced_for.get(uuid, first)
                    self._replaced_for[uuid] = (now + backoff.next(), backoff)
                log.info("a GPU has come back; starting a new worker, which can see it")
                return WorkerEnd.OUTDATED


async def _trace_from(worker: WorkerProcess) -> CallTrace:
    try:
        message = await worker.receive(START_LIMIT)
    except (OSError, WorkerGoneError):  # OSError includes TimeoutError
        return CallTrace(problem="its worker died, or did not answer")
    assert isinstance(message, CallTrace | Outage)
    return CallTrace(problem=message.reason) if isinstance(message, Outage) else message
