"""Works out what an owner used from the scrapes of one device. It does no I/O."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise, takewhile
from typing import NamedTuple

from gpuwarden.model.usage import RecordedIssue
from gpuwarden.reports.period import Period
from gpuwarden.reports.promql import YOUNG_READING
from gpuwarden.reports.scrapes import Scrape

# A reading is at most an interval and this much old. Clocks that disagree by more have been set.
_LONGEST_DELAY = 15


class _Window(NamedTuple):
    """The time from one reading to the next."""

    a: Scrape
    b: Scrape
    seconds: float


class Activity(NamedTuple):
    """The busy time between two readings. `seconds` and `busy` are by the agent's clock."""

    period: Period
    seconds: float
    busy: float


class Usage(NamedTuple):
    """What the subject used of one device. `holds` are the unbroken periods in which it held it."""

    holds: list[Period]
    gpu_seconds: float | None
    shared_seconds: float
    activity: list[Activity]
    peak_memory: float | None
    joules: float | None
    energy_seconds: float
    # The GPUs that the subject was billed for, on average.
    weight: float | None
    is_shared: bool
    # By reason.
    throttled_seconds: dict[str, float]
    issues: list[RecordedIssue]


def usage_of(scrapes: Sequence[Scrape]) -> Usage:
    """Add up the scrapes of one device during one run, which are in the order of time."""
    holds = _holds_in(scrapes)
    held = [(a, b.time - a.time) for hold in holds for a, b in pairwise(hold)]
    windows = [list(_windows(_own_readings(hold))) for hold in holds]
    energy = [each for of_hold in windows for each in _energy(of_hold)]
    memory = [each for hold in holds for each in _memory(hold)]
    sized = all(scrape.size is not None for scrape in scrapes)
    seconds_held = sum(seconds for _, seconds in held)
    gpu_seconds = sum(_weight(scrape) * seconds for scrape, seconds in held)
    weight = gpu_seconds / seconds_held if seconds_held else _weight(scrapes[0])
    return Usage(
        holds=[Period(hold[0].time, hold[-1].time) for hold in holds],
        gpu_seconds=gpu_seconds if sized else None,
        shared_seconds=sum(seconds for scrape, seconds in held if scrape.part < 1),
        activity=[each for of_hold in windows for each in _activity(of_hold)],
        peak_memory=max(memory, default=None),
        joules=sum(joules for joules, _ in energy) if energy else None,
        energy_seconds=sum(seconds for _, seconds in energy),
        weight=weight if sized else None,
        is_shared=any(scrape.part < 1 for scrape in scrapes),
        throttled_seconds=_throttled([each for of_hold in windows for each in of_hold]),
        issues=_issues([each for hold in holds for each in hold[_inherited(hold) :]]),
    )


def mean_activity(activity: Sequence[Activity]) -> float | None:
    seconds = sum(each.seconds for each in activity)
    return min(1.0, sum(each.busy for each in activity) / seconds) if seconds else None


def timeline(activity: Sequence[Activity], edges: Sequence[float]) -> list[float | None]:
    """Return the mean activity between each two neighbouring edges."""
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


def _holds_in(scrapes: Sequence[Scrape]) -> list[list[Scrape]]:
    """Divide the scrapes into the unbroken periods in which the device was held."""
    holds: list[list[Scrape]] = []
    for scrape in scrapes:
        if not scrape.continues or not holds:
            holds.append([])
        holds[-1].append(scrape)
    return holds


def _inherited(hold: list[Scrape]) -> int:
    """Count the scrapes at the start whose reading may be the previous owner's."""
    first = hold[0]
    if first.read_at is None:
        return 0
    is_own = not first.repeated and abs(first.time - first.read_at) <= YOUNG_READING
    return 0 if is_own else _scrapes_of_first_reading(hold)


def _scrapes_of_first_reading(hold: list[Scrape]) -> int:
    return sum(1 for _ in takewhile(lambda each: _same_reading(hold[0], each), hold))


