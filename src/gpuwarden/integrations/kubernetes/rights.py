"""Asks the API server which rights the agent has, before a repair depends on them."""

from collections.abc import Sequence
from typing import NamedTuple

from gpuwarden.integrations.kubernetes.api_calls import api_client
from gpuwarden.integrations.kubernetes.settings import KubernetesSettings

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


async def lacking(settings: KubernetesSettings, rights: Sequence[Right]) -> set[Right]:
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
