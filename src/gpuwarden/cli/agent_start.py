"""Notices an agent that has been started, but does not listen yet."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path

from gpuwarden.agent import settings
from gpuwarden.base.errors import InputError
from gpuwarden.host.process_details import identity_of
from gpuwarden.host.processes import HostProcess

_PROC = Path("/proc")
# An agent that is older than this, and still does not listen, has trouble with its state folder.
_LONGEST_START = 15.0
_PAUSE = 0.05


def wait_for_starting_agent(folder: Path, is_listening: Callable[[], bool]) -> None:
    """Wait while an agent is starting with this state folder, as after 'systemctl start'."""
    for process in _young_processes():
        if _is_agent(process.arguments) and _uses(process, folder):
            while _is_young(process.pid) and process.arguments != [""] and not is_listening():
                time.sleep(_PAUSE)


def _young_processes() -> Iterator[HostProcess]:
    try:
        pids = [int(name) for name in os.listdir(_PROC) if name.isdecimal()]  # noqa: PTH208
    except OSError:
        return
    for process in (HostProcess(_PROC, pid) for pid in pids):
        # The name comes first, since reading the arguments of a stuck process blocks.
        is_ours = process.name.startswith(("gpuwarden", "dcgm-exporter", "python"))
        if is_ours and _is_young(process.pid):
            yield process


def _is_young(pid: int) -> bool:
    """Tell whether it has just started. Other users' do not count, or they could delay root."""
    found = identity_of(_PROC, pid)
    return found is not None and found.uid in (0, os.getuid()) and found.age < _LONGEST_START


def _is_agent(arguments: Sequence[str]) -> bool:
    # The interpreter and its options come before the program.
    match [Path(word).name for word in arguments[:6] if not word.startswith("-")]:
        case ["gpuwarden", command, *_] | [_, "gpuwarden", command, *_]:
            return command in ("serve", "dcgm-exporter")
        case [*words]:
            return "dcgm-exporter" in words[:2]


def _uses(process: HostProcess, folder: Path) -> bool:
    """Whether that is its state folder. Only root can read the variables of root's agent."""
    words = [part for word in process.arguments for part in _split(word)]
    following = dict(pairwise(words))
    flags = {
        name: following[f"--{name}"] for name in ("state-dir", "config") if f"--{name}" in following
    }
    environ = process.environ
    try:
        theirs = settings.given_state_dir(flags, environ) or settings.default_state_dir(environ)
        return Path(process.folder, "cwd", theirs).resolve() == folder.resolve()
    except (InputError, OSError):
        return False


def _split(word: str) -> list[str]:
    return word.split("=", 1) if word.startswith("--") else [word]
