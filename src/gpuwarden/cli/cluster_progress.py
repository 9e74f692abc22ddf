"""Creates GpuRepairs a few at a time, and prints their progress until they end."""

import math
import os
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum

from msgspec.structs import replace

from gpuwarden.base.backoff import Backoff
from gpuwarden.base.errors import InputError
from gpuwarden.cli.arguments import FAILED, say, warn
from gpuwarden.model.cluster import Phase, RepairAction, RepairSpec, RepairStatus
from gpuwarden.model.fleet import Fleet, FleetNodeState, NamedRepair, UnavailableError

# How long no agent may see a request before the user is told, and before it is withdrawn.
UNSEEN_NOTICE, UNSEEN_TIMEOUT = 10.0, 60.0
OUTAGE_TIMEOUT, AGENT_CHECK_PERIOD = 120.0, 60.0
_FIRST_POLL, _LONGEST_POLL = 0.1, 2.0
_WORDS = {
    RepairAction.RESET: "reset",
    RepairAction.MIG_LAYOUT: "layout",
    RepairAction.CLEAR_HEALTH: "clear",
}


class Outcome(IntEnum):
    """How a request ended for the command. The value is the exit status."""

    SUCCEEDED = 0
    NOT_SUCCEEDED = FAILED
    NOT_CREATED = 2
    UNKNOWN = 3


@dataclass(eq=False)
class FollowedRequest:
    """One GpuRepair of this command. Its lines begin with `prefix`."""

    fleet: Fleet
    spec: RepairSpec
    prefix: str = ""
    name: str = field(init=False)
    outcome: Outcome | None = None
    _shown: RepairStatus = field(default_factory=RepairStatus)
    _lines_shown: int = 0
    _created_at: float = 0.0
    _check_agent_at: float = math.inf
    _has_noted_wait: bool = False
    _outage_began: float | None = None

    def __post_init__(self) -> None:
        # Named here and not by the server, so that it can be found if the reply is lost.
        node = self.spec.node_name[:40].rstrip(".-")
        self.name = f"{_WORDS[self.spec.action]}-{node}-{os.urandom(4).hex()}"

    def create(self) -> None:
        try:
            self.fleet.create_repair(self.name, self.spec)
        except UnavailableError as error:
            self._lose(error)
        except InputError as error:
            self._end(Outcome.NOT_CREATED, str(error))
        else:
            self._created_at = time.monotonic()
            self._check_agent_at = self._created_at + AGENT_CHECK_PERIOD
            if not self.spec.dry_run:
                say(f"{self.prefix}Created the GpuRepair {self.name}.")

    def poll(self) -> None:
        """Print what is new, and set `outcome` once there is one."""
        try:
            self._take(self.fleet.repair(self.name))
            self._outage_began = None
        except UnavailableError as error:
            if self._outage_began is None:
                self._outage_began = time.monotonic()
                self._warn(f"{error}. Trying again")
            elif time.monotonic() - self._outage_began > OUTAGE_TIMEOUT:
                self._lose(error)
        except InputError as error:
            self._lose(error)

    def withdraw(self) -> None:
        """Cancel it, unless it has just ended."""
        try:
            found = self.fleet.repair(self.name)
            if found and found.status.is_final:
                self._take(found)
            else:
                self.fleet.delete_repair(self.name)
                found = found or NamedRepair(self.name, self.spec, RepairStatus())
                self._end(Outcome.NOT_SUCCEEDED, cancelled(found))
        except InputError as error:
            self._lose(error)

    def _take(self, found: NamedRepair | None) -> None:
        if found is None:
            self._end(Outcome.NOT_SUCCEEDED, f"{self.name} was deleted, which cancels it")
            return
        status = found.status
        # A plan is printed whole, so that those of several nodes do not mix.
        holds_back = self.spec.dry_run and not status.is_final
        self._show(replace(status, progress=(), progress_skipped=0) if holds_back else status)
        if status.phase is None:
            self._wait_for_the_agent()
        elif status.phase.is_final:
            self._finish(status.phase, status.message)
        elif time.monotonic() > self._check_agent_at:
            self._check_agent()

    def _show(self, status: RepairStatus) -> None:
        lines = list(status.progress[max(0, self._lines_shown - status.progress_skipped) :])
        if (missed := status.progress_skipped - self._lines_shown) > 0:
            lines.insert(0, f"({missed} lines are left out)")
        self._lines_shown = status.progress_skipped + len(status.progress)
        waits = status.waiting_for
        if waits and waits != self._shown.waiting_for and not any(waits in e for e in lines):
            lines.append(f"{status.phase}: {waits}")
        elif status.phase is Phase.RUNNING and not (self._shown.phase or self.spec.dry_run):
            lines.insert(0, "The agent has taken it.")
        for line in lines:
            say(self.prefix + line)
        self._shown = status

    def _wait_for_the_agent(self) -> None:
        waited = time.monotonic() - self._created_at
        if waited > UNSEEN_TIMEOUT:
            # Left there, it would surprise whoever starts the agent later.
            self.fleet.delete_repair(self.name)
            self._end(
                Outcome.NOT_SUCCEEDED,
                f"no agent took the request in {UNSEEN_TIMEOUT:g} s, so it is withdrawn; check "
                f"that one runs on {self.spec.node_name}, with repair.requests=true",
            )
        elif waited > UNSEEN_NOTICE and not self._has_noted_wait:
            self._has_noted_wait = True
            self._warn("no agent has taken the request yet; it needs repair.requests=true")

    def _check_agent(self) -> None:
        """Tell the user once if the agent has gone silent, since the status then stands still."""
        self._check_agent_at = time.monotonic() + AGENT_CHECK_PERIOD
        if (node := self.fleet.node(self.spec.node_name)).state is FleetNodeState.SILENT:
            self._check_agent_at = math.inf
            self._warn(f"the node is silent ({node.problem}); the request waits for its agent")

    def _finish(self, phase: Phase, message: str) -> None:
        if phase is Phase.SUCCEEDED:
            self.outcome = Outcome.SUCCEEDED
            if message and message not in self._shown.progress:
                say(f"{self.prefix}{message[0].upper()}{message[1:].removesuffix('.')}.")
        else:
            self._end(Outcome.NOT_SUCCEEDED, f"{phase.lower()}: {message}")
        if self.spec.dry_run:  # it would only crowd the record of real repairs
            try:
                self.fleet.delete_repair(self.name)
            except InputError as error:
                self._warn(f"{self.name} stays until it expires: {error}")

    def _lose(self, error: InputError) -> None:
        text = f"{error}. The request may go on; see 'kubectl get gpurepair {self.name}'"
        self._end(Outcome.UNKNOWN, text)

    def _end(self, outcome: Outcome, message: str) -> None:
        self.outcome = outcome
        self._warn(message)

    def _warn(self, message: str) -> None:
        warn(self.prefix + message)


