"""Runs calls into the driver on as few threads as keep them from waiting for each other.

One thread for each GPU would cost three times the CPU time, since each call hands over the GIL.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from queue import SimpleQueue


def try_thread(work: Callable[..., object], *args: object) -> threading.Thread | None:
    """Start a daemon thread. Returns None if the limit on tasks allows no more."""
    thread = threading.Thread(target=work, args=args, daemon=True)
    try:
        thread.start()
    except RuntimeError:
        return None
    return thread


def join_all(threads: Iterable[threading.Thread | None], timeout: float) -> None:
    """Wait for the threads to end, for `timeout` seconds in all."""
    deadline = time.monotonic() + timeout
    for thread in filter(None, threads):
        thread.join(max(0.0, deadline - time.monotonic()))


class ThreadPool:
    """Runs tasks, which must not raise. Calls `on_idle` whenever a thread finds none left."""

    def __init__(self, on_idle: Callable[[], None], timeout: float) -> None:
        self._on_idle = on_idle
        self._timeout = timeout
        # When a task was last taken, or a thread was called for one.
        self._moved_at = 0.0
        self._tasks: deque[Callable[[], None]] = deque()
        self._wake_ups: SimpleQueue[None] = SimpleQueue()
        self._lock = threading.Lock()
        # One thread stays when there is nothing to do.
        self._has_standby = False

    @property
    def has_waiting(self) -> bool:
        return bool(self._tasks)

    def put(self, tasks: Iterable[Callable[[], None]]) -> None:
        """Queue tasks. One thread that is not stuck runs them in turn."""
        self._tasks.extend(tasks)
        if self._tasks:
            self._wake()

    def grow_if_stuck(self) -> float:
        """Add a thread if the queue has stood still for too long. Returns when to look again."""
        if self._tasks and time.monotonic() >= self._moved_at + self._timeout:
            self._wake()
        return self._moved_at + self._timeout

    def _wake(self) -> None:
        self._moved_at = time.monotonic()
        with self._lock:
            had_standby, self._has_standby = self._has_standby, False
        if had_standby:
            self._wake_ups.put(None)
        else:
            # Without a new thread the tasks stay queued, for a busy one or for the next try.
            try_thread(self._work)

    def _work(self) -> None:
        while True:
            while task := self._next():
                self._moved_at = time.monotonic()
                task()
            with self._lock:
                is_spare, self._has_standby = self._has_standby, True
            self._on_idle()
            if is_spare:
                return
            self._wake_ups.get()

    def _next(self) -> Callable[[], None] | None:
        try:
            return self._tasks.popleft()
        except IndexError:
            return None
