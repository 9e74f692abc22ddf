"""The chart, through the real helm."""

import json
import shutil
import subprocess
import urllib.request
from contextlib import suppress
from functools import cache
from pathlib import Path

import yaml

from cluster import NODE
from image import REPOSITORY, TAG, assemble
from rigs.agent import TIMEOUT, wait_for
from rigs.scrape import Scrape

ROOT = Path(__file__).parents[3]
CHART = ROOT / "charts/gpuwarden"
NAME = NAMESPACE = "gpuwarden"
PORT = 9400
# The defaults of the released charts, oldest first.
RELEASED_VALUES = sorted(ROOT.glob("tests/stored/chart-values-*.yaml"))

EVERY_FEATURE = {
    "placements": {"enabled": True},
    "hostProcesses": {"enabled": True},
    "podMetadata": {"enabled": True, "labels": ["team"]},
    "dra": {"enabled": True},
    "kernelLog": {"enabled": True},
    "nodeEvents": {"enabled": True},
    "nodeCondition": {"enabled": True},
    "nodeSummary": {"enabled": True},
    "dcgm": {"enabled": True},
    "devicePlugin": {"enabled": True},
    "repair": {"enabled": True, "evict": True, "hooks": {"nv-hostengine": "#!/bin/sh\necho $1\n"}},
    "quarantine": {"enabled": True},
    "admissionPolicy": {"enabled": True},
    "networkPolicy": {"enabled": True},
    "serviceMonitor": {"enabled": True},
    "prometheusRule": {"enabled": True, "jobAlerts": True},
    "dashboards": {"enabled": True},
}


def run(*command, text=None, check=True):
    done = subprocess.run(command, input=text, capture_output=True, text=True, timeout=TIMEOUT)
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def helm(*arguments, values=None, check=True):
    image = {"repository": REPOSITORY, "tag": TAG, "pullPolicy": "Never"}
    text = json.dumps({"image": image} | (values or {}))
    return run("helm", *arguments, "--namespace", NAMESPACE, "--values=-", text=text, check=check)


def render(*flags, chart=CHART, release=NAME, **values):
    text = helm("template", release, chart, *flags, values=values).stdout
    return list(filter(None, yaml.load_all(text, yaml.CSafeLoader)))


def chart_with_defaults(values_file, folder):
    """Copy the chart as --reuse-values sees it: with an earlier chart's defaults, and no others."""
    shutil.copy(values_file, shutil.copytree(CHART, folder / "chart") / "values.yaml")
    return folder / "chart"


def switches(values, prefix=""):
    """Yield the path and the state of each boolean among the values."""
    for key, value in values.items():
        if isinstance(value, dict):
            yield from switches(value, f"{prefix}{key}.")
        elif isinstance(value, bool):
            yield prefix + key, value


def one(objects, kind):
    (found,) = (each for each in objects if each["kind"] == kind)
    return found


def pod_spec(objects):
    return one(objects, "DaemonSet")["spec"]["template"]["spec"]


def variables(objects):
    return {each["name"]: each.get("value") for each in pod_spec(objects)["containers"][0]["env"]}


@cache
def prepare(cluster):
    """Give the cluster the image, and what the GPU Operator and the Prometheus Operator would."""
    assemble()
    runtime = {"metadata": {"name": "nvidia"}, "handler": "runc"}
    cluster.call("POST", "/apis/node.k8s.io/v1/runtimeclasses", runtime)
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    for kind in ("ServiceMonitor", "PrometheusRule"):
        plural, group = f"{kind.lower()}s", "monitoring.coreos.com"
        spec = {"group": group, "scope": "Namespaced", "names": {"kind": kind, "plural": plural}}
        spec["versions"] = [{"name": "v1", "served": True, "storage": True, "schema": schema}]
        body = {"metadata": {"name": f"{plural}.{group}"}, "spec": spec}
        cluster.call("POST", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", body)
    Release(cluster).label_node("nvidia.com/gpu.present", "true")


class Release:
    """An installed chart. Its pod is on the host's network, since the rig has no other."""

    def __init__(self, cluster):
        self._cluster = cluster
        self._access = f"--kubeconfig={cluster.kubeconfig('admin')}"

    def install(self, machine=None, chart=CHART, **values):
        """Install or upgrade. All that the agent does must pass the admission policy."""
        values["hostNetwork"] = True
        if chart == CHART:
            values.setdefault("admissionPolicy", {"enabled": True})
        values["settings"] = {"interval": "300ms"} | values.get("settings", {})
        if machine:
            folder = str(machine.folder)
            values["extraEnv"] = [{"name": "GPUWARDEN_SIM", "value": folder}]
            values.setdefault("extraVolumes", []).append(
                {"name": "sim", "hostPath": {"path": folder}}
            )
            values.setdefault("extraVolumeMounts", []).append({"name": "sim", "mountPath": folder})
        helm("upgrade", "--install", NAME, chart, self._access, values=values)

    def change(self, *assignments):
        """Upgrade with --reuse-values, and return the notes."""
        flags = ("--reuse-values", self._access, *(f"--set={each}" for each in assignments))
        return run("helm", "upgrade", NAME, CHART, "--namespace", NAMESPACE, *flags).stdout

    def uninstall(self):
        run("helm", "uninstall", NAME, "--ignore-not-found", "--namespace", NAMESPACE, self._access)
        self.kubectl("delete", "pods", "--all", "--wait=false")
        wait_for(lambda: not self.pods())

    def kubectl(self, *arguments, **options):
        return run("kubectl", self._access, "--namespace", NAMESPACE, *arguments, **options)

    def execute(self, *command, check=True):
        return self.kubectl("exec", f"daemonset/{NAME}", "--", *command, check=check)

    def get(self, kind):
        return json.loads(self.kubectl("get", kind, "--output=json").stdout)["items"]

    def pods(self):
        return self._cluster.call("GET", f"/api/v1/namespaces/{NAMESPACE}/pods")["items"]

    def label_node(self, key, value):
        self._cluster.call("PATCH", f"/api/v1/nodes/{NODE}", {"metadata": {"labels": {key: value}}})

    def wait_for_container(self, condition, kind="containerStatuses"):
        """Return the container's status once it meets the condition, ignoring pods that end."""

        def look():
            staying = (pod for pod in self.pods() if "deletionTimestamp" not in pod["metadata"])
            statuses = (each for pod in staying for each in pod["status"].get(kind, ()))
            return next(filter(condition, statuses), None)

        return wait_for(look, self._explain)

    def ready(self):
        return self.wait_for_container(lambda status: status["ready"])

    def replace_pod(self):
        self.kubectl("delete", "pods", "--all")

    def until(self, condition, **headers):
        """The first scrape that meets the condition."""

        def look():
            request = urllib.request.Request(f"http://127.0.0.1:{PORT}/metrics", headers=headers)
            with suppress(OSError), urllib.request.urlopen(request, timeout=TIMEOUT) as response:
                return condition(scrape := Scrape(response.read().decode())) and scrape

        return wait_for(look, self._explain)

    @property
    def log(self):
        names = [pod["metadata"]["name"] for pod in self.pods()]
        return "".join(self.kubectl("logs", name, check=False).stdout for name in names)

    def _explain(self):
        return self.kubectl("get", "daemonsets,pods,events").stdout + self.log
