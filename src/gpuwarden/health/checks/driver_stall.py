"""A driver that has stopped answering, with no single GPU to blame."""

from gpuwarden.model.checks import NodeCheck, NodeState
from gpuwarden.model.health import Action, Fault, NodeHealth

# Well past a slow start of NVML, and the timeouts of a GPU that has yet to be singled out.
LONGEST_STALL = 180.0
_STALLED = Fault(
    "driver_stalled", Action.REBOOT, "The NVIDIA driver has kept the agent waiting for minutes"
)


class DriverStallCheck(NodeCheck):
    """Turns a long stall, which condemns no GPU, into an issue of the node."""

    faults = (_STALLED,)

    def run(self, node: NodeState, stored: NodeHealth | None, now: float) -> list[Fault] | None:
        if node.stalled_seconds is None:
            return []
        # A stall that an earlier agent found may be going on.
        return [_STALLED] if node.stalled_seconds >= LONGEST_STALL else None
