"""What `doctor` says about the rights on the API server that the agent lacks."""

from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager
from typing import NamedTuple

from gpuwarden.base.errors import ActionError
from gpuwarden.integrations.kubernetes import api
from gpuwarden.integrations.kubernetes.settings import PAUSE, KubernetesSettings
from gpuwarden.model.cluster import GROUP, PLURAL
from gpuwarden.model.diagnosis import Area, Finding, Level, finding_of

EVICT = "evict pods for a reset"
READ_PODS = "find out whether a pod belongs to a DaemonSet"
FENCE = "fence the node"
COUNT = "count the fenced nodes for --quarantine-limit"
READ_PAUSE = "find out whether automation is paused"
WRITE_EVENTS = "write events"
WRITE_POD_EVENTS = "write events on pods"
SERVE_REQUESTS = "carry out GpuRepair requests"
NO_DEFINITION = (
    "the API server does not know the resource GpuRepair; install its definition with the "
    "chart's value repair.requests"
)
_REVIEWS = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
_REVIEW = {"apiVersion": "authorization.k8s.io/v1", "kind": "SelfSubjectAccessReview"}


class Right(NamedTuple):
    verbs: str
    resource: str
    group: str = ""
    namespace: str = ""
    # A role may be limited to one object.
    name: str = ""


EVICTION = Right("create", "pods/eviction")


def _rights(settings: KubernetesSettings) -> dict[str, list[Right]]:
    node, namespace = settings.node, settings.namespace
    leases = Right("list create delete", "leases", "coordination.k8s.io", namespace)
    return {
        EVICT: [EVICTION],
        READ_PODS: [Right("get", "pods")],
        FENCE: [Right("get patch", "nodes", name=node)],
        COUNT: [leases, Right("get", "nodes", name=node)],
        READ_PAUSE: [Right("get", "configmaps", namespace=namespace, name=PAUSE)],
        WRITE_EVENTS: [Right("create", "events", namespace="default")],
        WRITE_POD_EVENTS: [Right("create", "events"), Right("get", "pods")],
        SERVE_REQUESTS: [
            Right("get list watch create delete", PLURAL, GROUP),
            Right("patch", f"{PLURAL}/status", GROUP),
        ],
    }


async def about_rights(
    settings: KubernetesSettings, state: Callable[[], object], actions: Mapping[str, bool]
) -> list[Finding]:
    """Report the `actions` that are forbidden. Each comes with whether the options need it."""
    if not (settings.has_api and state()):
        return []
    rights = _rights(settings)
    if WRITE_EVENTS in actions:
        actions = {**actions, WRITE_POD_EVENTS: False}
    try:
        async with reviewing(settings) as client:
            denied = {each: await lacking(client, *rights[each]) for each in actions}
    except ActionError as error:
        level = Level.PROBLEM if any(actions.values()) else Level.NOTE
        text = f"the agent's rights could not be checked: {error}"
        return [finding_of(level, Area.RIGHTS, text, "see the agent's log")]
    if denied.get(EVICT):  # pods are read for the sake of evictions
        denied.pop(READ_PODS, None)
    if denied.get(WRITE_EVENTS):
        del denied[WRITE_POD_EVENTS]
    return [
        _finding(each, names, is_needed=actions[each]) for each, names in denied.items() if names
    ]


def _finding(action: str, denied: list[str], *, is_needed: bool) -> Finding:
    text, remedy = f"the agent has no right to {action}", f"grant {' and '.join(denied)}"
    if is_needed:
        return Finding(Level.PROBLEM, Area.RIGHTS, text, remedy)
    if action in (COUNT, READ_PAUSE):
        text += ", so automatic resets go on regardless"
    return Finding(Level.NOTE, Area.RIGHTS, text, f"if you want that, {remedy}")


def reviewing(settings: KubernetesSettings) -> AbstractAsyncContextManager[api.Client]:
    """Open a client with which `doctor` calls `lacking`."""
    return api.session(settings, "doctor", "create on selfsubjectaccessreviews")


async def lacking(client: api.Client, *rights: Right) -> list[str]:
    """Name those of the rights that the agent lacks. Asking stores nothing."""
    denied = []
    for right in rights:
        resource, _, subresource = right.resource.partition("/")
        what = {"group": right.group, "resource": resource, "subresource": subresource}
        what |= {"namespace": right.namespace, "name": right.name}
        for verb in right.verbs.split():
            spec = {"resourceAttributes": what | {"verb": verb}}
            review = await client.create(_REVIEWS, {**_REVIEW, "spec": spec})
            if not (review.get("status") or {}).get("allowed"):
                where = f" in {right.namespace}" if right.namespace else ""
                denied.append(f"{verb} on {right.resource}{where}")
    return denied
