"""Repairs beside the GPU Operator, through the whole agent and a stand-in API server."""

import asyncio
import json
import signal
from pathlib import Path
from uuid import uuid4

import msgspec
import pytest

from gpuwarden.integrations.kubernetes.gpu_operator import pause, wait_for_toolkit
from gpuwarden.model.control import ApplyLayouts, CancelRepair, LayoutRequest, ResetRequest
from gpuwarden.model.repairs import JournalState
from gpuwarden.repair.pausing import PAUSE_TIMEOUT, WITHDRAWAL_DELAY
from rigs.agent import TIMEOUT, wait_for
from rigs.api import NODES, TAINT, refusal
from rigs.gpu_operator import CLIENTS, DEPLOY, DRA_CLIENTS, PAUSED, FakeOperator
from rigs.scheduled import plugin
from rigs.slurm import write

PLUGIN, VALIDATOR = CLIENTS["device-plugin"], CLIENTS["operator-validator"]
NODE = f"{NODES}/node"


@pytest.fixture
def operator(api, fast_node):
    fast_node.variables["GPUWARDEN_GPU_OPERATOR"] = "true"
    return FakeOperator(api)


def reset(node, **options):
    return node.ask(ResetRequest(("0",), **options))


def reset_until_paused(node, operator):
    operator.stuck.add(VALIDATOR)
    request = reset(node)
    request.until(f"waiting: the pod gpu-operator/{VALIDATOR}-x has not ended")
    assert operator.paused == set(CLIENTS)
    return request


def kill_in_mid_reset(node):
    pid = node.folder / "pid"
    killer = node.smi(f"kill -9 $(cat {pid}); exit 1")
    command = node.begin("reset", 0, "--yes", **killer)
    pid.write_text(str(command.pid))
    assert command.wait(TIMEOUT) == -signal.SIGKILL


def is_cordoned(api):
    return bool(api.node["spec"].get("unschedulable"))


def test_a_reset_pauses_the_clients_once_the_gpu_is_free_and_needs_no_hook(
    fast_node, api, operator, kubelet_pods
):
    operator.label(dcgm="false")
    operator.sync()
    operator.processes[PLUGIN] = fast_node.client("nvidia-device-p")
    before, setup = operator.labels, fast_node.setup()
    kubelet_pods.give("work", plugin(fast_node.gpu()["slices"][0]["uuid"]))
    fast_node.serve()

    plan = reset(fast_node, dry_run=True)
    assert plan.reply().succeeded
    title = "the GPU Operator's device plugin, feature discovery, dcgm-exporter and validator"
    assert f"Pause {title} on this node, and resume them afterwards." in plan.said

    operator.stuck.add(VALIDATOR)
    request = reset(fast_node)
    request.until("is held by")
    assert operator.labels == before
    kubelet_pods.clear()
    request.until("has not ended")
    assert (operator.paused, fast_node.setup()) == (set(CLIENTS) - {"dcgm"}, setup)
    operator.stuck.clear()
    assert request.reply().succeeded
    assert (fast_node.gpu()["resets"], fast_node.setup()) == (1, setup)
    assert (operator.labels, api.annotations, api.taints) == (before, {}, [])
    assert not is_cordoned(api)


def test_a_hook_runs_only_for_a_client_that_the_pause_does_not_end(fast_node, operator):
    operator.processes[PLUGIN] = fast_node.client("nvidia-device-p")
    fast_node.script(fast_node.hooks / "nvidia-device-plugin", "exit 1")
    # It has the name of the operator's DCGM, but runs on the host.
    engine = fast_node.client("nv-hostengine")
    agent = fast_node.serve()
    before, request = operator.labels, reset(fast_node)
    request.until("pause the")
    fast_node.eventually(agent, lambda: "did not succeed" in agent.log)
    assert f"nv-hostengine (PID {engine.pid}) has the driver open" in request.reply().message
    assert (operator.labels, fast_node.gpu()["resets"]) == (before, 0)

    operator.sync()
    fast_node.hook("nv-hostengine", engine)
    assert reset(fast_node).reply().succeeded
    assert (operator.labels, fast_node.hook_calls) == (before, ["stop", "start"])


