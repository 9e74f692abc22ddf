"""The hardware row, for the GPUs of a node or of an owner.

Most of it comes from DCGM_FI_* series, whose names, units and labels depend on the agent's options.
So each figure is read under both of its names, and only `UUID` and `GPU_I_ID` are relied on.
"""

from grafana_foundation_sdk.builders.dashboard import Dashboard, Row
from grafana_foundation_sdk.models.dashboard import VariableHide

from dashboards.frame import choices, chosen
from dashboards.panels import BYTE_RATE, CELSIUS, DEVICE, HERTZ, RATIO, graph, with_slice

_GPUS = f"{{{chosen('UUID')}}}"
_WINDOW = "2m"


def with_hardware(board: Dashboard, devices: str, *, prefix: str = "") -> Dashboard:
    """Show each device for as long as the selector `devices` finds it. Legends get the `prefix`."""

    def of_devices(expr: str, key: str = "UUID") -> str:
        names = f"topk by ({key}) (1, group by ({key}, node_name, gpu) ({devices}))"
        return f"({expr}) * on ({key}) group_left (node_name, gpu) {names}"

    def field(classic: str, current: str = "", *, factor: int = 1, key: str = "UUID") -> str:
        read = f"DCGM_FI_{classic}{_GPUS}" + (f" * {factor}" if factor != 1 else "")
        read = f"DCGM_FI_{current}{_GPUS} or {read}" if current else read
        return of_devices(f"max by ({key}) ({read})", key)

    held_down = f"gpuwarden_device_throttled_seconds_total{_GPUS}"
    by_reason = f"max by (UUID, reason) (clamp_max(rate({held_down}[{_WINDOW}]), 1))"
    throttled = of_devices(
        f"({by_reason} > 0 or on (UUID) max by (UUID) ({by_reason}))"
        # A window that began before the owner did has someone else's time in it.
        f" unless on (UUID) ({held_down} offset {_WINDOW}"
        f" unless on (UUID) {devices} offset {_WINDOW})"
    )
    tensor = field("PROF_PIPE_TENSOR_ACTIVE", "PROF_TENSOR_UTIL_RATIO", key="UUID, GPU_I_ID")
    nvlink = field(
        "DEV_NVLINK_BANDWIDTH_TOTAL", "DEV_NVLINK_THROUGHPUT_BYTES_PER_SECOND", factor=1000 * 1024
    )
    gpu = prefix + "GPU {{gpu}}"
    graphs = (
        (
            "Temperature",
            "Of the whole GPU, and of its memory where that has a sensor.",
            CELSIUS,
            {
                gpu: field("DEV_GPU_TEMP", "DEV_GPU_TEMP_CELSIUS"),
                f"{gpu} memory": field("DEV_MEMORY_TEMP", "DEV_MEMORY_TEMP_CELSIUS"),
            },
        ),
        (
            "Clock",
            "The clock of the whole GPU's multiprocessors. A GPU without work lowers it.",
            HERTZ,
            {gpu: field("DEV_SM_CLOCK", "DEV_SM_CLOCK_HERTZ", factor=10**6)},
        ),
        (
            "Throttled time",
            "The part of the last 2 minutes in which the whole GPU's clocks were held down, by "
            "reason. The power cap is normal under load. A job's line begins after 2 minutes.",
            RATIO,
            {gpu + " {{reason}}": throttled},
        ),
        (
            "Tensor activity",
            "Of the slice or GPU, with all who share it. It needs profiling.",
            RATIO,
            {prefix + DEVICE: with_slice(tensor)},
        ),
        (
            "PCIe",
            "The traffic of the whole GPU. It needs profiling.",
            BYTE_RATE,
            {
                f"{gpu} sent": field("PROF_PCIE_TX_BYTES"),
                f"{gpu} received": field("PROF_PCIE_RX_BYTES"),
            },
        ),
        ("NVLink", "What the whole GPU sends and receives, together.", BYTE_RATE, {gpu: nvlink}),
    )
    # Without this list, each panel would read the series of the whole fleet.
    board.with_variable(choices("UUID", "GPUs", devices).hide(VariableHide.HIDE_VARIABLE))
    board.with_row(Row("Hardware"))
    for title, description, unit, lines in graphs:
        board.with_panel(graph(title, description, unit, lines, width=8))
    return board
