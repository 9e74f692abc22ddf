"""Fences keep a scheduler's new work off the GPUs under repair. Integrations provide them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from gpuwarden.base.errors import ActionError
from gpuwarden.base.text import quoted
from gpuwarden.host.driver_users import NamedProcess
from gpuwarden.model.devices import Gpu
from gpuwarden.repair.journal import Journal


class Fence(ABC):
    """Keeps new work off some GPUs, or off their whole node. Its coroutines raise ActionError."""

    # The journal stores it, so it must never change.
    name: str

    @abstractmethod
    def describe(self, gpus: Sequence[Gpu]) -> str:
        """Say what `apply` does, as in "drain the Slurm node gpu1"."""

    @abstractmethod
    def is_needed(self, gpus: Sequence[Gpu]) -> bool:
        """Return whether new work could land on `gpus` without it. This is called often."""

    async def confirm_need(self, gpus: Sequence[Gpu], processes: Sequence[NamedProcess]) -> bool:
        """Answer the same question just before a repair, when there is time to ask a server."""
        return self.is_needed(gpus)

    @abstractmethod
    async def check(self, gpus: Sequence[Gpu]) -> None:
        """Raise if `apply` would fail, and change nothing."""

    @abstractmethod
    async def apply(self, gpus: Sequence[Gpu], reason: str) -> bool:
        """Set the fence. Return False, and change nothing, if someone else has already set it."""

    @abstractmethod
    async def lift(self, gpus: Sequence[Gpu]) -> None:
        """Lift the fence if it is ours. After a crash it may never have been set."""


async def apply_fence(journal: Journal, fence: Fence, gpus: Sequence[Gpu], reason: str) -> bool:
    """Enter a fence in the journal, then set it. Return False if someone else has set it."""
    state = journal.state
    if fence.name not in state.fences:
        state.fences.append(fence.name)
        state.fenced_gpus[fence.name] = ()
    earlier = state.fenced_gpus.get(fence.name, ())
    if new := [gpu for gpu in gpus if gpu not in earlier]:
        state.fenced_gpus[fence.name] = (*earlier, *new)
        await journal.save()
    return await fence.apply(gpus, reason)


async def lift_fences(journal: Journal, fences: Sequence[Fence]) -> list[str]:
    """Lift the fences in the journal. Return an error for each that has to stay there."""
    state, by_name, errors = journal.state, {fence.name: fence for fence in fences}, []
    for name in list(state.fences):
        if name not in by_name:
            errors.append(
                f"the journal names the fence {quoted(name)}, which this agent does not have; "
                "start the agent with its earlier release and options, or lift that fence "
                f"yourself and remove its name from {journal.path}"
            )
            continue
        try:
            await by_name[name].lift(state.fenced_gpus.get(name, ()))
        except ActionError as error:
            errors.append(f"the node is still fenced, and the agent will try again: {error}")
        else:
            state.fences.remove(name)
            state.fenced_gpus.pop(name, None)
            await journal.save_if_possible()
    return errors
