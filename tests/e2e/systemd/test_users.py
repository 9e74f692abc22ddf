"""What the agent sees of users and jobs from inside the unit's sandbox, and what they see of it."""

import json

import pytest

from booted_node import NO_AGENT
from rigs.agent import wait_for
from rigs.docs import example
from rigs.terminal import Terminal

pytestmark = pytest.mark.timeout(300)  # the first test installs

_SLURM_CONF = """\
ClusterName=e2e
SlurmctldHost=gpu1(127.0.0.1)
SlurmUser=root
StateSaveLocation=/var/spool/slurmctld
SlurmdSpoolDir=/var/spool/slurmd
ProctrackType=proctrack/linuxproc
PrologFlags=Contain
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
MpiDefault=none
SlurmdLogFile=/var/log/slurmd.log
MailProg=/bin/true
Epilog=/etc/slurm/gpuwarden-epilog
GresTypes=gpu
NodeName=gpu1 NodeAddr=127.0.0.1 CPUs=4 Gres=gpu:4
PartitionName=gpu Nodes=gpu1 Default=YES State=UP
"""


def records(node, user):
    return json.loads(node.sh("gpuwarden usage --json 2>/dev/null", user))["records"]


def test_a_user_is_named_and_sees_status_top_and_only_their_own_usage(node):
    node.configure(interval="500ms")
    node.sh("systemd-run --unit test-training --uid alice sleep 300")
    node.until(lambda: node.run("pgrep --uid alice --exact sleep").returncode == 0)
    pid = node.show("MainPID", "test-training")
    node.sh(f"gpuwarden sim load 2 0.5 --pid {pid} --memory 2GiB")
    node.until_scraped("gpuwarden_owner_info", source="host", user="alice", gpu="2")

    status = node.sh("gpuwarden status --processes", "bob")
    assert NO_AGENT not in status
    assert "sleep 300" in status
    with Terminal("top", command=(*node.command("bob"), "gpuwarden")) as top:
        top.until("alice", "sleep 300", without="no agent")
        top.press("q")
        assert top.exit_status() == 0

    node.until(lambda: records(node, "alice"))
    node.sh("gpuwarden sim load 2 0 && systemctl restart gpuwarden")
    kept = {(each["owner"]["user"], each["gpu"]["index"]) for each in records(node, "alice")}
    assert kept == {("alice", 2)}
    assert records(node, "bob") == []
    refusal = node.run("gpuwarden reset 0 --state-dir /var/lib/gpuwarden", "bob")
    assert (refusal.returncode, "may not open" in refusal.stdout) == (2, True)


def start_slurm(node):
    node.write("/etc/slurm/slurm.conf", _SLURM_CONF)
    # Version 2's plugin would want D-Bus. This Slurm creates no cgroups with either.
    node.write("/etc/slurm/cgroup.conf", "CgroupPlugin=cgroup/v1\n")
    node.write("/etc/slurm/gres.conf", "Name=gpu File=/dev/nvidia[0-3]\n")
    node.write("/etc/slurm/gpuwarden-epilog", example("usage.md", "setpriv"), 0o755)
    node.sh(
        """
        mkdir -p /etc/munge /run/munge /var/lib/munge /var/spool/slurmctld
        mungekey --create
        systemd-run --unit test-munge --service-type forking munged --force --syslog
        systemd-run --unit test-slurmctld slurmctld -D
        systemd-run --unit test-slurmd slurmd -D
        """
    )
    wait_for(
        lambda: node.run("sinfo --noheader --format %T").stdout == "idle\n",
        lambda: node.run("cat /var/log/slurmd.log").stdout,
    )


def test_the_agent_follows_slurms_jobs_and_drains_the_node(node):
    start_slurm(node)
    # On a simulated machine, the agent looks for Slurm only if an option says so.
    node.configure(interval="500ms", slurm="auto", quarantine="true")
    submit = "cd /tmp && sbatch --parsable --gres gpu:1 --wrap 'sleep 300'"
    job = node.sh(submit, "alice").strip()
    node.until_scraped("gpuwarden_owner_info", source="slurm", job_id=job, user="alice")
    node.until(lambda: node.sh("gpuwarden status", "alice").count(" free") == 3)
    assert node.sh("gpuwarden status", "alice").count(f"job {job} of alice") == 1

    node.sh("gpuwarden sim fault 3 xid=48")
    node.until(lambda: "gpuwarden:" in node.sh("sinfo --noheader --list-reasons --format %E"))
    node.sh(f"scancel {job}", "alice")
    summary = node.path(f"/tmp/slurm-{job}.gpu1.usage")
    node.until(lambda: summary.exists() and f"job {job}" in summary.read_text())
    assert [each["owner"]["job_id"] for each in records(node, "alice")] == [job]
