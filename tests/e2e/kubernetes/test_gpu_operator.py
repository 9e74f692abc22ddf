"""The chart's pod beside stand-ins for the GPU Operator, on the real API server and kubelet."""

import os
import re
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from chart import Release, pod_spec, prepare, render
from cluster import HOME
from fencing import is_tainted
from gpuwarden.integrations.kubernetes.gpu_operator.labels import OPERANDS, RETURNING
from gpuwarden.integrations.kubernetes.node_fence import CORDON_REASON, TAINT_REASON
from gpuwarden.sim.machine import Machine
from operator_stack import HOLD, TOOLKIT_READY, OperatorStack
from rigs.agent import wait_for
from rigs.gpu_operator import DEPLOY, PAUSED

VALUES = {"driver": {"source": "operator"}, "repair": {"enabled": True}}
EXPORTER, MIG_STATE = f"{DEPLOY}dcgm-exporter", "nvidia.com/mig.config.state"


@pytest.fixture(scope="module")
def gpus(cluster):
    machine = Machine(HOME / "operator-machine")
    machine.create("h100*2")
    return machine


@pytest.fixture(scope="module")
def stack(cluster, gpus):
    with OperatorStack(cluster, gpus).running() as stack:
        yield stack


@pytest.fixture(scope="module")
def release(cluster, gpus, stack):
    prepare(cluster)
    release = Release(cluster)
    release.install(gpus, **VALUES)
    yield release
    log = release.log
    release.uninstall()
    release.label_node(MIG_STATE, None)
    shutil.rmtree("/var/lib/gpuwarden", ignore_errors=True)
    assert "Traceback" not in log


def resets(machine):
    return [each["resets"] for each in machine.describe()["gpus"]]


def is_open(stack):
    spec, annotations = stack.node()["spec"], stack.node()["metadata"]["annotations"]
    left = annotations.keys() & {RETURNING, TAINT_REASON, CORDON_REASON}
    return not (spec.get("taints") or spec.get("unschedulable") or left)


def test_a_reset_needs_no_hook_and_the_clients_return_through_the_fence_of_a_bad_gpu(
    cluster, release, stack, gpus
):
    before, pods, agent = stack.labels(), stack.wait_for_pods(), release.ready()
    gpus.fault("1", "xid=64")
    release.until(lambda scrape: scrape.find("gpuwarden_health_issue", reason="xid_64"))
    assert is_open(stack)

    said = release.execute("gpuwarden", "reset", "0", "--yes").stdout
    assert "GPU 1 is unhealthy, and stays fenced" in said
    assert (resets(gpus), stack.labels(), is_open(stack)) == ([1, 0], before, False)
    stack.wait_for_pods(other_than=pods)
    wait_for(lambda: is_tainted(cluster), lambda: release.log)
    assert release.ready()["containerID"] == agent["containerID"]

    release.execute("gpuwarden", "health", "clear", "1")
    wait_for(lambda: is_open(stack), lambda: release.log)


def test_after_a_kill_in_mid_repair_a_new_pod_starts_without_the_validator(release, stack, gpus):
    before, pods, earlier = stack.labels(), stack.wait_for_pods(), resets(gpus)
    container = release.ready()["containerID"].rpartition("/")[2]
    tasks = subprocess.check_output(["ctr", "--namespace=k8s.io", "tasks", "list"], text=True)
    HOLD.touch()
    with ThreadPoolExecutor() as pool:
        pool.submit(release.execute, "gpuwarden", "reset", "0", "--yes", check=False)
        wait_for(lambda: not TOOLKIT_READY.exists(), lambda: release.log)
        assert set(stack.labels().values()) == {PAUSED}
        # It is stopped so that it cannot tidy up before the kubelet kills it.
        os.kill(int(re.search(rf"{container}\s+(\d+)", tasks)[1]), signal.SIGSTOP)
        release.kubectl("delete", "pods", "--all", "--grace-period=1")
    wait_for(lambda: stack.labels() == before and is_open(stack), lambda: release.log)
    assert "the interrupted reset of GPU 0: undone" in wait_for(
        lambda: "interrupted reset" in (log := release.log) and log
    )
    assert (TOOLKIT_READY.exists(), resets(gpus)) == (False, earlier)
    HOLD.unlink()
    stack.wait_for_pods(other_than=pods)


@pytest.mark.parametrize(
    ("label", "value", "afterwards"),
    [(MIG_STATE, "pending", "success"), (EXPORTER, "paused-for-driver-upgrade", "true")],
)
def test_the_agent_leaves_for_mig_manager_and_for_an_upgrade(release, label, value, afterwards):
    wait_for(release.pods)
    release.label_node(label, value)
    wait_for(lambda: not release.pods())
    release.label_node(label, afterwards)


def expressions(spec):
    required = spec["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
    terms = required["nodeSelectorTerms"]
    return [{e["key"]: e.get("values") for e in term["matchExpressions"]} for term in terms]


def test_however_the_pod_selects_a_label_that_a_repair_pauses_it_stays():
    first, second, *others = (each.label for each in OPERANDS)
    term = {"matchExpressions": [{"key": second, "operator": "In", "values": ["true"]}]}
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}
    objects = render(
        driver={"source": "root", "pauseLabel": first},
        repair={"enabled": True},
        nodeSelector=dict.fromkeys(others, "true") | {"pool": "a"},
        affinity={"nodeAffinity": required},
    )
    wanted = {each.label: ["true", PAUSED] for each in OPERANDS} | {MIG_STATE: ["pending"]}
    assert expressions(pod_spec(objects)) == [wanted]
    assert pod_spec(objects)["nodeSelector"] == {"pool": "a"}


def test_the_label_that_the_operator_waits_for_stays_in_the_node_selector():
    driver = {"source": "operator", "pauseLabel": f"{DEPLOY}client"}
    spec = pod_spec(render(**VALUES | {"driver": driver}))
    assert spec["nodeSelector"] == {f"{DEPLOY}client": "true"}
    assert all(EXPORTER not in each and MIG_STATE in each for each in expressions(spec))