def test_a_process_in_a_pod_is_judged_by_its_pod_and_not_by_its_name(fast_node, operator):
    root, theirs, other = fast_node.folder / "host", str(uuid4()), str(uuid4())
    operator.pods[VALIDATOR]["metadata"]["uid"] = theirs
    for pid, name, uid in ((7, "probe", theirs), (8, "nv-hostengine", other)):
        write(root / f"proc/{pid}/comm", f"{name}\n")
        write(root / f"proc/{pid}/cgroup", f"0::/kubepods/pod{uid}\n")
        (root / f"proc/{pid}/fd").mkdir()
        (root / f"proc/{pid}/fd/3").symlink_to(f"/dev/nvidia{fast_node.gpu()['minor']}")
    done = fast_node.run("reset", 0, "--dry-run", GPUWARDEN_HOST_ROOT=root)
    (blocker,) = (each for each in done.stdout.splitlines() if each.startswith("Blocked"))
    assert "nv-hostengine (PID 8) has the driver open" in blocker


@pytest.mark.parametrize("ending", ["cancel", "timeout", "refusal", "stop"])
def test_the_labels_come_back_however_the_reset_ends(fast_node, api, operator, ending):
    agent = fast_node.serve(**fast_node.smi("exit 255"))
    before, setup = operator.labels, fast_node.setup()
    request = reset_until_paused(fast_node, operator)
    action, words = {
        "cancel": (request.cancel, "it was cancelled"),
        "timeout": (lambda: fast_node.clock.advance(PAUSE_TIMEOUT), "after 300 s, the pod"),
        "refusal": (operator.stuck.clear, "255"),
        "stop": (agent.stop, "it was cancelled"),
    }[ending]
    action()
    assert words in request.reply().message
    assert (operator.labels, api.annotations, api.taints) == (before, {}, [])
    assert (fast_node.gpu()["resets"], fast_node.setup()) == (0, setup)


def test_a_label_that_someone_else_changes_stays_and_ends_the_reset(fast_node, operator):
    fast_node.serve()
    before, request = operator.labels, reset_until_paused(fast_node, operator)
    operator.label(dcgm="false")
    assert f"someone else has changed the node's label {DEPLOY}dcgm;" in request.reply().message
    assert operator.labels == before | {"dcgm": "false"}


def test_it_yields_to_a_driver_upgrade_which_later_writes_its_pause_back(fast_node, operator):
    agent = fast_node.serve()
    before, request = operator.labels, reset_until_paused(fast_node, operator)
    end_upgrade, during = operator.begin_upgrade(), operator.labels
    assert "is upgrading the driver on this node" in request.reply().message
    assert "nothing was changed: the GPU Operator is upgrading" in reset(fast_node).reply().message
    assert operator.labels == during
    end_upgrade()
    fast_node.eventually(agent, lambda: operator.labels == before)


def test_after_an_outage_of_the_api_server_the_labels_come_back(fast_node, api, operator):
    async def down(_):
        return refusal(503)

    agent = fast_node.serve()
    before, request = operator.labels, reset_until_paused(fast_node, operator)
    api.handlers[NODE] = down
    request.until("check the API server")
    request.cancel()
    assert "clients are still paused, and the agent will try again" in request.reply().message
    del api.handlers[NODE]
    fast_node.eventually(agent, lambda: operator.labels == before and not api.annotations)
    fast_node.eventually(agent, lambda: not fast_node.journal()["has_paused_clients"])


@pytest.mark.parametrize("loss", ["nothing", "the option", "the boot", "the state folder"])
def test_after_a_kill_the_next_agent_brings_the_labels_back(fast_node, api, operator, loss):
    before, setup = operator.labels, fast_node.setup()
    kill_in_mid_reset(fast_node)
    assert (operator.paused, fast_node.layout()) == (set(CLIENTS), "")

    path = fast_node.folder / "state/repair.simulated.json"
    if loss == "the option":
        del fast_node.variables["GPUWARDEN_GPU_OPERATOR"]
    elif loss == "the boot":
        path.write_text(json.dumps(fast_node.journal() | {"boot_id": "earlier"}))
    elif loss == "the state folder":
        path.parent.rename(fast_node.folder / "lost")
    agent = fast_node.serve()
    wait_for(lambda: operator.labels == before, lambda: agent.log)
    assert (fast_node.setup() == setup) == (loss in ("nothing", "the option"))
    fast_node.eventually(agent, lambda: not (api.annotations or api.taints or is_cordoned(api)))


