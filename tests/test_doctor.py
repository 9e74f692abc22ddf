"""`gpuwarden doctor`."""

import asyncio
import json
import re
import stat

import pytest

from gpuwarden.agent.commands import _view_of
from gpuwarden.doctor.health import about_gpus
from gpuwarden.model import catalogue
from gpuwarden.model.field import Retired
from gpuwarden.model.repairs import Stage
from rigs.agent import run, wait_for
from rigs.api import FakeApi
from rigs.scheduled import dra, plugin
from rigs.slurm import record


class Findings(list):
    def one(self, area, pattern):
        found = [e for e in self if e["area"] == area and re.search(pattern, e["text"])]
        assert len(found) == 1, json.dumps(self, indent=1)
        return found[0]


def examine(repair_node, **variables):
    done = repair_node.run("doctor", "--json", **variables)
    findings = Findings(json.loads(done.stdout)["findings"])
    assert done.returncode == any(each["level"] == "problem" for each in findings)
    assert [each for each in findings if each["level"] != "ok" and not each["remedy"]] == []
    return findings


def problems(findings):
    return [each["text"] for each in findings if each["level"] == "problem"]


def trails(node):
    return {
        str(allocation): list(resolver.explain(allocation))
        for resolver in node.agent.owners.resolvers
        for allocation in resolver.unresolved
    }


def test_a_healthy_node_has_no_problem(repair_node):
    findings = examine(repair_node)
    assert problems(findings) == []
    assert "--state-dir" in findings.one("driver", "no agent was found")["remedy"]
    assert findings.one("driver", "NVML answers")["level"] == "ok"
    assert findings.one("profiling", "active on GPU 0, 1 and GPU 0 slice")["level"] == "ok"
    assert "--kubelet-socket" in findings.one("sources", "pods are not shown")["remedy"]
    assert max(map(len, repair_node.run("doctor").stdout.splitlines())) <= 80


def test_a_missing_driver_is_a_problem_with_its_remedy(repair_node):
    repair_node.machine.unload_driver()
    finding = examine(repair_node).one("driver", "no simulated driver")
    assert (finding["level"], "sim driver load" in finding["remedy"]) == ("problem", True)


def test_bad_input_is_not_a_finding(tmp_path):
    done = run("doctor", "--config", tmp_path / "none.yaml")
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)


def test_each_absent_field_of_each_device_is_explained(repair_node):
    repair_node.machine.create("h100*2,a100,t4,gb10,vgpu-fraction", privileged=False)
    repair_node.machine.add_slice("1", "1g.10gb", 0)
    repair_node.machine.add_slice("2", "1g.5gb", 0)
    names = [
        name
        for name, field in catalogue.FIELDS.items()
        if name.startswith("DCGM_FI") and field.kind != "label"
    ]
    (counters := repair_node.folder / "all.csv").write_text("".join(f"{e}, gauge\n" for e in names))
    agent = repair_node.serve("--counters", counters)

    def steady_scrape():
        """On a busy machine a late cycle can cost one window, and with it the rates."""
        return agent.until(
            lambda scrape: (
                not scrape.find("gpuwarden_profiling_state", state="warming")
                and scrape.devices("DCGM_FI_DEV_NVLINK_BANDWIDTH_TOTAL")
                >= {("0", None), ("1", None), ("2", None)}
            )
        )

    steady_scrape()
    findings, scrape = examine(repair_node), steady_scrape()
    explained = set()
    for finding in findings:
        if found := re.fullmatch(r"fields absent from (.*?) \(.*\): (.*)", finding["text"]):
            assert "not been read" not in finding["text"]
            for group in found[1].split(" and "):
                gpu, _, numbers = group.removeprefix("GPU ").rpartition(" slice ")
                devices = [(gpu, e) if gpu else (e, None) for e in numbers.split(", ")]
                explained |= {(name, *e) for name in found[2].split(", ") for e in devices}
    devices = [
        (e.labels["gpu"], e.labels.get("GPU_I_ID")) for e in scrape.find("gpuwarden_device_up")
    ]
    served = {(e.name, e.labels.get("gpu"), e.labels.get("GPU_I_ID")) for e in scrape.samples}
    wanted = [e for e in names if not isinstance(catalogue.FIELDS[e].source, Retired)]
    absent = {(name, *device) for name in wanted for device in devices} - served
    assert len(absent) > 200
    assert absent - explained == set()
    assert "mig/monitor" in findings.one("rights", "slices lack their placements")["remedy"]
    assert "DCGM" in findings.one("profiling", "unsupported on .* no GPM")["remedy"]
    assert findings.one("profiling", "failing on GPU 5")["level"] == "problem"


