"""Namespaces of our own: loopback is the only network, and every process ends with the run."""

import contextlib
import fcntl
import os
import socket
import struct
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

_INSIDE = "SOAK_ISOLATED"
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1


def isolate() -> None:
    """Start this program again under unshare. It returns only inside the namespaces."""
    if _INSIDE not in os.environ or os.getpid() != 1:
        command = ["unshare", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
        command += ["--map-root-user"] if os.geteuid() else []
        kept = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
        os.execvpe("unshare", [*command, sys.executable, *sys.orig_argv[1:]], kept | {_INSIDE: ""})
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))


@contextlib.contextmanager
def small_disk(path: Path) -> Iterator[None]:
    """Mount a tmpfs of 16 MiB, which a fault can fill."""
    path.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "soak", path], check=True)
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", path], check=True)
