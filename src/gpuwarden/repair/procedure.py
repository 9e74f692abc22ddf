"""The interface of a kind of repair, and what the runner hands to it."""

import contextlib
import logging
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

import msgspec

from gpuwarden.base.errors import ActionError
from gpuwarden.host.driver_users import NamedProcess
from gpuwarden.model.control import RepairRequest, RunProcedure
from gpuwarden.model.devices import Gpu
from gpuwarden.model.health import Issue
from gpuwarden.model.repairs import Repair, Result, Stage, Unrestored
from gpuwarden.model.setups import Setup
from gpuwarden.repair import programs
from gpuwarden.repair.context import Requester, StopError
from gpuwarden.repair.fence_keeper import FenceKeeper
from gpuwarden.repair.fences import Fence
from gpuwarden.repair.managed_clients import Pause
from gpuwarden.repair.target_state import TargetState

log = logging.getLogger(__name__)

# Work that a scheduler placed just before the fence needs this long to show on the node.
FENCE_DELAY = 1.0
_Request = TypeVar("_Request", bound=RepairRequest)
_State = TypeVar("_State")


class DeferredError(ActionError):
    """Ends one plan unfinished, and lets the runner go on with the request's other plans."""


class ActiveRepair:
    """The repair in the journal, while the runner holds the lock. Methods raise ActionError."""

    def __init__(
        self, entry: Repair, targets: TargetState, requester: Requester, keeper: FenceKeeper
    ) -> None:
        self.keeper = keeper
        # Whether another process began it, so that the GPUs may have been put to use since.
        self.is_recovered = False
        # Raises StopError if the plan no longer holds.
        self.check_plan: Callable[[], None] = lambda: None
        # The managed clients that the plan has found.
        self.pauses: Sequence[Pause] = ()
        self.entry = entry
        self.targets = targets
        self.requester = requester
        self.context = targets.context
        self.say = requester.say
        # The programs that still had the GPUs open when these were idle, by their hooks' names.
        self.clients: dict[str, list[int]] = {}
        # What has gone wrong so far. The requester is told at the end.
        self.errors: list[str] = []

    @property
    def setups(self) -> dict[Gpu, Setup]:
        """The setups that the journal holds for its GPUs."""
        saved = self.entry.setups
        return {gpu: saved[gpu.uuid] for gpu in self.entry.gpus if gpu.uuid in saved}

    async def enter_stage(self, stage: Stage, title: str) -> None:
        """Journal and announce the next stage, unless the repair was cancelled."""
        self.requester.stop_if_cancelled()
        self.entry.stage = stage
        await self.context.journal.save()
        self.context.show_journal()
        self.say(title)

    async def decide_again(self, *, is_final: bool = False) -> None:
        """Raise StopError unless the repair should go on. `is_final` asks the schedulers anew."""
        if self.requester.is_automatic:
            keeper = self.keeper
            paused = await keeper.admission.pause() if is_final else None
            held_back = paused or keeper.comparison.held_back
            if held_back and held_back.stops_repairs:
                raise StopError(Result.CANCELLED, held_back.text)
        self.requester.stop_if_cancelled()
        self.check_plan()
        self.requester.check_need()

    async def start_clients(self, names: Collection[str]) -> None:
        """Run the start hooks of those of these clients that were stopped. It raises nothing."""
        for name in [each for each in reversed(self.entry.stopped_hooks) if each in names]:
            self.say(f"    start {name}")
            try:
                await programs.run_hook(self.context.settings, name, "start", self.entry.gpus)
            except ActionError as error:
                self.errors.append(str(error))
            self.entry.stopped_hooks.remove(name)

    async def save_state(self, state: object) -> None:
        """Journal the procedure's own state, as JSON. Do so before the change that it describes."""
        self.entry.saved = msgspec.Raw(msgspec.json.encode(state))
        await self.context.journal.save()

    def saved_state(self, kind: type[_State]) -> _State | None:
        """Return what `save_state` was last given, or None if the repair never got that far."""
        try:
            state: _State | None = msgspec.json.decode(self.entry.saved, type=kind | None)
        except ValueError as error:
            raise ActionError(
                f"the journal's state of '{self.entry.procedure}' cannot be read ({error}); "
                "start the release that wrote it, or reboot the node"
            ) from error
        return state

    async def stop_client(self, name: str) -> None:
        """Run a client's stop hook. The runner runs its start hook at the end."""
        journal = self.context.journal
        self.entry.stopped_hooks.append(name)
        await journal.save()
        self.say(f"    stop {name}")
        # The hook inherits a lock, so that after a crash its start cannot overtake its stop.
        async with journal.lock_for_hook() as lock:
            await programs.run_hook(self.context.settings, name, "stop", self.entry.gpus, [lock])

    async def add_issue(self, gpu: Gpu, issue: Issue) -> None:
        """Record a fault that the work has found, before the fences are lifted."""
        await self.context.monitor.add_issue(gpu, issue)
        self.errors.append(f"GPU {gpu.index} has {issue.reason}: {issue.meaning}")

    def keep_fenced(self, gpu: Gpu, problem: str, pending_setup: Setup | None = None) -> None:
        """Keep a GPU fenced after the repair. Its next reset applies `pending_setup`."""
        self.context.journal.state.unrestored[gpu.uuid] = Unrestored(gpu, pending_setup)
        text = f"GPU {gpu.index} could not be restored ({problem}) and stays fenced."
        if pending_setup:
            text += f" It had {pending_setup.layout}, which the next reset puts back."
        self.errors.append(
            f"{text} Reset it again or power-cycle the node; "
            f"'gpuwarden health clear {gpu.index}' lifts the fence"
        )


