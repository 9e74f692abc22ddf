"""One run: all events, then a warm-up and the search for leaks in one agent, and the report."""

import asyncio
import json
import re
import time
from collections.abc import Iterator
from pathlib import Path

from rigs.agent import TIMEOUT
from soak import limits
from soak.checks import CHECKS, SCRAPE_CHECKS, fences, health, teams, values
from soak.checks import node as node_checks
from soak.checks.records import Records
from soak.checks.view import UP
from soak.events import KINDS, PER_SECOND, WITH_ONE_AGENT, WITH_ONE_WORKER, Events
from soak.node import Node
from soak.page import CheckError, Page, Sample, Samples
from soak.resources import Usage, least_usage
from soak.scrape_burst import scrape_burst
from soak.scraper import Scraper

MIN_EVENTS = 400
_LEAST_STRETCH = 200
# The agent frees closed connections every 30 s.
_SETTLING = 35.0
_EVENTS_SHOWN = 40
_MAX_EXTRA_ROUNDS = 60
# The checks that apply only during one kind of fault.
_NEEDED_FAULTS = {
    values.DOWN: "loss",
    values.NO_VALUES: "loss",
    node_checks.DISK: "full_disk",
    health.UNHEALTHY: "fatal_xid",
    fences.WITHDRAWN: "fatal_xid",
    fences.FENCED: "fatal_xid",
    fences.RESET_WAITS: "auto_reset",
}
# These let the owners and the layouts settle.
_QUIET = [each for each in KINDS if each.name in ("xid", "load_change", "pod_start")]
_CRASH = re.compile(r".*(Traceback|a bug in gpuwarden|worker [0-9]+ printed).*")


