"""A real munged, slurmctld and five slurmd.

The agent's node is gpu1, and gpu2 joins its jobs. The others are there to be counted.
"""

import os
import re
import signal
import stat
import subprocess
import time
from pathlib import Path

from rigs.agent import TIMEOUT, wait_for

HOME = Path("/run/e2e")
NODE = "gpu1"
NODES = tuple(f"gpu{number}" for number in range(1, 6))
# RebootProgram only creates this file.
REBOOTED = HOME / "rebooted"
_LOGS = Path(__file__).parents[3] / ".e2e/logs/slurm"
_CONF, _WORK = HOME / "slurm.conf", HOME / "work"

# Neither the minors' order, nor that of gres.conf's own lines.
_GRES_CONF = """\
Name=gpu Type=b File=/dev/nvidia0
Name=gpu Type=a File=/dev/nvidia2
Name=gpu Type=a File=/dev/nvidia3
Name=gpu Type=b File=/dev/nvidia1
Name=shard Count=16
"""
_NODES = "CPUs=16 RealMemory=1000 NodeAddr=127.0.0.1 Gres=gpu:a:2,gpu:b:2,shard:16"
_THREE = ",".join(["127.0.0.1"] * 3)
_SLURM_CONF = f"""\
ClusterName=e2e
SlurmctldHost=host1(127.0.0.1)
SlurmUser=root
StateSaveLocation={HOME}/state
SlurmdSpoolDir={HOME}/spool-%n
SlurmdPidFile={HOME}/slurmd-%n.pid
ProctrackType=proctrack/cgroup
TaskPlugin=task/cgroup
PrologFlags=Contain
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
MessageTimeout=2
MpiDefault=none
MailProg=/bin/true
RebootProgram="/usr/bin/touch {REBOOTED}"
GresTypes=gpu,shard
NodeName=gpu1 NodeHostname=host1 Port=7001 {_NODES}
NodeName=gpu2 NodeHostname=host2 Port=7002 {_NODES}
NodeName=gpu[3-5] NodeHostname=host[3-5] Port=[7003-7005] {_NODES.replace("127.0.0.1", _THREE)}
PartitionName=gpu Nodes=gpu[1-2] Default=YES State=UP
PartitionName=hidden Nodes=gpu[1-5] Hidden=YES State=UP
"""
# The kernel says which GPUs a job has: opening any other is not permitted.
_REPORT = """\
for minor in 0 1 2 3; do
  cat /dev/nvidia$minor 2>&1 | grep -q 'not permitted' || minors="$minors $minor"
done
echo $$ $minors > new-$SLURM_JOB_ID && mv new-$SLURM_JOB_ID report-$SLURM_JOB_ID
exec env SLURM_JOB_ID=1 SLURM_JOB_GPUS=3 perl -e '$SIG{ALRM} = sub { exit }; sleep 500'
"""


