"""The report on what each team used, and what that costs."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from msgspec import Struct

from gpuwarden.base.errors import InputError
from gpuwarden.base.text import first_few, quoted
from gpuwarden.reports.period import HOUR, Period, format_time, hours
from gpuwarden.reports.prices import Price, price_of
from gpuwarden.reports.promql import JOB_FILES, KUBELET, SLURM, OwnerSelection
from gpuwarden.reports.server import PrometheusClient
from gpuwarden.reports.team_counters import (
    START,
    TEAMS,
    CountedUsage,
    CounterKey,
    Growth,
    NodeKey,
    can_select,
    read_growth,
)
from gpuwarden.reports.uncounted import stopped_nodes, uncounted_nodes

# The labels of a row, and the sources that have them. A Slurm job in a pod is counted by both.
GROUPINGS = {**TEAMS, "model": (("model", "source"), (SLURM, JOB_FILES, KUBELET))}


class BillFigures(Struct):
    """What some teams used. None means unmeasured, or that a model has no price."""

    gpu_hours: float
    measured_gpu_hours: float
    busy_gpu_hours: float | None
    idle_gpu_hours: float | None
    energy_joules: float | None
    cost: float | None


class BillRow(BillFigures):
    owner: dict[str, str | None]
    gpu_hours_by_model: dict[str, float]


class Bill(Struct):
    """The output of `report usage`. The field names are the keys of its JSON."""

    report: str
    by: str
    start: str
    end: str
    rows: list[BillRow]
    total: BillFigures
    # For a GPU-hour, of each model that was used.
    prices: dict[str, float | None]
    notes: list[str]
    warnings: list[str]


def bill(
    server: PrometheusClient,
    by: str,
    period: Period,
    selection: OwnerSelection,
    prices: Sequence[Price],
) -> Bill:
    """Add up the teams' counters for the period, in a row for each `by`. Raises InputError."""
    labels, sources = GROUPINGS[by]
    if not can_select(selection):
        raise InputError(
            "--label: usage is counted for each namespace, not for each pod or container; "
            "use 'gpuwarden report pod'"
        )
    growth = read_growth(server, period, selection)
    used = {key: each for key, each in growth.amounts.items() if each.held}
    billed = {key: each for key, each in used.items() if key.source in sources}
    if not billed:
        raise InputError(_why_empty(server, by, period, used))
    fitting = {model: price_of(model, prices) for model in sorted({e.model for e in billed})}
    rates = {model: each and each.amount for model, each in fitting.items()}
    teams = defaultdict[tuple[str, ...], dict[CounterKey, CountedUsage]](dict)
    for key, amounts in billed.items():
        teams[tuple(getattr(key, name) for name in labels)][key] = amounts
    rows = [
        BillRow(
            **_figures(counters, rates),
            owner={name: text or None for name, text in zip(labels, team, strict=True)},
            gpu_hours_by_model={model: hours(each) for model, each in _by_model(counters).items()},
        )
        for team, counters in sorted(teams.items())
    ]
    rows.sort(key=lambda row: -row.gpu_hours)
    uncounted = stopped_nodes(server, period, selection, sources)
    uncounted.update(uncounted_nodes(server, period, selection, sources, growth))
    notes = [*_notes(by, growth, billed, used), *_about_uncounted(list(uncounted))]
    notes += _about_prices(prices, fitting) if prices else ()
    start, end, total = format_time(period.start), format_time(period.end), _figures(billed, rates)
    return Bill("usage", by, start, end, rows, BillFigures(**total), rates, notes, server.warnings)


def _by_model(counters: Mapping[CounterKey, CountedUsage]) -> dict[str, float]:
    seconds = defaultdict[str, float](float)
    for key, amounts in counters.items():
        seconds[key.model] += amounts.held
    return dict(sorted(seconds.items()))


def _figures(
    counters: Mapping[CounterKey, CountedUsage], rates: Mapping[str, float | None]
) -> dict[str, Any]:
    held, measured, busy, energy = CountedUsage.total(counters.values())
    costs = [
        None if (rate := rates[model]) is None else rate * seconds / HOUR
        for model, seconds in _by_model(counters).items()
    ]
    return {
        "gpu_hours": hours(held),
        "measured_gpu_hours": hours(measured),
        "busy_gpu_hours": hours(busy) if measured else None,
        "idle_gpu_hours": hours(max(0.0, measured - busy)) if measured else None,
        "energy_joules": None if energy is None else round(energy, 3),
        "cost": None if None in costs else round(sum(filter(None, costs)), 4),
    }


def _why_empty(
    server: PrometheusClient, by: str, period: Period, used: Mapping[CounterKey, CountedUsage]
) -> str:
    if used:
        fitting = (name for name, (_, of) in GROUPINGS.items() if any(e.source in of for e in used))
        return f"no {by} used a GPU from {period}, but others did; try --by {next(fitting)}"
    return (
        f"{server.url} has no usage from {period}; check --since and --label, and that the agents "
        f"serve, and relabelling keeps, gpuwarden_usage_gpu_seconds_total and {START}"
    )


def _notes(
    by: str,
    growth: Growth,
    billed: Mapping[CounterKey, CountedUsage],
    used: Mapping[CounterKey, CountedUsage],
) -> Iterator[str]:
    if left_out := sum(each.held for key, each in used.items() if key not in billed):
        yield (
            f"Another {left_out / HOUR:.2f} GPU-hours have no {by}, and are left out. "
            "Use --by model to see all sources."
        )
    of_pods = {key.node for key in billed if key.source == KUBELET}
    if both := sorted(of_pods & {key.node for key in billed if key.source != KUBELET}):
        yield (
            f"Both pods and jobs held GPUs on {_named(both)}. If the jobs ran inside the pods, the "
            "total counts them twice. Choose one with --label source=kubelet or source=slurm."
        )
    if crowded := sorted({key.node for key in billed if key.overflow and by != "model"}):
        yield (
            f"Some hours have no {by}, because there are too many teams on {_named(crowded)}. "
            "'gpuwarden usage' on the node has their owners."
        )
    if cut := sorted(growth.cut_nodes):
        yield (
            f"The server has no data from before the period for {_named(cut)}, so use counts from "
            "the first scrape that it has. Check the server's retention."
        )
    elif not growth.has_history:
        yield (
            "The server has no data from before the period, so the first part of it may be "
            "missing. Check the server's retention."
        )
    unmetered = sum(each.held for each in billed.values() if each.energy is None)
    if unmetered and any(each.energy for each in billed.values()):
        yield f"The energy leaves out {unmetered / HOUR:.2f} GPU-hours, in which none was measured."


def _about_uncounted(nodes: Sequence[NodeKey]) -> Iterator[str]:
    if nodes:
        yield (
            f"GPUs were held on {_named(sorted(nodes))} while the agent there had no usage "
            "counters. That time is left out. 'gpuwarden report idle --by job' or '--by pod' "
            "estimates it."
        )


def _about_prices(prices: Sequence[Price], fitting: Mapping[str, Price | None]) -> Iterator[str]:
    for model in (model for model, price in fitting.items() if price is None):
        yield f"The model {quoted(model)} has no --price, so whoever used it has no cost."
    for price in (each for each in prices if each.words and each not in fitting.values()):
        yield f"The --price for {quoted(price.model)} applies to no model that was used."


def _named(nodes: Sequence[NodeKey]) -> str:
    return first_few([each.name for each in nodes])
