"""The node's processes, and where each runs according to its cgroup."""

import os
import re
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path

from gpuwarden.model.owners import Origin

# cgroupfs writes pod<uid>, and systemd kubepods-<class>-pod<uid>.slice with underscores. The
# first pod on the path counts, since whatever runs in it can name its own cgroups.
_POD = re.compile(
    r"/(?:[a-z-]{0,255}kubepods[a-z-]{0,255}-)?pod([0-9a-f]{8}(?:[-_][0-9a-f]{4}){3}[-_][0-9a-f]{12}"
    r"|[0-9a-f]{32})(?:\.slice)?(?:[/:][^/\n]*?([0-9a-f]{64})|(?=[/:])|$)",
    re.MULTILINE,
)
# Version 1 has users' folders between these two. From 26.05, version 2 names jobs by SLUID.
SLURM_FOLDER = r"(?:slurm(?:_[^/\n]+)?|(?:[^/\n]+_)?slurmstepd\.scope)"
JOB_FOLDER = r"(?:job_([0-9]{1,10})|(s[0-9A-HJKMNP-TV-Z]{13}))"
_JOB = re.compile(rf"/{SLURM_FOLDER}/(?:uid_[0-9]+/)?{JOB_FOLDER}(?=/|$)", re.MULTILINE)
# Below this, users name cgroups as they like.
_DELEGATED = re.compile(r"/user@[0-9]+\.service/.*")
_LONGEST_FILE = 2**18
_USUAL_CGROUP = 4096
# The kernel gives its first PID namespace this fixed inode.
_HOST_PID_NAMESPACE = 0xEFFFFFFC


def parse_cgroup(text: str) -> Origin:
    """Find the pod, container and job in the text of /proc/PID/cgroup, in version 1 or 2."""
    in_job = _JOB.search(_DELEGATED.sub("", text))
    job = in_job[1] or in_job[2] if in_job else ""
    found = list(_POD.finditer(text))
    if not found:
        return Origin(job=job)
    container = next((each[2] for each in found if each[1] == found[0][1] and each[2]), "")
    return Origin(found[0][1].replace("_", "-"), container, job)


# The file is read again each cycle, and mostly says the same.
_parse_usual_cgroup = lru_cache(maxsize=256)(parse_cgroup)


class HostProcess:
    """One folder of /proc. What cannot be read is empty."""

    def __init__(self, proc: Path, pid: int | str) -> None:
        self.pid = int(pid)
        self.folder = f"{proc}/{pid}"

    @property
    def name(self) -> str:
        return self._read("comm").strip()

    @property
    def is_roots(self) -> bool:
        return re.search(r"^Uid:\s+0\s", self._read("status", b"\n"), re.MULTILINE) is not None

    @property
    def parent(self) -> int | None:
        found = re.search(r"^PPid:\s+([0-9]{1,10})\b", self._read("status", b"\n"), re.MULTILINE)
        return int(found[1]) if found else None

    @property
    def arguments(self) -> list[str]:
        return self._read("cmdline", b"\0").rstrip("\0").split("\0")

    @property
    def environ(self) -> dict[str, str]:
        return dict(each.partition("=")[::2] for each in self._read("environ", b"\0").split("\0"))

    @property
    def cgroups(self) -> str:
        return self._read("cgroup")

    @property
    def origin(self) -> Origin | None:
        text = self.cgroups
        if not text.strip():
            return None
        return _parse_usual_cgroup(text) if len(text) <= _USUAL_CGROUP else parse_cgroup(text)

    def _read(self, name: str, separator: bytes = b"") -> str:
        """Read a file. One that is too long is cut at a `separator`, or else counts as empty."""
        try:
            data = _read_limited(f"{self.folder}/{name}")
        except OSError:
            return ""
        if len(data) > _LONGEST_FILE:
            data = data.rpartition(separator)[0] if separator else b""
        return data.decode(errors="replace")


def _read_limited(path: str) -> bytes:
    """Read a file without pathlib and buffers, which cost several times more than the read."""
    descriptor, data = os.open(path, os.O_RDONLY), b""
    try:
        while len(data) <= _LONGEST_FILE and (more := os.read(descriptor, 2**14)):
            data += more
    finally:
        os.close(descriptor)
    return data[: _LONGEST_FILE + 1]


class HostProcesses:
    """Looks up NVML's PIDs, which are the host's or, on newer drivers, the caller's namespace's."""

    def __init__(self, host_root: Path, *, simulated: bool) -> None:
        self._proc = host_root / "proc"
        shares_pids = simulated or _in_host_pid_namespace()
        # In a container's own /proc, a host's PID could only name the wrong process.
        self.can_look_up = shares_pids or host_root.resolve() != Path("/")
        self.sees_all = shares_pids and bool(self.origins([1]))

    def origins(self, pids: Iterable[int]) -> dict[int, Origin]:
        """Find where each process runs. Those that have ended or are hidden are left out."""
        found = {pid: HostProcess(self._proc, pid).origin for pid in set(pids)}
        return {pid: origin for pid, origin in found.items() if origin is not None}


def _in_host_pid_namespace() -> bool:
    try:
        return Path("/proc/self/ns/pid").stat().st_ino == _HOST_PID_NAMESPACE
    except OSError:
        return False
