"""GpuRepair on a real API server and kubelet: its definition, and an agent that is killed."""

import json

import pytest

from chart import CHART, NAME, NAMESPACE, Release, helm, one, render, run
from cluster import NODE
from fencing import is_tainted
from gpuwarden.model import cluster as model
from plugins import DevicePlugin, running
from rigs.agent import TIMEOUT, wait_for
from rigs.requests import FINAL

DEFINITION = "crd/gpurepairs.gpuwarden.io"
RESOURCE = "example.com/requested"
NOWHERE = {"nodeSelector": {"no": "node"}}
ON = {"repair": {"enabled": True, "requests": True}}


class Repairs:
    def __init__(self, cluster):
        self.cluster, self.release = cluster, Release(cluster)
        self.kubectl = self.release.kubectl

    def create(self, name, **spec):
        body = {"apiVersion": "gpuwarden.io/v1", "kind": "GpuRepair", "metadata": {"name": name}}
        body["spec"] = {"nodeName": NODE, "action": "Reset", "gpus": ["0"]} | spec
        return self.kubectl("create", "--filename=-", text=json.dumps(body), check=False)

    def status(self, name):
        return self.cluster.call("GET", f"{model.PATH}/{name}").get("status", {})

    def until(self, name, *phases):
        wait_for(
            lambda: self.status(name).get("phase") in (phases or FINAL), lambda: self.status(name)
        )
        return self.status(name)


@pytest.fixture(scope="module")
def installed(cluster):
    """The definition arrives by an upgrade of a release that has no node to run on."""
    repairs = Repairs(cluster)
    repairs.kubectl("delete", DEFINITION, "--ignore-not-found")
    repairs.release.install(**NOWHERE)
    assert repairs.kubectl("get", DEFINITION, check=False).returncode == 1
    repairs.release.change("repair.enabled=true", "repair.requests=true")
    repairs.kubectl("wait", "--for=condition=Established", DEFINITION)
    yield repairs
    repairs.release.uninstall()
    repairs.kubectl("delete", DEFINITION)


@pytest.fixture
def repairs(installed):
    yield installed
    installed.cluster.call("DELETE", model.PATH)


def test_the_definition_has_the_agents_fields_and_limits():
    def version_for(kubernetes):
        objects = render(f"--kube-version={kubernetes}", **ON)
        return one(objects, "CustomResourceDefinition")["spec"]["versions"][0]

    assert "selectableFields" not in version_for("1.28.0")
    schema = version_for("1.34.0")["schema"]["openAPIV3Schema"]["properties"]
    spec, status = schema["spec"]["properties"], schema["status"]["properties"]
    assert spec.keys() == set(model.RepairSpec.__struct_encode_fields__)
    assert status.keys() == set(model.RepairStatus.__struct_encode_fields__)
    assert spec["action"]["enum"] == [*model.RepairAction]
    assert status["phase"]["enum"] == [*model.Phase]
    progress = status["progress"]
    assert (progress["maxItems"], status["message"]["maxLength"]) == (
        model.MAX_LINES,
        model.MAX_MESSAGE,
    )
    assert progress["items"]["maxLength"] == status["waitingFor"]["maxLength"] == model.MAX_LINE


def test_the_api_server_refuses_what_is_out_of_bounds_and_any_change(repairs):
    for cause, spec in {
        "Unsupported value": {"action": "Reboot"},
        "must have at most 64 items": {"gpus": ["0"] * 65},
        "must be of type string": {"gpus": [0]},
        "less than or equal to 86400": {"waitSeconds": 10**6},
        "spec.layout: Too long": {"layout": "x" * 2000},
        "spec.nodeName in body should match": {"nodeName": "a,b=c"},
    }.items():
        assert cause in repairs.create("bad", **spec).stderr
    assert (
        repairs.create("here").returncode == repairs.create("there", nodeName="x").returncode == 0
    )
    patch = ("--type=merge", '--patch={"spec": {"evict": true}}')
    refused = repairs.kubectl("patch", "gpurepair/here", *patch, check=False)
    assert "a request cannot be changed" in refused.stderr
    listed = repairs.kubectl("get", "gpurepairs", "--field-selector=spec.nodeName=x", "-o=name")
    assert listed.stdout == "gpurepair.gpuwarden.io/there\n"


def test_a_request_runs_once_although_its_agent_is_killed(cluster, repairs, pods, plain_node):
    node = plain_node
    rules = repairs.kubectl("get", f"clusterrole/{NAME}.{NAMESPACE}", "--output=json").stdout
    rules = [each for each in json.loads(rules)["rules"] if each["apiGroups"] == [model.GROUP]]
    cluster.grant(
        {"kind": "ClusterRole", "metadata": {"name": "requests"}, "rules": rules}, "agent"
    )
    node.machine.add_slice("0", "3g.40gb", 4)
    before, gate = node.setup(), node.folder / "gate"
    held = f"touch {gate}.in; for _ in $(seq 2000); do [ -e {gate} ] && break; sleep 0.02; done"
    with running(DevicePlugin(RESOURCE, [node.gpu(1)["uuid"]])):
        cluster.wait_for_node(lambda status: status["allocatable"][RESOURCE] == "1")
        pods.create("training", resource=RESOURCE)
        agent = node.serve("--repair-requests", **node.smi(after=held))
        pods.running("training")
        repairs.create("killed")
        repairs.create("evicting", gpus=["1"], evict=True)
        repairs.create("forged", automatic=True)
        wait_for(gate.with_suffix(".in").exists, lambda: agent.log)
        assert repairs.until("evicting", "Queued")["waitingFor"] == "the request killed"
        agent.process.kill()
        agent.process.wait(TIMEOUT)
        gate.touch()

        agent = node.serve("--repair-requests", "--auto-reset")
        status = repairs.until("killed")
        assert (status["phase"], "while nvidia-smi ran" in status["message"]) == ("Failed", True)
        status = repairs.until("evicting")
        assert status["phase"] == "Succeeded", status
        assert "    evicted pod default/training" in status["progress"]
    assert ([node.gpu(index)["resets"] for index in (0, 1)], node.setup()) == ([1, 1], before)

    node.machine.fault("1", "xid=48")

    def table():
        text = repairs.kubectl("get", "gpurepairs").stdout
        return text.count("Succeeded") == 2 and [line.split() for line in text.splitlines()]

    head, automatic, *others = wait_for(table, lambda: agent.log, longest_pause=0.5)
    assert head[:7] == ["NAME", "NODE", "ACTION", "GPUS", "AUTOMATIC", "PHASE", "AGE"]
    assert automatic[1:6] == [NODE, "Reset", '["1"]', "true", "Succeeded"]
    assert "Rejected" in others[1]
    assert ([node.gpu(index)["resets"] for index in (0, 1)], is_tainted(cluster)) == ([1, 2], False)


def test_the_audit_trail_outlasts_a_second_release_turning_it_off_and_uninstalling(repairs):
    access = f"--kubeconfig={repairs.cluster.kubeconfig('admin')}"
    repairs.create("kept")
    helm("install", "second", CHART, access, values=ON | NOWHERE)
    run("helm", "uninstall", "second", "--namespace", NAMESPACE, access)
    repairs.release.change("repair.requests=false")
    repairs.release.change("repair.requests=true")
    repairs.release.uninstall()
    repairs.release.install(**ON, **NOWHERE)
    manifest = run("helm", "get", "manifest", NAME, "--namespace", NAMESPACE, access).stdout
    assert "kind: CustomResourceDefinition" in manifest
    assert repairs.status("kept") == {}
