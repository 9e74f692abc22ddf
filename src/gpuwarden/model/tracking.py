"""A repair that someone follows from afar, and the agent's queue of such repairs."""

import asyncio
import os
import time
from collections.abc import Callable, Sequence
from typing import Protocol, Self

from msgspec import Struct
from msgspec.structs import replace

from gpuwarden.base.text import brief
from gpuwarden.model.cluster import (
    MAX_LINE,
    MAX_LINES,
    MAX_MESSAGE,
    Phase,
    RepairSpec,
    RepairStatus,
)
from gpuwarden.model.control import Command, Finished
from gpuwarden.model.repairs import WAS_CANCELLED

# The obstacle of an agent that begins no more repairs.
STOPPING = "the agent is stopping"
_ELLIPSIS = len("...")


class RepairEnding(Struct, frozen=True):
    """The last phase of a repair, with its result or cause."""

    phase: Phase
    message: str


class RepairRecord(Struct, kw_only=True):
    """What outlasts the agent of one repair."""

    # The name of its GpuRepair. For an automatic repair, only the end of that.
    name: str
    # Of that object, once it exists.
    uid: str = ""
    spec: RepairSpec
    status: RepairStatus = RepairStatus(phase=Phase.QUEUED)
    boot_id: str = ""
    # Whether it has the journal, so that a repair which a crash leaves there is this one.
    is_under_way: bool = False
    # The result to report if the agent dies now.
    ending: RepairEnding | None = None


class TrackedRepair:
    """Collects a repair's progress as a status. It is a `Caller`, and none of its methods waits."""

    def __init__(self, record: RepairRecord) -> None:
        self.record = record
        self.has_left = asyncio.Event()
        self.changed: Callable[[], None] = lambda: None

    @classmethod
    def of(cls, spec: RepairSpec, name: str = "", uid: str = "") -> Self:
        return cls(RepairRecord(name=name or os.urandom(4).hex(), uid=uid, spec=spec))

    @property
    def is_finished(self) -> bool:
        return self.record.status.is_final

    def phase_after(self, finished: Finished) -> Phase:
        """Choose the last phase. A verified reset has succeeded, even if its fence still stands."""
        ending = self.record.ending
        if finished.succeeded or (ending and ending.phase is Phase.SUCCEEDED):
            return Phase.SUCCEEDED
        is_cancelled = self.has_left.is_set() and WAS_CANCELLED in finished.message
        return Phase.CANCELLED if is_cancelled else Phase.FAILED

    def say(self, text: str) -> None:
        status = self.record.status
        lines = (*status.progress, shortened(text))
        skipped = status.progress_skipped + max(0, len(lines) - MAX_LINES)
        self._set(progress=lines[-MAX_LINES:], progress_skipped=skipped)

    def say_once(self, text: str) -> None:
        """Add a line unless it is there, as it is when a repair is tried again."""
        if shortened(text) not in self.record.status.progress:
            self.say(text)

    def wait_for(self, obstacle: str | None, phase: Phase = Phase.WAITING) -> None:
        """Show what holds it up. Without an obstacle it is running."""
        started_at = self.record.status.started_at or timestamp(time.time())
        phase = phase if obstacle else Phase.RUNNING
        self._set(phase=phase, waiting_for=shortened(obstacle or ""), started_at=started_at)

    def end_attempt(self) -> None:
        """Note that it no longer has the journal."""
        if self.record.is_under_way:
            self.record.is_under_way, self.record.ending = False, None
            self.changed()

    def finish(self, phase: Phase, message: str) -> None:
        self.end_attempt()
        message, now = shortened(message, MAX_MESSAGE), timestamp(time.time())
        self._set(phase=phase, waiting_for="", message=message, finished_at=now)

    def _set(self, **fields: object) -> None:
        status = replace(self.record.status, **fields)
        if status != self.record.status and not self.is_finished:
            self.record.status = status
            self.changed()


class RepairQueue(Protocol):
    """The agent's requested and automatic repairs, which it remembers across restarts."""

    # Called whenever a repair has changed.
    changed: Callable[[], None]
    # The same for every agent that has this state folder. It is empty until that has been read.
    agent_id: str
    # Why the state folder cannot be used, if so.
    problem: str

    @property
    def repairs(self) -> Sequence[TrackedRepair]: ...

    def obstacle(self) -> str:
        """Say why `start` must wait, if it must."""

    def start(self, repair: TrackedRepair, command: Command) -> None:
        """Store the repair, and then carry it out in the background."""

    def forget(self, repair: TrackedRepair) -> None: ...


def shortened(text: str, limit: int = MAX_LINE) -> str:
    return brief(text, limit - _ELLIPSIS)


def timestamp(wall: float) -> str:
    """Write a time as Kubernetes does."""
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(wall))
