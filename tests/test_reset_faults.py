"""A failure, or a kill, at every step of a repair."""

import json
import os
import signal
from pathlib import Path

import pytest

from rigs.agent import COMMAND, TIMEOUT, is_running, make_unkillable, wait_for
from rigs.health import healthy, issues
from rigs.slurm import write

# Of a reset of the workshop's GPU with one hook: journal entries, changes and programs.
RESET_EFFECTS = 20
APPLY_EFFECTS = 6


@pytest.fixture
def sick(repair_node):
    """The target has a verdict. Afterwards, the bystander must be untouched."""
    repair_node.before, bystander = repair_node.setup(), repair_node.gpu(1)
    repair_node.root = repair_node.folder / "host"
    write(repair_node.root / "dev/kmsg", "4,1,1,-;NVRM: Xid (PCI:0000:1a:00): 119, timeout\n")
    write(repair_node.root / "proc/sys/kernel/random/boot_id", "first\n")
    # The one client is a trace in these files, which its hook removes.
    write(repair_node.root / "proc/7/comm", "nvtop\n")
    (repair_node.root / "proc/7/fd").mkdir()
    (repair_node.root / "proc/7/fd/3").symlink_to(f"/dev/nvidia{repair_node.gpu()['minor']}")
    repair_node.hook_body = (
        f'echo "$1" >> {repair_node.folder}/calls; rm -f {repair_node.root}/proc/7/fd/3'
    )
    repair_node.script(repair_node.hooks / "nvtop", repair_node.hook_body)
    repair_node.variables["GPUWARDEN_HOST_ROOT"] = repair_node.root
    yield repair_node
    assert repair_node.gpu(1) == bystander


def settled(repair_node):
    """The next agent's page, once it has tied up what was left."""
    agent = repair_node.serve()
    wait_for(lambda: not repair_node.journal().get("repair"), lambda: agent.log)
    agent.until(lambda scrape: not scrape.find("gpuwarden_repair_step") and scrape.up(1))
    return agent


@pytest.mark.parametrize("effects", range(1, RESET_EFFECTS + 2))
def test_after_a_kill_the_next_start_finishes_or_undoes_a_reset(sick, effects):
    status = sick.die_after(effects, "reset", 0, "--yes")
    assert status == (-signal.SIGKILL if effects <= RESET_EFFECTS else 0)
    resets, repair = sick.gpu()["resets"], sick.journal()["repair"]
    is_proven = bool(repair["reset_at"]) if repair else True
    scrape = settled(sick).scrape()
    assert (sick.setup(), sick.gpu()["resets"]) == (sick.before, resets)
    assert healthy(scrape, gpu=0, gi=None) == [is_proven]
    assert scrape.find("gpuwarden_device_fenced") == []
    assert sick.hook_calls[-1:] in ([], ["start"])


@pytest.mark.parametrize("effects", range(1, APPLY_EFFECTS + 2))
def test_after_a_kill_a_layout_is_the_old_one_or_the_new_one(sick, effects):
    status = sick.die_after(effects, "mig", "apply", 0, "4g.40gb")
    settled(sick)
    assert status == -signal.SIGKILL
    if effects < APPLY_EFFECTS:
        assert sick.setup() == sick.before
    else:
        assert sick.layout() == "4g.40gb@0"


def test_the_next_agent_keeps_off_while_an_orphaned_nvidia_smi_runs(sick):
    gate = sick.folder / "gate"
    smi = sick.smi(f"touch {gate}.in; for _ in $(seq 2000); do [ -e {gate} ] || sleep 0.02; done")
    agent = sick.serve(**smi)
    command = sick.begin("reset", 0, "--yes")
    wait_for(gate.with_suffix(".in").exists)
    agent.process.kill()
    assert command.wait(TIMEOUT) == 2
    assert "another repair is running" in sick.run("mig", "show").stderr
    agent = sick.serve()
    assert (agent.children(), agent.scrape().up(1)) == ([], 0)
    gate.touch()
    agent.until(lambda scrape: scrape.value("gpuwarden_resets_total", result="interrupted"))
    assert (sick.setup(), sick.gpu()["resets"]) == (sick.before, 1)


