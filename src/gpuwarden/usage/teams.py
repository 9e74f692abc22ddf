"""The counters of each team, which follow the records."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from msgspec.structs import asdict, replace

from gpuwarden.model.owners import Labels, is_billed
from gpuwarden.model.usage import TeamCounter, UsageRecord
from gpuwarden.usage.holding import Amounts, Holding

KEPT_FOR = 7 * 86_400.0
MAX_TEAMS = 1000
_TEAM = ("user", "account", "partition", "namespace")


class Teams:
    """One counter for each team and GPU model, and past `MAX_TEAMS` one for all the others."""

    def __init__(self, stored: Iterable[TeamCounter] = ()) -> None:
        self._counters = {each.labels: each for each in stored}

    def counters(self) -> list[TeamCounter]:
        """Return the counters. A later bill replaces them, and does not change these."""
        return list(self._counters.values())

    def bill(
        self, records: Iterable[tuple[Holding, UsageRecord]], node_name: str, wall: float
    ) -> None:
        """Add what each record has beyond what its holding has been billed."""
        growth: dict[tuple[str | None, ...], Amounts] = defaultdict(Amounts)
        for holding, record in records:
            amounts, source = Amounts.of(record), holding.subject[0]
            if amounts != holding.billed and is_billed(source):
                team = source, record.gpu.model, *map(record.owner.get, _TEAM)
                growth[team] = growth[team].plus_growth(holding.billed, amounts)
                holding.billed = amounts
        for team, amounts in growth.items():
            self._add(self._labels_of([each or "" for each in team], node_name), amounts, wall)

    def move_times(self, seconds: float) -> None:
        """Follow a step of the wall clock. A start time stays, since a new one means a new 0."""
        self._counters = {
            labels: replace(each, last_used=each.last_used + seconds)
            for labels, each in self._counters.items()
        }

    def expire(self, wall: float) -> None:
        self._counters = {
            labels: each
            for labels, each in self._counters.items()
            if wall - each.last_used < KEPT_FOR
        }

    def _add(self, labels: Labels, amounts: Amounts, wall: float) -> None:
        """Add to a counter. It cannot go back, so a loss is taken off the team's next use."""
        counter = self._counters.get(labels)
        counter = counter or TeamCounter(labels=labels, start=round(wall, 3), last_used=wall)
        totals: dict[str, Any] = {}
        credit = {}
        for name, amount in asdict(amounts).items():
            if (due := round(amount - counter.credit.get(name, 0.0), 3)) < 0:
                credit[name] = -due
            elif due:
                totals[name] = round((getattr(counter, name) or 0.0) + due, 3)
        self._counters[labels] = replace(counter, last_used=wall, credit=credit, **totals)

    def _labels_of(self, team: list[str], node_name: str) -> Labels:
        named = tuple(zip(("source", "model", *_TEAM), team, strict=True))
        node = ("node_name", node_name)
        labels = (*(each for each in named if each[1]), node)
        if labels in self._counters or len(self._counters) < MAX_TEAMS:
            return labels
        return (*named[:2], ("overflow", "true"), node)
