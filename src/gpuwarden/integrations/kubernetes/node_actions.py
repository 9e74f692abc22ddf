"""What a repair asks of the API server. All of it raises ActionError."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any

from lightkube import ApiError
from lightkube.core.resource import ApiInfo, ResourceDef
from lightkube.generic_resource import GenericNamespacedStatus
from lightkube.types import PatchType

from gpuwarden.base.errors import ActionError
from gpuwarden.integrations.kubernetes import api, resource_slices
from gpuwarden.integrations.kubernetes.settings import KubernetesSettings
from gpuwarden.integrations.kubernetes.state import PodName

# A cordon is ours while the node has this annotation.
MARK = "gpuwarden/cordoned-for"
_TIMEOUT = 10.0
_CONFLICT, _TOO_MANY_REQUESTS = 409, 429


class _Eviction(GenericNamespacedStatus):
    """lightkube's own comes with all its typed models, and their memory."""

    _api_info = ApiInfo(
        resource=ResourceDef("policy", "v1", "Eviction"),
        parent=ResourceDef("", "v1", "Pod"),
        plural="pods",
        verbs=["post"],
        action="eviction",
    )


@contextlib.asynccontextmanager
async def api_client(settings: KubernetesSettings, rights: str) -> AsyncIterator[Any]:
    try:
        async with asyncio.timeout(_TIMEOUT), api.connect(settings.kubeconfig) as client:
            yield client
    except ActionError:
        raise
    except Exception as error:  # whatever the client or the credentials raise
        raise ActionError(f"Kubernetes: {api.explain(error, rights)}") from error


class Cordon:
    def __init__(self, settings: KubernetesSettings) -> None:
        self._settings = settings
        self._node = settings.node

    @property
    def description(self) -> str:
        return f"cordon the Kubernetes node {self._node}"

    async def check(self) -> None:
        async with self._session() as (client, _):
            await client.patch(api.NODE, self._node, {}, patch_type=PatchType.MERGE, dry_run=True)

    async def apply(self, reason: str) -> bool:
        async with self._session() as (client, node):
            if (node.get("spec") or {}).get("unschedulable") and not _is_ours(node):
                return False
            await self._set(client, reason)
        return True

    async def lift(self) -> None:
        async with self._session() as (client, node):
            if _is_ours(node):
                await self._set(client, None)

    @contextlib.asynccontextmanager
    async def _session(self) -> AsyncIterator[tuple[Any, Any]]:
        async with api_client(self._settings, "get and patch on nodes") as client:
            try:
                node = await client.get(api.NODE, self._node)
            except ApiError as error:
                if api.status_code(error) == api.NOT_FOUND:
                    raise ActionError(api.no_such_node(self._node)) from error
                raise
            yield client, node

    async def _set(self, client: Any, reason: str | None) -> None:
        patch = {
            "metadata": {"annotations": {MARK: reason}},
            "spec": {"unschedulable": True if reason else None},
        }
        await client.patch(api.NODE, self._node, patch, patch_type=PatchType.MERGE)


def _is_ours(node: Any) -> bool:
    return MARK in (node["metadata"].get("annotations") or {})


async def evict(settings: KubernetesSettings, pod: PodName, uid: str) -> None:
    """With a `uid`, a successor under the same name is spared."""
    options = {"deleteOptions": {"preconditions": {"uid": uid}}} if uid else {}
    body: Any = _Eviction.from_dict(
        {"metadata": {"name": pod.name, "namespace": pod.namespace}, **options}
    )
    async with api_client(settings, "create on pods/eviction") as client:
        try:
            await client.create(body, pod.name, namespace=pod.namespace)
        except ApiError as error:
            if api.status_code(error) == _TOO_MANY_REQUESTS:
                raise ActionError("its disruption budget does not allow it now") from error
            if api.status_code(error) not in (api.NOT_FOUND, _CONFLICT):  # it is gone already
                raise


async def dra_manages_mig(settings: KubernetesSettings) -> bool | None:
    """None when NVIDIA's DRA driver publishes nothing for this node."""
    selection = resource_slices.selection(settings.node)
    async with api_client(settings, "list on resourceslices") as client:
        for kind in resource_slices.VERSIONS:
            try:
                slices, _ = await api.list_objects(
                    client, kind, selection, resource_slices.reduce_slice
                )
            except ApiError as error:
                if api.status_code(error) != api.NOT_FOUND:
                    raise
            else:
                return any(each.makes_slices for each in slices.values()) if slices else None
    return None
