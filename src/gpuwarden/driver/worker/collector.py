"""The worker's clock: has every GPU read, each against its own deadline."""

import math
import time
from collections import deque
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import NoReturn

from gpuwarden.base.gc_tuning import PeriodicGc
from gpuwarden.driver.protocol import (
    CHECK_PERIOD,
    READ_DEADLINE,
    Command,
    DropBaseline,
    ListProcesses,
    ReadConfig,
    ReadNow,
    Recheck,
)
from gpuwarden.driver.worker.errors import DriverGoneError
from gpuwarden.driver.worker.gpu import GpuReader
from gpuwarden.driver.worker.gpu_task import EVENT_PERIOD, Done, GpuTask
from gpuwarden.driver.worker.thread_pool import ThreadPool
from gpuwarden.driver.worker.xids import XidBuffer
from gpuwarden.model.devices import Status
from gpuwarden.model.sample import Events, GpuReport, Sample

# How long finished GPUs wait for a slow one, so that a cycle is normally a single sample.
_TIMEOUT = 0.5
# A storm of XIDs is passed on in batches.
_EVENT_PACE = 0.2
_NO_THREAD = (
    "no thread could be started to read it; raise the limit on the agent's tasks, which is "
    "TasksMax or the pod's limit on PIDs"
)


class _EventsWaiting:
    pass


# None only wakes the collector.
_Message = _EventsWaiting | Command | None


