"""The options, exit statuses and forms of output that several commands share."""

import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import click

from gpuwarden.base.durations import parse_duration
from gpuwarden.base.errors import InputError, located
from gpuwarden.base.text import one_line, quoted
from gpuwarden.cli.completion import Completed

FAILED = 1

_Command = TypeVar("_Command", bound=Callable[..., Any])
_config = click.option("--config", metavar="FILE", cls=Completed, help="The agent's YAML file.")
_state = click.option("--state-dir", metavar="DIR", cls=Completed, help="The agent's state folder.")
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
csv_option = click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")


def agent_options(command: _Command) -> _Command:
    """Add the options by which a command finds the agent. It passes them on to `AgentClient`."""
    return _state(_config(command))


def agent_flags(state_dir: str | None, config: str | None) -> dict[str, str]:
    """Return those of `agent_options` that were given, as the agent's settings take them."""
    given = {"state-dir": state_dir, "config": config}
    return {name: text for name, text in given.items() if text is not None}


def check_one_format(*, as_json: bool, as_csv: bool) -> None:
    if as_json and as_csv:
        raise InputError("--json and --csv exclude each other; choose one")


def parse_timeout(text: str, *, longest: str) -> float:
    """Return the seconds in the value of --timeout. Raises InputError."""
    with located("--timeout"):
        if not 0 < (seconds := parse_duration(text)) <= parse_duration(longest):
            raise InputError(
                f"{quoted(text)} is out of range; give more than 0s, and up to {longest}"
            )
    return seconds


def as_text(names: Sequence[str]) -> tuple[str, ...]:
    """Replace the bytes in arguments that are not valid UTF-8."""
    return tuple(name.encode(errors="replace").decode() for name in names)


def can_draw() -> bool:
    """Tell whether standard output can show characters beyond ASCII."""
    return sys.stdout.encoding.lower().startswith("utf")


def printable(text: str) -> str:
    """Make any text one line that standard output can encode."""
    encoding = sys.stdout.encoding
    return one_line(text).encode(encoding, "backslashreplace").decode(encoding)


def say(text: str = "") -> None:
    """Print one line on standard output."""
    click.echo(printable(text))


def warn(message: str) -> None:
    """Print one line on standard error."""
    click.echo(f"gpuwarden: {one_line(message)}", err=True)
