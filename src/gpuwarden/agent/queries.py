"""The commands of the control socket that only look."""

from gpuwarden.agent.core import Agent
from gpuwarden.model import control
from gpuwarden.model.devices import ProfilingState
from gpuwarden.model.owners import Unresolved

_START_TIMEOUT = 3.0
_SETTLING_TIMEOUT = 4.0


async def answer(agent: Agent, request: control.Query) -> control.Reply:
    if not agent.is_oneshot:
        await agent.until(lambda: bool(agent.cycle.snapshot.sources), _START_TIMEOUT)
    elif not agent.has_settled:
        await agent.until_gpus_are_known()
        await agent.until(lambda: _has_settled(agent), _SETTLING_TIMEOUT)
        agent.has_settled = True
    if isinstance(request, control.ShowStatus):
        return control.ShownStatus(agent.status())
    from gpuwarden.doctor import examine

    return await examine(agent, with_bundle=request.with_bundle)


def _has_settled(agent: Agent) -> bool:
    """Whether an agent that has just started has what a running one would."""
    snapshot, kubernetes = agent.cycle.snapshot, agent.settings.kubernetes
    heard = {source.name for source in snapshot.sources}
    awaited = {"kubelet", *["pods"] * kubernetes.watch_pods}
    return not (
        any(each.readings.profiling is ProfilingState.WARMING for each in snapshot.devices)
        or any(Unresolved.UNCONFIRMED in each.values() for each in snapshot.unresolved.values())
        or (agent.sources.said().kubernetes and awaited - heard)
    )
