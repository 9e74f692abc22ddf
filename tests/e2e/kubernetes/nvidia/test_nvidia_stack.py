"""Values and owners on NVIDIA's mock NVML, beside NVIDIA's device plugin and DRA driver."""

import json
from collections import Counter

import pytest

from cluster import NODE
from nvidia_stack import GPUS, MIB, MockDriver, device_plugin, dra_driver
from plugins import DRA_API
from rigs.agent import Agent, run, wait_for

OWNER, SHARE = "gpuwarden_owner_info", "gpuwarden_owner_share_ratio"
CLAIMS = f"{DRA_API}/namespaces/default/resourceclaims"


@pytest.fixture(scope="module")
def driver(cluster):
    return MockDriver()


@pytest.fixture(scope="module")
def published(cluster, driver):
    with dra_driver(cluster, driver) as uuids:
        yield uuids


@pytest.fixture
def serve(tmp_path, driver):
    """Start agents without naming a simulator or the kubelet's socket."""
    agents = []

    def start(*args):
        variables = driver.variables | {"GPUWARDEN_KUBELET_SOCKET": "", "NODE_NAME": NODE}
        agents.append(Agent(tmp_path, *args, **variables))
        return agents[-1]

    yield start
    for agent in agents:
        assert agent.stop() == 0
        assert "Traceback" not in agent.log


@pytest.fixture
def claim(cluster, published, pods):
    """Starts pods on one new ResourceClaim. Returns the UUIDs that it was given."""

    def start(name, *pod_names, **request):
        requests = [{"name": "gpu", "exactly": {"deviceClassName": "gpu", **request}}]
        body = {"metadata": {"name": name}, "spec": {"devices": {"requests": requests}}}
        cluster.call("POST", CLAIMS, body)
        for pod in pod_names:
            pods.create(pod, shared_claim=name)
        for pod in pod_names:
            pods.running(pod)
        allocation = cluster.call("GET", f"{CLAIMS}/{name}")["status"]["allocation"]
        return [published[each["device"]] for each in allocation["devices"]["results"]]

    yield start
    cluster.call("DELETE", CLAIMS)


def expect(agent, driver, held):
    """Waits until exactly these pairs of a pod and a UUID are owners, and all else is free."""
    uuids = {uuid for _, uuid in held}
    wanted = (sorted(held), {gpu["uuid"]: gpu["uuid"] in uuids for gpu in driver.gpus})

    def shown(scrape):
        owners = [(each.labels["pod"], each.labels["UUID"]) for each in scrape.find(OWNER)]
        states = scrape.find("gpuwarden_device_allocated")
        return sorted(owners), {each.labels["UUID"]: each.value for each in states}

    scrape = agent.until(lambda found: shown(found) == wanted)
    assert not any(each.value for each in scrape.find("gpuwarden_unresolved_claims"))
    assert all(each.value for each in scrape.find("gpuwarden_source_up"))
    return scrape


def given_by_the_plugin(pods, count):
    """Start pods, and return the devices that each one's container was given."""
    names = [f"pod-{number}" for number in range(count)]
    for name in names:
        pods.create(name, resource="nvidia.com/gpu")
    return [(name, pods.environment(name)["NVIDIA_VISIBLE_DEVICES"]) for name in names]


def test_values_are_the_mocks(serve, driver):
    scrape = expect(serve(), driver, [])
    for index, gpu in enumerate(driver.gpus):
        labels = {"gpu": index, "UUID": gpu["uuid"]}
        wanted = {
            "DCGM_FI_DEV_FB_USED": gpu["memory"]["used_bytes"] / MIB,
            "DCGM_FI_DEV_FB_FREE": gpu["memory"]["free_bytes"] / MIB,
            "DCGM_FI_DEV_GPU_TEMP": gpu["thermal"]["temperature_gpu_c"],
            "DCGM_FI_DEV_POWER_USAGE": gpu["power"]["current_draw_mw"] / 1000,
            "DCGM_FI_DEV_GPU_UTIL": gpu["utilization"]["gpu"],
        }
        assert {name: scrape.value(name, **labels) for name in wanted} == wanted
        assert scrape.value("gpuwarden_device_info", minor=gpu["minor_number"], **labels) == 1
        assert scrape.value("gpuwarden_device_healthy", UUID=gpu["uuid"]) == 1


def test_whole_gpus(serve, cluster, driver, pods):
    agent = serve()
    with device_plugin(cluster, driver):
        held = given_by_the_plugin(pods, 2)
        assert expect(agent, driver, held).find(SHARE) == []
        pods.delete(held[0][0])
        expect(agent, driver, held[1:])


def test_time_slicing(serve, cluster, driver, pods):
    with device_plugin(cluster, driver, replicas=3):
        held = given_by_the_plugin(pods, GPUS + 1)
        scrape = expect(serve(), driver, held)
    sharers = Counter(uuid for _, uuid in held)
    assert {each.labels["pod"]: each.value for each in scrape.find(SHARE)} == {
        pod: pytest.approx(1 / sharers[uuid]) for pod, uuid in held if sharers[uuid] > 1
    }


def test_the_index_strategy(serve, cluster, driver, pods):
    with device_plugin(cluster, driver, id_strategy="index"):
        indexes = given_by_the_plugin(pods, 2)
        expect(serve(), driver, [(pod, driver.gpus[int(each)]["uuid"]) for pod, each in indexes])


@pytest.mark.parametrize("has_api", [False, True])
def test_dra_claims_of_one_pod_and_of_two(serve, cluster, driver, claim, has_api):
    agent = serve(*(("--kubeconfig", cluster.kubeconfig("agent")) if has_api else ()))
    held = [("alone", uuid) for uuid in claim("pair", "alone", count=2)]
    (shared,) = claim("shared", "left", "right")
    scrape = expect(agent, driver, [*held, ("left", shared), ("right", shared)])
    assert {each.labels["pod"]: each.value for each in scrape.find(SHARE)} == {
        "left": 0.5,
        "right": 0.5,
    }
    assert scrape.one(OWNER, pod="left").labels["dra_claim_name"] == "shared"


def test_a_claim_with_admin_access_on_every_gpu(serve, cluster, driver, claim, tmp_path):
    allowed = {"metadata": {"labels": {"resource.kubernetes.io/admin-access": "true"}}}
    cluster.call("PATCH", "/api/v1/namespaces/default", allowed)
    agent = serve("--kubeconfig", cluster.kubeconfig("agent"))
    (uuid,) = claim("work", "tenant")
    watched = claim("watch", "monitor", allocationMode="All", adminAccess=True)
    assert len(watched) == GPUS

    def finding_levels():
        done = run("doctor", "--json", GPUWARDEN_STATE_DIR=tmp_path / "state")
        findings = json.loads(done.stdout)["findings"]
        return [
            each["level"]
            for each in findings
            if "claims" in each["text"].lower() and "admin" in each["text"]
        ]

    wait_for(lambda: finding_levels() == ["ok"], finding_levels)
    assert expect(agent, driver, [("tenant", uuid)]).find(SHARE) == []

    agent.stop()
    without_the_right = serve("--kubeconfig", cluster.kubeconfig("nobody"))
    without_the_right.until(lambda scrape: len(scrape.find(OWNER)) == GPUS + 1)
    assert finding_levels() == ["problem"]
