"""What `doctor` says about the fence: how much it would cover, and whom it would keep out."""

from collections.abc import Callable

from gpuwarden.base.errors import ActionError
from gpuwarden.integrations.kubernetes import api, device_rules
from gpuwarden.integrations.kubernetes.fence import KubernetesFence
from gpuwarden.integrations.kubernetes.gpu_operator.labels import PREFIX
from gpuwarden.integrations.kubernetes.node import read_node
from gpuwarden.integrations.kubernetes.node_fence import TAINT, tolerates_taint
from gpuwarden.integrations.kubernetes.replies import labels_of
from gpuwarden.integrations.kubernetes.rights import Right, lacking, reviewing
from gpuwarden.integrations.kubernetes.settings import KubernetesSettings
from gpuwarden.model.diagnosis import Area, Finding, Level, finding_of

_TOLERATION = f"{{key: {TAINT['key']}, operator: Exists, effect: {TAINT['effect']}}}"
_WRITE_RULES = Right("create patch delete", "devicetaintrules", "resource.k8s.io")


async def about_fences(
    settings: KubernetesSettings,
    is_in_use: Callable[[], bool],
    fence: KubernetesFence,
    quarantine: bool,
    auto_reset: bool,
) -> list[Finding]:
    if not is_in_use():
        return []
    if not settings.has_api:
        return _without_api(quarantine=quarantine) if quarantine or auto_reset else []
    found = []
    try:
        found += await _about_rules(settings, fence)
        if not settings.cordon:
            found += await _about_tolerations(settings, Level.PROBLEM if quarantine else Level.NOTE)
    except ActionError as error:
        if quarantine or auto_reset:
            text = f"it is unknown whether NVIDIA's pods tolerate the agent's taint: {error}"
            found.append(finding_of(Level.NOTE, Area.RIGHTS, text, "see the agent's log"))
    return found


def _without_api(*, quarantine: bool) -> list[Finding]:
    text = "without the API server, automatic resets heed no limit or pause for the fleet"
    if quarantine:
        text = "without the API server, --quarantine can neither fence the node nor let it be reset"
    level = Level.PROBLEM if quarantine else Level.NOTE
    return [Finding(level, Area.RIGHTS, text, "give --kubeconfig or a service account")]


async def _about_rules(settings: KubernetesSettings, fence: KubernetesFence) -> list[Finding]:
    if (obstacle := await fence.obstacle_to_rules()) is None:
        return []
    if not obstacle:
        async with reviewing(settings) as client:
            obstacle = (
                api.forbidden(device_rules.RIGHTS) if await lacking(client, _WRITE_RULES) else ""
            )
    if not obstacle:
        return [Finding(Level.OK, Area.RIGHTS, "DeviceTaintRules fence single GPUs")]
    text = f"a fence for one GPU covers the whole node, since {obstacle}"
    return [finding_of(Level.NOTE, Area.RIGHTS, text, "see docs/quarantine-kubernetes.md")]


async def _about_tolerations(settings: KubernetesSettings, level: Level) -> list[Finding]:
    async with api.session(settings, "doctor", "get on nodes and list on daemonsets") as client:
        labels = labels_of(await read_node(client, settings.node))
        path = "/apis/apps/v1/daemonsets"
        names, _ = await client.list(path, "", lambda body: _name_if_kept_out(body, labels))
    if not (kept_out := sorted(names.values())):
        return []
    text = f"while the node is fenced, these DaemonSets can start no pod: {', '.join(kept_out)}"
    remedy = (
        f"give them the toleration {_TOLERATION}, which for the GPU Operator goes in its value "
        "daemonsets.tolerations"
    )
    return [Finding(level, Area.RIGHTS, text, remedy)]


def _name_if_kept_out(daemon_set: api.Body, node_labels: api.Body) -> str | None:
    """Name a DaemonSet that the node's GPUs need, and that does not tolerate the taint."""
    metadata, pod = daemon_set["metadata"], daemon_set["spec"]["template"]["spec"]
    selector = pod.get("nodeSelector") or {}
    is_needed = any(word in metadata["name"] for word in ("nvidia", "gpuwarden")) or any(
        key.startswith(PREFIX) for key in selector
    )
    # The value of such a label changes while a pod is stopped for a reset or an upgrade.
    is_here = all(
        key in node_labels if key.startswith(PREFIX) else node_labels.get(key) == value
        for key, value in selector.items()
    )
    if is_needed and is_here and not tolerates_taint(pod):
        return f"{metadata['namespace']}/{metadata['name']}"
    return None
