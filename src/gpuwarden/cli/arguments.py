"""The options, exit statuses and forms of output that several commands share."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import click

from gpuwarden.base.text import one_line
from gpuwarden.cli.completion import Completed

FAILED = 1

_Command = TypeVar("_Command", bound=Callable[..., Any])
_config = click.option("--config", metavar="FILE", cls=Completed, help="The agent's YAML file.")
_state = click.option("--state-dir", metavar="DIR", cls=Completed, help="The agent's state folder.")


def agent_options(command: _Command) -> _Command:
    """Add the options by which a command finds the agent. It passes them on to `Client`."""
    return _state(_config(command))


def as_text(names: Sequence[str]) -> tuple[str, ...]:
    """Replace the bytes in arguments that are not valid UTF-8."""
    return tuple(name.encode(errors="replace").decode() for name in names)


def warn(message: str) -> None:
    """Print one line on standard error."""
    click.echo(f"gpuwarden: {one_line(message)}", err=True)
