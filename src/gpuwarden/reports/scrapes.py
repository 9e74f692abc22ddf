"""Puts raw samples back together into the scrapes that they came from.

All samples of one scrape have the same timestamp. Matching on that timestamp, and never on the
latest sample, keeps a device's previous and next owner out of a report.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from gpuwarden.reports import promql
from gpuwarden.reports.period import Period
from gpuwarden.reports.promql import DEVICE, SLURM, device_of, one_of, select
from gpuwarden.reports.search import Batch, Subject
from gpuwarden.reports.server import Series, Server

_LONGEST_PIECE = 3600
# Shares are rounded, so that three thirds need not make 1.
_FULL_SHARE = 0.999
_OWNER_FAMILIES = (promql.OWNER, promql.OWNER_SHARE, promql.OWNER_MEMORY, promql.OWNER_UTILISATION)
_DEVICE_FAMILIES = (
    *(promql.INFO, promql.SIZE, promql.BUSY, promql.MEMORY),
    *(promql.CAPACITY, promql.ENERGY, promql.PROFILING),
)

_Device = tuple[str, str]
_Points = dict[float, float]
# For each source and holder, its value of each owner family.
_Holders = dict[tuple[str, ...], dict[str, float]]


class Scrape(NamedTuple):
    """What one scrape said about a device that the subject held."""

    time: float
    # Whether the subject is known to have held the device since the scrape before.
    continues: bool
    info: Mapping[str, str]
    # When the agent took the reading, which may be scraped many times.
    read_at: float | None
    # Whether an earlier scrape had the same reading.
    repeated: bool
    size: float | None
    # The subject's part of the device: 1 unless it shares it.
    part: float
    busy: float | None
    warming: bool
    energy: float | None
    capacity: float | None
    # The subject's own memory. After a skip, it is the peak since the previous scrape.
    memory: float | None
    # The subject's own utilisation, on a shared device.
    utilisation: float | None


class Download:
    """Fetches the scrapes of one batch of GPUs, oldest first."""

    def __init__(self, server: Server, subject: Subject, batch: Batch) -> None:
        self.scrapes: dict[_Device, list[Scrape]] = defaultdict(list)
        self.owners: list[dict[str, str]] = []
        self._server = server
        self._subject = subject
        self._batch = batch
        # For each device that is held, how late its next scrape may come.
        self._due: dict[_Device, float] = {}
        self._skipped_peaks: dict[_Device, float] = {}

    def fetch(self, stretch: Period, skips: Iterable[Period]) -> None:
        """Fetch the scrapes of `stretch`. Within `skips`, fetch only the peak memory."""
        start = stretch.start
        for skip in skips:
            self._fetch(start, skip.start)
            self._skip(skip)
            start = skip.end
        self._fetch(start, stretch.end)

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

    def _fetch(self, start: float, end: float) -> None:
        for count in range(math.floor((end - start) / _LONGEST_PIECE) + 1):
            first = start + count * _LONGEST_PIECE
            self._take(Period(first, min(end, first + _LONGEST_PIECE - 0.001)))
        self._skipped_peaks = {}

    def _take(self, piece: Period) -> None:
        def samples(names: Iterable[str], *matchers: str) -> list[Series]:
            return self._server.samples(select("", one_of("__name__", names), *matchers), *piece)

        owners = samples(_OWNER_FAMILIES, self._batch.matcher, *self._subject.matchers)
        # Start earlier, to tell whether the piece's first reading is new.
        clocks = self._server.samples(
            select(promql.READ_AT, self._batch.matcher), piece.start - promql.LONGEST_GAP, piece.end
        )
        devices = _Devices(samples(_DEVICE_FAMILIES, self._batch.matcher) + clocks)
        for labels, _ in owners:
            owner = {name: labels[name] for name in self._subject.identity if name in labels}
            if owner not in self.owners:
                self.owners.append(owner)
        held = _holders(owners)
        for device in held.keys() | self._due.keys():
            for time in sorted(held[device].keys() | devices.times[device[0]]):
                if time in held[device]:
                    self._add(device, time, held[device][time], devices)
                else:
                    self._due.pop(device, None)

    def _add(self, device: _Device, time: float, holders: _Holders, devices: "_Devices") -> None:
        def value(name: str) -> float | None:
            return devices.values[name, device].get(time)

        read_at = value(promql.READ_AT)
        part, memory, utilisation = _own(holders)
        if part == 1:
            memory = value(promql.MEMORY)
        continues = time <= self._due.get(device, -math.inf)
        if continues and device in self._skipped_peaks:
            memory = max(memory or 0, self._skipped_peaks.pop(device))
        self._due[device] = time + promql.LONGEST_GAP
        self.scrapes[device].append(
            Scrape(
                time=time,
                continues=continues,
                info=devices.info[device].get(time, {}),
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
            )
        )


class _Devices:
    """Device samples by time, with all scrapers merged."""

    def __init__(self, found: list[Series]) -> None:
        self.values: dict[tuple[str, _Device], _Points] = defaultdict(dict)
        self.info: dict[_Device, dict[float, Mapping[str, str]]] = defaultdict(dict)
        # Kept by GPU, since a slice that is destroyed has no sample to say so.
        self.times: dict[str, set[float]] = defaultdict(set)
        self.first_seen: dict[tuple[_Device, float], float] = defaultdict(lambda: math.inf)
        for labels, points in found:
            name, device = labels.get("__name__", ""), device_of(labels)
            if name == promql.INFO:
                self.info[device].update((time, labels) for time, _ in points)
                self.times[device[0]].update(time for time, _ in points)
            elif name != promql.PROFILING or labels.get("state") == "warming":
                self._merge(name, device, points)
            if name == promql.READ_AT:
                for time, read_at in points:
                    self.first_seen[device, read_at] = min(time, self.first_seen[device, read_at])

    def _merge(self, name: str, device: _Device, points: list[tuple[float, float]]) -> None:
        known = self.values[name, device]
        # Two scrapes of one instant: the larger counters are all from the later reading.
        known.update([(time, max(value, known.get(time, value))) for time, value in points])


def _holders(owners: list[Series]) -> dict[_Device, dict[float, _Holders]]:
    held: dict[_Device, dict[float, _Holders]] = defaultdict(lambda: defaultdict(dict))
    for labels, points in owners:
        holder = tuple(labels.get(name, "") for name in ("source", *promql.HOLDER_LABELS))
        by_time, name = held[device_of(labels)], labels.get("__name__", "")
        for time, value in points:
            by_time[time].setdefault(holder, {})[name] = value
    return held


def _own(holders: _Holders) -> tuple[float, float | None, float | None]:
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
