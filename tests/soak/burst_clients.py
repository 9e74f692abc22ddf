"""python -m soak.burst_clients URL CA_FILE SECONDS: many scrapers and idle connections.

It is a process of its own, so that its work does not delay the stand-ins of the schedulers.
Once all are connected, it scrapes for that long, and then writes a pickled `Result`.
"""

import asyncio
import contextlib
import itertools
import pickle
import socket
import ssl
import sys
import time
from urllib.parse import urlsplit

import aiohttp

from soak import limits

# So that a short burst on a slow machine still sees several readings.
_LEAST_ROUNDS = 10

# The times of a request and of its answer.
Span = tuple[float, float]
# The number of scrapes, and each distinct body with the spans in which it came.
Result = tuple[int, dict[bytes, list[Span]]]


async def _scrape(url: str, tls: ssl.SSLContext, seconds: float) -> Result:
    spans: dict[bytes, list[Span]] = {}
    turns, loop, address = itertools.count(), asyncio.get_running_loop(), urlsplit(url)

    async def fetch(client: aiohttp.ClientSession) -> None:
        headers = {"Accept-Encoding": "identity" if next(turns) % 3 else "gzip"}
        sent = time.monotonic()
        async with client.get(url, headers=headers, ssl=tls, raise_for_status=True) as response:
            body = await response.read()
        spans.setdefault(body, []).append((sent, time.monotonic()))

    async with contextlib.AsyncExitStack() as stack:
        timeout = aiohttp.ClientTimeout(total=limits.SCRAPE_TIMEOUT)
        clients = [
            await stack.enter_async_context(aiohttp.ClientSession(timeout=timeout))
            for _ in range(limits.SCRAPERS)
        ]
        for _ in range(limits.IDLE_CONNECTIONS):
            idle = stack.enter_context(socket.socket())
            idle.setblocking(False)
            await loop.sock_connect(idle, (address.hostname, address.port))
        await asyncio.gather(*map(fetch, clients))
        spans.clear()
        end, rounds = time.monotonic() + seconds, itertools.count()
        while next(rounds) < _LEAST_ROUNDS or time.monotonic() < end:
            await asyncio.sleep(limits.BURST_PAUSE)
            await asyncio.gather(*map(fetch, clients))
    return next(turns), spans


if __name__ == "__main__":
    _tls = ssl.create_default_context(cafile=sys.argv[2])
    pickle.dump(asyncio.run(_scrape(sys.argv[1], _tls, float(sys.argv[3]))), sys.stdout.buffer)
