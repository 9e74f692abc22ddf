"""Schedules the reading of every GPU, each against its own deadline."""

import contextlib
import math
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import NoReturn

from gpuwarden.base.gc_tuning import PeriodicGc
from gpuwarden.driver import protocol
from gpuwarden.driver.protocol import CHECK_PERIOD, READ_DEADLINE, Command, ReadConfig
from gpuwarden.driver.worker.any_event import AnyEvent
from gpuwarden.driver.worker.contact import paused_indexes
from gpuwarden.driver.worker.errors import DriverGoneError
from gpuwarden.driver.worker.gpu import GpuReader
from gpuwarden.driver.worker.thread_pool import ThreadPool, join_all, try_thread
from gpuwarden.driver.worker.xids import XidBuffer
from gpuwarden.model.devices import Status
from gpuwarden.model.sample import Events, GpuReport, Sample

# How long finished GPUs wait for a slow one, so that a cycle is normally a single sample.
_STRAGGLER_WAIT = 0.5
# A storm of XIDs is passed on in batches.
_EVENT_PACE = 0.2
_OVERDUE = f"no answer within {READ_DEADLINE:g} s"
_NO_THREAD = (
    "no thread could be started to read it; raise the limit on the agent's tasks, which is "
    "TasksMax or the pod's limit on PIDs"
)
# The driver keeps events until they are fetched.
EVENT_PERIOD = 1.0
_REGISTRATION_TIMEOUT = 0.1
# The least time between an extra reading and any other. Profiling needs a window of some length.
_READING_GAP = 0.25


# The result of a reading. None means that a mere check found the GPU alive.
_Outcome = GpuReport | Exception | None
_Done = deque[tuple["GpuTask", _Outcome]]


class GpuTask:
    """Makes one GPU's jobs for the thread pool, and keeps the deadline of its reading."""

    def __init__(self, reader: GpuReader, done: _Done) -> None:
        self.reader = reader
        self.busy = False
        # Infinite while idle, and once it has passed.
        self.deadline = math.inf
        # Whether its last reading, or the present one, has missed its deadline.
        self.is_overdue = False
        # When a thread took up the present reading. None while it waits for one.
        self.began_at: float | None = None
        # Whether it has changed hands since its last reading began, and when that one ended.
        self.is_wanted, self.ended_at = False, -math.inf
        self._is_full = True
        self._done = done

    def begin(self, full: bool, deadline: float) -> Callable[[], None]:
        """Return the job that reads the GPU or, unless `full`, only checks that it answers."""
        self.busy, self.deadline, self._is_full = True, deadline, full or self.is_overdue
        self.began_at = None
        self.is_wanted &= not self._is_full
        return self._read

    def postpone(self, deadline: float) -> None:
        """Extend a reading that waited for a thread. Only a full one marks the GPU up again."""
        self.deadline, self._is_full = deadline, True

    def silence(self) -> GpuReport:
        """Report that the reading is overdue, and since when the GPU has answered no call."""
        since = max(self.began_at or -math.inf, self.reader.contact.answered_at)
        status = Status.PAUSED if self.reader.contact.is_paused else Status.SILENT
        return GpuReport(self.reader.gpu, status, _OVERDUE, began=since)

    def begin_listening(self) -> Callable[[], None] | None:
        """Return the job that fetches the GPU's events, if there is one to run."""
        return None

    def _read(self) -> None:
        self.began_at = time.monotonic()
        try:
            self._done.append((self, self._ask()))
        except Exception as error:
            self._done.append((self, error))

    def _ask(self) -> GpuReport | None:
        return self.reader.read() if self._is_full else self.reader.check()


