"""Supervises the worker that reads NVML, and finds GPUs that only a new worker can see.

NVML attaches GPUs when it starts, so a GPU that has come back may need a new worker. Replacing
the worker on the off chance would cost the healthy GPUs a profiling window each time. So a
short-lived probe worker, which profiles nothing, first shows whether that would help.
"""

import asyncio
import logging
import time
from typing import Any

from msgspec.structs import replace

from gpuwarden.base.backoff import Backoff
from gpuwarden.base.timeouts import wait_event
from gpuwarden.driver.library_watch import LibraryWatch
from gpuwarden.driver.process import START_LIMIT, Launcher, WorkerGoneError, WorkerProcess
from gpuwarden.driver.protocol import NvmlConfig, ProbeConfig, ReadConfig, Recheck, TraceConfig
from gpuwarden.driver.supervisor import MAX_PAUSE, RELEASED, Supervisor, WorkerEnd, first_of
from gpuwarden.model import catalogue
from gpuwarden.model.devices import Gpu, Status
from gpuwarden.model.sample import CallTrace, GpuReport, Outage, Sample
from gpuwarden.model.selector import Selector
from gpuwarden.model.units import NVML_DROPS

log = logging.getLogger(__name__)

PROBE_PERIOD = 4.0
RECHECK_TIMEOUT = 1.0
# The longest pause between replacements of the worker for a GPU that never answers the new one.
MAX_REPLACEMENT_PAUSE = 300.0
_TRACE_INTERVAL = 0.5
_TIMING_OUT = (Status.TIMED_OUT, Status.PAUSED)


class GpuResponses:
    """Tracks which of the watched GPUs answer one worker."""

    def __init__(self, selector: Selector) -> None:
        self._selector = selector
        self._latest: dict[int, GpuReport] = {}
        self._count: int | None = None

    def note(self, sample: Sample) -> None:
        self._latest.update((report.gpu.index, report) for report in sample.reports)
        self._count = sample.gpu_count

    @property
    def is_empty(self) -> bool:
        return self._count is None

    @property
    def complete(self) -> bool:
        return len(self._latest) == self._count

    @property
    def down(self) -> frozenset[int]:
        return self.indexes(Status.LOST, Status.AWAITING_RESET, Status.UNREADABLE)

    def lacks_any(self, expected: set[str]) -> bool:
        """Whether a GPU that should answer is down or unlisted. A nameless one may be any."""
        down = {self._latest[index].gpu.uuid for index in self.down}
        return bool(down & {"", *expected} or expected - self.reported)

    def has_checked_all_down_in(self, other: "GpuResponses") -> bool:
        """Whether each GPU that is down there has a report here, under the same numbering."""
        return self._count == other._count and other.down <= self._latest.keys()

    @property
    def answering(self) -> set[str]:
        return {each.gpu.uuid for each in self._watched() if each.status is Status.UP}

    @property
    def reported(self) -> set[str]:
        return {each.gpu.uuid for each in self._latest.values()}

    def indexes(self, *statuses: Status) -> frozenset[int]:
        return frozenset(each.gpu.index for each in self._watched() if each.status in statuses)

    def _watched(self) -> list[GpuReport]:
        return [each for each in self._latest.values() if self._selector.concerns(each.gpu)]


class ProbeWorker:
    """Starts a second worker to see which GPUs answer a new NVML session."""

    def __init__(self, launcher: Launcher, reading: ReadConfig) -> None:
        # It needs real readings: a lost GPU may still give its identity, from the driver's memory.
        fields = tuple(name for name in reading.fields if not catalogue.FIELDS[name].is_profiled)
        self._launcher, self._reading = launcher, replace(reading, fields=fields)
        self._last: WorkerProcess | None = None

    @property
    def is_running(self) -> bool:
        return self._last is not None and not self._last.is_gone()

    async def probe(self, running: GpuResponses, timeout: float) -> set[str]:
        """Return the UUIDs that answer, or none while the last probe worker is still stuck."""
        if self.is_running:
            return set()
        responses = GpuResponses(self._reading.selector)
        config = ProbeConfig(self._reading, running.indexes(Status.SILENT, *_TIMING_OUT))
        try:
            with self._launcher.start(config) as self._last:
                # A GPU that has begun to hang would delay the result, so do not wait for all.
                while not (responses.complete or responses.has_checked_all_down_in(running)):
                    message = await self._last.receive(timeout)
                    if not isinstance(message, Sample):
                        break
                    responses.note(message)
        except (OSError, WorkerGoneError):  # OSError includes TimeoutError
            return set()
        finally:
            if self._last:
                await self._last.wait_until_gone(1)
        return responses.answering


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
        return await first_of(
            self._listen(worker),
            self._await_returned_gpu(),
            self._library.run(),
            self._await_release(),
        )

    async def _await_returned_gpu(self) -> WorkerEnd:
        responses = self._responses
        while True:
            await asyncio.sleep(PROBE_PERIOD)
            while not responses.complete:  # noqa: ASYNC110 (only at first)
                await asyncio.sleep(PROBE_PERIOD / 16)
            if not (self._is_search_wanted or responses.lacks_any(self.expected)):
                continue
            if responses.indexes(*_TIMING_OUT):  # NVML calls every GPU when it starts
                continue
            self._is_search_wanted = False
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
