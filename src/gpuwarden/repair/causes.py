"""Why something needs a fence, and the scope that follows from all the causes."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gpuwarden.base.text import brief
from gpuwarden.model.devices import Gpu, Slice
from gpuwarden.model.fencing import QUARANTINE, Scope, Verdict
from gpuwarden.model.snapshot import NO_INDEX

_MAX_REASON = 240


class Cause(NamedTuple):
    """One reason for a fence. Without a GPU it concerns the whole node."""

    text: str
    gpu: Gpu | None = None
    slice: Slice | None = None
    is_quarantine: bool = False

    @property
    def gpu_key(self) -> object:
        gpu = self.gpu
        return gpu and (gpu.uuid or gpu.pci_bus_id or gpu.index)


def of_verdicts(verdicts: Iterable[Verdict]) -> list[Cause]:
    """Make one cause for each subject, from its first issue."""
    causes: dict[object, Cause] = {}
    for issue, gpu, part in verdicts:
        title = "node"
        if gpu:
            title = f"GPU {gpu.pci_bus_id if gpu.index == NO_INDEX else gpu.index}"
            title += f" slice {part.instance_id}" if part else ""
        cause = Cause(f"{title} has {issue.reason} ({issue.meaning})", gpu, part, True)
        causes.setdefault((cause.gpu_key, part and part.identity), cause)
    return list(causes.values())


def scope_of(causes: Sequence[Cause], *, is_partial: bool = False) -> Scope:
    """Join the causes. The reason begins as the first does, so put the automatic ones first."""
    gpus = tuple(dict.fromkeys(each.gpu for each in causes if each.gpu and not each.slice))
    slices = ((e.gpu, e.slice) for e in causes if e.gpu and e.slice and e.gpu not in gpus)
    texts = list(dict.fromkeys(each.text for each in causes if each.text))
    if len("; ".join(texts)) > _MAX_REASON and len(texts) > 1:  # so that each GPU is still named
        texts = [each.partition(" (")[0] for each in texts]
    lead = QUARANTINE if any(each.is_quarantine for each in causes) else ""
    return Scope(
        gpus,
        tuple(dict.fromkeys(slices)),
        any(each.gpu is None for each in causes),
        brief(lead + "; ".join(texts), _MAX_REASON),
        is_partial,
    )
