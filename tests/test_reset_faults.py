"""A failure, or a kill, at every stage of a repair."""

import json
import os
import signal
from pathlib import Path

import pytest

from rigs.agent import COMMAND, TIMEOUT, is_running, make_unkillable, wait_for
from rigs.health import healthy, issues
from rigs.slurm import write

# Of a reset of GPU 0 with one hook: journal entries, changes and programs.
RESET_EFFECTS = 21
APPLY_EFFECTS = 6


@pytest.fixture
def faulty(fast_node):
    """GPU 0 is unhealthy. Afterwards, the bystander must be untouched."""
    fast_node.before, bystander = fast_node.setup(), fast_node.gpu(1)
    fast_node.root = fast_node.folder / "host"
    write(fast_node.root / "dev/kmsg", "4,1,1,-;NVRM: Xid (PCI:0000:1a:00): 119, timeout\n")
    write(fast_node.root / "proc/sys/kernel/random/boot_id", "first\n")
    # The one client is a trace in these files, which its hook removes.
    write(fast_node.root / "proc/7/comm", "nvtop\n")
    (fast_node.root / "proc/7/fd").mkdir()
    (fast_node.root / "proc/7/fd/3").symlink_to(f"/dev/nvidia{fast_node.gpu()['minor']}")
    fast_node.hook_body = (
        f'echo "$1" >> {fast_node.folder}/calls; rm -f {fast_node.root}/proc/7/fd/3'
    )
    fast_node.script(fast_node.hooks / "nvtop", fast_node.hook_body)
    fast_node.variables["GPUWARDEN_HOST_ROOT"] = fast_node.root
    yield fast_node
    assert fast_node.gpu(1) == bystander


def recovered(fast_node):
    """Start the next agent, and wait until it has recovered."""
    agent = fast_node.serve()
    wait_for(lambda: not fast_node.journal().get("repair"), lambda: agent.log)
    agent.until(lambda scrape: not scrape.find("gpuwarden_repair_step") and scrape.up(1))
    agent.until(fast_node.has_all_gpus)
    return agent


@pytest.mark.parametrize("effects", range(1, RESET_EFFECTS + 2))
def test_after_a_kill_the_next_start_finishes_or_undoes_a_reset(faulty, effects):
    status = faulty.die_after(effects, "reset", 0, "--yes")
    assert status == (-signal.SIGKILL if effects <= RESET_EFFECTS else 0)
    resets, repair = faulty.gpu()["resets"], faulty.journal()["repair"]
    is_proven = bool(repair["reset_at"]) if repair else True
    scrape = recovered(faulty).scrape()
    assert (faulty.setup(), faulty.gpu()["resets"]) == (faulty.before, resets)
    assert healthy(scrape, gpu=0, gi=None) == [is_proven]
    assert scrape.find("gpuwarden_device_fenced") == []
    assert faulty.hook_calls[-1:] in ([], ["start"])


@pytest.mark.parametrize("effects", range(1, APPLY_EFFECTS + 2))
def test_after_a_kill_a_layout_is_the_old_one_or_the_new_one(faulty, effects):
    status = faulty.die_after(effects, "mig", "apply", 0, "4g.40gb")
    recovered(faulty)
    assert status == -signal.SIGKILL
    if effects < APPLY_EFFECTS:
        assert faulty.setup() == faulty.before
    else:
        assert faulty.layout() == "4g.40gb@0"


def test_the_next_agent_keeps_off_while_an_orphaned_nvidia_smi_runs(faulty):
    gate = faulty.folder / "gate"
    smi = faulty.smi(f"touch {gate}.in; for _ in $(seq 2000); do [ -e {gate} ] || sleep 0.02; done")
    agent = faulty.serve_as_process(**smi)
    command = faulty.begin("reset", 0, "--yes")
    wait_for(gate.with_suffix(".in").exists)
    agent.process.kill()
    assert command.wait(TIMEOUT) == 2
    assert "another repair is running" in faulty.run("mig", "show").stderr
    agent = faulty.serve_as_process()
    assert (agent.children(), agent.scrape().up(1)) == ([], 0)
    gate.touch()
    agent.until(lambda scrape: scrape.value("gpuwarden_resets_total", result="interrupted"))
    assert (faulty.setup(), faulty.gpu()["resets"]) == (faulty.before, 1)


