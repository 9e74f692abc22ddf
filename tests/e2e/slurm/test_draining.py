"""A reset under a real Slurm."""

from rigs.agent import TIMEOUT
from slurm import NODE


def test_the_node_is_drained_and_resumed_while_another_job_runs_on(slurm, repair_node):
    holder, bystander = (slurm.submit("--gres=gpu:1") for _ in range(2))
    (_, [minor]), _ = slurm.started(holder), slurm.started(bystander)
    (index,) = [
        each["index"] for each in repair_node.machine.describe()["gpus"] if each["minor"] == minor
    ]
    repair_node.serve()
    command = repair_node.begin("reset", index, "--yes")
    assert any(f"held by job {holder} of alice" in line for line in command.stdout)
    assert slurm.short_state() == f"draining gpuwarden: reset of GPU {index}"
    waiting = slurm.submit("--gres=gpu:1")
    assert repair_node.gpu(index)["resets"] == 0

    slurm.run("scancel", holder)
    assert command.wait(TIMEOUT) == 0, command.stdout.read()
    assert [each["resets"] for each in repair_node.machine.describe()["gpus"]] == [
        i == index for i in range(4)
    ]
    assert slurm.started(waiting)[1] == [minor]
    assert slurm.run("squeue", "--noheader", "--jobs", bystander, "--format", "%T") == "RUNNING\n"


def test_alone_it_leaves_the_operators_drain(slurm, repair_node):
    slurm.run("scontrol", "update", f"NodeName={NODE}", "State=DRAIN", "Reason=fans")
    try:
        done = repair_node.run("reset", 0, "--yes")
        assert (done.returncode, slurm.short_state()) == (0, "drained fans"), done.stderr
    finally:
        slurm.run("scontrol", "update", f"NodeName={NODE}", "State=RESUME")


def test_it_drains_again_when_the_operator_resumes_meanwhile(slurm, repair_node):
    repair_node.machine.load("0", 0.5, pid=4_000_002)
    slurm.run("scontrol", "update", f"NodeName={NODE}", "State=DRAIN", "Reason=fans")
    try:
        command = repair_node.begin("reset", 0, "--yes")
        assert any("is using the GPU" in line for line in command.stdout)
    finally:
        slurm.run("scontrol", "update", f"NodeName={NODE}", "State=RESUME")
    repair_node.machine.load("0", 0)
    said = command.stdout.read()
    assert command.wait(TIMEOUT) == 0, said
    assert said.index(f"drain the Slurm node {NODE}") < said.index("3/7")
    assert "drain" not in slurm.short_state()


def test_a_pending_reboot_survives_a_reset(slurm, repair_node):
    slurm.started(slurm.submit())
    slurm.run("scontrol", "reboot", NODE)
    done = repair_node.run("reset", 0, "--yes")
    assert done.returncode == 0, done.stderr
    assert slurm.state() == "busy+reboot_requested none"
