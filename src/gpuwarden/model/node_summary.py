"""The summary that an agent publishes on its Kubernetes node, and how it is made and read.

Whoever may read nodes can read it, so it names no pod and no user.
"""

from collections.abc import Iterable
from typing import Annotated

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from gpuwarden.base.text import brief
from gpuwarden.model.status import GpuStatus, IssueStatus, NodeStatus

VERSION = 1
MAX_BYTES = 4096
NAMESPACE = r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?"
_MAX_REASONS, _MAX_TEXT = 4, 160

_Count = Annotated[int, Meta(ge=0, le=10_000)]


class GpuCounts(Struct, frozen=True):
    """A healthy GPU, or one of unknown health, is in no other count. The rest may overlap."""

    total: _Count
    healthy: _Count
    unhealthy: _Count
    fenced: _Count
    repairing: _Count
    unknown: _Count


class GpuNote(Struct, frozen=True):
    """A GPU that is not simply healthy."""

    # Its index, or the PCI bus id of a missing one.
    gpu: str
    healthy: bool | None
    fenced: bool = False
    repair_step: str | None = None
    # Of its issues and those of its slices, the gravest first, and the remedy for that one.
    reasons: tuple[str, ...] = ()
    action: str | None = None
    # Another driver has it, such as vfio-pci, so its health is unknown on purpose.
    passed_on: bool = False


class NodeSummary(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Keys may be added without a new version."""

    version: int
    # By the node's clock, which may be wrong.
    time: Annotated[int, Meta(ge=0, le=2**40)]
    # The longest time between two writes.
    heartbeat_seconds: Annotated[int, Meta(ge=1, le=3600)]
    agent_version: str
    # Where the agent looks for the fleet's pause.
    namespace: Annotated[str, Meta(pattern=rf"^{NAMESPACE}\Z")]
    takes_requests: bool
    # The agent wrote this as it ended.
    stopped: bool = False
    # None if the GPUs cannot be read, for the reason in `problem`.
    gpus: GpuCounts | None = None
    problem: str | None = None
    notes: tuple[GpuNote, ...] = ()
    notes_left_out: _Count = 0
    node_healthy: bool | None = None
    node_reasons: tuple[str, ...] = ()
    paused: bool | None = None
    held_back: str | None = None


class _Header(Struct):
    version: int


def summarise(status: NodeStatus, blank: NodeSummary) -> NodeSummary:
    """Fill in `blank` with what the status says. The result encodes to at most MAX_BYTES."""
    gpus = [_note_of(each) for each in status.gpus]
    gpus += [_note(e.pci_bus_id, e.healthy, e.issues) for e in status.missing_gpus]
    others = [each for each in gpus if not (each.fenced or each.repair_step)]
    counts = GpuCounts(
        total=len(gpus),
        healthy=sum(each.healthy is True for each in others),
        unhealthy=sum(each.healthy is False for each in gpus),
        fenced=sum(each.fenced for each in gpus),
        repairing=sum(bool(each.repair_step) for each in gpus),
        unknown=sum(each.healthy is None for each in others),
    )
    notes = [each for each in gpus if each != GpuNote(each.gpu, healthy=True)]
    notes.sort(key=lambda each: (each.healthy is not False, not each.repair_step))
    held_back = status.automation.held_back
    summary = replace(
        blank,
        gpus=counts if gpus else None,
        problem=status.problem and brief(status.problem, _MAX_TEXT),
        notes=tuple(notes),
        node_healthy=status.node_healthy,
        node_reasons=_note("", None, status.node_issues).reasons,
        paused=status.automation.paused,
        held_back=held_back and brief(held_back, _MAX_TEXT),
    )
    # With room for the time, which is set later.
    while summary.notes and len(msgspec.json.encode(summary)) > MAX_BYTES - 20:
        left_out = summary.notes_left_out + 1
        summary = replace(summary, notes=summary.notes[:-1], notes_left_out=left_out)
    return summary


def decode(text: str) -> NodeSummary:
    """Read a summary that anybody may have written. Raises ValueError."""
    if len(text) > MAX_BYTES:
        raise ValueError(f"it is longer than {MAX_BYTES} characters")
    try:
        if (found := msgspec.json.decode(text, type=_Header).version) != VERSION:
            raise ValueError(f"it has version {brief(found, 10)}; upgrade this command")
        return msgspec.json.decode(text, type=NodeSummary)
    except RecursionError as error:
        raise ValueError("it is nested too deeply") from error


def _note_of(gpu: GpuStatus) -> GpuNote:
    healthy, of_slices = gpu.healthy, {each.healthy for each in gpu.slices}
    if False in of_slices:
        healthy = False
    elif healthy is None and of_slices == {True}:  # --devices watches only its slices
        healthy = True
    issues = [issue for device in (gpu, *gpu.slices) for issue in device.issues]
    note = _note(str(gpu.index), healthy, issues)
    step = gpu.repair_step and str(gpu.repair_step)
    fenced = gpu.fenced or gpu.quarantined
    return replace(note, fenced=fenced, repair_step=step, passed_on=gpu.passed_on)


def _note(name: str, healthy: bool | None, issues: Iterable[IssueStatus]) -> GpuNote:
    grave = [each for each in issues if each.action.needs_operator]
    grave.sort(key=lambda each: each.action.gravity, reverse=True)
    reasons = tuple(dict.fromkeys(brief(each.reason, 40) for each in grave))[:_MAX_REASONS]
    return GpuNote(name, healthy, reasons=reasons, action=str(grave[0].action) if grave else None)
