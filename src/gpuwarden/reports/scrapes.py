"""Puts raw samples back together into the scrapes that they came from.

All samples of one scrape have the same timestamp. Matching on that timestamp, and never on the
latest sample, keeps a device's previous and next owner out of a report.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from gpuwarden.reports import promql
from gpuwarden.reports.period import HOUR, Period
from gpuwarden.reports.promql import DEVICE, SLURM, device_of, one_of, select
from gpuwarden.reports.search import Batch
from gpuwarden.reports.server import PrometheusClient, Series
from gpuwarden.reports.subjects import Member, Subject, member_of

_LONGEST_PIECE = HOUR
# Shares are rounded, so that three thirds need not make 1.
_FULL_SHARE = 0.999
_OWNER_FAMILIES = (promql.OWNER, promql.OWNER_SHARE, promql.OWNER_MEMORY, promql.OWNER_UTILISATION)
_DEVICE_FAMILIES = (
    *(promql.INFO, promql.SIZE, promql.BUSY, promql.MEMORY),
    *(promql.CAPACITY, promql.ENERGY, promql.PROFILING, promql.ALLOCATED),
    *(promql.THROTTLED, promql.ISSUE, promql.ISSUE_INFO),
)

_Device = tuple[str, str]
# A job or pod, and a device that it held.
Holding = tuple[Member, _Device]
_Points = dict[float, float]
# For each source and holder, its value of each owner family.
_Holders = dict[tuple[str, ...], dict[str, float]]


class Scrape(NamedTuple):
    """What one scrape said about a device that the subject held."""

    time: float
    # Whether the subject is known to have held the device since the scrape before.
    continues: bool
    info: Mapping[str, str]
    size: float | None
    # The subject's part of the device: 1 unless it shares it.
    part: float
    # Whether a scrape since the one before proved that the subject had given the device up.
    is_return: bool = False
    # Whether the next scrape did not list the subject, and its time if the device was free in it.
    is_last: bool = False
    free_at: float | None = None
    # When the agent took the reading, which may be scraped many times.
    read_at: float | None = None
    # Whether an earlier scrape had the same reading.
    repeated: bool = False
    busy: float | None = None
    warming: bool = False
    energy: float | None = None
    capacity: float | None = None
    # The subject's own memory. After a skip, it is the peak since the previous scrape.
    memory: float | None = None
    # The subject's own utilisation, on a shared device.
    utilisation: float | None = None
    # The GPU's throttled seconds, by reason.
    throttled: Mapping[str, float] = {}
    # The labels of the series about the device's health issues.
    issues: Sequence[Mapping[str, str]] = ()


class Piece(NamedTuple):
    """A part of a download. Of a skip, only the peak memory is fetched."""

    period: Period
    is_skip: bool


def pieces(stretch: Period, skips: Iterable[Period]) -> Iterator[Piece]:
    """Divide a stretch into its skips, and the pieces of up to an hour between them."""

    def divided(start: float, end: float) -> Iterator[Piece]:
        for count in range(math.floor((end - start) / _LONGEST_PIECE) + 1):
            first = start + count * _LONGEST_PIECE
            yield Piece(Period(first, min(end, first + _LONGEST_PIECE - 0.001)), False)

    start = stretch.start
    for skip in skips:
        yield from divided(start, skip.start)
        yield Piece(skip, True)
        start = skip.end
    yield from divided(start, stretch.end)


class Download:
    """Fetches the scrapes of one batch of GPUs, oldest first."""

    def __init__(self, server: PrometheusClient, subject: Subject, batch: Batch) -> None:
        self.scrapes: dict[Holding, list[Scrape]] = defaultdict(list)
        # The labels of the owners' series.
        self.owners: list[Mapping[str, str]] = []
        self._server = server
        self._subject = subject
        self._batch = batch
        # For each device that is held, how late its next scrape may come.
        self._due: dict[Holding, float] = {}
        self._given_up: set[Holding] = set()
        # An owner's labels also name the node, in case a scrape lacks the device's own series.
        self._places: dict[_Device, Mapping[str, str]] = {}
        self._skipped_peaks: dict[_Device, float] = {}

    def fetch(self, piece: Piece) -> None:
        if piece.is_skip:
            self._skip(piece.period)
        else:
            self._take(piece.period)
            self._skipped_peaks = {}

    def _skip(self, skip: Period) -> None:
        memory = select(promql.MEMORY, self._batch.matcher)
        query = f"max by ({DEVICE}) (max_over_time({memory}[{skip.seconds:.0f}s]))"
        self._skipped_peaks = {
            device_of(labels): peak
            for labels, points in self._server.at(query, skip.end)
            for _, peak in points
        }
        # Those that had stopped being scraped before the skip are not carried over it.
        self._due = {key: due + skip.seconds for key, due in self._due.items() if due > skip.start}

    def _take(self, piece: Period) -> None:
        def samples(name: str, *matchers: str, start: float = piece.start) -> list[Series]:
            selector = select(name, self._batch.matcher, *matchers)
            return self._server.samples(selector, start, piece.end)

        owners = [
            series
            for choice in self._subject.owners.choices
            for series in samples("", one_of("__name__", _OWNER_FAMILIES), *choice)
        ]
        # Start earlier, to tell whether the piece's first reading is new.
        clocks = samples(promql.READ_AT, start=piece.start - promql.LONGEST_GAP)
        devices = _Devices(samples("", one_of("__name__", _DEVICE_FAMILIES)) + clocks)
        self.owners += [labels for labels, _ in owners]
        self._places |= {device_of(labels): labels for labels, _ in owners}
        held = holders_of(owners)
        for holding in held.keys() | self._due.keys():
            _, device = holding
            for time in sorted(held[holding].keys() | devices.times[device[0]]):
                if time in held[holding]:
                    self._add(holding, time, held[holding][time], devices)
                elif holding in self.scrapes:
                    self._miss(holding, time, devices.values[promql.ALLOCATED, device].get(time))

    def _miss(self, holding: Holding, time: float, allocated: float | None) -> None:
        """Take a scrape of the device that does not list its owner."""
        scrapes = self.scrapes[holding]
        if time <= self._due.pop(holding, -math.inf):
            free_at = time if allocated == 0 else None
            scrapes[-1] = scrapes[-1]._replace(is_last=True, free_at=free_at)
        # An agent that has just started lists no owner, but does not say "allocated" either.
        if allocated is not None:
            self._given_up.add(holding)

    def _add(self, holding: Holding, time: float, holders: _Holders, devices: "_Devices") -> None:
        _, device = holding

        def value(name: str) -> float | None:
            return devices.values[name, device].get(time)

        read_at = value(promql.READ_AT)
        part, memory, utilisation = own_figures(holders)
        if part == 1:
            memory = value(promql.MEMORY)
        continues = time <= self._due.get(holding, -math.inf)
        if continues and device in self._skipped_peaks:
            memory = max(memory or 0, self._skipped_peaks.pop(device))
        self._due[holding] = time + promql.LONGEST_GAP
        self.scrapes[holding].append(
            Scrape(
                time=time,
                continues=continues,
                is_return=holding in self._given_up,
                info=devices.info[device].get(time) or self._places[device],
                read_at=read_at,
                repeated=read_at is not None and devices.first_seen[device, read_at] < time,
                size=value(promql.SIZE),
                part=part,
                busy=value(promql.BUSY),
                warming=value(promql.PROFILING) is not None,
                energy=devices.values[promql.ENERGY, (device[0], "")].get(time),
                capacity=value(promql.CAPACITY),
                memory=memory,
                utilisation=utilisation,
                throttled=devices.throttled[device[0]].get(time, {}),
                issues=devices.issues[device].get(time, ()),
            )
        )
        self._given_up.discard(holding)


class _Devices:
    """Device samples by time, with all scrapers merged."""

    def __init__(self, found: list[Series]) -> None:
        self.values: dict[tuple[str, _Device], _Points] = defaultdict(dict)
        self.info: dict[_Device, dict[float, Mapping[str, str]]] = defaultdict(dict)
        # Kept by GPU, since a slice that is destroyed has no sample to say so.
        self.times: dict[str, set[float]] = defaultdict(set)
        self.first_seen: dict[tuple[_Device, float], float] = defaultdict(lambda: math.inf)
        self.throttled: dict[str, dict[float, dict[str, float]]] = defaultdict(dict)
        self.issues: dict[_Device, dict[float, list[Mapping[str, str]]]] = defaultdict(dict)
        for labels, points in found:
            name, device = labels.get("__name__", ""), device_of(labels)
            if name == promql.INFO:
                self.info[device].update((time, labels) for time, _ in points)
                self.times[device[0]].update(time for time, _ in points)
            elif name == promql.THROTTLED:
                by_time, reason = self.throttled[device[0]], labels.get("reason", "")
                for time, seconds in points:
                    by_time.setdefault(time, {})[reason] = seconds
            elif name in (promql.ISSUE, promql.ISSUE_INFO):
                for time, _ in points:
                    self.issues[device].setdefault(time, []).append(labels)
            elif name != promql.PROFILING or labels.get("state") == "warming":
                self._merge(name, device, points)
            if name == promql.READ_AT:
                for time, read_at in points:
                    self.first_seen[device, read_at] = min(time, self.first_seen[device, read_at])

    def _merge(self, name: str, device: _Device, points: list[tuple[float, float]]) -> None:
        known = self.values[name, device]
        # Two scrapes of one instant: the larger counters are all from the later reading.
        known.update([(time, max(value, known.get(time, value))) for time, value in points])


def holders_of(owners: list[Series]) -> dict[Holding, dict[float, _Holders]]:
    """Sort the samples of the owner families by device and scrape."""
    held: dict[Holding, dict[float, _Holders]] = defaultdict(lambda: defaultdict(dict))
    for labels, points in owners:
        own = promql.owner_labels(labels)
        holder = tuple(own.get(name, "") for name in ("source", *promql.HOLDER_LABELS))
        by_time, name = held[member_of(labels), device_of(labels)], labels.get("__name__", "")
        for time, value in points:
            by_time[time].setdefault(holder, {})[name] = value
    return held


def own_figures(holders: _Holders) -> tuple[float, float | None, float | None]:
    """Sum the subject's share, memory and utilisation. Job files count only without Slurm."""
    by_slurm = [figures for holder, figures in holders.items() if holder[0] == SLURM]
    counted = by_slurm or list(holders.values())

    def total(name: str) -> float | None:
        known = all(name in figures for figures in counted)
        return sum(figures[name] for figures in counted) if known else None

    part = total(promql.OWNER_SHARE)
    if part is None or part >= _FULL_SHARE:
        return 1, None, None
    return part, total(promql.OWNER_MEMORY), total(promql.OWNER_UTILISATION)
