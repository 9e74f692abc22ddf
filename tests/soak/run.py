"""One run: a warm-up, the baseline, all events, a stretch with a single worker, and the report."""

import asyncio
import contextlib
import re
import time
from collections.abc import Iterator
from pathlib import Path

import aiohttp

from rigs.agent import TIMEOUT
from soak import limits
from soak.checks import CHECKS
from soak.checks.view import UP
from soak.events import KINDS, PER_SECOND, WITH_ONE_WORKER, WITHOUT_FAULTS, Events
from soak.node import Node
from soak.page import CheckError, Page, Sample, Samples
from soak.resources import Usage, least_usage
from soak.scrape_burst import scrape_burst
from soak.scraper import Scraper, session
from soak.truth import Fault

MIN_EVENTS = 400
_EVENTS_SHOWN = 40
_MAX_EXTRA_ROUNDS = 30
_CRASH = re.compile(r".*(Traceback|a bug in gpuwarden|worker [0-9]+ printed).*")


class Run:
    def __init__(self, node: Node, events: Events, scraper: Scraper, count: int) -> None:
        self._node, self._events, self._scraper, self._count = node, events, scraper, count
        # An idle connection is ended after 10 s.
        self._burst_seconds = min(count / 250, 8)

    async def play(self) -> None:
        events = self._events
        await events.play(self._count // 5)
        baseline = await self._rest("after warm-up")
        last_stretch = max(self._count // 4, MIN_EVENTS // 2)
        await events.play(self._count - events.counts.total() - last_stretch)
        # A worker's own leak would go with each replacement.
        await events.play(last_stretch, WITH_ONE_WORKER)
        usage, deadline = await self._rest("at the end"), time.monotonic() + TIMEOUT / 4
        while _exceeds(usage, baseline) and time.monotonic() < deadline:
            usage = await self._usage(0.5)
        growth = usage.memory - baseline.memory
        print(f"Memory grew by {growth / 2**20:.2f} MiB")
        if _exceeds(usage, baseline):
            raise CheckError("the agent is not back at its baseline", baseline, usage)
        # On a busy machine, a short run can be over before every check has had its turn.
        if self._unused():
            events.pending = [each for each in KINDS if each.name in ("loss", "full_disk")]
        for _ in range(_MAX_EXTRA_ROUNDS):
            if self._unused():
                await events.play(5, WITHOUT_FAULTS)
                await self._node.time.sleep(1)
        await events.finish()
        if crash := _CRASH.search(self._node.agent.log):
            raise CheckError("the agent's log shows a crash", crash[0])
        if unused := self._unused():
            raise CheckError("these checks never applied; run more events", *unused)

    def _unused(self) -> list[str]:
        return [each for each in CHECKS if not self._scraper.checker.checks[each]]

    async def _rest(self, when: str) -> Usage:
        await self._events.finish()
        self._events.note("at rest")
        # Until every GPU has answered for a while, and no probe is running.
        began, calm = time.monotonic(), 0
        while calm < 3:
            await asyncio.sleep(limits.INTERVAL)
            is_alone = len(self._node.agent.children()) == 1
            calm = calm + 1 if is_alone and _all_up(self._scraper.page) else 0
            if time.monotonic() > began + TIMEOUT:
                raise CheckError("the agent does not come to rest")
        offset = self._node.truth.clock_offset.now
        figures = await scrape_burst(self._scraper, offset, self._burst_seconds)
        print(f"Burst of scrapes {when}: {figures}")
        usage = await self._usage(max(0.5, self._burst_seconds / 2))
        print(f"Usage {when}: {usage}", flush=True)
        return usage

    async def _usage(self, seconds: float) -> Usage:
        """Measure the usage without the XID thread of each GPU on which MIG is on right now."""
        usage = await least_usage(seconds)
        return usage._replace(threads=usage.threads - self._node.truth.partitioned)


async def soak(folder: Path, seed: int, count: int) -> bool:
    """Run the soak test, print its report, and return whether it passed."""
    began, node, scraper = time.monotonic(), Node(folder), None
    # A run that stalls must end too.
    limit = 3 * count / PER_SECOND + 6 * TIMEOUT
    failures: tuple[BaseException, ...] = ()
    events = Events(node, seed)
    events.populate()
    async with node.running():
        try:
            async with asyncio.timeout(limit), asyncio.TaskGroup() as events.tasks:
                scraper = Scraper(await _started(node), node.truth, node.time)
                watching = events.tasks.create_task(scraper.run())
                await Run(node, events, scraper, count).play()
                watching.cancel()
        except* (CheckError, TimeoutError) as group:
            failures = group.exceptions
    print(f"Seed {seed}: {events.counts.total()} events in {time.monotonic() - began:.0f} s")
    print("  " + ", ".join(f"{name} {times}" for name, times in events.counts.most_common()))
    if scraper:
        print(f"{scraper.scrapes} scrapes with {scraper.series} series, and these comparisons:")
        print(*(f"{scraper.checker.checks[each]:10} {each}" for each in CHECKS), sep="\n")
        print(f"Waiting for a CPU stopped the clock for {1 - scraper.time.share:.0%} of the time")
        (folder / "page.prom").write_bytes(scraper.page.body)
    (folder / "events.log").write_text("\n".join(events.log) + "\n")
    if failures:
        print("The last events:", *events.log[-_EVENTS_SHOWN:], sep="\n")
        what, *evidence = failures[0].args or (f"the run took over {limit:.0f} s",)
        print(f"FAILED with seed {seed}: {what}", *_lines(evidence), sep="\n  ")
    else:
        print("PASSED")
    return not failures


async def _started(node: Node) -> str:
    """Wait until the agent serves every GPU, and return its URL."""
    with node.truth.fault_period(Fault.NO_WORKER):
        url = await asyncio.to_thread(lambda: f"{node.agent.url}/metrics")
        async with asyncio.timeout(TIMEOUT), session() as client:
            while True:
                with contextlib.suppress(aiohttp.ClientError):
                    async with client.get(url) as response:
                        page = Page(await response.read())
                    if len(page.gpus) == len(node.truth.gpus) and _all_up(page):
                        return url
                await asyncio.sleep(0.1)


def _all_up(page: Page) -> bool:
    return all(each[None].value(UP) == 1 for each in page.gpus.values())


def _exceeds(usage: Usage, baseline: Usage) -> bool:
    has_more = any(now > then for now, then in zip(usage[:3], baseline[:3], strict=True))
    return has_more or usage.memory - baseline.memory >= limits.MEMORY_GROWTH


def _lines(evidence: object) -> Iterator[str]:
    if isinstance(evidence, Sample):
        yield evidence.line
    elif isinstance(evidence, Samples):
        yield from _lines(list(evidence.values()))
    elif isinstance(evidence, list):
        yield from dict.fromkeys(line for each in evidence for line in _lines(each))
    else:
        yield str(evidence)
