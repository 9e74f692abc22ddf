"""`gpuwarden report`, and its tables and CSV."""

import contextlib
import csv
import io
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import click
import msgspec
from rich.console import Console
from rich.table import Table

from gpuwarden.base.durations import format_duration, parse_duration
from gpuwarden.base.errors import InputError, located
from gpuwarden.base.text import one_line, quoted
from gpuwarden.cli import terminal
from gpuwarden.cli.arguments import warn
from gpuwarden.cli.json_output import to_json
from gpuwarden.reports import search
from gpuwarden.reports.access import load_access
from gpuwarden.reports.holding import DeviceUse, HoldingReport, Total, holding_report
from gpuwarden.reports.idle import GROUPINGS, IdleOwner, IdleReport, idle_report
from gpuwarden.reports.period import Period, parse_period
from gpuwarden.reports.promql import label_matchers
from gpuwarden.reports.server import Server

_TABLE_ROWS = 20
_FILE = click.Path(path_type=Path)
_EPILOG = """A TIME is a duration such as 90m or 7d, or a date such as 2026-03-01 or
2026-03-01T14:00. A date without an offset is in UTC. Instead of a file, you can put the token in
GPUWARDEN_PROMETHEUS_TOKEN or the password in GPUWARDEN_PROMETHEUS_PASSWORD."""
_MISSING = "n/a"
_BARS = "▁▂▃▄▅▆▇█"
_ASCII_BARS = "_.:-=+*#"
# Wide enough that no figure is cut short. A narrow terminal wraps the line instead.
_WIDTH = 10_000
# The part of an owner's hours that may be unmeasured without a note. A little nearly always is.
_MUCH_UNMEASURED = 0.1
_FORMULA_STARTS = ("=", "+", "-", "@")


def _connection(name: str, metavar: str, text: str, **more: Any) -> click.Option:
    variable = f"GPUWARDEN_PROMETHEUS_{name.upper().replace('-', '_')}"
    return click.Option([f"--{name}"], metavar=metavar, envvar=variable, help=text, **more)


def _command(since: str) -> Callable[[Callable[..., None]], click.Command]:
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
    with _request(given) as (server, period, filters):
        _show(holding_report(server, search.job(job_id, filters), period), given)


@_command(since="60d")
@click.argument("name", metavar="NAMESPACE/NAME")
def pod(name: str, **given: Any) -> None:
    """Show one pod's GPU-hours, activity, peak memory and energy."""
    with _request(given) as (server, period, filters):
        _show(holding_report(server, search.pod(name, filters), period), given)


@_command(since="24h")
@click.option(
    "--by",
    type=click.Choice(list(GROUPINGS)),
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
    help="The time resolution.  [default: 5s to 5m, depending on the period]",
)
def idle(by: str, top: int | None, step: str | None, **given: Any) -> None:
    """Rank owners by the GPU-hours that they held and left idle."""
    seconds = None if step is None else _parse_step(step)
    if top is None and not given["as_json"] and not given["as_csv"]:
        top = _TABLE_ROWS
    with _request(given) as (server, period, filters):
        _show(idle_report(server, by, period, filters, seconds, top), given)


def _parse_step(text: str) -> int:
    with located("--step"):
        seconds = parse_duration(text)
    if seconds < 1 or seconds % 1:
        raise InputError(f"--step: {quoted(text)} is not 1 or more whole seconds; write 30s or 5m")
    return int(seconds)


@contextlib.contextmanager
def _request(given: dict[str, Any]) -> Iterator[tuple[Server, Period, tuple[str, ...]]]:
    if given["as_json"] and given["as_csv"]:
        raise InputError("--json and --csv exclude each other; give one of them")
    names = ("token_file", "username", "password_file", "ca_file", "tenant")
    access = load_access(given["prometheus"], os.environ, **{name: given[name] for name in names})
    server = Server(access, given["timeout"])
    period = parse_period(given["since"], given["until"], time.time())
    try:
        yield server, period, label_matchers(given["label"])
    except MemoryError:
        raise InputError(
            "the report does not fit into memory; narrow it with --label, --since or --until"
        ) from None
    finally:
        # Show them after a failure too, since a partial answer may be why a job was not found.
        for warning in server.warnings:
            warn(f"the server warns: {warning}")


def _show(result: HoldingReport | IdleReport, given: dict[str, Any]) -> None:
    if given["as_json"]:
        click.echo(to_json(result))
    elif given["as_csv"]:
        click.echo(_as_csv(result), nl=False)
        for note in getattr(result, "notes", ()):
            warn(note)
    elif isinstance(result, HoldingReport):
        _print_holding(Console(width=_WIDTH), result)
    else:
        _print_idle(Console(width=_WIDTH), result)


