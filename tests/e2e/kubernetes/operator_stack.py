"""Stand-ins for the GPU Operator's DaemonSets, with its labels, selectors and toleration."""

import contextlib
import shutil
from pathlib import Path

from cluster import HOME, IMAGE, NODE
from rigs.agent import wait_for
from rigs.gpu_operator import CLIENTS, DEPLOY, TOLERATION

NAMESPACE = "kube-system"
TOOLKIT_READY = Path("/run/nvidia/validations/toolkit-ready")
_FOLDER = HOME / "operator"
# The validator's pod does not end while this file exists.
HOLD = _FOLDER / "hold"
_DAEMON_SETS = f"/apis/apps/v1/namespaces/{NAMESPACE}/daemonsets"
_PODS = f"/api/v1/namespaces/{NAMESPACE}/pods"
_PROGRAMS = {"device-plugin": "nvidia-device-plugin", "dcgm": "nv-hostengine"}


def daemon_set(name, container, folders):
    """Return that of the client `name`. `folders` has the host's folders by volume."""
    app = CLIENTS[name]
    pod = {"hostNetwork": True, "automountServiceAccountToken": False}
    pod |= {"nodeSelector": {DEPLOY + name: "true"}, "tolerations": [TOLERATION]}
    pod["terminationGracePeriodSeconds"] = 120
    pod["containers"] = [{"name": "main", "image": IMAGE, "imagePullPolicy": "Never"} | container]
    pod["volumes"] = [{"name": k, "hostPath": {"path": str(v)}} for k, v in folders.items()]
    template = {"metadata": {"labels": {"app": app}}, "spec": pod}
    spec = {"selector": {"matchLabels": {"app": app}}, "template": template}
    return {"metadata": {"name": app}, "spec": spec}


class OperatorStack:
    """Each client keeps the machine's GPUs open under its real name, which blocks a reset."""

    def __init__(self, cluster, machine):
        self._cluster, self._machine = cluster, machine

    def node(self):
        return self._cluster.call("GET", f"/api/v1/nodes/{NODE}")

    def labels(self):
        return {k: v for k, v in self.node()["metadata"]["labels"].items() if DEPLOY in k}

    def set_labels(self, labels):
        self._cluster.call("PATCH", f"/api/v1/nodes/{NODE}", {"metadata": {"labels": labels}})

    def pods(self):
        return self._cluster.call("GET", _PODS)["items"]

    def wait_for_pods(self, other_than=frozenset()):
        """Return the UIDs once every client has a running pod that is not among `other_than`."""

        def look():
            running = (each for each in self.pods() if each["status"]["phase"] == "Running")
            uids = {each["metadata"]["uid"] for each in running} - other_than
            return len(uids) == len(CLIENTS) and uids

        return wait_for(look, lambda: [each["status"] for each in self.pods()])

    @contextlib.contextmanager
    def running(self, daemon_sets=None):
        """Run these DaemonSets, or a stand-in for each client."""
        for folder in (_FOLDER, TOOLKIT_READY.parent):
            folder.mkdir(parents=True, exist_ok=True)
        TOOLKIT_READY.unlink(missing_ok=True)
        self.set_labels({DEPLOY + name: "true" for name in CLIENTS})
        try:
            for each in daemon_sets or map(self._stand_in, CLIENTS):
                self._cluster.call("POST", _DAEMON_SETS, each)
            yield self
        finally:
            HOLD.unlink(missing_ok=True)
            self._cluster.call("DELETE", _DAEMON_SETS)
            self.set_labels(dict.fromkeys(self.labels()))
            wait_for(lambda: not self.pods())
            shutil.rmtree(_FOLDER)

    def _stand_in(self, name):
        program = _FOLDER / _PROGRAMS.get(name, name)
        program.write_text(f"#!/bin/busybox sh\n{self._script(name)}\nsleep 600 3<&- 4<&- & wait\n")
        program.chmod(0o755)
        folders = {"own": _FOLDER, "gpus": self._machine.folder, "ready": TOOLKIT_READY.parent}
        mounts = [{"name": k, "mountPath": str(v)} for k, v in folders.items()]
        return daemon_set(name, {"command": [str(program)], "volumeMounts": mounts}, folders)

    def _script(self, name):
        if name != "operator-validator":
            device = self._machine.folder / "dev/nvidia"
            return f"trap exit TERM\nexec 3<{device}0 4<{device}1"
        # As the real one does in its preStop hook.
        leave = f"busybox rm {TOOLKIT_READY}; while [ -e {HOLD} ]; do sleep 0.1; done; exit"
        return f"trap '{leave}' TERM\n: >{TOOLKIT_READY}"
