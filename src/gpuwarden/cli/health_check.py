"""`gpuwarden health check`."""

import contextlib
import os
import threading
import time
from collections.abc import Iterator

import click

from gpuwarden.base.errors import ActionError, InputError
from gpuwarden.base.text import brief, one_line
from gpuwarden.cli.arguments import agent_options, parse_timeout
from gpuwarden.cli.client import AgentClient
from gpuwarden.cli.health_line import ExitStatus, HealthLine, health_line_of, is_under_repair
from gpuwarden.model.control import ShownStatus, ShowStatus

# An agent that has just started, or has just ended a repair, soon knows more.
_SETTLE_TIME = 3.0
_RETRY_PAUSE = 0.25
_EPILOG = """The exit status is 0 if nothing needs a reset, a reboot or a replacement, 1 if
something does, and 2 if the command cannot tell.

\b
Examples:
  gpuwarden health check
  gpuwarden health check --timeout 5s
"""


@click.command(epilog=_EPILOG)
@click.option(
    "--timeout",
    metavar="DURATION",
    default="20s",
    show_default=True,
    help="Give up after this time, with exit status 2.",
)
@agent_options
def check(timeout: str, state_dir: str | None, config: str | None) -> None:
    """Say in one line whether this node's GPUs are fit for work.

    The command asks the running agent. If none is running, it reads the GPUs directly.
    """
    seconds = parse_timeout(timeout, longest="1h")
    late = f"there was no answer within {seconds:g} s; run 'gpuwarden doctor'"
    line = HealthLine(ExitStatus.UNKNOWN, late)

    def ask() -> None:
        nonlocal line
        for newest in _lines(state_dir, config):
            line = newest

    # In a thread, since a stalled disk or driver can block any call.
    thread = threading.Thread(target=ask, daemon=True)
    with contextlib.suppress(RuntimeError):  # no thread can start
        thread.start()
        thread.join(seconds)
    final = line
    # Click would turn a closed pipe into status 1, which drains a node.
    with contextlib.suppress(OSError):
        os.write(1, f"{one_line(str(final))}\n".encode())
    raise SystemExit(final.exit_status.value)


def _lines(state_dir: str | None, config: str | None) -> Iterator[HealthLine]:
    """Yield lines until one is definite, or waiting is of no more use. It never raises."""
    line = None
    try:
        client = AgentClient(state_dir, config, read_only=True, is_public=True)
        with client.with_or_without_agent():
            give_up = None
            while True:
                status = client.ask(ShowStatus(), ShownStatus).status
                yield (line := health_line_of(status))
                if give_up is None or is_under_repair(status):
                    give_up = time.monotonic() + _SETTLE_TIME
                if line.exit_status is not ExitStatus.UNKNOWN or time.monotonic() > give_up:
                    return
                time.sleep(_RETRY_PAUSE)
    except Exception as error:
        # A failure to close the driver changes nothing about what was read.
        if line is None or line.exit_status is ExitStatus.UNKNOWN:
            yield HealthLine(ExitStatus.UNKNOWN, _explain(error))


def _explain(error: Exception) -> str:
    if isinstance(error, InputError | ActionError | OSError):
        return str(error)
    return f"the check has failed ({brief(repr(error), 300)}); report the bug"