def test_a_skipped_row_a_selector_and_a_dead_source_are_problems(repair_node):
    (counters := repair_node.folder / "c.csv").write_text(
        "DCGM_FI_DEV_GPU_TEMP,gauge\nDCGM_FI_TYPO,gauge"
    )
    findings = examine(
        repair_node,
        GPUWARDEN_COUNTERS=counters,
        GPUWARDEN_DEVICES="g:0,5",
        GPUWARDEN_KUBELET_SOCKET=repair_node.folder / "none.sock",
    )
    assert len(problems(findings)) == 3
    assert findings.one("fields", "line 2")["remedy"] == "correct or remove that row"
    findings.one("gpus", "--devices does not match 5")
    assert "folder is mounted" in findings.one("sources", "the source kubelet is down")["remedy"]


def test_faults_come_with_what_to_run(repair_node):
    agent = repair_node.serve()
    repair_node.machine.fault("0", "xid=48")
    repair_node.machine.fault("1", "lost")
    agent.until(lambda scrape: not any(e.value for e in scrape.find("gpuwarden_device_healthy")))
    findings = examine(repair_node)
    faulty = findings.one("gpus", "GPU 0 .* is unhealthy")
    assert (faulty["remedy"], "xid_48" in faulty["steps"][0]) == ("run 'gpuwarden reset 0'", True)
    assert "reboot" in findings.one("gpus", "GPU 1 .* is down")["remedy"]
    assert len(problems(findings)) == 2
    findings.one("fields", "no field has a value .* GPU 1 and GPU 1 slice")


@pytest.mark.parametrize(("devices", "cause"), [("g:0", "to the slices"), ("i", "to the GPU")])
def test_what_is_not_watched_is_not_said_to_be_elsewhere(repair_node, devices, cause):
    finding = examine(repair_node, GPUWARDEN_DEVICES=devices).one("fields", cause)
    assert (finding["level"], finding["remedy"]) == ("note", "add the missing devices to --devices")


def test_a_healthy_node_has_no_problem_under_dcgm_exporter(repair_node, exporter):
    exporter().until(lambda scrape: scrape.find("gpuwarden_device_up"))
    wait_for((repair_node.folder / "state/control.sock").exists)
    assert problems(examine(repair_node)) == []


@pytest.mark.parametrize("has_agent", [True, False])
def test_a_reset_is_no_problem(repair_node, has_agent):
    gate = repair_node.folder / "gate"
    slow = repair_node.smi(before=f"until [ -e {gate} ]; do sleep 0.05; done")
    if has_agent:
        repair_node.serve(**slow)
    reset = repair_node.begin("reset", 0, "--yes", **slow)
    wait_for(lambda: "5/7" in reset.stdout.readline())
    if has_agent:
        findings = examine(repair_node)
        assert (problems(findings), findings.one("driver", "released")["level"]) == ([], "note")
        assert (
            "released"
            in json.loads(repair_node.run("doctor", "--bundle", "-").stdout)["nvml"]["problem"]
        )
    else:
        assert [repair_node.run(command).returncode for command in ("doctor", "status")] == [2, 2]
    gate.touch()
    assert reset.wait() == 0


@pytest.mark.parametrize(("code", "remedy"), [(48, "wait until the repair"), (64, "replaced")])
def test_it_advises_waiting_only_for_a_repair_that_can_help(two, code, remedy):
    gpu, monitor = two.agent.snapshot.devices[0].gpu, two.agent.repairs._context.monitor

    def advice():
        two.cycle(2)
        found = about_gpus(_view_of(two.agent, two.agent.status()))
        return next(each.remedy for each in found if f"xid_{code}" in str(each.steps))

    two.machine.fault("0", f"xid={code}")
    monitor.show_waiting([gpu], "job 7 holds it")
    assert remedy in advice()
    monitor.show({gpu.uuid: Stage.RESTORE}, [gpu.uuid])
    assert remedy in advice()


