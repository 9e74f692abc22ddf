"""A node that has fewer GPUs than it should, or than it had."""

from msgspec.structs import replace

from gpuwarden.model.checks import NodeCheck, NodeState
from gpuwarden.model.devices import Status
from gpuwarden.model.health import Action, Fault, NodeHealth

_TOO_FEW = Fault(
    "too_few_gpus",
    Action.REBOOT,
    "There are fewer GPUs than expected",
    "drain the node and reboot it, and have it repaired if a GPU is still missing then",
)
_FEWER = Fault(
    "fewer_gpus_than_before",
    Action.INSPECT,
    "There are fewer GPUs than before the reboot",
    "look for the missing GPU, or run 'gpuwarden health clear node' if it was taken out",
)


class ExpectedGpusCheck(NodeCheck):
    """Compares the number of GPUs with --expect-gpus and with the scheduler's configuration."""

    faults = (_TOO_FEW,)

    def run(self, node: NodeState, stored: NodeHealth | None, now: float) -> list[Fault] | None:
        if (present := node.present_count) is None:
            return None
        may_have_slices = len(node.gpus) < len(node.known) or any(
            gpu.partitioned or (gpu.partitioned is None and gpu.status is Status.UP)
            for gpu in node.gpus
        )
        for count, origin, counts_slices in node.expectations:
            if present < count and not (counts_slices and may_have_slices):
                return [replace(_TOO_FEW, meaning=f"{_found(present)}, but {origin} says {count}")]
        return []


class EarlierGpusCheck(NodeCheck):
    """Compares the number of GPUs with that of earlier boots, until an operator accepts it."""

    faults = (_FEWER,)

    def run(self, node: NodeState, stored: NodeHealth | None, now: float) -> list[Fault] | None:
        if stored is None or (present := node.present_count) is None:
            return None
        stored.gpu_count = max(stored.gpu_count, present)
        # A GPU that leaves during this boot is lost or missing, and has an issue of its own.
        if stored.gpu_count >= stored.earlier_gpu_count:
            return []
        before = stored.earlier_gpu_count
        meaning = f"{_found(stored.gpu_count)}, but there were {before} before the reboot"
        return [replace(_FEWER, meaning=meaning)]

    def clear(self, node: NodeState | None, stored: NodeHealth, *, was_reset: bool) -> None:
        stored.gpu_count = stored.earlier_gpu_count = 0


def _found(count: int) -> str:
    return f"{count} GPUs were found" if count != 1 else "1 GPU was found"
