"""`gpuwarden reset`, through a running agent and without one."""

import signal
import subprocess

import pytest

from gpuwarden.host.driver_users import NamedProcess
from gpuwarden.model.control import ResetRequest
from gpuwarden.model.devices import Gpu
from gpuwarden.model.owners import Origin, Owner
from gpuwarden.model.sample import Readings
from gpuwarden.model.setups import Traits
from gpuwarden.model.snapshot import Device
from gpuwarden.repair.clients import sort_users
from gpuwarden.repair.procedures.reset_checks import reset_group
from rigs.agent import COMMAND, TIMEOUT, environment, wait_for
from rigs.health import healthy, issues, reset_results
from rigs.slurm import write


def make_unhealthy(fast_node, agent, code=119):
    agent.until(lambda scrape: scrape.find("DCGM_FI_DEV_XID_ERRORS", gpu=0))
    fast_node.machine.fault("0", f"xid={code}")
    agent.until(issues)


def until_line(process, text):
    assert any(text in line for line in process.stdout)


def test_a_gpu_comes_back_as_it_was_while_scrapes_go_on(repair_node):
    gate = repair_node.folder / "gate"
    smi = repair_node.smi(f'echo "$@" > {gate}.args; while [ ! -e {gate} ]; do sleep 0.02; done')
    agent, before, bystander = (
        repair_node.serve("--interval", "1h", **smi),
        repair_node.setup(),
        repair_node.gpu(1),
    )
    make_unhealthy(repair_node, agent)
    command = repair_node.begin("reset", 0, "--yes")
    scrape = agent.until(lambda found: found.find("gpuwarden_repair_step", step="reset"))
    assert {each.value for each in scrape.find("gpuwarden_device_up")} == {0}
    assert {name for name in scrape.names() if "DCGM" in name} == {"DCGM_FI_DEV_XID_ERRORS"}
    assert (healthy(scrape, gpu=1), issues(scrape, gi=None)) == ([1, 1], [("xid_119", "reset")])
    assert (scrape.value("gpuwarden_device_fenced", gi=None), agent.status("/ready")) == (1, 200)
    assert "another repair is running" in repair_node.run("reset", 1, "--yes").stderr

    gate.touch()
    assert command.wait(TIMEOUT) == 0
    assert gate.with_suffix(".args").read_text() == f"--gpu-reset -i {repair_node.gpu()['uuid']}\n"
    assert (repair_node.setup(), repair_node.gpu()["resets"], repair_node.gpu(1)) == (
        before,
        1,
        bystander,
    )
    scrape = agent.until(reset_results)
    assert (healthy(scrape), reset_results(scrape)) == ([1] * 5, {"success": 1})
    assert scrape.find("gpuwarden_device_fenced") == scrape.find("gpuwarden_repair_step") == []
    assert scrape.value("gpuwarden_source_restarts_total") == 0


def test_without_an_agent_it_asks_first_and_clears_the_stored_issue(fast_node):
    fast_node.machine.create("t4*2")
    fast_node.machine.configure("0", persistence=False, compute_mode=3, watts=50)
    agent, before = fast_node.serve(), fast_node.setup()
    make_unhealthy(fast_node, agent)
    agent.stop()

    def answer(text):
        command = [COMMAND, "reset", fast_node.gpu()["pci_bus_id"]]
        environ = environment(**fast_node.variables)
        return subprocess.run(command, input=text, env=environ, capture_output=True, text=True)

    plan = fast_node.run("reset", 0, "--dry-run")
    assert (plan.returncode, "which has xid_119" in plan.stdout) == (0, True)
    assert [answer(text).returncode for text in ("", "n\n")] == [1, 1]
    assert (fast_node.gpu()["changes"], fast_node.gpu()["resets"]) == (0, 0)
    assert answer("y\n").returncode == 0
    assert (fast_node.setup(), fast_node.gpu()["resets"]) == (before, 1)
    assert healthy(fast_node.serve().until(healthy)) == [1, 1]


