"""Fetches only when owners held their devices, for jobs whose readings would be too many."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

from gpuwarden.reports import promql
from gpuwarden.reports.period import HOUR, Period
from gpuwarden.reports.promql import DEVICE, LONGEST_GAP, device_of, one_of, select
from gpuwarden.reports.scrapes import Holding, Scrape, holders_of, own_figures
from gpuwarden.reports.search import Sighting
from gpuwarden.reports.server import PrometheusClient
from gpuwarden.reports.subjects import Subject

_SAMPLES_AT_ONCE = 200_000
# The server reads the devices' series for all of a part, even where no owner was listed.
_LONGEST_PART = 24 * HOUR


class Listings:
    """Like a Download, but its scrapes have no readings, and mark only where something changed."""

    def __init__(self, server: PrometheusClient, subject: Subject) -> None:
        self.scrapes: dict[Holding, list[Scrape]] = defaultdict(list)
        self.owners: list[Mapping[str, str]] = []
        self._server = server
        self._subject = subject

    def fetch(self, seen: Sequence[Sighting], period: Period) -> None:
        parts = list(_parts(seen))
        for done, (start, end) in enumerate(parts):
            self._server.progress("Reading owners", done, len(parts))
            self._take(Period(max(start + 0.001, period.start), min(end, period.end)))

    def _take(self, part: Period) -> None:
        families = one_of("__name__", (promql.OWNER, promql.OWNER_SHARE))
        selectors = self._subject.owners.where(families).selectors("")
        owners = [each for x in selectors for each in self._server.samples(x, *part)]
        if not owners:
            return
        self.owners += [labels for labels, _ in owners]
        gpus = one_of("UUID", (labels.get("UUID", "") for labels, _ in owners))

        def over(function: str, name: str) -> str:
            return f"{function}_over_time({select(name, gpus)}[{part.seconds + 1:.0f}s])"

        # A slice whose id was reused for another size has no known size.
        largest, least = (f"{x} by ({DEVICE}) ({over(x, promql.SIZE)})" for x in ("max", "min"))
        found = self._server.at(f"{largest} == {least}", part.end)
        sizes = {device_of(labels): value for labels, points in found for _, value in points}
        found = self._server.at(over("last", promql.INFO), part.end)
        infos = {device_of(labels): labels for labels, _ in (*owners, *found)}
        for holding, by_time in holders_of(owners).items():
            scrapes, (_, device) = self.scrapes[holding], holding
            for time in sorted(by_time):
                continues = bool(scrapes) and time - scrapes[-1].time <= LONGEST_GAP
                share = own_figures(by_time[time])[0]
                scrape = Scrape(time, continues, infos[device], sizes.get(device), share)
                if continues and scrapes[-1].continues and _is_same(*scrapes[-2:]):
                    scrapes.pop()
                scrapes.append(scrape)


def _is_same(a: Scrape, b: Scrape) -> bool:
    return (a.size, a.part) == (b.size, b.part)


def _parts(seen: Sequence[Sighting]) -> Iterator[Period]:
    samples = Counter[int]()
    for each in seen:
        samples[each.hour] += each.samples
    hours, count = list[int](), 0
    for hour in sorted(samples):
        if hours and (count + samples[hour] > _SAMPLES_AT_ONCE or hour - hours[0] >= _LONGEST_PART):
            yield Period(hours[0] - HOUR, hours[-1])
            hours, count = [], 0
        hours.append(hour)
        count += samples[hour]
    if hours:
        yield Period(hours[0] - HOUR, hours[-1])
