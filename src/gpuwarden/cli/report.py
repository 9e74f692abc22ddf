"""`gpuwarden report`. It imports httpx and rich late, so that --help and completion are quick."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from gpuwarden.base.durations import parse_duration
from gpuwarden.base.errors import InputError
from gpuwarden.base.text import one_line, quoted
from gpuwarden.cli.json_output import to_json
from gpuwarden.reports import subject
from gpuwarden.reports.access import load_access
from gpuwarden.reports.period import Period, parse_period
from gpuwarden.reports.promql import label_matchers

if TYPE_CHECKING:
    from gpuwarden.reports.holding import HoldingReport
    from gpuwarden.reports.idle import IdleReport
    from gpuwarden.reports.server import Server

_TABLE_ROWS = 20
_FILE = click.Path(path_type=Path)
_EPILOG = """A TIME is a duration such as 90m or 7d, or a date such as 2026-03-01 or
2026-03-01T14:00. A date without an offset is in UTC. Instead of a file, you can put the token in
GPUWARDEN_PROMETHEUS_TOKEN or the password in GPUWARDEN_PROMETHEUS_PASSWORD."""


class _Request(NamedTuple):
    server: "Server"
    period: Period
    filters: tuple[str, ...]


def _connection(name: str, metavar: str, text: str, **more: Any) -> click.Option:
    variable = f"GPUWARDEN_PROMETHEUS_{name.upper().replace('-', '_')}"
    return click.Option([f"--{name}"], metavar=metavar, envvar=variable, help=text, **more)


def _command(since: str) -> Callable[[Callable[..., None]], click.Command]:
    # fmt: off
    options: list[click.Parameter] = [
        click.Option(["--prometheus"], metavar="URL", envvar="GPUWARDEN_PROMETHEUS",
                     show_envvar=True, required=True, help="The server's URL, with any prefix."),
        click.Option(["--since"], metavar="TIME", default=since, show_default=True,
                     help="Where the period begins. A duration counts back from its end."),
        click.Option(["--until"], metavar="TIME", help="Where the period ends.  [default: now]"),
        click.Option(["--label"], metavar="NAME=VALUE", multiple=True,
                     help="Count only owners with this label, such as cluster=east. Repeatable."),
        click.Option(["--json", "as_json"], is_flag=True, help="Print JSON."),
        click.Option(["--csv", "as_csv"], is_flag=True, help="Print CSV."),
        _connection("token-file", "FILE", "A file with a bearer token.", type=_FILE),
        _connection("username", "NAME", "The user for basic authentication."),
        _connection("password-file", "FILE", "A file with that user's password.", type=_FILE),
        _connection("ca-file", "FILE", "The certificates to trust, as PEM.", type=_FILE),
        _connection("tenant", "ID", "The tenant, for Mimir or Cortex."),
        _connection("timeout", "SECONDS", "How long to wait for each answer.",
                    type=click.IntRange(1, 86_400), default=150, show_default=True),
    ]
    # fmt: on
    return report.command(params=options, epilog=_EPILOG)


_EXAMPLES = """\b
Examples:
  gpuwarden report job 4711 --prometheus http://prometheus:9090
  gpuwarden report idle --by account --prometheus http://prometheus:9090
"""


@click.group(epilog=_EXAMPLES)
def report() -> None:
    """Report past GPU use, from any Prometheus-compatible server."""


@_command(since="60d")
@click.argument("job_id", metavar="ID")
def job(job_id: str, **given: Any) -> None:
    """Show one job's GPU-hours, activity, peak memory and energy."""
    from gpuwarden.reports import holding

    with _request(given) as (server, period, filters):
        _show(holding.holding_report(server, subject.job(job_id, filters), period), given)


@_command(since="60d")
@click.argument("name", metavar="NAMESPACE/NAME")
def pod(name: str, **given: Any) -> None:
    """Show one pod's GPU-hours, activity, peak memory and energy."""
    from gpuwarden.reports import holding

    with _request(given) as (server, period, filters):
        _show(holding.holding_report(server, subject.pod(name, filters), period), given)


@_command(since="24h")
@click.option(
    "--by",
    type=click.Choice(["job", "user", "account", "namespace", "pod"]),
    default="job",
    show_default=True,
    help="The kind of owner to rank.",
)
@click.option(
    "--top",
    type=click.IntRange(1),
    metavar="N",
    help=f"How many owners to list.  [default: {_TABLE_ROWS} in a table, else all]",
)
@click.option(
    "--step",
    metavar="DURATION",
    help="The resolution.  [default: 5s to 5m, depending on the period]",
)
def idle(by: str, top: int | None, step: str | None, **given: Any) -> None:
    """Rank owners by the GPU-hours that they held and left idle."""
    from gpuwarden.reports.idle import idle_report

    seconds = None if step is None else _parse_step(step)
    if top is None and not given["as_json"] and not given["as_csv"]:
        top = _TABLE_ROWS
    with _request(given) as (server, period, filters):
        _show(idle_report(server, by, period, filters, seconds, top), given)


def _parse_step(text: str) -> int:
    try:
        seconds = parse_duration(text)
    except InputError as error:
        raise InputError(f"--step: {error}") from error
    if seconds < 1 or seconds % 1:
        raise InputError(f"--step: {quoted(text)} is not 1 or more whole seconds; write 30s or 5m")
    return int(seconds)


@contextlib.contextmanager
def _request(given: dict[str, Any]) -> Iterator[_Request]:
    from gpuwarden.reports.server import Server

    if given["as_json"] and given["as_csv"]:
        raise InputError("--json and --csv exclude each other; give one of them")
    names = ("token_file", "username", "password_file", "ca_file", "tenant")
    access = load_access(given["prometheus"], os.environ, **{name: given[name] for name in names})
    server = Server(access, given["timeout"])
    period = parse_period(given["since"], given["until"], time.time())
    try:
        yield _Request(server, period, label_matchers(given["label"]))
    except MemoryError:
        raise InputError(
            "the report does not fit into memory; narrow it with --label, --since or --until"
        ) from None
    finally:
        # Show them after a failure too, since a partial answer may be why a job was not found.
        for warning in server.warnings:
            click.echo(f"gpuwarden: the server warns: {one_line(warning)}", err=True)


def _show(result: "HoldingReport | IdleReport", given: dict[str, Any]) -> None:
    from gpuwarden.cli import report_output

    if given["as_json"]:
        click.echo(to_json(result))
    elif given["as_csv"]:
        click.echo(report_output.as_csv(result), nl=False)
        for note in getattr(result, "notes", ()):
            click.echo(f"gpuwarden: {note}", err=True)
    else:
        report_output.print_report(result)
