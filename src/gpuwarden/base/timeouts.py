"""Waits that give up quietly after a timeout, and polling with such a wait."""

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import NoReturn

# A caller that asks regularly may come a little late, and should not then cause a second poll.
_LATENESS = 0.05


@contextlib.asynccontextmanager
async def up_to(seconds: float) -> AsyncIterator[None]:
    """Leave the block after `seconds`, which may be infinite, without an error."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds if seconds < math.inf else None):
            yield


async def wait_event(seconds: float, event: asyncio.Event) -> None:
    """Return once the event is set, or after `seconds`."""
    async with up_to(seconds):
        await event.wait()


class Poller:
    """Polls a source again and again, and sooner when a caller needs a fresh result."""

    def __init__(self) -> None:
        self._began = -math.inf
        self._wanted = asyncio.Event()
        self._done = asyncio.Event()

    async def run(self, poll: Callable[[], Awaitable[float]]) -> NoReturn:
        """Call `poll` for ever. It returns the seconds until the next call."""
        while True:
            was_wanted = self._wanted.is_set()
            self._wanted.clear()
            began = time.monotonic()
            pause = await poll()
            self._began = began
            self._done.set()
            await wait_event(pause + _LATENESS if was_wanted else pause, self._wanted)

    async def confirm(self, moment: float, timeout: float) -> None:
        """Wait for a poll that began after `moment`, so that a job which had ended is gone."""
        async with up_to(timeout):
            while self._began < moment:
                if self._began > -math.inf:  # else the first is under way
                    self._wanted.set()
                self._done.clear()
                await self._done.wait()
