"""Answers the requests that arrive on the control socket."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import NamedTuple

from gpuwarden.agent.control import ControlConnection
from gpuwarden.agent.core import Agent
from gpuwarden.agent.view import AgentView
from gpuwarden.model import control
from gpuwarden.model.devices import Status
from gpuwarden.model.status import NodeStatus, StatusReader

# `doctor`, given a view of the agent and whether to add a bundle.
Examine = Callable[[AgentView, bool], Awaitable[control.Diagnosed]]


class Commands(NamedTuple):
    """Answers `status` and `doctor`, and passes the other commands on to the repairs."""

    agent: Agent
    examine: Examine
    # Waits until an agent that has just started has something to show.
    until_ready: Callable[[], Awaitable[None]]
    status: StatusReader

    async def answer(self, request: control.Request, client: ControlConnection) -> control.Reply:
        """Carry out a request. Raises InputError or ActionError."""
        if not isinstance(request, control.Query):
            return await self.agent.repairs.answer(request, client)
        await self.until_ready()
        if isinstance(request, control.ShowStatus):
            processes = None
            if request.with_processes:
                from gpuwarden.agent.process_list import list_processes, peer_of

                processes = await list_processes(self.agent, peer_of(client.socket))
            return control.ShownStatus(self.status(with_history=request.with_history), processes)
        return await self.examine(_view_of(self.agent, self.status()), request.with_bundle)


def _view_of(agent: Agent, status: NodeStatus) -> AgentView:
    cycle, tracker = agent.cycle, agent.health.tracker
    records = cycle.gpu_table.records()
    hanging = frozenset(
        e.gpu.index for e in records if e.status is Status.HUNG or e.silent_since is not None
    )
    return AgentView(
        settings=cycle.settings,
        status=status,
        snapshot=cycle.snapshot,
        page=cycle.page,
        stall=cycle.stall(),
        health=tracker.state,
        sees_all_processes=agent.processes.sees_all,
        worker_pid=agent.supervisor.worker_pid,
        resolvers=agent.owners.resolvers,
        unused_sources=[unused for each in agent.owners.sources if (unused := each.unused())],
        gpu_notices=cycle.notices_about_gpus,
        integration_findings=(*agent.parts.findings, cycle.entities.findings),
        trace_calls=partial(agent.supervisor.trace_calls, hanging),
        managed_clients=agent.parts.managed_clients,
    )
