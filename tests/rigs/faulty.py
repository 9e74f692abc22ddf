"""Runs the command on a host whose files, threads and code fail when a test says so.

As a program: python faulty.py FOLDER ARGUMENT... Each fault is a link in FOLDER, since reading a
link raises no audit event.
"""

import asyncio
import errno
import functools
import os
import pkgutil
import sys
import threading
import time
from pathlib import Path

_FILE_EVENTS = ("open", "os.rename", "os.remove", "os.mkdir", "os.listdir", "os.scandir")


class Faults:
    """The test's side, which turns the faults on and off."""

    def __init__(self, folder):
        self.folder = folder / "faults"
        self.folder.mkdir()
        self.command = (sys.executable, "-P", __file__, str(self.folder))

    def set(self, kind, subject="all"):
        """Begin a fault. `stall` and `EMFILE` take a part of a path, and `bug` a function."""
        (self.folder / kind).symlink_to(subject)

    def end(self, kind):
        (self.folder / kind).unlink()

    def has_occurred(self, kind):
        return (self.folder / f"{kind}.occurred").is_symlink()

    def touched_on_the_loop(self):
        return {each.readlink() for each in self.folder.glob("loop-*")}


def _subject(kind):
    try:
        return os.readlink(f"{_FOLDER}/{kind}")  # noqa: PTH115
    except OSError:
        return None


def _note(name, target="yes"):
    if _subject(name) is None:
        Path(_FOLDER, name).symlink_to(target)


def _applies(kind, text):
    subject = _subject(kind) if os.getpid() == _PID else None  # a forked worker is spared
    if subject is None or subject not in text:
        return False
    _note(f"{kind}.occurred")
    return True


def _audit(event, args):
    if event in _FILE_EVENTS and os.getpid() == _PID and asyncio._get_running_loop():
        path = args[0]
        if not isinstance(path, int):
            _note(f"loop-{abs(hash(str(path)))}", path)
    if event in (*_FILE_EVENTS, "subprocess.Popen"):
        path = str(args[0])
        if _applies("EMFILE", path):
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        while _applies("stall", path):
            time.sleep(0.05)


def _start_thread(thread, real=threading.Thread.start):
    if _applies("no-threads", "all"):
        raise RuntimeError("can't start new thread")
    real(thread)


def _break_on_demand(name):
    owner, _, attribute = name.rpartition(".")
    owner = pkgutil.resolve_name(owner)
    real = getattr(owner, attribute)

    @functools.wraps(real)
    def function(*args, **kwargs):
        if _applies("bug", name):
            raise OSError(errno.EIO, "a made-up fault")
        return real(*args, **kwargs)

    setattr(owner, attribute, function)


if __name__ == "__main__":
    from gpuwarden.cli.main import main

    _FOLDER, _PID = sys.argv.pop(1), os.getpid()
    for each in os.environ.get("BREAKABLE", "").split():
        _break_on_demand(each)
    threading.Thread.start = _start_thread
    sys.addaudithook(_audit)
    main()
