"""Reads, writes and locks the files in the state folder, so that they survive a crash."""

import errno
import fcntl
import logging
import os
import stat
import time
from pathlib import Path
from typing import BinaryIO, TypeVar

import msgspec

from gpuwarden.base.errors import is_shortage
from gpuwarden.base.text import brief

log = logging.getLogger(__name__)

_SIZE_LIMIT, _MAX_ENTRIES, _MAX_TEXT = 16 * 2**20, 2000, 8192
# Numbers have 32 bits like NVML's, since ctypes would silently drop more. These are wider.
_WIDE = dict.fromkeys(("count", "accepted_ecc_errors"), range(2**64))
_WIDE["kernel_log_position"] = range(-1, 2**64)
# Other users may read, for 'gpuwarden status'. A user who could write could start a reset.
_FILE_MODE, _FOLDER_MODE = 0o644, 0o755
# The errors from opening a folder, a socket or a loop of links.
_NO_PLAIN_FILE = (errno.EISDIR, errno.ENXIO, errno.ELOOP)
_Content = TypeVar("_Content")


class _Header(msgspec.Struct):
    version: int


def read_bytes(path: Path) -> bytes:
    """Return a file's bytes. Raises OSError, or ValueError if it cannot be a state file."""
    try:
        # Opening a pipe would otherwise wait for a writer.
        with open(path, "rb", opener=lambda name, how: os.open(name, how | os.O_NONBLOCK)) as file:
            if stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                if len(data := file.read(_SIZE_LIMIT + 1)) > _SIZE_LIMIT:
                    raise ValueError("it is larger than 16 MiB")
                return data
    except OSError as error:
        if error.errno not in _NO_PLAIN_FILE:
            raise
    raise ValueError("it is not a regular file")


def read(path: Path, kind: type[_Content], version: int) -> _Content:
    """Decode and check a state file. Raises OSError, or ValueError if it is damaged."""
    data = read_bytes(path)
    try:
        found = msgspec.json.decode(data, type=_Header).version
        if found != version:
            raise ValueError(f"it has version {brief(found)}, which this release does not know")
        content = msgspec.json.decode(data, type=kind)
    except RecursionError as error:
        raise ValueError("it is nested too deeply") from error
    _check(content, "the file")
    return content


def _check(value: object, name: str) -> None:
    """Raise ValueError for a value that no agent writes, before it reaches metrics or NVML."""
    match value:
        case str() if len(value) > _MAX_TEXT or "\0" in value:
            raise ValueError(f"{name} has a NUL, or over {_MAX_TEXT} characters")
        case int() if value not in _WIDE.get(name, range(2**32)):
            raise ValueError(f"{name} is out of range")
        case float() if not abs(value) < 1e12:  # every float is a time on the wall clock
            raise ValueError(f"{name} is not a valid time")
        case list() | tuple() | dict():
            if len(value) > _MAX_ENTRIES:
                raise ValueError(f"{name} has over {_MAX_ENTRIES} entries")
            for each in (*value, *value.values()) if isinstance(value, dict) else value:
                _check(each, name)
        case msgspec.Struct():
            for field in value.__struct_fields__:
                _check(getattr(value, field), field)


def load(path: Path, kind: type[_Content], version: int, loss: str) -> _Content | None:
    """Read a state file, or return None. A damaged file is renamed, and `loss` is logged.

    Raises OSError for a file that cannot be read now, which says nothing about its content.
    """
    try:
        return read(path, kind, version)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except ValueError as error:
        aside = path.with_name(f"{path.name}.damaged-{time.time_ns()}")
        try:
            path.rename(aside)
        except OSError:
            aside = path
        cause = brief(error, 300)
        log.error("%s is damaged (%s) and is kept as %s; %s", path, cause, aside.name, loss)
        return None


