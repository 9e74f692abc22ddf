"""Shows the status, once or live."""

import contextlib
import signal
import time
from collections.abc import Callable, Generator, Iterator

import click
from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from gpuwarden.base.errors import InputError
from gpuwarden.base.text import one_line
from gpuwarden.cli import terminal
from gpuwarden.cli.client import Client
from gpuwarden.cli.json_output import to_json
from gpuwarden.cli.status_table import lines_of
from gpuwarden.model.control import ShownStatus, ShowStatus
from gpuwarden.model.status import NodeStatus

_PERIOD = 1.0


def show(client: Client, *, as_json: bool) -> NodeStatus:
    """Print the status once, and return it."""
    with client.with_or_without_agent():
        status = _ask(client)
    if as_json:
        click.echo(to_json(status))
    else:
        _print(terminal.open_console(), status)
    return status


def watch(client: Client, *, as_json: bool) -> None:
    """Show the status every second, until the user interrupts."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the screen is restored
    with (
        contextlib.suppress(KeyboardInterrupt),
        _display(terminal.open_console(), as_json=as_json) as display,
        contextlib.closing(_statuses(client)) as statuses,
    ):
        for status in statuses:
            display(status)
            time.sleep(_PERIOD)


def _statuses(client: Client) -> Generator[NodeStatus | str, None, None]:
    """Yield the status again and again, or the reason why there is none."""
    with client.with_or_without_agent():
        yield _ask(client)
        # Close the driver as soon as an agent or a repair starts.
        while client.is_still_alone:
            yield _ask(client)
    # Do not open the driver again if that agent stops, since it may stop for a driver upgrade.
    while True:
        try:
            yield _ask(client)
        except InputError as error:
            yield str(error)


@contextlib.contextmanager
def _display(console: Console, *, as_json: bool) -> Iterator[Callable[[NodeStatus | str], None]]:
    def append(status: NodeStatus | str) -> None:
        if isinstance(status, str):
            click.echo(f"gpuwarden: {one_line(status)}", err=True)
        elif as_json:
            click.echo(to_json(status, indent=None))
        else:
            _print(console, status)
            console.line()

    if as_json or not console.is_terminal or console.is_dumb_terminal:
        yield append
        return
    with Live(console=console, screen=True, auto_refresh=False, redirect_stdout=False) as live:
        yield lambda status: live.update(Group(*_screenful(console, status)), refresh=True)


def _screenful(console: Console, status: NodeStatus | str) -> list[Text]:
    if isinstance(status, str):
        return [terminal.text(f"No values: {status}", "bold red")]
    lines, room = list(lines_of(status, console)), console.height
    if len(lines) > room:
        lines[room - 1 :] = [Text(f"{len(lines) - room + 1} more lines do not fit.", "reverse")]
    return lines


def _ask(client: Client) -> NodeStatus:
    return client.ask(ShowStatus(), ShownStatus).status


def _print(console: Console, status: NodeStatus) -> None:
    console.print(Text("\n").join(lines_of(status, console)), soft_wrap=True)
