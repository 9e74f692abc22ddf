"""The node's processes: where each runs according to its cgroup, and whose it is."""

import os
import re
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path

from msgspec.structs import replace

from gpuwarden.model.owners import HostOrigin, Origin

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
# Unless Slurm tracks its jobs with cgroups, their processes stay in its daemon's.
_SLURMD = re.compile(r"/slurmd[^/\n]{0,255}\.service(?=/|$)", re.MULTILINE)
# Below this, users name cgroups as they like.
_DELEGATED = re.compile(r"/user@[0-9]+\.service/.*")
# A runtime names a cgroup ID, NAME-ID, NAME-ID.scope or SLICE:NAME:ID. Podman's monitor and its
# pods are no containers. The first on the path counts.
_CONTAINER = re.compile(
    r"[/:](?:[a-z-]{1,32}-)?(?<!conmon-)(?<!/libpod_parent/)([0-9a-f]{64})(?:\.scope)?(?=/|$)"
    # containerd's own client, in its default namespace.
    r"|:(?:/\.\.)*/default/([A-Za-z0-9][A-Za-z0-9._-]{0,75})(?=/|$)",
    re.MULTILINE,
)
_USER_SLICE = re.compile(
    r":(?:/\.\.)*/user\.slice/user-([0-9]{1,10})\.slice(/user@\1\.service)?(?=/|$)", re.MULTILINE
)
# Programs that only work for others, by the 15 bytes that the kernel keeps of a name.
_DAEMONS = {
    **{name: name for name in ("Xorg", "Xwayland", "gnome-shell", "kwin_x11", "kwin_wayland")},
    "X": "Xorg",
    "nvidia-cuda-mps": "nvidia-cuda-mps-server",
}
_TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
# Of /proc/PID/stat, counted from the end of the name.
_START_FIELD = 19
_ALL_UIDS = ["0", "0", "4294967295"]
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


def parse_container(text: str) -> str:
    """Find the id of a container of Docker, Podman or containerd in /proc/PID/cgroup."""
    found = _CONTAINER.search(text)
    return found[1] or found[2] if found else ""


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
    def runs_as_root(self) -> bool:
        return self.uid == 0

    @property
    def uid(self) -> int | None:
        """Its real user, as the reader's user namespace numbers it."""
        found = re.search(r"^Uid:\s+([0-9]{1,10})\s", self._read("status", b"\n"), re.MULTILINE)
        return int(found[1]) if found else None

    @property
    def started(self) -> float | None:
        """When it began, in seconds since the boot."""
        ticks = self._read("stat").rpartition(")")[2].split()[_START_FIELD:]
        is_valid = ticks and re.fullmatch(r"[0-9]{1,20}", ticks[0])
        return int(ticks[0]) / _TICKS_PER_SECOND if is_valid else None

    @property
    def uid_map(self) -> list[list[str]]:
        """The rows of its user namespace: the first UID inside, the first outside, their number."""
        return [line.split() for line in self._read("uid_map").splitlines()]

    @property
    def root_mount(self) -> list[str]:
        """The device and the folder on it that are its root."""
        mounts = (line.split() for line in self._read("mountinfo", b"\n").splitlines())
        return next((each[2:4] for each in mounts if each[4:5] == ["/"]), [])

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
        return _origin_in(self.cgroups)

    @property
    def origin_with_user(self) -> Origin | None:
        """Its origin, which outside any pod and job also says whose it is."""
        origin = _origin_in(cgroups := self.cgroups)
        if origin is None or origin.pod_uid or origin.job or (uid := self.uid) is None:
            return origin
        if _SLURMD.search(_DELEGATED.sub("", cgroups)):
            return origin
        container = parse_container(cgroups)
        # A rootless container's other users have UIDs that were lent to the one who runs it.
        if (user := _USER_SLICE.search(cgroups)) and int(user[1]) != uid:
            is_rootless = container and user[2]
            if is_rootless or [user[1], "1"] in (row[1:] for row in self.uid_map):
                uid = int(user[1])
        daemon = "" if container else _DAEMONS.get(self.name, "")
        # Read last: if the PID has passed on meanwhile, it is the start of the later process.
        # Without any, the process has only just ended.
        return replace(origin, host=HostOrigin(uid, container, daemon, self.started or 0.0))

    def _read(self, name: str, separator: bytes = b"") -> str:
        """Read a file. One that is too long is cut at a `separator`, or else counts as empty."""
        try:
            data = _read_limited(f"{self.folder}/{name}")
        except OSError:
            return ""
        if len(data) > _LONGEST_FILE:
            data = data.rpartition(separator)[0] if separator else b""
        return data.decode(errors="replace")


def list_pids(proc: Path) -> list[int]:
    """List the processes in a /proc. Raises OSError."""
    return [int(name) for name in os.listdir(proc) if name.isdecimal()]  # noqa: PTH208 (quicker)


def _origin_in(text: str) -> Origin | None:
    if not text.strip():
        return None
    return _parse_usual_cgroup(text) if len(text) <= _USUAL_CGROUP else parse_cgroup(text)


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
        self._shares_pids = shares_pids = simulated or _in_host_pid_namespace()
        # In a container's own /proc, a host's PID could only name the wrong process.
        self.can_look_up = shares_pids or host_root.resolve() != Path("/")
        self.sees_host_uids = simulated or _this_process().uid_map in ([], [_ALL_UIDS])
        self.sees_all = shares_pids and bool(self.origins([1]))

    def origins(self, pids: Iterable[int]) -> dict[int, Origin]:
        """Find where each process runs. Those that have ended or are hidden are left out."""
        found = {pid: self._origin_of(pid) for pid in set(pids)}
        return {pid: origin for pid, origin in found.items() if origin is not None}

    def _origin_of(self, pid: int) -> Origin | None:
        process = HostProcess(self._proc, pid)
        # A PID that the agent's own namespace has too may mean either process.
        is_clear = self._shares_pids or not Path(f"/proc/{pid}").exists()
        return process.origin_with_user if is_clear and self.sees_host_uids else process.origin


def has_root_of_host(proc: Path) -> bool:
    """Whether this process has the files of `proc`'s first process, unlike one in a container."""
    if hosts := HostProcess(proc, 1).root_mount:
        return hosts == _this_process().root_mount
    # hidepid hides the first process, but runtimes mark their containers.
    return not any(map(os.path.lexists, ("/.dockerenv", "/run/.containerenv")))


def _this_process() -> HostProcess:
    return HostProcess(Path("/proc"), os.getpid())


def _in_host_pid_namespace() -> bool:
    try:
        return Path("/proc/self/ns/pid").stat().st_ino == _HOST_PID_NAMESPACE
    except OSError:
        return False
