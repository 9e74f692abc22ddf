"""Asks the API server what we may do, before a fault makes us try."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from lightkube.generic_resource import create_global_resource

from gpuwarden.integrations.kubernetes.node_actions import api_client
from gpuwarden.integrations.kubernetes.settings import KubernetesSettings

_REVIEW: Any = create_global_resource(
    "authorization.k8s.io", "v1", "SelfSubjectAccessReview", "selfsubjectaccessreviews"
)


class Right(NamedTuple):
    verb: str
    # With any subresource, as in nodes/status.
    resource: str
    group: str = ""
    # Empty is all of them.
    namespace: str = ""

    def __str__(self) -> str:
        return f"{self.verb} on {self.resource}" + f" in {self.namespace}" * bool(self.namespace)


async def lacking(settings: KubernetesSettings, rights: Sequence[Right]) -> set[Right]:
    """Nothing is stored by asking. Raises ActionError."""
    denied = set()
    async with api_client(settings, "create on selfsubjectaccessreviews") as client:
        for right in rights:
            resource, _, subresource = right.resource.partition("/")
            attributes = right._asdict() | {"resource": resource, "subresource": subresource}
            # A role may be limited to this node.
            attributes["name"] = settings.node if resource == "nodes" else ""
            review = await client.create(_REVIEW(spec={"resourceAttributes": attributes}))
            if not (review.get("status") or {}).get("allowed"):
                denied.add(right)
    return denied
