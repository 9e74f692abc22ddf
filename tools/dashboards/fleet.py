"""The fleet: allocation, waste, energy and health."""

from grafana_foundation_sdk.builders.dashboard import Dashboard, Row

from dashboards import states
from dashboards.frame import TEAM, chosen, frame, link, with_filters
from dashboards.health import with_health
from dashboards.panels import (
    COUNT,
    KWH,
    RATIO,
    WATTS,
    WHOLE_RANGE,
    graph,
    hours,
    listing,
    number,
)


def fleet() -> Dashboard:
    board = frame("fleet", "Fleet", "Allocation, waste, energy and health of all GPUs.")
    with_filters(board, "gpuwarden:holding:info")
    return with_health(_with_energy(_with_waste(_with_allocation(board))))


def _with_allocation(board: Dashboard) -> Dashboard:
    totals = {state: f"sum({expr})" for state, expr in states.by_node().items()}
    board.with_row(Row("Allocation"))
    for state, meaning in states.MEANINGS.items():
        board.with_panel(
            number(f"{state.capitalize()} GPUs", meaning, COUNT, totals[state], width=3)
        )
    return (
        board.with_panel(
            number(
                "Activity",
                "The mean activity of all measured GPUs, including free ones.",
                RATIO,
                "avg(gpuwarden:board:activity_ratio)",
                width=6,
            )
        )
        .with_panel(graph("GPUs", states.NOTE, COUNT, totals))
        .with_panel(
            listing(
                "Free GPUs by node",
                "On a partitioned GPU, only slices count. Space outside any slice does not.",
                "sort_desc(gpuwarden:node:free_gpus)",
                value="Free GPUs",
                link=link("node", "node_name"),
            )
        )
    )


def _with_waste(board: Dashboard) -> Dashboard:
    team = f"{{{', '.join(map(chosen, TEAM))}}}"
    idle = (
        "sum by (cluster, source, owner, user, account) "
        f"(gpuwarden:holding:gpus{team} * gpuwarden:holding:idle_ratio{team})"
    )
    note = "The top 20 in the time range. Idle hours are the measured ones less the busy ones."
    return (
        board.with_row(Row("Waste"))
        .with_panel(
            listing(
                "Idle GPU-hours by owner",
                f"{note} Only this table follows the user, account, partition and namespace. "
                "It misses short jobs, which the dashboard Usage counts.",
                f"sort_desc(topk(20, {hours(idle)}))",
                value="Idle GPU-hours",
                link=link("owner", "source", "owner"),
            )
        )
        .with_panel(
            listing(
                "Idle GPU-hours by node",
                note,
                f"sort_desc(topk(20, {hours(states.by_node()['idle'])}))",
                value="Idle GPU-hours",
                link=link("node", "node_name"),
            )
        )
    )


def _with_energy(board: Dashboard) -> Dashboard:
    joules = "max by (UUID) (gpuwarden_board_energy_joules_total)"
    power = "gpuwarden:device:estimated_power_watts"
    return (
        board.with_row(Row("Energy"))
        .with_panel(
            graph(
                "Power",
                "The power of GPUs that report energy. A slice's part is estimated by size.",
                WATTS,
                {
                    "all GPUs": "sum(gpuwarden:board:power_watts)",
                    "allocated (estimate)": f"sum({power} * gpuwarden:device:allocated)",
                    "unused (estimate)": f"sum({power} * gpuwarden:device:idle)",
                },
                width=20,
            )
        )
        .with_panel(
            number(
                "Energy",
                "The energy used in the time range by all GPUs that report it.",
                KWH,
                f"sum(increase(({joules}){WHOLE_RANGE})) / 3.6e6",
            ).height(8)
        )
    )
