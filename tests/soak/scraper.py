"""Scrapes the agent, and has every answer judged."""

import asyncio
import time
from collections.abc import Callable
from typing import NoReturn

import aiohttp

from soak.allowance import Allowance
from soak.checks import Judge
from soak.fair_time import FairTime
from soak.page import BrokenPromiseError, Page
from soak.truth import Truth

PERIOD = 0.1
# Prometheus's default.
_TIMEOUT = aiohttp.ClientTimeout(total=10)


def session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(timeout=_TIMEOUT)


class Scraper:
    def __init__(self, url: str, truth: Truth, fair_time: FairTime) -> None:
        self.url, self.time, self.judge = url, fair_time, Judge(truth)
        self.scrapes = self.series = 0
        self.page = Page(b"")
        # Clients that scrape all at once in our stead, and who else wants to see each page.
        self.crowd: list[aiohttp.ClientSession] = []
        self.judged = asyncio.Event()
        self.listener: Callable[[Page, float], None] = lambda page, received: None
        self._truth = truth

    async def run(self) -> NoReturn:
        async with session() as client:
            while True:
                due = time.monotonic() + PERIOD
                await self._volley(self.crowd or [client])
                due = max(due, time.monotonic())
                await asyncio.sleep(due - time.monotonic())
                self.time.excuse(time.monotonic() - due)

    async def _volley(self, clients: list[aiohttp.ClientSession]) -> None:
        """Each distinct answer is judged once, by the last request that got it."""
        answers = await asyncio.gather(*(self._fetch(e, n) for n, e in enumerate(clients)))
        self.time.tick()
        spans: dict[bytes, tuple[float, float]] = {}
        for received, sent, body in sorted(answers):
            spans[body] = max(sent, spans.get(body, (sent,))[0]), received
        for body, (sent, received) in spans.items():
            self.page = self.page if body == self.page.body else Page(body)
            self.judge.judge(self.page, Allowance(self._truth, self.time, sent, received))
            self.listener(self.page, received)
        self.scrapes += len(answers)
        self.series += len(answers) * self.page.size
        self.judged.set()

    async def _fetch(self, client: aiohttp.ClientSession, turn: int) -> tuple[float, float, bytes]:
        headers = {"Accept-Encoding": "gzip" if (self.scrapes + turn) % 3 == 0 else "identity"}
        sent = time.monotonic()
        try:
            async with client.get(self.url, headers=headers, raise_for_status=True) as response:
                body = await response.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            raise BrokenPromiseError("a scrape failed", repr(error)) from None
        return time.monotonic(), sent, body