@pytest.mark.parametrize("agent_restarts", [False, True])
def test_a_gpu_that_took_xid_119_and_hangs_gets_its_last_setup_back(fast_node, agent_restarts):
    agent = fast_node.serve()
    fast_node.machine.add_slice("0", "1g.10gb", 0)
    before = fast_node.setup()
    agent.until(lambda scrape: scrape.find("gpuwarden_device_info", gpu=0, placement_start=0))
    make_unhealthy(fast_node, agent)
    fast_node.machine.fault("0", "hang")
    if agent_restarts:
        agent.stop()
    done = fast_node.run("reset", 0, "--yes")
    assert (done.returncode, fast_node.setup(), fast_node.gpu()["faults"]) == (0, before, []), (
        done.stderr
    )


def test_a_pending_mig_mode_takes_effect(fast_node):
    fast_node.machine.create("a100")
    client = fast_node.client("nvtop")
    done = fast_node.run("mig", "apply", 0, "3g.20gb")
    assert (done.returncode, "run 'gpuwarden reset 0'" in done.stderr) == (1, True)
    client.kill()
    client.wait()
    assert fast_node.run("reset", 0, "--yes").returncode == 0
    assert (fast_node.gpu()["mig"], fast_node.run("mig", "apply", 0, "3g.20gb").returncode) == (
        True,
        0,
    )


@pytest.mark.parametrize(
    ("obstacle", "words"),
    [
        ("client", "nv-hostengine (PID"),
        ("reboot", "xid_79, which no reset can fix"),
        ("dra", "a DRA driver manages MIG"),
        ("group", "the GPUs 0 1 reset together"),
        ("guest", "is a vGPU"),
        ("no smi", "--nvidia-smi"),
        ("unprivileged", "needs root"),
        ("unwatched", "--devices leaves out"),
        ("no api", "needs the API server"),
    ],
)
def test_what_cannot_succeed_is_refused_before_anything_changes(fast_node, obstacle, words):
    options = {
        "no smi": ("--nvidia-smi", "absent"),
        "unwatched": ("--devices", "g"),
        "no api": ("--kubelet-socket", fast_node.folder / "kubelet.sock"),
        "dra": ("--host-root", fast_node.folder),
        "group": ("--host-root", fast_node.folder),
    }.get(obstacle, ())
    if obstacle == "client":
        fast_node.client("nv-hostengine")
    elif obstacle == "dra":
        files = {"comm": "gpu-kubelet-plu", "cmdline": "/bin/gpu-kubelet-plugin"}
        for name, text in (files | {"environ": "FEATURE_GATES=DynamicMIG=true"}).items():
            write(fast_node.folder / "proc/7" / name, text)
    elif obstacle in ("group", "guest"):
        fast_node.machine.create(
            "a100*2" if obstacle == "group" else "vgpu-fraction", nvswitch=True
        )
    elif obstacle == "unprivileged":
        fast_node.machine.create("h100", privileged=False)
        fast_node.machine.add_slice("0", "7g.80gb", 0)
    agent = fast_node.serve(*options)
    if obstacle == "reboot":
        make_unhealthy(fast_node, agent, 79)
    for flag in ("--dry-run", "--yes"):
        done = fast_node.run("reset", 0, flag)
        assert (done.returncode, words in done.stderr) == (1, True), done.stderr
    assert (fast_node.gpu()["changes"], fast_node.gpu()["resets"]) == (0, 0)
    assert reset_results(agent.until(reset_results)) == {"blocked": 1}
    if obstacle == "group":
        assert fast_node.run("reset", 0, 1, "--yes").returncode == 0


