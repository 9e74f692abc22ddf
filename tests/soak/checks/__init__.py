"""Compares each scrape with the truth."""

from soak.allowance import Allowance, Tally
from soak.checks import health, node, owners, values
from soak.checks.counters import Counters
from soak.checks.view import View
from soak.page import Page
from soak.truth import Truth

# A run in which one of these never applied has proven too little.
CHECKS = (*values.CHECKS, *owners.CHECKS, *health.CHECKS, *node.CHECKS, *Counters.CHECKS)


class Judge:
    def __init__(self, truth: Truth) -> None:
        self.tally = Tally()
        self._truth = truth
        self._counters = Counters(self.tally)
        self._values = values.Values(self.tally)

    def judge(self, page: Page, allowance: Allowance) -> None:
        """Raises BrokenPromiseError."""
        views = [View(gpu, page.gpus[gpu.index], allowance) for gpu in self._truth.gpus]
        node.check(page, views, self._truth, allowance, self.tally)
        for view in views:
            self._values.check(view)
            owners.check(view, self.tally)
            health.check(view, self.tally)
        self._counters.check(page, views, allowance)
