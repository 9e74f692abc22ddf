"""Runs the user's load, and ends it together with everything that it started."""

import contextlib
import os
import signal
import subprocess
import time
from pathlib import Path
from typing import NamedTuple

# For how many seconds the load may react to each signal.
_GRACE = {signal.SIGTERM: 10.0, signal.SIGKILL: 5.0}
_POLL = 0.05


class _Process(NamedTuple):
    pid: int
    parent: int
    session: int


class Load:
    """A shell command. After the `with` block, `survivors` are the pids that could not be ended."""

    def __init__(self, command: str) -> None:
        environ = dict(os.environ)
        if "HARDWARE_LOAD_PYTHONPATH" in environ:  # our wheels must not shadow the load's packages
            environ["PYTHONPATH"] = environ.pop("HARDWARE_LOAD_PYTHONPATH")
        self._shell = subprocess.Popen(
            command, shell=True, env=environ, stdin=subprocess.DEVNULL, start_new_session=True
        )
        self._sessions = {self._shell.pid}
        self.survivors: list[int] = []

    def __enter__(self) -> "Load":
        return self

    def __exit__(self, *_: object) -> None:
        for number, seconds in _GRACE.items():
            for pid in self._members():
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.kill(pid, number)
            deadline = time.monotonic() + seconds
            while self._members() and time.monotonic() < deadline:
                time.sleep(_POLL)
        self.survivors = self._members()
        self._shell.poll()

    @property
    def status(self) -> int | None:
        """The shell's exit status, or None while it runs."""
        self._members()  # so that a launcher's workers are known, should it crash
        return self._shell.poll()

    def _members(self) -> list[int]:
        """Return the load's pids, also those in new sessions, where torchrun puts its workers."""
        processes = _living_processes()
        while True:
            pids = {each.pid for each in processes if each.session in self._sessions}
            sessions = {each.session for each in processes if {each.pid, each.parent} & pids}
            if sessions == self._sessions:
                return sorted(pids)
            # One that has emptied is forgotten, since its number may be used again.
            self._sessions = sessions


def _living_processes() -> list[_Process]:
    found = []
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, ValueError):
            stat = (folder / "stat").read_bytes()
            state, parent, _, session, *_ = stat.rpartition(b")")[2].split()
            if state != b"Z":
                found.append(_Process(int(folder.name), int(parent), int(session)))
    return found