def test_after_a_reboot_nothing_is_reset_and_the_log_has_the_layout(sick):
    sick.die_after(8, "reset", 0, "--yes")
    write(sick.root / "proc/sys/kernel/random/boot_id", "second\n")
    before = sick.gpu()
    agent = settled(sick)
    assert sick.gpu() == before
    layout = agent.log.partition("gpuwarden mig apply ")[2].split()[:2]
    assert sick.run("mig", "apply", *layout).returncode == 0
    assert sick.setup()[0] == sick.before[0]


def test_the_first_version_of_the_journal_opens_whole(sick):
    saved = json.loads((Path(__file__).parent / "stored/repair-1.json").read_text())
    saved["boot_id"] = f"first {sick.machine.folder}"
    write(sick.folder / "state/repair.simulated.json", json.dumps(saved))
    write(sick.root / "dev/kmsg", "")
    sick.machine.reset("0")
    settled(sick).until(lambda scrape: scrape.value("gpuwarden_resets_total", result="success"))
    assert (sick.setup(), sick.hook_calls) == (sick.before, ["start"])
    assert sick.journal()["attempts"] == saved["attempts"] != {}


def test_a_damaged_journal_is_set_aside(sick):
    write(sick.folder / "state/repair.simulated.json", '{"version": 1, "repair": {')
    assert "is damaged" in sick.serve().log
    assert sick.run("reset", 0, "--yes").returncode == 0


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
def test_a_failure_before_the_reset_is_proven_undoes_all_and_keeps_the_verdict(
    sick, failure, words, resets
):
    variables = {}
    if failure == "journal":
        (sick.folder / "state/repair.simulated.json.new").mkdir(parents=True)
    elif failure == "stop hook":
        sick.script(sick.hooks / "nvtop", f'{sick.hook_body}; [ "$1" = start ] || exit 3')
    elif failure == "unseen client":
        sick.client("hidden")
    elif failure == "smi hangs":
        variables = sick.smi("exec sleep 60") | {"GPUWARDEN_RESET_TIMEOUT": "1s"}
    elif failure == "smi dies":
        variables = sick.smi(after="kill -9 $$")
    else:
        sick.machine.fault("0", failure)
    agent = sick.serve(**variables)
    done = sick.run("reset", 0, "--yes")
    assert (done.returncode, words in done.stderr) == (1, True), done.stderr
    assert (sick.setup(), sick.gpu()["resets"]) == (sick.before, resets)
    scrape = agent.until(lambda found: found.up(1) and not found.find("gpuwarden_device_fenced"))
    assert issues(scrape, gi=None) == [("xid_119", "reset")]
    assert sick.hook_calls in ([], ["stop", "start"])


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
def test_a_passing_failure_of_the_driver_is_got_over(sick, fault):
    sick.machine.fault("0", fault)
    done = sick.run("reset", 0, "--yes")
    assert (done.returncode, sick.setup(), sick.gpu()["resets"]) == (0, sick.before, 1), done.stderr


