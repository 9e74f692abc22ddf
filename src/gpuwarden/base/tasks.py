"""The agent's long-running tasks. An exception in one restarts it, and ends nothing else."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable, Iterable

from msgspec.structs import replace

from gpuwarden.base.text import brief
from gpuwarden.model.snapshot import SourceStatus

log = logging.getLogger(__name__)

_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 8.0
# A restarted task counts as down until it has lasted this long, so that a scrape can see it.
RECOVERED_AFTER = 15.0
_LOG_PERIOD = 600.0


class Tasks(asyncio.TaskGroup):
    """A task group whose supervised tasks outlive their own exceptions."""

    def __init__(self) -> None:
        super().__init__()
        # Called whenever a task has failed or recovered.
        self.changed: Callable[[], None] = lambda: None
        # By task, its source and what went wrong.
        self._failures: dict[object, tuple[str, str]] = {}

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

    def with_failures(self, statuses: Iterable[SourceStatus]) -> tuple[SourceStatus, ...]:
        """Mark the sources of failed tasks as down, and add those that have no status."""
        found = {each.name: each for each in statuses}
        for name, problem in self._failures.values():
            last = found.get(name) or SourceStatus(name, False, problem, None)
            found[name] = replace(last, up=False, problem=problem, declined=False)
        return tuple(found.values())

    async def _keep_running(
        self, source: str, run: Callable[[], Awaitable[object]], on_failure: Callable[[str], None]
    ) -> None:
        task, pause = asyncio.current_task(), 0.0
        quiet_until: dict[type, float] = {}
        assert task
        while error := await self._attempt(task, run):
            pause = min(2 * pause, _LONGEST_PAUSE) if task in self._failures else _FIRST_PAUSE
            cause = _first_cause(error)
            if time.monotonic() > quiet_until.get(type(cause), -math.inf):
                log.error("the task of %s has failed and is started again", source, exc_info=error)
                quiet_until[type(cause)] = time.monotonic() + _LOG_PERIOD
            problem = f"its task has failed ({brief(repr(cause))}); see the log, and report it"
            self._failures[task] = (source, problem)
            try:
                on_failure(problem)
            except Exception:
                log.debug("cannot withdraw the values of %s", source, exc_info=True)
            self.changed()
            await asyncio.sleep(pause)
        self._recover(task)

    async def _attempt(
        self, task: asyncio.Task[object], run: Callable[[], Awaitable[object]]
    ) -> BaseException | None:
        recovery = asyncio.get_running_loop().call_later(RECOVERED_AFTER, self._recover, task)
        try:
            # In a task of its own, since libraries cancel the current one to report their errors.
            await asyncio.create_task(_awaited(run))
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


async def _awaited(run: Callable[[], Awaitable[object]]) -> None:
    await run()


def _first_cause(error: BaseException) -> BaseException:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error
