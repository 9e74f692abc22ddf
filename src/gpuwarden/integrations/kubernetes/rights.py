"""Asks the API server which rights the agent has, before a repair depends on them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from gpuwarden.base.errors import ActionError
from gpuwarden.integrations.kubernetes.api_calls import api_client
from gpuwarden.integrations.kubernetes.settings import KubernetesSettings
from gpuwarden.model.diagnosis import Area, Finding, Level, finding_of

_REVIEWS = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
_REVIEW = {"apiVersion": "authorization.k8s.io/v1", "kind": "SelfSubjectAccessReview"}


class Right(NamedTuple):
    """The right to use one verb on one resource."""

    verb: str
    # With any subresource, as in nodes/status.
    resource: str
    group: str = ""
    # Empty means all namespaces.
    namespace: str = ""

    def __str__(self) -> str:
        place = f" in {self.namespace}" if self.namespace else ""
        return f"{self.verb} on {self.resource}{place}"


class Need(NamedTuple):
    """The rights for one action, and whether the agent is to take it of its own accord."""

    action: str
    rights: Sequence[Right]
    is_automatic: bool


def needed_rights(*, evicts: bool, cordons: bool | None, writes_events: bool) -> list[Need]:
    """List the rights that are used only once something is wrong. None means never."""
    needs = [Need("evict pods for a reset", [Right("create", "pods/eviction")], evicts)]
    if cordons is not None:
        rights = [Right("get", "nodes"), Right("patch", "nodes")]
        needs.append(Need("cordon the node for a reset", rights, cordons))
    if writes_events:
        needs.append(Need("write events", [Right("create", "events", namespace="default")], True))
    return needs


async def about_rights(
    settings: KubernetesSettings, state: Callable[[], object], needs: Sequence[Need]
) -> list[Finding]:
    """Tell `doctor` which of the rights the agent lacks, on a node that has a kubelet."""
    if not (settings.has_api and state()):
        return []
    try:
        denied = await _lacking(settings, [right for need in needs for right in need.rights])
    except ActionError as error:
        level = Level.PROBLEM if any(need.is_automatic for need in needs) else Level.NOTE
        text = f"the agent's rights could not be checked: {error}"
        return [finding_of(level, Area.RIGHTS, text, "see the agent's log")]
    return [
        Finding(
            Level.PROBLEM if need.is_automatic else Level.NOTE,
            Area.RIGHTS,
            f"the agent has no right to {need.action}",
            f"{'' if need.is_automatic else 'if you want that, '}grant {' and '.join(missing)}",
        )
        for need in needs
        if (missing := [str(each) for each in need.rights if each in denied])
    ]


async def _lacking(settings: KubernetesSettings, rights: Sequence[Right]) -> set[Right]:
    """Return the rights that the agent lacks. Asking stores nothing. Raises ActionError."""
    denied = set()
    async with api_client(settings, "create on selfsubjectaccessreviews") as client:
        for right in rights:
            resource, _, subresource = right.resource.partition("/")
            attributes = right._asdict() | {"resource": resource, "subresource": subresource}
            # A role may be limited to this node.
            attributes["name"] = settings.node if resource == "nodes" else ""
            spec = {"resourceAttributes": attributes}
            review = await client.create(_REVIEWS, {**_REVIEW, "spec": spec})
            if not (review.get("status") or {}).get("allowed"):
                denied.add(right)
    return denied
