"""The fleet: allocation, waste, energy and health."""

from grafana_foundation_sdk.builders.dashboard import Dashboard, Row

from dashboards.frame import frame, link
from dashboards.health import with_health
from dashboards.panels import (
    COUNT,
    KWH,
    RATIO,
    STATES_NOTE,
    WATTS,
    WHOLE_RANGE,
    graph,
    hours,
    listing,
    number,
)

_STATES = {
    "allocated": "GPUs that a job or a pod holds. A slice counts as its part of a GPU.",
    "idle": "Allocated GPUs that are less than 1 % active.",
    "unmeasured": "Allocated GPUs whose activity is not measured. They may be busy or idle.",
    "free": "GPUs that are known to be unallocated, that answer, and that are not unhealthy.",
    "unknown": "GPUs for which no scheduler reports whether they are allocated.",
}


def fleet() -> Dashboard:
    board = frame("fleet", "Fleet", "Allocation, waste, energy and health of all GPUs.")
    return with_health(_with_energy(_with_waste(_with_allocation(board))))


def _with_allocation(board: Dashboard) -> Dashboard:
    totals = {state: f"sum(gpuwarden:node:{state}_gpus)" for state in _STATES}
    board.with_row(Row("Allocation"))
    for state, meaning in _STATES.items():
        board.with_panel(number(f"{state.capitalize()} GPUs", meaning, COUNT, totals[state]))
    return (
        board.with_panel(
            number(
                "Activity",
                "The mean activity of all measured GPUs, including free ones.",
                RATIO,
                "avg(gpuwarden:board:activity_ratio)",
            )
        )
        .with_panel(graph("GPUs", STATES_NOTE, COUNT, totals))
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
    idle = (
        "sum by (cluster, source, owner, user, account) "
        "(gpuwarden:holding:gpus * (gpuwarden:holding:activity_ratio < bool 0.01))"
    )
    return (
        board.with_row(Row("Waste"))
        .with_panel(
            listing(
                "Idle GPU-hours by owner",
                "The top 20 in the time range. Time that was not measured is not counted.",
                f"sort_desc(topk(20, {hours(idle)}))",
                value="Idle GPU-hours",
                link=link("owner", "source", "owner"),
            )
        )
        .with_panel(
            listing(
                "Idle GPU-hours by node",
                "The top 20 in the time range. Time that was not measured is not counted.",
                f"sort_desc(topk(20, {hours('gpuwarden:node:idle_gpus')}))",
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
                    "idle (estimate)": f"sum({power} * gpuwarden:device:idle)",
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
