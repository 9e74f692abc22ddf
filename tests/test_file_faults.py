"""Files that stall, or cannot be opened for a while."""

import asyncio
import gc
import stat
import tempfile
import threading
import weakref
from pathlib import Path

import pytest

from gpuwarden.base.threads import SerialIO
from rigs.agent import COMMAND, TIMEOUT, until, wait_for
from rigs.fork_server import NEW_INTERPRETER
from rigs.health import healthy, issues, xids
from rigs.plugin_host import PluginHost

UP = "gpuwarden_source_up"


def serving(repair_node, faults, *args, **variables):
    return repair_node.serve(*args, command=(*faults.command, "serve"), **variables)


def fail_to_restore(repair_node):
    """Reset GPU 0 so that its layout cannot be restored, and it stays fenced."""
    repair_node.machine.fault("0", "fail=nvmlDeviceCreateGpuInstanceWithPlacement")
    assert "stays fenced" in repair_node.run("reset", 0, "--yes").stderr


def is_fenced(scrape):
    return bool(scrape.find("gpuwarden_device_fenced", gpu=0))


@pytest.mark.parametrize(
    "name", ["gpus.json.new", "gpus.json", "health.simulated.json.new", ".sock"]
)
def test_a_stalled_file_stops_neither_scrapes_nor_the_end(serve, machine, faults, name):
    machine.create("h100")
    faults.set("stall", name)
    agent = serve(command=(*faults.command, "serve"))
    wait_for(lambda: faults.has_occurred("stall"))
    machine.load("0", 1)
    agent.until(lambda scrape: scrape.activity(gpu=0) == 1)
    if name.startswith("health"):
        agent.until(lambda scrape: scrape.value(UP, source="health_file") == 0)
        assert "no answer within 5 s" in agent.log
    assert agent.stop() == 0


def test_a_stalled_journal_ends_the_reset_and_the_gpus_are_read_again(repair_node, faults):
    before = repair_node.setup()
    smi = repair_node.smi(after=f"ln -s repair.simulated.json.new {faults.folder}/stall")
    agent = serving(repair_node, faults, **smi)
    reset = repair_node.begin("reset", 0, "--yes")
    assert reset.wait(TIMEOUT) == 0
    assert (repair_node.setup(), repair_node.gpu()["resets"]) == (before, 1)
    agent.until(lambda scrape: scrape.up(0) and scrape.up(1))
    done = repair_node.run("reset", 0, "--yes")
    assert (done.returncode, "no answer within 10 s" in done.stderr) == (2, True)
    faults.end("stall")
    # The late write, which tells of a repair under way, must not be the last.
    wait_for(lambda: repair_node.run("reset", 0, "--dry-run").returncode == 0)
    assert repair_node.journal()["repair"] is None


def test_a_hook_on_a_dead_mount_stops_no_scrape(repair_node, faults):
    repair_node.hook("nvtop", repair_node.client("nvtop"))
    agent = serving(repair_node, faults)
    faults.set("stall", "hooks/nvtop")
    reset = repair_node.begin("reset", 0, "--yes")
    wait_for(lambda: faults.has_occurred("stall"))
    repair_node.machine.load("1:0", 1, pid=4_000_001)
    agent.until(lambda scrape: scrape.activity(gpu=1) == 1)
    faults.end("stall")
    assert reset.wait(TIMEOUT) == 0


def test_a_stalled_cgroup_file_stops_no_reading(repair_node, faults, kubelet_pods):
    agent = serving(repair_node, faults, "--kubelet-socket", kubelet_pods.socket)
    faults.set("stall", "4000001/cgroup")
    wait_for(lambda: faults.has_occurred("stall"))
    repair_node.machine.load("1:0", 1, pid=4_000_001)
    agent.until(lambda scrape: scrape.activity(gpu=1) == 1)


