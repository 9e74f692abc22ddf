"""One folder for each system that the agent works with, such as a scheduler.

Each folder's `__init__.py` has a subclass of `Integration`, which `agent/registry.py` lists. It is
imported for `--help`, so it loads the rest of its folder only in the methods that build.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Container, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol, Self

from gpuwarden.base.options import Option
from gpuwarden.model.counters import Counter, Naming

if TYPE_CHECKING:
    from gpuwarden.base.tasks import Tasks
    from gpuwarden.driver.process import Launcher
    from gpuwarden.driver.supervisor import Supervisor
    from gpuwarden.host.driver_users import NamedProcess
    from gpuwarden.model.checks import Check, Expectation, NodeCheck
    from gpuwarden.model.diagnosis import Finding
    from gpuwarden.model.entities import EntityField, EntityReadings, EntitySelector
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

    def default_counters(self) -> Sequence[Counter]:
        """Name the fields that it adds to the default set, where no counters file is given."""
        return ()

    def validate(self, result: Validation) -> None:  # noqa: B027 (most have nothing to check)
        """Check the files that the settings name, without starting anything."""


class EntityContext(NamedTuple):
    """What the running agent offers to a source of entities."""

    # Takes all of the source's readings, in place of the earlier ones.
    deliver: Callable[[EntityReadings], None]
    clock: Callable[[], float]
    launcher: Launcher
    # Where /proc and /sys are. A simulated machine has its own.
    root: Path
    # The values of --dcgm and --dcgm-engine.
    dcgm: str
    dcgm_engine: str | None


class EntitySource(Protocol):
    """Reads entities, and delivers again before its last readings are out of date."""

    @property
    def supervisor(self) -> Supervisor | None:
        """That of its worker, if it has one. A repair stops the worker to close the driver."""

    def choose(self, periods: Mapping[int, float]) -> None:
        """Read these field ids from now on, each that often. Without any, do no work at all."""

    async def run(self) -> None:
        """Keep reading. After an exception its values are withdrawn, and it is called again."""


@dataclass(frozen=True)
class EntityIntegration(Integration):
    """Serves fields of hardware that is no GPU. Its source is built once the counters name one."""

    # The source's name in gpuwarden_source_up, and what `doctor` calls the hardware.
    source_name: ClassVar[str]
    title: ClassVar[str]
    # Every name of its fields begins with one of these, so that other names load no table.
    prefixes: ClassVar[tuple[str, ...]]

    selector: EntitySelector
    naming: Naming
    # Whether the user has set its option, the selector.
    is_given: bool

    @classmethod
    def configure(cls, values: Mapping[str, Any], environment: Environment) -> Self:
        key = cls.options[0].key
        return cls(values[key], values["names"], key in environment.given)

    @staticmethod
    @abstractmethod
    def fields() -> Mapping[str, EntityField]:
        """Load its fields, by every spelling."""

    @abstractmethod
    def source(self, context: EntityContext) -> EntitySource:
        """Build the source, which must not read anything yet."""

    @classmethod
    def field(cls, name: str) -> EntityField | None:
        return cls.fields().get(name) if name.startswith(cls.prefixes) else None

    def default_counters(self) -> Sequence[Counter]:
        if not self.is_given or self.selector.is_off:
            return ()
        fields = dict.fromkeys(self.fields().values())
        return [Counter(e.names[0], e.kind, e.help) for e in fields if e.is_default]