def _own_readings(hold: list[Scrape]) -> list[Scrape]:
    # Without the clock, a reading's time is that of the scrape which it first shows in.
    if hold[0].read_at is None and any(_same_reading(a, b) for a, b in pairwise(hold)):
        return hold[_scrapes_of_first_reading(hold) :]
    return hold[_inherited(hold) :]


def _memory(hold: list[Scrape]) -> Iterator[float]:
    inherited = _inherited(hold)
    for position, scrape in enumerate(hold):
        # On a shared device, the memory is that of the subject's own processes.
        if scrape.memory is not None and (position >= inherited or scrape.part < 1):
            yield scrape.memory


def _same_reading(a: Scrape, b: Scrape) -> bool:
    if a.read_at is not None and b.read_at is not None:
        return a.read_at == b.read_at
    # Even an idle GPU draws power.
    return a.energy is not None and (a.energy, a.busy) == (b.energy, b.busy)


def _windows(scrapes: list[Scrape]) -> Iterator[_Window]:
    """Pair consecutive readings, skipping scrapes that repeat one or that are out of order."""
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
    """Return the seconds between two readings. Scrape times would skew a short job's rates."""
    if _same_reading(a, b):
        return 0
    scraped = b.time - a.time
    if a.read_at is None or b.read_at is None:
        return scraped
    read = b.read_at - a.read_at
    return read if abs(read - scraped) <= interval + _LONGEST_DELAY else scraped


def _increase(before: float | None, after: float | None) -> float | None:
    """Return a counter's increase, or None if it is missing or was reset in between."""
    return None if before is None or after is None or after < before else after - before


def _weight(scrape: Scrape) -> float:
    return (scrape.size or 0) * scrape.part


def _energy(windows: list[_Window]) -> Iterator[tuple[float, float]]:
    for a, b, seconds in windows:
        joules = _increase(a.energy, b.energy)
        if joules is not None and a.size is not None:
            yield joules * _weight(a), seconds


def _throttled(windows: list[_Window]) -> dict[str, float]:
    seconds: dict[str, float] = defaultdict(float)
    for a, b, _ in windows:
        for reason, after in b.throttled.items():
            seconds[reason] += _increase(a.throttled.get(reason), after) or 0
    return dict(seconds)


def _issues(scrapes: list[Scrape]) -> list[RecordedIssue]:
    """List the device's issues. That of an XID outlasts its owner, so XIDs go by their own time."""
    first_seen: dict[str, float] = {}
    details: dict[str, dict[str, str]] = defaultdict(dict)
    for scrape in scrapes:
        for labels in scrape.issues:
            if not (reason := labels.get("reason", "")).startswith("xid_"):
                first_seen.setdefault(reason, scrape.time)
                details[reason].update(labels)
    return [
        RecordedIssue(
            reason=reason,
            at=at,
            # The rest of the message tells the operator what to do.
            meaning=details[reason].get("message", "").partition(" (GPU ")[0],
            action=details[reason].get("action", ""),
        )
        for reason, at in first_seen.items()
    ]


def _activity(windows: list[_Window]) -> Iterator[Activity]:
    for is_unattributed, group in groupby(windows, key=_is_unattributed):
        run = [(window, _busy(window)) for window in group]
        # Taking just the idle moments of a shared device would make every owner look idle.
        if is_unattributed and any(busy for _, busy in run):
            continue
        for (a, b, seconds), busy in run:
            if busy is not None:
                yield Activity(Period(a.time, b.time), seconds, busy)


def _is_unattributed(window: _Window) -> bool:
    a, b, _ = window
    return min(a.part, b.part) < 1 and b.utilisation is None


def _busy(window: _Window) -> float | None:
    a, b, seconds = window
    if b.utilisation is not None:
        return b.utilisation * seconds
    busy = _increase(a.busy, b.busy)
    # While profiling warms up, the counter is served but stands still.
    return None if b.warming and not busy else busy