def test_health_states_that_cannot_be_read_are_unknown_and_not_forgotten(repair_node, faults):
    saved = repair_node.folder / "state/health.simulated.json"
    first = repair_node.serve()
    first.until(lambda scrape: scrape.find("DCGM_FI_DEV_XID_ERRORS"))
    repair_node.machine.fault("0", "xid=64")
    first.until(issues)
    first.stop()
    faults.set("EMFILE", saved.name)
    agent = serving(repair_node, faults, "--auto-reset")
    scrape = agent.until(lambda scrape: scrape.activity(gpu=1))
    assert (scrape.value(UP, source="health_file"), healthy(scrape)) == (0, [])
    repair_node.machine.fault("0", "xid=62")
    assert issues(agent.until(issues), gi=None) == [("xid_62", "reset")]
    assert "Too many open files" in repair_node.run("health", "clear", 0).stderr
    faults.end("EMFILE")
    scrape = agent.until(lambda scrape: healthy(scrape, gi=None) == [0, 1])
    assert sorted(issues(scrape, gi=None)) == [("xid_62", "reset"), ("xid_64", "replace")]
    assert (xids(scrape, gi=None), repair_node.gpu()["resets"]) == ({62: 1, 64: 1}, 0)
    assert list(saved.parent.glob("*.damaged-*")) == []


def test_a_journal_that_cannot_be_read_keeps_its_fences(repair_node, faults):
    fail_to_restore(repair_node)
    faults.set("EMFILE", "repair.simulated.json")
    agent = serving(repair_node, faults)
    agent.until(lambda scrape: scrape.value(UP, source="repair") == 0)
    assert repair_node.run("health", "clear", 0).returncode == 2
    faults.end("EMFILE")
    agent.until(lambda scrape: is_fenced(scrape) and not scrape.find(UP, source="repair"))
    faults.set("EMFILE", "repair.simulated.json")
    assert "Too many open files" in repair_node.run("reset", 1, "--yes").stderr
    assert is_fenced(agent.scrape())
    assert list(repair_node.folder.glob("state/*.damaged-*")) == []


def test_the_plugin_offers_nothing_while_the_fences_are_unknown(repair_node, faults):
    fail_to_restore(repair_node)
    faults.set("EMFILE", "repair.simulated.json")

    async def scenario(host):
        async with host.running():
            options = ("--device-plugin", "--device-plugin-dir", host.folder)
            await asyncio.to_thread(serving, repair_node, faults, *options)
            await until(lambda: host.health)
            assert not any(map(host.usable, host.health))
            faults.end("EMFILE")
            await until(lambda: any(map(host.usable, host.health)))

    with tempfile.TemporaryDirectory() as folder:  # short enough for a socket's address
        asyncio.run(scenario(PluginHost(Path(folder))))


def test_a_journal_that_fell_behind_catches_up(repair_node, faults):
    smi = repair_node.smi(after=f"ln -s repair.simulated.json {faults.folder}/EMFILE")
    agent = serving(repair_node, faults, **smi)
    assert repair_node.run("reset", 0, "--yes").returncode == 0
    agent.until(lambda scrape: scrape.value(UP, source="repair") == 0)
    assert repair_node.journal()["repair"]["step"] == "reset"
    faults.end("EMFILE")
    agent.until(lambda scrape: not scrape.find(UP, source="repair"))
    assert repair_node.journal()["repair"] is None


def test_a_fence_can_be_lifted_after_a_try_that_could_not_be_saved(repair_node, faults):
    fail_to_restore(repair_node)
    agent = serving(repair_node, faults)
    faults.set("EMFILE", "repair.simulated.json.new")
    assert repair_node.run("health", "clear", 0).returncode == 2
    faults.end("EMFILE")
    assert "cleared its fence" in repair_node.run("health", "clear", 0).stdout
    agent.until(lambda scrape: not is_fenced(scrape))


