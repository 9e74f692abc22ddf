"""The web server as an output of the agent: its listeners, and the reloading of its files."""

import asyncio
import errno
import logging
import os
import re
import socket
from collections.abc import Mapping, Sequence
from typing import NoReturn

from gpuwarden import __version__
from gpuwarden.base.errors import InputError
from gpuwarden.base.file_watch import FileWatch
from gpuwarden.base.threads import SerialIO
from gpuwarden.base.timeouts import wait_event
from gpuwarden.integrations import Context
from gpuwarden.integrations.web.access_control import ConfigFile
from gpuwarden.integrations.web.clients import Limits
from gpuwarden.integrations.web.routes import Routes
from gpuwarden.integrations.web.server import Server
from gpuwarden.integrations.web.settings import WebSettings
from gpuwarden.model.output import Output
from gpuwarden.model.snapshot import Family, Snapshot

log = logging.getLogger(__name__)

_IO_TIMEOUT = 30.0
# Early scrapes wait this long in the socket's queue, so that the first one has values.
_FIRST_CYCLE_TIMEOUT = 1.0
_FIRST_INHERITED = 3
# Clients wait here for their turn. One that does not fit tries again only after seconds.
_BACKLOG = 4096
_REMEDIES = {
    errno.EADDRINUSE: "stop the program that has the port, or choose another with --listen",
    errno.EACCES: "choose a port above 1023 with --listen",
}


class WebService(Output):
    """Serves the routes. Creating it binds the sockets, and raises InputError."""

    name = "web"

    def __init__(self, settings: WebSettings, context: Context) -> None:
        self.restricts_access = bool(settings.config_file or settings.systemd_socket)
        self._tasks = context.tasks
        self._has_values = asyncio.Event()
        self._file = ConfigFile(settings.config_file)
        self._watch = FileWatch(lambda: self._file.paths)
        self._io = SerialIO(_IO_TIMEOUT)
        access = self._file.load()
        routes = Routes(context.page, lambda: context.status(with_history=True))
        self._server = Server(routes, access, Limits())
        self._log_warnings()
        self._listeners = (
            inherited_listeners(os.environ)
            if settings.systemd_socket
            else [listen(*settings.listen)]
        )
        for listener in map(context.resources.enter_context, self._listeners):
            url = url_of(listener, has_tls=access.context is not None)
            log.info("gpuwarden %s serves %s/metrics", __version__, url)

    def start(self) -> None:
        self._tasks.supervise(self.name, self._serve)
        self._tasks.supervise("reload", self._keep_reloading)

    def publish(self, snapshot: Snapshot, families: Sequence[Family]) -> None:
        self._has_values.set()

    def reload(self) -> None:
        self._watch.ask()

    async def _serve(self) -> None:
        await wait_event(_FIRST_CYCLE_TIMEOUT, self._has_values)
        await self._server.run(self._listeners)

    async def _keep_reloading(self) -> NoReturn:
        while True:
            await self._watch.changed()
            try:
                access = await self._io.run(lambda: self._file.load(self._server.access))
            except (InputError, OSError) as error:
                log.error("the web configuration was not reloaded: %s", error)
                self._watch.retry_after(error)
                continue
            if access.config != self._server.access.config:
                self._server.replace_access(access)
                self._log_warnings()
                log.info("reloaded %s and its certificates", self._file.path)

    def _log_warnings(self) -> None:
        for warning in self._file.warnings(self._server.access):
            log.warning("%s", warning)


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
    if environ.get("LISTEN_PID") != str(os.getpid()) or not re.fullmatch("0*[1-9][0-9]*", count):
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