def test_the_groups_that_links_force():
    gpus = [Gpu(index, pci_bus_id=f"bus{index}") for index in range(4)]

    def group(generation, lacks=False, **links):
        peers = [("bus1",), ("bus0", "bus2"), ("bus1",), ()]
        traits = {
            gpu: Traits(generation=generation, **links or {"peers": each})
            for gpu, each in zip(gpus, peers, strict=True)
        }
        return sorted(e.index for e in reset_group(gpus[0], traits, lacks_fabric_manager=lacks))

    assert (group(7), group(8)) == ([0, 1, 2], [0])
    assert group(7, has_switch=True) == group(8, True, has_switch=True) == [0, 1, 2, 3]
    assert group(8, has_switch=True) == group(9, True, has_switch=True) == [0]


def test_work_is_separated_from_the_drivers_other_clients():
    pod = Owner("kubelet", (("namespace", "ns"), ("pod", "p")))
    none = Readings()
    device = Device(Gpu(0, minor=1), None, True, 1, none, none, None, True, 0, 0, owners=(pod,))
    rows = {
        "python": ({1}, Origin("its pod")),
        "trainer": ({0, 1}, Origin()),
        "elsewhere": ({0}, Origin()),
        "nvitop": ({0, 1}, Origin("a monitor's pod")),
        "nvidia-device-p": ({1}, Origin("the plugin's pod")),
        "nvidia-persiste": ({0, 1}, Origin()),
    }
    processes = [
        NamedProcess(pid, name, frozenset(minors), origin)
        for pid, (name, (minors, origin)) in enumerate(rows.items())
    ]
    users = sort_users(processes, [device], computing={1}, hooks=())
    assert [each.name for each in users.work] == ["python", "trainer"]
    assert users.clients == {"nvitop": [3], "nvidia-device-plugin": [4]}


def test_it_waits_for_owners_and_processes_and_kills_nothing(fast_node):
    jobs = fast_node.folder / "jobs"
    write(jobs / f"0.{fast_node.gpu()['slices'][0]['gi']}", "17.pbs\n")
    fast_node.machine.load("0:4", 0.5, pid=4_000_002)
    agent = fast_node.serve("--hpc-job-mapping-dir", jobs)
    done = fast_node.run("reset", 0, "--yes", "--wait", "0")
    assert (done.returncode, "held by job 17.pbs" in done.stderr) == (1, True)
    assert reset_results(agent.until(reset_results)) == {"timeout": 1}

    command = fast_node.begin("reset", 0, "--yes")
    until_line(command, "held by job")
    jobs.rename(fast_node.folder / "away")
    until_line(command, "job_files cannot tell")
    jobs.mkdir()
    until_line(command, "PID 4000002")
    assert fast_node.gpu()["changes"] == 0
    fast_node.machine.load("0:4", 0)
    assert (command.wait(TIMEOUT), fast_node.gpu()["resets"]) == (0, 1)


def test_an_mps_server_is_stopped_only_once_all_its_clients_are_gone(fast_node):
    server = fast_node.client("nvidia-cuda-mps")
    fast_node.hook("nvidia-cuda-mps", server)
    fast_node.machine.load("0:2", 0.1, pid=server.pid)
    fast_node.machine.load("1:0", 0.1, pid=4_000_003, mps=True)
    command = fast_node.begin("reset", 0, "--yes")
    until_line(command, "PID 4000003 is a client of the MPS server")
    assert fast_node.hook_calls == []
    fast_node.machine.load("0:2", 0)
    fast_node.machine.load("1:0", 0)
    assert (command.wait(TIMEOUT), fast_node.hook_calls) == (0, ["stop", "start"])


@pytest.mark.parametrize("with_agent", [False, True])
@pytest.mark.parametrize("moment", ["waiting", "stop nvtop", "5/7"])
def test_ctrl_c_leaves_nothing_half_done(fast_node, with_agent, moment):
    before, gate = fast_node.setup(), fast_node.folder / "gate"
    pause = f"while [ ! -e {gate} ]; do sleep 0.02; done"
    fast_node.hook("nvtop", fast_node.client("nvtop"), pause if moment == "stop nvtop" else "")
    smi = fast_node.smi(pause)
    if with_agent:
        fast_node.serve(**smi)
    if moment == "waiting":
        fast_node.machine.load("0:2", 0.5, pid=4_000_002)
    command = fast_node.begin("reset", 0, "--yes", **smi)
    until_line(command, moment)
    command.send_signal(signal.SIGINT)
    until_line(command, "stopping at the next safe point")
    gate.touch()
    was_too_late = moment == "5/7"
    assert (command.wait(TIMEOUT), fast_node.gpu()["resets"]) == (
        int(not was_too_late),
        was_too_late,
    )
    assert (fast_node.setup(), fast_node.journal()["repair"]) == (before, None)
    assert fast_node.hook_calls == ([] if moment == "waiting" else ["stop", "start"])


