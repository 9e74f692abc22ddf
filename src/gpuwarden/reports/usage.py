"""From the scrapes of one device to what its holder used. No I/O."""

from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

from gpuwarden.reports.period import Period
from gpuwarden.reports.scrapes import Scrape

# The agent serves no reading that is older. Clocks that disagree by more have been set.
_OLDEST_READING = 15


class Activity(NamedTuple):
    """Between two readings. `seconds` is by the agent's clock, as `busy` is."""

    period: Period
    seconds: float
    busy: float
    # The GPUs that the subject was billed for meanwhile.
    weight: float


class Usage(NamedTuple):
    tenures: list[Period]
    gpu_seconds: float | None
    shared_seconds: float
    activity: list[Activity]
    peak_memory: float | None
    joules: float | None
    energy_seconds: float


def usage_of(scrapes: Sequence[Scrape]) -> Usage:
    tenures = _tenures(scrapes)
    held = [(a, b.time - a.time) for tenure in tenures for a, b in pairwise(tenure)]
    windows = [list(pairwise(_readings(tenure))) for tenure in tenures]
    energy = [each for pairs in windows for each in _energy(pairs)]
    sized = all(scrape.size is not None for scrape in scrapes)
    return Usage(
        tenures=[Period(tenure[0].time, tenure[-1].time) for tenure in tenures],
        gpu_seconds=sum(_weight(scrape) * seconds for scrape, seconds in held) if sized else None,
        shared_seconds=sum(seconds for scrape, seconds in held if scrape.part < 1),
        activity=[each for pairs in windows for each in _activity(pairs)],
        peak_memory=max((each.memory for each in scrapes if each.memory is not None), default=None),
        joules=sum(joules for joules, _ in energy) if energy else None,
        energy_seconds=sum(seconds for _, seconds in energy),
    )


def mean_activity(activity: Sequence[Activity]) -> float | None:
    seconds = sum(each.seconds for each in activity)
    return min(1.0, sum(each.busy for each in activity) / seconds) if seconds else None


def timeline(activity: Sequence[Activity], edges: Sequence[float]) -> list[float | None]:
    """The mean activity between each two edges."""
    means = []
    for start, end in pairwise(edges):
        parts = []
        for each in activity:
            overlap = min(end, each.period.end) - max(start, each.period.start)
            if overlap > 0:
                part = overlap / each.period.seconds
                parts.append(each._replace(seconds=each.seconds * part, busy=each.busy * part))
        means.append(mean_activity(parts))
    return means


def _tenures(scrapes: Sequence[Scrape]) -> list[list[Scrape]]:
    tenures: list[list[Scrape]] = []
    for scrape in scrapes:
        if not scrape.continues:
            tenures.append([])
        tenures[-1].append(scrape)
    return tenures


def _readings(tenure: list[Scrape]) -> Iterator[Scrape]:
    """Without scrapes that repeat a reading, or that a second scraper got out of order."""
    last = tenure[0]
    yield last
    for scrape in tenure[1:]:
        if _elapsed(last, scrape) > 0:
            last = scrape
            yield last


def _elapsed(a: Scrape, b: Scrape) -> float:
    """Counters step with the agent's readings, so scrape times would skew a short job's rates."""
    scraped = b.time - a.time
    if a.read_at is None or b.read_at is None:
        return scraped
    read = b.read_at - a.read_at
    return read if abs(read - scraped) <= _OLDEST_READING else scraped


def _increase(before: float | None, after: float | None) -> float | None:
    """Across a reset, nobody knows how much was counted before it, nor since when after it."""
    return None if before is None or after is None or after < before else after - before


def _weight(scrape: Scrape) -> float:
    return (scrape.size or 0) * scrape.part


def _energy(pairs: list[tuple[Scrape, Scrape]]) -> Iterator[tuple[float, float]]:
    for a, b in pairs:
        joules = _increase(a.energy, b.energy)
        if joules is not None and a.size is not None:
            yield joules * _weight(a), _elapsed(a, b)


def _activity(pairs: list[tuple[Scrape, Scrape]]) -> Iterator[Activity]:
    for anonymous, group in groupby(pairs, key=_is_anybodys):
        run = [(a, b, _busy(a, b)) for a, b in group]
        # Taking just the idle moments of a shared device would make every sharer look idle.
        if anonymous and any(busy for _, _, busy in run):
            continue
        for a, b, busy in run:
            if busy is not None:
                yield Activity(Period(a.time, b.time), _elapsed(a, b), busy, _weight(a))


def _is_anybodys(pair: tuple[Scrape, Scrape]) -> bool:
    a, b = pair
    return min(a.part, b.part) < 1 and b.utilisation is None


def _busy(a: Scrape, b: Scrape) -> float | None:
    if b.utilisation is not None:
        return b.utilisation * _elapsed(a, b)
    busy = _increase(a.busy, b.busy)
    # While profiling warms up, the counter is served but stands still.
    return None if b.warming and not busy else busy