def test_a_recovery_pauses_clients_that_have_come_back_before_the_layout(fast_node, operator):
    before, setup = operator.labels, fast_node.setup()
    kill_in_mid_reset(fast_node)
    operator.tolerations = [{"key": TAINT}]
    operator.label(device_plugin="true")
    operator.sync()
    agent = fast_node.serve()
    wait_for(lambda: operator.labels == before, lambda: agent.log)
    assert (operator.ended.count(PLUGIN), fast_node.setup()) == (2, setup)


@pytest.mark.parametrize("options", [(), ("--quarantine", "--pause-file", __file__)])
def test_a_bad_gpu_that_only_the_plugin_had_withdrawn_stays_fenced(
    fast_node, api, operator, options
):
    agent = fast_node.serve(*options)
    fast_node.machine.fault("1", "xid=64")
    agent.until(lambda scrape: scrape.find("gpuwarden_health_issue", reason="xid_64"))
    assert api.taints == []
    plan = reset(fast_node, dry_run=True)
    plan.until("would offer GPU 1 again")
    plan.reply()

    open_moments = []

    async def watch(_):
        if operator.ended and not (api.taints or is_cordoned(api)):
            open_moments.append(json.dumps(api.node))

    api.handlers[NODE] = watch
    operator.slow.add(PLUGIN)
    assert reset(fast_node).reply().succeeded
    # Its pods lack the toleration, so a cordon lets them back in.
    assert (operator.paused, api.taints, is_cordoned(api)) == (set(), [], True)
    operator.slow.clear()
    fast_node.eventually(agent, lambda: api.taints and not is_cordoned(api))
    assert set(CLIENTS.values()) <= set(operator.pods)
    assert list(api.annotations) == ["gpuwarden/fenced-for"]
    assert api.annotations["gpuwarden/fenced-for"].startswith("quarantine: GPU 1 has xid_64")
    agent.until(lambda scrape: scrape.value("gpuwarden_device_quarantined", gpu=1, GPU_I_ID=None))

    agent.stop()
    agent = fast_node.serve(*options)
    api.requests.clear()
    fast_node.eventually(agent, lambda: api.requests.count(("GET", NODE)) > 5)
    assert open_moments == []
    assert fast_node.run("health", "clear", 1).returncode == 0
    fast_node.eventually(agent, lambda: not (api.taints or fast_node.journal()["kept_fenced"]))


@pytest.mark.parametrize(("offered", "is_late"), [("2", False), ("2", True), ("1", False)])
def test_no_fence_stays_for_a_bad_gpu_that_the_plugin_was_offering_anyway(
    fast_node, api, operator, monkeypatch, offered, is_late
):
    monkeypatch.setattr(pause, "STATUS_TIMEOUT", 0)
    counts = {"capacity": "2", "allocatable": offered}
    api.node["status"] = {kind: {"nvidia.com/gpu": count} for kind, count in counts.items()}
    agent = fast_node.serve()
    fast_node.machine.fault("1", "xid=64")
    agent.until(lambda scrape: scrape.find("gpuwarden_health_issue", reason="xid_64"))
    if not is_late:
        fast_node.clock.advance(2 * WITHDRAWAL_DELAY)
    stays = offered == "1" or is_late
    plan = reset(fast_node, dry_run=True)
    plan.reply()
    assert any("would offer GPU 1 again" in each for each in plan.said) == stays
    assert reset(fast_node).reply().succeeded
    assert bool(api.taints or is_cordoned(api)) == stays

    # The new plugin offers both, but only because it has forgotten.
    api.node["status"]["allocatable"]["nvidia.com/gpu"] = "2"
    fast_node.clock.advance(2 * WITHDRAWAL_DELAY)
    assert reset(fast_node).reply().succeeded
    assert bool(api.taints or is_cordoned(api)) == stays


