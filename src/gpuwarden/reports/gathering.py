"""Fetches what jobs or a pod used. The number of queries does not grow with that of the jobs."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import asdict

from gpuwarden.base.errors import InputError
from gpuwarden.base.text import quoted
from gpuwarden.reports import parts, search, totals
from gpuwarden.reports.figures import Accuracy, RunFigures, total_of
from gpuwarden.reports.listings import Listings
from gpuwarden.reports.parts import Part
from gpuwarden.reports.period import HOUR, Period, format_time
from gpuwarden.reports.promql import LONGEST_GAP
from gpuwarden.reports.scrapes import Download, Piece, pieces
from gpuwarden.reports.search import Batch, Sighting
from gpuwarden.reports.server import PrometheusClient
from gpuwarden.reports.subjects import Member, Subject, member_of, slurm_id
from gpuwarden.reports.totals import NodeTotals

_MAX_BARS = 24
_SHORTEST_BAR = 5
# A report on several jobs reads the devices' samples only within both of these limits.
_MAX_PIECES = 150
_MAX_GPU_HOURS = 1500
# Without totals, a job that a scrape listed this close to the period's end counts as running.
_STILL_LISTED = 60

_Plan = list[tuple[Batch, list[Piece]]]


class Gathered(NamedTuple):
    """All that the server has on the subject of a report."""

    parts: list[Part]
    lifetime: Period
    bars: int
    # The labels of all series that were found, and the latest for each job.
    owners: list[Mapping[str, str]]
    labels: dict[Member, dict[str, str]]
    # Whether totals were left out because they reach beyond the period.
    is_cut: bool
    # False if there were too many readings to fetch.
    has_readings: bool


def gather(
    server: PrometheusClient, subject: Subject, period: Period, *, by_device: bool
) -> Gathered:
    """Fetch the subject's totals and scrapes, and join them. Raises InputError.

    Without `by_device`, scrapes are fetched only where totals are missing.
    """
    counted, cut = totals.find(server, subject, period)
    subject, seen = search.sightings(server, subject, period)
    uncounted = _uncounted(seen, counted, cut)
    wanted = seen if by_device else uncounted
    scraped = search.lifetime(server, subject, wanted, period)
    spans = [each.period for each in counted] + ([scraped] if scraped else [])
    if not spans:
        raise _unknown(server, subject, period)
    lifetime = Period(min(x.start for x in spans), max(x.end for x in spans))
    bars = max(1, min(_MAX_BARS, int(lifetime.seconds / _SHORTEST_BAR))) if by_device else 1
    edges = [lifetime.start + lifetime.seconds * bar / bars for bar in range(bars + 1)]

    is_limited = len({each.member for each in wanted}) > 1
    batches = search.batches(wanted, scraped, period) if scraped else []
    plan = _plan(server, subject, batches, edges, is_limited)
    fetched: Iterable[Download | Listings]
    if plan is None:
        fetched = [listings := Listings(server, subject)]
        listings.fetch(uncounted, period)
    else:
        fetched = _download(server, subject, plan)

    owners = [each.labels for each in counted]
    by_member: dict[Member, list[NodeTotals]] = defaultdict(list)
    for each in counted:
        by_member[each.place[0]].append(each)
    devices: list[parts.ScrapedDevice] = []
    for download in fetched:
        owners += download.owners
        for holding, scrapes in download.scrapes.items():
            devices += parts.summarise(holding, scrapes, by_member[holding[0]], edges)
    if not (found := parts.join(devices, counted, bars)):
        raise _unknown(server, subject, period)
    labels: dict[Member, dict[str, str]] = defaultdict(dict)
    for owner in owners:
        labels[member_of(owner)].update(owner)
    return Gathered(found, lifetime, bars, owners, labels, bool(cut), plan is not None)


def runs_of(found: Gathered, period: Period) -> list[tuple[RunFigures, list[Part]]]:
    """Add up the parts of each run."""
    grouped: dict[tuple[Member, int], list[Part]] = defaultdict(list)
    for part in sorted(found.parts, key=lambda each: each.period):
        grouped[part.member, part.run].append(part)
    return [(_run(each, found.labels[key[0]], period), each) for key, each in grouped.items()]


def _run(run: Sequence[Part], labels: Mapping[str, str], period: Period) -> RunFigures:
    start, end = run[0].period.start, max(each.period.end for each in run)
    return RunFigures(
        id=slurm_id(labels) or None,
        job_id=labels.get("job_id"),
        job_name=labels.get("job_name"),
        run=run[0].run,
        account=labels.get("account"),
        partition=labels.get("partition"),
        cluster=labels.get("cluster"),
        nodes=sorted({each.whole.node_name for each in run if each.whole.node_name}),
        start=format_time(start),
        end=format_time(end),
        seconds=round(end - start, 3),
        is_running=any(_is_running(each, period) for each in run),
        **asdict(total_of([each.whole for each in run])),
        is_estimate=any(each.whole.accuracy is Accuracy.ESTIMATE for each in run),
    )


def _is_running(part: Part, period: Period) -> bool:
    if part.totals:
        return part.totals.is_running
    return not part.seen[0].last.is_last and period.end - part.period.end < _STILL_LISTED


def _unknown(server: PrometheusClient, subject: Subject, period: Period) -> InputError:
    return InputError(
        f"{server.url} knows no {subject.kind} {quoted(subject.name)} that held a GPU "
        f"from {period}; check {subject.advice} and --since"
    )


def _uncounted(
    seen: Sequence[Sighting], counted: Sequence[NodeTotals], cut: Sequence[NodeTotals]
) -> list[Sighting]:
    """Return the sightings that totals do not cover."""
    spans: dict[tuple[Member, str], list[Period]] = defaultdict(list)
    for each in counted:
        if each.is_complete:
            spans[each.place].append(each.period)
    for each in cut:
        spans.pop(each.place, None)
    return [
        each
        for each in seen
        if not any(
            start - LONGEST_GAP <= each.hour <= end + LONGEST_GAP + HOUR
            for start, end in spans.get((each.member, each.node_name), ())
        )
    ]


def _plan(
    server: PrometheusClient,
    subject: Subject,
    batches: list[Batch],
    edges: list[float],
    is_limited: bool,
) -> _Plan | None:
    """Divide the download into pieces. Return None if it would pass the limits."""
    plan: _Plan = []
    count, gpu_seconds = 0, 0.0
    for done, batch in enumerate(batches):
        server.progress("Planning", done, len(batches))
        plan.append((batch, []))
        for stretch in batch.stretches:
            more = list(pieces(stretch, search.skips(server, subject, batch, stretch, edges)))
            plan[-1][1].extend(more)
            fetched = [each.period.seconds for each in more if not each.is_skip]
            count += len(fetched)
            gpu_seconds += sum(fetched) * len(batch.uuids)
            if is_limited and (count > _MAX_PIECES or gpu_seconds > _MAX_GPU_HOURS * HOUR):
                return None
    return plan


def _download(server: PrometheusClient, subject: Subject, plan: _Plan) -> Iterator[Download]:
    done, total = 0, sum(len(each) for _, each in plan)
    for batch, of_batch in plan:
        download = Download(server, subject, batch)
        for piece in of_batch:
            server.progress("Reading scrapes", done, total)
            download.fetch(piece)
            done += 1
        yield download
