"""The health row, for the fleet or for a part of it."""

from grafana_foundation_sdk.builders.dashboard import Dashboard, Row

from dashboards.panels import COUNT, graph, listing


def with_health(board: Dashboard, *matchers: str) -> Dashboard:
    def each(name: str, by: str, *more: str) -> str:
        """Once, even while a replaced agent's series linger."""
        return f"max by (cluster, {by}) ({name}{{{', '.join((*matchers, *more))}}})"

    gpus = each("gpuwarden_device_up", "node_name, gpu", 'GPU_I_ID=""')
    device = "node_name, gpu, UUID, GPU_I_ID"
    verdicts = each("gpuwarden_device_healthy", device)
    issues = each("gpuwarden_health_issue", f"{device}, reason, action")
    answering = each("gpuwarden_device_up", device)
    xids = each("gpuwarden_xid_errors_total", f"{device}, xid")
    # Not 0: a GPU without the series may have had XIDs that the agent could not see.
    no_count = f"NaN * {each('gpuwarden_device_up', 'node_name, gpu, UUID')}"
    sources = each("gpuwarden_source_up", "node_name, source")
    states = each("gpuwarden_profiling_state", "UUID, GPU_I_ID, state")
    claims = each("gpuwarden_unresolved_claims", "node_name, source, reason")
    jobs = each("gpuwarden_slurm_contradicted_jobs", "node_name")
    return (
        board.with_row(Row("Health"))
        .with_panel(
            graph(
                "Health",
                "GPUs and slices by verdict. The unhealthy need a reset, a reboot or replacing.",
                COUNT,
                {
                    "healthy": f"sum({verdicts})",
                    "unhealthy": f"sum(1 - {verdicts})",
                    "unknown": f"sum(0 * {verdicts} or {answering} ^ 0)",
                },
                width=6,
            )
        )
        .with_panel(
            listing(
                "Verdicts",
                "Each GPU and slice that has a verdict, with its issues and their remedies. "
                "The unhealthy come first.",
                f"sort(({issues}) * on (cluster, {device}) group_left () {verdicts}"
                f" or on (cluster, {device}) {verdicts})",
                value="Healthy",
                width=9,
            )
        )
        .with_panel(
            listing(
                "XIDs",
                "Of each GPU and its slices, in this boot. NaN means that none was seen.",
                f"sort_desc(sum without (GPU_I_ID) ({xids}) or on (cluster, UUID) {no_count})",
                value="Count",
                width=9,
            )
        )
        .with_panel(
            graph(
                "GPUs down",
                "Lost, hung or out of NVML's reach. A node that is not scraped is not counted.",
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
                "Devices by state. A slice has no activity figure unless it is active.",
                COUNT,
                {"{{state}}": f"sum by (state) ({states})"},
                width=6,
            )
        )
        .with_panel(
            graph(
                "Ownership in doubt",
                "Claims that match no device, and Slurm jobs seen on a device that is not theirs.",
                COUNT,
                {
                    "{{reason}}": f"sum by (reason) ({claims})"
                    f' or label_replace(sum({jobs}), "reason", "contradicted", "", "")'
                },
                width=6,
            )
        )
    )
