"""One job or pod. Every query reads series that exist only while it holds the device."""

from grafana_foundation_sdk.builders.dashboard import Dashboard, Row

from dashboards.frame import TEAM, choice, chosen, frame, link, with_filters
from dashboards.hardware import with_hardware
from dashboards.panels import (
    BYTES,
    COUNT,
    DEVICE,
    KWH,
    RATIO,
    WATTS,
    WHOLE_RANGE,
    graph,
    hours,
    listing,
    number,
    with_slice,
)


def _own(name: str) -> str:
    return f"gpuwarden:{name}{{{chosen('source')}, {chosen('owner')}}}"


def owner() -> Dashboard:
    holdings = "gpuwarden:holding:info"
    offered = f"{holdings}{{{', '.join(map(chosen, ('source', *TEAM)))}}}"
    board = frame("owner", "Job or pod", "The devices of one job or pod, while it held them.")
    board.with_variable(choice("source", "Source", holdings))
    with_filters(board, f"{holdings}{{{chosen('source')}}}")
    board.with_variable(choice("owner", "Job or pod", offered))
    _with_devices(_with_totals(board))
    return with_hardware(board, _own("holding:info"), prefix="{{node_name}} ")


def _with_totals(board: Dashboard) -> Dashboard:
    def total(figure: str) -> str:
        """Keep clusters apart, since each may have a job with this id."""
        return f"max by (cluster, owner) ({_own(f'owner:{figure}')})"

    def over_range(function: str, figure: str) -> str:
        return f"{function}_over_time(({total(figure)}){WHOLE_RANGE})"

    held = hours(f"group by (cluster, owner) ({_own('holding:info')})")
    gpus, idle_ratio = _own("holding:gpus"), _own("holding:idle_ratio")
    idle = hours(f"sum by (cluster, owner) ({gpus} * {idle_ratio})")
    measured = hours(f"sum by (cluster, owner) ({gpus} and {idle_ratio})")
    numbers = (
        ("GPU-hours", "Slices and shares count as parts of a GPU.", COUNT, hours(total("gpus"))),
        ("Idle GPU-hours", "The measured GPU-hours less the busy ones.", COUNT, idle),
        ("Idle", "The idle part of the measured GPU-hours.", RATIO, f"{idle} / ({measured})"),
        (
            "Mean activity",
            "The mean over the time in which all of the owner's devices were measured.",
            RATIO,
            over_range("avg", "activity_ratio"),
        ),
        (
            "Peak memory",
            "The peak of the memory used on all of the owner's devices together.",
            BYTES,
            f"max by (cluster, owner) (max_over_time({_own('owner:memory_used_bytes')}[$__range]))",
        ),
        (
            "Energy (estimate)",
            "The owner's mean power, multiplied by the time for which it held a device.",
            KWH,
            f"{over_range('avg', 'estimated_power_watts')} * {held} / 1000",
        ),
    )
    board.with_row(Row("In the time range"))
    for title, description, unit, expr in numbers:
        board.with_panel(number(title, description, unit, expr, legend="{{cluster}} {{owner}}"))
    return board.with_panel(
        listing(
            "Devices",
            "All devices that the job or pod held in the time range.",
            "group by (cluster, node_name, gpu, GPU_I_ID, UUID, user, account, partition) "
            f"(last_over_time({_own('holding:info')}[$__range]))",
            link=link("node", "node_name"),
            width=24,
        )
    )


def _with_devices(board: Dashboard) -> Dashboard:
    own_use = "On a shared device, this shows only the owner's own use, if that is known."
    graphs = (
        ("Activity", own_use, RATIO, "activity_ratio"),
        ("Memory", own_use, BYTES, "memory_used_bytes"),
        (
            "Power (estimate)",
            "The GPU's power, divided by slice size and by the owner's share.",
            WATTS,
            "estimated_power_watts",
        ),
        ("GPUs", "The part of each GPU that the owner holds.", COUNT, "gpus"),
    )
    board.with_row(Row("By device"))
    for title, description, unit, figure in graphs:
        lines = {"{{node_name}} " + DEVICE: with_slice(_own(f"holding:{figure}"))}
        board.with_panel(graph(title, description, unit, lines))
    return board
