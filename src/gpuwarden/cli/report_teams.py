"""`gpuwarden report idle` and `gpuwarden report usage`."""

from collections.abc import Mapping
from typing import Any

import click
import msgspec

from gpuwarden.base.durations import format_duration, parse_duration
from gpuwarden.base.errors import InputError, located
from gpuwarden.base.text import counted, quoted
from gpuwarden.cli.arguments import say, warn
from gpuwarden.cli.json_output import to_json
from gpuwarden.cli.report_options import report_command, request
from gpuwarden.cli.report_output import format_energy, format_hours, print_table, to_csv
from gpuwarden.cli.terminal import format_percent
from gpuwarden.model.status_words import UNKNOWN
from gpuwarden.reports import bill
from gpuwarden.reports.idle import GROUPINGS, IdleOwner, IdleReport, idle_report
from gpuwarden.reports.prices import parse_prices

_TABLE_ROWS = 20
# The part of an owner's hours that may be unmeasured without a note. A little nearly always is.
_MUCH_UNMEASURED = 0.1


@report_command(since="24h")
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
    help="The time resolution where there are no counters.  [default: 5s to 5m]",
)
def idle(by: str, top: int | None, step: str | None, **given: Any) -> None:
    """Rank owners by the GPU-hours that they held and left idle."""
    seconds = None if step is None else _parse_step(step)
    if top is None and not given["as_json"] and not given["as_csv"]:
        top = _TABLE_ROWS
    with request(given) as (server, period, selection):
        report = idle_report(server, by, period, selection, seconds, top)
    if given["as_json"]:
        click.echo(to_json(report))
    elif given["as_csv"]:
        rows = _owner_rows(report)
        click.echo(to_csv(rows, rows[0]), nl=False)
    else:
        _print_idle(report)


@report_command(since="30d")
@click.option(
    "--by",
    type=click.Choice(list(bill.GROUPINGS)),
    default="account",
    show_default=True,
    help="What each row stands for.",
)
@click.option(
    "--price",
    metavar="[MODEL=]AMOUNT",
    multiple=True,
    help="The price of a GPU-hour, such as H100=2.50. Without a model, of all others. Repeatable.",
)
def usage(by: str, price: tuple[str, ...], **given: Any) -> None:
    """Show each team's exact GPU-hours and energy, and what they cost."""
    prices = parse_prices(price)
    with request(given) as (server, period, selection):
        report = bill.bill(server, by, period, selection, prices)
    if given["as_json"]:
        click.echo(to_json(report))
    elif given["as_csv"]:
        span = {"start": report.start, "end": report.end}
        columns = (*report.rows[0].owner, *bill.BillFigures.__struct_fields__, *span)
        rows = (msgspec.structs.asdict(row) | row.owner | span for row in report.rows)
        click.echo(to_csv(rows, columns), nl=False)
        for note in report.notes:
            warn(note)
    else:
        _print_bill(report, has_costs=bool(prices))


COMMANDS = (usage, idle)


def _parse_step(text: str) -> int:
    with located("--step"):
        if (seconds := parse_duration(text)) < 1 or seconds % 1:
            raise InputError(f"{quoted(text)} is not 1 or more whole seconds; write 30s or 5m")
    return int(seconds)


def _print_bill(report: bill.Bill, *, has_costs: bool) -> None:
    def cells(row: bill.BillFigures) -> dict[str, str]:
        cost = UNKNOWN if row.cost is None else f"{row.cost:.2f}"
        return {
            "GPU-hours": format_hours(row.gpu_hours),
            "Busy": format_hours(row.busy_gpu_hours),
            "Idle": format_hours(row.idle_gpu_hours),
            "Unmeasured": format_hours(max(0.0, row.gpu_hours - row.measured_gpu_hours)),
            "Energy": format_energy(row.energy_joules),
            "Cost": cost if has_costs else "",
        }

    say(f"Usage by {report.by}, {report.start} to {report.end}")
    rows, total = [_owner_cells(e.owner) | cells(e) for e in report.rows], cells(report.total)
    first = next(iter(rows[0]))
    print_table([*rows, {first: "Total", **total}], numbers=total)
    for note in report.notes:
        say(note)


def _print_idle(report: IdleReport) -> None:
    steps = f"estimated in {format_duration(report.step_seconds)} steps"
    method = {"counters": "as the agents counted", "scrapes": steps}.get(
        report.method, f"as the agents counted, and where they did not, {steps}"
    )
    say(f"Idle GPU-hours by {report.by}, {report.start} to {report.end}, {method}")
    rows = [
        {"#": str(rank or ""), **_owner_cells(each.owner), **_idle_cells(each)}
        for rank, each in _ranked(report)
    ]
    print_table(rows, numbers=("#", "Idle", "Held", "Unmeasured", "Idle of measured"))
    if report.unmeasured:
        say("Owners without a rank were never measured. They may have been busy or idle.")
    shown = (*report.ranking, *report.unmeasured)
    is_much = any(each.unmeasured_gpu_hours > _MUCH_UNMEASURED * each.gpu_hours for each in shown)
    if is_much and report.method != "counters":
        say(
            "If an owner held a device for only part of a --step, that time counts as unmeasured, "
            "unless the device was idle throughout. For short jobs, try a shorter --step.",
        )
    if report.omitted:
        say(f"Raise --top to see {counted(report.omitted, 'more owner')}.")


def _owner_cells(owner: Mapping[str, str | None]) -> dict[str, str]:
    return {name.removesuffix("_id").capitalize(): text or UNKNOWN for name, text in owner.items()}


def _idle_cells(row: IdleOwner) -> dict[str, str]:
    return {
        "Idle": format_hours(row.idle_gpu_hours),
        "Held": format_hours(row.gpu_hours),
        "Unmeasured": format_hours(row.unmeasured_gpu_hours),
        "Idle of measured": format_percent(row.idle_ratio),
    }


def _ranked(report: IdleReport) -> list[tuple[int | None, IdleOwner]]:
    return [*enumerate(report.ranking, 1), *((None, each) for each in report.unmeasured)]


def _owner_rows(report: IdleReport) -> list[dict[str, Any]]:
    rows = []
    for rank, row in _ranked(report):
        figures = msgspec.structs.asdict(row)
        owner = figures.pop("owner")
        rows.append({"rank": rank} | owner | figures | {"start": report.start, "end": report.end})
    return rows
