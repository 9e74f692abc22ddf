"""Reads how much the teams' counters grew in a period, from a few of their samples.

A counter is 0 at its start time and never falls, so its growth is its last value in the period less
its last value before it. `increase` would read every sample, and miss a counter's first one.

A counter goes only after a week without use, or with all the others of its node. So a look every
few days sees all the last values of a node that has kept a counter since the look before. Only the
other nodes' samples are read in full.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from itertools import pairwise
from operator import attrgetter
from typing import NamedTuple, Self

from gpuwarden.reports.period import Period
from gpuwarden.reports.promql import INFO, Selection, equal, one_of, owner_labels
from gpuwarden.reports.server import Server, TooMuchError

START = "gpuwarden_usage_start_timestamp_seconds"
_HELD, _MEASURED, _BUSY, _ENERGY = _FAMILIES = tuple(
    f"gpuwarden_usage_{name}_total"
    for name in ("gpu_seconds", "measured_gpu_seconds", "busy_gpu_seconds", "energy_joules")
)
_HOUR = 3600
_LOOK_PERIOD = 72 * _HOUR
# A stretch this short is read in full, instead of searched for the edge of an outage.
_SHORT = 3 * _HOUR
# How far back to look for a node's last scrape before the period, in turn.
_LOOKBACKS = (0, _HOUR, 6 * _HOUR, 48 * _HOUR, 14 * 24 * _HOUR)


class Node(NamedTuple):
    cluster: str
    name: str


class Counter(NamedTuple):
    """One team's counters on one node, from one start time on, whoever scraped them."""

    node: Node
    source: str
    model: str
    user: str
    account: str
    partition: str
    namespace: str
    # Set on the counter for all teams beyond the most that a node keeps apart.
    overflow: str
    start: float


class Amounts(NamedTuple):
    """GPU-seconds, and joules if any were measured."""

    held: float = 0.0
    measured: float = 0.0
    busy: float = 0.0
    energy: float | None = None

    @classmethod
    def total(cls, parts: Iterable[Self]) -> Self:
        held, measured, busy, energy = zip(cls(), *parts, strict=True)
        joules = [each for each in energy if each is not None]
        return cls(sum(held), sum(measured), sum(busy), sum(joules) if joules else None)

    def since(self, earlier: Self) -> Self:
        pairs = zip(self.ordered, earlier.ordered, strict=True)
        held, measured, busy, energy = (max(0.0, now - then) for now, then in pairs)
        return type(self)(held, measured, busy, energy or None)

    @property
    def ordered(self) -> tuple[float, ...]:
        """The figures in a form that is larger for a later value of the same counter."""
        return self.held, self.measured, self.busy, self.energy or 0.0


class Growth(NamedTuple):
    """What the counters counted in a period."""

    amounts: dict[Counter, Amounts]
    # The nodes whose counters are older than the period, which the server's data is not.
    cut_nodes: set[Node]


_Values = dict[Counter, Amounts]


def read_growth(server: Server, period: Period, selection: Selection) -> Growth:
    return _Reader(server, selection).growth(period)


def can_select(selection: Selection) -> bool:
    """Whether counters can be chosen so. Any `pod` or `container` on them is the target's."""
    return selection.pod_labels <= {"namespace"}


def on_nodes(selection: Selection, nodes: Iterable[Node]) -> Selection:
    """Keep the series of these nodes. There must be at least one."""
    return _joined(
        selection.where(equal("cluster", cluster), one_of("node_name", names))
        for cluster, names in _by_cluster(nodes).items()
    )


def off_nodes(selection: Selection, nodes: Iterable[Node]) -> Selection:
    """Keep the series of all other nodes."""

    def none_of(label: str, texts: Iterable[str]) -> str:
        return one_of(label, texts).replace("=~", "!~", 1)

    if not (clusters := _by_cluster(nodes)):
        return selection
    within = (
        selection.where(equal("cluster", cluster), none_of("node_name", names))
        for cluster, names in clusters.items()
    )
    return _joined((*within, selection.where(none_of("cluster", clusters))))


def node_of(labels: Mapping[str, str]) -> Node:
    return Node(labels.get("cluster", ""), labels.get("node_name", ""))


def _by_cluster(nodes: Iterable[Node]) -> dict[str, list[str]]:
    found = defaultdict[str, list[str]](list)
    for cluster, name in sorted(nodes):
        found[cluster].append(name)
    return found


def _joined(selections: Iterable[Selection]) -> Selection:
    return Selection(tuple(choice for each in selections for choice in each.choices))


def _nodes(counters: Iterable[Counter]) -> set[Node]:
    return {each.node for each in counters}


def _keep_latest(values: _Values, more: Iterable[tuple[Counter, Amounts]]) -> None:
    for counter, amounts in more:
        kept = values.get(counter)
        if kept is None or amounts.ordered > kept.ordered:
            values[counter] = amounts