def test_who_has_the_driver_open(repair_node):
    monitor, hooked = repair_node.client("nvtop"), repair_node.client("nv-hostengine")
    repair_node.hook("nv-hostengine", hooked)
    agent = repair_node.serve()
    findings = examine(repair_node)
    finding = findings.one("users", rf"nvtop has GPU 0, 1 open \(PID {monitor.pid}\)")
    assert "a hook named nvtop" in finding["remedy"]
    assert findings.one("users", "nv-hostengine")["level"] == "ok"
    findings.one("users", rf"own worker \(PID {agent.children()[0]}\)")
    assert len([each for each in findings if "PID" in each["text"]]) == 3


def test_an_unresolved_allocation_is_traced(repair_node, kubelet_pods):
    name = f"gpu-{repair_node.gpu(0)['minor']}-mig-1g10gb-19-3"
    kubelet_pods.give("train\x1b[2J", dra("mine", name))
    variables = {"GPUWARDEN_KUBELET_SOCKET": kubelet_pods.socket}
    finding = examine(repair_node, **variables).one("claims", name)
    assert (finding["level"], finding["remedy"]) == ("problem", "compare with 'nvidia-smi -L'")
    steps = finding["steps"]
    assert "pod ns/train\x1b[2J with pool/" in steps[0]
    assert "profile id 19 at slot 3" in steps[1]
    assert "(1g.10gb, profile id 19 at slot 2)" in steps[2]
    assert steps[-1] == "so no such device exists now"
    printed = repair_node.run("doctor", **variables).stdout
    assert "1. the kubelet lists" in printed
    assert "\x1b" not in printed


def test_the_trails_of_conflicts_and_unknown_names(scheduled):
    scheduled.machine.create("h100*2")
    first, second = scheduled.gpu(0), scheduled.gpu(1)
    name, gone = f"gpu-{first['minor']}", "MIG-" + first["uuid"][4:]
    scheduled.give("a", dra("a", name))
    scheduled.give("b", plugin(gone, f"odd:{first['uuid']}", "nvidia9"))
    scheduled.api["slice_uuids"] = {("pool", name): second["uuid"]}
    scheduled.start()
    scheduled.cycle(3)
    found = trails(scheduled)
    assert found[name][2:4] == [
        "that is GPU 0",
        f"according to the ResourceSlices it is {second['uuid']}, which is GPU 1",
    ]
    assert found[gone][-1] == "no slice here has that UUID"
    assert found[f"odd:{first['uuid']}"][-1] == "the id does not say where the device is"
    assert found["nvidia9"][-1].startswith("there is no such GPU among GPU 0 (minor")


def test_the_trails_of_slurms_jobs(hpc):
    hpc.slurm.start(7, record(7, "gpu:1(IDX:9)"))
    hpc.slurm.start(8, record(8, {"far[1-2]": "gpu:1(IDX:0)"}))
    hpc.slurm.start(9)
    hpc.start()
    hpc.cycle(3)
    found = trails(hpc)
    assert found["GRES 9 of gpu1 (job 7)"][1:3] == [
        "the controller gave it GRES index 9 on gpu1",
        "Slurm's list of that node's devices has 4 that are known",
    ]
    assert "on far1, far2, and this node is gpu1" in found["job 8's devices"][-1]
    assert "has not reported" in found["job 9's devices"][-1]


def test_the_trail_of_a_job_file(repair_node):
    (folder := repair_node.folder / "jobs").mkdir()
    (folder / "0.99").write_text("1234\n")
    finding = examine(repair_node, GPUWARDEN_HPC_JOB_MAPPING_DIR=folder).one(
        "claims", "job file 0.99"
    )
    assert finding["steps"][:2] == [
        "the job file 0.99 names job 1234",
        "its name means slice 99 of GPU 0",
    ]


