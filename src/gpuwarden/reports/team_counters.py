"""Reads how much the teams' counters grew in a period, from a few of their samples.

A counter is 0 at its start time and never falls, so its growth is its last value in the period less
its last value before it. `increase` would read every sample, and miss a counter's first one.

A counter goes only after a week without use, or with all the others of its node. So a look every
few days sees all the last values of a node that has kept a counter since the look before. Only the
other nodes' samples are read in full.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from itertools import pairwise
from statistics import median_low
from typing import NamedTuple, Self

from gpuwarden.reports.period import HOUR, Period
from gpuwarden.reports.promql import (
    INFO,
    KUBELET,
    SLURM,
    OwnerSelection,
    equal,
    one_of,
    owner_labels,
)
from gpuwarden.reports.server import PrometheusClient, TooMuchError

START = "gpuwarden_usage_start_timestamp_seconds"
_HELD, _MEASURED, _BUSY, _ENERGY = _FAMILIES = tuple(
    f"gpuwarden_usage_{name}_total"
    for name in ("gpu_seconds", "measured_gpu_seconds", "busy_gpu_seconds", "energy_joules")
)
# For each kind of team, the labels that name one, and the sources that have them.
TEAMS: dict[str, tuple[tuple[str, ...], tuple[str, ...]]] = {
    "account": (("account",), (SLURM,)),
    "user": (("user",), (SLURM,)),
    "partition": (("partition",), (SLURM,)),
    "namespace": (("namespace",), (KUBELET,)),
}
_LOOK_PERIOD = 72 * HOUR
# A stretch this short is read in full, instead of searched for the edge of an outage.
_SHORT = 3 * HOUR
# How far back to look for a node's last scrape before the period, in turn.
_LOOKBACKS = (0, HOUR, 6 * HOUR, 48 * HOUR, 14 * 24 * HOUR)
# Longer than a server goes on showing a series's last sample.
_PAST_LOOKBACK = "15m"


class NodeKey(NamedTuple):
    cluster: str
    name: str


class CounterKey(NamedTuple):
    """One team's counters on one node, from one start time on, whoever scraped them."""

    node: NodeKey
    source: str
    model: str
    user: str
    account: str
    partition: str
    namespace: str
    # Set on the counter for all teams beyond the most that a node keeps apart.
    overflow: str
    start: float

    @classmethod
    def of(cls, scraped: Mapping[str, str], start: float) -> Self:
        """Read the agent's labels. A target's label of the same name makes one exported_NAME."""
        labels = owner_labels(scraped)
        source, model, *team, overflow = (
            labels.get(f"exported_{name}") or labels.get(name, "") for name in cls._fields[1:-1]
        )
        # The counter for all other teams has no such labels, so any on it are the target's.
        team = [""] * len(team) if overflow else team
        return cls._make((node_of(labels), source, model, *team, overflow, start))

    @property
    def identity(self) -> Self:
        """The same under any `cluster`, since that label may be added or changed later."""
        return self._replace(node=NodeKey("", self.node.name))


class CountedUsage(NamedTuple):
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
        return self.combined(earlier, lambda now, then: max(0.0, now - then))

    def combined(self, other: Self, function: Callable[[float, float], float]) -> Self:
        """Go figure by figure, since each is a series of its own that may lack a sample."""
        pairs = zip(self, other, strict=True)
        held, measured, busy, energy = (function(a or 0.0, b or 0.0) for a, b in pairs)
        return type(self)(held, measured, busy, energy or None)


class Growth(NamedTuple):
    """What the counters counted in a period."""

    amounts: dict[CounterKey, CountedUsage]
    # The nodes whose counters are older than the period, which the server's data is not.
    cut_nodes: set[NodeKey]
    # False if the server has nothing from the two weeks before the period.
    has_history: bool


_Values = dict[CounterKey, CountedUsage]
_Choose = Callable[[float, float], float]


def read_growth(server: PrometheusClient, period: Period, selection: OwnerSelection) -> Growth:
    """Return what the chosen counters counted in the period. Raises InputError."""
    if selection.pod_labels:
        selection = selection.where(equal("overflow", ""))  # its namespace is the target's
    return _Reader(server, selection).growth(period)


def can_select(selection: OwnerSelection) -> bool:
    """Whether counters can be chosen so. Any `pod` or `container` on them is the target's."""
    return selection.pod_labels <= {"namespace"}


