"""Finds the GPU Operator's clients of the driver on this node, and resumes them."""

import contextlib
import math
from collections.abc import Callable, Sequence

from gpuwarden.base.errors import ActionError
from gpuwarden.host.driver_users import NamedProcess
from gpuwarden.integrations.kubernetes import api
from gpuwarden.integrations.kubernetes.connection import Connection
from gpuwarden.integrations.kubernetes.gpu_operator import labels
from gpuwarden.integrations.kubernetes.gpu_operator.pause import OperatorPause, check_not_at_work
from gpuwarden.integrations.kubernetes.gpu_operator.pods import ClientPods
from gpuwarden.integrations.kubernetes.node import check_may_patch, patch_node, path_of, read_node
from gpuwarden.integrations.kubernetes.node_fence import own_reason
from gpuwarden.integrations.kubernetes.replies import labels_of
from gpuwarden.integrations.kubernetes.settings import KubernetesSettings
from gpuwarden.repair.clients import is_named
from gpuwarden.repair.managed_clients import ManagedClients

RIGHTS = "get and patch on nodes, and list on pods"
# A pod that is not back by then has lost its DaemonSet, or has another problem than the taint.
RETURN_TIMEOUT = 300.0
_MIG_MANAGER_PROGRAM = "nvidia-mig-manager"


class OperatorClients(ManagedClients):
    """`is_in_use` says whether the node is in a cluster that the agent may ask."""

    title = "the GPU Operator's clients"

    def __init__(
        self,
        settings: KubernetesSettings,
        is_in_use: Callable[[], bool],
        connection: Connection,
        clock: Callable[[], float],
    ) -> None:
        self.is_on = settings.gpu_operator and settings.has_api
        self._settings, self._is_in_use = settings, is_in_use
        self._connection, self._clock = connection, clock
        self._pods = ClientPods(settings.node)
        self._return_deadline = math.inf

    async def node_if_readable(self) -> api.Body | None:
        with contextlib.suppress(ActionError):
            if self._is_in_use():
                async with self._session() as client:
                    return await read_node(client, self._settings.node)
        return None

    async def check_layout(self, processes: Sequence[NamedProcess]) -> None:
        is_running = any(is_named(each, _MIG_MANAGER_PROGRAM) for each in processes)
        if node := await self.node_if_readable():
            # Beside the operator it may only be waiting for the validator, or for an upgrade.
            # Elsewhere its label may have outlasted it.
            is_there = is_running or self.is_on or labels.work_under_way(node)
            if is_there and (config := labels.mig_manager_config(node)):
                raise ActionError(f"{labels.OWNS_LAYOUT.format(config)}; {labels.ASK_MIG_MANAGER}")
        elif is_running:
            raise ActionError(
                "mig-manager runs on this node, and may own its MIG layout; change the node's "
                f"label {labels.MIG_CONFIG} instead, or let the agent get its node to find out"
            )

    async def survey(self) -> OperatorPause | None:
        async with self._session() as client:
            node = await read_node(client, self._settings.node)
            check_not_at_work(node)
            if not labels.pausable(node):
                return None
            await check_may_patch(client, self._settings.node)
            pods = await self._pods.list(client)
        pause = OperatorPause(node, pods, self._session, self._pods, self._clock)
        return pause if pause.operands else None

    async def resume(self) -> None:
        def restore(node: api.Body) -> api.Body | None:
            restored = dict.fromkeys(labels.paused(node), labels.RUNNING)
            return {"metadata": {"labels": restored}} if restored else None

        self._return_deadline = math.inf
        async with self._session() as client:
            await patch_node(client, await read_node(client, self._settings.node), restore)

    async def review(self) -> bool:
        async with self._session() as client:
            node = await read_node(client, self._settings.node)
            if labels.paused(node):
                return True
            if labels.returning(node) and not await self._awaits_return(client, node):
                # A new pause would have changed the version, and needs its annotation.
                patch = {"annotations": {labels.RETURNING: None}}
                version = {"resourceVersion": node["metadata"]["resourceVersion"]}
                await client.patch(path_of(self._settings.node), {"metadata": patch | version})
        return False

    async def _awaits_return(self, client: api.Client, node: api.Body) -> bool:
        """Whether a fence stands, and a resumed client has no pod yet."""
        self._return_deadline = min(self._return_deadline, self._clock() + RETURN_TIMEOUT)
        if own_reason(node) is None or self._clock() > self._return_deadline:
            return False
        pods = [each for each in await self._pods.list(client) if not each.is_leaving]
        return any(
            labels_of(node).get(label, "false") != "false"
            and not any(label in each.labels for each in pods)
            for label in labels.returning(node)
        )

    def _session(self) -> contextlib.AbstractAsyncContextManager[api.Client]:
        return self._connection.session(f"pausing {self.title}", RIGHTS)
