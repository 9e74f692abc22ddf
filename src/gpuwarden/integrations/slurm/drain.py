"""Drains this node for a repair, and asks the controller who is still on it."""

import re

from gpuwarden.base.errors import ActionError
from gpuwarden.base.programs import TooMuchOutputError
from gpuwarden.integrations.slurm.programs import ProgramError, Programs, failure_of

# A drain is ours while its reason begins with this. An operator who gives another takes it over.
_MARK = "gpuwarden:"
_PRESENT = "RUNNING,SUSPENDED,CONFIGURING,COMPLETING,STOPPED"


class Drain:
    """All of it raises ActionError."""

    def __init__(self, programs: Programs, node: str) -> None:
        self._programs = programs
        self._node = node

    @property
    def description(self) -> str:
        return f"drain the Slurm node {self._node}"

    async def check(self) -> None:
        await self._state()

    async def apply(self, reason: str) -> bool:
        state, is_ours = await self._state()
        # Not POWER_DOWN and its kin, with which a node still gets jobs.
        is_drained = re.search(r"\b(DRAIN|DOWN|FAIL)", state) is not None
        if is_ours or not is_drained:
            await self._update("State=DRAIN", f"Reason={_MARK} {reason}")
        return is_ours or not is_drained

    async def lift(self) -> None:
        state, is_ours = await self._state()
        if is_ours and "DRAIN" in state:
            # RESUME would also bring back a node that has gone down since, or is powering down.
            is_down = re.search(r"DOWN|FAIL", state)
            await self._update("State=UNDRAIN" if is_down else "State=RESUME")

    async def jobs(self) -> set[str]:
        """Those too that do not show on the node yet."""
        options = ("--noheader", "--all", f"--states={_PRESENT}", "--format=%A")
        return set((await self._run("squeue", *options, f"--nodelist={self._node}")).split())

    async def _state(self) -> tuple[str, bool]:
        text = await self._run("scontrol", "show", "node", self._node)
        state = re.search(r"^[ \t]+State=(\S+)", text, re.MULTILINE)
        if not state:
            raise ActionError(f"Slurm tells no state of the node {self._node}; give --node-name")
        is_ours = re.search(rf"^[ \t]+Reason={_MARK}", text, re.MULTILINE) is not None
        return state[1], is_ours

    async def _update(self, *settings: str) -> None:
        await self._run("scontrol", "update", f"NodeName={self._node}", *settings)

    async def _run(self, program: str, *arguments: str) -> str:
        try:
            output = await self._programs.run(program, *arguments)
        except (ProgramError, TooMuchOutputError) as error:
            raise ActionError(
                str(error) or f"{program} does not stop printing; check it"
            ) from error
        if output.status:
            raise ActionError(failure_of(program, output))
        return output.text
