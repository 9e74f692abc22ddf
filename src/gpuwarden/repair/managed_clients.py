"""The interface of the driver's clients that a repair pauses through their manager, not by hooks.

Integrations provide them. Every coroutine raises ActionError, and has a deadline of its own.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from gpuwarden.host.driver_users import NamedProcess


class Pause(ABC):
    """One pause of the clients that a survey has found. Nothing is changed before `advance`."""

    # As in "the GPU Operator's device plugin and validator".
    title: str
    # A client that the work on every GPU needs, such as an MPS daemon, if there is one.
    shared_client: str | None = None
    # False if the survey has seen that they offer every device, and so have no fault to forget.
    may_withhold_devices = True
    # What else the requester should know.
    notes: Sequence[str] = ()

    @abstractmethod
    def ends(self, process: NamedProcess) -> bool:
        """Whether the process seems to be one of these clients."""

    @abstractmethod
    async def advance(self) -> list[str]:
        """Pause what can be paused by now, and list what is still to be waited for.

        It raises StopError if trying again would not help.
        """


class ManagedClients(ABC):
    """One manager's clients. It knows what is paused, so resuming needs no journal."""

    # As in "the GPU Operator's clients".
    title: str
    # Whether repairs pause them. An earlier agent's pause is undone in any case.
    is_on: bool

    @abstractmethod
    async def check_layout(self, processes: Sequence[NamedProcess]) -> None:
        """Raise if the manager decides on the node's MIG layouts."""

    @abstractmethod
    async def survey(self) -> Pause | None:
        """Find what a repair would pause. Raise if the manager is at work on the node itself.

        Raises NoRightsError too.
        """

    @abstractmethod
    async def resume(self) -> None:
        """Undo what the agent has paused, if anything, and nothing that someone else has."""

    @abstractmethod
    async def review(self) -> bool:
        """Return whether there is anything to resume. Else tidy up after the clients' return."""
