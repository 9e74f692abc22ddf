"""Evicts the pods on a GPU that is to be reset, but none that would only come back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from http import HTTPStatus

from gpuwarden.base.errors import ActionError
from gpuwarden.integrations.kubernetes import api
from gpuwarden.integrations.kubernetes.node import NODE_LABEL, short_name
from gpuwarden.integrations.kubernetes.replies import owners_of
from gpuwarden.integrations.kubernetes.settings import KubernetesSettings
from gpuwarden.integrations.kubernetes.state import KubernetesState
from gpuwarden.model.owners import KUBELET, PodName
from gpuwarden.model.snapshot import Device
from gpuwarden.repair.context import Workload


@dataclass(eq=False)
class PodEvictor:
    """Evicts pods within their disruption budgets. It knows a pod by namespace, name and UID."""

    settings: KubernetesSettings
    state: Callable[[], KubernetesState | None]

    def workloads(self, devices: Sequence[Device]) -> Sequence[Workload]:
        owners = (dict(o.labels) for each in devices for o in each.owners if o.source == KUBELET)
        uids = {(each["namespace"], each["pod"]): each.get("pod_uid", "") for each in owners}
        return [Workload(f"pod {'/'.join(pod)}", (*pod, uid)) for pod, uid in uids.items()]

    def check(self) -> None:
        api.require(self.settings, "--evict")

    async def blocker(self, workload: Workload) -> str | None:
        try:
            async with api.session(self.settings, "that", "get on pods") as client:
                return self._blocker(workload, await _read(client, workload))
        except ActionError:  # `evict` asks again
            return self._blocker(workload, None)

    async def evict(self, workload: Workload) -> None:
        namespace, name, uid = workload.identity
        async with api.session(self.settings, "--evict", "create on pods/eviction") as client:
            pod = await _read(client, workload)
            if blocker := self._blocker(workload, pod):
                raise ActionError(blocker)
            if pod and not self._is_the_holder(workload, pod):
                return
            # The chart's admission policy needs the label.
            labels = {NODE_LABEL: short_name(self.settings.node)}
            metadata = {"name": name, "namespace": namespace, "labels": labels}
            body = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": metadata}
            # The UID spares a new pod that has taken the same name.
            uid = pod["metadata"]["uid"] if pod else uid
            options = {"deleteOptions": {"preconditions": {"uid": uid}}} if uid else {}
            try:
                await client.create(f"{_path(workload)}/eviction", body | options)
            except api.ApiError as error:
                if error.code == HTTPStatus.TOO_MANY_REQUESTS:
                    raise ActionError("its disruption budget does not allow it now") from error
                if error.code not in (api.NOT_FOUND, api.CONFLICT):  # it is gone already
                    raise

    def _is_the_holder(self, workload: Workload, pod: api.Body) -> bool:
        is_same = workload.identity[2] in ("", pod["metadata"]["uid"])
        return is_same and pod["spec"].get("nodeName") == self.settings.node

    def _blocker(self, workload: Workload, pod: api.Body | None) -> str | None:
        if pod is None:
            owners = self._likely_owners(PodName(*workload.identity[:2]))
        elif self._is_the_holder(workload, pod) and not pod["metadata"].get("deletionTimestamp"):
            owners = owners_of(pod)
        else:
            return None
        lead = f"{workload.title} holds the GPU, and"
        if name := owners.get("DaemonSet"):
            return f"{lead} its DaemonSet {name} would start it again; keep that off this node"
        if "Node" in owners:
            return f"{lead} is a static pod, which no eviction ends; move its manifest away"
        return None

    def _likely_owners(self, name: PodName) -> dict[str, str]:
        """Go by the watch of --pod-metadata, or else by the name that the kubelet gives its own."""
        state = self.state()
        for pod in state.pods if state else ():
            if pod.name == name:
                is_static = pod.cgroup_uid != pod.uid
                owners = {"Node": ""} if is_static else {"DaemonSet": pod.daemon_set}
                return {} if pod.terminating else owners
        return {"Node": ""} if name.name.endswith(f"-{self.settings.node}") else {}


def _path(workload: Workload) -> str:
    return "/api/v1/namespaces/{}/pods/{}".format(*workload.identity)


async def _read(client: api.Client, workload: Workload) -> api.Body | None:
    # Evictions are older than the right to get pods. A static pod may have no object.
    with api.ignoring(api.FORBIDDEN, api.NOT_FOUND):
        return await client.get(_path(workload))
    return None
