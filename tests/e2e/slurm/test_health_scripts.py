"""The documented HealthCheckProgram and prolog, run by a real slurmd."""

import pytest

from rigs.agent import run, wait_for
from rigs.health_scripts import install
from slurm import HOME, NODE

CONF = HOME / "slurm.conf"


@pytest.fixture
def configure(slurm, tmp_path):
    """Has the agent's node run a script as a key of slurm.conf. Returns a count of its runs."""
    before, runs, program = CONF.read_text(), tmp_path / "runs", tmp_path / "program"

    def start(key, name, more=""):
        script = install(name, tmp_path, GPUWARDEN_STATE_DIR=tmp_path / "state")
        runs.touch()
        program.write_text(
            f'#!/bin/sh\n[ "$SLURMD_NODENAME" = {NODE} ] || exit 0\n'
            f"SLURM_CONF={CONF} {script}; status=$?\necho >> {runs}\nexit $status\n"
        )
        program.chmod(0o755)
        CONF.write_text(f"{before}{key}={program}\n{more}")
        slurm.run("scontrol", "reconfigure")
        return lambda: len(runs.read_text())

    yield start
    CONF.write_text(before)
    slurm.run("scontrol", "reconfigure")
    slurm.run("scancel", "--partition", "gpu")
    slurm.run("scontrol", "update", f"NodeName={NODE}", "State=RESUME", check=False)


def start_agent(serve):
    agent = serve()
    agent.until(lambda scrape: scrape.find("gpuwarden_node_healthy"))
    return agent


def test_the_health_check_drains_and_resumes_only_its_own(
    slurm, serve, machine, configure, tmp_path
):
    def clear():
        assert run("health", "clear", 0, GPUWARDEN_STATE_DIR=tmp_path / "state").returncode == 0

    def after_a_whole_run():
        wanted = runs() + 2
        wait_for(lambda: runs() >= wanted)
        return slurm.short_state()

    start_agent(serve)
    # With a shorter interval, the controller never gets to ping a node that was resumed.
    runs = configure("HealthCheckProgram", "gpu-health", "HealthCheckInterval=3\n")
    assert after_a_whole_run() == "idle none"
    machine.fault("0", "xid=48")
    wait_for(lambda: slurm.short_state().startswith("drained gpu-health: UNHEALTHY: "))
    assert slurm.short_state().endswith("run 'gpuwarden reset 0'.")
    clear()
    wait_for(lambda: slurm.short_state() == "idle none", lambda: slurm.short_state())

    slurm.run("scontrol", "update", f"NodeName={NODE}", "State=DRAIN", "Reason=fans")
    machine.fault("0", "xid=62")
    assert after_a_whole_run() == "drained fans"
    clear()
    assert after_a_whole_run() == "drained fans"


def test_the_prolog_keeps_a_job_off_an_unhealthy_node(slurm, serve, machine, configure):
    agent = start_agent(serve)
    runs = configure("Prolog", "gpu-prolog")
    slurm.started(slurm.submit("--gres=gpu:1"))
    assert runs() == 1
    machine.fault("0", "xid=48")
    agent.until(lambda scrape: scrape.find("gpuwarden_health_issue"))
    job = slurm.submit("--gres=gpu:1")
    wait_for(lambda: slurm.short_state().endswith(" Prolog error"), lambda: slurm.short_state())
    wait_for(lambda: slurm.run("squeue", "-h", "--jobs", job, "--format", "%T") == "PENDING\n")
