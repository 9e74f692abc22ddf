"""Lists this node's jobs from the cgroups that slurmd makes for them."""

import contextlib
import errno
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from gpuwarden.host.processes import JOB_FOLDER, SLURM_FOLDER, HostProcess, parse_cgroup

# Deep enough for a slurmd on the host, and for one in a pod.
SHALLOW, DEEP = 3, 8

_ROOT = re.compile(SLURM_FOLDER)
_JOB = re.compile(JOB_FOLDER)
# Users make cgroups of their own under user.slice. Slurm makes none under these controllers.
_SKIPPED = re.compile(
    r"user\.slice|user@[0-9]+\.service|systemd|blkio|pids|cpu|cpuacct|cpu,cpuacct|net_.*"
    r"|perf_event|hugetlb|rdma|misc"
)
# A cgroup that is gone or going, or a threaded one. No other error says that nothing is there.
_NOTHING_THERE = (errno.ENOENT, errno.ENOTDIR, errno.ENODEV, errno.EOPNOTSUPP)

# The inodes of a job's folders, one for each controller in version 1. A requeue changes them.
JobCgroup = dict[Path, int]


class Cgroups:
    """Finds Slurm's folders in the cgroup tree, and the jobs in them. Its methods can block."""

    def __init__(self, host_root: Path) -> None:
        self._top = host_root / "sys/fs/cgroup"
        self._last_occupied: dict[str, Path] = {}
        self.roots: list[Path] = []
        self.sees_pods = False

    @property
    def in_pod(self) -> bool:
        paths = (f"/{root.relative_to(self._top)}" for root in self.roots)
        return bool(self.roots) and all(parse_cgroup(path).pod_uid for path in paths)

    def contain(self, process: HostProcess) -> bool:
        """Whether the visible cgroups list this process. With slurmd they list its jobs too."""
        places = re.findall(r"^[0-9]+:(freezer|):/(.*)$", process.cgroups, re.MULTILINE)
        lists = (self._top / controller / path / "cgroup.procs" for controller, path in places)
        return any(process.pid in (_pids(each) or ()) for each in lists)

    def forget_removed(self) -> None:
        self.roots = [root for root in self.roots if os.access(root, os.F_OK)]

    def search(self, depth: int) -> None:
        """Add Slurm's folders that lie within `depth` levels of the top."""
        self.roots = sorted({*self.roots, *self._roots_under(self._top, depth)})

    def _roots_under(self, folder: Path, depth: int) -> Iterator[Path]:
        for entry in _visible_folders(folder):
            self.sees_pods |= "kubepods" in entry.name
            if _ROOT.fullmatch(entry.name) and _is_slurms(entry):
                yield Path(entry.path)
            elif depth > 1 and not _SKIPPED.fullmatch(entry.name) and not _is_leaf(entry):
                yield from self._roots_under(Path(entry.path), depth - 1)

    def jobs(self, *, sees_pids: bool) -> dict[str, JobCgroup]:
        """Return the jobs by id or SLUID. Raises OSError.

        Empty cgroups are left out only with `sees_pids`, since otherwise all of them look empty.
        """
        jobs: dict[str, JobCgroup] = defaultdict(dict)
        for root in self.roots:
            entries = _folders(root)
            users = [each for each in entries if each.name.startswith("uid_")]
            for entry in entries + [each for user in users for each in _folders(user.path)]:
                if found := _JOB.fullmatch(entry.name):
                    jobs[found[1] or found[2]][Path(entry.path)] = entry.inode()
        self._last_occupied = {k: v for k, v in self._last_occupied.items() if k in jobs}
        return {
            name: job for name, job in jobs.items() if not (sees_pids and self._is_empty(name, job))
        }

    def _is_empty(self, name: str, job: JobCgroup) -> bool:
        """Whether the job has no process. Slurm sometimes leaves an ended job's cgroup behind."""
        if name in self._last_occupied and _pids(self._last_occupied[name]):
            return False
        has_lists = False
        try:
            for path in _process_lists(job):
                has_lists = True
                if _pids(path) != []:
                    self._last_occupied[name] = path
                    return False
        except OSError:
            return False
        return has_lists


def step_pids(job: JobCgroup) -> dict[str, list[int]]:
    """Return the PIDs by job step: its number, or batch, extern or interactive."""
    steps: dict[str, set[int]] = defaultdict(set)
    for step in (each for folder in job for each in _visible_folders(folder)):
        if step.name.startswith("step_"):
            with contextlib.suppress(OSError):
                for path in _process_lists((Path(step.path),)):
                    steps[step.name.removeprefix("step_")].update(_pids(path) or ())
    return {step: sorted(pids) for step, pids in steps.items()}


def _is_slurms(entry: os.DirEntry[str]) -> bool:
    """Whether Slurm made this folder. Any program may call one slurm_something."""
    return (
        entry.name == "slurm"
        or entry.name.endswith(".scope")
        or any(each.name.startswith("uid_") for each in _visible_folders(entry.path))
    )


def _is_leaf(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.stat().st_nlink == 2
    except OSError:
        return True


def _folders(folder: Path | str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return [each for each in entries if each.is_dir(follow_symlinks=False)]
    except OSError as error:
        _raise_unless_gone(error)
        return []


def _visible_folders(folder: Path | str) -> list[os.DirEntry[str]]:
    try:
        return _folders(folder)
    except OSError:
        return []


def _raise_unless_gone(error: OSError) -> None:
    if error.errno not in _NOTHING_THERE:
        raise error


def _process_lists(folders: Iterable[Path]) -> Iterator[Path]:
    for folder in folders:
        for parent, _, files in os.walk(folder, onerror=_raise_unless_gone):
            if "cgroup.procs" in files:
                yield Path(parent, "cgroup.procs")


def _pids(path: Path) -> list[int] | None:
    """Return the PIDs in a cgroup.procs file, or None if it cannot be read."""
    try:
        return [int(word) for word in path.read_bytes().split() if word.isdigit()]
    except OSError as error:
        return [] if error.errno in _NOTHING_THERE else None
    except ValueError:
        return []
