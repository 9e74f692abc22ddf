"""`serve --demo`: its faults and repairs, and that they reach nothing real."""

import math
import os
import re
import sys
from pathlib import Path

import pytest

from gpuwarden.sim.demo_scheduler import FAULT_PERIOD, FIRST_FAULT, POD_ENDS_AFTER, DemoScheduler
from rigs.agent import run

OWNER, QUARANTINED = "gpuwarden_owner_info", "gpuwarden_device_quarantined"
# The rig's own settings would count as options.
AS_MAKE_RUNS_IT = {f"GPUWARDEN_{e}": "" for e in ("SIM", "KUBELET_SOCKET", "SLURM", "HOST_ROOT")}
# The command, but the time of the demo's scheduler is the size of a file.
AT_THE_TESTS_PACE = """
import os
from gpuwarden.cli.main import main
from gpuwarden.sim.demo_scheduler import DemoScheduler

step = DemoScheduler.step
DemoScheduler.step = lambda self, _: step(self, os.path.getsize(os.environ["CLOCK"]))
main()
"""


def test_it_quarantines_a_broken_gpu_and_repairs_another(serve, tmp_path):
    (kubeconfig := tmp_path / "kubeconfig").write_text("this must not be read")
    (clock := tmp_path / "clock").touch()
    command = (sys.executable, "-c", AT_THE_TESTS_PACE, "serve")
    agent = serve("--demo", command=command, **AS_MAKE_RUNS_IT, KUBECONFIG=kubeconfig, CLOCK=clock)
    agent.until(lambda scrape: scrape.value("gpuwarden_owner_memory_bytes", pod="notebook-4-0"))
    scrape = agent.until(lambda scrape: len(scrape.find(OWNER, source="host", gpu=5)) == 2)
    assert scrape.value(OWNER, user="bob", container="3f9c2a71d4e8") == 1
    assert scrape.value(OWNER, user="alice", container=None) == 1
    first_pod = scrape.one(OWNER, gpu=6).labels["pod_uid"]

    os.truncate(clock, math.ceil(FIRST_FAULT))
    scrape = agent.until(
        lambda scrape: (
            scrape.find("gpuwarden_repair_step", gpu=6)
            and sorted(each.labels["gpu"] for each in scrape.find(QUARANTINED)) == ["6", "7"]
        )
    )
    assert scrape.value("gpuwarden_device_healthy", gpu=7) == 0
    assert scrape.value(OWNER, gpu=6, pod_uid=first_pod) == 1

    os.truncate(clock, math.ceil(FIRST_FAULT + POD_ENDS_AFTER))
    scrape = agent.until(
        lambda scrape: (
            scrape.value("gpuwarden_resets_total", result="success") == 1
            and any("pod_uid" in e.labels for e in scrape.find(OWNER, gpu=6, source="kubelet"))
            and not scrape.find(QUARANTINED, gpu=6)
        )
    )
    assert scrape.one(OWNER, gpu=6).labels["pod_uid"] not in ("", first_pod)
    assert scrape.value(QUARANTINED, gpu=7) == 1
    assert not scrape.find(OWNER, gpu=7)
    assert (
        "quarantined"
        in run("status", "--state-dir", tmp_path / "state", GPUWARDEN_SIM=tmp_path).stdout
    )
    folder = Path(re.search(r"GPUWARDEN_SIM=(\S+)", agent.log)[1])
    assert agent.stop() == 0
    assert not folder.exists()
    assert [each.name for each in (tmp_path / "state").iterdir()] == ["control.sock.lock"]
    assert "Traceback" not in agent.log
    assert str(kubeconfig) not in agent.log


@pytest.mark.parametrize("as_variable", [False, True])
def test_it_has_no_faults_when_an_option_could_pass_them_on(serve, tmp_path, as_variable):
    (fence := tmp_path / "fence").write_text('#!/bin/sh\necho "$1" >> "$0.calls"\n')
    fence.chmod(0o755)
    variables = {"GPUWARDEN_FENCE_COMMAND": fence} if as_variable else {}
    flags = () if as_variable else ("--fence-command", fence)
    agent = serve("--demo", *flags, **AS_MAKE_RUNS_IT, **variables)
    scrape = agent.until(lambda scrape: scrape.find(OWNER, gpu=4))
    assert {each.labels["gpu"] for each in scrape.find("gpuwarden_device_up")} == set("01234")
    assert "no faults or repairs, because of --fence-command" in agent.log


def test_the_failing_gpu_gets_a_pod_only_outside_its_fence_and_fails_again(machine):
    scheduler = DemoScheduler(machine)

    def after(now):
        scheduler.step(now)
        pods = {each["metadata"]["name"] for each in scheduler.pod_objects().values()}
        return bool(machine.describe()["gpus"][6]["faults"]), "training-6" in pods

    assert after(0) == (False, True)
    assert after(FIRST_FAULT) == (True, True)
    scheduler.fenced = {machine.describe()["gpus"][6]["uuid"]}
    assert after(ended := FIRST_FAULT + POD_ENDS_AFTER) == (True, False)
    machine.reset("6")
    assert after(ended + 1) == (False, False)
    scheduler.fenced = ()
    assert after(ended + 2) == (False, True)
    assert after(ended + 1 + FAULT_PERIOD) == (True, True)
