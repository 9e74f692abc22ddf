"""What all faults need: the node, its latest page, and ways to wait."""

import asyncio
import time
from collections.abc import Callable
from random import Random

from rigs.agent import TIMEOUT
from soak.node import Node
from soak.page import CheckError
from soak.scraper import Scraper
from soak.truth import Fault
from soak.workload import Workload


class BaseFaults:
    def __init__(
        self,
        node: Node,
        scraper: Scraper,
        workload: Workload,
        random: Random,
        note: Callable[[str], None],
    ) -> None:
        self._node, self._truth, self._workload = node, node.truth, workload
        self._scraper, self._checks = scraper, scraper.checker.checks
        self._random, self._note = random, note
        self.is_cut_short = False

    async def _wait_out(self, seconds: float) -> None:
        began = time.monotonic()
        while self._is_lasting(began, seconds):  # noqa: ASYNC110 (running time has no events)
            await asyncio.sleep(0.05)

    async def until(self, condition: Callable[[], object], failure: str) -> None:
        """Wait for something that has no documented deadline. Raises CheckError."""
        began = time.monotonic()
        while not condition():
            if self._node.time.between(began, time.monotonic()) > TIMEOUT:
                raise CheckError(failure)
            await asyncio.sleep(0.1)

    def _is_lasting(self, began: float, seconds: float) -> bool:
        return not self.is_cut_short and self._node.time.between(began, time.monotonic()) < seconds

    def _was(self, since: float, *faults: Fault) -> bool:
        """Whether the agent has had one of these faults since then, or was recovering from it."""
        after = self._node.time.after
        periods = self._truth.periods
        return any(e.fault in faults and after(e.ended, e.recovery) >= since for e in periods)

    def _postpone_recoveries(self, since: float, *faults: Fault) -> None:
        """Let the recoveries from these faults start again, if they were not over by then."""
        now = time.monotonic()
        for each in self._truth.periods:
            if each.fault in faults and self._node.time.after(each.ended, each.recovery) >= since:
                each.ended = max(each.ended, now)
