"""The time as repairs see it."""

import asyncio
import contextlib
import time


class Clock:
    """The real clock. A test passes a subclass, so that it need not wait."""

    def now(self) -> float:
        """Return the monotonic time, which is for durations."""
        return time.monotonic()

    def wall(self) -> float:
        """Return the wall time, which is for moments that outlast the agent."""
        return time.time()

    def timeout(self, seconds: float) -> contextlib.AbstractAsyncContextManager[object]:
        """Raise TimeoutError if the `async with` block takes longer than `seconds`."""
        return asyncio.timeout(seconds)

    async def sleep(self, seconds: float, until: asyncio.Event | None = None) -> None:
        """Pause for `seconds`, or less if `until` is set."""
        with contextlib.suppress(TimeoutError):
            async with self.timeout(seconds):
                await (until or asyncio.Event()).wait()