class ListeningGpuTask(GpuTask):
    """Also fetches the GPU's XID events, which a probe worker does not need."""

    def __init__(self, reader: GpuReader, done: _Done) -> None:
        super().__init__(reader, done)
        # Held from when a fetch of events is asked for until it has ended.
        self._listening = threading.Lock()
        self._has_logged_error = False

    def begin_listening(self) -> Callable[[], None] | None:
        return self._listen if self._listening.acquire(blocking=False) else None

    def _ask(self) -> GpuReport | None:
        report = super()._ask()
        if self.reader.xids.has_new_handle:
            # Register now, so that the first reading knows whether events come, but on another
            # thread, since that can hang. Without a thread, the next fetch registers.
            join_all([try_thread(self._fetch)], _REGISTRATION_TIMEOUT)
        return report

    def _listen(self) -> None:
        if not (self.reader.has_slices and try_thread(self._keep_waiting)):
            if self.reader.xids.may_have_events:
                self._fetch()
            self._listening.release()

    def _keep_waiting(self) -> None:
        """Fetch events as they come, since an XID's slice id may be reused a moment later."""
        while self.reader.has_slices:
            if not self._fetch(EVENT_PERIOD):
                time.sleep(EVENT_PERIOD)
        self._listening.release()

    def _fetch(self, wait: float = 0) -> bool:
        try:
            return self.reader.xids.fetch(wait)
        except Exception:  # a bug, which must not stop the readings
            if not self._has_logged_error:
                traceback.print_exc()
            self._has_logged_error = True
            return False