@pytest.mark.parametrize("have_pods", [True, False])
def test_only_clients_that_are_seen_to_tolerate_the_taint_need_no_cordon(
    fast_node, api, operator, have_pods
):
    operator.tolerations.append({"key": TAINT, "operator": "Exists"})
    if not have_pods:
        operator.pods.clear()
        operator.slow.update(CLIENTS.values())
    agent = fast_node.serve("--quarantine")
    fast_node.machine.fault("1", "xid=64")
    wait_for(lambda: api.taints, lambda: agent.log)
    operator.slow.add(PLUGIN)
    assert reset(fast_node).reply().succeeded
    assert (bool(api.taints), is_cordoned(api)) == (have_pods, not have_pods)


def test_an_automatic_reset_that_fails_in_the_pause_counts_as_an_attempt(fast_node, api, operator):
    operator.stuck.add(VALIDATOR)
    agent = fast_node.serve("--auto-reset", "--auto-reset-limit", "1")
    fast_node.machine.fault("0", "xid=48")
    fast_node.eventually(agent, lambda: "has not ended" in agent.log)
    fast_node.clock.advance(PAUSE_TIMEOUT)
    fast_node.eventually(agent, lambda: "has reached its limit" in agent.log)
    assert (operator.paused, fast_node.journal()["kept_fenced"]) == (
        set(),
        [fast_node.gpu()["uuid"]],
    )


def test_a_layout_of_several_gpus_pauses_the_clients_once(fast_node, api, operator):
    fast_node.machine.create("h100*2")
    before = operator.labels
    fast_node.serve()
    assert (
        "Pause the GPU Operator's"
        in fast_node.run("mig", "apply", 0, 1, "7g.80gb", "--dry-run").stdout
    )
    assert operator.ended == []
    done = fast_node.run("mig", "apply", 0, 1, "7g.80gb")
    assert done.stdout.index("pause the") < done.stdout.index("GPU 0: now")
    assert done.stdout.index("GPU 1: now") < done.stdout.index("resume the")
    assert (done.returncode, fast_node.layout(1)) == (0, "7g.80gb@0")
    assert sorted(operator.ended) == sorted(CLIENTS.values())
    assert (operator.labels, api.annotations) == (before, {})


def test_a_waiting_layout_that_names_no_gpu_can_be_cancelled(fast_node, operator):
    before, layout = operator.labels, fast_node.layout()
    operator.stuck.add(VALIDATOR)
    fast_node.serve()
    request = fast_node.ask(ApplyLayouts((LayoutRequest(("0",), True),)))
    request.until("has not ended")
    assert fast_node.ask(CancelRepair()).reply().message == "the repair of GPU 0 is cancelled"
    assert "it was cancelled" in request.reply().message
    assert (operator.labels, fast_node.layout()) == (before, layout)


def test_work_on_another_gpu_that_needs_the_mps_daemon_is_spared(fast_node, operator, kubelet_pods):
    operator.daemon_sets["nvidia-device-plugin-mps-control-daemon"] = f"{DEPLOY}device-plugin"
    kubelet_pods.give("work", plugin(fast_node.gpu(1)["slices"][0]["uuid"]))
    fast_node.serve()
    done = fast_node.run("mig", "clear", 0)
    assert (done.returncode, "needs the MPS daemon" in done.stdout) == (1, True)
    request = reset(fast_node)
    request.until("needs the MPS daemon")
    assert operator.ended == []
    kubelet_pods.clear()
    assert request.reply().succeeded


