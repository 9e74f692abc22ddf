"""Many scrapers and idle connections, which must not delay a cycle."""

import asyncio
import itertools
import pickle
import sys
from asyncio.subprocess import PIPE

from soak import burst_clients, limits
from soak.checks.node import monotonic
from soak.checks.view import READ_AT
from soak.node import URL, Node
from soak.page import CheckError, Page
from soak.scraper import Scraper


async def scrape_burst(node: Node, scraper: Scraper, seconds: float) -> str:
    """Scrape a node at rest with many clients, and return the figures. Raises CheckError."""
    arguments = URL, node.authority.certificate, str(seconds)
    clients = await asyncio.create_subprocess_exec(
        sys.executable, "-m", burst_clients.__name__, *arguments, stdout=PIPE, stderr=PIPE
    )
    output, error = await clients.communicate()
    if clients.returncode:
        raise CheckError("a scrape of the burst failed", error.decode())
    result: burst_clients.Result = pickle.loads(output)
    scrapes, bodies = result
    # For each reading of GPU 0, when it was first served. The bodies are in that order.
    served: dict[float, float] = {}
    for body, spans in bodies.items():
        scraper.check_earlier(page := Page(body), *max(spans))
        served.setdefault(page.of_gpu(0)[READ_AT][0].value, spans[0][1])
        await asyncio.sleep(0)  # for the stand-ins

    # The first reading is from before the last handshake.
    offset = node.truth.clock_offset.now
    lags = [(monotonic(stamp - offset), at) for stamp, at in sorted(served.items())[1:]]
    gaps = list(itertools.pairwise(read for read, _ in lags))
    if not gaps:
        raise CheckError("no cycle ended during the burst of scrapes", scrapes, sorted(served))
    (gap, run_gap), (lag, run_lag) = (
        (max(b - a for a, b in times), max(node.time.between(*each) for each in times))
        for times in (gaps, lags)
    )
    figures = (
        f"{scrapes} scrapes over {len(gaps)} cycles; readings at most {gap:.3f} s apart, and seen "
        f"within {lag:.3f} s ({run_gap:.3f} s and {run_lag:.3f} s without waits for a CPU)"
    )
    # Half an interval late, or not served by the time of the next one.
    if run_gap > 1.5 * limits.INTERVAL or run_lag > limits.INTERVAL:
        raise CheckError("the burst of scrapes delayed a cycle", figures)
    return figures
