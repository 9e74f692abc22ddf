"""Judges a node by its object on the API server, and by the summary on it."""

from datetime import datetime
from typing import Any

from msgspec import Struct, field
from msgspec.structs import replace

from gpuwarden.base.durations import format_duration
from gpuwarden.base.text import brief
from gpuwarden.integrations.kubernetes.node_fence import own_reason
from gpuwarden.integrations.kubernetes.settings import SUMMARY, SUMMARY_MANAGER
from gpuwarden.model import node_summary
from gpuwarden.model.fleet import FleetNode, FleetNodeState
from gpuwarden.model.node_summary import NodeSummary

# One heartbeat may be lost.
_SILENT_AFTER_HEARTBEATS = 2.5
_GPU_LABELS = (
    *("nvidia.com/gpu.present", "nvidia.com/gpu.product", "cloud.google.com/gke-accelerator"),
    *(f"feature.node.kubernetes.io/pci-{e}10de.present" for e in ("", "0300_", "0302_")),
)
_ORDER = {state: place for place, state in enumerate(FleetNodeState)}
_COPIED = (
    *("gpus", "problem", "notes", "notes_left_out", "node_healthy", "node_reasons"),
    *("paused", "held_back", "takes_requests", "agent_version", "namespace"),
)


class _Manager(Struct):
    manager: str = ""
    time: datetime | None = None


class _Metadata(Struct, rename="camel"):
    name: str
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    managed_fields: list[_Manager] = []


class _Condition(Struct):
    type: str
    status: str


class _Status(Struct):
    capacity: dict[str, Any] = {}
    conditions: list[_Condition] = []


class NodeObject(Struct):
    """The parts of a Node that matter here. The decoder skips the rest, which is most of it."""

    metadata: _Metadata
    spec: dict[str, Any] = {}
    status: _Status = field(default_factory=_Status)

    @property
    def has_gpus(self) -> bool:
        """Whether anything but the agent says so."""
        labels = self.metadata.labels
        return any(labels.get(key, "false") != "false" for key in _GPU_LABELS) or any(
            key.startswith("nvidia.com/") for key in self.status.capacity
        )


def judge(node: NodeObject, now: float) -> FleetNode:
    """Say what is known of a node. `now` is by the API server's clock."""
    annotations = node.metadata.annotations
    ready = next((e.status == "True" for e in node.status.conditions if e.type == "Ready"), None)
    fenced_for = own_reason({"metadata": {"annotations": annotations}, "spec": node.spec})
    bare = FleetNode(
        name=node.metadata.name,
        state=FleetNodeState.NOT_ENABLED,
        ready=ready,
        cordoned=bool(node.spec.get("unschedulable")),
        fenced_for=fenced_for and brief(fenced_for, 400),
    )
    if SUMMARY not in annotations:
        return bare
    try:
        summary = node_summary.decode(annotations[SUMMARY])
    except ValueError as error:
        problem = f"its summary cannot be read: {brief(error)}"
        return replace(bare, state=FleetNodeState.UNREADABLE, problem=problem)
    age = round(now - _written_at(node, summary))
    bare = replace(bare, summary_age_seconds=max(0, age))
    if silence := _why_silent(summary, age):
        return replace(bare, state=FleetNodeState.SILENT, problem=silence)
    fresh = replace(bare, **{key: getattr(summary, key) for key in _COPIED})
    return replace(fresh, state=_state(fresh, has_gpus=node.has_gpus))


def rank(node: FleetNode) -> tuple[int, int, str]:
    """The key that sorts the worst node first."""
    lost = node.gpus.total - node.gpus.healthy if node.gpus else 0
    return _ORDER[node.state], -lost, node.name


def _written_at(node: NodeObject, summary: NodeSummary) -> float:
    """Return when the summary was written, by the API server's clock if that has noted it."""
    own = (each for each in node.metadata.managed_fields if each.manager == SUMMARY_MANAGER)
    return max((each.time.timestamp() for each in own if each.time), default=summary.time)


def _why_silent(summary: NodeSummary, age: int) -> str | None:
    limit = _SILENT_AFTER_HEARTBEATS * summary.heartbeat_seconds
    if summary.stopped:
        return f"its agent stopped {format_duration(max(0, age))} ago"
    if age < -limit:
        return "its summary is dated in the future"
    return f"its agent last reported {format_duration(age)} ago" if age > limit else None


def _state(node: FleetNode, *, has_gpus: bool) -> FleetNodeState:
    gpus = node.gpus
    if gpus is None and not has_gpus and not node.node_reasons and node.fenced_for is None:
        return FleetNodeState.NO_GPUS
    if node.node_healthy is False or (gpus and gpus.unhealthy):
        return FleetNodeState.UNHEALTHY
    if gpus and gpus.repairing:  # the agent closes all GPUs for a reset, and the node is fenced
        return FleetNodeState.REPAIRING
    passed_on = sum(each.passed_on for each in node.notes)
    if gpus is None or gpus.unknown > passed_on or node.node_healthy is None:
        return FleetNodeState.UNKNOWN
    if gpus.fenced or node.fenced_for is not None:
        return FleetNodeState.FENCED
    if node.node_reasons or any(each.reasons for each in node.notes):
        return FleetNodeState.NEEDS_INSPECTION
    return FleetNodeState.HEALTHY
