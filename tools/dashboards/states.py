"""The states in which the fleet's and a node's GPUs are counted."""

MEANINGS = {
    "allocated": "GPUs that a job or a pod holds. A slice counts as its part of a GPU.",
    "idle": "Allocated and measured GPUs, less their activity. One at 10 % counts as 0.9.",
    "unused": "Allocated GPUs that are less than 1 % active.",
    "unmeasured": "Allocated GPUs whose activity is not measured. They may be busy or idle.",
    "free": "GPUs that are known to be unallocated, that answer, and that are not unhealthy.",
    "unknown": "GPUs for which no scheduler reports whether they are allocated.",
}
NOTE = "Allocated GPUs include the idle and the unmeasured ones. Idle ones include the unused."


def by_node(matcher: str = "") -> dict[str, str]:
    """Give each state's query, which has a series for each node."""

    def gpus(rule: str) -> str:
        return f"gpuwarden:node:{rule}_gpus" + (f"{{{matcher}}}" if matcher else "")

    return {state: gpus(state) for state in MEANINGS} | {
        "idle": f"clamp_min({gpus('allocated')} - {gpus('unmeasured')} - {gpus('busy')}, 0)",
        "unused": gpus("idle"),
    }
