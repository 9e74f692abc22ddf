"""Finds the nodes whose GPUs had owners while the node had no usage counters."""

import math
from collections.abc import Sequence

from gpuwarden.reports.period import HOUR, Period
from gpuwarden.reports.promql import OWNER, OwnerSelection, one_of
from gpuwarden.reports.server import PrometheusClient, Series, in_parts
from gpuwarden.reports.team_counters import START, Growth, NodeKey, node_of, off_nodes, on_nodes

_NODES_AT_ONCE = 50
_SECONDS_AT_ONCE = 72 * HOUR
# A counter may be made a little after its first owner is shown, and clocks differ.
_SLACK = 60


def uncounted_nodes(
    server: PrometheusClient,
    period: Period,
    selection: OwnerSelection,
    sources: Sequence[str],
    growth: Growth,
) -> dict[NodeKey, float]:
    """Return those nodes, each with the time from which it has counters, or infinity."""
    since: dict[NodeKey, float] = {}
    for counter in (each for each in growth.amounts if each.source in sources):
        since[counter.node] = min(counter.start, since.get(counter.node, math.inf))
    owners = selection.where(one_of("source", sources))

    def present(chosen: OwnerSelection, seconds: int, offset: int = 0) -> str:
        window = f"[{seconds}s]" + (f" offset {offset}s" if offset else "")
        found = chosen.query(OWNER, lambda each: f"present_over_time({each}{window})")
        return f"group by (cluster, node_name) {found}"

    def without_counters(first: int, last: int) -> list[Series]:
        return server.at(present(off_nodes(owners, since), last - first + 1), last)

    start, end = math.ceil(period.start), math.floor(period.end)
    # An owner of the last moments may not have its counter yet.
    last = end - _SLACK if since else end
    found = list(in_parts(without_counters, start + 1, last, _SECONDS_AT_ONCE, HOUR))
    ends = {node: min(end, math.floor(time) - _SLACK) for node, time in since.items()}
    late = [
        present(on_nodes(owners, [node]), until - start, end - until)
        for node, until in ends.items()
        if until > start
    ]

    def before_counters(first: int, last: int) -> list[Series]:
        return server.at(" or ".join(late[first : last + 1]), end)

    found += in_parts(before_counters, 0, len(late) - 1, _NODES_AT_ONCE)
    return {node: since.get(node, math.inf) for node in (node_of(each.labels) for each in found)}


def stopped_nodes(
    server: PrometheusClient, period: Period, selection: OwnerSelection, sources: Sequence[str]
) -> set[NodeKey]:
    """Return the nodes that have owners but no counters at the end of the period."""
    owners, same = selection.where(one_of("source", sources)), "on (cluster, node_name, source)"
    earlier = f"offset {_SLACK}s"
    query = (
        f"{owners.query(OWNER)} and {same} {owners.query(OWNER, f'{{}} {earlier}'.format)}"
        f" unless {same} ({START} or {START} {earlier})"
    )
    found = server.at(f"group by (cluster, node_name) ({query})", period.end)
    return {node_of(each.labels) for each in found}