def test_rights_that_only_a_fault_would_need(repair_node, kubelet_pods, monkeypatch):
    api = FakeApi(repair_node.folder, monkeypatch)
    api.denied_verbs = {"patch", "create"}
    variables = {"GPUWARDEN_KUBELET_SOCKET": kubelet_pods.socket, "GPUWARDEN_AUTO_RESET": "true"}
    variables |= {"GPUWARDEN_KUBECONFIG": api.kubeconfig, "GPUWARDEN_NODE_EVENTS": "true"}

    async def story():
        async with api.running(asyncio.Event().wait):
            return await asyncio.to_thread(examine, repair_node, **variables)

    findings = asyncio.run(story())
    assert problems(findings) == [
        "the agent has no right to fence the node",
        "the agent has no right to write events",
    ]
    assert findings.one("rights", "fence the node")["remedy"] == "grant patch on nodes"
    assert findings.one("rights", "evict")["level"] == "note"
    assert api.writes == []


def test_the_bundle_has_the_answers_of_nvml_and_no_secret(repair_node, kubelet_pods):
    config = {
        "current-context": "c",
        "clusters": [{"name": "c", "cluster": {"server": "bad://me:hunter1@/"}}],
        "users": [{"name": "c", "user": {"token": "hunter2"}}],
        "contexts": [{"name": "c", "context": {"cluster": "c", "user": "c"}}],
    }
    (kubeconfig := repair_node.folder / "kubeconfig").write_text(json.dumps(config))
    agent = repair_node.serve(
        *("--kubeconfig", kubeconfig, "--pod-metadata", "--kubelet-socket", kubelet_pods.socket),
        *("--slurm", "on", "--host-root", repair_node.hooks, "--slurm-bin", repair_node.hooks),
        SLURM_JWT="hunter3",
    )
    agent.until(lambda scrape: scrape.find("gpuwarden_source_up", source="pods"))
    path = repair_node.folder / "bundle.json"
    assert repair_node.run("doctor", "--bundle", path, MY_TOKEN="hunter4").returncode == 1
    assert "hunter" not in path.read_text()
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    bundle = json.loads(path.read_text())
    calls = {each["function"]: each for each in bundle["nvml"]["calls"]["GPU 0"]}
    assert calls["nvmlDeviceGetEnforcedPowerLimit"]["arguments"][1] == 500_000
    assert calls["nvmlGpmMetricsGet"]["arguments"][0]["metrics"][0]["metricId"]
    assert any("serves http" in line for line in bundle["log"])
    assert bundle["settings"]["interval"] == 0.3
    assert len(agent.children()) == 1

    before = path.read_bytes()
    again = repair_node.run("doctor", "--bundle", path)
    assert (again.returncode, "name a new file" in again.stderr) == (2, True)
    assert path.read_bytes() == before


@pytest.mark.parametrize("fault", ["hang", "lost"])
def test_a_faulty_gpu_does_not_cost_the_others_answers(repair_node, fault):
    agent = repair_node.serve()
    repair_node.machine.fault("0", fault)
    wait_for(lambda: "GPU 0" in agent.log and "is down" in agent.log, lambda: agent.log)
    calls = json.loads(repair_node.run("doctor", "--bundle", "-").stdout)["nvml"]["calls"]
    assert len(calls["GPU 1"]) > 100
    assert [each["code"] for each in calls.get("GPU 0", [{"code": 15}])][-1] == 15


@pytest.mark.parametrize(("version", "misses_119"), [("565.57.01", True), ("570.86.15", False)])
def test_it_says_what_goes_unseen_without_the_kernel_log(repair_node, version, misses_119):
    repair_node.machine.unload_driver()
    repair_node.machine.load_driver(version)
    assert "misses" not in repair_node.run("doctor").stdout
    for variables in (
        {"GPUWARDEN_KERNEL_LOG": "false"},
        {"GPUWARDEN_HOST_ROOT": repair_node.hooks},
    ):
        findings = examine(repair_node, **variables)
        assert "XIDs 79 and 120" in findings.one("sources", "misses these faults")["steps"][0]
        assert any("XID 119" in each["text"] for each in findings) == misses_119


def test_the_node_and_a_missing_gpu_are_problems_and_inspect_is_a_note(repair_node):
    repair_node.machine.fault("1", "init-failed")
    repair_node.machine.fault("0", "xid=54")
    findings = examine(repair_node, GPUWARDEN_EXPECT_GPUS=9)
    assert findings.one("gpus", "the node itself is unhealthy")["level"] == "problem"
    assert findings.one("gpus", "GPU .* is missing")["level"] == "problem"
    assert findings.one("gpus", "GPU 0 .* needs inspection")["level"] == "note"