def _print_holding(console: Console, report: HoldingReport) -> None:
    bars = _BARS if console.encoding.startswith("utf") else _ASCII_BARS
    _say(console, f"{report.report.capitalize()} {report.name}, {report.start} to {report.end}")
    for owner in report.owners:
        _say(console, ", ".join(f"{name} {text}" for name, text in owner.items()))
    rows = [
        [
            *(each.node_name or _MISSING, _device(each), each.profile or each.model or _MISSING),
            *(format_duration(each.held_seconds), *_figures(each), _timeline(each.timeline, bars)),
        ]
        for each in report.devices
    ]
    if len(rows) > 1:
        rows.append(["Total", "", "", "", *_figures(report.total), ""])
    figures = ("Held", "GPU-hours", "Activity", "Peak memory", "Energy")
    timeline = f"Timeline ({format_duration(report.timeline_step_seconds)} each)"
    _print_table(console, ("Node", "GPU", "Type", *figures, timeline), figures, rows)
    if report.total.energy_is_estimate:
        _say(
            console, "~ marks an estimate: the whole GPU's energy, divided by slice size or share."
        )
    for note in report.notes:
        _say(console, note)


def _print_idle(console: Console, report: IdleReport) -> None:
    step = format_duration(report.step_seconds)
    _say(console, f"Idle GPU-hours by {report.by}, {report.start} to {report.end}, in {step} steps")
    rows = [[str(rank), *_idle_cells(each)] for rank, each in enumerate(report.ranking, 1)]
    rows += [["", *_idle_cells(each)] for each in report.unmeasured]
    labels = (report.ranking or report.unmeasured)[0].owner
    names = (name.removesuffix("_id").capitalize() for name in labels)
    figures = ("Idle", "Held", "Unmeasured", "Idle of measured")
    _print_table(console, ("#", *names, *figures), ("#", *figures), rows)
    if report.unmeasured:
        _say(console, "Owners without a rank were never measured. They may have been busy or idle.")
    shown = (*report.ranking, *report.unmeasured)
    if any(each.unmeasured_gpu_hours > _MUCH_UNMEASURED * each.gpu_hours for each in shown):
        _say(
            console,
            "If an owner held a device for only part of a --step, that time counts as unmeasured, "
            "unless the device was idle throughout. For short jobs, try a shorter --step.",
        )
    if report.omitted:
        _say(console, f"{report.omitted} more owners are not shown. Raise --top to see them.")


def _print_table(
    console: Console, headers: Sequence[str], numbers: Sequence[str], rows: Iterable[Sequence[str]]
) -> None:
    table = Table(box=None, pad_edge=False)
    for header in headers:
        table.add_column(header, justify="right" if header in numbers else "left")
    for row in rows:
        table.add_row(*(terminal.text(cell) for cell in row))
    console.print("", table, "")


def _say(console: Console, line: str) -> None:
    console.print(terminal.text(line))


def _device(use: DeviceUse) -> str:
    gpu = use.gpu or use.uuid
    return f"{gpu}.{use.gpu_instance_id}" if use.gpu_instance_id else gpu


def _figures(use: DeviceUse | Total) -> list[str]:
    memory, energy = use.peak_memory_bytes, use.energy_joules
    mark = "~" if use.energy_is_estimate else ""
    return [
        _hours(use.gpu_hours),
        _percent(use.mean_activity),
        _MISSING if memory is None else _size(memory),
        _MISSING if energy is None else mark + _watt_hours(energy / 3600),
    ]


def _idle_cells(row: IdleOwner) -> list[str]:
    return [
        *(text or _MISSING for text in row.owner.values()),
        *map(_hours, (row.idle_gpu_hours, row.gpu_hours, row.unmeasured_gpu_hours)),
        _percent(row.idle_ratio),
    ]


def _hours(hours: float | None) -> str:
    if hours is None:
        return _MISSING
    return f"{hours:.4f}" if 0 < hours < 0.1 else f"{hours:.2f}"


def _percent(ratio: float | None) -> str:
    return _MISSING if ratio is None else f"{ratio:.0%}"


def _size(size: int) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.0f} MiB"


def _watt_hours(amount: float) -> str:
    return f"{amount / 1000:.2f} kWh" if amount >= 1000 else f"{amount:.2f} Wh"


def _timeline(means: Sequence[float | None], bars: str) -> str:
    return "".join(" " if each is None else bars[round(each * (len(bars) - 1))] for each in means)


def _as_csv(report: HoldingReport | IdleReport) -> bytes:
    rows = _device_rows(report) if isinstance(report, HoldingReport) else _owner_rows(report)
    text = io.StringIO()
    # With all text quoted, a spreadsheet that splits at semicolons finds no new cell in it.
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerow(rows[0])
    writer.writerows([_cell(value) for value in row.values()] for row in rows)
    return text.getvalue().encode()


def _device_rows(report: HoldingReport) -> list[dict[str, Any]]:
    rows = []
    for device in report.devices:
        figures = msgspec.structs.asdict(device)
        del figures["tenures"], figures["timeline"]
        span = {"start": device.tenures[0].start, "end": device.tenures[-1].end}
        rows.append({report.report: report.name} | figures | span)
    return rows


def _owner_rows(report: IdleReport) -> list[dict[str, Any]]:
    rows = []
    for rank, row in (*enumerate(report.ranking, 1), *((None, x) for x in report.unmeasured)):
        figures = msgspec.structs.asdict(row)
        owner = figures.pop("owner")
        rows.append({"rank": rank} | owner | figures | {"start": report.start, "end": report.end})
    return rows


def _cell(value: object) -> object:
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, str):
        return value
    text = one_line(value)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text