def write_atomically(path: Path, data: bytes) -> None:
    """Replace a file so that a crash leaves either the old or the new one. Raises OSError."""
    draft = path.with_name(path.name + ".new")
    draft.unlink(missing_ok=True)  # a leftover would keep its mode, or might be a link
    with open(draft, "xb", opener=lambda name, how: os.open(name, how, _FILE_MODE)) as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
    sync_folder(path.parent)


def sync_folder(path: Path) -> None:
    """Make a new, renamed or deleted file in a folder outlast a crash. Raises OSError."""
    folder = os.open(path, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def overwrite(path: Path, data: bytes) -> None:
    """Write over a file that is long enough, which mostly needs no free space. Raises OSError."""
    with path.open("r+b", buffering=0) as file:
        if len(data) <= (size := os.fstat(file.fileno()).st_size):
            file.write(data.ljust(size))
            os.fsync(file.fileno())


def make_folder(path: Path) -> None:
    """Create a folder and its parents, writable for this user alone. Raises OSError."""
    for folder in (*reversed(path.parents), path):
        if not folder.is_dir():
            folder.mkdir(_FOLDER_MODE, exist_ok=True)


class Lock:
    """An exclusive lock for `path`, which is released when the process ends. Calls can block."""

    def __init__(self, path: Path) -> None:
        self._guarded = path
        self._path = path.with_name(path.name + ".lock")
        self._file: BinaryIO | None = None

    @property
    def was_ever_used(self) -> bool:
        return any(map(os.path.lexists, (self._guarded, self._path)))

    @property
    def descriptor(self) -> int:
        """The lock's descriptor. A child that inherits it keeps the lock if the agent dies."""
        assert self._file
        return self._file.fileno()

    def is_held_elsewhere(self) -> bool:
        """Tell whether another process has the lock. Raises OSError on a shortage of resources."""
        try:
            with self._path.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except PermissionError:
            return self._is_listed_as_locked()
        except OSError as error:
            if is_shortage(error):
                raise
            return isinstance(error, BlockingIOError) and self._file is None
        return False

    def _is_listed_as_locked(self) -> bool:
        """Look the lock up in /proc/locks, for a user who may not open its file."""
        try:
            return f":{self._path.stat().st_ino} " in Path("/proc/locks").read_text()
        except OSError:
            return False

    def acquire(self) -> None:
        """Create the folder and take the lock. Raises OSError, or BlockingIOError if it is held."""
        if self._file:
            return
        make_folder(self._path.parent)
        # Whoever can open the file can hold the lock.
        file = os.fdopen(os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600), "wb")
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            file.close()
            raise
        self._file = file

    def release(self) -> None:
        file, self._file = self._file, None
        if file:
            fcntl.flock(file, fcntl.LOCK_UN)  # a child may still have it
            file.close()


class RepairLock(Lock):
    """Allows one repair at a time. It also counts as held while a dead agent's hook still runs.

    Hooks inherit `for_hooks` instead of the lock itself. A hook may leave a daemon running, and
    taking an inherited lock back from that daemon would release it for a moment.
    """

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.for_hooks = Lock(path.with_name(path.name + ".hook"))

    def is_held_elsewhere(self) -> bool:
        return super().is_held_elsewhere() or self.for_hooks.is_held_elsewhere()

    def release(self) -> None:
        self.for_hooks.release()
        super().release()


def explain(error: OSError) -> str:
    """Return the cause and the remedy of an error in the state folder."""
    if isinstance(error, BlockingIOError):
        return "another agent is using it; give each agent its own --state-dir"
    if isinstance(error, TimeoutError):
        return f"{error.strerror}; check its disk, and keep --state-dir on a local one"
    if is_shortage(error):
        return f"{error.strerror}; raise the agent's limits on open files, threads and memory"
    if isinstance(error, PermissionError):
        return f"{error.strerror}; give --state-dir a writable folder whose files are this user's"
    return f"{error.strerror or error}; give --state-dir a writable folder with free space"
