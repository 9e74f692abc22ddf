"""Reaches the agent through its control socket."""

import contextlib
import os
import signal
import socket
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

import msgspec

from gpuwarden.agent import settings as agent_settings
from gpuwarden.agent.logs import start_logging
from gpuwarden.base.errors import InputError
from gpuwarden.base.sockets import short_address
from gpuwarden.base.state_files import RepairLock
from gpuwarden.cli.agent_start import wait_for_starting_agent
from gpuwarden.cli.arguments import FAILED, agent_flags, say, warn
from gpuwarden.cli.driver_turns import turn_to_repair
from gpuwarden.model import control
from gpuwarden.model.control import Finished, Progress, Refusal, Reply, Request

_Reply = TypeVar("_Reply")
# The agent sends a blank line more often than this while it works.
_SILENCE = 30.0
# An agent opens the socket for all users just after its own.
_SECOND_SOCKET_DELAY = 0.25


class NoAgentError(InputError):
    """No agent listens at the socket."""


class AgentClient:
    """Sends requests to the agent. Raises InputError. `is_public` allows all users' socket."""

    def __init__(
        self,
        state_dir: str | None,
        config: str | None,
        *,
        read_only: bool = False,
        is_public: bool = False,
    ) -> None:
        self._flags = agent_flags(state_dir, config)
        self._read_only, self._is_public = read_only, is_public
        folder = agent_settings.given_state_dir(self._flags, os.environ)
        if folder is None:
            folder = agent_settings.default_state_dir(os.environ)
            # An ordinary user who runs no agent of their own means the system's agent.
            system = agent_settings.SYSTEM_STATE_DIR
            if read_only and is_vacant(folder / control.SOCKET_NAME) and system.is_dir():
                folder = system
        self._folder = folder
        # While a one-shot agent runs in this process: its socket, and the lock on repairs.
        self._oneshot: tuple[Path, RepairLock] | None = None

    @property
    def has_journal(self) -> bool:
        return any(self._folder.glob("repair*.json"))

    @property
    def is_still_alone(self) -> bool:
        """Whether the one-shot agent is in use, and no other agent or repair has started since."""
        if self._oneshot is None or self._oneshot[1].is_held_elsewhere():
            return False
        return not self.has_agent

    @property
    def has_agent(self) -> bool:
        return not is_vacant(self._agents_socket)

    @property
    def _agents_socket(self) -> Path:
        private = self._folder / control.SOCKET_NAME
        public = self._folder / control.PUBLIC_SOCKET_NAME
        is_other_user = not os.access(private, os.W_OK) and os.access(public, os.W_OK)
        return public if self._is_public and is_other_user else private

    def finds_agent(self) -> bool:
        """Tell whether an agent listens, after waiting for one that has just been started."""
        if self.has_agent:
            return True
        wait_for_starting_agent(self._folder, lambda: self.has_agent)
        if self.has_agent and not os.access(self._agents_socket, os.W_OK):
            time.sleep(_SECOND_SOCKET_DELAY)
        return self.has_agent

    def own_settings(self) -> agent_settings.Settings:
        """Return the settings for doing without an agent."""
        from gpuwarden.agent.oneshot import read_only

        settings = agent_settings.load_settings(self._flags, os.environ)
        return read_only(settings, self._folder) if self._read_only else settings

    @contextlib.contextmanager
    def with_or_without_agent(self) -> Iterator["AgentClient"]:
        """Use the running agent, or start a one-shot agent in this process if there is none."""
        with contextlib.ExitStack() as stack:
            if not self.finds_agent():
                settings = self.own_settings()
                start_logging(settings.log_format, "error")
                if not self._read_only:
                    stack.enter_context(turn_to_repair(settings.simulation))
                stack.enter_context(self.without_agent(settings))
            yield self

    @contextlib.contextmanager
    def without_agent(
        self, settings: agent_settings.Settings, *, closes_driver: bool = False
    ) -> Iterator["AgentClient"]:
        """Ask a one-shot agent in this process during the block."""
        from gpuwarden.agent.oneshot import oneshot_agent
        from gpuwarden.doctor import examine

        with oneshot_agent(settings, examine, closes_driver=closes_driver) as path:
            self._oneshot = (path, RepairLock(settings.state_file("repair")))
            try:
                yield self
            finally:
                self._oneshot = None

    def ask(self, request: Request, expected: type[_Reply]) -> _Reply:
        """Send a request and print its progress. Ctrl-C asks the agent to stop, and waits."""
        path = self._oneshot[0] if self._oneshot else self._agents_socket
        with connect(path) as connection, contextlib.ExitStack() as stack:
            if not self._read_only:
                stack.enter_context(_interrupts_cancel(connection))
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
                        say(reply.text)
                cause = "it has ended"
            except (OSError, ValueError) as error:
                cause = str(error)
        sequel = "" if self._read_only else ". Its next start finishes or undoes a repair"
        raise InputError(f"the agent did not answer ({cause}); see its log{sequel}")

    def finish(self, request: Request) -> None:
        """Send a request and print its outcome. Exit with status 1 if it fails."""
        reply = self.ask(request, Finished)
        if not reply.succeeded:
            warn(reply.message)
            raise SystemExit(FAILED)
        if reply.message:
            say(reply.message[0].upper() + reply.message[1:] + ".")


def connect(path: Path) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(_SILENCE)
    try:
        with short_address(path) as address:
            connection.connect(address)
    except OSError as error:
        connection.close()
        if isinstance(error, PermissionError):
            raise InputError(f"this user may not open {path}; run as the agent's user") from error
        if isinstance(error, FileNotFoundError | NotADirectoryError | ConnectionRefusedError):
            raise NoAgentError(
                f"no agent listens at {path}; start the agent, or give its --state-dir"
            ) from error
        raise InputError(f"cannot reach the agent at {path} ({error}); see its log") from error
    return connection


def is_vacant(path: Path) -> bool:
    """Tell whether no agent listens at `path`. One that refuses this user still counts."""
    try:
        connect(path).close()
    except InputError as error:
        return isinstance(error, NoAgentError)
    return False


@contextlib.contextmanager
def _interrupts_cancel(connection: socket.socket) -> Iterator[None]:
    def cancel(*_: object) -> None:
        with contextlib.suppress(OSError):
            connection.shutdown(socket.SHUT_WR)
            os.write(2, b"\ngpuwarden: stopping at the next safe point\n")

    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    is_main = threading.current_thread() is threading.main_thread()
    earlier = {number: signal.signal(number, cancel) for number in numbers if is_main}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
