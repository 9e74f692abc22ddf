"""The tables and CSV of `gpuwarden report job`, `jobs` and `pod`."""

from collections.abc import Mapping, Sequence
from typing import Any

from msgspec.structs import asdict
from rich.console import Console

from gpuwarden.base.durations import format_duration
from gpuwarden.cli.report_output import (
    MISSING,
    format_hours,
    format_percent,
    format_size,
    format_watt_hours,
    print_table,
    say,
    to_csv,
)
from gpuwarden.reports.figures import Accuracy, DeviceUse, Run, Total
from gpuwarden.reports.holding import HoldingReport, JobList

_BARS = "▁▂▃▄▅▆▇█"
_ASCII_BARS = "_.:-=+*#"
_NUMBERS = ("Run", "Held", "GPU-hours", "Activity", "Peak memory", "Energy")
# With more devices, a report on several jobs has only a row for each job.
_MAX_DEVICES = 32
_MAX_NODES = 2


def print_holding(console: Console, report: HoldingReport) -> None:
    name = f"{report.name} ({report.job_name})" if report.job_name else report.name
    say(console, f"{report.report.capitalize()} {name}, {report.start} to {report.end}")
    for owner in report.owners:
        say(console, ", ".join(f"{name} {text}" for name, text in owner.items()))
    is_brief = len({each.id for each in report.runs}) > 1 and len(report.devices) > _MAX_DEVICES
    if len(report.runs) > 1:
        _print_runs(console, report.runs, report.total)
    if is_brief:
        say(console, f"To see a job's devices, give its id, such as {report.runs[0].id}.")
    else:
        _print_devices(console, report)
    if any(each.is_running for each in report.runs):
        say(console, f"The {report.report} was still running at {report.end}.")
    _print_notes(console, report)
    say(console, "")
    say(console, "Findings:" if report.findings else "No findings.")
    for finding in report.findings:
        say(console, f"  {finding.text}")


def print_list(console: Console, report: JobList) -> None:
    say(console, f"Jobs of {report.user}, {report.start} to {report.end}")
    _print_runs(console, report.runs, report.total)
    _print_notes(console, report)


def as_csv(report: HoldingReport | JobList) -> bytes:
    if isinstance(report, JobList):
        rows = [asdict(each) | {"nodes": " ".join(each.nodes)} for each in report.runs]
    else:
        names = {each.id: each.job_name for each in report.runs}
        rows = [_device_row(report, each, names[each.id]) for each in report.devices]
    return to_csv(rows, rows[0])


def _device_row(report: HoldingReport, device: DeviceUse, job_name: str | None) -> dict[str, Any]:
    figures = asdict(device)
    del figures["tenures"], figures["timeline"]
    span = {"start": device.tenures[0].start, "end": device.tenures[-1].end}
    # Scripts count columns, so later ones go at the end.
    later = {name: figures.pop(name) for name in ("id", "run", "accuracy")}
    return {report.report: report.name} | figures | span | later | {"job_name": job_name}


def _print_runs(console: Console, runs: Sequence[Run], total: Total) -> None:
    has_reruns = any(each.run for each in runs)
    is_mixed = len({each.is_estimate for each in runs}) > 1
    rows = [
        {
            "Job": each.id or "",
            "Run": str(each.run) if has_reruns else "",
            "Name": each.job_name or "",
            "Nodes": _nodes(each.nodes),
            "Start": each.start,
            "End": "running" if each.is_running else each.end,
            "Held": format_duration(each.seconds),
            **_figures(each),
            "Accuracy": ("estimate" if each.is_estimate else "exact") if is_mixed else "",
        }
        for each in runs
    ]
    _print_rows(console, rows, total)


def _print_devices(console: Console, report: HoldingReport) -> None:
    bars = _BARS if console.encoding.startswith("utf") else _ASCII_BARS
    has_jobs = any(each.id not in (None, report.name) for each in report.runs)
    has_reruns = any(each.run for each in report.runs)
    is_plain = {x.accuracy for x in report.devices} in ({Accuracy.EXACT}, {Accuracy.ESTIMATE})
    timeline = f"Timeline ({format_duration(report.timeline_step_seconds)} each)"
    rows = [
        {
            "Job": (each.id or "") if has_jobs else "",
            "Run": str(each.run) if has_reruns else "",
            "Node": each.node_name or MISSING,
            "GPU": _device(each),
            "Type": each.profile or each.model or MISSING,
            "Held": format_duration(each.held_seconds),
            **_figures(each),
            "Accuracy": "" if is_plain else each.accuracy,
            timeline: _timeline(each.timeline, bars),
        }
        for each in report.devices
    ]
    _print_rows(console, rows, report.total)


def _print_rows(console: Console, rows: list[dict[str, str]], total: Total) -> None:
    """Print the columns that are not empty, and the total of several rows."""
    headers = [name for name in rows[0] if any(row[name].strip() for row in rows)]
    if len(rows) > 1:
        rows = [*rows, {headers[0]: "Total", **_figures(total)}]
    cells = ([row.get(name, "") for name in headers] for row in rows)
    print_table(console, headers, _NUMBERS, cells)


def _print_notes(console: Console, report: HoldingReport | JobList) -> None:
    if not report.is_estimate:
        say(console, "The totals are exact: the agents counted them.")
    elif all(each.is_estimate for each in report.runs):
        say(
            console,
            "These figures are an estimate. Exact ones need the totals of --owner-totals "
            "from every node.",
        )
    else:
        say(console, "The total is an estimate, since some of its rows are.")
    if report.total.energy_is_estimate:
        say(console, "~ marks an estimate: the whole GPU's energy, divided by slice size or share.")
    for note in report.notes:
        say(console, note)


def _nodes(names: Sequence[str]) -> str:
    if len(names) > _MAX_NODES:
        return f"{names[0]} and {len(names) - 1} more"
    return ", ".join(names) or MISSING


def _device(use: DeviceUse) -> str:
    gpu = use.gpu or use.uuid or "all held"
    return f"{gpu}.{use.gpu_instance_id}" if use.gpu_instance_id else gpu


def _figures(use: DeviceUse | Run | Total) -> Mapping[str, str]:
    memory, energy = use.peak_memory_bytes, use.energy_joules
    mark = "~" if use.energy_is_estimate else ""
    return {
        "GPU-hours": format_hours(use.gpu_hours),
        "Activity": format_percent(use.mean_activity),
        "Peak memory": MISSING if memory is None else format_size(memory),
        "Energy": MISSING if energy is None else mark + format_watt_hours(energy / 3600),
    }


def _timeline(means: Sequence[float | None], bars: str) -> str:
    return "".join(" " if each is None else bars[round(each * (len(bars) - 1))] for each in means)