def test_the_dra_driver_outlasts_the_pods_that_have_claims(fast_node, api):
    operator = FakeOperator(api, DRA_CLIENTS)
    operator.processes[DRA_CLIENTS["dra-driver"]] = fast_node.client("gpu-kubelet-plu")
    operator.stuck.add(VALIDATOR)
    fast_node.serve("--gpu-operator")
    before, request = operator.labels, reset(fast_node)
    request.until("has not ended")
    assert operator.paused == {"dra-validator", "dcgm-exporter-dra"}
    assert f"{DEPLOY}dra-driver" not in api.annotations["gpuwarden/returning-clients"]
    operator.stuck.clear()
    assert request.reply().succeeded
    assert (operator.ended[-1], operator.labels) == (DRA_CLIENTS["dra-driver"], before)


def test_a_label_that_the_agents_own_pod_needs_is_spared(fast_node, operator):
    own = operator.pods["nvidia-dcgm-exporter"]
    own["metadata"]["labels"]["app.kubernetes.io/name"] = "gpuwarden"
    fast_node.serve()
    request = reset(fast_node)
    assert request.reply().succeeded
    assert any(f"{DEPLOY}dcgm-exporter stays as it is" in each for each in request.said)
    assert set(operator.ended) == set(CLIENTS.values()) - {"nvidia-dcgm-exporter"}


def needing(key, operator="In"):
    terms = [{"matchExpressions": [{"key": key, "operator": operator}]}]
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}
    return {"affinity": {"nodeAffinity": required}}


def test_feature_discovery_is_spared_while_a_daemon_set_needs_its_labels(fast_node, operator):
    product = {"nodeSelector": {"nvidia.com/gpu.product": "NVIDIA-H100"}}
    with_plugin = {"nodeSelector": {"nvidia.com/mps.capable": "true", f"{DEPLOY}dcgm": "true"}}
    fast_node.serve()
    for kind, spec, is_spared in (
        ("DaemonSet", product, True),
        ("DaemonSet", needing("nvidia.com/mig.capable"), True),
        ("DaemonSet", needing("nvidia.com/mig.capable", "NotIn"), False),
        ("DaemonSet", needing("nvidia.com/gpu.present"), False),
        ("DaemonSet", with_plugin, False),
        ("ReplicaSet", product, False),
    ):
        metadata = {"namespace": "ml", "name": "model", "uid": "model"}
        metadata["ownerReferences"] = [{"kind": kind}]
        operator.pods["model"] = {"metadata": metadata, "spec": spec}
        plan = reset(fast_node, dry_run=True)
        assert plan.reply().succeeded
        (line,) = (each for each in plan.said if each.startswith("Pause"))
        assert ("feature discovery" not in line) == is_spared, spec

    metadata["ownerReferences"] = [{"kind": "DaemonSet"}]
    request = reset(fast_node)
    assert request.reply().succeeded
    assert any("the pod ml/model selects nvidia.com/gpu.product" in e for e in request.said)
    assert set(operator.ended) == set(CLIENTS.values()) - {"gpu-feature-discovery"}


def test_it_waits_until_the_scheduler_knows_that_the_plugin_has_gone(
    fast_node, api, operator, monkeypatch
):
    monkeypatch.setattr(pause, "STATUS_TIMEOUT", TIMEOUT)
    api.node["status"] = {
        "capacity": {"nvidia.com/gpu": "2"},
        "allocatable": {"nvidia.com/gpu": "1"},
    }
    fast_node.serve()
    request = reset(fast_node)
    request.until("has withdrawn 1 of its devices")
    request.until("still offers its GPUs")
    api.node["status"]["allocatable"]["nvidia.com/gpu"] = "0"
    assert request.reply().succeeded


def test_without_the_right_to_list_pods_the_hooks_work_as_before(fast_node, api, operator):
    api.refused.add(("GET", "pods"))
    fast_node.hook("nvidia-device-plugin", fast_node.client("nvidia-device-p"))
    fast_node.serve()
    request = reset(fast_node)
    request.until("Only hooks can stop the GPU Operator's clients")
    assert request.reply().succeeded
    assert (operator.ended, fast_node.hook_calls) == ([], ["stop", "start"])
    found = doctor(fast_node)("a repair cannot pause")
    assert (found["level"], "list on pods" in found["remedy"]) == ("problem", True)


