"""Waits for an event with a timeout."""

import asyncio
import contextlib
import math


async def wait_event(seconds: float, event: asyncio.Event) -> None:
    """Return once the event is set, or after `seconds`, which may be infinite."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds if seconds < math.inf else None):
            await event.wait()
