"""What a repair asks of the API server. All of it raises ActionError."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from gpuwarden.base.errors import ActionError
from gpuwarden.integrations.kubernetes import api, resource_slices
from gpuwarden.integrations.kubernetes.settings import KubernetesSettings
from gpuwarden.integrations.kubernetes.state import PodName

# A cordon is ours while the node has this annotation.
MARK = "gpuwarden/cordoned-for"
_TOO_MANY_REQUESTS = 429


@contextlib.asynccontextmanager
async def api_client(settings: KubernetesSettings, rights: str) -> AsyncIterator[api.Client]:
    try:
        async with asyncio.timeout(api.CALL_TIMEOUT), api.connect(settings.kubeconfig) as client:
            yield client
    except ActionError:
        raise
    except Exception as error:  # whatever the client or the credentials raise
        raise ActionError(f"Kubernetes: {api.explain(error, rights)}") from error


class Cordon:
    def __init__(self, settings: KubernetesSettings) -> None:
        self._settings = settings
        self._node = settings.node
        self._path = f"/api/v1/nodes/{settings.node}"

    @property
    def description(self) -> str:
        return f"cordon the Kubernetes node {self._node}"

    async def check(self) -> None:
        async with self._session() as (client, _):
            await client.patch(self._path, {}, dryRun="All")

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
    async def _session(self) -> AsyncIterator[tuple[api.Client, api.Body]]:
        async with api_client(self._settings, "get and patch on nodes") as client:
            try:
                node = await client.get(self._path)
            except api.ApiError as error:
                if error.code == api.NOT_FOUND:
                    raise ActionError(api.no_such_node(self._node)) from error
                raise
            yield client, node

    async def _set(self, client: api.Client, reason: str | None) -> None:
        patch = {
            "metadata": {"annotations": {MARK: reason}},
            "spec": {"unschedulable": True if reason else None},
        }
        await client.patch(self._path, patch)


def _is_ours(node: api.Body) -> bool:
    return MARK in (node["metadata"].get("annotations") or {})


async def evict(settings: KubernetesSettings, pod: PodName, uid: str) -> None:
    """With a `uid`, a successor under the same name is spared."""
    options = {"deleteOptions": {"preconditions": {"uid": uid}}} if uid else {}
    metadata = {"name": pod.name, "namespace": pod.namespace}
    body = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": metadata, **options}
    async with api_client(settings, "create on pods/eviction") as client:
        try:
            await client.create(
                f"/api/v1/namespaces/{pod.namespace}/pods/{pod.name}/eviction", body
            )
        except api.ApiError as error:
            if error.code == _TOO_MANY_REQUESTS:
                raise ActionError("its disruption budget does not allow it now") from error
            if error.code not in (api.NOT_FOUND, api.CONFLICT):  # it is gone already
                raise


async def dra_manages_mig(settings: KubernetesSettings) -> bool | None:
    """None when NVIDIA's DRA driver publishes nothing for this node."""
    async with api_client(settings, "list on resourceslices") as client:
        slices = await resource_slices.list_slices(client, settings.node)
    return any(each.makes_slices for each in slices) if slices else None