class Slurm:
    conf = _CONF

    def __init__(self):
        self._processes = {}

    def start(self):
        _CONF.write_text(_SLURM_CONF)
        (HOME / "gres.conf").write_text(_GRES_CONF)
        (HOME / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\nConstrainDevices=yes\n")
        _WORK.mkdir()
        _WORK.chmod(0o777)
        key = HOME / "munge.key"
        self.run("mungekey", "--create", "--keyfile", key)
        self._spawn("munged", "munged", "-F", "-f", f"--key-file={key}", f"--seed-file={HOME}/seed")
        wait_for(Path("/run/munge/munge.socket.2").exists)
        self.start_controller()
        self.start_nodes()
        self._wait_until_idle()

    def start_nodes(self, *options):
        """Start gpu1's slurmd first, since an agent takes the first that it finds for its own."""
        self._spawn(NODE, "slurmd", "-D", *options)
        for node in NODES[1:]:
            self._spawn(node, "slurmd", "-D", "-N", node)

    def stop_nodes(self):
        for node in NODES:
            self._processes[node].kill()
            self._processes.pop(node).wait()

    def boot(self):
        """Have gpu1's slurmd report that its node has just booted."""
        # Slurm compares whole seconds, and would take a boot this recent for a second one.
        self._processes["slurmctld"].send_signal(signal.SIGSTOP)
        try:
            self.start_nodes("-b")
            time.sleep(1.6)
        finally:
            self._processes["slurmctld"].send_signal(signal.SIGCONT)

    def state(self, node=NODE):
        """Return a node's state and reason. Slurm pings a node after each change."""
        fields = "--Format=StateComplete:0 ,Reason:0"
        shown = self.run("sinfo", "--noheader", "--all", "--nodes", node, fields)
        shown = re.sub(r"^(mixed|allocated)", "busy", shown)  # for one node, sinfo says either
        return shown.strip().replace("+not_responding", "").replace("+planned", "")

    def short_state(self):
        """Return the state of the agent's node in one word, and its reason."""
        return self.run("sinfo", "--noheader", "--nodes", NODE, "--format", "%T %E").strip()

    def until(self, state, node=NODE):
        """Wait until `state` matches the start of the node's state and reason."""
        wait_for(lambda: re.match(state, self.state(node)), lambda: self.state(node))

    def update(self, state, reason=None, node=NODE, check=True):
        reasons = [f"Reason={reason}"] if reason else []
        self.run("scontrol", "update", f"NodeName={node}", f"State={state}", *reasons, check=check)

    def conf_for(self, node, folder):
        """Write files by which an agent on this host takes itself for `node`."""
        folder.mkdir(exist_ok=True)
        lines = re.sub(r"(?m)^(NodeName|PartitionName|RebootProgram)=.*\n", "", _SLURM_CONF)
        (folder / "slurm.conf").write_text(f"{lines}NodeName={node} NodeHostname=host1 {_NODES}\n")
        (folder / "gres.conf").write_text(_GRES_CONF)
        return folder / "slurm.conf"

    def start_controller(self):
        self._spawn("slurmctld", "slurmctld", "-D")

    def stop_controller(self):
        self._processes["slurmctld"].terminate()
        self._processes.pop("slurmctld").wait()

    def stop(self):
        for process in self._processes.values():
            process.kill()
            process.wait()

    def run(self, *command, user="root", check=True):
        done = subprocess.run(
            command,
            env=self._environ(),
            cwd=_WORK,
            user=user,
            timeout=TIMEOUT,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0 or not check, done.stderr
        return done.stdout + done.stderr

    def listed_files(self, gres, gres_conf, detected):
        """The files of each GPU that slurmd would number, in its order.

        `detected` has the type, links and files of each device. Slurm's own hook for tests,
        fake_gpus.conf, puts them in the place of NVML's.
        """
        folder = HOME / "detection"
        folder.mkdir(exist_ok=True)
        conf = _SLURM_CONF.replace("gpu:a:2,gpu:b:2,shard:16", gres)
        # The shard plugin would print each file as a device.
        (folder / "slurm.conf").write_text(conf.replace("GresTypes=gpu,shard", "GresTypes=gpu"))
        (folder / "gres.conf").write_text(gres_conf)
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        rows = (f"{kind}|16|0-1|{links or '(null)'}|{files}\n" for kind, links, files in detected)
        (folder / "fake_gpus.conf").write_text("".join(rows))
        said = self.run("env", f"SLURM_CONF={folder}/slurm.conf", "slurmd", "-G")
        return re.findall(r"Gres Name=gpu .* File=(\S+)", said)

    def submit(self, *options, user="alice", nodes=NODE):
        command = ("sbatch", "--parsable", "--nodelist", nodes, *options, "--wrap", _REPORT)
        return self.run(*command, user=user).strip()

    def started(self, job_id):
        """Wait for a job to start. Return its PID, and the minors that it may open."""
        report = _WORK / f"report-{job_id}"
        wait_for(report.exists, lambda: self.run("squeue"))
        pid, *minors = map(int, report.read_text().split())
        report.unlink()
        return pid, minors

    def end(self, pid):
        """Have a job end by itself, as if its work were done."""
        os.kill(pid, signal.SIGALRM)

    def cancel_all(self):
        wait_for(lambda: "UP" in self.run("scontrol", "ping", check=False))
        self.run("scancel", "--partition", "gpu")
        for node in NODES:
            self.update("RESUME", node=node, check=False)
        REBOOTED.unlink(missing_ok=True)
        self._wait_until_idle()

    def _wait_until_idle(self):
        def states():
            return self.run("sinfo", "--noheader", "--all", "--format", "%t", check=False)

        wait_for(lambda: states().split() == ["idle"], states)

    def _environ(self):
        return os.environ | {"SLURM_CONF": str(self.conf)}

    def _spawn(self, name, *command):
        with (_LOGS / f"{name}.log").open("a") as log:
            self._processes[name] = subprocess.Popen(
                command, env=self._environ(), stdout=log, stderr=log
            )


class LargeNode(Slurm):
    """A second cluster, of a node with many GPUs and one with none. It shares only munged."""

    GPUS = 32
    conf = HOME / "large/slurm.conf"

    def start(self):
        folder = self.conf.parent
        folder.mkdir()
        for minor in range(4, self.GPUS):
            os.mknod(f"/dev/nvidia{minor}", 0o666 | stat.S_IFCHR, os.makedev(60, minor))
        common = re.sub(r"(?m)^(NodeName|PartitionName|RebootProgram)=.*\n", "", _SLURM_CONF)
        # slurmd starts jobs one by one, and drains the node if one waits for twice this long.
        common = common.replace("MessageTimeout=2", "MessageTimeout=60")
        # Only the backfill scheduler starts a heterogeneous job.
        common = common.replace("sched_interval=1", "sched_interval=1,bf_interval=1")
        self.conf.write_text(
            common.replace(str(HOME), str(folder)).replace("gpu,shard", "gpu")
            + f"SlurmctldPort=7100\nSlurmctldPidFile={folder}/slurmctld.pid\n"
            + "MinJobAge=900\nFirstJobId=1000\n"
            + "NodeName=large NodeHostname=host1 NodeAddr=127.0.0.1 Port=7101 "
            + f"CPUs=64 RealMemory=1000 Gres=gpu:{self.GPUS}\n"
            + "NodeName=small NodeHostname=host2 NodeAddr=127.0.0.1 Port=7102 RealMemory=1000\n"
            + "PartitionName=gpu Nodes=large,small Default=YES State=UP\n"
        )
        (folder / "gres.conf").write_text(
            f"NodeName=large Name=gpu File=/dev/nvidia[0-{self.GPUS - 1}]\n"
        )
        (folder / "cgroup.conf").write_text((HOME / "cgroup.conf").read_text())
        self._spawn("large-slurmctld", "slurmctld", "-D")
        self._spawn("large", "slurmd", "-D")
        self._spawn("small", "slurmd", "-D", "-N", "small")
        self._wait_until_idle()

    def sleep(self, seconds, *options, user="alice"):
        """Submit a job that says which GPUs it has, and then sleeps."""
        script = f"echo $SLURM_JOB_GPUS; exec sleep {seconds}"
        common = ("--parsable", "--output=gpus-%j", "--wrap", script)
        return self.run("sbatch", *common, *options, user=user).strip()

    def minors_of(self, job_id):
        return [int(each) for each in (_WORK / f"gpus-{job_id}").read_text().split(",")]

    def queue(self, *options):
        """The words of each row of squeue, with Unix times."""
        shown = self.run("env", "SLURM_TIME_FORMAT=%s", "squeue", "--noheader", *options)
        return [row.split() for row in shown.splitlines()]

    def cancel_all(self):
        self.run("scancel", "--partition", "gpu")
        self._wait_until_idle()
