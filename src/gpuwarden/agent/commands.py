"""Answers the requests that arrive on the control socket."""

from collections.abc import Awaitable, Callable
from typing import NamedTuple

from gpuwarden.agent.control import ControlConnection
from gpuwarden.agent.core import Agent
from gpuwarden.agent.view import AgentView, view_of
from gpuwarden.model import control
from gpuwarden.model.status import NodeStatus

# `doctor`, given a view of the agent and whether to add a bundle.
Examine = Callable[[AgentView, bool], Awaitable[control.Diagnosed]]


class Commands(NamedTuple):
    """`until_ready` waits until an agent that has just started has something to show."""

    agent: Agent
    examine: Examine
    until_ready: Callable[[], Awaitable[None]]
    status: Callable[[], NodeStatus]

    async def answer(self, request: control.Request, client: ControlConnection) -> control.Reply:
        """Raises InputError or ActionError."""
        if not isinstance(request, control.Query):
            return await self.agent.repairs.answer(request, client)
        await self.until_ready()
        if isinstance(request, control.ShowStatus):
            return control.ShownStatus(self.status())
        return await self.examine(view_of(self.agent, self.status()), request.with_bundle)
