"""The GPU Operator's DaemonSets on a FakeCluster, with the labels of its release 26.7."""

from aiohttp import web

from rigs.api import NODES

DEPLOY = "nvidia.com/gpu.deploy."
PAUSED = "paused-for-gpuwarden"
# By the last part of its label, each DaemonSet's label `app`.
CLIENTS = {
    "device-plugin": "nvidia-device-plugin-daemonset",
    "gpu-feature-discovery": "gpu-feature-discovery",
    "dcgm": "nvidia-dcgm",
    "dcgm-exporter": "nvidia-dcgm-exporter",
    "operator-validator": "nvidia-operator-validator",
}
OTHERS = {"driver": "nvidia-driver-daemonset", "container-toolkit": "nvidia-container-toolkit"}
DRA_CLIENTS = {
    "dra-driver": "nvidia-dra-driver-kubelet-plugin",
    "dra-validator": "nvidia-operator-validator",
    "dcgm-exporter-dra": "nvidia-dcgm-exporter-dra",
}
TOLERATION = {"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"}
_UPGRADE = "paused-for-driver-upgrade"


class FakeOperator:
    """Each list of the pods first does what the DaemonSets' controller and the kubelet would."""

    def __init__(self, api, clients=CLIENTS):
        self._api = api
        self.tolerations = [TOLERATION]
        # By `app`: the label that it selects, its pod, and a process that ends with the pod.
        self.daemon_sets = {app: DEPLOY + name for name, app in (clients | OTHERS).items()}
        self.pods, self.processes = {}, {}
        # The pods that do not end, and that are not scheduled.
        self.stuck, self.slow = set(), set()
        self.ended = []
        api.node["metadata"]["labels"] = dict.fromkeys(self.daemon_sets.values(), "true")
        api.handlers["/api/v1/pods"] = self._list
        self.sync()

    @property
    def labels(self):
        """The values of the node's labels, by their last part."""
        labels = dict(self._api.node["metadata"]["labels"])
        return {key.removeprefix(DEPLOY): value for key, value in labels.items()}

    @property
    def paused(self):
        return {name for name, value in self.labels.items() if value == PAUSED}

    def label(self, **values):
        self.set_labels({DEPLOY + key.replace("_", "-"): value for key, value in values.items()})

    def set_labels(self, labels):
        self._api.node["metadata"]["labels"] |= labels
        self._api.store(NODES, self._api.node)

    def begin_upgrade(self):
        """Pause as k8s-driver-manager does. Returns what ends the upgrade."""
        before = dict(self._api.node["metadata"]["labels"])
        del before[f"{DEPLOY}driver"]
        self.set_labels(
            {k: _UPGRADE if v == "true" else f"{v}_{_UPGRADE}" for k, v in before.items()}
        )
        return lambda: self.set_labels(before)

    def sync(self):
        tolerated = {each["key"] for each in self.tolerations}
        for app, label in self.daemon_sets.items():
            if self._api.node["metadata"]["labels"].get(label) != "true":
                self._end(app)
            elif tolerated >= set(self._api.taints) and app not in self.slow:
                self.pods.setdefault(app, self._pod(app, label))

    def _end(self, app):
        if app in self.pods and app not in self.stuck:
            del self.pods[app]
            self.ended.append(app)
            if process := self.processes.pop(app, None):
                process.kill()
                process.wait()

    def _pod(self, app, label):
        metadata = {"namespace": "gpu-operator", "name": f"{app}-x", "uid": app}
        metadata |= {"labels": {"app": app}, "ownerReferences": [{"kind": "DaemonSet"}]}
        spec = {"nodeSelector": {label: "true"}, "tolerations": self.tolerations}
        return {"metadata": metadata, "spec": spec, "status": {"phase": "Running"}}

    async def _list(self, request):
        assert request.query["fieldSelector"] == "spec.nodeName=node"
        assert request.query["resourceVersion"], "the list must come from the cache"
        self.sync()
        return web.json_response(
            {"metadata": {"resourceVersion": "7"}, "items": [*self.pods.values()]}
        )
