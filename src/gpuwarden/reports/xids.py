"""Finds the XIDs that a job's devices had while it held them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gpuwarden.model.usage import RecordedXid
from gpuwarden.reports import search
from gpuwarden.reports.parts import ScrapedDevice
from gpuwarden.reports.period import HOUR, Period
from gpuwarden.reports.promql import LAST_XID, LONGEST_GAP, XIDS, device_of, one_of, select
from gpuwarden.reports.server import PrometheusClient, Series

_GPUS_AT_ONCE = 256
# Slurm rounds the time of a job's end down.
_ROUNDING = 1
# After an outage of Prometheus, an XID first shows this long after the job at most.
_LONGEST_OUTAGE = 24 * HOUR


class _Event(NamedTuple):
    """The XIDs of one code that were new in a scrape."""

    instance_id: str
    code: int
    # The time of the last of them.
    at: float
    amount: int
    # All came after this, as far as is known.
    after: float


def add_xids(server: PrometheusClient, devices: Sequence[ScrapedDevice], lifetime: Period) -> None:
    """Give each device its XIDs. One that names no slice concerns all slices of its GPU."""
    by_gpu: dict[str, list[ScrapedDevice]] = defaultdict(list)
    for each in devices:
        by_gpu[each.device[0]].append(each)
    gpus = list(by_gpu)
    for offset in range(0, len(gpus), _GPUS_AT_ONCE):
        held = {uuid: by_gpu[uuid] for uuid in gpus[offset : offset + _GPUS_AT_ONCE]}
        for uuid, events in _fetch(server, held, lifetime).items():
            for each in held[uuid]:
                each.xids = _own(each, sorted(events.values(), key=lambda event: event.at))


def _periods(seen: ScrapedDevice) -> list[Period]:
    holds = list(seen.usage.holds)
    # An XID that ends a job mostly comes after the last scrape that lists the job.
    start, end = holds[0].start, seen.last.free_at or holds[-1].end
    if seen.totals:
        start, end = seen.totals.period.start, seen.totals.period.end + _ROUNDING
    holds[0] = holds[0]._replace(start=start)
    holds[-1] = holds[-1]._replace(end=end)
    return holds


def _own(seen: ScrapedDevice, events: Sequence[_Event]) -> list[RecordedXid]:
    counts: dict[int, int] = defaultdict(int)
    first: dict[int, float] = {}
    for event in (each for each in events if each.instance_id in ("", seen.device[1])):
        for start, end in _periods(seen):
            if start <= event.at <= end:
                # Of those before the owner's start, only the last is sure to be its own.
                counts[event.code] += event.amount if event.after >= start else 1
                first.setdefault(event.code, event.at)
    return [
        RecordedXid(code=code, count=counts[code], at=at, meaning="", action="")
        for code, at in first.items()
    ]


def _fetch(
    server: PrometheusClient, held: dict[str, list[ScrapedDevice]], lifetime: Period
) -> dict[str, dict[tuple[str, int, float], _Event]]:
    """Look for new XIDs hour by hour, and fetch the samples of only those hours."""
    selector = select(LAST_XID, one_of("UUID", held))

    def query(window: str) -> str:
        latest = f"max by (UUID, GPU_I_ID, xid) (max_over_time({selector}{window}))"
        return f"{latest} >= {lifetime.start:.3f}"

    first_shown: dict[tuple[str, float], int] = {}
    searched = Period(lifetime.start, lifetime.end + _LONGEST_OUTAGE)
    for labels, points in search.hourly(server, query, searched):
        for time, at in points:
            first_shown.setdefault((labels.get("UUID", ""), at), search.hour_of(time))
    hours: dict[int, set[str]] = defaultdict(set)
    for (uuid, at), hour in first_shown.items():
        earliest = min(at, hour - HOUR - LONGEST_GAP)
        if any(a <= at and b >= earliest for each in held[uuid] for a, b in _periods(each)):
            hours[hour].add(uuid)

    events: dict[str, dict[tuple[str, int, float], _Event]] = defaultdict(dict)
    for done, hour in enumerate(sorted(hours)):
        server.progress("Reading XIDs", done, len(hours))
        both = select("", one_of("__name__", (XIDS, LAST_XID)), one_of("UUID", hours[hour]))
        for uuid, event in _events(server.samples(both, hour - HOUR - LONGEST_GAP, hour)):
            events[uuid].setdefault((event.instance_id, event.code, event.at), event)
    return events


def _events(found: list[Series]) -> Iterator[tuple[str, _Event]]:
    merged: dict[tuple[str, str, int], dict[str, dict[float, float]]]
    merged = defaultdict(lambda: defaultdict(dict))
    for labels, points in found:
        if (text := labels.get("xid", "")).isdecimal():
            merged[*device_of(labels), int(text)][labels.get("__name__", "")].update(points)
    for (uuid, instance_id, code), families in merged.items():
        before: tuple[float, float] | None = None
        for time, at in sorted(families[LAST_XID].items()):
            total = families[XIDS].get(time, 0)
            # A series begins with its first XID, unless the samples before it were not fetched.
            after, known = before or (time - LONGEST_GAP, 0)
            amount = total - known if at >= after else 1
            yield uuid, _Event(instance_id, code, at, max(1, int(amount)), after)
            before = time, total
