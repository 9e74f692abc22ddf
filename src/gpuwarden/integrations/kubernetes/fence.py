"""Clears this node for a repair: cordons it, evicts pods, and checks for NVIDIA's DRA driver."""

import contextlib
import os
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from http import HTTPStatus

from gpuwarden.base.errors import ActionError
from gpuwarden.base.threads import in_thread
from gpuwarden.host.driver_users import NamedProcess
from gpuwarden.integrations.kubernetes import api, resource_slices
from gpuwarden.integrations.kubernetes.settings import KubernetesSettings
from gpuwarden.integrations.kubernetes.state import NVIDIA_DRA_DRIVER, KubernetesState
from gpuwarden.model.fencing import Scope
from gpuwarden.model.owners import KUBELET
from gpuwarden.model.snapshot import Device
from gpuwarden.repair.clients import is_named
from gpuwarden.repair.context import Workload
from gpuwarden.repair.fences import Applied, Fence

# A cordon is the agent's own while the node has this annotation.
ANNOTATION = "gpuwarden/cordoned-for"
_DRA_PROGRAM = "gpu-kubelet-plugin"
_IO_TIMEOUT = 5.0


@dataclass(eq=False)
class Cordon(Fence):
    """Cordons the node wherever a DRA driver or another device plugin allocates its GPUs."""

    name = "cordon"

    settings: KubernetesSettings
    state: Callable[[], KubernetesState | None]
    list_processes: Callable[[], Awaitable[Sequence[NamedProcess]]]
    has_own_plugin: bool

    @property
    def is_out_of_sight(self) -> bool:
        return self.state() is None

    def describe(self, scope: Scope) -> str:
        return f"cordon the Kubernetes node {self.settings.node}"

    async def is_needed(self, scope: Scope) -> bool:
        if self.state() is None:
            return False
        if not self.has_own_plugin or scope.is_whole_node:
            return True
        try:
            return await DraDriver(self.settings, self.state).is_present(
                await self.list_processes()
            )
        except ActionError:
            return True

    async def check(self, scope: Scope) -> None:
        async with self._node() as (_, patch):
            await patch({}, dryRun="All")

    async def find(self) -> str | None:
        async with self._node() as (node, _):
            return (node["metadata"].get("annotations") or {}).get(ANNOTATION)

    async def apply(self, scope: Scope) -> Applied:
        async with self._node() as (node, patch):
            is_cordoned = (node.get("spec") or {}).get("unschedulable")
            if is_cordoned and not _is_own(node):
                return Applied.FOREIGN
            if not is_cordoned or node["metadata"]["annotations"][ANNOTATION] != scope.reason:
                await patch(_cordon_patch(scope.reason))
        return Applied.STANDING if is_cordoned else Applied.NEW

    async def lift(self) -> None:
        async with self._node() as (node, patch):
            if _is_own(node):
                await patch(_cordon_patch(None))

    @contextlib.asynccontextmanager
    async def _node(self) -> AsyncIterator[tuple[api.Body, Callable[..., Awaitable[None]]]]:
        """Yield the node, and a function that patches it."""
        path, rights = f"/api/v1/nodes/{self.settings.node}", "get and patch on nodes"
        async with api.session(self.settings, "cordoning the node", rights) as client:
            try:
                node = await client.get(path)
            except api.ApiError as error:
                if error.code == api.NOT_FOUND:
                    raise ActionError(api.no_such_node(self.settings.node)) from error
                raise
            yield node, partial(client.patch, path)


def _is_own(node: api.Body) -> bool:
    return ANNOTATION in (node["metadata"].get("annotations") or {})


def _cordon_patch(reason: str | None) -> api.Body:
    """Return the merge patch that sets the cordon, or removes it if there is no reason."""
    return {
        "metadata": {"annotations": {ANNOTATION: reason}},
        "spec": {"unschedulable": True if reason else None},
    }


@dataclass(eq=False)
class PodEvictor:
    """Evicts pods within their disruption budgets. It knows a pod by namespace, name and UID."""

    settings: KubernetesSettings

    def workloads(self, devices: Sequence[Device]) -> Sequence[Workload]:
        owners = (dict(o.labels) for each in devices for o in each.owners if o.source == KUBELET)
        uids = {(each["namespace"], each["pod"]): each.get("pod_uid", "") for each in owners}
        return [Workload(f"pod {'/'.join(pod)}", (*pod, uid)) for pod, uid in uids.items()]

    def check(self) -> None:
        api.require(self.settings, "--evict")

    async def blocker(self, workload: Workload) -> str | None:
        return None

    async def evict(self, workload: Workload) -> None:
        namespace, name, uid = workload.identity
        metadata = {"name": name, "namespace": namespace}
        body = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": metadata}
        # The UID spares a new pod that has taken the same name.
        options = {"deleteOptions": {"preconditions": {"uid": uid}}} if uid else {}
        path = f"/api/v1/namespaces/{namespace}/pods/{name}/eviction"
        async with api.session(self.settings, "--evict", "create on pods/eviction") as client:
            try:
                await client.create(path, body | options)
            except api.ApiError as error:
                if error.code == HTTPStatus.TOO_MANY_REQUESTS:
                    raise ActionError("its disruption budget does not allow it now") from error
                if error.code not in (api.NOT_FOUND, api.CONFLICT):  # it is gone already
                    raise


@dataclass
class DraDriver:
    """Finds out whether NVIDIA's DRA driver runs on this node, and whether it manages MIG."""

    settings: KubernetesSettings
    state: Callable[[], KubernetesState | None]

    async def is_present(self, processes: Sequence[NamedProcess]) -> bool:
        """Return whether there is any sign of the driver."""
        if any(is_named(e, _DRA_PROGRAM) for e in processes) or await self._kubelet_shows_it():
            return True
        try:
            return await self._published_dynamic_mig() is not None
        except ActionError:
            return False

    async def guard_mig(self, processes: Sequence[NamedProcess]) -> None:
        """Raise ActionError if the driver creates and destroys slices itself, or might."""
        options = [e.settings for e in processes if is_named(e, _DRA_PROGRAM) and e.settings]
        manages_mig = any(re.search(r"DynamicMIG=(1|t)", each, re.I) for each in options)
        try:
            manages_mig |= bool(await self._published_dynamic_mig())
        except ActionError as error:
            if not options and await self._kubelet_shows_it():
                raise ActionError(f"the DRA driver here may manage MIG; {error}") from error
        if manages_mig:
            raise ActionError(
                "a DRA driver manages MIG on this node; leave its GPUs to that driver"
            )

    async def _kubelet_shows_it(self) -> bool:
        """Return whether the kubelet has the driver's devices or socket. In doubt it does."""
        state, socket = self.state(), self.settings.socket
        if state is None or socket is None:
            return False
        if state.listing and state.listing.dra_devices():
            return True
        path = socket.parent.parent / "plugins" / NVIDIA_DRA_DRIVER / "dra.sock"
        try:
            return await in_thread(partial(os.access, path, os.F_OK), _IO_TIMEOUT)
        except OSError:
            return True

    async def _published_dynamic_mig(self) -> bool | None:
        """Return whether the driver offers slices that do not exist yet. None without offers."""
        if self.state() is None:
            return None
        rights = "list on resourceslices"
        async with api.session(self.settings, "finding that out", rights) as client:
            slices = await resource_slices.list_slices(client, self.settings.node)
        return any(each.makes_slices for each in slices) if slices else None
