"""Many scrapers and idle connections, which must not delay a cycle."""

import asyncio
import contextlib
import itertools
import socket
from urllib.parse import urlsplit

from soak import promises
from soak.checks.node import monotonic
from soak.page import BrokenPromiseError, Page
from soak.scraper import Scraper, session

_STAMP = "gpuwarden_device_read_timestamp_seconds"


async def crowd(scraper: Scraper, clock_offset: int, seconds: float) -> str:
    """For a node at rest. Returns the figures; raises BrokenPromiseError."""
    # For each reading of GPU 0, when it was first served.
    served: dict[float, float] = {}

    def note(page: Page, received: float) -> None:
        served.setdefault(page.gpus[0][None][_STAMP][0].value, received)

    address, before = urlsplit(scraper.url), scraper.scrapes
    async with contextlib.AsyncExitStack() as stack:
        for _ in range(promises.IDLE_CONNECTIONS):
            idle = stack.enter_context(socket.socket())
            idle.setblocking(False)
            await asyncio.get_running_loop().sock_connect(idle, (address.hostname, address.port))
        clients = [await stack.enter_async_context(session()) for _ in range(promises.SCRAPERS)]
        scraper.crowd, scraper.listener = clients, note
        await asyncio.sleep(seconds)
        scraper.crowd, scraper.listener = [], lambda page, received: None
        scraper.judged.clear()
        await scraper.judged.wait()  # the last volley may still be out

    read = [monotonic(stamp - clock_offset) for stamp in served]
    gaps = list(itertools.pairwise(read))
    lags = list(zip(read, served.values(), strict=True))[1:]
    if not gaps:
        raise BrokenPromiseError("no cycle ended during the crowd")
    (gap, fair_gap), (lag, fair_lag) = (
        (max(b - a for a, b in spans), max(scraper.time.between(*each) for each in spans))
        for spans in (gaps, lags)
    )
    figures = (
        f"{scraper.scrapes - before} scrapes over {len(gaps)} cycles; readings at most "
        f"{gap:.3f} s apart, and seen within {lag:.3f} s"
    )
    # Half an interval late, or not served by the time of the next one.
    if fair_gap > 1.5 * promises.INTERVAL or fair_lag > promises.INTERVAL:
        raise BrokenPromiseError("the crowd delayed a cycle", figures)
    return figures
