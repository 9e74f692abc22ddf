"""One node: its GPUs and slices."""

from grafana_foundation_sdk.builders.dashboard import Dashboard, Row

from dashboards import states
from dashboards.frame import choice, chosen, frame, link
from dashboards.hardware import with_hardware
from dashboards.health import with_health
from dashboards.panels import (
    BYTES,
    COUNT,
    DEVICE,
    RATIO,
    WATTS,
    graph,
    listing,
    with_slice,
)

_NODE = chosen("node_name")


def _here(name: str) -> str:
    return f"{name}{{{_NODE}}}"


def node() -> Dashboard:
    board = frame("node", "Node", "The GPUs and slices of one node, and who holds them.")
    board.with_variable(choice("node_name", "Node", "gpuwarden_device_up"))
    _with_gpus(_with_devices(_with_inventory(board)))
    return with_health(with_hardware(board, _here("gpuwarden_device_up")), _NODE)


def _with_inventory(board: Dashboard) -> Dashboard:
    device = "cluster, gpu, UUID, GPU_I_ID"
    # The bus id tells missing GPUs apart, and they are all down.
    info = f"max by ({device}, model, profile, pci_bus_id) ({_here('gpuwarden_device_info')})"
    up = f"max by ({device}) ({_here('gpuwarden_device_up')})"
    return (
        board.with_row(Row("Now"))
        .with_panel(
            listing(
                "GPUs and slices",
                "Up is 0 for a device that does not answer, or is missing.",
                f"{info} * on ({device}) group_left () {up}",
                value="Up",
            )
        )
        .with_panel(
            listing(
                "Owners",
                "A Slurm job that runs inside a pod is listed as well as the pod.",
                "group by (cluster, gpu, GPU_I_ID, source, owner, user, account) "
                f"({_here('gpuwarden:holding:info')})",
                link=link("owner", "source", "owner"),
            )
        )
    )


def _with_devices(board: Dashboard) -> Dashboard:
    def lines(figure: str) -> dict[str, str]:
        return {DEVICE: with_slice(_here(f"gpuwarden:device:{figure}"))}

    return (
        board.with_row(Row("Slices and unpartitioned GPUs"))
        .with_panel(
            graph(
                "Activity",
                "A gap means that the device was not measured, not that it was idle.",
                RATIO,
                lines("activity_ratio"),
            )
        )
        .with_panel(graph("Memory", "The GPU memory in use.", BYTES, lines("memory_used_bytes")))
        .with_panel(
            graph(
                "Power (estimate)",
                "A slice gets a part of its GPU's power by its size, however busy it is.",
                WATTS,
                lines("estimated_power_watts"),
            )
        )
        .with_panel(graph("GPUs", states.NOTE, COUNT, states.by_node(_NODE)))
    )


def _with_gpus(board: Dashboard) -> Dashboard:
    return (
        board.with_row(Row("Physical GPUs"))
        .with_panel(
            graph(
                "GPU activity",
                "Slices are weighted by size. There is a gap if any slice is not measured.",
                RATIO,
                {"GPU {{gpu}}": _here("gpuwarden:board:activity_ratio")},
            )
        )
        .with_panel(
            graph(
                "GPU power",
                "The power is calculated from the GPU's energy counter.",
                WATTS,
                {"GPU {{gpu}}": _here("gpuwarden:board:power_watts")},
            )
        )
    )
