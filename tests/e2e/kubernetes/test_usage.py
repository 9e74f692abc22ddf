"""Usage records, bills and pods' events, on a real kubelet.

E2E_USAGE_PODS=200 chooses the long form, whose pods last up to 60 s.
"""

import contextlib
import json
import os
import random
import time
from collections import Counter, defaultdict
from datetime import datetime
from urllib.error import HTTPError

import pytest

from cluster import IMAGE
from gpuwarden.sim.machine import Machine
from plugins import DevicePlugin, running
from rigs.agent import run, wait_for
from rigs.prometheus import Prometheus

COUNT = int(os.environ.get("E2E_USAGE_PODS", 12))
GPUS, LONGEST = (32, 60) if "E2E_USAGE_PODS" in os.environ else (8, 8)
RESOURCE = "example.com/billed"
NAMESPACES = ("physics", "vision")
ADDRESS = "127.0.0.1:9477"


@pytest.fixture(scope="module")
def machine(cluster, tmp_path_factory):
    machine = Machine(tmp_path_factory.mktemp("usage") / "machine")
    machine.create(f"h100*{GPUS}")
    for name in NAMESPACES:
        cluster.call("POST", "/api/v1/namespaces", {"metadata": {"name": name}})
        wait_for(lambda n=name: cluster.call("GET", f"{path_of(n)}/serviceaccounts")["items"])
    with running(DevicePlugin(RESOURCE, [each["uuid"] for each in machine.describe()["gpus"]])):
        cluster.wait_for_node(lambda status: status["allocatable"][RESOURCE] == str(GPUS))
        yield machine


def path_of(namespace):
    return f"/api/v1/namespaces/{namespace}"


def container(name, seconds):
    return {
        "name": name,
        "image": IMAGE,
        "imagePullPolicy": "Never",
        "command": ["/bin/sleep", str(seconds)],
        "resources": {"limits": {RESOURCE: 1}},
    }


class Team:
    """Pods in the two namespaces."""

    def __init__(self, cluster):
        self._cluster = cluster

    def create(self, namespace, name, *seconds, init=()):
        spec = {"hostNetwork": True, "restartPolicy": "Never", "terminationGracePeriodSeconds": 1}
        spec["automountServiceAccountToken"] = False
        spec["containers"] = [container(f"main{n}", each) for n, each in enumerate(seconds)]
        spec["initContainers"] = [container(f"init{n}", each) for n, each in enumerate(init)]
        body = {"metadata": {"name": name}, "spec": spec}
        return self._cluster.call("POST", f"{path_of(namespace)}/pods", body)

    def all(self):
        lists = (self._cluster.call("GET", f"{path_of(each)}/pods") for each in NAMESPACES)
        return {pod["metadata"]["name"]: pod for each in lists for pod in each["items"]}

    def active(self):
        return [pod for pod in self.all().values() if pod["status"]["phase"] != "Succeeded"]

    def until(self, name, phase):
        wait_for(lambda: self.all()[name]["status"]["phase"] == phase, self.active, 0.3)

    def until_at_most(self, gpus):
        def held():
            return sum(len(pod["spec"]["containers"]) for pod in self.active())

        while (before := held()) > gpus:
            with contextlib.suppress(AssertionError):  # a pod may last longer than one wait
                wait_for(lambda: held() < before, longest_pause=0.3)

    def delete_all(self):
        for namespace in NAMESPACES:
            with contextlib.suppress(HTTPError):
                self._cluster.call("DELETE", f"{path_of(namespace)}/pods")
        wait_for(lambda: not self.all(), self.active, 0.3)


@pytest.fixture
def team(cluster, machine):
    team = Team(cluster)
    yield team
    team.delete_all()


def times_of(pod):
    """The first container's start and the last one's end, as the kubelet reports them."""
    status = pod["status"]
    containers = (*status.get("initContainerStatuses", ()), *status["containerStatuses"])
    states = [each["state"]["terminated"] for each in containers]
    start, end = min(e["startedAt"] for e in states), max(e["finishedAt"] for e in states)
    return datetime.fromisoformat(start).timestamp(), datetime.fromisoformat(end).timestamp()


def next_second():
    """Kubernetes rounds its times down to whole seconds."""
    second = int(time.time())
    wait_for(lambda: time.time() > second + 1)


def records_in(folder):
    done = run("usage", "--json", "--state-dir", folder / "state")
    assert done.returncode == 0, done.stderr
    found = defaultdict(list)
    for record in json.loads(done.stdout)["records"]:
        found[record["owner"]["pod"]].append(record)
    return found


