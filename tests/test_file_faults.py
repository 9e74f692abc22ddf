"""Files that stall, or cannot be opened for a while."""

import stat

import pytest

from rigs.agent import COMMAND, PATIENCE, wait_for
from rigs.health import healthy, issues, xids

UP = "gpuwarden_source_up"


def serving(shop, faults, *args, **variables):
    return shop.serve(*args, command=(*faults.command, "serve"), **variables)


@pytest.mark.parametrize(
    "name", ["gpus.json.new", "gpus.json", "health.simulated.json.new", ".sock"]
)
def test_a_stalled_file_stops_neither_scrapes_nor_the_end(serve, machine, faults, name):
    machine.create("h100")
    faults.set("stall", name)
    agent = serve(command=(*faults.command, "serve"))
    wait_for(lambda: faults.has_struck("stall"))
    machine.load("0", 1)
    agent.until(lambda scrape: scrape.activity(gpu=0) == 1)
    if name.startswith("health"):
        agent.until(lambda scrape: scrape.value(UP, source="health_file") == 0)
        assert "no answer within 5 s" in agent.log
    assert agent.stop() == 0


def test_a_stalled_journal_ends_the_reset_and_the_gpus_are_read_again(shop, faults):
    before = shop.setup()
    smi = shop.smi(after=f"ln -s repair.simulated.json.new {faults.folder}/stall")
    agent = serving(shop, faults, **smi)
    reset = shop.begin("reset", 0, "--yes")
    assert reset.wait(PATIENCE) == 0
    assert (shop.setup(), shop.gpu()["resets"]) == (before, 1)
    agent.until(lambda scrape: scrape.up(0) and scrape.up(1))
    done = shop.run("reset", 0, "--yes")
    assert (done.returncode, "no answer within 10 s" in done.stderr) == (2, True)
    faults.end("stall")
    # The late write, which tells of a repair under way, must not be the last.
    wait_for(lambda: shop.run("reset", 0, "--dry-run").returncode == 0)
    assert shop.journal()["repair"] is None


def test_a_hook_on_a_dead_mount_stops_no_scrape(shop, faults):
    shop.hook("nvtop", shop.client("nvtop"))
    agent = serving(shop, faults)
    faults.set("stall", "hooks/nvtop")
    reset = shop.begin("reset", 0, "--yes")
    wait_for(lambda: faults.has_struck("stall"))
    shop.machine.load("1:0", 1, pid=4_000_001)
    agent.until(lambda scrape: scrape.activity(gpu=1) == 1)
    faults.end("stall")
    assert reset.wait(PATIENCE) == 0


def test_a_stalled_cgroup_file_stops_no_reading(shop, faults, kubelet_pods):
    agent = serving(shop, faults, "--kubelet-socket", kubelet_pods.socket)
    faults.set("stall", "4000001/cgroup")
    wait_for(lambda: faults.has_struck("stall"))
    shop.machine.load("1:0", 1, pid=4_000_001)
    agent.until(lambda scrape: scrape.activity(gpu=1) == 1)


def test_verdicts_that_cannot_be_read_are_unknown_and_not_forgotten(shop, faults):
    saved = shop.folder / "state/health.simulated.json"
    first = shop.serve()
    first.until(lambda scrape: scrape.find("DCGM_FI_DEV_XID_ERRORS"))
    shop.machine.fault("0", "xid=64")
    first.until(issues)
    first.stop()
    faults.set("EMFILE", saved.name)
    agent = serving(shop, faults, "--auto-reset")
    scrape = agent.until(lambda scrape: scrape.activity(gpu=1))
    assert (scrape.value(UP, source="health_file"), healthy(scrape)) == (0, [])
    shop.machine.fault("0", "xid=62")
    assert issues(agent.until(issues), gi=None) == [("xid_62", "reset")]
    assert "Too many open files" in shop.run("health", "clear", 0).stderr
    faults.end("EMFILE")
    scrape = agent.until(lambda scrape: healthy(scrape, gi=None) == [0, 1])
    assert sorted(issues(scrape, gi=None)) == [("xid_62", "reset"), ("xid_64", "replace")]
    assert (xids(scrape, gi=None), shop.gpu()["resets"]) == ({62: 1, 64: 1}, 0)
    assert list(saved.parent.glob("*.damaged-*")) == []


def test_a_journal_that_cannot_be_read_keeps_its_fences(shop, faults):
    def is_fenced(scrape):
        return bool(scrape.find("gpuwarden_device_fenced", gpu=0))

    shop.machine.fault("0", "fail=nvmlDeviceCreateGpuInstanceWithPlacement")
    assert "stays fenced" in shop.run("reset", 0, "--yes").stderr
    faults.set("EMFILE", "repair.simulated.json")
    agent = serving(shop, faults)
    agent.until(lambda scrape: scrape.value(UP, source="repair") == 0)
    faults.end("EMFILE")
    agent.until(lambda scrape: is_fenced(scrape) and not scrape.find(UP, source="repair"))
    faults.set("EMFILE", "repair.simulated.json")
    assert "Too many open files" in shop.run("reset", 1, "--yes").stderr
    assert is_fenced(agent.scrape())
    assert list(shop.folder.glob("state/*.damaged-*")) == []


def test_a_lax_umask_lets_nobody_else_write(shop):
    state = shop.folder / "var/state"
    shop.variables["GPUWARDEN_STATE_DIR"] = state
    command = ("sh", "-c", 'umask 0; exec "$0" "$@"', COMMAND)
    assert shop.begin("reset", 0, "--yes", command=command).wait(PATIENCE) == 0
    paths = [state.parent, *state.parent.rglob("*")]
    assert {"gpus.json", "health.simulated.json", "repair.simulated.json"} < {e.name for e in paths}
    assert [each for each in paths if stat.S_IMODE(each.stat().st_mode) & 0o022] == []


def test_the_event_loop_opens_no_file_that_could_block(shop, faults):
    shop.hook("nvtop", shop.client("nvtop"))
    (jobs := shop.folder / "jobs").mkdir()
    agent = serving(shop, faults, "--hpc-job-mapping-dir", jobs)
    for command in (["status"], ["doctor"], ["reset", 0, "--yes"], ["mig", "apply", 0, "7g.80gb"]):
        assert shop.run(*command).returncode in (0, 1)
    assert (shop.gpu()["resets"], agent.status("/"), agent.stop()) == (1, 200, 0)
    never_block = {"/dev/null", "/proc/sys/kernel/random/boot_id", "/proc/self/status"}
    assert set(map(str, faults.touched_on_the_loop())) - never_block - {"/proc/1/cgroup"} == set()
