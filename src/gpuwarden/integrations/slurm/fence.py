"""Drains this node, and lifts that drain without undoing what others have done."""

import asyncio
import math
from collections.abc import Callable

from gpuwarden.base.errors import ActionError
from gpuwarden.integrations.slurm.nodes import NodeRecord, Nodes
from gpuwarden.integrations.slurm.reasons import REBOOT_NOTE, OwnReason
from gpuwarden.model.fencing import Scope
from gpuwarden.repair.fences import Applied, Fence

UNTIL_REBOOT = "stays drained until the pending reboot"
# The reason for a node that Slurm has set down without giving one, since it had one already.
LEFT_DOWN = "Not responding or unexpectedly rebooted while it was drained"


class Drain(Fence):
    """Keeps jobs off the whole node with Slurm's state DRAIN.

    The limiter and the rebooter change the same record, and hold `lock` while they do.
    """

    name = "drain"

    def __init__(self, nodes: Nodes, clock: Callable[[], float]) -> None:
        self.nodes, self.clock = nodes, clock
        self.lock = asyncio.Lock()
        # True while a drain, if there is one, has no place within the fleet's limit.
        self.lacks_place = False
        # Until then the node is taken to have no drain of the agent's, to spare the controller.
        self.absent_until = -math.inf
        # Whether this process has asked for the reboot that is pending.
        self.has_asked_for_reboot = False
        # Whether the node took jobs while that reboot was pending, so that it is not ASAP.
        self._reboot_is_not_asap = False
        # Whether the node has been drained since `apply` last answered.
        self._is_new = False
        # The reason that the last rewrite found, and the one that it wrote.
        self._rewritten: tuple[str, str] | None = None

    @property
    def is_out_of_sight(self) -> bool:
        return self.nodes.own_name() is None

    def describe(self, scope: Scope) -> str:
        return f"drain the Slurm node {self.nodes.own_name()}"

    async def is_needed(self, scope: Scope) -> bool:
        return not self.is_out_of_sight

    async def check(self, scope: Scope) -> None:
        await self.nodes.own()

    async def find(self) -> str | None:
        if self.lacks_place:
            return None
        async with self.lock:
            node = await self.read()
        return node.own.text if node.own and node.is_closed else None

    async def apply(self, scope: Scope) -> Applied:
        async with self.lock:
            node = await self.read()
            if node.is_closed and not node.own:
                return Applied.FOREIGN
            # The standing reason may name GPUs that a partial scope does not know of yet.
            keeps_text = scope.is_partial and node.own and node.own.text != UNTIL_REBOOT
            await self.write(node, node.own.text if node.own and keeps_text else scope.reason)
            is_new, self._is_new = self._is_new, False
            return Applied.NEW if is_new else Applied.STANDING

    async def lift(self) -> None:
        if self.clock() >= self.absent_until:
            async with self.lock:
                await self.remove(await self.read())

    async def read(self) -> NodeRecord:
        """Read the node's record, and note what it shows about a pending reboot."""
        node = await self.nodes.own()
        if "REBOOT_REQUESTED" not in node.states:
            self.has_asked_for_reboot = self._reboot_is_not_asap = False
        elif not node.is_closed:
            self.has_asked_for_reboot, self._reboot_is_not_asap = False, True
        return node

    async def write(self, node: NodeRecord, text: str) -> None:
        """Drain a node that nobody else has closed, unless it is drained with this text."""
        self.absent_until = -math.inf
        # Old notes must go, or Slurm 22.05 would replace the whole reason at the next reboot.
        has_notes = node.is_rebooting or "DOWN" in node.states
        reason = str(OwnReason(text, node.own.notes if node.own and has_notes else ()))
        if "DRAIN" not in node.states:
            self._is_new, self._rewritten = True, None
            await self.nodes.update("DRAIN", reason)
        elif reason == node.reason:
            self._rewritten = None
        # If the last rewrite has changed nothing, Slurm or another program alters the text.
        elif (node.reason, reason) != self._rewritten:
            await self.nodes.update("DRAIN", reason)
            self._rewritten = node.reason, reason

    async def remove(self, node: NodeRecord) -> None:
        """Take the agent's drain and its reason off the node, if it has them."""
        own, states = node.own, node.states
        if own is None:
            return
        if "REBOOT_REQUESTED" in states and node.is_closed and not self._reboot_is_not_asap:
            # On a drained node 'reboot ASAP' leaves no sure trace, and relies on the drain.
            await self.write(node, UNTIL_REBOOT)
        elif "INVALID_REG" in states:
            raise ActionError(
                "Slurm resumes no node whose slurmd reports too few resources; see slurmd's log"
            )
        elif "DOWN" in states and not node.is_rebooting:
            await self._leave_down(node, own)
        elif not states.isdisjoint(("DRAIN", "FAIL")):
            if "FAIL" in states:  # from a withdrawal of a reboot that was cut short
                await self.nodes.update("DRAIN", node.reason)
            # RESUME would also cancel a pending reboot.
            await self.nodes.update("UNDRAIN")
        self._is_new = False

    async def _leave_down(self, node: NodeRecord, own: OwnReason) -> None:
        if own.notes[:1] == (REBOOT_NOTE,) and own.notes[-1] == "reboot timed out":
            # It is down only because the agent's own reboot took longer than ResumeTimeout.
            await self.nodes.update("RESUME")
        else:  # whether it comes back is up to ReturnToService and the operator
            state = "UNDRAIN" if "DRAIN" in node.states else None
            await self.nodes.update(state, own.without_text or LEFT_DOWN)
