"""The options that all reports share, and the connection that they describe."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import click
from rich.console import Console
from rich.progress import Progress

from gpuwarden.base.errors import InputError
from gpuwarden.cli.arguments import check_one_format, parse_timeout, warn
from gpuwarden.reports.access import load_access
from gpuwarden.reports.period import Period, parse_period
from gpuwarden.reports.promql import OwnerSelection, parse_labels
from gpuwarden.reports.server import PrometheusClient, ShowProgress

_PROGRESS_AFTER = 1.0
_FILE = click.Path(path_type=Path)
_EPILOG = """A TIME is a duration such as 90m or 7d, or a date such as 2026-03-01 or
2026-03-01T14:00. A date without an offset is in UTC. Instead of a file, you can put the token in
GPUWARDEN_PROMETHEUS_TOKEN or the password in GPUWARDEN_PROMETHEUS_PASSWORD."""


def _connection(name: str, metavar: str, text: str, **more: Any) -> click.Option:
    variable = f"GPUWARDEN_PROMETHEUS_{name.upper().replace('-', '_')}"
    return click.Option([f"--{name}"], metavar=metavar, envvar=variable, help=text, **more)


def report_command(since: str) -> Callable[[Callable[..., None]], click.Command]:
    """Return a decorator that makes a command with the options that every report has."""
    # fmt: off
    options: list[click.Parameter] = [
        click.Option(["--prometheus"], metavar="URL", envvar="GPUWARDEN_PROMETHEUS",
                     show_envvar=True, required=True, help="The server's URL, without /api/v1."),
        click.Option(["--since"], metavar="TIME", default=since, show_default=True,
                     help="When the period begins. A duration counts back from --until."),
        click.Option(["--until"], metavar="TIME", help="When the period ends.  [default: now]"),
        click.Option(["--label"], metavar="NAME=VALUE", multiple=True,
                     help="Count only owners with this label, such as cluster=east. Repeatable."),
        click.Option(["--json", "as_json"], is_flag=True, help="Print JSON."),
        click.Option(["--csv", "as_csv"], is_flag=True, help="Print CSV."),
        _connection("token-file", "FILE", "A file with a bearer token.", type=_FILE),
        _connection("username", "NAME", "The user for basic authentication."),
        _connection("password-file", "FILE", "A file with that user's password.", type=_FILE),
        _connection("ca-file", "FILE", "The certificates to trust, as PEM.", type=_FILE),
        _connection("tenant", "ID", "The tenant, for Mimir or Cortex."),
        _connection("timeout", "DURATION", "How long to wait for each answer.",
                    default="150s", show_default=True),
    ]
    # fmt: on
    return click.command(params=options, epilog=_EPILOG)


@contextlib.contextmanager
def request(given: dict[str, Any]) -> Iterator[tuple[PrometheusClient, Period, OwnerSelection]]:
    """Connect to the server. Yield it, the period, and the owners that --label chooses."""
    check_one_format(as_json=given["as_json"], as_csv=given["as_csv"])
    names = ("token_file", "username", "password_file", "ca_file", "tenant")
    access = load_access(given["prometheus"], os.environ, **{name: given[name] for name in names})
    server = PrometheusClient(access, parse_timeout(given["timeout"], longest="24h"))
    period = parse_period(given["since"], given["until"], time.time())
    try:
        with _progress_bar() as server.progress:
            yield server, period, parse_labels(given["label"])
    except MemoryError:
        raise InputError(
            "the report does not fit into memory; narrow it with --label, --since or --until"
        ) from None
    finally:
        # Show them after a failure too, since a partial answer may be why a job was not found.
        for warning in server.warnings:
            warn(f"the server warns: {warning}")


@contextlib.contextmanager
def _progress_bar() -> Iterator[ShowProgress]:
    """Show progress on a terminal's standard error, once the report has taken a moment."""
    console, began = Console(stderr=True), time.monotonic()
    bar = Progress(console=console, transient=True, redirect_stdout=False)
    task = bar.add_task("")

    def show(activity: str, done: int, total: int) -> None:
        bar.update(task, description=activity, completed=done, total=total)
        if console.is_terminal and time.monotonic() - began >= _PROGRESS_AFTER:
            bar.start()

    try:
        yield show
    finally:
        if bar.live.is_started:
            bar.stop()
