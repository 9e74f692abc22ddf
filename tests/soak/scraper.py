"""Scrapes the agent, and has every response checked."""

import asyncio
import time
from collections.abc import Callable
from typing import NoReturn

import aiohttp

from soak.checks import Checker
from soak.delays import Delays
from soak.page import CheckError, Page
from soak.run_clock import RunClock
from soak.truth import Truth

PERIOD = 0.1
# Prometheus's default.
_TIMEOUT = aiohttp.ClientTimeout(total=10)


def session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(timeout=_TIMEOUT)


class Scraper:
    def __init__(self, url: str, truth: Truth, run_clock: RunClock) -> None:
        self.url, self.time, self.checker = url, run_clock, Checker(truth)
        self.scrapes = self.series = 0
        self.page = Page(b"")
        # During a burst, these clients scrape at once, and the listener gets each page.
        self.burst_clients: list[aiohttp.ClientSession] = []
        self.checked = asyncio.Event()
        self.listener: Callable[[Page, float], None] = lambda page, received: None
        self._truth = truth

    async def run(self) -> NoReturn:
        async with session() as client:
            while True:
                due = time.monotonic() + PERIOD
                await self._scrape_with(self.burst_clients or [client])
                due = max(due, time.monotonic())
                await asyncio.sleep(due - time.monotonic())
                self.time.add_lateness(time.monotonic() - due)

    async def _scrape_with(self, clients: list[aiohttp.ClientSession]) -> None:
        """Scrape with all clients, and check each distinct body against its last request."""
        answers = await asyncio.gather(*(self._fetch(e, n) for n, e in enumerate(clients)))
        self.time.tick()
        spans: dict[bytes, tuple[float, float]] = {}
        for received, sent, body in sorted(answers):
            spans[body] = max(sent, spans.get(body, (sent,))[0]), received
        for body, (sent, received) in spans.items():
            self.page = self.page if body == self.page.body else Page(body)
            self.checker.check(self.page, Delays(self._truth, self.time, sent, received))
            self.listener(self.page, received)
        self.scrapes += len(answers)
        self.series += len(answers) * self.page.size
        self.checked.set()

    async def _fetch(self, client: aiohttp.ClientSession, turn: int) -> tuple[float, float, bytes]:
        headers = {"Accept-Encoding": "gzip" if (self.scrapes + turn) % 3 == 0 else "identity"}
        sent = time.monotonic()
        try:
            async with client.get(self.url, headers=headers, raise_for_status=True) as response:
                body = await response.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            raise CheckError("a scrape failed", repr(error)) from None
        return time.monotonic(), sent, body