def test_a_start_hook_that_fails_is_reported_and_costs_the_gpu_nothing(sick):
    sick.script(sick.hooks / "nvtop", f'{sick.hook_body}; [ "$1" = stop ]')
    done = sick.run("reset", 0, "--yes")
    assert (done.returncode, "succeeded, but" in done.stderr) == (1, True)
    assert sick.setup() == sick.before


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("fail=nvmlDeviceCreateGpuInstanceWithPlacement", "cannot create 1g.10gb@2"),
        ("recovery=1", "still asks for recovery action 1"),
        ("lost", "GPU is lost"),
        ("stall=nvmlDeviceSetPersistenceMode", "XID 48 since the reset"),
    ],
)
def test_a_gpu_that_fails_verification_stays_fenced_until_it_is_whole(sick, fault, words):
    command = sick.begin("reset", 0, "--yes", **sick.smi(after=f"{COMMAND} sim fault 0 {fault}"))
    assert any("6/7" in line for line in command.stdout)
    if fault.startswith("stall"):
        with (sick.root / "dev/kmsg").open("a") as log:
            log.write("4,2,1,-;NVRM: Xid (PCI:0000:1a:00): 48, again\n")
        sick.machine.fault("0", "none")
    said = command.stdout.read()
    assert (command.wait(TIMEOUT), words in said) == (1, True), said
    assert "'gpuwarden health clear 0' lifts the fence" in said
    assert sick.hook_calls == ["stop", "start"]

    sick.machine.fault("0", "none")
    agent = settled(sick)
    scrape = agent.until(lambda found: found.up(0))
    assert (scrape.value("gpuwarden_device_fenced", gi=None), healthy(scrape, gpu=0)[0]) == (1, 0)
    if fault.startswith("stall"):
        assert "its fence" in sick.run("health", "clear", 0).stdout
    else:
        assert sick.run("reset", 0, "--yes").returncode == 0
    assert sick.setup() == sick.before
    agent.until(lambda found: not found.find("gpuwarden_device_fenced"))


def test_a_worker_that_cannot_be_killed_means_a_reboot(sick):
    agent = sick.serve("--reset-timeout", "1s")
    (worker,) = agent.children()
    make_unkillable(worker)
    try:
        for _ in range(2):
            done = sick.run("reset", 0, "--yes")
            assert (done.returncode, "reboot needed" in done.stderr) == (1, True)
    finally:
        os.waitpid(worker, 0)
    assert (sick.setup(), sick.gpu()["resets"], sick.hook_calls) == (
        sick.before,
        0,
        ["stop", "start"],
    )


def test_a_repair_is_whole_although_the_journal_is_of_an_earlier_boot(sick):
    assert sick.run("reset", 0, "--yes").returncode == 0
    write(sick.root / "proc/sys/kernel/random/boot_id", "second\n")
    done = sick.run("reset", 0, "--yes")
    assert (done.returncode, sick.setup(), sick.gpu()["resets"]) == (0, sick.before, 2)
    assert "7/7" in done.stdout


@pytest.mark.parametrize("resets_first", [True, False])
def test_a_hung_gpu_keeps_its_layout_when_nvidia_smi_fails(repair_node, resets_first):
    before = repair_node.setup()
    agent = repair_node.serve(
        **repair_node.smi(**{"after" if resets_first else "before": "exit 255"})
    )
    wait_for(lambda: "3g.40gb" in repair_node.run("mig", "show", 0).stdout)
    repair_node.machine.fault("0", "hang")
    agent.until(lambda scrape: not scrape.up(0))
    done = repair_node.run("reset", 0, "--yes")
    assert (done.returncode, repair_node.setup(), repair_node.gpu()["resets"]) == (
        1,
        before,
        resets_first,
    )
    # While it is silent, nobody can tell whether it was reset.
    owed = [len(each["setup"]["instances"]) for each in repair_node.journal()["stranded"].values()]
    assert owed == ([] if resets_first else [2])


def test_a_wrapper_that_times_out_takes_its_children_along(repair_node):
    smi = repair_node.smi(f"sleep 100 & echo $! > {repair_node.folder}/child; wait")
    assert repair_node.run("reset", 0, "--yes", GPUWARDEN_RESET_TIMEOUT="1s", **smi).returncode == 1
    wait_for(lambda: not is_running(int((repair_node.folder / "child").read_text())))


def test_undoing_a_layout_spares_a_slice_that_was_handed_out_since(repair_node):
    repair_node.variables["GPUWARDEN_HPC_JOB_MAPPING_DIR"] = jobs = repair_node.folder / "jobs"
    jobs.mkdir()
    repair_node.die_after(5, "mig", "apply", 0, "4g.40gb")
    write(jobs / f"0.{repair_node.gpu()['slices'][0]['gi']}", "17.pbs\n")
    done = repair_node.run("mig", "apply", 1, "7g.80gb")
    assert (repair_node.layout(), repair_node.journal()["repair"]) == ("4g.40gb@0", None)
    assert "GPU 0 keeps 4g.40gb@0, since" in done.stdout