def test_automatic_resets_end_at_a_limit_that_outlives_the_agent(fast_node):
    options = ("--auto-reset", "--auto-reset-limit", 2)
    before = fast_node.setup()
    for count in (1, 2):
        agent = fast_node.serve(*options)
        make_unhealthy(fast_node, agent)
        fast_node.clock.advance(2)
        agent.until(lambda scrape: reset_results(scrape) == {"success": 1})
        assert (fast_node.setup(), fast_node.gpu()["resets"]) == (before, count)
        agent.stop()
    agent = fast_node.serve(*options)
    make_unhealthy(fast_node, agent)
    fast_node.machine.fault("1", "xid=31")
    agent.until(lambda scrape: scrape.value("gpuwarden_auto_reset_given_up", gpu=0))
    wait_for(lambda: "error GPU 0" in agent.log)
    assert [fast_node.gpu(index)["resets"] for index in (0, 1)] == [2, 0]
    assert fast_node.run("reset", 0, "--yes").returncode == 0
    agent.until(lambda scrape: not scrape.find("gpuwarden_auto_reset_given_up"))


def test_a_failed_automatic_reset_is_tried_again_after_a_pause_and_after_a_day(fast_node):
    agent = fast_node.serve("--auto-reset", "--auto-reset-limit", 2, **fast_node.smi("exit 255"))
    make_unhealthy(fast_node, agent)
    agent.until(lambda scrape: reset_results(scrape) == {"refused": 1})
    wait_for(lambda: fast_node.run("mig", "clear", 1, "--dry-run").stdout)  # the lock is free
    assert len(fast_node.journal()["attempts"][fast_node.gpu()["uuid"]]) == 1
    fast_node.clock.advance(300)
    agent.until(lambda scrape: reset_results(scrape) == {"refused": 2})
    agent.until(lambda scrape: scrape.value("gpuwarden_auto_reset_given_up", gpu=0))
    fast_node.clock.advance(86_400)
    agent.until(lambda scrape: reset_results(scrape) == {"refused": 3})


def test_the_wait_ends_after_ten_minutes(fast_node):
    fast_node.machine.load("0:2", 0.5, pid=4_000_002)
    fast_node.serve()
    request = fast_node.ask(ResetRequest(("0",)))
    request.until("waiting: PID 4000002")
    fast_node.clock.advance(600)
    assert "after 600 s, PID 4000002" in request.reply().message
    assert fast_node.gpu()["changes"] == 0


def test_the_plan_warns_that_nothing_fences_jobs_from_job_files(fast_node):
    (jobs := fast_node.folder / "jobs").mkdir()
    assert "Nothing keeps new jobs off" not in fast_node.run("reset", 0, "--dry-run").stdout
    plan = fast_node.run("reset", 0, "--dry-run", GPUWARDEN_HPC_JOB_MAPPING_DIR=jobs)
    assert "Nothing keeps new jobs off" in plan.stdout


def test_the_plan_waits_for_a_computing_process_even_if_a_hook_has_its_name(fast_node):
    fast_node.machine.load("0:2", 0.5, pid=(pid := fast_node.client("train").pid))
    fast_node.script(fast_node.hooks / "train", "true")
    plan = fast_node.run("reset", 0, "--dry-run").stdout
    assert f"PID {pid} (train) is using the GPU" in plan
    assert "by its hook" not in plan
