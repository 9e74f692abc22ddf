"""A Kubernetes fleet as its operator sees it, and the client through which the operator acts.

`FleetStatus` has the keys of `cluster status --json`, so none may be changed or removed. None is a
value that is not known.
"""

from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple, Protocol

from msgspec import Struct

from gpuwarden.base.errors import InputError
from gpuwarden.model.cluster import RepairSpec, RepairStatus
from gpuwarden.model.node_summary import GpuCounts, GpuNote


class FleetNodeState(StrEnum):
    """From the worst to the best."""

    UNHEALTHY = "unhealthy"
    SILENT = "silent"
    # Its summary is damaged, or of a later version.
    UNREADABLE = "unreadable"
    UNKNOWN = "unknown"
    FENCED = "fenced"
    REPAIRING = "repairing"
    NEEDS_INSPECTION = "needs_inspection"
    NOT_ENABLED = "not_enabled"
    HEALTHY = "healthy"
    # An agent runs on a node that shows no sign of a GPU.
    NO_GPUS = "no_gpus"


class FleetNode(Struct, frozen=True, kw_only=True):
    name: str
    state: FleetNodeState
    # From the node's own object.
    ready: bool | None
    cordoned: bool
    fenced_for: str | None
    # Why there are no figures.
    problem: str | None = None
    summary_age_seconds: int | None = None
    # The rest is from the summary, and only while that is fresh.
    gpus: GpuCounts | None = None
    notes: tuple[GpuNote, ...] = ()
    notes_left_out: int = 0
    node_healthy: bool | None = None
    node_reasons: tuple[str, ...] = ()
    paused: bool | None = None
    held_back: str | None = None
    takes_requests: bool | None = None
    agent_version: str | None = None
    namespace: str | None = None


class FleetPause(Struct, frozen=True):
    """The fleet's pause switch in one namespace."""

    namespace: str
    paused: bool | None
    reason: str | None = None


class FleetStatus(Struct, frozen=True, kw_only=True):
    version: int = 1
    # By the API server's clock.
    time: float
    context: str
    pauses: tuple[FleetPause, ...]
    nodes: tuple[FleetNode, ...]


class NamedRepair(NamedTuple):
    name: str
    spec: RepairSpec
    status: RepairStatus


class UnavailableError(InputError):
    """The API server gave no usable answer, so a change may or may not have been made."""


class Fleet(Protocol):
    """A user's client of one cluster. Its methods raise InputError."""

    @property
    def context(self) -> str:
        """The name of the kubeconfig's context."""

    def status(self, selector: str) -> FleetStatus:
        """Return the GPU nodes that match a label selector, the worst first."""

    def nodes(self, selector: str) -> list[FleetNode]:
        """Return all nodes that match a label selector, by name."""

    def node(self, name: str) -> FleetNode: ...

    def create_repair(self, name: str, spec: RepairSpec) -> None: ...

    def repair(self, name: str) -> NamedRepair | None: ...

    def repairs(self) -> Sequence[NamedRepair]: ...

    def delete_repair(self, name: str) -> None: ...

    def namespaces(self) -> Sequence[str]:
        """Return the namespaces in which agents are known to look for the pause."""

    def pause(self, namespace: str, reason: str) -> None: ...

    def resume(self, namespace: str) -> bool:
        """Return whether automation was paused."""
