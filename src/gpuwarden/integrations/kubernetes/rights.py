"""Tells `doctor` which rights on the API server the agent lacks, before a repair needs them."""

from collections.abc import Callable, Mapping

from gpuwarden.base.errors import ActionError
from gpuwarden.integrations.kubernetes import api
from gpuwarden.integrations.kubernetes.settings import KubernetesSettings
from gpuwarden.model.diagnosis import Area, Finding, Level, finding_of

EVICT, CORDON, WRITE_EVENTS = (
    "evict pods for a reset",
    "cordon the node for a reset",
    "write events",
)
# For each action: its verbs, its resource, and the namespace if it needs only one.
_RIGHTS = {
    EVICT: (["create"], "pods/eviction", ""),
    CORDON: (["get", "patch"], "nodes", ""),
    WRITE_EVENTS: (["create"], "events", "default"),
}
_REVIEWS = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
_REVIEW = {"apiVersion": "authorization.k8s.io/v1", "kind": "SelfSubjectAccessReview"}


async def about_rights(
    settings: KubernetesSettings, state: Callable[[], object], actions: Mapping[str, bool]
) -> list[Finding]:
    """Report the `actions` that are forbidden. Each comes with whether it is automatic."""
    if not (settings.has_api and state()):
        return []
    try:
        async with api.session(settings, "doctor", "create on selfsubjectaccessreviews") as client:
            lacking = {each: await _lacking(client, settings.node, each) for each in actions}
    except ActionError as error:
        level = Level.PROBLEM if any(actions.values()) else Level.NOTE
        text = f"the agent's rights could not be checked: {error}"
        return [finding_of(level, Area.RIGHTS, text, "see the agent's log")]
    return [
        Finding(
            Level.PROBLEM if actions[action] else Level.NOTE,
            Area.RIGHTS,
            f"the agent has no right to {action}",
            f"{'' if actions[action] else 'if you want that, '}grant {' and '.join(rights)}",
        )
        for action, rights in lacking.items()
        if rights
    ]


async def _lacking(client: api.Client, node: str, action: str) -> list[str]:
    """Name the rights for the action that the agent lacks. Asking stores nothing."""
    verbs, path, namespace = _RIGHTS[action]
    resource, _, subresource = path.partition("/")
    # A role may be limited to this node.
    name = node if resource == "nodes" else ""
    what = {"resource": resource, "subresource": subresource, "namespace": namespace, "name": name}
    denied = []
    for verb in verbs:
        spec = {"resourceAttributes": what | {"verb": verb}}
        review = await client.create(_REVIEWS, {**_REVIEW, "spec": spec})
        if not (review.get("status") or {}).get("allowed"):
            denied.append(f"{verb} on {path}" + (f" in {namespace}" if namespace else ""))
    return denied