def test_a_layout_whose_owners_are_unknown_is_owed_and_holds_up_no_other_gpu(repair_node):
    repair_node.die_after(5, "mig", "apply", 0, "4g.40gb")
    done = repair_node.run(
        "mig", "apply", 1, "7g.80gb", GPUWARDEN_DEVICES=repair_node.gpu(1)["uuid"]
    )
    assert (done.returncode, repair_node.layout()) == (0, "4g.40gb@0")
    assert "which the next reset puts back" in done.stdout


def test_what_a_stop_hook_leaves_running_holds_up_no_recovery(sick):
    linger = f'[ "$1" = start ] || {{ sleep 100 & echo $! > {sick.folder}/child; }}'
    sick.script(sick.hooks / "nvtop", f"{sick.hook_body}\n{linger}")
    try:
        sick.begin("reset", 0, "--yes", **sick.smi("kill -9 $PPID; exit 1")).wait(TIMEOUT)
        settled(sick)
        assert sick.setup() == sick.before
    finally:
        os.kill(int((sick.folder / "child").read_text()), signal.SIGKILL)


def test_after_a_kill_the_start_hook_waits_for_the_stop_hook(sick):
    gate = sick.folder / "go"
    wait = f'[ "$1" = start ] || until [ -e {gate} ]; do touch {gate}.not; sleep 0.1; done'
    sick.script(sick.hooks / "nvtop", f"{wait}\n{sick.hook_body}")
    command = sick.begin("reset", 0, "--yes")
    try:
        wait_for(gate.with_suffix(".not").exists)
        command.kill()
        command.wait()
        done = sick.run("reset", 0, "--yes")
        assert (done.returncode, sick.hook_calls) == (1, [])
    finally:
        gate.touch()
    settled(sick)
    assert sick.hook_calls == ["stop", "start"]


def test_a_new_layout_replaces_the_one_that_is_owed(repair_node):
    fails = repair_node.smi(
        after=f"{COMMAND} sim fault 0 fail=nvmlDeviceCreateGpuInstanceWithPlacement"
    )
    assert "stays fenced" in repair_node.run("reset", 0, "--yes", **fails).stderr
    repair_node.machine.fault("0", "none")
    assert repair_node.run("mig", "apply", 0, "7g.80gb").returncode == 0
    assert repair_node.run("reset", 0, "--yes").returncode == 0
    assert repair_node.layout() == "7g.80gb@0"


def test_a_fence_is_lifted_without_an_agent(repair_node):
    repair_node.run(
        "reset", 0, "--yes", **repair_node.smi(after=f"{COMMAND} sim fault 0 recovery=1")
    )
    assert repair_node.journal()["stranded"]
    assert "its fence" in repair_node.run("health", "clear", 0).stdout
    assert not repair_node.journal()["stranded"]


def test_persistence_is_turned_off_although_another_call_stalls(repair_node):
    before = repair_node.setup()
    repair_node.serve()
    wait_for(lambda: "3g.40gb" in repair_node.run("mig", "show", 0).stdout)
    repair_node.machine.fault("0", "stall=nvmlDeviceGetComputeRunningProcesses_v3")
    assert (repair_node.run("reset", 0, "--yes").returncode, repair_node.setup()) == (0, before)


def test_a_pending_mode_outlives_an_nvidia_smi_that_is_killed_after_its_work(repair_node):
    repair_node.machine.create("a100")
    client = repair_node.client("nvtop")
    assert "is now pending" in repair_node.run("mig", "apply", 0, "3g.20gb").stderr
    client.kill()
    client.wait()
    assert (
        repair_node.run("reset", 0, "--yes", **repair_node.smi(after="kill -9 $$")).returncode == 1
    )
    assert repair_node.gpu()["mig"]
