"""The rights on the API server that are used only once something is wrong."""

from gpuwarden.agent.core import Agent
from gpuwarden.base.errors import ActionError
from gpuwarden.doctor.wording import SEE_LOG
from gpuwarden.model.diagnosis import Area, Finding, Level, finding_of


async def about_cluster_rights(agent: Agent) -> list[Finding]:
    settings, repair = agent.settings, agent.settings.repair
    if not (settings.kubernetes.has_api and agent.sources.said().kubernetes):
        return []
    from gpuwarden.integrations.kubernetes.rights import Right, lacking

    # What each deed takes, and whether the agent is to do it of its own accord.
    deeds = {
        "evict pods for a reset": ([Right("create", "pods/eviction")], repair.auto_reset_evict)
    }
    if settings.device_plugin is None:
        cordon = [Right("get", "nodes"), Right("patch", "nodes")]
        deeds["cordon the node for a reset"] = (cordon, repair.auto_reset)
    if settings.node_events:
        deeds["write events"] = ([Right("create", "events", namespace="default")], True)
    try:
        denied = await lacking(settings.kubernetes, [e for some, _ in deeds.values() for e in some])
    except ActionError as error:
        is_needed = any(is_on for _, is_on in deeds.values())
        text = f"its rights could not be checked: {error}"
        return [finding_of(Level.PROBLEM if is_needed else Level.NOTE, Area.RIGHTS, text, SEE_LOG)]
    return [
        Finding(
            Level.PROBLEM if is_on else Level.NOTE,
            Area.RIGHTS,
            f"it may not {description}",
            f"{'' if is_on else 'should you want that, '}grant {' and '.join(missing)}",
        )
        for description, (rights, is_on) in deeds.items()
        if (missing := [str(each) for each in rights if each in denied])
    ]
