"""The quarantine on Kubernetes through the whole agent, against a stand-in for the API server."""

import json

import pytest

from rigs.agent import wait_for
from rigs.api import LEASES, PAUSE, TAINT
from rigs.scheduled import plugin

DAEMON_SETS = "/apis/apps/v1/daemonsets"


def test_the_node_is_fenced_until_its_pod_has_ended_and_the_gpu_is_reset(
    fast_node, api, kubelet_pods
):
    kubelet_pods.give("work", plugin(fast_node.gpu()["slices"][0]["uuid"]))
    agent = fast_node.serve("--quarantine", "--auto-reset")
    wait_for(lambda: list(api.collections[LEASES]) == ["gpuwarden-node-node"], lambda: agent.log)
    fast_node.machine.fault("0", "xid=48")
    wait_for(lambda: api.taints == [TAINT], lambda: agent.log)
    assert api.annotations["gpuwarden/fenced-for"].startswith("quarantine: GPU 0 has xid_48")
    assert api.places == ["node"]

    api.node["spec"]["taints"] = []
    fast_node.eventually(agent, lambda: api.taints == [TAINT] and "is held by" in agent.log)
    assert fast_node.gpu()["resets"] == 0
    kubelet_pods.clear()
    fast_node.eventually(agent, lambda: not (api.taints or api.places))
    assert (fast_node.gpu()["resets"], api.annotations) == (1, {})


def test_a_restart_neither_lifts_the_fence_nor_gives_the_place_back(fast_node, api):
    agent = fast_node.serve("--quarantine")
    fast_node.machine.fault("0", "xid=64")
    wait_for(lambda: api.taints, lambda: agent.log)
    agent.stop()
    api.requests.clear()
    agent = fast_node.serve("--quarantine")
    fast_node.eventually(agent, lambda: api.requests.count(("GET", LEASES)) > 3)
    assert {method for method, _ in api.requests} == {"GET"}
    assert fast_node.run("health", "clear", 0).returncode == 0
    fast_node.eventually(agent, lambda: not (api.taints or api.places))


def test_nothing_is_fenced_while_the_config_map_exists(fast_node, api):
    api.bodies[PAUSE] = {"data": {"reason": "driver\nupgrade"}}
    agent = fast_node.serve("--quarantine")
    fast_node.machine.fault("0", "xid=64")
    wait_for(lambda: "gpuwarden/gpuwarden-pause exists (driver" in agent.log, lambda: agent.log)
    assert (api.taints, api.places) == ([], [])
    del api.bodies[PAUSE]
    fast_node.eventually(agent, lambda: api.taints)


@pytest.mark.parametrize("quarantine", [False, True])
def test_without_the_right_to_count_only_the_older_auto_reset_goes_on(fast_node, api, quarantine):
    api.refused = {("GET", "leases"), ("GET", "gpuwarden-pause")}
    agent = fast_node.serve("--auto-reset", *["--quarantine"] * quarantine)
    fast_node.machine.fault("0", "xid=48")
    if quarantine:
        fast_node.eventually(agent, lambda: "are held back" in agent.log)
        assert (api.taints, fast_node.gpu()["resets"]) == ([], 0)
    else:
        fast_node.eventually(agent, lambda: fast_node.gpu()["resets"])
        assert "heed no limit or pause" in agent.log
    assert "grant get on the ConfigMap gpuwarden-pause in gpuwarden" in agent.log


@pytest.mark.parametrize("source", ["plugin", "dra", "own plugin"])
def test_auto_reset_works_with_the_rights_of_the_released_chart(fast_node, api, source):
    api.serve_rules()
    api.offer({"gpu-0": {"uuid": fast_node.gpu()["uuid"]}} if source == "dra" else {})
    kinds = ("leases", "gpuwarden-pause", "devicetaintrules", "daemonsets")
    api.refused = {(verb, kind) for verb in ("GET", "POST", "DELETE") for kind in kinds}
    api.refused.add(("POST", "resourceslices"))
    own = ("--device-plugin", "--device-plugin-dir", fast_node.hooks) * (source == "own plugin")
    assert fast_node.run("mig", "clear", 0, "--mode", "off").returncode == 0
    agent = fast_node.serve("--auto-reset", *own)
    fast_node.machine.fault("0", "xid=48")
    fast_node.eventually(agent, lambda: "the reset of GPU 0 succeeded\n" in agent.log)
    assert (api.taints, agent.log.count("heed no limit or pause")) == ([], 1)
    assert not agent.scrape().find("gpuwarden_source_up", source="fence")


def test_the_agents_own_plugin_needs_no_taint_and_no_place(fast_node, api):
    options = ("--quarantine", "--device-plugin", "--device-plugin-dir", fast_node.hooks)
    agent = fast_node.serve(*options)
    fast_node.machine.fault("0", "xid=64")
    agent.until(lambda scrape: scrape.find("gpuwarden_health_issue", reason="xid_64"))
    api.requests.clear()
    fast_node.eventually(agent, lambda: api.requests.count(("GET", "/api/v1/nodes/node")) > 2)
    assert (api.taints, api.places) == ([], [])


def finding(node, words, **variables):
    findings = json.loads(node.run("doctor", "--json", **variables).stdout)["findings"]
    (found,) = (each for each in findings if words in each["text"])
    return found


def daemon_set(name, *tolerations, **selector):
    pod = {"spec": {"tolerations": tolerations, "nodeSelector": selector}}
    return {"metadata": {"namespace": "ns", "name": name, "uid": name}, "spec": {"template": pod}}


def test_doctor_names_the_daemon_sets_that_the_taint_would_keep_out(fast_node, api):
    label = "nvidia.com/gpu.deploy.gpu-feature-discovery"
    api.node["metadata"]["labels"] = {label: "paused"}
    api.list(
        DAEMON_SETS,
        daemon_set("nvidia-plugin", {"key": "nvidia.com/gpu", "operator": "Exists"}),
        daemon_set("nvidia-late", {"operator": "Exists", "effect": "NoExecute"}),
        daemon_set("discovery", **{label: "true"}),
        daemon_set("nvidia-driver", {"key": TAINT, "operator": "Exists"}),
        daemon_set("nvidia-any", {"operator": "Exists"}),
        daemon_set("nvidia-elsewhere", pool="other"),
        daemon_set("logs"),
    )
    found = finding(fast_node, "DaemonSets", GPUWARDEN_QUARANTINE="true")
    assert found["level"] == "problem"
    assert found["text"].endswith(": ns/discovery, ns/nvidia-late, ns/nvidia-plugin")
    assert "daemonsets.tolerations" in found["remedy"]


@pytest.mark.parametrize(("option", "level"), [("AUTO_RESET", "note"), ("QUARANTINE", "problem")])
def test_doctor_names_the_rights_for_the_limit_and_what_keeps_rules_from_working(
    fast_node, api, option, level
):
    api.denied_verbs, api.has_taint_gate = {"delete"}, False
    api.offer({"gpu-0": {}})
    api.serve_rules()
    fast_node.variables[f"GPUWARDEN_{option}"] = "true"
    found = finding(fast_node, "count the fenced nodes")
    assert found["level"] == level
    assert found["remedy"].endswith("grant delete on leases in gpuwarden")
    assert "DRADeviceTaints is off" in finding(fast_node, "covers the whole node")["text"]
