"""The listening socket."""

import errno
import socket

from gpuwarden.model.errors import InputError

_REMEDIES = {
    errno.EADDRINUSE: "stop the program that has the port, or choose another with --listen",
    errno.EACCES: "choose a port above 1023 with --listen",
}


def listen(host: str, port: int) -> socket.socket:
    """An empty host is every address, IPv6 too where the node has it. Raises InputError."""
    try:
        both = not host and socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if both or ":" in host else socket.AF_INET
        return socket.create_server(
            (host, port), family=family, dualstack_ipv6=both or host == "::", backlog=512
        )
    except (OSError, ValueError, TypeError) as error:
        cause = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        remedy = _REMEDIES.get(getattr(error, "errno", 0), "give --listen an address of this node")
        raise InputError(f"cannot listen on {_joined(host, port)}: {cause}; {remedy}") from error


def url_of(listener: socket.socket) -> str:
    return f"http://{_joined(*listener.getsockname()[:2])}"


def _joined(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
