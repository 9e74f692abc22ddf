"""The health row, for the fleet or for a part of it."""

from grafana_foundation_sdk.builders.dashboard import Dashboard, Row

from dashboards.panels import COUNT, graph


def with_health(board: Dashboard, *matchers: str) -> Dashboard:
    def each(name: str, by: str, *more: str) -> str:
        """Once, even while a replaced agent's series linger."""
        return f"max by (cluster, {by}) ({name}{{{', '.join((*matchers, *more))}}})"

    gpus = each("gpuwarden_device_up", "node_name, gpu", 'GPU_I_ID=""')
    sources = each("gpuwarden_source_up", "node_name, source")
    states = each("gpuwarden_profiling_state", "UUID, GPU_I_ID, state")
    claims = each("gpuwarden_unresolved_claims", "node_name, source, reason")
    jobs = each("gpuwarden_slurm_contradicted_jobs", "node_name")
    return (
        board.with_row(Row("Health"))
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
