"""What a scheduler offers for repairs: a fence, a count for the fleet, a pause and a reboot.

Integrations provide them. Every coroutine raises ActionError, and has a deadline of its own.
"""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from enum import Enum, auto

from gpuwarden.base.errors import ActionError
from gpuwarden.model.fencing import Limit, Scope


class Applied(Enum):
    # Some of the scope was open until now, so work may just have landed on it.
    NEW = auto()
    STANDING = auto()
    # Someone else keeps the work off, so nothing was set.
    FOREIGN = auto()


class Fence(ABC):
    """Keeps new work off some devices, or off their whole node.

    The scheduler holds its state. The agent calls `apply` every few seconds while it wants the
    fence, and `lift` now and then while it does not, so both write only what differs.
    """

    # The journal stores it, so it must never change.
    name: str
    # The names under which earlier releases stored what this one can lift.
    earlier_names: Sequence[str] = ()

    @property
    def is_out_of_sight(self) -> bool:
        """Whether its scheduler cannot be found now. It is then called only if it may be set."""
        return False

    @abstractmethod
    def describe(self, scope: Scope) -> str:
        """Say what `apply` does, as in "drain the Slurm node gpu1"."""

    @abstractmethod
    async def is_needed(self, scope: Scope) -> bool:
        """Whether new work could land on `scope` without it. In doubt it could. It never raises."""

    @abstractmethod
    async def check(self, scope: Scope) -> None:
        """Raise if `apply` would fail, and change nothing."""

    @abstractmethod
    async def find(self) -> str | None:
        """Return the reason of the agent's own fence, or None if there is none."""

    @abstractmethod
    async def apply(self, scope: Scope) -> Applied:
        """Make the agent's own fence cover `scope`, and no more than it must."""

    @abstractmethod
    async def lift(self) -> None:
        """Lift whatever the agent has set, if anything, and nothing that someone else has."""


class NoRightsError(ActionError):
    """The agent was not given the means to ask, as in a setup from before it had to."""


class Limiter(ABC):
    """Counts the fleet's nodes that are under automatic fences or repairs."""

    @abstractmethod
    async def hold(self, limit: Limit, scope: Scope) -> str | None:
        """Take or keep one of the fleet's places. Return None, or else who has them all.

        Of nodes that ask at once, no more than the limit may get one. A node keeps its place
        across restarts. It is called every few seconds. Where its scheduler is not in use, it
        returns None. Raises NoRightsError too.
        """

    @abstractmethod
    async def release(self) -> None:
        """Give this node's place back, if it has one. The fences have been lifted."""


# Returns how automation is paused and how to resume it, or None. Raises NoRightsError too.
PauseSwitch = Callable[[], Awaitable[str | None]]


class RebootRefusedError(ActionError):
    """The request has certainly had no effect, so it does not use up the day's reboot."""


class Rebooter(ABC):
    """Has the node rebooted, for --auto-reboot. The whole node is fenced by then."""

    # False if the scheduler itself waits for the node's work to end.
    needs_free_gpus = True

    @abstractmethod
    def is_available(self) -> bool: ...

    @abstractmethod
    async def request(self, reason: str) -> None:
        """Ask for the reboot. Raises RebootRefusedError too."""

    async def withdraw(self) -> None:  # noqa: B027 (most reboots cannot be taken back)
        """Cancel the agent's own request, if it is still pending."""