@dataclass
class Plan:
    """Work on some GPUs that is journaled, and finished or undone, as a whole."""

    targets: TargetState
    # Does the work. It may raise ActionError.
    run: Callable[[ActiveRepair], Awaitable[None]]
    # Why the work cannot begin. One blocker stops the whole request.
    blockers: list[str] = field(default_factory=list)
    # A dry run prints `summary`, then the fences and the waits, then `details`.
    summary: list[str] = field(default_factory=list)
    details: list[str] = field(default_factory=list)
    # Raises StopError if what has happened since the planning speaks against the work.
    check_again: Callable[[], None] = lambda: None
    # The managed clients that the work would pause.
    pauses: list[Pause] = field(default_factory=list)
    # The runner fills these in.
    fences: list[Fence] = field(default_factory=list)
    obstacles: list[str] = field(default_factory=list)

    @contextlib.contextmanager
    def errors_as_blockers(self) -> Iterator[None]:
        """Turn an ActionError into a blocker, so that the requester learns of all at once."""
        try:
            yield
        except ActionError as error:
            self.blockers.append(str(error))

    async def ask_mig_guards(self, processes: Sequence[NamedProcess]) -> None:
        """Block work that destroys slices if another program manages MIG here."""
        for guard in self.targets.context.mig_guards:
            with self.errors_as_blockers():
                await guard(processes)


class Observer(Protocol):
    """Stores what must agree with the journal. The runner calls it under the journal's lock.

    It raises nothing, and waits only briefly.
    """

    async def before_plan(self, requester: Requester) -> None:
        """Note that the journal's next entry, if there is to be one, is this requester's."""

    async def after_restore(self, repair: ActiveRepair) -> None:
        """Note that the work on the GPUs has ended. The journal still has its entry."""


class Procedure(ABC, Generic[_Request]):
    """A kind of repair, such as a reset.

    The runner takes the lock and calls `plan`. For each plan it then fences the GPUs, waits until
    they are idle, calls the plan's `run` and then `restore`, and lifts the fences.
    """

    # Requests and the journal use it, so it must never change.
    name: str
    # As in "the reset of GPU 0".
    noun: str
    request_type: type[RepairRequest] = RunProcedure
    # False skips the fences and the wait. The procedure must then spare running work itself.
    needs_idle_gpus = True
    # For the progress lines. Fencing and waiting are stages 1 and 2.
    stage_count = 3

    @abstractmethod
    async def plan(
        self, request: _Request, targets: TargetState, requester: Requester
    ) -> list[Plan]:
        """Work out what to do, and change nothing. Raises InputError or ActionError."""

    @abstractmethod
    async def restore(self, repair: ActiveRepair) -> None:
        """Put the GPUs back in order, from the journal alone, whether or not `run` even began.

        If it raises, the GPUs stay fenced and the runner calls `recover` later.
        """

    async def recover(self, repair: ActiveRepair) -> bool:
        """Restore after a crash. Return True if that finished the work instead of undoing it.

        It may be called several times, but never after a reboot.
        """
        await self.restore(repair)
        return False

    def title(self, gpus: Sequence[Gpu]) -> str:
        """Name a repair, as in "reset of GPU 0 1"."""
        return f"{self.noun} of GPU {' '.join(str(gpu.index) for gpu in gpus)}"

    def describe(self, gpus: Sequence[Gpu], result: Result, errors: Sequence[str]) -> str:
        """Say how one plan ended."""
        if not errors:
            return f"the {self.title(gpus)} succeeded"
        outcome = "succeeded, but" if result is Result.SUCCESS else "did not succeed:"
        return f"the {self.title(gpus)} {outcome} {'. '.join(errors)}"

    def report(self, gpus: Sequence[Gpu], result: Result, message: str) -> None:
        """Log how a repair ended, also one that was blocked or interrupted."""
        if message:
            log.log(logging.INFO if result is Result.SUCCESS else logging.WARNING, "%s", message)
