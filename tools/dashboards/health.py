"""The health row, for the fleet or for a part of it."""

from grafana_foundation_sdk.builders.dashboard import Dashboard, Row

from dashboards.panels import COUNT, graph, listing


def _with_issues(healthy: str, issues: str, labels: str) -> str:
    """List the health state once for each issue, or else alone."""
    on = f"on (cluster, {labels})"
    return f"({issues} * {on} group_left () {healthy} or NaN * {issues}) or {on} {healthy}"


def with_health(board: Dashboard, *matchers: str) -> Dashboard:
    def each(name: str, by: str, *more: str) -> str:
        """Select each series once, even while a replaced agent's series still exist."""
        return f"max by (cluster, {by}) ({name}{{{', '.join((*matchers, *more))}}})"

    # A missing GPU has only pci_bus_id.
    gpus = each("gpuwarden_device_up", "node_name, gpu, pci_bus_id", 'GPU_I_ID=""')
    device = "node_name, gpu, UUID, GPU_I_ID, pci_bus_id"
    healthy = each("gpuwarden_device_healthy", device)
    issues = each("gpuwarden_health_issue", f"{device}, reason, action")
    to_inspect = each("gpuwarden_health_issue", device, 'action="inspect"')
    node_healthy = each("gpuwarden_node_healthy", "node_name")
    node_issues = each("gpuwarden_node_issue", "node_name, reason, action")
    links_up = each("gpuwarden_nvlinks_up", "node_name, gpu, UUID")
    links_expected = each("gpuwarden_nvlinks_expected", "node_name, gpu, UUID")
    held_down = f"gpuwarden_device_throttled_seconds_total{{{', '.join(matchers)}}}"
    throttled = f"max by (cluster, UUID, reason) (rate({held_down}[5m]))"
    answering = each("gpuwarden_device_up", device)
    xids = each("gpuwarden_xid_errors_total", f"{device}, xid")
    # Not 0: a GPU without the series may have had XIDs that the agent could not see.
    no_count = f"NaN * {each('gpuwarden_device_up', 'node_name, gpu, UUID, pci_bus_id')}"
    sources = each("gpuwarden_source_up", "node_name, source")
    states = each("gpuwarden_profiling_state", "UUID, GPU_I_ID, state")
    unresolved = each("gpuwarden_unresolved_claims", "node_name, source, reason")
    jobs = each("gpuwarden_slurm_contradicted_jobs", "node_name")
    return (
        board.with_row(Row("Health"))
        .with_panel(
            graph(
                "Health",
                "Devices by health state. Unhealthy ones need a reset, reboot or replacement. "
                "One that needs inspection also counts as healthy.",
                COUNT,
                {
                    "healthy": f"sum({healthy})",
                    "unhealthy": f"sum(1 - {healthy})",
                    "unknown": f"sum(0 * {healthy} or {answering} ^ 0)",
                    "needs inspection": f"sum({to_inspect} or 0 * {healthy})",
                },
                width=6,
            )
        )
        .with_panel(
            listing(
                "Health states",
                "Each GPU and slice, with its issues and their remedies. Unhealthy devices come "
                "first. One whose health is unknown is listed only with an issue, as NaN.",
                f"sort({_with_issues(healthy, issues, device)})",
                value="Healthy",
                width=9,
            )
        )
        .with_panel(
            listing(
                "XIDs",
                "The XIDs of each GPU and its slices since the last boot. NaN means none was seen.",
                f"sort_desc(sum without (GPU_I_ID) ({xids})"
                f" or on (cluster, UUID, pci_bus_id) {no_count})",
                value="Count",
                width=9,
            )
        )
        .with_panel(
            listing(
                "Nodes",
                "Each node's own issues, such as too few GPUs or an error of an NVSwitch. "
                "Unhealthy nodes come first. NaN means unknown.",
                f"sort({_with_issues(node_healthy, node_issues, 'node_name')})",
                value="Healthy",
            )
        )
        .with_panel(
            graph(
                "NVLinks",
                "The NVLinks that are active, and those that should be. MIG GPUs are not counted.",
                COUNT,
                {
                    "up": f"sum({links_up} and {links_expected})",
                    "expected": f"sum({links_expected} and {links_up})",
                },
                width=6,
            )
        )
        .with_panel(
            graph(
                "Throttling",
                "How many GPUs had their clocks held down, as a mean over 5 minutes, by reason. "
                "The software power cap is normal under load.",
                COUNT,
                {"{{reason}}": f"sum by (reason) ({throttled})"},
                width=6,
            )
        )
        .with_panel(
            graph(
                "GPUs down",
                "GPUs that are lost, missing, hung or hidden. Unscraped nodes are not counted.",
                COUNT,
                {"down": f"sum(1 - {gpus})"},
                width=6,
            )
        )
        .with_panel(
            graph(
                "Sources down",
                "Nodes on which a source does not answer. The agent's log says why.",
                COUNT,
                {"{{source}}": f"sum by (source) (1 - {sources})"},
                width=6,
            )
        )
        .with_panel(
            graph(
                "Profiling",
                "Devices by profiling state. A slice's activity is known only in the state active.",
                COUNT,
                {"{{state}}": f"sum by (state) ({states})"},
                width=6,
            )
        )
        .with_panel(
            graph(
                "Ownership in doubt",
                "Allocations that match no device, and Slurm jobs seen on a device that they do "
                "not hold.",
                COUNT,
                {
                    "{{reason}}": f"sum by (reason) ({unresolved})"
                    f' or label_replace(sum({jobs}), "reason", "contradicted", "", "")'
                },
                width=6,
            )
        )
    )
