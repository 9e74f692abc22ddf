"""The fleet's features all at once, from the chart, under its admission policy and its roles."""

import json
import shutil
from pathlib import Path

import pytest

from chart import NAME, NAMESPACE, RELEASED_VALUES, Release, chart_with_defaults, prepare
from cluster import HOME, NODE
from fencing import is_tainted, places
from gpuwarden.sim.machine import Machine
from plugins import DRA_API, DevicePlugin, running
from rigs.agent import wait_for
from rigs.fleet import REPAIRS, SUMMARY
from users import User

RESOURCE = "example.com/fleet"
FEATURES = (
    "admissionPolicy.enabled=true,nodeSummary.enabled=true,quarantine.enabled=true",
    "repair.requests=true,repair.restoreLayout=true,nodeEvents.pods=true",
)


@pytest.fixture
def machine():
    machine = Machine(HOME / "fleet-machine")
    machine.create("h100*2")
    yield machine
    shutil.rmtree(machine.folder)


@pytest.fixture
def release(cluster, machine):
    prepare(cluster)
    # A DRA driver that manages MIG would forbid the repairs.
    cluster.call("DELETE", f"{DRA_API}/resourceslices")
    yield (release := Release(cluster))
    release.uninstall()
    shutil.rmtree("/var/lib/gpuwarden", ignore_errors=True)
    release.kubectl("delete", "crd", "gpurepairs.gpuwarden.io", "--ignore-not-found")


def on_call(cluster, release):
    """Make a user who has only the chart's roles for people, bound as the docs say."""
    role, who = f"{NAME}.{NAMESPACE}", ("staff", "--user=staff")
    release.kubectl("create", "clusterrolebinding", *who, f"--clusterrole={role}.request-repairs")
    release.kubectl("create", "rolebinding", *who, f"--role={role}.pause")
    return User(cluster, "staff")


def repairs(cluster):
    found = cluster.call("GET", REPAIRS)["items"]
    return sorted(
        (e["spec"]["action"], "automatic" in e["spec"], e.get("status", {}).get("phase", ""))
        for e in found
    )


def test_an_upgrade_brings_them_they_work_together_and_an_upgrade_removes_them(
    cluster, release, machine, pods, tmp_path
):
    def until(condition):
        return wait_for(condition, lambda: f"{repairs(cluster)}\n{release.log}")

    on = {"enabled": True}
    released = chart_with_defaults(RELEASED_VALUES[0], tmp_path)
    release.install(machine, released, repair=on | {"auto": True, "evict": True}, nodeEvents=on)
    release.change(*FEATURES)
    user = on_call(cluster, release)
    user.until(lambda nodes: [each["state"] for each in nodes] == ["healthy"])

    with running(DevicePlugin(RESOURCE, [machine.describe()["gpus"][0]["uuid"]])):
        cluster.wait_for_node(lambda status: status["allocatable"][RESOURCE] == "1")
        pods.create("training", resource=RESOURCE)
        uid = pods.running("training")["metadata"]["uid"]
        release.until(lambda scrape: scrape.find("gpuwarden_owner_info", pod="training"))
        user.succeed("pause")
        machine.fault("0", "xid=48")
        user.until(lambda nodes: nodes[0]["paused"] and nodes[0]["held_back"])
        assert (is_tainted(cluster), places(cluster)) == (False, [])
        user.succeed("resume")
        until(lambda: is_tainted(cluster) and repairs(cluster) == [("Reset", True, "Waiting")])
        events = f"/api/v1/namespaces/default/events?fieldSelector=involvedObject.uid%3D{uid}"
        until(lambda: "XIDError" in json.dumps(cluster.call("GET", events)))

        # The request overtakes the automatic reset, which may not evict.
        user.succeed("reset", NODE, "0", "--evict")
        user.until(lambda nodes: nodes[0]["state"] == "healthy")
    machine.fault("1", "xid=48")
    done = [("Reset", False, "Succeeded"), ("Reset", True, "Cancelled")]
    until(lambda: repairs(cluster) == [*done, ("Reset", True, "Succeeded")])
    user.succeed("mig", "apply", "--selector", f"kubernetes.io/hostname={NODE}", "7g.80gb")
    user.until(lambda nodes: nodes[0]["state"] == "healthy")
    assert ([gpu["resets"] for gpu in machine.describe()["gpus"]], pods.all()) == ([1, 1], [])
    log = release.log
    assert ("denied request" in log, "Traceback" in log) == (False, False)

    release.change("nodeSummary.enabled=false,repair.enabled=false,quarantine.enabled=false")
    until(lambda: SUMMARY not in str(cluster.call("GET", f"/api/v1/nodes/{NODE}")["metadata"]))
    until(lambda: not Path("/var/lib/gpuwarden/summary-published").exists())
    assert len(repairs(cluster)) == 4