def test_after_a_reboot_nothing_is_reset_and_the_log_has_the_layout(faulty):
    faulty.die_after(8, "reset", 0, "--yes")
    write(faulty.root / "proc/sys/kernel/random/boot_id", "second\n")
    before = faulty.gpu()
    agent = recovered(faulty)
    assert faulty.gpu() == before
    layout = agent.log.partition("gpuwarden mig apply ")[2].split()[:2]
    assert faulty.run("mig", "apply", *layout).returncode == 0
    assert faulty.setup()[0] == faulty.before[0]


def test_the_first_version_of_the_journal_opens_whole(faulty):
    saved = json.loads((Path(__file__).parent / "stored/repair-1.json").read_text())
    saved["boot_id"] = f"first {faulty.machine.folder}"
    write(faulty.folder / "state/repair.simulated.json", json.dumps(saved))
    write(faulty.root / "dev/kmsg", "")
    faulty.machine.reset("0")
    recovered(faulty).until(lambda scrape: scrape.value("gpuwarden_resets_total", result="success"))
    assert (faulty.setup(), faulty.hook_calls) == (faulty.before, ["start"])
    assert faulty.journal()["attempts"] == saved["attempts"] != {}


def test_a_damaged_journal_is_set_aside(faulty):
    write(faulty.folder / "state/repair.simulated.json", '{"version": 1, "repair": {')
    assert "is damaged" in faulty.serve().log
    assert faulty.run("reset", 0, "--yes").returncode == 0


@pytest.mark.parametrize(
    ("failure", "words", "resets"),
    [
        ("journal", "cannot write the journal", 0),
        ("fail=nvmlDeviceGetComputeRunningProcesses_v3", "cannot be read", 0),
        ("fail=nvmlDeviceSetPersistenceMode", "In use by another client", 0),
        ("stop hook", "failed with status 3", 0),
        ("unseen client", "In use by another client", 0),
        ("smi hangs", "took over 1 s", 0),
        ("smi dies", "ended by signal 9", 1),
    ],
)
def test_a_failure_before_the_reset_is_proven_undoes_all_and_keeps_the_issue(
    faulty, failure, words, resets
):
    variables = {}
    if failure == "journal":
        (faulty.folder / "state/repair.simulated.json.new").mkdir(parents=True)
    elif failure == "stop hook":
        faulty.script(faulty.hooks / "nvtop", f'{faulty.hook_body}; [ "$1" = start ] || exit 3')
    elif failure == "unseen client":
        faulty.client("hidden")
    elif failure == "smi hangs":
        variables = faulty.smi("exec sleep 60") | {"GPUWARDEN_RESET_TIMEOUT": "1s"}
    elif failure == "smi dies":
        variables = faulty.smi(after="kill -9 $$")
    else:
        faulty.machine.fault("0", failure)
    agent = faulty.serve(**variables)
    done = faulty.run("reset", 0, "--yes")
    assert (done.returncode, words in done.stderr) == (1, True), done.stderr
    assert (faulty.setup(), faulty.gpu()["resets"]) == (faulty.before, resets)
    scrape = agent.until(lambda found: found.up(1) and not found.find("gpuwarden_device_fenced"))
    assert issues(scrape, gi=None) == [("xid_119", "reset")]
    assert faulty.hook_calls in ([], ["stop", "start"])


@pytest.mark.parametrize(
    "fault",
    [
        "fail=nvmlComputeInstanceDestroy*1",
        "fail=nvmlGpuInstanceDestroy*1",
        "fail=nvmlDeviceSetPowerManagementLimit*1",
        "fail=nvmlDeviceCreateGpuInstanceWithPlacement*1",
        "fail=nvmlGpuInstanceCreateComputeInstanceWithPlacement*2",
    ],
)
def test_a_passing_failure_of_the_driver_is_retried(faulty, fault):
    faulty.serve()
    faulty.machine.fault("0", fault)
    done = faulty.run("reset", 0, "--yes")
    assert (done.returncode, faulty.setup(), faulty.gpu()["resets"]) == (0, faulty.before, 1), (
        done.stderr
    )


