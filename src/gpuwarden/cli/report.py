"""`gpuwarden report`, and its reports on one job or pod."""

from collections.abc import Sequence
from typing import Any

import click
import msgspec
from rich.console import Console

from gpuwarden.base.durations import format_duration
from gpuwarden.cli import report_teams
from gpuwarden.cli.arguments import warn
from gpuwarden.cli.json_output import to_json
from gpuwarden.cli.report_options import report_command, request
from gpuwarden.cli.report_output import (
    MISSING,
    format_hours,
    format_percent,
    format_size,
    format_watt_hours,
    print_table,
    say,
    to_csv,
    wide_console,
)
from gpuwarden.reports import search
from gpuwarden.reports.holding import DeviceUse, HoldingReport, Total, holding_report

_BARS = "▁▂▃▄▅▆▇█"
_ASCII_BARS = "_.:-=+*#"
_EXAMPLES = """\b
Examples:
  gpuwarden report job 4711 --prometheus http://prometheus:9090
  gpuwarden report idle --by account --prometheus http://prometheus:9090
"""


@click.group(epilog=_EXAMPLES)
def report() -> None:
    """Report past GPU use, from any Prometheus-compatible server."""


@report_command(since="60d")
@click.argument("job_id", metavar="ID")
def job(job_id: str, **given: Any) -> None:
    """Show one job's GPU-hours, activity, peak memory and energy."""
    with request(given) as (server, period, filters):
        found = holding_report(server, search.job(job_id, filters), period)
    _show(found, given)


@report_command(since="60d")
@click.argument("name", metavar="NAMESPACE/NAME")
def pod(name: str, **given: Any) -> None:
    """Show one pod's GPU-hours, activity, peak memory and energy."""
    with request(given) as (server, period, filters):
        found = holding_report(server, search.pod(name, filters), period)
    _show(found, given)


for _each in (job, pod, *report_teams.COMMANDS):
    report.add_command(_each)


def _show(result: HoldingReport, given: dict[str, Any]) -> None:
    if given["as_json"]:
        click.echo(to_json(result))
    elif given["as_csv"]:
        rows = _device_rows(result)
        click.echo(to_csv(rows, rows[0]), nl=False)
        for note in result.notes:
            warn(note)
    else:
        _print_holding(wide_console(), result)


def _print_holding(console: Console, report: HoldingReport) -> None:
    bars = _BARS if console.encoding.startswith("utf") else _ASCII_BARS
    say(console, f"{report.report.capitalize()} {report.name}, {report.start} to {report.end}")
    for owner in report.owners:
        say(console, ", ".join(f"{name} {text}" for name, text in owner.items()))
    rows = [
        [
            *(each.node_name or MISSING, _device(each), each.profile or each.model or MISSING),
            *(format_duration(each.held_seconds), *_figures(each), _timeline(each.timeline, bars)),
        ]
        for each in report.devices
    ]
    if len(rows) > 1:
        rows.append(["Total", "", "", "", *_figures(report.total), ""])
    figures = ("Held", "GPU-hours", "Activity", "Peak memory", "Energy")
    timeline = f"Timeline ({format_duration(report.timeline_step_seconds)} each)"
    print_table(console, ("Node", "GPU", "Type", *figures, timeline), figures, rows)
    if report.total.energy_is_estimate:
        say(console, "~ marks an estimate: the whole GPU's energy, divided by slice size or share.")
    for note in report.notes:
        say(console, note)


def _device(use: DeviceUse) -> str:
    gpu = use.gpu or use.uuid
    return f"{gpu}.{use.gpu_instance_id}" if use.gpu_instance_id else gpu


def _figures(use: DeviceUse | Total) -> list[str]:
    memory, energy = use.peak_memory_bytes, use.energy_joules
    mark = "~" if use.energy_is_estimate else ""
    return [
        format_hours(use.gpu_hours),
        format_percent(use.mean_activity),
        MISSING if memory is None else format_size(memory),
        MISSING if energy is None else mark + format_watt_hours(energy / 3600),
    ]


def _timeline(means: Sequence[float | None], bars: str) -> str:
    return "".join(" " if each is None else bars[round(each * (len(bars) - 1))] for each in means)


def _device_rows(report: HoldingReport) -> list[dict[str, Any]]:
    rows = []
    for device in report.devices:
        figures = msgspec.structs.asdict(device)
        del figures["tenures"], figures["timeline"]
        span = {"start": device.tenures[0].start, "end": device.tenures[-1].end}
        rows.append({report.report: report.name} | figures | span)
    return rows
