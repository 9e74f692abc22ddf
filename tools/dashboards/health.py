"""The health row, for the fleet or for a part of it."""

from grafana_foundation_sdk.builders.dashboard import Dashboard, Row

from dashboards.panels import COUNT, graph, listing


def with_health(board: Dashboard, *matchers: str) -> Dashboard:
    def each(name: str, by: str, *more: str) -> str:
        """Select each series once, even while a replaced agent's series still exist."""
        return f"max by (cluster, {by}) ({name}{{{', '.join((*matchers, *more))}}})"

    gpus = each("gpuwarden_device_up", "node_name, gpu", 'GPU_I_ID=""')
    device = "node_name, gpu, UUID, GPU_I_ID"
    healthy = each("gpuwarden_device_healthy", device)
    issues = each("gpuwarden_health_issue", f"{device}, reason, action")
    answering = each("gpuwarden_device_up", device)
    xids = each("gpuwarden_xid_errors_total", f"{device}, xid")
    # Not 0: a GPU without the series may have had XIDs that the agent could not see.
    no_count = f"NaN * {each('gpuwarden_device_up', 'node_name, gpu, UUID')}"
    sources = each("gpuwarden_source_up", "node_name, source")
    states = each("gpuwarden_profiling_state", "UUID, GPU_I_ID, state")
    unresolved = each("gpuwarden_unresolved_claims", "node_name, source, reason")
    jobs = each("gpuwarden_slurm_contradicted_jobs", "node_name")
    return (
        board.with_row(Row("Health"))
        .with_panel(
            graph(
                "Health",
                "Devices by health state. Unhealthy ones need a reset, reboot or replacement.",
                COUNT,
                {
                    "healthy": f"sum({healthy})",
                    "unhealthy": f"sum(1 - {healthy})",
                    "unknown": f"sum(0 * {healthy} or {answering} ^ 0)",
                },
                width=6,
            )
        )
        .with_panel(
            listing(
                "Health states",
                "Each GPU and slice whose health is known, with its issues and their remedies. "
                "Unhealthy devices come first.",
                f"sort(({issues}) * on (cluster, {device}) group_left () {healthy}"
                f" or on (cluster, {device}) {healthy})",
                value="Healthy",
                width=9,
            )
        )
        .with_panel(
            listing(
                "XIDs",
                "The XIDs of each GPU and its slices since the last boot. NaN means none was seen.",
                f"sort_desc(sum without (GPU_I_ID) ({xids}) or on (cluster, UUID) {no_count})",
                value="Count",
                width=9,
            )
        )
        .with_panel(
            graph(
                "GPUs down",
                "GPUs that are lost, hung or hidden from NVML. Unscraped nodes are not counted.",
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
