"""Scrapes the agent, and has every response checked."""

import asyncio
import math
import time
from typing import NoReturn

import aiohttp

from soak import limits
from soak.checks import Checker
from soak.delays import Delays
from soak.node import URL, Node
from soak.page import CheckError, Page
from soak.truth import Fault


class Scraper:
    def __init__(self, node: Node) -> None:
        self.time, self.checker = node.time, Checker(node)
        # When the last request was sent whose answer had every GPU.
        self.complete_at = -math.inf
        self.scrapes = self.series = 0
        self.page = Page(b"")
        self._truth, self._tls = node.truth, node.authority.client()

    async def run(self) -> NoReturn:
        timeout = aiohttp.ClientTimeout(total=limits.SCRAPE_TIMEOUT)
        connector = aiohttp.TCPConnector(ssl=self._tls)
        async with aiohttp.ClientSession(connector=connector, timeout=timeout) as client:
            while True:
                due = time.monotonic() + limits.SCRAPE_PERIOD
                await self._scrape(client)
                due = max(due, time.monotonic())
                await asyncio.sleep(due - time.monotonic())
                self.time.add_lateness(time.monotonic() - due)

    def check_earlier(self, page: Page, sent: float, received: float) -> None:
        """Check a page that another client got while the node was at rest."""
        self.checker.check_alone(page, Delays(self._truth, self.time, sent, received))

    async def _scrape(self, client: aiohttp.ClientSession) -> None:
        headers = {"Accept-Encoding": "identity" if self.scrapes % 3 else "gzip"}
        sent, body, failure = time.monotonic(), b"", None
        try:
            async with client.get(URL, headers=headers, raise_for_status=True) as response:
                body = await response.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            failure = repr(error)
        received = time.monotonic()
        self.time.tick()
        delays = Delays(self._truth, self.time, sent, received)
        if failure:
            if delays.periods(0, Fault.NO_AGENT, Fault.AGENT_FREEZE):
                return
            raise CheckError("a scrape failed", failure)
        self.page = self.page if body == self.page.body else Page(body)
        self.checker.check(self.page, delays)
        if len(self.page.gpus) == len(self._truth.gpus):
            self.complete_at = sent
        self.scrapes += 1
        self.series += self.page.size
