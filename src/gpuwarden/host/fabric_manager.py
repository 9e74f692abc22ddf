"""Looks for NVIDIA's Fabric Manager among the node's processes, and reads its mode."""

import re
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from gpuwarden.base.errors import is_shortage
from gpuwarden.host.processes import HostProcess, list_pids

# The kernel cuts a name at 15 bytes.
_NAME = "nv-fabricmanager"[:15]
_USUAL_CONFIG = "/usr/share/nvidia/nvswitch/fabricmanager.cfg"
_LONGEST_CONFIG = 2**18


class FabricManager(NamedTuple):
    pid: int
    # Whether it connects a GPU only when asked to (FABRIC_MODE 1 or 2). None if unknown.
    has_partitions: bool | None


def sees_all_processes(host_root: Path) -> bool:
    """Whether proc is the host's and hides nothing, which the kernel's own thread shows."""
    return HostProcess(host_root / "proc", 2).name == "kthreadd"


def find(host_root: Path, last: FabricManager | None) -> FabricManager | None:
    """Find the process, first where it was last time. Raises OSError."""
    proc = host_root / "proc"
    if last and (found := _manager_in(host_root, HostProcess(proc, last.pid))):
        return found
    managers = (_manager_in(host_root, HostProcess(proc, pid)) for pid in list_pids(proc))
    return next(filter(None, managers), None)


def _manager_in(host_root: Path, process: HostProcess) -> FabricManager | None:
    # One that has died without being reaped keeps its name, but not its arguments.
    if process.name != _NAME or (arguments := process.arguments) == [""]:
        return None
    words = [word for each in arguments for word in each.split("=", 1)]
    given = (path for flag, path in pairwise(words) if flag in ("-c", "--config"))
    config = next(given, _USUAL_CONFIG).lstrip("/")
    text = _text(Path(process.folder, "root", config))
    # Its own root is closed to an agent without CAP_SYS_PTRACE. A container's is not the host's.
    if not text and not ((origin := process.origin) and origin.pod_uid):
        text = _text(host_root / config)
    modes = re.findall(r"^[ \t]*FABRIC_MODE[ \t]*=[ \t]*([0-9])", text, re.M)
    return FabricManager(process.pid, bool(modes and modes[-1] != "0") if text else None)


def _text(path: Path) -> str:
    try:
        if not path.is_file():  # a pipe would block
            return ""
        with path.open(errors="replace") as file:
            return file.read(_LONGEST_CONFIG)
    except OSError as error:
        if is_shortage(error):
            raise
        return ""