class _Reader:
    def __init__(self, server: Server, selection: Selection) -> None:
        self._server, self._selection = server, selection
        self._last: _Values = {}
        # The stretch in which each counter was first seen.
        self._first_seen: dict[Counter, Period] = {}

    def growth(self, period: Period) -> Growth:
        count = math.ceil(period.seconds / _LOOK_PERIOD)
        times = [period.start + period.seconds * n / count for n in range(count)]
        first = left = self._look(period.start)
        _keep_latest(self._last, first.items())
        for done, (start, end) in enumerate(pairwise((*times, period.end))):
            self._server.progress("Reading the counters", done, count)
            right = self._look(end)
            self._cover(Period(start, end), left, right)
            left = right
        before, cut_nodes = self._values_before(period.start, first)
        grown = {key: last.since(before.get(key, Amounts())) for key, last in self._last.items()}
        return Growth(grown, cut_nodes)

    def _cover(self, stretch: Period, left: _Values, right: _Values) -> None:
        """Find the last value of each counter in a stretch, given the looks at both its ends."""
        steady = _nodes(left.keys() & right.keys())
        if not steady and (left or right) and stretch.seconds > _SHORT:
            earlier, later = _halves(stretch)
            middle = self._look(earlier.end)
            self._cover(earlier, left, middle)
            self._cover(later, middle, right)
            return
        for found in (self._read(off_nodes(self._selection, steady), stretch), right):
            _keep_latest(self._last, found.items())
            self._first_seen = dict.fromkeys(found, stretch) | self._first_seen

    def _values_before(self, start: float, first: _Values) -> tuple[_Values, set[Node]]:
        """Return the last values before `start`, and the nodes that have their first instead."""
        before = dict(first)

        def unknown() -> list[Counter]:
            seen = _nodes(before)
            return [each for each in self._last if each.start < start and each.node not in seen]

        for near, far in pairwise(_LOOKBACKS):
            if nodes := _nodes(unknown()):
                stretch = Period(start - far, start - near)
                _keep_latest(before, self._read(on_nodes(self._selection, nodes), stretch).items())
        reach = Period(start - _LOOKBACKS[-1], start)
        cut = unknown()
        # If the server was collecting, no earlier period had a young counter, so this one gets it.
        if any(each.start >= reach.start for each in cut) and self._has_data(reach):
            cut = [each for each in cut if each.start < reach.start]
        for stretch in {self._first_seen[each] for each in cut}:
            wanted = {each for each in cut if self._first_seen[each] == stretch}
            found = self._read(on_nodes(self._selection, _nodes(wanted)), stretch, "min")
            before |= {each: found.get(each, self._last[each]) for each in wanted}
        return before, _nodes(cut)

    def _has_data(self, stretch: Period) -> bool:
        # One GPU of each node is enough, and has far fewer samples than all.
        query = f'count(present_over_time({INFO}{{gpu="0"}}{_range(stretch)}))'
        return bool(self._server.at(query, stretch.end))

    def _look(self, time: float) -> _Values:
        def query(family: str) -> str:
            plain = self._selection.query(family)
            if family != _ENERGY:
                return plain
            # A counter that has begun anew may have no energy yet, and the old one's lingers.
            own, of_start = (
                self._selection.query(e, "timestamp({})".format) for e in (family, START)
            )
            return f"{plain} and {own} == {of_start}"

        return self._values(query, self._ask(query(START), time), time, max)

    def _read(self, selection: Selection, stretch: Period, which: str = "max") -> _Values:
        """Read all samples of a stretch, and return each counter's highest or lowest values."""

        def query(family: str, function: str = which) -> str:
            return selection.query(family, lambda e: f"{function}_over_time({e}{_range(stretch)})")

        try:
            if not (newest := self._ask(query(START, "max"), stretch.end)):
                return {}
            oldest = self._ask(query(START, "min"), stretch.end)
            single = {key: start for key, start in newest.items() if oldest.get(key) == start}
            found = self._values(query, single, stretch.end, max if which == "max" else min)
            # These series hold one counter after another.
            mixed = {node_of(dict(key)) for key in newest.keys() - single.keys()}
            if not mixed or stretch.seconds < 0.1:
                return found
            selection = on_nodes(self._selection, mixed)
        except TooMuchError:
            if stretch.seconds < _HOUR:
                raise
            found = {}
        halves = [self._read(selection, half, which) for half in _halves(stretch)]
        if which == "min":
            return halves[1] | halves[0] | found
        _keep_latest(found, (item for half in halves for item in half.items()))
        return found

    def _values(
        self,
        query: Callable[[str], str],
        starts: Mapping[frozenset[tuple[str, str]], float],
        time: float,
        choose: Callable[..., Amounts],
    ) -> _Values:
        """Join the families by their labels. `choose` picks among the scrapers of one counter."""
        if not starts:
            return {}
        held, measured, busy, energy = (self._ask(query(each), time) for each in _FAMILIES)
        scraped = defaultdict[Counter, list[Amounts]](list)
        for key, start in starts.items():
            if key in held:
                labels = owner_labels(dict(key))
                team = (labels.get(name, "") for name in Counter._fields[1:-1])
                amounts = Amounts(
                    held[key], measured.get(key, 0), busy.get(key, 0), energy.get(key)
                )
                scraped[Counter._make((node_of(labels), *team, start))].append(amounts)
        return {key: choose(each, key=attrgetter("ordered")) for key, each in scraped.items()}

    def _ask(self, query: str, time: float) -> dict[frozenset[tuple[str, str]], float]:
        return {
            frozenset(pair for pair in labels.items() if pair[0] != "__name__"): value
            for labels, points in self._server.at(query, time)
            for _, value in points
        }


def _range(stretch: Period) -> str:
    return f"[{math.ceil(stretch.seconds * 1000)}ms]"


def _halves(stretch: Period) -> tuple[Period, Period]:
    middle = (stretch.start + stretch.end) / 2
    return Period(stretch.start, middle), Period(middle, stretch.end)
