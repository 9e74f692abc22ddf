"""Pods that ask for GPUs."""

import re
import subprocess
from pathlib import Path

from cluster import IMAGE
from plugins import DRA_API, DRIVER
from rigs.agent import wait_for

_PODS = "/api/v1/namespaces/default/pods"


def make_claim_templates(cluster):
    """Create a ResourceClaimTemplate for each kind of device that the test driver has."""
    cluster.call("POST", f"{DRA_API}/deviceclasses", {"metadata": {"name": "gpu"}, "spec": {}})
    for kind in ("named", "published", "reported", "whole", "any"):
        selector = {"cel": {"expression": f'device.attributes["{DRIVER}"].kind == "{kind}"'}}
        request = {"name": "gpu", "exactly": {"deviceClassName": "gpu", "selectors": [selector]}}
        if kind == "any":
            del request["exactly"]["selectors"]
        body = {"metadata": {"name": kind}, "spec": {"spec": {"devices": {"requests": [request]}}}}
        cluster.call("POST", f"{DRA_API}/namespaces/default/resourceclaimtemplates", body)


class Pods:
    def __init__(self, cluster):
        self._cluster = cluster

    def create(
        self, name, *, claim=None, shared_claim=None, resource=None, labels=None, seconds=None
    ):
        container = {"name": "main", "image": IMAGE, "imagePullPolicy": "Never"}
        spec = {"hostNetwork": True, "terminationGracePeriodSeconds": 1, "containers": [container]}
        spec["automountServiceAccountToken"] = False
        if seconds:
            container["command"], spec["restartPolicy"] = ["/bin/sleep", str(seconds)], "Never"
        if claim or shared_claim:
            source = {"resourceClaimTemplateName": claim, "resourceClaimName": shared_claim}
            spec["resourceClaims"] = [{"name": "gpu", **source}]
            container["resources"] = {"claims": [{"name": "gpu"}]}
        elif resource:
            container["resources"] = {"limits": {resource: 1}}
        self._cluster.call(
            "POST", _PODS, {"metadata": {"name": name, "labels": labels}, "spec": spec}
        )

    def running(self, name):
        def look():
            return self._cluster.call("GET", f"{_PODS}/{name}")

        wait_for(lambda: look()["status"]["phase"] == "Running", lambda: look()["status"])
        return look()

    def all(self):
        return self._cluster.call("GET", _PODS)["items"]

    def environment(self, name):
        """Return the environment of the container's process."""
        container = self.running(name)["status"]["containerStatuses"][0]["containerID"]
        tasks = subprocess.check_output(["ctr", "--namespace=k8s.io", "tasks", "list"], text=True)
        pid = re.search(rf"{container.rpartition('/')[2]}\s+(\d+)", tasks)[1]
        entries = Path(f"/proc/{pid}/environ").read_text().split("\0")
        return dict(entry.partition("=")[::2] for entry in entries)

    def delete(self, name, *, force=False):
        self._cluster.call("DELETE", f"{_PODS}/{name}" + "?gracePeriodSeconds=0" * force)

    def delete_all(self):
        self._cluster.call("DELETE", _PODS)
        claims = f"{DRA_API}/resourceclaims"
        wait_for(
            lambda: not any(self._cluster.call("GET", path)["items"] for path in (_PODS, claims))
        )
