"""Reads and changes the controller's records of nodes."""

import re
from collections.abc import Callable
from typing import NamedTuple

from gpuwarden.base.errors import ActionError
from gpuwarden.base.programs import ProgramOutput
from gpuwarden.integrations.slurm.programs import MissingProgramError, ProgramError, Programs
from gpuwarden.integrations.slurm.reasons import OwnReason, parse_own
from gpuwarden.repair.fences import NoRightsError, RebootRefusedError

_PRESENT = "RUNNING,SUSPENDED,CONFIGURING,COMPLETING,STOPPED"
_DENIED = re.compile(r"permission denied|Invalid user id", re.IGNORECASE)
_ROW = re.compile(r"([a-z_+]+)\|(.*)\n", re.DOTALL)
_RECORD = re.compile(r"^NodeName=", re.MULTILINE)
_STATE = re.compile(r"\n {1,3}State=(\S+)")
_GPUS = re.compile(r"\n {1,3}Gres=(?:\S*,)?gpu\b")
_REASON = re.compile(r"\n {1,3}Reason=(.*)")
_SIGNATURE = re.compile(r" \[[^\s\[]+@([0-9T:-]+)\]\Z")


class NodeRecord(NamedTuple):
    name: str
    # The base state and its flags, such as MIXED and DRAIN.
    states: frozenset[str]
    reason: str = ""
    # Only `Nodes.all` gives these two. The time is text that sorts.
    reason_time: str = ""
    has_gpus: bool = False

    @property
    def own(self) -> OwnReason | None:
        return parse_own(self.reason)

    @property
    def is_closed(self) -> bool:
        """Whether it takes no jobs. With POWER_DOWN and the like, it still does."""
        return not self.states.isdisjoint(("DRAIN", "DOWN", "FAIL"))

    @property
    def is_rebooting(self) -> bool:
        return not self.states.isdisjoint(("REBOOT_REQUESTED", "REBOOT_ISSUED"))


class Nodes:
    """Asks the controller about nodes, and changes this one.

    `own_name` returns this node's name, or None while no slurmd runs on the host.
    Every coroutine raises ActionError, which is a NoRightsError where that applies.
    """

    def __init__(self, programs: Programs, own_name: Callable[[], str | None]) -> None:
        self._programs = programs
        self.own_name = own_name

    @property
    def name(self) -> str:
        if (name := self.own_name()) is None:
            raise ActionError(
                "the agent cannot find Slurm now; resume the node with scontrol yourself"
            )
        return name

    async def own(self) -> NodeRecord:
        """Ask sinfo, since scontrol fetches the whole cluster even to show one node."""
        name = self.name
        options = ("--noheader", "--all", "--local", "--Format=StateComplete:0|,Reason:0")
        try:
            output = await self._programs.run("sinfo", *options, f"--nodes={name}")
        except MissingProgramError:
            output = ProgramOutput(0, "", "")
        # Before Slurm 21.08 there is no such field.
        if "StateComplete" not in output.stderr and (
            row := _ROW.fullmatch(_text_of("sinfo", output))
        ):
            return NodeRecord(name, _states(row[1]), "" if row[2] == "none" else row[2])
        # Nor does sinfo show a node that is in no partition.
        if found := _parse(await self.run("scontrol", "show", "node", name)):
            return found[0]
        raise ActionError(f"Slurm reports no state for the node {name}; give --node-name")

    async def all(self) -> list[NodeRecord]:
        """List each node once. Unlike sinfo, scontrol does that in linear time."""
        return _parse(await self.run("scontrol", "--all", "--local", "show", "node"))

    async def jobs(self) -> set[str]:
        """Return the ids of the node's jobs, including those that do not show on it yet."""
        options = ("--noheader", "--all", f"--states={_PRESENT}", "--format=%A")
        return set((await self.run("squeue", *options, f"--nodelist={self.name}")).split())

    async def update(self, state: str | None, reason: str | None = None) -> None:
        settings = [f"State={state}"] if state else []
        # scontrol strips one pair of quotes, so a reason's own are safe inside another.
        settings += [f'Reason="{reason}"'] if reason else []
        await self.run("scontrol", "update", f"NodeName={self.name}", *settings)

    async def run(self, program: str, *arguments: str) -> str:
        try:
            return _text_of(program, await self._programs.run(program, *arguments))
        except MissingProgramError as error:
            raise NoRightsError(str(error)) from error


def _text_of(program: str, output: ProgramOutput) -> str:
    if not output.status:
        return output.text
    if _DENIED.search(output.stderr):
        raise NoRightsError(f"Slurm has refused {program}; run the agent as root or Slurm's user")
    if "RebootProgram" in output.stderr:
        raise RebootRefusedError(
            "slurm.conf has no RebootProgram; set one, or give --reboot-command"
        )
    raise ProgramError.of(program, output)


def _states(text: str) -> frozenset[str]:
    return frozenset(re.findall(r"[A-Z_]+", text.upper()))


def _parse(text: str) -> list[NodeRecord]:
    nodes = []
    for record in _RECORD.split(text)[1:]:
        if state := _STATE.search(record):
            reason = found[1] if (found := _REASON.search(record)) else ""
            signature = _SIGNATURE.search(reason)
            nodes.append(
                NodeRecord(
                    record.split(maxsplit=1)[0],
                    _states(state[1]),
                    reason[: signature.start()] if signature else reason,
                    signature[1] if signature else "",
                    bool(_GPUS.search(record)),
                )
            )
    return nodes
