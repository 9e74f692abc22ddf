"""The in-process node with Slurm's traces: cgroup files, and programs that print real records."""

import re
import shutil
from datetime import UTC, datetime
from functools import cache
from pathlib import Path

from gpuwarden.integrations.slurm.source import SlurmSource
from rigs.node import finish
from rigs.scheduled import ScheduledNode

# What Slurm 22.05.8 and 26.05.3 printed on one node with four GPUs of four shards each.
CAPTURES = Path(__file__).resolve().parent.parent / "slurm"
VERSIONS = ("22.05", "26.05")
V1 = "freezer/slurm/uid_5001/job_{}"
V2 = "system.slice/slurmstepd.scope/job_{}"

SLURM_CONF = """\
TaskPlugin=task/cgroup
PrologFlags=Contain
NodeName=gpu1 Gres={gres}
"""
_PROGRAM = """#!/bin/sh
cd "$(dirname "$0")"
echo "$(basename "$0") $*" >> calls
fail() { echo "$1" >&2; exit 1; }
[ "$1" = listpids ] && { cat pids 2>/dev/null || fail "No job steps exist on this node."; exit; }
[ -e hang ] && sleep 600
[ -e down ] && fail "slurm_load_jobs error: Unable to contact slurm controller"
[ "$2" = node ] && exec cat node
[ "$1" = --noheader ] && { cat "$(basename "$0").rows" 2>/dev/null; exit 0; }
[ "$1" = --json ] && exec cat queue
case $4 in *_*) [ -e "records/$4" ] || { echo "Job $4 not found"; exit 1; };; esac
cat "records/$4" 2>/dev/null || fail "slurm_load_jobs error: Invalid job id specified"
"""


@cache
def captured(version):
    """Each job's record by its id."""
    text = (CAPTURES / version / "running.txt").read_text()
    return {
        re.match(r"JobId=(\d+)", each)[1]: each for each in re.split(r"(?m)^(?=JobId=)", text)[1:]
    }


def in_unix_times(text):
    """A record as scontrol prints it under SLURM_TIME_FORMAT=%s."""

    def seconds(found):
        return f"={datetime.fromisoformat(found[1]).replace(tzinfo=UTC).timestamp():.0f}"

    return re.sub(r"=(\d{4}-\d\d-\d\dT[\d:]{8})", seconds, text)


def record(job_id, gres, name="idle"):
    """A captured record with other facts. `gres` may map host lists to what each was given."""
    by_nodes = gres if isinstance(gres, dict) else {"gpu1": gres}
    lines = "".join(f"     Nodes={k} CPU_IDs=0 Mem=0 GRES={v}\n" for k, v in by_nodes.items())
    text = re.sub(r"     Nodes=.*\n", lambda _: lines, captured("22.05")["1"])
    return text.replace("JobId=1 JobName=idle", f"JobId={job_id} JobName={name}")


def jobs(scrape, source="slurm"):
    """Each owner's job and GPU, with its instance id on a slice."""
    return sorted(
        (
            each.labels.get("job_id", ""),
            ".".join(each.labels[key] for key in ("gpu", "GPU_I_ID") if key in each.labels),
        )
        for each in scrape.find("gpuwarden_owner_info", source=source)
    )


def mapped(hpc, count=4, **options):
    """The device of each GRES index, found by giving index N to job N + 1."""
    for index in range(count):
        hpc.slurm.start(index + 1, record(index + 1, f"gpu:1(IDX:{index})"))
    hpc.start(**options)
    devices = dict(jobs(hpc.cycle()))
    return [devices.get(str(index + 1)) for index in range(count)]


def by_minor(hpc, gpus=range(4)):
    return [str(gpu) for gpu in sorted(gpus, key=lambda gpu: hpc.gpu(gpu)["minor"])]


def allocated(scrape):
    return [scrape.value("gpuwarden_device_allocated", gpu=gpu, gi=None) for gpu in range(4)]


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


