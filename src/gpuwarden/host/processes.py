"""Where a process runs, from its cgroup."""

import re
from collections.abc import Iterable
from pathlib import Path

from gpuwarden.model.claims import Origin

# cgroupfs writes pod<uid>, and systemd kubepods-<class>-pod<uid>.slice with underscores. The
# first pod on the path counts, since whatever runs in it can name its own cgroups.
_POD = re.compile(
    r"/(?:[a-z-]*kubepods[a-z-]*-)?pod([0-9a-f]{8}(?:[-_][0-9a-f]{4}){3}[-_][0-9a-f]{12}"
    r"|[0-9a-f]{32})(?:\.slice)?(?:[/:][^/\n]*?([0-9a-f]{64})|(?=[/:])|$)",
    re.MULTILINE,
)
# The kernel gives its first PID namespace this fixed inode.
_HOST_PID_NAMESPACE = 0xEFFFFFFC


def parse_cgroup(text: str) -> Origin:
    """The text of /proc/PID/cgroup, in version 1 or 2."""
    found = list(_POD.finditer(text))
    if not found:
        return Origin()
    container = next((each[2] for each in found if each[1] == found[0][1] and each[2]), "")
    return Origin(found[0][1].replace("_", "-"), container)


class HostProcesses:
    """NVML gives the host's PIDs or, on newer drivers, just those of the caller's namespace."""

    def __init__(self, host_root: Path, *, simulated: bool) -> None:
        self._proc = host_root / "proc"
        shares_pids = simulated or _in_host_pid_namespace()
        # In a container's own /proc, a host's PID could only name the wrong process.
        self.can_look_up = shares_pids or host_root.resolve() != Path("/")
        self.sees_all = shares_pids and self._origin(1) is not None

    def origins(self, pids: Iterable[int]) -> dict[int, Origin]:
        """Those that have ended or are hidden are left out."""
        return {pid: origin for pid in set(pids) if (origin := self._origin(pid)) is not None}

    def _origin(self, pid: int) -> Origin | None:
        try:
            text = (self._proc / str(pid) / "cgroup").read_text(errors="replace")
        except OSError:
            return None
        return parse_cgroup(text) if text.strip() else None


def _in_host_pid_namespace() -> bool:
    try:
        return Path("/proc/self/ns/pid").stat().st_ino == _HOST_PID_NAMESPACE
    except OSError:
        return False
