"""The tables, figures and CSV of the reports and of `gpuwarden usage`."""

import csv
import io
from collections.abc import Collection, Iterable, Mapping, Sequence

from rich.console import Console
from rich.table import Table

from gpuwarden.base.text import one_line
from gpuwarden.cli.arguments import say
from gpuwarden.cli.terminal import format_memory, format_percent, text
from gpuwarden.model.status_words import UNKNOWN
from gpuwarden.reports.figures import DeviceUse, RunFigures, Total

# The columns that are aligned to the right in the tables of jobs and pods.
USE_NUMBERS = ("Run", "Held", "GPU-hours", "Activity", "Peak memory", "Energy")
ESTIMATED_ENERGY = "~ marks an estimate: the whole GPU's energy, divided by slice size or share."
# Wide enough that no figure is cut short. A narrow terminal wraps the line instead.
_WIDTH = 10_000
_FORMULA_STARTS = ("=", "+", "-", "@")


def print_table(rows: Sequence[Mapping[str, str]], numbers: Collection[str]) -> None:
    """Print the first row's columns, except the empty ones. `numbers` are aligned to the right."""
    headers = [name for name in rows[0] if any(row.get(name, "").strip() for row in rows)]
    table = Table(box=None, pad_edge=False)
    for header in headers:
        table.add_column(header, justify="right" if header in numbers else "left")
    for row in rows:
        table.add_row(*(text(row.get(name, "")) for name in headers))
    Console(width=_WIDTH).print("", table, "")


def print_findings(findings: Sequence[str]) -> None:
    say("Findings:" if findings else "No findings.")
    for each in findings:
        say(f"  {each}")


def use_cells(use: DeviceUse | RunFigures | Total) -> dict[str, str]:
    """Return the figures of a row, by their columns."""
    mark = "~" if use.energy_is_estimate and use.energy_joules is not None else ""
    return {
        "GPU-hours": format_hours(use.gpu_hours),
        "Activity": format_percent(use.mean_activity),
        "Peak memory": format_memory(use.peak_memory_bytes),
        "Energy": mark + format_energy(use.energy_joules),
    }


def format_hours(hours: float | None) -> str:
    if hours is None:
        return UNKNOWN
    return f"{hours:.4f}" if 0 < hours < 0.1 else f"{hours:.2f}"


def format_energy(joules: float | None) -> str:
    if joules is None:
        return UNKNOWN
    watt_hours = joules / 3600
    return f"{watt_hours / 1000:.2f} kWh" if watt_hours >= 1000 else f"{watt_hours:.2f} Wh"


def to_csv(rows: Iterable[Mapping[str, object]], columns: Iterable[str]) -> bytes:
    """Write the rows so that a spreadsheet runs none of their text. None is an empty cell."""
    output, names = io.StringIO(), list(columns)
    # With all text quoted, a spreadsheet that splits at semicolons finds no new cell in it.
    writer = csv.writer(output, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerow(names)
    writer.writerows([_cell(row.get(name)) for name in names] for row in rows)
    return output.getvalue().encode()


def _cell(value: object) -> object:
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, str):
        return value
    line = one_line(value)
    return f"'{line}" if line.lstrip().startswith(_FORMULA_STARTS) else line
