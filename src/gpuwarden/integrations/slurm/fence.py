"""Drains this node for a repair, and asks the controller which jobs are still on it."""

import re
from collections.abc import Callable, Sequence

from gpuwarden.base.errors import ActionError
from gpuwarden.integrations.slurm.programs import ProgramError, Programs
from gpuwarden.model.devices import Gpu
from gpuwarden.repair.fences import Fence

# A drain is the agent's own while its reason begins with this, so an operator can take it over.
_PREFIX = "gpuwarden:"
_PRESENT = "RUNNING,SUSPENDED,CONFIGURING,COMPLETING,STOPPED"


class Drain(Fence):
    """Drains the node. `node` returns its name, or None while no slurmd runs on the host."""

    name = "drain"

    def __init__(self, programs: Programs, node: Callable[[], str | None]) -> None:
        self._programs = programs
        self._node = node

    def describe(self, gpus: Sequence[Gpu]) -> str:
        return f"drain the Slurm node {self._node()}"

    def is_needed(self, gpus: Sequence[Gpu]) -> bool:
        return self._node() is not None

    async def check(self, gpus: Sequence[Gpu]) -> None:
        await self._state(self._known_node())

    async def apply(self, gpus: Sequence[Gpu], reason: str) -> bool:
        state, is_own = await self._state(node := self._known_node())
        # Not POWER_DOWN and the like, with which a node still gets jobs.
        if not is_own and re.search(r"\b(DRAIN|DOWN|FAIL)", state):
            return False
        settings = ("State=DRAIN", f"Reason={_PREFIX} {reason}")
        await self._run("scontrol", "update", f"NodeName={node}", *settings)
        return True

    async def lift(self, gpus: Sequence[Gpu]) -> None:
        state, is_own = await self._state(node := self._known_node())
        if is_own and "DRAIN" in state:
            # RESUME would also bring back a node that has gone down since, or is powering down.
            wanted = "UNDRAIN" if re.search(r"DOWN|FAIL", state) else "RESUME"
            await self._run("scontrol", "update", f"NodeName={node}", f"State={wanted}")

    async def jobs(self) -> set[str]:
        """Return the ids of the node's jobs, including those that do not show on it yet."""
        options = ("--noheader", "--all", f"--states={_PRESENT}", "--format=%A")
        text = await self._run("squeue", *options, f"--nodelist={self._known_node()}")
        return set(text.split())

    def _known_node(self) -> str:
        if (node := self._node()) is None:
            raise ActionError(
                "the agent cannot find Slurm now; resume the node with scontrol yourself"
            )
        return node

    async def _state(self, node: str) -> tuple[str, bool]:
        """Return the node's state, and whether the agent has set its reason."""
        text = await self._run("scontrol", "show", "node", node)
        state = re.search(r"^[ \t]+State=(\S+)", text, re.MULTILINE)
        if not state:
            raise ActionError(f"Slurm reports no state for the node {node}; give --node-name")
        return state[1], re.search(rf"^[ \t]+Reason={_PREFIX}", text, re.MULTILINE) is not None

    async def _run(self, program: str, *arguments: str) -> str:
        output = await self._programs.run(program, *arguments)
        if output.status:
            raise ProgramError.of(program, output)
        return output.text