@pytest.mark.timeout(560 if LONGEST > 8 else 180)
def test_pods_are_billed_exactly_through_a_restart_and_an_outage(
    cluster, machine, serve, team, tmp_path
):
    def start_agent():
        options = ("--pod-metadata", "--kubeconfig", cluster.kubeconfig("agent"))
        agent = serve(*options, "--listen", ADDRESS, "--interval", "5s")
        agent.until(lambda scrape: scrape.value("gpuwarden_source_up", source="pods") == 1)
        return agent

    def start_prometheus():
        job = {"job_name": "gpuwarden", "static_configs": [{"targets": [ADDRESS]}]}
        config = {"global": {"scrape_interval": "1s"}, "scrape_configs": [job]}
        return stack.enter_context(Prometheus(tmp_path / "prometheus", config=config))

    def submit(count):
        for _ in range(count):
            team.until_at_most(GPUS - 1)
            number = next(numbers)
            team.create(NAMESPACES[number % 2], f"p{number}", dice.randint(3, LONGEST))

    def billed():
        done = run("report", "usage", "--by", "namespace", "--json", "--prometheus", server.url)
        rows = json.loads(done.stdout)["rows"] if done.returncode == 0 else ()
        return {each["owner"]["namespace"]: each["gpu_hours"] * 3600 for each in rows}

    def have_ended():
        found = records_in(tmp_path)
        is_running = any(each["is_running"] for of_pod in found.values() for each in of_pod)
        return found.keys() == pods.keys() and not is_running and found

    dice, numbers = random.Random(19), iter(range(COUNT))
    with contextlib.ExitStack() as stack:
        agent, server = start_agent(), start_prometheus()
        next_second()  # a node's first agent bills nothing from before its own start
        team.create("physics", "several", 3, 5, init=[2])
        submit(COUNT // 3)
        server.stop()
        submit(COUNT // 3)
        team.until_at_most(GPUS - 2)
        team.create("vision", "across", 20)
        agent.until(lambda scrape: scrape.find("gpuwarden_owner_info", pod="across"))
        agent.process.kill()
        agent.process.wait()
        team.create("vision", "unseen", 3)
        team.until("unseen", "Succeeded")
        agent, server = start_agent(), start_prometheus()
        submit(COUNT - 2 * (COUNT // 3))
        team.until_at_most(0)

        pods, truth, errors = team.all(), Counter(), []
        records = wait_for(have_ended, lambda: (records_in(tmp_path), agent.log), 1)
        for name, pod in pods.items():
            (start, end), count = times_of(pod), len(pod["spec"]["containers"])
            truth[pod["metadata"]["namespace"]] += (end - start) * count
            assert len(records[name]) == count, records[name]
            for each in records[name]:
                differences = each["start"] - start, each["end"] - end
                errors.append(max(map(abs, (*differences, each["gpu_seconds"] - (end - start)))))
                assert errors[-1] <= 2, (each, pod["status"])
        (unseen,) = records["unseen"]
        assert (unseen["gpu"]["index"], unseen["busy_gpu_seconds"]) == (None, None)
        assert any(each["measured_gpu_seconds"] for of_pod in records.values() for each in of_pod)

        expected = pytest.approx(dict(truth), rel=0.01)
        wait_for(lambda: billed() == expected, lambda: (billed(), truth, errors), 1)
        print(f"{len(errors)} records, at most {max(errors):.3f} s off; {billed()} for {truth}")


def test_without_metadata_a_pod_is_counted_while_it_is_listed_and_gets_its_xid(
    cluster, machine, serve, team, tmp_path
):
    def events_of(pod):
        """As kubectl describe looks for them."""
        selector = f"involvedObject.uid={pod['metadata']['uid']},reason=XIDError"
        return cluster.call("GET", f"{path_of('vision')}/events?fieldSelector={selector}")["items"]

    def ended():
        return [each for each in records_in(tmp_path)["crashes"] if not each["is_running"]]

    agent = serve("--node-events", "--kubeconfig", cluster.kubeconfig("agent"))
    agent.until(lambda scrape: scrape.value("gpuwarden_source_up", source="kubelet") == 1)
    created = time.time()
    crashes, other = (team.create("vision", name, 600) for name in ("crashes", "other"))
    team.until("crashes", "Running")
    scrape = agent.until(lambda scrape: len(scrape.find("gpuwarden_owner_info")) == 2)
    seen = time.time()
    next_second()  # the agent must be sure that the pod came first
    machine.fault(scrape.one("gpuwarden_owner_info", pod="crashes").labels["gpu"], "xid=31")
    (event,) = wait_for(lambda: events_of(crashes), lambda: agent.log)
    assert event["message"].startswith("XID 31: an illegal address, most likely the program's")
    assert events_of(other) == []

    deleted = time.time()
    team.delete_all()
    (record,) = wait_for(ended, lambda: agent.log, 1)
    assert created - 1 < record["start"] < seen
    assert deleted - 1 < record["end"] < time.time()
    shown = run("usage", "--pod", "vision/crashes", "--state-dir", tmp_path / "state").stdout
    assert "XID 31: an illegal address" in shown
