"""Cordons this node for a repair."""

import contextlib
from collections.abc import AsyncIterator, Callable, Sequence

from gpuwarden.base.errors import ActionError
from gpuwarden.host.driver_users import NamedProcess
from gpuwarden.integrations.kubernetes import api
from gpuwarden.integrations.kubernetes.dra_driver import DraDriver
from gpuwarden.integrations.kubernetes.settings import KubernetesSettings
from gpuwarden.integrations.kubernetes.state import KubernetesState
from gpuwarden.model.devices import Gpu
from gpuwarden.repair.fences import Fence

# A cordon is the agent's own while the node has this annotation.
ANNOTATION = "gpuwarden/cordoned-for"


class Cordon(Fence):
    """Cordons the node wherever a DRA driver or another device plugin allocates its GPUs."""

    name = "cordon"

    def __init__(
        self,
        settings: KubernetesSettings,
        state: Callable[[], KubernetesState | None],
        *,
        has_own_plugin: bool,
    ) -> None:
        self._settings = settings
        self._state = state
        self._has_own_plugin = has_own_plugin
        self._path = f"/api/v1/nodes/{settings.node}"

    def describe(self, gpus: Sequence[Gpu]) -> str:
        return f"cordon the Kubernetes node {self._settings.node}"

    def is_needed(self, gpus: Sequence[Gpu]) -> bool:
        return self._state() is not None and not self._has_own_plugin

    async def confirm_need(self, gpus: Sequence[Gpu], processes: Sequence[NamedProcess]) -> bool:
        if self._state() is None:
            return False
        dra_driver = DraDriver(self._settings, self._state)
        return not self._has_own_plugin or await dra_driver.is_present(processes)

    async def check(self, gpus: Sequence[Gpu]) -> None:
        async with self._node() as (client, _):
            await client.patch(self._path, {}, dryRun="All")

    async def apply(self, gpus: Sequence[Gpu], reason: str) -> bool:
        async with self._node() as (client, node):
            if (node.get("spec") or {}).get("unschedulable") and not _is_own(node):
                return False
            await client.patch(self._path, _patch(reason))
        return True

    async def lift(self, gpus: Sequence[Gpu]) -> None:
        async with self._node() as (client, node):
            if _is_own(node):
                await client.patch(self._path, _patch(None))

    @contextlib.asynccontextmanager
    async def _node(self) -> AsyncIterator[tuple[api.Client, api.Body]]:
        rights = "get and patch on nodes"
        async with api.session(self._settings, "cordoning the node", rights) as client:
            try:
                node = await client.get(self._path)
            except api.ApiError as error:
                if error.code == api.NOT_FOUND:
                    raise ActionError(api.no_such_node(self._settings.node)) from error
                raise
            yield client, node


def _is_own(node: api.Body) -> bool:
    return ANNOTATION in (node["metadata"].get("annotations") or {})


def _patch(reason: str | None) -> api.Body:
    """Return the merge patch that sets the cordon, or removes it if there is no reason."""
    return {
        "metadata": {"annotations": {ANNOTATION: reason}},
        "spec": {"unschedulable": True if reason else None},
    }
