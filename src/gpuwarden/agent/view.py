"""A read-only view of the agent, for `doctor`."""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import NamedTuple

from gpuwarden.agent.settings import Settings
from gpuwarden.model.diagnosis import Finding, Notice
from gpuwarden.model.health import HealthState
from gpuwarden.model.page import Page
from gpuwarden.model.sample import CallTrace
from gpuwarden.model.snapshot import Snapshot
from gpuwarden.model.status import NodeStatus
from gpuwarden.owners.resolver import Resolver
from gpuwarden.owners.source import Unused
from gpuwarden.repair.managed_clients import ManagedClients


class AgentView(NamedTuple):
    """What the agent knows at one moment. Nothing here can change the agent or a GPU."""

    settings: Settings
    status: NodeStatus
    snapshot: Snapshot
    page: Page
    # Why the snapshot is out of date, if it is.
    stall: str | None
    health: HealthState
    sees_all_processes: bool
    worker_pid: int | None
    resolvers: Sequence[Resolver]
    unused_sources: Sequence[Unused]
    gpu_notices: Callable[[], Iterable[Notice]]
    integration_findings: Sequence[Callable[[], Awaitable[Iterable[Finding]]]]
    trace_calls: Callable[[], Awaitable[CallTrace]]
    managed_clients: Sequence[ManagedClients]
