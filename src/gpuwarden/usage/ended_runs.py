"""Remembers which runs have been counted to their end, so that none is counted twice."""

import math
from collections.abc import Iterable
from functools import lru_cache

from msgspec import Struct, json

from gpuwarden.model.usage import UnixTime
from gpuwarden.usage.holding import Place, Subject
from gpuwarden.usage.store_types import encode

_KEPT_FOR, _MOST = 3600.0, 20_000


class Ending(Struct, frozen=True, array_like=True):
    """The end of a run's record on one device."""

    subject: Subject
    run_id: str
    place: Place
    end: UnixTime


class _Run(Struct, frozen=True, gc=False):
    added_at: float
    ends: tuple[tuple[Place, UnixTime], ...] = ()


_NO_RUN = _Run(-math.inf)
_decode_key = json.Decoder(tuple[Subject, str]).decode


def _key(subject: Subject, run_id: str) -> bytes:
    """Name a run in one object, since its tuples and texts would take far more memory."""
    return encode((subject, run_id))


@lru_cache(maxsize=256)
def _shared(place: Place) -> Place:
    """Return one copy for all runs on a device."""
    return place


class EndedRuns:
    """It is stored apart from the records, which may be pruned or find no room."""

    def __init__(self) -> None:
        # A run that ended before this Unix time may have been counted and forgotten.
        self.forgotten_until = -math.inf
        # The one that was last added to comes last.
        self._runs: dict[bytes, _Run] = {}

    def add(self, ending: Ending, now: float) -> None:
        key = _key(ending.subject, ending.run_id)
        ends = dict(self._runs.pop(key, _NO_RUN).ends) | {_shared(ending.place): ending.end}
        self._runs[key] = _Run(now, tuple(ends.items()))

    def since(self, wall: float, moment: float) -> list[Ending]:
        """Return those that are recent by either clock, since the wall clock may be wrong."""
        return [
            Ending(*_decode_key(key), place, end)
            for key, run in self._runs.items()
            for place, end in run.ends
            if end >= wall or run.added_at >= moment
        ]

    def may_have(self, subject: Subject, run_id: str, end: float) -> bool:
        """Whether a run that has ended at `end` may have its records."""
        return _key(subject, run_id) in self._runs or end < self.forgotten_until

    def last_end(self, subject: Subject, run_ids: Iterable[str], place: Place | None) -> float:
        """Return when the last record of these runs ended, on one device or on any."""
        runs = (self._runs.get(_key(subject, each), _NO_RUN) for each in run_ids)
        ends = (end for run in runs for where, end in run.ends if place in (None, where))
        return max(ends, default=-math.inf)

    def forget_old(self, now: float, offset: float) -> None:
        while self._runs:
            key, run = next(iter(self._runs.items()))
            if now - run.added_at < _KEPT_FOR and len(self._runs) <= _MOST:
                return
            del self._runs[key]
            last_end = min(max(end for _, end in run.ends), run.added_at + offset)
            self.forgotten_until = max(self.forgotten_until, last_end + 0.001)
