"""The state folder, with its locks and its faults, and the threads that use it."""

import errno
import json
import math
from collections import deque
from concurrent import futures

_ERRORS = {"full": errno.ENOSPC, "read-only": errno.EROFS, "unreadable": errno.EIO}
FAULTS = (*_ERRORS, "stalled", "slow")
_SILENT = ("stalled", "slow", "unreadable")


class Disk:
    def __init__(self, world):
        self._world = world
        # By name, the content and the wall time of the write.
        self.files = {}
        self.fault = None
        self.journal_written_at = -math.inf
        # When it last had any fault, and one that keeps it from being read in time.
        self._faulty_until = self._silent_until = -math.inf
        self._queue = deque()
        self._is_working = False
        # The names of the agent's locks, and of those that a program has inherited.
        self.locks, self.inherited = set(), []

    @property
    def faulty_until(self):
        return self._world.now if self.fault else self._faulty_until

    @property
    def silent_until(self):
        return self._world.now if self.fault in _SILENT else self._silent_until

    def set_fault(self, fault):
        self._faulty_until, self._silent_until = self.faulty_until, self.silent_until
        self.fault = fault
        self._work_soon()

    def process_ends(self):
        self._queue.clear()
        self.locks.clear()

    def reboot(self):
        self.inherited.clear()

    def start_thread(self, work):
        self._world.require_life()
        outcome = futures.Future()
        outcome.set_running_or_notify_cancel()
        if getattr(work, "__name__", "") == "in_turn":  # only the state folder's calls are serial
            self._queue.append((work, outcome))
            self._work_soon()
        else:
            agent = self._world.agent
            self._world.later(0, 0.01, lambda: agent is self._world.agent and _do(work, outcome))
        return outcome

    def _work_soon(self):
        if self._queue and not self._is_working:
            self._is_working = True
            is_slow = self.fault == "slow"
            self._world.later(0.001, 1 if is_slow else 0.02, self._work, is_slow)

    def _work(self, is_slow):
        self._is_working = False
        if is_slow:
            self._faulty_until = self._silent_until = self._world.now
        if self._queue and self.fault != "stalled":
            _do(*self._queue.popleft())
            self._work_soon()

    def refuse(self, *faults):
        if self.fault in faults:
            raise OSError(_ERRORS[self.fault], f"the disk is {self.fault}")

    def read_bytes(self, path):
        self.refuse("unreadable")
        if path.name not in self.files:
            raise FileNotFoundError(path.name)
        return self.files[path.name][0]

    def write_atomically(self, path, data):
        self.refuse(*_ERRORS)
        if path.name == "repair.json":
            self.journal_written_at = self._world.now
            self._world.truth.journal_is_written(json.loads(data).get("repair") or {})
        self.files[path.name] = data, self._world.time.time()

    def overwrite(self, path, data):
        self.refuse("read-only", "unreadable")
        if len(data) <= (size := len(self.read_bytes(path))):
            self.files[path.name] = data.ljust(size), self._world.time.time()

    def acquire(self, name):
        if name not in self.locks:
            self.refuse("read-only", "unreadable")
            if name in self.inherited:
                raise BlockingIOError
            self.locks.add(name)
            self.files.setdefault(name, (b"", 0.0))

    def is_held_elsewhere(self, name):
        return name in self.inherited and name not in self.locks


def _do(work, outcome):
    try:
        outcome.set_result(work())
    except Exception as error:
        outcome.set_exception(error)


class File:
    """As much of a Path as the product uses."""

    def __init__(self, disk, name):
        self._disk, self.name = disk, name

    def __str__(self):
        return self.name

    def with_name(self, name):
        return File(self._disk, name)

    def stat(self):
        self._disk.read_bytes(self)
        self.st_mtime = self._disk.files[self.name][1]
        return self

    lstat = stat
