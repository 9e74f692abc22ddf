"""Drains this node for a repair, and asks the controller which jobs are still on it."""

import re
from collections.abc import Callable

from gpuwarden.base.errors import ActionError
from gpuwarden.integrations.slurm.programs import ProgramError, Programs
from gpuwarden.model.fencing import Scope
from gpuwarden.repair.fences import Applied, Fence

# A drain is the agent's own while its reason begins with this, so an operator can take it over.
_PREFIX = "gpuwarden:"
_PRESENT = "RUNNING,SUSPENDED,CONFIGURING,COMPLETING,STOPPED"


class Drain(Fence):
    """Drains the node. `node` returns its name, or None while no slurmd runs on the host."""

    name = "drain"

    def __init__(self, programs: Programs, node: Callable[[], str | None]) -> None:
        self._programs = programs
        self._node = node

    @property
    def is_out_of_sight(self) -> bool:
        return self._node() is None

    def describe(self, scope: Scope) -> str:
        return f"drain the Slurm node {self._node()}"

    async def is_needed(self, scope: Scope) -> bool:
        return self._node() is not None

    async def check(self, scope: Scope) -> None:
        await self._state(self._known_node())

    async def find(self) -> str | None:
        state, reason = await self._state(self._known_node())
        return reason if "DRAIN" in state else None

    async def apply(self, scope: Scope) -> Applied:
        state, reason = await self._state(node := self._known_node())
        # Not POWER_DOWN and the like, with which a node still gets jobs.
        if reason is None and re.search(r"\b(DRAIN|DOWN|FAIL)", state):
            return Applied.FOREIGN
        if "DRAIN" not in state or not (scope.is_partial or reason == scope.reason):
            settings = ("State=DRAIN", f"Reason={_PREFIX} {scope.reason}")
            await self._run("scontrol", "update", f"NodeName={node}", *settings)
        return Applied.STANDING if "DRAIN" in state else Applied.NEW

    async def lift(self) -> None:
        state, reason = await self._state(node := self._known_node())
        if reason is not None and "DRAIN" in state:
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

    async def _state(self, node: str) -> tuple[str, str | None]:
        """Return the node's state, and its reason if the agent has set that."""
        text = await self._run("scontrol", "show", "node", node)
        state = re.search(r"^[ \t]+State=(\S+)", text, re.MULTILINE)
        if not state:
            raise ActionError(f"Slurm reports no state for the node {node}; give --node-name")
        own = re.search(rf"^[ \t]+Reason={_PREFIX} ?(.*?)(?: \[\S+@\S+\])?$", text, re.MULTILINE)
        return state[1], own[1] if own else None

    async def _run(self, program: str, *arguments: str) -> str:
        output = await self._programs.run(program, *arguments)
        if output.status:
            raise ProgramError.of(program, output)
        return output.text
