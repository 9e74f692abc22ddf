"""Asks Slurm to reboot this node once its jobs have ended."""

import asyncio

from gpuwarden.base.errors import ActionError
from gpuwarden.integrations.slurm.fence import Drain
from gpuwarden.integrations.slurm.nodes import NodeRecord
from gpuwarden.integrations.slurm.reasons import REBOOT_NOTE, OwnReason
from gpuwarden.repair.fences import NoRightsError, Rebooter, RebootRefusedError

# scontrol drains no node without a reason.
_NO_REASON = "no reason given"


class SlurmRebooter(Rebooter):
    """Reboots a drained node with a plain 'scontrol reboot'.

    With ASAP or nextstate, Slurm may lift the drain after the boot. Without them the drain outlasts
    the reboot, and the agent lifts its own once it knows the verdicts.
    """

    needs_free_gpus = False

    def __init__(self, drain: Drain) -> None:
        self._drain, self._nodes = drain, drain.nodes
        # The node as it was before a withdrawal that has not put its drain back yet.
        self._unrestored: NodeRecord | None = None

    def is_available(self) -> bool:
        return not self._drain.is_out_of_sight

    async def request(self, reason: str) -> None:
        async with self._drain.lock:
            try:
                node = await self._drain.read()
            except ActionError as error:
                raise RebootRefusedError(str(error)) from error
            if node.is_rebooting:  # someone else's request serves as well, and stays theirs
                return
            if "DOWN" in node.states:
                raise RebootRefusedError(
                    "the Slurm node is down, and a reboot would undo that; reboot it yourself"
                )
            if not node.is_closed:
                raise RebootRefusedError("someone has just resumed the Slurm node")
            noted = [f"Reason={OwnReason(node.own.text, (REBOOT_NOTE,))}"] if node.own else []
            self._drain.has_asked_for_reboot = True
            try:
                await self._nodes.run("scontrol", "reboot", *noted, node.name)
            except NoRightsError as error:
                raise RebootRefusedError(str(error)) from error
            if not (await self._drain.read()).is_rebooting:
                raise RebootRefusedError(
                    "Slurm has ignored the request, as it does for a node that is to be powered "
                    f"down; see 'scontrol show node {node.name}'"
                )

    async def withdraw(self) -> None:
        # An agent that is stopped halfway would leave the node without its reason.
        task = asyncio.create_task(self._withdraw())
        try:
            await asyncio.shield(task)
        finally:
            await asyncio.wait([task])

    async def _withdraw(self) -> None:
        async with self._drain.lock:
            await self._restore()
            node = await self._drain.read()
            # Someone else's reason has no note, so only this process can tell then.
            is_own = REBOOT_NOTE in node.own.notes if node.own else self._drain.has_asked_for_reboot
            if not is_own or "REBOOT_REQUESTED" not in node.states:
                return
            # cancel_reboot also removes any drain and its reason. FAIL keeps jobs off meanwhile.
            self._unrestored = node if node.is_closed else None
            try:
                if "DRAIN" in node.states:
                    await self._nodes.update("FAIL", node.reason or _NO_REASON)
                await self._nodes.run("scontrol", "cancel_reboot", node.name)
            finally:
                await self._restore()

    async def _restore(self) -> None:
        if before := self._unrestored:
            node = await self._drain.read()
            if "FAIL" in node.states and node.reason in ("", _NO_REASON, before.reason):
                is_over = before.own and not node.is_rebooting
                reason = OwnReason(before.own.text) if before.own and is_over else before.reason
                state = "FAIL" if "FAIL" in before.states and not before.own else "DRAIN"
                await self._nodes.update(state, str(reason) or _NO_REASON)
            self._unrestored = None
