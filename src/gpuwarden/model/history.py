"""The format of history.json. `health history --json` prints the same keys, so none may change."""

from enum import StrEnum

from msgspec import Struct, field

from gpuwarden.model.health import Action
from gpuwarden.model.repairs import Result


class EventKind(StrEnum):
    ISSUE = "issue"
    RESET = "reset"
    CLEARED = "cleared"
    # Only one that found the GPU unhealthy.
    REBOOT = "reboot"


class Event(Struct):
    """Something that happened to a GPU `count` times, from `time` to `last` on the wall clock."""

    kind: EventKind
    time: float
    last: float
    text: str
    count: int = 1
    # Of an issue.
    reason: str | None = None
    action: Action | None = None
    # Of a reset.
    result: Result | None = None

    @property
    def is_fatal(self) -> bool:
        return self.action is not None and self.action.is_fatal

    @property
    def is_repair(self) -> bool:
        """Whether someone took the GPU for repaired afterwards."""
        return self.kind is not EventKind.ISSUE and self.result in (None, Result.SUCCESS)


class Crashes(Struct):
    """How often one user's programs raised XID 13 or 31 on a GPU, in the day from `time` on."""

    # A digest, since only the number of users matters. Empty if the user is unknown.
    user: str
    time: float
    last: float
    count: int = 1


class GpuHistory(Struct):
    """What has happened to one GPU since `since`."""

    uuid: str
    since: float
    serial: str | None = None
    model: str | None = None
    # Where it was last seen. None once another GPU has been seen there.
    index: int | None = None
    pci_bus_id: str | None = None
    # Oldest first.
    events: list[Event] = field(default_factory=list)
    # How many have been removed to keep the list short.
    dropped_events: int = 0
    crashes: list[Crashes] = field(default_factory=list)
    # By reason, the action of each issue that it has now.
    open_issues: dict[str, Action] = field(default_factory=dict)
    # Nothing before this time makes it a repeat offender.
    accepted_at: float = 0.0
