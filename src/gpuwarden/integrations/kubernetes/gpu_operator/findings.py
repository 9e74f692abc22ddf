"""What `doctor` says about the GPU Operator on this node."""

from gpuwarden.base.errors import ActionError
from gpuwarden.integrations.kubernetes.gpu_operator import labels
from gpuwarden.integrations.kubernetes.gpu_operator.clients import OperatorClients
from gpuwarden.model.diagnosis import SEE_LOG, Area, Finding, Level, finding_of
from gpuwarden.repair.fences import NoRightsError


async def about_operator(clients: OperatorClients) -> list[Finding]:
    found = await _about_pause(clients) if clients.is_on else []
    if (node := await clients.node_if_readable()) is None:
        return found
    if labels.pausable(node) and not clients.is_on:
        text = "the GPU Operator runs clients of the driver here, which a repair does not pause"
        remedy = "for repairs give --gpu-operator, or the chart's driver.source=operator"
        found.append(Finding(Level.NOTE, Area.USERS, text, remedy))
    if paused := labels.paused(node):
        text = f"a repair has paused the labels {', '.join(paused)}"
        remedy = "unless it is still running, set them to true, or run an agent with --gpu-operator"
        found.append(
            Finding(Level.NOTE if clients.is_on else Level.PROBLEM, Area.USERS, text, remedy)
        )
    if config := labels.mig_manager_config(node):
        text = labels.OWNS_LAYOUT.format(config) + ("" if clients.is_on else " while it runs")
        remedy = f"for another layout, {labels.ASK_MIG_MANAGER}"
        found.append(Finding(Level.NOTE, Area.GPUS, text, remedy))
    return found


async def _about_pause(clients: OperatorClients) -> list[Finding]:
    try:
        pause = await clients.survey()
    except ActionError as error:
        level = Level.PROBLEM if isinstance(error, NoRightsError) else Level.NOTE
        text = f"a repair cannot pause {clients.title}: {error}"
        return [finding_of(level, Area.USERS, text, SEE_LOG)]
    if pause is None:
        text = f"a repair pauses nothing, since no label {labels.PREFIX}* of a client is true here"
        return [
            Finding(Level.NOTE, Area.USERS, text, "check that the GPU Operator manages the node")
        ]
    remedy = "if its pods block a reset, give them a hook, or let that pod select other labels"
    return [Finding(Level.OK, Area.USERS, f"a repair pauses {pause.title}")] + [
        Finding(Level.NOTE, Area.USERS, f"no repair pauses {label}, since {why}", remedy)
        for label, why in pause.spared.items()
    ]