@pytest.mark.parametrize("options", [(), ("--gpu-operator",)])
def test_the_layout_is_left_to_mig_manager_but_a_reset_keeps_it(fast_node, api, options):
    operator, setup = FakeOperator(api), fast_node.setup()
    operator.set_labels({"nvidia.com/mig.config": "all-balanced", f"{DEPLOY}mig-manager": "true"})
    fast_node.serve(*options)
    if not options:  # the label may have outlasted it
        assert fast_node.run("mig", "clear", 0, "--dry-run").returncode == 0
        manager = fast_node.client("nvidia-mig-mana")
    done = fast_node.run("mig", "clear", 0)
    if not options:
        manager.kill()
        manager.wait()
    assert "mig-manager owns the MIG layout of this node (nvidia.com/mig.config=all-" in done.stdout
    assert (done.returncode, operator.ended) == (1, [])
    assert reset(fast_node).reply().succeeded
    assert fast_node.setup() == setup
    operator.label(mig_manager="false")
    assert fast_node.run("mig", "clear", 0).returncode == 0


def test_without_the_api_server_mig_managers_process_is_enough(fast_node):
    fast_node.client("nvidia-mig-mana")
    done = fast_node.run("mig", "clear", 0)
    assert (done.returncode, "mig-manager runs on this node" in done.stdout) == (1, True)


def doctor(node):
    """Run doctor, and return a function that picks a finding by some of its words."""
    findings = json.loads(node.run("doctor", "--json").stdout)["findings"]

    def pick(words):
        (found,) = (each for each in findings if words in each["text"])
        return found

    return pick


def test_doctor_says_what_a_repair_would_pause(fast_node, api):
    operator = FakeOperator(api)
    operator.processes[PLUGIN] = fast_node.client("nvidia-device-p")
    operator.set_labels({"nvidia.com/mig.config": "all-disabled", f"{DEPLOY}dcgm": PAUSED})
    agent = fast_node.serve()
    finding = doctor(fast_node)
    assert "--gpu-operator" in finding("which a repair does not pause")["remedy"]
    assert finding(f"has paused the labels {DEPLOY}dcgm")["level"] == "problem"
    assert "mig-manager=false" in finding("mig-manager owns")["remedy"]
    assert finding("nvidia-device-p has GPU")["level"] == "note"
    agent.stop()
    fast_node.serve("--gpu-operator")
    finding = doctor(fast_node)
    assert finding("a repair pauses the GPU Operator's device plugin")["level"] == "ok"
    assert finding("nvidia-device-p has GPU")["level"] == "ok"


def test_the_init_container_does_not_wait_for_a_validator_that_is_paused(
    api, operator, tmp_path, monkeypatch
):
    monkeypatch.setattr(wait_for_toolkit, "_POLL_PERIOD", 0.001)
    ready = tmp_path / "toolkit-ready"

    def wait(then):
        async def after_two_requests(_):
            if api.requests.count(("GET", NODE)) == 3:
                then()

        api.requests.clear()
        api.handlers[NODE] = after_two_requests
        waiting = wait_for_toolkit.wait(ready, "node", api.kubeconfig)
        return asyncio.run(asyncio.wait_for(waiting, TIMEOUT)), len(api.requests)

    assert wait(ready.touch) == ("the GPU Operator has validated the container toolkit", 3)
    ready.unlink()
    why, requests = wait(lambda: operator.label(operator_validator=PAUSED))
    assert (why.startswith("a repair has paused"), requests) == (True, 3)
    operator.label(operator_validator="true")
    api.node["spec"]["taints"] = [{"key": TAINT, "effect": "NoSchedule"}]
    monkeypatch.setattr(wait_for_toolkit, "_POLLS_WHILE_TAINTED", 30)
    why, requests = wait(lambda: None)
    assert (why.startswith("the agent's taint"), requests) == (True, 4)


def test_a_stored_journal_with_a_pause_is_read():
    path = Path(__file__).with_name("stored") / "repair-1-paused.json"
    state = msgspec.json.decode(path.read_bytes(), type=JournalState)
    assert (state.version, state.has_paused_clients, len(state.kept_fenced)) == (1, True, 1)
