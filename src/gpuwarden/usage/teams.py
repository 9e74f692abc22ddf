"""The counters of each team, which follow the records."""

from collections.abc import Iterable

from msgspec.structs import replace

from gpuwarden.model.owners import Labels
from gpuwarden.model.usage import TeamCounter, UsageRecord
from gpuwarden.usage.holding import Amounts

KEPT_FOR = 7 * 86_400.0
MAX_TEAMS = 1000
_TEAM_LABELS = ("user", "account", "partition", "namespace")


class Teams:
    """One counter for each team and GPU model, and past `MAX_TEAMS` one for all the others."""

    def __init__(self, stored: Iterable[TeamCounter] = ()) -> None:
        self._counters = {each.labels: each for each in stored}

    def counters(self) -> list[TeamCounter]:
        """Return the counters. A later bill replaces them, and does not change these."""
        return list(self._counters.values())

    def bill(self, record: UsageRecord, billed: Amounts, node_name: str, wall: float) -> Amounts:
        """Add what the record has beyond `billed`, and return what has now been billed.

        A counter cannot go back. So what a record loses, as to its scheduler's earlier end, is
        taken off the team's next use.
        """
        amounts = Amounts.of(record)
        if amounts == billed:
            return billed
        labels = self._labels_of(record, node_name)
        counter = self._counters.get(labels)
        counter = counter or TeamCounter(labels=labels, start=round(wall, 3), last_used=wall)
        totals, credit = {}, {}
        for name, new, old in zip(Amounts._fields, amounts, billed, strict=True):
            due, total = round(new - old - counter.credit.get(name, 0.0), 3), getattr(counter, name)
            if due < 0:
                credit[name] = -due
            elif due:
                totals[name] = round((total or 0.0) + due, 3)
        self._counters[labels] = replace(counter, last_used=wall, credit=credit, **totals)
        return amounts

    def expire(self, wall: float) -> None:
        self._counters = {
            labels: each
            for labels, each in self._counters.items()
            if wall - each.last_used < KEPT_FOR
        }

    def _labels_of(self, record: UsageRecord, node_name: str) -> Labels:
        owner, node = record.owner, ("node_name", node_name)
        kind = ("source", owner.get("source", "")), ("model", record.gpu.model)
        labels = (*kind, *((name, owner[name]) for name in _TEAM_LABELS if name in owner), node)
        if labels in self._counters or len(self._counters) < MAX_TEAMS:
            return labels
        return (*kind, ("overflow", "true"), node)