class Run:
    def __init__(self, node: Node, events: Events, scraper: Scraper, count: int) -> None:
        self._node, self._events, self._scraper, self._count = node, events, scraper, count
        # An idle connection is ended after 10 s.
        self._burst_seconds = min(count / 250, 8)

    async def play(self) -> None:
        events = self._events
        await events.faults.start_agent()
        # The first agent bills no time from before its start, and Slurm rounds a start down.
        await asyncio.sleep(1)
        events.populate()
        await events.faults.until(self._is_billing, "the teams' counters do not appear")
        events.pending = [each for each in KINDS if each not in WITH_ONE_AGENT]
        await events.play(self._count * 2 // 5)
        await events.finish()
        # From here on the agent stays. It meets every kind of event before it is measured.
        events.pending = list(WITH_ONE_AGENT)
        await events.play(self._count // 10, WITH_ONE_AGENT)
        await events.finish()
        # The last workers get as warm as those at the end will be.
        await events.play(self._count // 20, WITH_ONE_WORKER)
        baseline = await self._rest("after warm-up")
        records = self._ended_records()
        last_stretch = max(self._count // 4, _LEAST_STRETCH)
        await events.play(self._count - events.counts.total() - last_stretch, WITH_ONE_AGENT)
        # A worker's own leak would go with each replacement.
        await events.play(last_stretch, WITH_ONE_WORKER)
        await self._check_leaks(baseline, records)
        await self._apply_unused_checks()
        fences.expect_no_other_reset(self._node, self._scraper.checker.checks)
        await self._check_usage()
        for agent in self._node.agents:
            if crash := _CRASH.search(agent.log):
                raise CheckError("the agent's log shows a crash", crash[0])

    async def _check_leaks(self, baseline: Usage, earlier_records: int) -> None:
        usage = await self._rest("at the end")
        remembered = (self._ended_records() - earlier_records) * limits.RECORD_MEMORY
        most = baseline._replace(memory=baseline.memory + remembered + limits.MEMORY_GROWTH)
        began = time.monotonic()
        while _exceeds(usage, most) and self._node.time.after(began, _SETTLING) > time.monotonic():
            usage = Usage(*map(min, usage, await self._usage(0.5)))
        growth = (usage.memory - baseline.memory) / 2**20
        print(f"Memory grew by {growth:.2f} MiB, {remembered / 2**20:.2f} of it for ended records")
        if _exceeds(usage, most):
            raise CheckError("the agent is not back at its baseline", baseline, usage)

    def _ended_records(self) -> int:
        return self._node.agent.log.count(" usage record ")

    def _is_billing(self) -> bool:
        return any(name.startswith(teams.PREFIX) for name in self._scraper.page.node)

    async def _apply_unused_checks(self) -> None:
        """On a busy machine, a short run can be over before every check has had its turn."""
        events = self._events
        for _ in range(_MAX_EXTRA_ROUNDS):
            if not (unused := self._unused()):
                break
            events.note(f"unused: {unused}")
            kinds = {_NEEDED_FAULTS.get(each) for each in unused}
            events.pending = [each for each in KINDS if each.name in kinds]
            await events.play(3, _QUIET)
            await self._node.time.sleep(1)
        await events.finish()
        if unused := self._unused():
            raise CheckError("these checks never applied; run more events", *unused)

    def _unused(self) -> list[str]:
        return [each for each in SCRAPE_CHECKS if not self._scraper.checker.checks[each]]

    async def _check_usage(self) -> None:
        node, began = self._node, time.monotonic()
        self._events.end_all_owners()
        records = [{"is_running": True}]
        while any(each["is_running"] for each in records):
            if node.time.between(began, time.monotonic()) > TIMEOUT:
                raise CheckError("a record does not end", *(e for e in records if e["is_running"]))
            await node.time.sleep(limits.NEW_OWNER)
            status, output = await node.command("usage", "--json")
            if status or not output.startswith("{"):
                raise CheckError("the usage command failed", output[:2000])
            records = json.loads(output)["records"]
        (node.folder / "usage.json").write_text(output)
        await node.time.sleep(limits.NEW_OWNER)
        checker = Records(node.truth, node.time, self._scraper.checker.checks)
        print(f"Usage records: {checker.check(records, self._scraper.page)}")

    async def _rest(self, when: str) -> Usage:
        await self._events.finish()
        self._events.leave_one_pod()
        self._events.note("at rest")
        # Until every GPU has answered for a while, and no probe is running.
        began, calm = time.monotonic(), 0
        while calm < 3:
            await asyncio.sleep(limits.INTERVAL)
            is_alone = sorted(self._node.workers().values()) == [False, True]
            calm = calm + 1 if is_alone and _all_up(self._scraper.page) else 0
            if self._node.time.between(began, time.monotonic()) > TIMEOUT:
                raise CheckError("the agent does not come to rest")
        await self._events.faults.until(lambda: not any(self._node.fences), "a fence stays")
        self._scraper.checker.checks[fences.NOT_DRAINED] += 1
        figures = await scrape_burst(self._node, self._scraper, self._burst_seconds)
        print(f"Burst of scrapes {when}: {figures}")
        usage = await self._usage(max(0.5, self._burst_seconds / 2))
        print(f"Resources {when}: {usage}", flush=True)
        return usage

    async def _usage(self, seconds: float) -> Usage:
        """Measure the usage, without what depends on the present layouts."""
        self._node.preload.trim_heaps()
        usage = await least_usage(seconds)
        # Each GPU with MIG has a thread for XIDs.
        threads, files = self._node.truth.partitioned, self._node.kubelet.plugin_sockets()
        return usage._replace(threads=usage.threads - threads, files=usage.files - files)


async def soak(folder: Path, seed: int, count: int) -> bool:
    """Run the soak test, print its report, and return whether it passed."""
    began, node = time.monotonic(), Node(folder)
    # A run that stalls must end too.
    limit = 3 * count / PER_SECOND + 15 * TIMEOUT
    failures: tuple[BaseException, ...] = ()
    events = Events(node, scraper := Scraper(node), seed)
    async with node.running():
        try:
            async with asyncio.timeout(limit), asyncio.TaskGroup() as events.tasks:
                watching = events.tasks.create_task(scraper.run())
                await Run(node, events, scraper, count).play()
                watching.cancel()
        except* (CheckError, TimeoutError) as group:
            failures = group.exceptions
    print(f"Seed {seed}: {events.counts.total()} events in {time.monotonic() - began:.0f} s")
    print("  " + ", ".join(f"{name} {times}" for name, times in events.counts.most_common()))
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


def _all_up(page: Page) -> bool:
    return all(each[None].value(UP) == 1 for each in page.gpus.values())


def _exceeds(usage: Usage, most: Usage) -> bool:
    has_more = any(now > limit for now, limit in zip(usage[:3], most[:3], strict=True))
    return has_more or usage.memory >= most.memory


def _lines(evidence: object) -> Iterator[str]:
    if isinstance(evidence, Sample):
        yield evidence.line
    elif isinstance(evidence, Samples):
        yield from _lines(list(evidence.values()))
    elif isinstance(evidence, list):
        yield from dict.fromkeys(line for each in evidence for line in _lines(each))
    else:
        yield str(evidence)