class Traces:
    """What Slurm leaves under a host's root, and its two programs."""

    def __init__(self, host_root, programs):
        self.root, self.programs = host_root, programs
        self._cgroups = {}
        for name in ("scontrol", "squeue"):
            write(programs / name, _PROGRAM)
            (programs / name).chmod(0o755)
        self.process(1, "0::/init.scope")
        self.conf("cgroup.conf", "ConstrainDevices=yes")
        self.version("26.05.3")

    def version(self, version):
        """Set slurmd's version, as 'scontrol show node' reports it."""
        address = f"   NodeAddr=127.0.0.1 NodeHostName=gpu1 Version={version}\n"
        write(self.programs / "node", f"NodeName=gpu1 Arch=x86_64\n{address}   State=IDLE\n")

    def conf(self, name, text):
        write(self.root / "etc/slurm" / name, text)

    def gres(self, gres_conf, gres="gpu:4"):
        self.conf("gres.conf", gres_conf)
        self.conf("slurm.conf", SLURM_CONF.format(gres=gres))

    def process(self, pid, cgroup, name="python", arguments=(), uid=5001, **environ):
        files = {"cgroup": cgroup + "\n", "comm": name + "\n", "status": f"Uid:\t{uid}\t{uid}\n"}
        files["cmdline"] = "".join(f"{each}\0" for each in arguments or [name])
        files["environ"] = "".join(f"{key}={value}\0" for key, value in environ.items())
        for file, text in files.items():
            write(self.root / f"proc/{pid}/{file}", text)

    def slurmd(self, *arguments, cgroup="system.slice/slurmd.service", uid=0, pid=50):
        self.process(pid, f"0::/{cgroup}", "slurmd", ("slurmd", *arguments), uid)
        write(self.root / "sys/fs/cgroup" / cgroup / "cgroup.procs", f"{pid}\n")

    def start(self, name, text=None, layout=V2):
        self._cgroups[str(name)] = layout.format(name)
        write(self.folder(name) / "step_extern/cgroup.procs", "99999\n")
        if text:
            self.answer(name, text)

    def answer(self, name, text):
        write(self.programs / f"records/{name}", text)

    def end(self, name):
        # Moved aside, so that the next folder cannot get its inode.
        graves = self.root / "ended"
        graves.mkdir(exist_ok=True)
        shutil.move(self.folder(name), graves / str(len(list(graves.iterdir()))))

    def folder(self, name):
        return self.root / "sys/fs/cgroup" / self._cgroups[str(name)]

    def join(self, name, pid, step="batch", **facts):
        path = f"{self._cgroups[str(name)]}/step_{step}/task_{pid}"
        write(self.root / "sys/fs/cgroup" / path / "cgroup.procs", f"{pid}\n")
        version_1 = path.startswith("freezer/")
        self.process(pid, f"6:freezer:{path[7:]}" if version_1 else f"0::/{path}", **facts)

    def controller(self, state):
        for flag in ("down", "hang"):
            (self.programs / flag).unlink(missing_ok=True)
        if state != "up":
            (self.programs / state).touch()

    @property
    def calls(self):
        """The calls of Slurm's programs that reach the controller."""
        path = self.programs / "calls"
        lines = path.read_text().splitlines() if path.exists() else []
        return [line for line in lines if "listpids" not in line]


class SlurmNode(ScheduledNode):
    """Four H100s, which gres.conf lists in the order of the indexes 2, 0, 3, 1."""

    ORDER = (2, 0, 3, 1)

    def __init__(self, folder):
        super().__init__(folder)
        self.machine.create("h100*4")
        self.slurm = Traces(self.host_root, folder / "bin")
        self.slurm.gres("".join(f"Name=gpu File={self.file(gpu)}\n" for gpu in self.ORDER))
        self.has_kubelet = False

    def file(self, gpu):
        return f"/dev/nvidia{self.gpu(gpu)['minor']}"

    def start(self, **options):
        super().start(**{"slurm_bin": self.slurm.programs, "node_name": "gpu1"} | options)
        slurm = self.source_named("slurm")
        self.source = slurm if isinstance(slurm, SlurmSource) else None
        self.files = self.source_named("job_files")

    def use(self, job, device, load, pid, memory=2**30):
        self.slurm.join(job, pid)
        self.machine.load(str(device), load, pid=pid, memory=memory)

    def poll(self):
        super().poll()
        finish(self._poll())

    async def _poll(self):
        if self.files:
            await self.files.read()
        if self.source and await self.source.is_present():
            await self.source.read_files()
            await self.source.list_jobs()
            while await self.source.ask_controller() <= self.now:
                pass
            await self.source.read_processes()