def on_nodes(selection: OwnerSelection, nodes: Iterable[NodeKey]) -> OwnerSelection:
    """Keep the series of these nodes. There must be at least one."""
    return _joined(
        selection.where(equal("cluster", cluster), one_of("node_name", names))
        for cluster, names in _by_cluster(nodes).items()
    )


def off_nodes(selection: OwnerSelection, nodes: Iterable[NodeKey]) -> OwnerSelection:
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


def node_of(labels: Mapping[str, str]) -> NodeKey:
    return NodeKey(labels.get("cluster", ""), labels.get("node_name", ""))


def _by_cluster(nodes: Iterable[NodeKey]) -> dict[str, list[str]]:
    found = defaultdict[str, list[str]](list)
    for cluster, name in sorted(nodes):
        found[cluster].append(name)
    return found


def _joined(selections: Iterable[OwnerSelection]) -> OwnerSelection:
    return OwnerSelection(tuple(choice for each in selections for choice in each.choices))


def _nodes(counters: Iterable[CounterKey]) -> set[NodeKey]:
    return {each.node for each in counters}


def _keep(
    values: _Values, more: Iterable[tuple[CounterKey, CountedUsage]], choose: _Choose = max
) -> None:
    """Add `more` to `values`, and keep each counter's latest figures, or with `min` its first."""
    for counter, amounts in more:
        kept = values.get(counter)
        values[counter] = amounts if kept is None else kept.combined(amounts, choose)


def _by_identity(values: _Values, choose: _Choose = max) -> _Values:
    found: _Values = {}
    _keep(found, ((counter.identity, each) for counter, each in values.items()), choose)
    return found


