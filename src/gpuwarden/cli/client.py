"""Reaches the agent through its control socket."""

import contextlib
import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import click
import msgspec

from gpuwarden.agent.logs import one_line, start_logging
from gpuwarden.agent.settings import find_state_dir, load_settings
from gpuwarden.host.sockets import short_address
from gpuwarden.model.control import SOCKET_NAME, Finished, Progress, Refusal, Reply, Request
from gpuwarden.model.errors import InputError

FAILED = 1

_Reply = TypeVar("_Reply")
_Command = TypeVar("_Command", bound=Callable[..., Any])
# The agent sends a blank line more often than this while it works.
_SILENCE = 30.0


class NoAgentError(InputError):
    pass


def agent_options(command: _Command) -> _Command:
    command = click.option("--config", metavar="FILE", help="The agent's YAML file.")(command)
    return click.option("--state-dir", metavar="DIR", help="The agent's state folder.")(command)


def as_text(names: Sequence[str]) -> tuple[str, ...]:
    """Arguments can hold bytes that are not UTF-8."""
    return tuple(name.encode(errors="replace").decode() for name in names)


class Client:
    """All of it raises InputError."""

    def __init__(self, state_dir: str | None, config: str | None) -> None:
        given = {"state-dir": state_dir, "config": config}
        self._flags = {name: text for name, text in given.items() if text is not None}
        self._path = find_state_dir(self._flags, os.environ) / SOCKET_NAME

    @property
    def has_journal(self) -> bool:
        return any(self._path.parent.glob("repair*.json"))

    @contextlib.contextmanager
    def with_or_without_agent(self) -> Iterator["Client"]:
        try:
            self._connect().close()
        except NoAgentError:
            from gpuwarden.agent.visit import visiting_agent

            settings = load_settings(self._flags, os.environ)
            start_logging(settings.log_format, "error")
            with visiting_agent(settings) as self._path:
                yield self
        else:
            yield self

    def ask(self, request: Request, expected: type[_Reply]) -> _Reply:
        """Prints the progress. An interrupt asks the agent to stop, and waits for it."""
        with self._connect() as connection, _interrupts_cancel(connection):
            try:
                connection.sendall(msgspec.json.encode(request) + b"\n")
                for line in filter(bytes.strip, connection.makefile("rb")):
                    reply = msgspec.json.decode(line, type=Progress | Reply)
                    if isinstance(reply, expected):
                        return reply
                    if not isinstance(reply, Progress):
                        raise InputError(
                            reply.message if isinstance(reply, Refusal) else str(reply)
                        )
                    with contextlib.suppress(OSError):  # a closed terminal must not end a repair
                        click.echo(one_line(reply.text))
                cause = "it has ended"
            except (OSError, ValueError) as error:
                cause = str(error)
        raise InputError(
            f"the agent did not answer ({cause}); see its log. Its next start finishes or undoes "
            "a repair"
        )

    def finish(self, request: Request) -> None:
        """Ends the program unless the request succeeds."""
        reply = self.ask(request, Finished)
        if not reply.succeeded:
            click.echo(f"gpuwarden: {one_line(reply.message)}", err=True)
            raise SystemExit(FAILED)
        if reply.message:
            click.echo(one_line(reply.message[0].upper() + reply.message[1:] + "."))

    def _connect(self) -> socket.socket:
        connection, path = socket.socket(socket.AF_UNIX), self._path
        connection.settimeout(_SILENCE)
        try:
            with short_address(path) as address:
                connection.connect(address)
        except OSError as error:
            connection.close()
            if isinstance(error, PermissionError):
                raise InputError(
                    f"this user may not open {path}; run as the agent's user"
                ) from error
            if isinstance(error, FileNotFoundError | NotADirectoryError | ConnectionRefusedError):
                raise NoAgentError(
                    f"no agent listens at {path}; start it, or give its --state-dir"
                ) from error
            raise InputError(f"cannot reach the agent at {path} ({error}); see its log") from error
        return connection


@contextlib.contextmanager
def _interrupts_cancel(connection: socket.socket) -> Iterator[None]:
    def cancel(*_: object) -> None:
        with contextlib.suppress(OSError):
            connection.shutdown(socket.SHUT_WR)
            os.write(2, b"\ngpuwarden: stopping as soon as nothing is half done\n")

    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    is_main = threading.current_thread() is threading.main_thread()
    earlier = {number: signal.signal(number, cancel) for number in numbers if is_main}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
