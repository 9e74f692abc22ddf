"""--quarantine, --quarantine-limit and --auto-reboot under a real Slurm."""

import threading

import pytest

from gpuwarden.sim.machine import Machine
from rigs.agent import Agent, wait_for
from slurm import HOME, NODE, NODES, REBOOTED

# Lists each job that Slurm has started, even one whose script has not begun yet.
STARTED = "squeue --noheader --states=R,CF,CG,CD,F,CA,NF --format=%A"
DRAINED = r"\w+(\+completing)?\+drain gpuwarden: quarantine: "


@pytest.fixture
def queue(slurm):
    """Keeps short one-GPU jobs waiting for the agent's node."""
    stop = threading.Event()

    def submit():
        while not stop.wait(0.3):
            if len(slurm.run("squeue", "--noheader", "--states=PD").splitlines()) < 3:
                options = ("--nodelist", NODE, "--gres=gpu:1", "--output=/dev/null")
                slurm.run("sbatch", *options, "--wrap", "sleep 1", user="bob")

    thread = threading.Thread(target=submit)
    yield thread
    stop.set()
    if thread.is_alive():
        thread.join()


def started(slurm):
    return set(slurm.run(*STARTED.split()).split())


def resets(repair_node):
    return [each["resets"] for each in repair_node.machine.describe()["gpus"]]


def test_a_gpu_is_fenced_reset_verified_and_returned_while_jobs_keep_coming(
    slurm, repair_node, queue
):
    seen = repair_node.folder / "seen"
    verify = repair_node.script(
        repair_node.folder / "verify",
        f"sleep 1; SLURM_CONF={HOME}/slurm.conf {STARTED} > {seen}",
    )
    holder = slurm.submit("--gres=gpu:1")
    pid, [minor] = slurm.started(holder)
    (index,) = [e["index"] for e in repair_node.machine.describe()["gpus"] if e["minor"] == minor]
    agent = repair_node.serve("--quarantine", "--auto-reset", "--verify-command", verify)
    earlier = started(slurm)
    queue.start()
    wait_for(lambda: len(started(slurm) - earlier) >= 3)

    repair_node.machine.fault(str(index), "xid=48")
    slurm.until(f"{DRAINED}GPU {index} has xid_48")
    before_the_fence = started(slurm)
    wait_for(lambda: f"held by job {holder}" in agent.log, lambda: agent.log)
    assert slurm.run("squeue", "--noheader", "--jobs", holder, "--format=%T") == "RUNNING\n"
    assert resets(repair_node) == [0] * 4
    slurm.end(pid)

    slurm.until(r"[\w+]+ none")
    assert set(seen.read_text().split()) == before_the_fence
    assert resets(repair_node) == [each == index for each in range(4)]
    assert not agent.scrape().find("gpuwarden_health_issue")
    ended = slurm.run("squeue", "--noheader", "--states=all", "--format=%A %T").splitlines()
    ours = [line for line in ended if line.split()[0] in (before_the_fence - earlier) | {holder}]
    assert {line.split()[1] for line in ours} <= {"COMPLETED", "COMPLETING"}
    assert minor in slurm.started(slurm.submit("--gres=gpu:4"))[1]


def test_a_gpu_to_be_replaced_stays_out(slurm, repair_node, queue):
    options = ("--quarantine", "--auto-reset")
    agent = repair_node.serve(*options)
    repair_node.machine.fault("0", "xid=64")
    slurm.until(f"{DRAINED}GPU 0 has xid_64")
    slurm.update("RESUME")
    slurm.until(f"{DRAINED}GPU 0 has xid_64")
    before_the_fence = started(slurm)
    queue.start()

    agent.stop()
    agent = repair_node.serve(*options)
    repair_node.machine.fault("1", "xid=48")
    slurm.until(f"{DRAINED}GPU 0 has xid_64.*; GPU 1 has xid_48")
    agent.until(lambda scrape: scrape.value("gpuwarden_resets_total", result="success"))
    slurm.until(f"{DRAINED}GPU 0 has xid_64[^;]*$")
    assert resets(repair_node) == [0, 1, 0, 0]
    assert started(slurm) == before_the_fence
    assert slurm.run("squeue", "--noheader", "--states=PD")


@pytest.mark.parametrize("has_worn_gpu", [False, True])
def test_slurm_reboots_the_node_once_its_jobs_have_ended(slurm, repair_node, has_worn_gpu):
    options = ("--quarantine", "--auto-reboot")
    pid, _ = slurm.started(slurm.submit())
    agent = repair_node.serve(*options)
    if has_worn_gpu:
        repair_node.machine.fault("1", "xid=64")
    repair_node.machine.fault("0", "xid=79")
    slurm.until(r"busy\+drain\+reboot_requested gpuwarden: quarantine: GPU 0 has ")
    waiting = slurm.submit("--gres=gpu:1")
    assert not REBOOTED.exists()
    slurm.end(pid)
    wait_for(REBOOTED.exists)

    agent.stop()
    slurm.stop_nodes()
    repair_node.machine.reboot()
    if has_worn_gpu:  # slurmd comes up first, so only the old drain keeps the job off
        slurm.boot()
        slurm.until(DRAINED)
        repair_node.serve(*options)
        slurm.until(f"{DRAINED}GPU 1 has [^;:]*$")
        assert waiting not in started(slurm)
    else:
        repair_node.serve(*options)
        slurm.boot()
        slurm.started(waiting)
        assert slurm.state() == "busy none"


def test_faults_on_all_nodes_at_once_drain_no_more_than_the_limit(slurm, tmp_path):
    machines, agents = {}, {}

    def drained():
        return {node for node in NODES if "gpuwarden: quarantine" in slurm.state(node)}

    def those_with(name, **labels):
        return {node for node, agent in agents.items() if agent.scrape().find(name, **labels)}

    def is_settled(faulty):
        held_back = those_with("gpuwarden_automation_held_back", reason="limit")
        fenced = those_with("gpuwarden_device_quarantined")
        assert len(fenced) <= 2
        return len(fenced) == 2 and held_back == faulty - fenced and drained() == fenced

    try:
        for node in NODES:
            folder = tmp_path / node
            options = ("--slurm-conf", slurm.conf_for(node, folder), "--host-root", folder)
            machines[node] = Machine(folder / "machine")
            machines[node].create("h100*4")
            agents[node] = Agent(
                folder,
                *(*options, "--quarantine", "--quarantine-limit", "40%"),
                GPUWARDEN_SIM=machines[node].folder,
                GPUWARDEN_SLURM="on",
            )
        for agent in agents.values():
            agent.until(lambda scrape: scrape.find("gpuwarden_node_healthy"))
        for machine in machines.values():
            machine.fault("0", "xid=48")
        wait_for(lambda: is_settled(set(NODES)), lambda: [each.log for each in agents.values()])

        repaired = min(drained())
        agents.pop(repaired).stop()
        slurm.update("RESUME", node=repaired)
        wait_for(lambda: is_settled(set(agents)), drained)
    finally:
        for agent in agents.values():
            agent.stop()
    assert not any("Traceback" in each.log for each in agents.values())