class Collector:
    """Makes no NVML call itself, so that nothing in the driver can stop it."""

    def __init__(
        self,
        indexes: list[int],
        config: ReadConfig,
        send: Callable[[Sample | Events], None],
        *,
        with_events: bool = True,
    ) -> None:
        self._interval = config.interval
        self._send = send
        self._inbox: SimpleQueue[_Message] = SimpleQueue()
        self._done: deque[Done] = deque()
        self._timeout = min(_TIMEOUT, config.interval / 2)
        # However slow each GPU is, the last reading begins within half of that.
        self._pool = ThreadPool(self._wake_for_results, self._timeout / 2 / max(1, len(indexes)))
        self._events = XidBuffer(lambda: self._inbox.put(_EventsWaiting()))
        self._events_due, self._events_sent = math.inf, -math.inf
        self._lanes = [
            GpuTask(GpuReader(each, config, self._events), self._done, with_events=with_events)
            for each in indexes
        ]
        self._unsent: list[GpuReport] = []
        self._alive: list[int] = []
        self._send_by = math.inf
        self._is_crew_watched = False

    def submit(self, command: Command) -> None:
        self._inbox.put(command)

    def list_processes(self) -> None:
        """Add each device's processes to its readings from now on."""
        for lane in self._lanes:
            lane.reader.with_processes = True

    def run(self) -> NoReturn:
        """Raises DriverGoneError."""
        try:
            self._keep_time()
        finally:
            self._send_events()

    def _keep_time(self) -> NoReturn:
        # A long interval is cut into ticks, on which the GPUs are only checked for life, and those
        # into beats, on which only their events are fetched.
        ticks_per_cycle = math.ceil(self._interval / CHECK_PERIOD)
        tick = self._interval / ticks_per_cycle
        beats_per_tick = math.ceil(tick / EVENT_PERIOD)
        ticks, next_tick, next_beat = 0, time.monotonic(), math.inf
        periodic_gc = PeriodicGc(next_tick)
        while True:
            now = time.monotonic()
            while self._done:
                self._finish(*self._done.popleft())
            if now >= next_tick:
                self._begin(now, self._lanes, full=ticks % ticks_per_cycle == 0)
                ticks += 1
                # After a stall, go on from now instead of catching up in a burst.
                next_tick = next_tick + tick if now - next_tick < tick / 4 else now + tick
                next_beat = now + tick / beats_per_tick
            elif now >= next_beat:
                # Watching the crew costs a waking, so a mere beat does without unless it lags.
                self._is_crew_watched |= self._pool.has_waiting
                self._pool.put(self._listenings())
                next_beat = now + tick / beats_per_tick
            self._is_crew_watched &= self._pool.has_waiting
            look_at = self._pool.grow_if_stuck() if self._is_crew_watched else math.inf
            self._declare_hangs(now)
            if now >= self._events_due:
                self._send_events()
            self._send_if_due(now)
            periodic_gc.collect_if_due(now)
            wake = min(
                *(next_tick, next_beat, self._send_by, self._events_due, look_at),
                *(lane.deadline for lane in self._lanes),
            )
            try:
                self._take(self._inbox.get(timeout=max(0.0, wake - time.monotonic())))
            except Empty:
                continue

    def _begin(self, now: float, lanes: list[GpuTask], *, full: bool) -> None:
        readings = [lane.begin(full, now + READ_DEADLINE) for lane in lanes if not lane.busy]
        # Events come second, so that a sample mostly has the causes of what it shows.
        self._pool.put(readings + self._listenings())
        self._is_crew_watched = True
        self._send_by = min(self._send_by, now + self._timeout)

    def _listenings(self) -> list[Callable[[], None]]:
        return [task for lane in self._lanes if (task := lane.begin_listening())]

    def _wake_for_results(self) -> None:
        if self._done:
            self._inbox.put(None)

    def _take(self, event: _Message) -> None:
        if isinstance(event, _EventsWaiting):
            self._events_due = self._events_sent + _EVENT_PACE
        elif isinstance(event, Recheck):
            self._begin(time.monotonic(), self._lanes, full=False)
        elif isinstance(event, ReadNow):
            named = [e for e in self._lanes if e.reader.gpu.uuid in event.gpu_uuids and not e.busy]
            for lane in named:
                lane.reader.wants_all = True
            if named:
                self._begin(time.monotonic(), named, full=True)
        elif isinstance(event, DropBaseline):
            for lane in self._lanes:
                lane.reader.drop_baseline(event)
        elif isinstance(event, ReadConfig):
            for lane in self._lanes:
                lane.reader.config = event
        elif isinstance(event, ListProcesses):
            self.list_processes()

    def _finish(self, lane: GpuTask, outcome: GpuReport | Exception | None) -> None:
        if isinstance(outcome, DriverGoneError):
            raise outcome
        overdue = lane.deadline == math.inf
        lane.busy, lane.hung, lane.deadline = False, overdue, math.inf
        if isinstance(outcome, Exception):
            problem = f"a bug in gpuwarden, please report it: {outcome!r}"
            self._report(GpuReport(lane.reader.gpu, Status.UNREADABLE, problem))
        elif outcome and overdue:
            self._report(self._hang_report(lane))  # some of its values are as old as the hang
        elif outcome:
            self._report(outcome)
        elif not overdue:
            self._alive.append(lane.reader.gpu.index)
            self._send_soon()

    def _declare_hangs(self, now: float) -> None:
        for lane in (each for each in self._lanes if now >= each.deadline):
            # Time spent waiting for a thread says nothing against the GPU.
            if (began_at := lane.began_at) is None:
                lane.postpone(now + READ_DEADLINE)
                self._report(GpuReport(lane.reader.gpu, Status.UNREADABLE, _NO_THREAD))
            elif now < began_at + READ_DEADLINE - _TIMEOUT:
                lane.postpone(began_at + READ_DEADLINE)
            else:
                lane.hung, lane.deadline = True, math.inf
                self._report(self._hang_report(lane))

    def _hang_report(self, lane: GpuTask) -> GpuReport:
        problem = f"no answer within {READ_DEADLINE:g} s"
        return GpuReport(lane.reader.gpu, Status.HUNG, problem)

    def _report(self, report: GpuReport) -> None:
        self._unsent.append(report)
        self._send_soon()

    def _send_soon(self) -> None:
        if self._send_by == math.inf:  # a straggler, whose cycle has already gone out
            self._send_by = time.monotonic()

    def _send_events(self) -> None:
        events, self._events_due = self._events.take(), math.inf
        if events.xids or events.watching:
            self._events_sent = time.monotonic()
            self._send(events)

    def _send_if_due(self, now: float) -> None:
        waiting = any(lane.deadline < math.inf for lane in self._lanes)
        if self._send_by < math.inf and (now >= self._send_by or not waiting):
            self._send_events()  # so that a cause is known no later than what it led to
            self._send(Sample(now, len(self._lanes), tuple(self._unsent), tuple(self._alive)))
            self._unsent, self._alive, self._send_by = [], [], math.inf
