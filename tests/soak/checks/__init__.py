"""Compares each scrape with the truth."""

from soak.checks import health, node, owners, values
from soak.checks.counters import Counters
from soak.checks.view import View
from soak.delays import CheckCounts, Delays
from soak.page import Page
from soak.truth import Truth

# A run in which one of these never applied has proven too little.
CHECKS = (*values.CHECKS, *owners.CHECKS, *health.CHECKS, *node.CHECKS, *Counters.CHECKS)


class Checker:
    def __init__(self, truth: Truth) -> None:
        self.checks = CheckCounts()
        self._truth = truth
        self._counters = Counters(self.checks)
        self._values = values.Values(self.checks)

    def check(self, page: Page, delays: Delays) -> None:
        """Run every check on one scrape. Raises CheckError."""
        views = [View(gpu, page.gpus[gpu.index], delays) for gpu in self._truth.gpus]
        node.check(page, views, self._truth, delays, self.checks)
        for view in views:
            self._values.check(view)
            owners.check(view, self.checks)
            health.check(view, self.checks)
        self._counters.check(page, views, delays)
