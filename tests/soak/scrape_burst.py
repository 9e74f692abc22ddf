"""Many scrapers and idle connections, which must not delay a cycle."""

import asyncio
import contextlib
import itertools
import socket
from urllib.parse import urlsplit

from soak import limits
from soak.checks.node import monotonic
from soak.page import CheckError, Page
from soak.scraper import Scraper, session

_STAMP = "gpuwarden_device_read_timestamp_seconds"


async def scrape_burst(scraper: Scraper, clock_offset: int, seconds: float) -> str:
    """Scrape a node at rest with many clients, and return the figures. Raises CheckError."""
    # For each reading of GPU 0, when it was first served.
    served: dict[float, float] = {}

    def note(page: Page, received: float) -> None:
        served.setdefault(page.gpus[0][None][_STAMP][0].value, received)

    address, before = urlsplit(scraper.url), scraper.scrapes
    async with contextlib.AsyncExitStack() as stack:
        for _ in range(limits.IDLE_CONNECTIONS):
            idle = stack.enter_context(socket.socket())
            idle.setblocking(False)
            await asyncio.get_running_loop().sock_connect(idle, (address.hostname, address.port))
        clients = [await stack.enter_async_context(session()) for _ in range(limits.SCRAPERS)]
        scraper.burst_clients, scraper.listener = clients, note
        await asyncio.sleep(seconds)
        scraper.burst_clients, scraper.listener = [], lambda page, received: None
        scraper.checked.clear()
        await scraper.checked.wait()  # the last round of scrapes may still be running

    read = [monotonic(stamp - clock_offset) for stamp in served]
    gaps = list(itertools.pairwise(read))
    lags = list(zip(read, served.values(), strict=True))[1:]
    if not gaps:
        raise CheckError("no cycle ended during the burst of scrapes")
    (gap, run_gap), (lag, run_lag) = (
        (max(b - a for a, b in spans), max(scraper.time.between(*each) for each in spans))
        for spans in (gaps, lags)
    )
    figures = (
        f"{scraper.scrapes - before} scrapes over {len(gaps)} cycles; readings at most "
        f"{gap:.3f} s apart, and seen within {lag:.3f} s"
    )
    # Half an interval late, or not served by the time of the next one.
    if run_gap > 1.5 * limits.INTERVAL or run_lag > limits.INTERVAL:
        raise CheckError("the burst of scrapes delayed a cycle", figures)
    return figures
