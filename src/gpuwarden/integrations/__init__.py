"""One folder for each system that the agent works with, such as a scheduler.

Each folder's `__init__.py` has a subclass of `Integration`, which `agent/registry.py` lists. It is
imported for `--help`, so it loads the rest of its folder only in the methods that build.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Container, Iterable, Mapping, Sequence
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

from gpuwarden.base.options import Option

if TYPE_CHECKING:
    from gpuwarden.base.tasks import Tasks
    from gpuwarden.host.driver_users import NamedProcess
    from gpuwarden.model.checks import Check, Expectation, NodeCheck
    from gpuwarden.model.diagnosis import Finding
    from gpuwarden.model.output import Output
    from gpuwarden.model.page import Page
    from gpuwarden.model.status import StatusReader
    from gpuwarden.owners.source import OwnerSource
    from gpuwarden.repair.context import Caveat, Evictor, MigGuard
    from gpuwarden.repair.fences import Fence, Limiter, PauseSwitch, Rebooter
    from gpuwarden.repair.managed_clients import ManagedClients
    from gpuwarden.repair.procedure import Procedure


class Environment(NamedTuple):
    """What an integration may need to configure itself, besides the options' values."""

    variables: Mapping[str, str]
    # The variables without gpuwarden's own, for the programs that it runs.
    program_variables: dict[str, str]
    # The keys of the options that the user has set.
    given: Container[str]
    # NODE_NAME if it is set, and the host name.
    host_names: tuple[str, ...]
    driver_root: Path
    # If so, use nothing of this host unless an option asks for it, or a simulated reset would
    # fence a real node.
    is_simulated: bool


class Context(NamedTuple):
    """What the running agent offers to its integrations."""

    tasks: Tasks
    # Call it when an owner or a status has changed, to have the metrics rendered again.
    changed: Callable[[], None]
    clock: Callable[[], float]
    # Whether the agent sees all of the host's processes, under the PIDs that NVML gives.
    sees_all_processes: bool
    # Lists the node's processes. Raises ActionError.
    list_processes: Callable[[], Awaitable[Sequence[NamedProcess]]]
    page: Callable[[], Page]
    status: StatusReader
    # Closed when the agent has stopped.
    resources: ExitStack


class Parts(NamedTuple):
    """What an integration adds to every agent, also to one that runs for a single command."""

    owner_sources: Sequence[OwnerSource] = ()
    checks: Sequence[Check] = ()
    node_checks: Sequence[NodeCheck] = ()
    # Each says how many GPUs the node should have, if it can.
    expectations: Sequence[Callable[[], Expectation | None]] = ()
    fences: Sequence[Fence] = ()
    limiters: Sequence[Limiter] = ()
    pause_switches: Sequence[PauseSwitch] = ()
    rebooters: Sequence[Rebooter] = ()
    procedures: Sequence[Procedure[Any]] = ()
    evictors: Sequence[Evictor] = ()
    mig_guards: Sequence[MigGuard] = ()
    caveats: Sequence[Caveat] = ()
    managed_clients: Sequence[ManagedClients] = ()
    # Each returns findings for `doctor`.
    findings: Sequence[Callable[[], Awaitable[Iterable[Finding]]]] = ()

    @classmethod
    def join(cls, parts: Iterable[Parts]) -> Parts:
        return cls._make(tuple(chain(*of_a_kind)) for of_a_kind in zip(cls(), *parts, strict=True))


class Validation(NamedTuple):
    """The result of `config validate`. An error would stop the agent from starting."""

    errors: list[str]
    warnings: list[str]
    checked: list[str]
    not_checked: list[str]


class Integration(ABC):
    """An integration's settings, which build its parts. Reloads compare them: use a dataclass."""

    options: ClassVar[Sequence[Option]] = ()
    # The reasons of its checks' issues, which --issue-actions then accepts.
    issue_reasons: ClassVar[Sequence[str]] = ()

    @classmethod
    @abstractmethod
    def configure(cls, values: Mapping[str, Any], environment: Environment) -> Self:
        """Make the settings from the parsed options, by key. Raises InputError."""

    def build(self, context: Context) -> Parts:
        return Parts()

    def outputs(self, context: Context) -> Sequence[Output]:
        """Build the outputs of an agent that keeps running. Raises InputError."""
        return ()

    def oneshot_outputs(self, context: Context) -> Sequence[Output]:
        """Build the outputs that report a repair which a command runs without an agent."""
        return ()

    def validate(self, result: Validation) -> None:  # noqa: B027 (most have nothing to check)
        """Check the files that the settings name, without starting anything."""