class _Reader:
    def __init__(self, server: PrometheusClient, selection: OwnerSelection) -> None:
        self._server, self._selection = server, selection
        self._last: _Values = {}
        # The stretch in which each counter was first seen.
        self._first_seen: dict[CounterKey, Period] = {}
        # The targets that served each counter. They tell machines of one name apart.
        self._targets = defaultdict[CounterKey, set[int]](set)

    def growth(self, period: Period) -> Growth:
        count = math.ceil(period.seconds / _LOOK_PERIOD)
        times = [period.start + period.seconds * n / count for n in range(count)]
        first = left = self._look(period.start)
        _keep(self._last, first.items())
        for done, (start, end) in enumerate(pairwise((*times, period.end))):
            self._server.progress("Reading the counters", done, count)
            right = self._look(end)
            self._cover(Period(start, end), left, right)
            left = right
        before, cut_nodes = self._values_before(period.start, first)
        last = _by_identity(self._last)
        # A counter that was seen in several clusters has its growth in only one of them.
        grown = {
            key: last.pop(key.identity, CountedUsage()).since(
                before.get(key.identity, CountedUsage())
            )
            for key in self._last
        }
        return Growth(grown, cut_nodes, bool(first) or self._has_data_before(period.start))

    def _cover(self, stretch: Period, left: _Values, right: _Values) -> None:
        """Find the last value of each counter in a stretch, given the looks at both its ends."""
        kept = left.keys() & right.keys()
        staying = {target for each in kept for target in self._targets[each]}
        steady = _nodes(kept) - _nodes(e for e in left if staying.isdisjoint(self._targets[e]))
        if not steady and (left or right) and stretch.seconds > _SHORT:
            earlier, later = _halves(stretch)
            middle = self._look(earlier.end)
            self._cover(earlier, left, middle)
            self._cover(later, middle, right)
            return
        for found in (self._read(off_nodes(self._selection, steady), stretch), right):
            _keep(self._last, found.items())
            for counter in found:
                self._first_seen.setdefault(counter, stretch)

    def _values_before(self, start: float, first: _Values) -> tuple[_Values, set[NodeKey]]:
        """Return the last values before `start`, by identity, and the nodes that have none."""
        before = _by_identity(first)

        def older_than(time: float) -> list[CounterKey]:
            return [e for e in self._last if e.start < time and e.identity not in before]

        for near, far in pairwise(_LOOKBACKS):
            if names := {each.node.name for each in older_than(start - near)}:
                # Not the report's selection, since the target may have had other labels then.
                nodes = OwnerSelection().where(one_of("node_name", names))
                before = _by_identity(self._read(nodes, Period(start - far, start - near))) | before
        reach, seen = start - _LOOKBACKS[-1], _nodes(before)
        cut = older_than(reach)
        young = [
            each
            for each in older_than(start)
            if each.start >= reach and each.identity.node not in seen
        ]
        # If the server was collecting, no earlier period had a young counter, so this one gets it.
        if young and not self._has_data_before(start):
            cut += young
        oldest: _Values = {}
        for stretch in {self._first_seen[each] for each in cut}:
            wanted = {each for each in cut if self._first_seen[each] == stretch}
            found = self._read(self._selection, stretch, min, _nodes(wanted))
            oldest |= {each: found.get(each, self._last[each]) for each in wanted}
        return before | _by_identity(oldest, min), _nodes(cut)

    def _has_data_before(self, time: float) -> bool:
        # One GPU of each node is enough, and has far fewer samples than all.
        query = f'count(present_over_time({INFO}{{gpu="0"}}[%ds]))'
        return any(self._server.at(query % far, time) for far in _LOOKBACKS[1:])

    def _look(self, time: float) -> _Values:
        def query(family: str) -> str:
            plain = self._selection.query(family)
            if family != _ENERGY:
                return plain
            # A counter that has begun anew may have no energy yet, and the old one's lingers.
            own, of_start = (
                self._selection.query(e, "timestamp({})".format) for e in (family, START)
            )
            # But with remote write, the energy can also be a scrape behind its start time.
            now, then = (
                self._selection.query(START, each.format)
                for each in ("{}", f"{{}} offset {_PAST_LOOKBACK}")
            )
            return f"{plain} and ({own} == {of_start} or {now} == {then})"

        return self._values(query, self._ask(query(START), time), time, max)

    def _read(
        self,
        among: OwnerSelection,
        stretch: Period,
        choose: _Choose = max,
        nodes: Collection[NodeKey] = (),
        *,
        guess: bool = True,
    ) -> _Values:
        """Read all samples of a stretch, and return each counter's highest or lowest values."""
        selection = on_nodes(among, nodes) if nodes else among

        def query(family: str, function: _Choose = choose) -> str:
            over = f"{function.__name__}_over_time"
            return selection.query(family, lambda each: f"{over}({each}{_range(stretch)})")

        cuts = []
        try:
            if not (newest := self._ask(query(START, max), stretch.end)):
                return {}
            oldest = self._ask(query(START, min), stretch.end)
            single = {key: start for key, start in newest.items() if oldest.get(key) == start}
            found = self._values(query, single, stretch.end, choose)
            # These series hold one counter after another.
            mixed = {key: start for key, start in newest.items() if key not in single}
            if not mixed or stretch.seconds < 0.1:
                return found
            nodes = {node_of(dict(key)) for key in mixed}
            # They change at a start time, if the clocks agree. Halving in turn bounds the depth.
            cuts = [e for e in mixed.values() if guess and stretch.start + 1 < e < stretch.end - 1]
        except TooMuchError:
            if stretch.seconds < HOUR:
                raise
            found = {}
        for part in _split(stretch, median_low(cuts)) if cuts else _halves(stretch):
            _keep(found, self._read(among, part, choose, nodes, guess=not cuts).items(), choose)
        return found

    def _values(
        self,
        query: Callable[[str], str],
        starts: Mapping[frozenset[tuple[str, str]], float],
        time: float,
        choose: _Choose,
    ) -> _Values:
        """Join the families by their labels. `choose` picks among the scrapers of one counter."""
        if not starts:
            return {}
        held, measured, busy, energy = (self._ask(query(each), time) for each in _FAMILIES)
        found: _Values = {}
        for key, start in starts.items():
            if key in held:
                each = CountedUsage(
                    held[key], measured.get(key, 0), busy.get(key, 0), energy.get(key)
                )
                counter = CounterKey.of(dict(key), start)
                _keep(found, [(counter, each)], choose)
                self._targets[counter].add(_target(key))
        return found

    def _ask(self, query: str, time: float) -> dict[frozenset[tuple[str, str]], float]:
        return {
            frozenset(pair for pair in labels.items() if pair[0] != "__name__"): value
            for labels, points in self._server.at(query, time)
            for _, value in points
        }


def _target(labels: Iterable[tuple[str, str]]) -> int:
    """Return a number that is the same for all counters from one target of the scrapes."""
    own = CounterKey._fields[1:-1]
    return hash(frozenset(e for e in labels if e[0].removeprefix("exported_") not in own))


def _range(stretch: Period) -> str:
    return f"[{math.ceil(stretch.seconds * 1000)}ms]"


def _halves(stretch: Period) -> tuple[Period, Period]:
    return _split(stretch, (stretch.start + stretch.end) / 2)


def _split(stretch: Period, time: float) -> tuple[Period, Period]:
    return Period(stretch.start, time), Period(time, stretch.end)