def test_a_start_hook_that_fails_is_reported_and_costs_the_gpu_nothing(faulty):
    faulty.script(faulty.hooks / "nvtop", f'{faulty.hook_body}; [ "$1" = stop ]')
    done = faulty.run("reset", 0, "--yes")
    assert (done.returncode, "succeeded, but" in done.stderr) == (1, True)
    assert faulty.setup() == faulty.before


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("fail=nvmlDeviceCreateGpuInstanceWithPlacement", "cannot create 1g.10gb@2"),
        ("recovery=1", "still asks for recovery action 1"),
        ("lost", "GPU is lost"),
        ("stall=nvmlDeviceSetPersistenceMode", "XID 48 since the reset"),
    ],
)
def test_a_gpu_that_fails_verification_stays_fenced_until_it_is_restored(faulty, fault, words):
    command = faulty.begin(
        "reset", 0, "--yes", **faulty.smi(after=f"{COMMAND} sim fault 0 {fault}")
    )
    assert any("6/7" in line for line in command.stdout)
    if fault.startswith("stall"):
        with (faulty.root / "dev/kmsg").open("a") as log:
            log.write("4,2,1,-;NVRM: Xid (PCI:0000:1a:00): 48, again\n")
        faulty.machine.fault("0", "none")
    said = command.stdout.read()
    assert (command.wait(TIMEOUT), words in said) == (1, True), said
    assert "'gpuwarden health clear 0' lifts the fence" in said
    assert faulty.hook_calls == ["stop", "start"]

    faulty.machine.fault("0", "none")
    agent = recovered(faulty)
    scrape = agent.until(lambda found: found.up(0))
    assert (scrape.value("gpuwarden_device_fenced", gi=None), healthy(scrape, gpu=0)[0]) == (1, 0)
    if fault.startswith("stall"):
        assert "its fence" in faulty.run("health", "clear", 0).stdout
    else:
        assert faulty.run("reset", 0, "--yes").returncode == 0
    assert faulty.setup() == faulty.before
    agent.until(lambda found: not found.find("gpuwarden_device_fenced"))


def test_a_worker_that_cannot_be_killed_means_a_reboot(faulty):
    agent = faulty.serve_as_process("--reset-timeout", "1s")
    (worker,) = agent.children()
    make_unkillable(worker)
    try:
        for _ in range(2):
            done = faulty.run("reset", 0, "--yes")
            assert (done.returncode, "reboot needed" in done.stderr) == (1, True)
    finally:
        os.waitpid(worker, 0)
    assert (faulty.setup(), faulty.gpu()["resets"], faulty.hook_calls) == (
        faulty.before,
        0,
        ["stop", "start"],
    )


def test_a_repair_completes_although_the_journal_is_of_an_earlier_boot(faulty):
    assert faulty.run("reset", 0, "--yes").returncode == 0
    write(faulty.root / "proc/sys/kernel/random/boot_id", "second\n")
    done = faulty.run("reset", 0, "--yes")
    assert (done.returncode, faulty.setup(), faulty.gpu()["resets"]) == (0, faulty.before, 2)
    assert "7/7" in done.stdout


@pytest.mark.parametrize("resets_first", [True, False])
def test_a_hung_gpu_keeps_its_layout_when_nvidia_smi_fails(fast_node, resets_first):
    before = fast_node.setup()
    agent = fast_node.serve(**fast_node.smi(**{"after" if resets_first else "before": "exit 255"}))
    wait_for(lambda: "3g.40gb" in fast_node.run("mig", "show", 0).stdout)
    fast_node.machine.fault("0", "hang")
    agent.until(lambda scrape: not scrape.up(0))
    done = fast_node.run("reset", 0, "--yes")
    assert (done.returncode, fast_node.setup(), fast_node.gpu()["resets"]) == (
        1,
        before,
        resets_first,
    )
    # While it is silent, nobody can tell whether it was reset.
    saved = [len(each["setup"]["instances"]) for each in fast_node.journal()["stranded"].values()]
    assert saved == ([] if resets_first else [2])


def test_a_wrapper_that_times_out_takes_its_children_along(fast_node):
    smi = fast_node.smi(f"sleep 100 & echo $! > {fast_node.folder}/child; wait")
    assert fast_node.run("reset", 0, "--yes", GPUWARDEN_RESET_TIMEOUT="1s", **smi).returncode == 1
    wait_for(lambda: not is_running(int((fast_node.folder / "child").read_text())))


