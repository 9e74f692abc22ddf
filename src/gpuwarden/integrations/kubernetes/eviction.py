"""Evicts the pods that hold the GPUs of a repair, within their disruption budgets."""

from collections.abc import Sequence
from http import HTTPStatus

from gpuwarden.base.errors import ActionError
from gpuwarden.integrations.kubernetes import api
from gpuwarden.integrations.kubernetes.settings import KubernetesSettings
from gpuwarden.model.owners import KUBELET
from gpuwarden.model.snapshot import Device
from gpuwarden.repair.context import Workload


class PodEvictor:
    """The evictor of Kubernetes. A pod's identity is its namespace, name and UID, if known."""

    def __init__(self, settings: KubernetesSettings) -> None:
        self._settings = settings

    def workloads(self, devices: Sequence[Device]) -> Sequence[Workload]:
        owners = (dict(o.labels) for each in devices for o in each.owners if o.source == KUBELET)
        uids = {(each["namespace"], each["pod"]): each.get("pod_uid", "") for each in owners}
        return [Workload(f"pod {'/'.join(pod)}", (*pod, uid)) for pod, uid in uids.items()]

    def check(self) -> None:
        api.require(self._settings, "--evict")

    async def evict(self, workload: Workload) -> None:
        namespace, name, uid = workload.identity
        metadata = {"name": name, "namespace": namespace}
        body = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": metadata}
        # The UID spares a new pod that has taken the same name.
        options = {"deleteOptions": {"preconditions": {"uid": uid}}} if uid else {}
        path = f"/api/v1/namespaces/{namespace}/pods/{name}/eviction"
        async with api.session(self._settings, "--evict", "create on pods/eviction") as client:
            try:
                await client.create(path, body | options)
            except api.ApiError as error:
                if error.code == HTTPStatus.TOO_MANY_REQUESTS:
                    raise ActionError("its disruption budget does not allow it now") from error
                if error.code not in (api.NOT_FOUND, api.CONFLICT):  # it is gone already
                    raise
