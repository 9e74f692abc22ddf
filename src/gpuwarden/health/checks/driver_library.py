"""An NVML library on disk that the loaded kernel module refuses."""

from gpuwarden.model.checks import NodeCheck, NodeState
from gpuwarden.model.health import Action, Fault, NodeHealth

_MISMATCH = Fault(
    "library_mismatch",
    Action.REBOOT,
    "The NVIDIA library on disk and the kernel module differ in version, so no new job can start",
    stops_auto_reset=True,
)


class LibraryMismatchCheck(NodeCheck):
    """Reports what the last process that tried to start NVML was told."""

    faults = (_MISMATCH,)

    def run(self, node: NodeState, stored: NodeHealth | None, now: float) -> list[Fault] | None:
        if node.has_library_mismatch is None:
            return None
        return [_MISMATCH] if node.has_library_mismatch else []
