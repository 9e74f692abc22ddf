"""The agent's long-running tasks. An exception in one restarts it, and ends nothing else."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Awaitable, Callable, Iterator

from gpuwarden.base.backoff import Backoff
from gpuwarden.base.text import brief

log = logging.getLogger(__name__)

_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 8.0
# A restarted task counts as down until it has lasted this long, so that a scrape can see it.
RECOVERED_AFTER = 15.0
_LOG_PERIOD = 600.0


class Tasks(asyncio.TaskGroup):
    """A task group that keeps an exception from spreading, and knows whose it was."""

    def __init__(self) -> None:
        super().__init__()
        # Called whenever a task has failed or recovered.
        self.changed: Callable[[], None] = lambda: None
        # By task, its source and what went wrong.
        self._failures: dict[object, tuple[str, str]] = {}
        # By source, what went wrong in an isolated block, and until when that counts.
        self._recent: dict[str, tuple[str, float]] = {}
        self._failed_calls: set[tuple[str, str]] = set()
        self._quiet_until: dict[tuple[str, type], float] = {}

    def supervise(
        self,
        source: str,
        run: Callable[[], Awaitable[object]],
        on_failure: Callable[[str], None] = lambda _: None,
    ) -> None:
        """Run `run()` until it returns. After an exception `source` is down, and it starts again.

        `on_failure` is given the problem, to withdraw whatever the task kept fresh.
        """
        self.create_task(self._keep_running(source, run, on_failure), name=source)

    @contextlib.contextmanager
    def isolated(self, source: str, call: str) -> Iterator[None]:
        """Catch an exception of the block, after which `source` is down for a while."""
        try:
            yield
        except Exception as error:
            problem = self._report(source, error, "has failed")
            self._recent[source] = (problem, time.monotonic() + RECOVERED_AFTER)
            self._failed_calls.add((source, call))
        else:
            self._failed_calls.discard((source, call))

    def has_failed(self, source: str, call: str) -> bool:
        """Whether the last isolated block of that name raised an exception."""
        return (source, call) in self._failed_calls

    def failures(self) -> dict[str, str]:
        """Return the problem of each source that is down after an exception."""
        now = time.monotonic()
        recent = {source: problem for source, (problem, end) in self._recent.items() if end > now}
        return recent | dict(self._failures.values())

    def _report(self, source: str, error: BaseException, outcome: str) -> str:
        cause = error
        while isinstance(cause, BaseExceptionGroup):
            cause = cause.exceptions[0]
        if time.monotonic() > self._quiet_until.get((source, type(cause)), -math.inf):
            log.error("the task of %s %s", source, outcome, exc_info=error)
            self._quiet_until[source, type(cause)] = time.monotonic() + _LOG_PERIOD
        return f"its task has failed ({brief(repr(cause))}); see the log, and report it"

    async def _keep_running(
        self, source: str, run: Callable[[], Awaitable[object]], on_failure: Callable[[str], None]
    ) -> None:
        task, backoff = asyncio.current_task(), Backoff(_FIRST_PAUSE, _LONGEST_PAUSE)
        assert task
        while error := await self._attempt(task, run):
            if task not in self._failures:
                backoff.reset()
            problem = self._report(source, error, "has failed and is started again")
            self._failures[task] = (source, problem)
            try:
                on_failure(problem)
            except Exception:
                log.debug("cannot withdraw the values of %s", source, exc_info=True)
            self.changed()
            await asyncio.sleep(backoff.next())
        self._recover(task)

    async def _attempt(
        self, task: asyncio.Task[object], run: Callable[[], Awaitable[object]]
    ) -> BaseException | None:
        recovery = asyncio.get_running_loop().call_later(RECOVERED_AFTER, self._recover, task)
        try:
            # In a task of its own, since libraries cancel the current one to report their errors.
            await asyncio.ensure_future(run())
        except (Exception, asyncio.CancelledError) as error:
            if task.cancelling():
                raise asyncio.CancelledError from error
            return error
        finally:
            recovery.cancel()
        return None

    def _recover(self, task: object) -> None:
        if self._failures.pop(task, None):
            self.changed()
