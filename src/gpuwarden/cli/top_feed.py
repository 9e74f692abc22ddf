"""Fetches what `gpuwarden top` shows in a thread, so that nothing that hangs stops the screen."""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from gpuwarden.base.errors import ActionError, InputError
from gpuwarden.base.text import brief
from gpuwarden.cli.client import AgentClient, NoAgentError
from gpuwarden.cli.driver_turns import turn_to_read
from gpuwarden.cli.status_processes import CommandLines
from gpuwarden.model.control import ShownStatus, ShowStatus
from gpuwarden.model.processes import ProcessList
from gpuwarden.model.status import NodeStatus

_REQUEST = ShowStatus(with_history=True, with_processes=True)
_PERIOD = 1.0
# How long values are shown after the next ones were due.
_GRACE = 4.0
# Without an agent, the driver stays closed twice as long as it was open, within these bounds.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 3.0, 30.0
_CHECK_PERIOD = 0.25
_STOP_TIMEOUT = 2.0

_SILENT_AGENT = "the agent does not answer; see its log"
_SILENT_DRIVER = "the driver does not answer; run 'gpuwarden doctor'"
_AGENT_GONE = "the agent has stopped; start it, or start top again to read the GPUs directly"
_REPAIR = "another command has the GPUs, as for a repair; the values return when it ends"


class ScreenData(NamedTuple):
    """What one screen shows."""

    status: NodeStatus
    process_list: ProcessList


class _Latest(NamedTuple):
    """A reading, or why there is none. From `expires` on, the reason is `overdue`."""

    content: ScreenData | str
    expires: float = math.inf
    overdue: str = ""


def _now() -> float:
    """Return a time that goes on while the machine sleeps."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


class Feed:
    """Asks the agent, or reads the GPUs directly until one starts, and then calls `changed`."""

    def __init__(self, client: AgentClient, changed: Callable[[], None]) -> None:
        self._client, self._changed = client, changed
        self._command_lines = CommandLines()
        self._stop = threading.Event()
        self._latest = _Latest("waiting for the first reading")

    def current(self) -> ScreenData | str:
        """Return the latest reading while it is fresh, or else why there is none."""
        content, expires, overdue = self._latest
        if _now() > expires:
            return overdue
        if isinstance(content, ScreenData):  # so that the screen tells the values' true age
            return content._replace(status=replace(content.status, time=time.time()))
        return content

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        thread = threading.Thread(target=self._run, daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._stop.set()
            thread.join(_STOP_TIMEOUT)

    def _run(self) -> None:
        has_seen_agent = False
        while not self._stop.is_set():
            try:
                # An agent may stop for an upgrade of the driver, so that is not opened after it.
                if has_seen_agent := has_seen_agent or self._client.finds_agent():
                    self._ask_agent()
                else:
                    self._read_directly()
            except NoAgentError:
                self._show(_Latest(_AGENT_GONE))
            except (InputError, ActionError) as error:
                self._show(_Latest(str(error)))
            except Exception as error:
                self._show(_Latest(f"top has failed ({brief(repr(error), 300)}); report the bug"))
            self._stop.wait(_PERIOD)

    def _ask_agent(self) -> None:
        if isinstance(self._latest.content, str):
            self._latest = _Latest(self._latest.content, _now() + _GRACE, _SILENT_AGENT)
        self._show_reading(self._client.ask(_REQUEST, ShownStatus), _PERIOD, _SILENT_AGENT)

    def _read_directly(self) -> None:
        """Read until an agent starts. Raises InputError for a repair, which outdates the health."""
        client, settings = self._client, self._client.own_settings()
        with contextlib.ExitStack() as stack:
            has_begun = False
            while True:
                began = _now()
                with _turn(settings.simulation):
                    if not has_begun:
                        stack.enter_context(client.without_agent(settings, closes_driver=True))
                        has_begun = True
                    shown = client.ask(_REQUEST, ShownStatus)
                took = _now() - began
                pause = min(max(_SHORTEST_PAUSE, 2 * took), _LONGEST_PAUSE)
                self._show_reading(shown, pause + took, _SILENT_DRIVER)
                if not self._stays_alone(pause, settings.simulation):
                    return

    def _stays_alone(self, seconds: float, simulation: Path | None) -> bool:
        until = _now() + seconds
        while _now() < until:
            if self._stop.wait(_CHECK_PERIOD):
                return False
            with _turn(simulation):
                if not self._client.is_still_alone:
                    return False
        return True

    def _show_reading(self, shown: ShownStatus, next_in: float, overdue: str) -> None:
        # The answer may have waited in the socket while this process was stopped.
        answered = _now() - max(0.0, time.time() - shown.status.time)
        reading = ScreenData(shown.status, self._command_lines.add_to(shown.process_list))
        self._show(_Latest(reading, answered + next_in + _GRACE, overdue))

    def _show(self, latest: _Latest) -> None:
        self._latest = latest
        self._changed()


@contextlib.contextmanager
def _turn(simulation: Path | None) -> Iterator[None]:
    with turn_to_read(simulation) as has_turn:
        if not has_turn:
            raise InputError(_REPAIR)
        yield
