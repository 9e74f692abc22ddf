"""What happens between a reset's stages, or before its recovery, changes what it does."""

import os
import signal

import pytest

from gpuwarden.driver.process import ChangeWorker
from gpuwarden.model import operations as op
from gpuwarden.model.control import ResetRequest
from rigs.agent import COMMAND, wait_for
from rigs.health import issues
from rigs.slurm import write


def die_in_stage_4(node):
    """Kill a reset once it has destroyed the slices."""
    for effects in range(4, 10):
        node.die_after(effects, "reset", 0, "--yes")
        if not node.layout():
            assert node.journal()["repair"]["step"] == "release"
            return
    raise AssertionError("the slices were never destroyed")


@pytest.mark.parametrize("is_used", [True, False])
def test_recovery_spares_a_slice_that_a_job_has_got_since_and_a_newer_limit(fast_node, is_used):
    before = fast_node.layout()
    die_in_stage_4(fast_node)
    fast_node.machine.add_slice("0", "7g.80gb", 0)
    fast_node.machine.configure("0", watts=400)
    if is_used:
        fast_node.machine.load("0:0", 0.5, pid=4_000_002)
    limit = fast_node.gpu()["power_limit"]
    agent = fast_node.serve()
    wait_for(lambda: fast_node.journal()["repair"] is None, lambda: agent.log)
    assert fast_node.layout() == ("7g.80gb@0" if is_used else before)
    assert (fast_node.gpu()["power_limit"], fast_node.journal()["stranded"]) == (limit, {})


@pytest.mark.parametrize("operation", [op.CreateInstance, op.CreatePart, op.SetPowerLimit])
def test_one_death_of_the_worker_in_stage_6_strands_nothing(fast_node, monkeypatch, operation):
    before, do, deaths = fast_node.setup(), ChangeWorker.do, []

    async def dying(self, asked):
        if isinstance(asked, operation) and not deaths:
            deaths.append(asked)
            os.kill(self._worker.pid, signal.SIGKILL)
        return await do(self, asked)

    monkeypatch.setattr(ChangeWorker, "do", dying)
    fast_node.serve()
    assert fast_node.ask(ResetRequest(("0",))).reply().succeeded
    assert (len(deaths), fast_node.setup()) == (1, before)


def test_a_job_that_starts_while_a_hook_runs_stops_the_reset(fast_node):
    (jobs := fast_node.folder / "jobs").mkdir()
    assert fast_node.run("mig", "clear", 0, "--mode", "off").returncode == 0
    fast_node.hook("nvtop", fast_node.client("nvtop"), f"echo 17 > {jobs}/0")
    fast_node.serve("--hpc-job-mapping-dir", jobs)
    reply = fast_node.ask(ResetRequest(("0",))).reply()
    assert ("job 17" in reply.message, fast_node.gpu()["resets"]) == (True, 0)
    assert fast_node.hook_calls == ["stop", "start"]


def test_a_scheduler_that_fails_after_the_wait_is_not_taken_for_new_work(fast_node):
    (jobs := fast_node.folder / "jobs").mkdir()
    assert fast_node.run("mig", "clear", 0, "--mode", "off").returncode == 0
    mps = "nvidia-cuda-mps"
    fast_node.hook(mps, fast_node.client(mps), f"[ $1 = start ] || (rmdir {jobs}; touch {jobs})")
    fast_node.serve("--hpc-job-mapping-dir", jobs)
    message = fast_node.ask(ResetRequest(("0",))).reply().message
    assert "cannot tell who holds it" in message
    assert ("despite the fence" in message, fast_node.gpu()["resets"]) == (False, 0)


def test_a_graver_xid_during_the_reset_itself_keeps_its_verdict(fast_node):
    fast_node.variables |= fast_node.smi(before=f"{COMMAND} sim fault 0 logged-xid=64")
    agent = fast_node.serve()
    fast_node.ask(ResetRequest(("0",))).reply()
    scrape = agent.until(lambda found: not found.find("gpuwarden_repair_step"))
    assert issues(scrape, gpu=0, gi=None) == [("xid_64", "replace")]


def test_the_hook_of_a_pod_runs_after_the_fence_that_may_keep_it_out(fast_node):
    root, calls = fast_node.folder / "host", fast_node.folder / "calls"
    uid = "11111111-2222-3333-4444-555555555555"
    for pid, name, cgroup in (
        (7, "nvtop", "/x.service"),
        (8, "nv-hostengine", f"/kubepods/pod{uid}"),
    ):
        write(root / f"proc/{pid}/comm", f"{name}\n")
        write(root / f"proc/{pid}/cgroup", f"0::{cgroup}\n")
        (root / f"proc/{pid}/fd").mkdir()
        (root / f"proc/{pid}/fd/3").symlink_to(f"/dev/nvidia{fast_node.gpu()['minor']}")
        fast_node.script(
            fast_node.hooks / name, f"echo $1-{pid} >> {calls}; rm -rf {root}/proc/{pid}"
        )
    fence = fast_node.script(fast_node.folder / "fence", f"echo $1 >> {calls}")
    fast_node.variables["GPUWARDEN_VERIFY_COMMAND"] = fast_node.script(
        fast_node.folder / "verify", f"echo verify >> {calls}"
    )
    done = fast_node.run(
        "reset", 0, "--yes", GPUWARDEN_HOST_ROOT=root, GPUWARDEN_FENCE_COMMAND=fence
    )
    assert done.returncode == 0, done.stderr
    assert fast_node.hook_calls[-4:] == ["start-7", "verify", "lift", "start-8"]