def test_undoing_a_layout_spares_a_slice_that_was_allocated_since(fast_node):
    fast_node.variables["GPUWARDEN_HPC_JOB_MAPPING_DIR"] = jobs = fast_node.folder / "jobs"
    jobs.mkdir()
    fast_node.die_after(5, "mig", "apply", 0, "4g.40gb")
    write(jobs / f"0.{fast_node.gpu()['slices'][0]['gi']}", "17.pbs\n")
    done = fast_node.run("mig", "apply", 1, "7g.80gb")
    assert (fast_node.layout(), fast_node.journal()["repair"]) == ("4g.40gb@0", None)
    assert "GPU 0 keeps 4g.40gb@0, since" in done.stdout


def test_a_layout_whose_owners_are_unknown_is_saved_and_holds_up_no_other_gpu(fast_node):
    fast_node.die_after(5, "mig", "apply", 0, "4g.40gb")
    done = fast_node.run("mig", "apply", 1, "7g.80gb", GPUWARDEN_DEVICES=fast_node.gpu(1)["uuid"])
    assert (done.returncode, fast_node.layout()) == (0, "4g.40gb@0")
    assert "which the next reset puts back" in done.stdout


def test_what_a_stop_hook_leaves_running_holds_up_no_recovery(faulty):
    linger = f'[ "$1" = start ] || {{ sleep 100 & echo $! > {faulty.folder}/child; }}'
    faulty.script(faulty.hooks / "nvtop", f"{faulty.hook_body}\n{linger}")
    try:
        faulty.begin("reset", 0, "--yes", **faulty.smi("kill -9 $PPID; exit 1")).wait(TIMEOUT)
        recovered(faulty)
        assert faulty.setup() == faulty.before
    finally:
        os.kill(int((faulty.folder / "child").read_text()), signal.SIGKILL)


def test_after_a_kill_the_start_hook_waits_for_the_stop_hook(faulty):
    gate = faulty.folder / "go"
    wait = f'[ "$1" = start ] || until [ -e {gate} ]; do touch {gate}.not; sleep 0.1; done'
    faulty.script(faulty.hooks / "nvtop", f"{wait}\n{faulty.hook_body}")
    command = faulty.begin("reset", 0, "--yes")
    try:
        wait_for(gate.with_suffix(".not").exists)
        command.kill()
        command.wait()
        done = faulty.run("reset", 0, "--yes")
        assert (done.returncode, faulty.hook_calls) == (1, [])
    finally:
        gate.touch()
    recovered(faulty)
    assert faulty.hook_calls == ["stop", "start"]


def test_a_new_layout_replaces_the_saved_one(fast_node):
    fails = fast_node.smi(
        after=f"{COMMAND} sim fault 0 fail=nvmlDeviceCreateGpuInstanceWithPlacement"
    )
    assert "stays fenced" in fast_node.run("reset", 0, "--yes", **fails).stderr
    fast_node.machine.fault("0", "none")
    assert fast_node.run("mig", "apply", 0, "7g.80gb").returncode == 0
    assert fast_node.run("reset", 0, "--yes").returncode == 0
    assert fast_node.layout() == "7g.80gb@0"


def test_a_fence_is_lifted_without_an_agent(fast_node):
    fast_node.run("reset", 0, "--yes", **fast_node.smi(after=f"{COMMAND} sim fault 0 recovery=1"))
    assert fast_node.journal()["stranded"]
    assert "its fence" in fast_node.run("health", "clear", 0).stdout
    assert not fast_node.journal()["stranded"]


def test_persistence_is_turned_off_although_another_call_stalls(fast_node):
    before = fast_node.setup()
    # Only the repair must make the call that stalls, or the GPU would hang after its reset too.
    fast_node.serve(GPUWARDEN_HOST_OWNERS="false")
    wait_for(lambda: "3g.40gb" in fast_node.run("mig", "show", 0).stdout)
    fast_node.machine.fault("0", "stall=nvmlDeviceGetComputeRunningProcesses_v3")
    assert (fast_node.run("reset", 0, "--yes").returncode, fast_node.setup()) == (0, before)


def test_a_pending_mode_outlives_an_nvidia_smi_that_is_killed_after_its_work(fast_node):
    fast_node.machine.create("a100")
    client = fast_node.client("nvtop")
    assert "is now pending" in fast_node.run("mig", "apply", 0, "3g.20gb").stderr
    client.kill()
    client.wait()
    assert fast_node.run("reset", 0, "--yes", **fast_node.smi(after="kill -9 $$")).returncode == 1
    assert fast_node.gpu()["mig"]
