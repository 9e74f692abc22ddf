"""Remembers which runs have been counted to their end, so that none is counted twice."""

import math
from collections.abc import Iterable

from msgspec import Raw, Struct, json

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
    """Its endings are kept as JSON, which takes little memory, and which each save needs."""

    added_at: float
    last_end: float = -math.inf
    encoded: tuple[Raw, ...] = ()

    @property
    def endings(self) -> list[Ending]:
        return [json.decode(each, type=Ending) for each in self.encoded]


_NO_RUN = _Run(-math.inf)


def _key(subject: Subject, run_id: str) -> bytes:
    return encode((subject, run_id))


class EndedRuns:
    """It is stored apart from the records, which may be pruned or find no room."""

    def __init__(self) -> None:
        # A run that ended before this Unix time may have been counted and forgotten.
        self.forgotten_until = -math.inf
        # The one that was last added to comes last.
        self._runs: dict[bytes, _Run] = {}

    def add(self, ending: Ending, now: float) -> None:
        key = _key(ending.subject, ending.run_id)
        endings = [e for e in self._runs.pop(key, _NO_RUN).endings if e.place != ending.place]
        endings.append(ending)
        encoded = tuple(Raw(encode(each)) for each in endings)
        self._runs[key] = _Run(now, max(each.end for each in endings), encoded)

    def since(self, wall: float, moment: float) -> list[Raw]:
        """Return the endings of the runs that are recent by either clock, as one may be wrong."""
        runs = (e for e in self._runs.values() if e.last_end >= wall or e.added_at >= moment)
        return [each for run in runs for each in run.encoded]

    def may_have(self, subject: Subject, run_id: str, end: float) -> bool:
        """Whether a run that has ended at `end` may have its records."""
        return _key(subject, run_id) in self._runs or end < self.forgotten_until

    def last_end(self, subject: Subject, run_ids: Iterable[str], place: Place | None) -> float:
        """Return when the last record of these runs ended, on one device or on any."""
        runs = (self._runs.get(_key(subject, each), _NO_RUN) for each in run_ids)
        ends = (each.end for run in runs for each in run.endings if place in (None, each.place))
        return max(ends, default=-math.inf)

    def forget_old(self, now: float, offset: float) -> None:
        while self._runs:
            key, run = next(iter(self._runs.items()))
            if now - run.added_at < _KEPT_FOR and len(self._runs) <= _MOST:
                return
            del self._runs[key]
            last_end = min(run.last_end, run.added_at + offset)
            self.forgotten_until = max(self.forgotten_until, last_end + 0.001)
