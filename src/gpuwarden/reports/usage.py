"""From the scrapes of one device to what its holder used. No I/O."""

from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise, takewhile
from typing import NamedTuple

from gpuwarden.reports.period import Period
from gpuwarden.reports.promql import YOUNG_READING
from gpuwarden.reports.scrapes import Scrape

# A reading is at most an interval and this much old. Clocks that disagree by more have been set.
_LONGEST_DELAY = 15


class _Window(NamedTuple):
    """From one reading to the next."""

    a: Scrape
    b: Scrape
    seconds: float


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
    windows = [list(_windows(_own_readings(tenure))) for tenure in tenures]
    energy = [each for of_tenure in windows for each in _energy(of_tenure)]
    memory = [each for tenure in tenures for each in _memory(tenure)]
    sized = all(scrape.size is not None for scrape in scrapes)
    return Usage(
        tenures=[Period(tenure[0].time, tenure[-1].time) for tenure in tenures],
        gpu_seconds=sum(_weight(scrape) * seconds for scrape, seconds in held) if sized else None,
        shared_seconds=sum(seconds for scrape, seconds in held if scrape.part < 1),
        activity=[each for of_tenure in windows for each in _activity(of_tenure)],
        peak_memory=max(memory, default=None),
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


def _inherited(tenure: list[Scrape]) -> int:
    """How many scrapes at the beginning show a reading that may be the predecessor's."""
    first = tenure[0]
    if first.read_at is None or (
        not first.repeated and abs(first.time - first.read_at) <= YOUNG_READING
    ):
        return 0
    return _scrapes_of_first_reading(tenure)


def _scrapes_of_first_reading(tenure: list[Scrape]) -> int:
    return sum(1 for _ in takewhile(lambda each: _same_reading(tenure[0], each), tenure))


def _own_readings(tenure: list[Scrape]) -> list[Scrape]:
    # Without the clock, a reading's time is that of the scrape which it first shows in.
    if tenure[0].read_at is None and any(_same_reading(a, b) for a, b in pairwise(tenure)):
        return tenure[_scrapes_of_first_reading(tenure) :]
    return tenure[_inherited(tenure) :]


def _memory(tenure: list[Scrape]) -> Iterator[float]:
    inherited = _inherited(tenure)
    for position, scrape in enumerate(tenure):
        # A sharer's is that of its own processes.
        if scrape.memory is not None and (position >= inherited or scrape.part < 1):
            yield scrape.memory


def _same_reading(a: Scrape, b: Scrape) -> bool:
    if a.read_at is not None and b.read_at is not None:
        return a.read_at == b.read_at
    # Even an idle board draws power.
    return a.energy is not None and (a.energy, a.busy) == (b.energy, b.busy)


def _windows(scrapes: list[Scrape]) -> Iterator[_Window]:
    """Without scrapes that repeat a reading, or that a second scraper got out of order."""
    if not scrapes:
        return
    clock = [each.read_at for each in scrapes if each.read_at is not None]
    steps = (b - a for a, b in pairwise(clock) if b > a)
    interval = min([scrapes[-1].time - scrapes[0].time, *steps])
    last = scrapes[0]
    for scrape in scrapes[1:]:
        if (seconds := _elapsed(last, scrape, interval)) > 0:
            yield _Window(last, scrape, seconds)
            last = scrape


def _elapsed(a: Scrape, b: Scrape, interval: float) -> float:
    """Counters step with the agent's readings, so scrape times would skew a short job's rates."""
    if _same_reading(a, b):
        return 0
    scraped = b.time - a.time
    if a.read_at is None or b.read_at is None:
        return scraped
    read = b.read_at - a.read_at
    return read if abs(read - scraped) <= interval + _LONGEST_DELAY else scraped


def _increase(before: float | None, after: float | None) -> float | None:
    """Across a reset, nobody knows how much was counted before it, nor since when after it."""
    return None if before is None or after is None or after < before else after - before


def _weight(scrape: Scrape) -> float:
    return (scrape.size or 0) * scrape.part


def _energy(windows: list[_Window]) -> Iterator[tuple[float, float]]:
    for a, b, seconds in windows:
        joules = _increase(a.energy, b.energy)
        if joules is not None and a.size is not None:
            yield joules * _weight(a), seconds


def _activity(windows: list[_Window]) -> Iterator[Activity]:
    for anonymous, group in groupby(windows, key=_is_anybodys):
        run = [(window, _busy(window)) for window in group]
        # Taking just the idle moments of a shared device would make every sharer look idle.
        if anonymous and any(busy for _, busy in run):
            continue
        for (a, b, seconds), busy in run:
            if busy is not None:
                yield Activity(Period(a.time, b.time), seconds, busy, _weight(a))


def _is_anybodys(window: _Window) -> bool:
    a, b, _ = window
    return min(a.part, b.part) < 1 and b.utilisation is None


def _busy(window: _Window) -> float | None:
    a, b, seconds = window
    if b.utilisation is not None:
        return b.utilisation * seconds
    busy = _increase(a.busy, b.busy)
    # While profiling warms up, the counter is served but stands still.
    return None if b.warming and not busy else busy
