"""Unix sockets in folders whose path may be too long for a socket's address."""

import contextlib
import os
import socket
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def short_address(path: Path) -> Iterator[str]:
    """Yield a short address for the socket at `path`. Raises OSError."""
    folder = os.open(path.parent, os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{folder}/{path.name}"
    finally:
        os.close(folder)


def listen(path: Path, mode: int = 0o600) -> socket.socket:
    """Listen at `path`, replacing any socket there. Raises OSError."""
    listener = socket.socket(socket.AF_UNIX)
    try:
        path.unlink(missing_ok=True)
        with short_address(path) as address:
            listener.bind(address)
        path.chmod(mode)  # nobody can connect before the next line
        listener.listen()
    except OSError:
        listener.close()
        raise
    return listener


def identity(path: Path) -> tuple[int, int] | None:
    """Return a value that changes when the socket is replaced, or None if it is missing."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_ctime_ns
