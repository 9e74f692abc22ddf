"""Reports for the terminal."""

from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from gpuwarden.base.text import one_line
from gpuwarden.reports.holding import DeviceUse, HoldingReport, Total
from gpuwarden.reports.idle import IdleReport, Waste
from gpuwarden.reports.period import spell

_MISSING = "n/a"
_BARS = "▁▂▃▄▅▆▇█"
_ASCII_BARS = "_.:-=+*#"
# So that no figure is ever cut short. A narrow terminal wraps the line instead.
_WIDTH = 10_000
# Of an owner's hours. Nearly every tenure loses a little at its ends.
_MUCH_UNMEASURED = 0.1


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
            *(spell(each.held_seconds), *_figures(each), _timeline(each.timeline, bars)),
        ]
        for each in report.devices
    ]
    if len(rows) > 1:
        rows.append(["Total", "", "", "", *_figures(report.total), ""])
    figures = ("Held", "GPU-hours", "Activity", "Peak memory", "Energy")
    timeline = f"Timeline ({spell(report.timeline_step_seconds)} each)"
    _print_table(console, ("Node", "GPU", "Type", *figures, timeline), figures, rows)
    if report.total.energy_is_estimate:
        _say(console, "~ marks an estimate: the board's energy, divided by shares.")
    for note in report.notes:
        _say(console, note)


def _print_idle(console: Console, report: IdleReport) -> None:
    step = spell(report.step_seconds)
    _say(console, f"Idle GPU-hours by {report.by}, {report.start} to {report.end}, in {step} steps")
    rows = [[str(rank), *_waste(each)] for rank, each in enumerate(report.ranking, 1)]
    rows += [["", *_waste(each)] for each in report.unmeasured]
    labels = (report.ranking or report.unmeasured)[0].owner
    names = (name.removesuffix("_id").capitalize() for name in labels)
    figures = ("Idle", "Held", "Unmeasured", "Idle of measured")
    _print_table(console, ("#", *names, *figures), ("#", *figures), rows)
    if report.unmeasured:
        _say(console, "Those without a rank have no measured activity, and may be busy or idle.")
    shown = (*report.ranking, *report.unmeasured)
    if any(each.unmeasured_gpu_hours > _MUCH_UNMEASURED * each.gpu_hours for each in shown):
        _say(
            console,
            "A step that an owner held only in part is unmeasured, unless the device was idle "
            "all through it. For short jobs, try a shorter --step.",
        )
    if report.omitted:
        _say(console, f"{report.omitted} more are not shown; raise --top.")


def _print_table(
    console: Console, headers: Sequence[str], numbers: Sequence[str], rows: Iterable[Sequence[str]]
) -> None:
    table = Table(box=None, pad_edge=False)
    for header in headers:
        table.add_column(header, justify="right" if header in numbers else "left")
    for row in rows:
        table.add_row(*(_plain(console, cell) for cell in row))
    console.print("", table, "")


def _say(console: Console, line: str) -> None:
    console.print(_plain(console, line))


def _plain(console: Console, text: str) -> Text:
    """Label values are anybody's text, and must be neither markup nor control characters."""
    encoding = console.encoding
    return Text(one_line(text).encode(encoding, "backslashreplace").decode(encoding))


def _device(use: DeviceUse) -> str:
    gpu = use.gpu or use.uuid
    return f"{gpu}.{use.gpu_instance_id}" if use.gpu_instance_id else gpu


def _figures(use: DeviceUse | Total) -> list[str]:
    memory, energy = use.peak_memory_bytes, use.energy_joules
    return [
        _hours(use.gpu_hours),
        _percent(use.mean_activity),
        _MISSING if memory is None else _size(memory),
        _MISSING if energy is None else "~" * use.energy_is_estimate + _watt_hours(energy / 3600),
    ]


def _waste(waste: Waste) -> list[str]:
    return [
        *(text or _MISSING for text in waste.owner.values()),
        *map(_hours, (waste.idle_gpu_hours, waste.gpu_hours, waste.unmeasured_gpu_hours)),
        _percent(waste.idle_ratio),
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
