"""The fleet's issues, quarantines and repairs."""

from grafana_foundation_sdk.builders.dashboard import Dashboard, Row

from dashboards.frame import frame, link
from dashboards.panels import COUNT, graph, listing, number

# A missing GPU has only pci_bus_id.
_GPU = "cluster, node_name, gpu, UUID, pci_bus_id"
_NODE = "cluster, node_name"
# As in the alert GpuRepairNeedsHelp.
_NEEDS_HELP = (
    "gpuwarden_auto_reset_given_up "
    "or (gpuwarden_device_fenced unless on (UUID) gpuwarden_repair_step)"
)
# By title: the series that exist while it is so, what is counted, and the meaning.
_COUNTS = {
    "Unhealthy GPUs": (
        'gpuwarden_health_issue{action=~"reset|reboot|replace"}',
        _GPU,
        "GPUs that need a reset, a reboot or a replacement, or have a slice that does.",
    ),
    "GPUs to inspect": (
        'gpuwarden_health_issue{action="inspect"}',
        _GPU,
        "GPUs with an issue that leaves them in service.",
    ),
    "Unhealthy nodes": (
        "gpuwarden_node_healthy == 0",
        _NODE,
        "Nodes that are unhealthy themselves, such as after an error of an NVSwitch.",
    ),
    "Quarantined GPUs": (
        "gpuwarden_device_quarantined",
        _GPU,
        "Unhealthy GPUs that the agent keeps new work off, wholly or in part.",
    ),
    "GPUs in repair": (
        "gpuwarden_repair_step",
        _GPU,
        "GPUs that are being reset or partitioned, or wait for that.",
    ),
    "Repairs that need help": (
        _NEEDS_HELP,
        _GPU,
        "GPUs whose repair failed, or that have reached their limit of automatic resets.",
    ),
    "Nodes held back": (
        "gpuwarden_automation_held_back",
        _NODE,
        "Nodes on which something unhealthy is neither fenced nor repaired.",
    ),
    "Nodes paused": (
        "gpuwarden_automation_paused",
        _NODE,
        "Nodes on which automatic fences and repairs are paused.",
    ),
}


def _count(series: str, by: str) -> str:
    """Give 0 only while some agent reports."""
    return f"count(group by ({by}) ({series})) or 0 * group(gpuwarden_source_up)"


def _issues(of_gpus: str, of_all: str) -> str:
    """Leave out the issues that a slice repeats from its GPU."""
    return f"{of_gpus} or on (cluster, UUID, reason) {of_all}"


def repairs() -> Dashboard:
    board = frame("repairs", "Issues and repairs", "What is wrong, and what is done about it.")
    counts = {title: _count(series, by) for title, (series, by, _) in _COUNTS.items()}
    board.with_row(Row("Now"))
    for title, (_, _, meaning) in _COUNTS.items():
        board.with_panel(number(title, meaning, COUNT, counts[title], width=3))
    return _with_history(_with_lists(board), counts)


def _with_lists(board: Dashboard) -> Dashboard:
    def state(series: str, text: str, label: str = "") -> str:
        return f'label_replace({series}, "state", "{text}", "{label}", "(.*)")'

    issues = _issues('gpuwarden_health_issue_info{GPU_I_ID=""}', "gpuwarden_health_issue_info")
    of_gpus = (
        state("gpuwarden_device_quarantined", "quarantined"),
        state("gpuwarden_repair_step", "repair: $1", "step"),
        state(_NEEDS_HELP, "needs help"),
    )
    of_nodes = (
        state("gpuwarden_node_fenced", "fenced: $1", "fence"),
        state("gpuwarden_automation_held_back", "held back: $1", "reason"),
        state('gpuwarden_source_up{source="fence"} == 0', "cannot set or lift a fence"),
    )
    lists = (
        (
            "Issues",
            "Each issue of a GPU, a slice or a node, with what to do.",
            "group by (cluster, node_name, gpu, GPU_I_ID, pci_bus_id, reason, message) "
            f"({issues} or gpuwarden_node_issue_info)",
            24,
        ),
        (
            "Quarantines and repairs",
            "Each GPU that is quarantined, is being repaired or could not be repaired.",
            f"group by (cluster, node_name, gpu, state) ({' or '.join(of_gpus)})",
            12,
        ),
        (
            "Fences",
            "What each agent has set in its scheduler, and why it has set nothing.",
            f"group by ({_NODE}, state) ({' or '.join(of_nodes)})",
            12,
        ),
    )
    for title, description, expr, width in lists:
        board.with_panel(
            listing(title, description, expr, link=link("node", "node_name"), width=width)
        )
    return board


def _with_history(board: Dashboard, counts: dict[str, str]) -> Dashboard:
    seen = _issues(
        'last_over_time(gpuwarden_health_issue{GPU_I_ID=""}[$__range])',
        "last_over_time(gpuwarden_health_issue[$__range])",
    )
    resets = f"sum by ({_NODE}, result) (round(increase(gpuwarden_resets_total[$__range])))"
    return (
        board.with_row(Row("In the time range"))
        .with_panel(graph("Counts", "The numbers above, over time.", COUNT, counts, width=24))
        .with_panel(
            listing(
                "All issues",
                "Each issue in the time range, whether it has ended or not.",
                "group by (cluster, node_name, gpu, GPU_I_ID, pci_bus_id, reason, action) "
                f"({seen} or last_over_time(gpuwarden_node_issue[$__range]))",
                link=link("node", "node_name"),
            )
        )
        .with_panel(
            listing(
                "Resets",
                "By their result. One that ends before its agent's first scrape is not counted.",
                f"sort_desc({resets} > 0)",
                value="Resets",
                link=link("node", "node_name"),
            )
        )
    )
