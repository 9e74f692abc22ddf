"""The tables and CSV of `gpuwarden report job`, `jobs` and `pod`."""

from collections.abc import Sequence
from typing import Any

from msgspec.structs import asdict

from gpuwarden.base.durations import format_duration
from gpuwarden.base.text import first_few
from gpuwarden.cli.arguments import say
from gpuwarden.cli.report_output import (
    ESTIMATED_ENERGY,
    USE_NUMBERS,
    print_findings,
    print_table,
    to_csv,
    use_cells,
)
from gpuwarden.cli.terminal import chart
from gpuwarden.model.status_words import UNKNOWN
from gpuwarden.reports.figures import Accuracy, DeviceUse, RunFigures, Total
from gpuwarden.reports.holding import HoldingReport, JobList

# With more devices, a report on several jobs has only a row for each job.
_MAX_DEVICES = 32
_MAX_NODES = 2


def print_holding(report: HoldingReport) -> None:
    name = f"{report.name} ({report.job_name})" if report.job_name else report.name
    say(f"{report.report.capitalize()} {name}, {report.start} to {report.end}")
    for owner in report.owners:
        say(", ".join(f"{name} {text}" for name, text in owner.items()))
    is_brief = len({each.id for each in report.runs}) > 1 and len(report.devices) > _MAX_DEVICES
    if len(report.runs) > 1:
        _print_runs(report.runs, report.total)
    if is_brief:
        say(f"To see a job's devices, give its id, such as {report.runs[0].id}.")
    else:
        _print_devices(report)
    if any(each.is_running for each in report.runs):
        say(f"The {report.report} was still running at {report.end}.")
    _print_notes(report)
    say()
    print_findings([each.text for each in report.findings])


def print_list(report: JobList) -> None:
    say(f"Jobs of {report.user}, {report.start} to {report.end}")
    _print_runs(report.runs, report.total)
    _print_notes(report)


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


def _print_runs(runs: Sequence[RunFigures], total: Total) -> None:
    has_reruns = any(each.run for each in runs)
    is_mixed = len({each.is_estimate for each in runs}) > 1
    rows = [
        {
            "Job": each.id or "",
            "Run": str(each.run) if has_reruns else "",
            "Name": each.job_name or "",
            "Nodes": first_few(each.nodes, _MAX_NODES) or UNKNOWN,
            "Start": each.start,
            "End": "running" if each.is_running else each.end,
            "Held": format_duration(each.seconds),
            **use_cells(each),
            "Accuracy": ("estimate" if each.is_estimate else "exact") if is_mixed else "",
        }
        for each in runs
    ]
    _print_rows(rows, total)


def _print_devices(report: HoldingReport) -> None:
    has_jobs = any(each.id not in (None, report.name) for each in report.runs)
    has_reruns = any(each.run for each in report.runs)
    is_plain = {x.accuracy for x in report.devices} in ({Accuracy.EXACT}, {Accuracy.ESTIMATE})
    timeline = f"Timeline ({format_duration(report.timeline_step_seconds)} each)"
    rows = [
        {
            "Job": (each.id or "") if has_jobs else "",
            "Run": str(each.run) if has_reruns else "",
            "Node": each.node_name or UNKNOWN,
            "GPU": _device(each),
            "Type": each.profile or each.model or UNKNOWN,
            "Held": format_duration(each.held_seconds),
            **use_cells(each),
            "Accuracy": "" if is_plain else each.accuracy,
            timeline: chart(each.timeline),
        }
        for each in report.devices
    ]
    _print_rows(rows, report.total)


def _print_rows(rows: list[dict[str, str]], total: Total) -> None:
    """Print the rows, and their total if there are several."""
    if len(rows) > 1:
        first = next(name for name in rows[0] if any(row[name] for row in rows))
        rows = [*rows, {first: "Total", **use_cells(total)}]
    print_table(rows, USE_NUMBERS)


def _print_notes(report: HoldingReport | JobList) -> None:
    if not report.is_estimate:
        say("The totals are exact: the agents counted them.")
    elif all(each.is_estimate for each in report.runs):
        say(
            "These figures are an estimate. Exact ones need the totals of --owner-totals "
            "from every node.",
        )
    else:
        say("The total is an estimate, since some of its rows are.")
    if report.total.energy_is_estimate:
        say(ESTIMATED_ENERGY)
    for note in report.notes:
        say(note)


def _device(use: DeviceUse) -> str:
    gpu = use.gpu or use.uuid or "all held"
    return f"{gpu}.{use.gpu_instance_id}" if use.gpu_instance_id else gpu
