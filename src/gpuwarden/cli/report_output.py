"""Prints reports as tables or as CSV."""

import csv
import io
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec
from rich.console import Console
from rich.table import Table

from gpuwarden.base.durations import format_duration
from gpuwarden.base.text import one_line
from gpuwarden.cli import terminal
from gpuwarden.reports.holding import DeviceUse, HoldingReport, Total
from gpuwarden.reports.idle import IdleOwner, IdleReport

_MISSING = "n/a"
_BARS = "▁▂▃▄▅▆▇█"
_ASCII_BARS = "_.:-=+*#"
# Wide enough that no figure is cut short. A narrow terminal wraps the line instead.
_WIDTH = 10_000
# The part of an owner's hours that may be unmeasured without a note. A little nearly always is.
_MUCH_UNMEASURED = 0.1
_FORMULA_STARTS = ("=", "+", "-", "@")


def print_report(report: HoldingReport | IdleReport) -> None:
    console = Console(width=_WIDTH)
    if isinstance(report, HoldingReport):
        _print_holding(console, report)
    else:
        _print_idle(console, report)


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


def as_csv(report: HoldingReport | IdleReport) -> bytes:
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