class Collector:
    """The NVML worker's main loop. It makes no NVML call itself, so the driver cannot block it."""

    def __init__(
        self,
        indexes: list[int],
        config: ReadConfig,
        send: Callable[[Sample | Events], None],
        new_task: type[GpuTask],
        any_event: AnyEvent | None = None,
    ) -> None:
        self._interval = config.interval
        self._send = send
        # Any thread may put the agent's commands here. None only wakes the collector.
        self.inbox: SimpleQueue[Command | XidBuffer | None] = SimpleQueue()
        self._done: _Done = deque()
        self._straggler_wait = min(_STRAGGLER_WAIT, config.interval / 2)
        # However slow each GPU is, the last reading begins within half of that.
        stuck_after = self._straggler_wait / 2 / max(1, len(indexes))
        self._pool = ThreadPool(self._wake_for_results, stuck_after)
        self._events: XidBuffer = XidBuffer(lambda: self.inbox.put(self._events))
        self._events_due, self._events_sent = math.inf, -math.inf
        self._tasks = [new_task(GpuReader(e, config, self._events), self._done) for e in indexes]
        self._any_event = any_event
        for task in self._tasks:
            task.reader.xids.any_event = any_event
        self._unsent: list[GpuReport] = []
        self._alive: list[int] = []
        self._send_by = math.inf
        self._is_pool_watched = False

    def configure(self, config: protocol.NvmlConfig) -> None:
        for task in self._tasks:
            task.reader.config = config.reading
            task.reader.with_processes |= config.reading.with_processes
            task.reader.follow_pauses(config, len(self._tasks))
            if task.reader.contact.is_paused:
                paused_indexes.add(task.reader.gpu.index)
            else:
                paused_indexes.discard(task.reader.gpu.index)

    def run(self) -> NoReturn:
        """Read the GPUs and send the samples, until that raises DriverGoneError."""
        try:
            self._loop()
        finally:
            self._send_events()

    def _loop(self) -> NoReturn:
        # A long interval is cut into ticks, on which the GPUs are only checked for life. Between
        # ticks, only their events are fetched.
        ticks_per_cycle = math.ceil(self._interval / CHECK_PERIOD)
        tick = self._interval / ticks_per_cycle
        fetches_per_tick = math.ceil(tick / EVENT_PERIOD)
        ticks, next_tick, next_fetch = 0, time.monotonic(), math.inf
        periodic_gc = PeriodicGc(next_tick)
        while True:
            now = time.monotonic()
            while self._done:
                self._finish(*self._done.popleft())
            if now >= next_tick:
                self._begin(now, self._tasks, full=ticks % ticks_per_cycle == 0)
                ticks += 1
                # After a stall, go on from now instead of catching up in a burst.
                next_tick = next_tick + tick if now - next_tick < tick / 4 else now + tick
                next_fetch = now + tick / fetches_per_tick
            elif now >= next_fetch:
                # Watching the pool costs a wake-up, so a fetch does without unless the pool lags.
                self._is_pool_watched |= self._pool.has_waiting
                self._pool.put(self._event_jobs())
                next_fetch = now + tick / fetches_per_tick
            wanted_at = self._read_wanted(now, next_tick + tick * (-ticks % ticks_per_cycle))
            self._is_pool_watched &= self._pool.has_waiting
            look_at = self._pool.grow_if_stuck() if self._is_pool_watched else math.inf
            self._report_overdue(now)
            if now >= self._events_due:
                self._send_events()
            self._send_if_due(now)
            periodic_gc.collect_if_due(now)
            wake = min(
                *(next_tick, next_fetch, self._send_by, self._events_due, look_at, wanted_at),
                *(task.deadline for task in self._tasks),
            )
            with contextlib.suppress(Empty):
                self._take(self.inbox.get(timeout=max(0.0, wake - time.monotonic())))

    def _begin(self, now: float, tasks: list[GpuTask], *, full: bool) -> None:
        # The agent needs to know whether an overdue reading is still stuck in the same call.
        self._unsent += [e.silence() for e in tasks if e.busy and e.deadline == math.inf]
        readings = [task.begin(full, now + READ_DEADLINE) for task in tasks if not task.busy]
        # Events come second, so that a sample mostly has the causes of what it shows.
        self._pool.put(readings + self._event_jobs())
        self._is_pool_watched = True
        self._send_by = min(self._send_by, now + self._straggler_wait)

    def _read_wanted(self, now: float, next_cycle: float) -> float:
        """Read the GPUs that have changed hands, unless a cycle is near. Return when to go on."""
        wanted = [task for task in self._tasks if task.is_wanted and not task.busy]
        if not wanted or next_cycle - now < 2 * _READING_GAP:
            return math.inf
        if due := [task for task in wanted if now >= task.ended_at + _READING_GAP]:
            self._begin(now, due, full=True)
        return min((e.ended_at + _READING_GAP for e in wanted if not e.busy), default=math.inf)

    def _event_jobs(self) -> list[Callable[[], None]]:
        jobs = [job for task in self._tasks if (job := task.begin_listening())]
        return [self._any_event.fetch, *jobs] if self._any_event else jobs

    def _wake_for_results(self) -> None:
        if self._done:
            self.inbox.put(None)

    def _take(self, message: Command | XidBuffer | None) -> None:
        match message:
            case XidBuffer():
                self._events_due = self._events_sent + _EVENT_PACE
            case protocol.Recheck():
                self._begin(time.monotonic(), self._tasks, full=False)
            case protocol.ReadNow(uuids):
                named = [e for e in self._tasks if e.reader.gpu.uuid in uuids and not e.busy]
                for task in named:
                    task.reader.wants_all = True
                if named:
                    self._begin(time.monotonic(), named, full=True)
            case protocol.ReadSoon(uuid):
                for task in self._tasks:
                    task.is_wanted |= task.reader.gpu.uuid == uuid
            case protocol.DropBaseline():
                for task in self._tasks:
                    task.reader.drop_baseline(message)
            case protocol.NvmlConfig():
                self.configure(message)

    def _finish(self, task: GpuTask, outcome: _Outcome) -> None:
        if isinstance(outcome, DriverGoneError):
            raise outcome
        overdue = task.deadline == math.inf
        task.busy, task.is_overdue, task.deadline = False, overdue, math.inf
        task.ended_at = time.monotonic()
        if isinstance(outcome, Exception):
            problem = f"a bug in gpuwarden, please report it: {outcome!r}"
            self._report(GpuReport(task.reader.gpu, Status.UNREADABLE, problem))
        elif overdue and not (outcome and outcome.status is Status.TIMED_OUT):
            self._report(task.silence())  # its values are old, and its errors may be the stall's
            task.reader.wants_all = True  # it may have had a new setup, which is sent only once
        elif outcome:
            self._report(outcome)
        else:
            self._alive.append(task.reader.gpu.index)
            self._send_soon()

    def _report_overdue(self, now: float) -> None:
        for task in (each for each in self._tasks if now >= each.deadline):
            # Time spent waiting for a thread says nothing against the GPU.
            if (began_at := task.began_at) is None:
                task.postpone(now + READ_DEADLINE)
                self._report(GpuReport(task.reader.gpu, Status.UNREADABLE, _NO_THREAD))
            elif now < began_at + READ_DEADLINE - _STRAGGLER_WAIT:
                task.postpone(began_at + READ_DEADLINE)
            else:
                task.is_overdue, task.deadline = True, math.inf
                self._report(task.silence())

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
        waiting = any(task.deadline < math.inf for task in self._tasks)
        if self._send_by < math.inf and (now >= self._send_by or not waiting):
            self._send_events()  # so that a cause is known no later than what it led to
            self._send(Sample(now, len(self._tasks), tuple(self._unsent), tuple(self._alive)))
            self._unsent, self._alive, self._send_by = [], [], math.inf
