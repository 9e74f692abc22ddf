"""Compares each scrape with the truth."""

from soak import limits
from soak.checks import fences, health, node, owners, records, values
from soak.checks.counters import Counters
from soak.checks.teams import Teams
from soak.checks.view import View
from soak.delays import CheckCounts, Delays
from soak.node import Node
from soak.page import Page
from soak.truth import Fault

# A run in which one of these never applied has proven too little.
SCRAPE_CHECKS = (
    *(*values.CHECKS, *owners.CHECKS, *health.CHECKS, *fences.CHECKS, *node.CHECKS),
    *(*Counters.CHECKS, *Teams.CHECKS),
)
CHECKS = (*SCRAPE_CHECKS, *records.CHECKS)


class Checker:
    def __init__(self, soaked: Node) -> None:
        self.checks = CheckCounts()
        self._node, self._truth = soaked, soaked.truth
        self._counters = Counters(self.checks)
        self._teams = Teams(self.checks, len(soaked.truth.gpus))
        self._values = values.Values(self.checks)
        self._owners = owners.Owners(self.checks, soaked.truth)

    def check(self, page: Page, delays: Delays) -> None:
        """Check a scrape, and compare its counters with the last one's. Raises CheckError."""
        self._teams.check(page, delays)
        if delays.periods(0, Fault.NO_AGENT):
            self._counters.forget_agent()
        if views := self.check_alone(page, delays):
            self._counters.check(page, views, delays)

    def check_alone(self, page: Page, delays: Delays) -> list[View]:
        """Check a scrape by itself, and return its GPUs. Raises CheckError."""
        health.check_node(page, self.checks)
        gpus = self._truth.gpus
        # An agent that is starting, or whose cycle has stood still, may serve no device.
        if len(page.gpus) < len(gpus) and (
            delays.periods(0, Fault.NO_AGENT)
            or delays.periods(limits.VALUE, Fault.AGENT_FREEZE)
            or delays.uncounted(limits.VALUE) + limits.VALUE >= limits.PAGE_LIFETIME
        ):
            return []
        views = [View(gpu, page.gpus[gpu.index], delays) for gpu in gpus]
        node.check(page, views, self._truth, delays, self.checks)
        for view in views:
            self._values.check(view)
            self._owners.check(view)
            health.check(view, self.checks)
        fences.check(self._node, views, delays, self.checks)
        return views
