"""Runs file I/O off the event loop, since it can block for good on a sick disk or mount."""

import asyncio
import contextlib
import errno
import math
import threading
import weakref
from collections.abc import Callable
from concurrent import futures
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any, TypeVar

from gpuwarden.base.timeouts import wait_event

_Result = TypeVar("_Result")


async def in_thread(work: Callable[[], _Result], seconds: float = math.inf) -> _Result:
    """Run `work` in a thread of its own. A stuck thread does not block the agent's exit.

    Raises what `work` raises, TimeoutError after `seconds`, or OSError if no thread can start.
    """
    return await result_of(start_thread(work), seconds)


def start_thread(work: Callable[[], _Result]) -> futures.Future[_Result]:
    """Start `work` in a thread. If none can start, the future holds an OSError."""
    outcome: futures.Future[_Result] = futures.Future()
    outcome.set_running_or_notify_cancel()
    try:
        threading.Thread(target=_call, args=(work, outcome), daemon=True).start()
    except RuntimeError:
        outcome.set_exception(OSError(errno.ENOMEM, "no thread can be started"))
    return outcome


def _call(work: Callable[[], _Result], outcome: futures.Future[_Result]) -> None:
    try:
        outcome.set_result(work())
    except Exception as error:
        outcome.set_exception(error)


async def result_of(outcome: futures.Future[_Result], seconds: float) -> _Result:
    """Wait for a thread's result. A result that has arrived wins over the timeout."""
    loop, done = asyncio.get_running_loop(), asyncio.Event()

    def wake(_: object) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(done.set)

    outcome.add_done_callback(wake)
    await wait_event(seconds, done)
    if not outcome.done():
        raise TimeoutError(errno.ETIMEDOUT, f"no answer within {seconds:g} s")
    return outcome.result()


class ReusedThread:
    """Runs frequent, short calls in one thread, since starting one costs more than they do.

    A ThreadPoolExecutor would block the agent's exit while a call is stuck.
    """

    def __init__(self) -> None:
        self._calls: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._has_thread = False
        weakref.finalize(self, self._calls.put, None)

    async def run(self, work: Callable[[], _Result]) -> _Result:
        """Run `work` in turn. Raises what it raises, or OSError if the thread cannot start."""
        if not self._has_thread:
            if (thread := start_thread(partial(_run_calls, self._calls))).done():
                thread.result()
            self._has_thread = True
        outcome: futures.Future[_Result] = futures.Future()
        self._calls.put(partial(_call, work, outcome))
        return await result_of(outcome, math.inf)


def _run_calls(calls: SimpleQueue[Callable[[], None] | None]) -> None:
    while call := calls.get():
        call()
        del call  # it would keep its ReusedThread alive, and so this thread


class SerialIO:
    """Runs the calls on one file in order, so that a late write never overtakes a newer one.

    While a call is overdue the others fail at once, so a stall costs only one wait.
    """

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._last: futures.Future[Any] = futures.Future()
        self._last.set_result(None)
        self._overdue: TimeoutError | None = None

    @property
    def is_idle(self) -> bool:
        return self._last.done()

    @property
    def is_stalled(self) -> bool:
        return self._overdue is not None and not self.is_idle

    async def run(self, work: Callable[[], _Result]) -> _Result:
        """Run `work` in turn, raising as `in_thread` does. It may take effect after a timeout."""
        if self._overdue and self.is_stalled:
            raise TimeoutError(*self._overdue.args)
        self._overdue = None
        try:
            return await result_of(self.submit(work), self._timeout)
        except TimeoutError as error:
            self._overdue = error
            raise

    def submit(self, work: Callable[[], _Result]) -> futures.Future[_Result]:
        """Queue `work` without waiting for it, even behind a stalled call."""
        earlier = self._last
        awaited = [earlier]

        def in_turn() -> _Result:
            # Popped, or each failure's traceback would keep all earlier ones alive.
            futures.wait([awaited.pop()])
            return work()

        outcome = start_thread(in_turn)
        if earlier.done() or not outcome.done():  # else its thread did not start
            self._last = outcome
        return outcome


def explain_file_fault(path: Path, error: OSError) -> str:
    """Explain a call that hung in its thread, or for which no thread could start."""
    if isinstance(error, TimeoutError):
        return f"examining {path} hangs; check its file system"
    return (
        f"cannot examine {path}: {error.strerror or error}; check the agent's limits on memory "
        "and processes"
    )


def is_file_fault(error: OSError) -> bool:
    """Whether the error says nothing about the file itself."""
    return isinstance(error, TimeoutError) or error.errno == errno.ENOMEM
