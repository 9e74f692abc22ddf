"""The pace of a source that is read from local files."""

import asyncio
import contextlib
import math
import time
from collections.abc import Awaitable, Callable
from typing import NoReturn

from gpuwarden.base.timeouts import wait_event


class Poller:
    def __init__(self) -> None:
        self._began = -math.inf
        self._wanted = asyncio.Event()
        self._done = asyncio.Event()

    async def run(self, look: Callable[[], Awaitable[float]]) -> NoReturn:
        """`look` returns how long to pause."""
        while True:
            self._wanted.clear()
            began = time.monotonic()
            pause = await look()
            self._began = began
            self._done.set()
            await wait_event(pause, self._wanted)

    async def confirm(self, moment: float, timeout: float) -> None:
        """Wait for a look that began after `moment`, so that a job which had ended is gone."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while self._began < moment:
                    if self._began > -math.inf:  # else the first is under way
                        self._wanted.set()
                    self._done.clear()
                    await self._done.wait()