def cancelled(repair: NamedRepair) -> str:
    """Say what deleting an unfinished request has done."""
    text = f"{repair.name} is cancelled"
    if repair.status.phase is Phase.RUNNING and not repair.spec.dry_run:
        text += ". It had begun, so the agent stops at the next safe point, which may be its end"
    return text


def carry_out(
    requests: Sequence[FollowedRequest], at_once: int = 1, *, goes_on: bool = False
) -> None:
    """Run the requests in order. After a failure no other begins, unless it `goes_on`.

    Ctrl-C cancels those that are under way, and is raised again.
    """
    waiting, active = deque(requests), list[FollowedRequest]()
    pauses = Backoff(_FIRST_POLL, _LONGEST_POLL, factor=1.2)

    def may_begin() -> bool:
        tolerated = (None, Outcome.SUCCEEDED, Outcome.NOT_SUCCEEDED if goes_on else None)
        return bool(waiting) and all(each.outcome in tolerated for each in requests)

    try:
        while True:
            while len(active) < at_once and may_begin():
                active.append(waiting.popleft())
                active[-1].create()
                pauses.reset()
            if not (active := [each for each in active if each.outcome is None]):
                return
            time.sleep(pauses.next())
            for each in active:
                each.poll()
            active = [each for each in active if each.outcome is None]
    except KeyboardInterrupt:
        for each in active:
            if each.outcome is None:
                each.withdraw()
        raise
