"""Who runs a process, since when and with which command line, and who may know of it."""

import re
import time
from pathlib import Path
from typing import NamedTuple

from gpuwarden.host.processes import HostProcess

_LONGEST_COMMAND = 4096


class Identity(NamedTuple):
    """With its PID, this tells a process from earlier ones and from those of other namespaces."""

    # In seconds since the boot.
    started: float
    uid: int

    @property
    def age(self) -> float:
        return time.clock_gettime(time.CLOCK_BOOTTIME) - self.started


def identity_of(proc: Path, pid: int) -> Identity | None:
    """Read a process's start and user. Returns None if it has ended or is hidden."""
    process = HostProcess(proc, pid)
    uid, started = process.uid, process.started
    return None if uid is None or started is None else Identity(started, uid)


def command_of(proc: Path, pid: int, started: float) -> str | None:
    """Read the command line of just that process. This blocks while it is stuck in the driver."""
    process = HostProcess(proc, pid)
    command = " ".join(process.arguments).strip() or process.name
    # Checked last, since the PID can pass to another process at any moment.
    return command[:_LONGEST_COMMAND] if command and process.started == started else None


def shows_everyone(proc: Path, groups: frozenset[int]) -> bool:
    """Whether `proc` shows other users' processes to a member of `groups`. In doubt it does not."""
    try:
        mounts = [line.split() for line in (proc / "1/mounts").read_bytes().splitlines()]
    except OSError:
        return False
    found = [each[3] for each in mounts if each[1:3] == [b"/proc", b"proc"] and len(each) > 3]
    if not found:
        return False
    # The last mount covers the others.
    options = dict(each.partition(b"=")[::2] for each in found[-1].split(b","))
    mode = options.get(b"hidepid", b"0")
    is_exempt = mode != b"ptraceable" and options.get(b"gid") in {b"%d" % each for each in groups}
    return mode in (b"0", b"off") or is_exempt


def is_in_container(pid: int) -> bool:
    """Whether a process has a PID namespace below this one's. One that has ended may have had."""
    try:
        status = Path(f"/proc/{pid}/status").read_bytes()
    except OSError:
        return True
    return re.search(rb"^NSpid:\s+[0-9]+[ \t]+[0-9]", status, re.MULTILINE) is not None
