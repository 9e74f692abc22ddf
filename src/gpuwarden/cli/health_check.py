"""`gpuwarden health check`."""

import contextlib
import os
import threading
import time
from collections.abc import Iterator

import click

from gpuwarden.base.durations import parse_duration
from gpuwarden.base.errors import ActionError, InputError, located
from gpuwarden.base.text import brief, one_line, quoted
from gpuwarden.cli.arguments import agent_options
from gpuwarden.cli.client import Client
from gpuwarden.model.control import ShownStatus, ShowStatus
from gpuwarden.model.verdict import Outcome, Verdict, is_under_repair, verdict_of

# An agent that has just started, or has just ended a repair, soon knows more.
_SETTLE_TIME = 3.0
_RETRY_PAUSE = 0.25
_MAX_TIMEOUT = 3600.0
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
    with located("--timeout"):
        seconds = parse_duration(timeout)
        if not 0 < seconds <= _MAX_TIMEOUT:
            raise InputError(f"{quoted(timeout)} is out of range; give more than 0s, and up to 1h")
    late = f"there was no answer within {seconds:g} s; run 'gpuwarden doctor'"
    verdict = Verdict(Outcome.UNKNOWN, late)

    def ask() -> None:
        nonlocal verdict
        for newest in _verdicts(state_dir, config):
            verdict = newest

    # In a thread, since a stalled disk or driver can block any call.
    thread = threading.Thread(target=ask, daemon=True)
    with contextlib.suppress(RuntimeError):  # no thread can start
        thread.start()
        thread.join(seconds)
    final = verdict
    # Click would turn a closed pipe into status 1, which drains a node.
    with contextlib.suppress(OSError):
        os.write(1, f"{one_line(str(final))}\n".encode())
    raise SystemExit(final.outcome.value)


def _verdicts(state_dir: str | None, config: str | None) -> Iterator[Verdict]:
    """Yield verdicts until one is definite, or waiting is of no more use. It never raises."""
    verdict = None
    try:
        client = Client(state_dir, config, read_only=True, is_public=True)
        with client.with_or_without_agent():
            give_up = None
            while True:
                status = client.ask(ShowStatus(), ShownStatus).status
                yield (verdict := verdict_of(status))
                if give_up is None or is_under_repair(status):
                    give_up = time.monotonic() + _SETTLE_TIME
                if verdict.outcome is not Outcome.UNKNOWN or time.monotonic() > give_up:
                    return
                time.sleep(_RETRY_PAUSE)
    except Exception as error:
        # A failure to close the driver changes nothing about what was read.
        if verdict is None or verdict.outcome is Outcome.UNKNOWN:
            yield Verdict(Outcome.UNKNOWN, _explain(error))


def _explain(error: Exception) -> str:
    if isinstance(error, InputError | ActionError | OSError):
        return str(error)
    return f"the check has failed ({brief(repr(error), 300)}); report the bug"
