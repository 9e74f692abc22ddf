"""The worker's clock: reads every GPU on a thread of its own, each against its own deadline."""

import math
import threading
import time
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import NamedTuple, NoReturn

from gpuwarden.driver.protocol import (
    CHECK_PERIOD,
    READ_DEADLINE,
    Command,
    DropBaseline,
    ListProcesses,
    Plan,
    ReadNow,
    Recheck,
)
from gpuwarden.driver.worker.errors import DriverGoneError
from gpuwarden.driver.worker.gpu import GpuReader
from gpuwarden.driver.worker.xids import XidBuffer
from gpuwarden.model.devices import Status
from gpuwarden.model.sample import Events, GpuReport, Sample

# How long finished GPUs wait for a slow one, so that a cycle is normally a single sample.
_PATIENCE = 0.5
# A storm of XIDs is passed on in batches.
_EVENT_PACE = 0.2

_Task = Callable[[], GpuReport | None]


class _Done(NamedTuple):
    lane: "_Lane"
    outcome: GpuReport | Exception | None


class _EventsWaiting:
    pass


_Mail = _Done | _EventsWaiting | Command


class _Lane:
    def __init__(self, reader: GpuReader, inbox: SimpleQueue[_Mail]) -> None:
        self.reader = reader
        self.busy = False
        # Infinite while idle, and once it has passed.
        self.deadline = math.inf
        self.hung = False
        self._tasks: SimpleQueue[_Task] = SimpleQueue()
        self._inbox = inbox
        threading.Thread(target=self._work, daemon=True).start()

    def begin(self, full: bool, deadline: float) -> None:
        self.busy, self.deadline = True, deadline
        self._tasks.put(self.reader.read if full or self.hung else self.reader.check)

    def _work(self) -> None:
        while True:
            task = self._tasks.get()
            try:
                self._inbox.put(_Done(self, task()))
            except Exception as error:
                self._inbox.put(_Done(self, error))


class Collector:
    """Makes no NVML call itself, so that nothing in the driver can stop it."""

    def __init__(self, indexes: list[int], plan: Plan, send: Callable[[Sample | Events], None]):
        self._plan = plan
        self._send = send
        self._inbox: SimpleQueue[_Mail] = SimpleQueue()
        self._events = XidBuffer(lambda: self._inbox.put(_EventsWaiting()))
        self._events_due, self._events_sent = math.inf, -math.inf
        self._lanes = [_Lane(GpuReader(each, plan, self._events), self._inbox) for each in indexes]
        self._unsent: list[GpuReport] = []
        self._alive: list[int] = []
        self._send_by = math.inf

    def submit(self, command: Command) -> None:
        self._inbox.put(command)

    def run(self) -> NoReturn:
        """Raises DriverGoneError."""
        watchers = [lane.reader.xids for lane in self._lanes if self._plan.with_events]
        try:
            for watcher in watchers:
                watcher.start()
            self._keep_time()
        finally:
            for watcher in watchers:
                watcher.stop(patience=0)
            self._send_events()

    def _keep_time(self) -> NoReturn:
        # A long interval is cut into ticks, on which the GPUs are only checked for life.
        ticks_per_cycle = math.ceil(self._plan.interval / CHECK_PERIOD)
        tick = self._plan.interval / ticks_per_cycle
        ticks, next_tick = 0, time.monotonic()
        while True:
            now = time.monotonic()
            if now >= next_tick:
                self._begin(now, full=ticks % ticks_per_cycle == 0)
                ticks += 1
                # After a stall, go on from now instead of catching up in a burst.
                next_tick = next_tick + tick if now - next_tick < tick / 4 else now + tick
            self._declare_hangs(now)
            if now >= self._events_due:
                self._send_events()
            self._send_if_due(now)
            wake = min(
                next_tick, self._send_by, self._events_due, *(lane.deadline for lane in self._lanes)
            )
            try:
                self._take(self._inbox.get(timeout=max(0.0, wake - time.monotonic())))
            except Empty:
                continue

    def _begin(self, now: float, full: bool) -> None:
        for lane in self._lanes:
            if not lane.busy:
                lane.begin(full, now + READ_DEADLINE)
        self._send_by = min(self._send_by, now + min(_PATIENCE, self._plan.interval / 2))

    def _take(self, event: _Mail) -> None:
        if isinstance(event, _EventsWaiting):
            self._events_due = self._events_sent + _EVENT_PACE
        elif isinstance(event, Recheck):
            self._begin(time.monotonic(), full=False)
        elif isinstance(event, ReadNow):
            for lane in self._lanes:
                if lane.reader.gpu.uuid in event.gpu_uuids and not lane.busy:
                    lane.reader.wants_all = True
                    lane.begin(True, time.monotonic() + READ_DEADLINE)
        elif isinstance(event, DropBaseline):
            for lane in self._lanes:
                lane.reader.drop_baseline(event)
        elif isinstance(event, Plan):
            for lane in self._lanes:
                lane.reader.plan = event
        elif isinstance(event, ListProcesses):
            for lane in self._lanes:
                lane.reader.with_processes = True
        else:
            self._finish(*event)

    def _finish(self, lane: _Lane, outcome: GpuReport | Exception | None) -> None:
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
        for lane in self._lanes:
            if now >= lane.deadline:
                lane.hung, lane.deadline = True, math.inf
                self._report(self._hang_report(lane))

    def _hang_report(self, lane: _Lane) -> GpuReport:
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
