"""Opens the listening sockets, or takes them from systemd."""

import errno
import os
import socket
from collections.abc import Mapping

from gpuwarden.base.errors import InputError

_FIRST_INHERITED = 3
# Clients wait here for their turn. One that does not fit tries again only after seconds.
_BACKLOG = 4096
_REMEDIES = {
    errno.EADDRINUSE: "stop the program that has the port, or choose another with --listen",
    errno.EACCES: "choose a port above 1023 with --listen",
}


def listen(host: str, port: int) -> socket.socket:
    """Opens a socket. An empty host means every address, IPv6 too. Raises InputError."""
    try:
        both = not host and socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if both or ":" in host else socket.AF_INET
        return socket.create_server(
            (host, port), family=family, dualstack_ipv6=both or host == "::", backlog=_BACKLOG
        )
    except (OSError, ValueError, TypeError) as error:
        cause = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        remedy = _REMEDIES.get(getattr(error, "errno", 0), "give --listen an address of this node")
        raise InputError(f"cannot listen on {_joined(host, port)}: {cause}; {remedy}") from error


def inherited_listeners(environ: Mapping[str, str]) -> list[socket.socket]:
    """Returns the sockets that systemd's socket activation passed. Raises InputError."""
    count = environ.get("LISTEN_FDS", "")
    remedy = "start it from a .socket unit with ListenStream= and Accept=no"
    if (
        environ.get("LISTEN_PID") != str(os.getpid())
        or not count.isdecimal()
        or not count.strip("0")
    ):
        raise InputError(f"--web-systemd-socket: no socket was passed to the agent; {remedy}")
    listeners = []
    for descriptor in range(_FIRST_INHERITED, _FIRST_INHERITED + int(count[:9])):
        try:
            listener = socket.socket(fileno=descriptor)
            listens = listener.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
        except OSError:
            listens = False
        if not listens:
            raise InputError(f"--web-systemd-socket: file {descriptor} does not listen; {remedy}")
        listener.set_inheritable(False)
        listeners.append(listener)
    return listeners


def url_of(listener: socket.socket, *, has_tls: bool) -> str:
    """Returns the URL at which a client reaches the socket."""
    scheme, address = "https" if has_tls else "http", listener.getsockname()
    if isinstance(address, tuple):
        return f"{scheme}://{_joined(str(address[0]), address[1])}"
    return f"{scheme}+unix://{os.fsdecode(address).replace(chr(0), '@')}:"


def _joined(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
