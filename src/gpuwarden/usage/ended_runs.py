"""Remembers which runs have been counted to their end, so that none is counted twice."""

import math
from collections.abc import Iterable

from msgspec import Struct

from gpuwarden.model.usage import UnixTime
from gpuwarden.usage.holding import Place, Subject

_KEPT_FOR, _MOST = 3600.0, 20_000


class Ending(Struct, frozen=True, array_like=True):
    """The end of a run's record on one device."""

    subject: Subject
    run_id: str
    place: Place
    end: UnixTime


class EndedRuns:
    """It is stored apart from the records, which may be pruned or find no room."""

    def __init__(self) -> None:
        # A run that ended before this Unix time may have been counted and forgotten.
        self.forgotten_until = -math.inf
        # The oldest first, each with the moment at which it was last added to.
        self._runs: dict[tuple[Subject, str], tuple[float, dict[Place, Ending]]] = {}

    def add(self, ending: Ending, now: float) -> None:
        key = ending.subject, ending.run_id
        _, endings = self._runs.pop(key, (now, {}))
        self._runs[key] = now, endings | {ending.place: ending}

    def since(self, wall: float, moment: float) -> list[Ending]:
        """Return those that are recent by either clock, since the wall clock may be wrong."""
        return [
            each
            for added_at, endings in self._runs.values()
            for each in endings.values()
            if each.end >= wall or added_at >= moment
        ]

    def may_have(self, subject: Subject, run_id: str, end: float) -> bool:
        """Whether a run that has ended at `end` may have its records."""
        return (subject, run_id) in self._runs or end < self.forgotten_until

    def last_end(self, subject: Subject, run_ids: Iterable[str], place: Place | None) -> float:
        """Return when the last record of these runs ended, on one device or on any."""
        runs = filter(None, (self._runs.get((subject, each)) for each in run_ids))
        found = (e for _, endings in runs for e in endings.values() if place in (None, e.place))
        return max((each.end for each in found), default=-math.inf)

    def forget_old(self, now: float, offset: float) -> None:
        while self._runs:
            key, (added_at, endings) = next(iter(self._runs.items()))
            if now - added_at < _KEPT_FOR and len(self._runs) <= _MOST:
                return
            del self._runs[key]
            last_end = min(max(each.end for each in endings.values()), added_at + offset)
            self.forgotten_until = max(self.forgotten_until, last_end + 0.001)