def test_a_boot_id_that_cannot_be_read_is_no_reboot(repair_node, faults):
    fail_to_restore(repair_node)
    faults.set("EMFILE", "boot_id")
    threading.Thread(
        target=lambda: wait_for(lambda: faults.has_occurred("EMFILE")) and faults.end("EMFILE")
    ).start()
    agent = serving(repair_node, faults)
    assert repair_node.run("reset", 1, "--dry-run").returncode == 0
    assert (is_fenced(agent.scrape()), len(repair_node.journal()["stranded"])) == (True, 1)


def test_a_lock_that_cannot_be_probed_may_be_another_repairs(repair_node, faults):
    go = repair_node.folder / "go"
    reset = repair_node.begin(
        "reset", 0, "--yes", **repair_node.smi(before=f"until [ -e {go} ]; do sleep 0.1; done")
    )
    wait_for(lambda: (repair_node.journal().get("repair") or {}).get("step") == "reset")
    faults.set("EMFILE", "repair.simulated.json.lock")
    agent = serving(repair_node, faults)
    assert agent.children() == []
    faults.end("EMFILE")
    go.touch()
    assert reset.wait(TIMEOUT) == 0
    agent.until(lambda scrape: scrape.up(0))


def test_a_change_that_could_not_be_read_is_read_again(repair_node, faults):
    (counters := repair_node.folder / "counters.csv").write_text("DCGM_FI_DEV_GPU_TEMP, gauge\n")
    agent = serving(repair_node, faults, "--counters", counters)
    faults.set("EMFILE", counters.name)
    counters.write_text("DCGM_FI_DEV_POWER_USAGE, gauge\n")
    wait_for(lambda: "stay as they were" in agent.log)
    faults.end("EMFILE")
    agent.until(lambda scrape: scrape.find("DCGM_FI_DEV_POWER_USAGE"))


def test_failing_calls_keep_no_earlier_ones_alive():
    class Content:
        def write(self):
            raise OSError("full")

    async def scenario():
        io, seen = SerialIO(TIMEOUT), []
        for _ in range(20):
            seen.append(weakref.ref(content := Content()))
            with pytest.raises(OSError, match="full"):
                await io.run(content.write)
        gc.collect()
        return sum(each() is not None for each in seen)

    assert asyncio.run(scenario()) <= 3


def test_a_lax_umask_lets_nobody_else_write(repair_node):
    state = repair_node.folder / "var/state"
    repair_node.variables["GPUWARDEN_STATE_DIR"] = state
    command = ("sh", "-c", 'umask 0; exec "$0" "$@"', COMMAND)
    assert repair_node.begin("reset", 0, "--yes", command=command).wait(TIMEOUT) == 0
    paths = [state.parent, *state.parent.rglob("*")]
    assert {"gpus.json", "health.simulated.json", "repair.simulated.json"} < {e.name for e in paths}
    assert [each for each in paths if stat.S_IMODE(each.stat().st_mode) & 0o022] == []


def test_the_event_loop_opens_no_file_that_could_block(repair_node, faults):
    repair_node.hook("nvtop", repair_node.client("nvtop"))
    (jobs := repair_node.folder / "jobs").mkdir()
    # A late import on the loop opens files too, and a forked agent would have none to do.
    command = (*NEW_INTERPRETER, *faults.command, "serve")
    agent = repair_node.serve("--hpc-job-mapping-dir", jobs, command=command)
    for command in (["status"], ["doctor"], ["reset", 0, "--yes"], ["mig", "apply", 0, "7g.80gb"]):
        assert repair_node.run(*command).returncode in (0, 1)
    assert (repair_node.gpu()["resets"], agent.status("/"), agent.stop()) == (1, 200, 0)
    never_block = {"/dev/null", "/proc/sys/kernel/random/boot_id", "/proc/self/status"}
    never_block.add(f"{repair_node.machine.folder}/dev/kmsg")  # opened with O_NONBLOCK
    assert set(map(str, faults.touched_on_the_loop())) - never_block - {"/proc/1/cgroup"} == set()
