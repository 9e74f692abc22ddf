"""The tables, figures and CSV of the reports and of `gpuwarden usage`."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence

from rich.console import Console
from rich.table import Table

from gpuwarden.base.text import format_size as format_size
from gpuwarden.base.text import one_line
from gpuwarden.cli import terminal

MISSING = "n/a"
# Wide enough that no figure is cut short. A narrow terminal wraps the line instead.
_WIDTH = 10_000
_FORMULA_STARTS = ("=", "+", "-", "@")


def wide_console() -> Console:
    return Console(width=_WIDTH)


def print_table(
    console: Console, headers: Sequence[str], numbers: Sequence[str], rows: Iterable[Sequence[str]]
) -> None:
    table = Table(box=None, pad_edge=False)
    for header in headers:
        table.add_column(header, justify="right" if header in numbers else "left")
    for row in rows:
        table.add_row(*(terminal.text(cell) for cell in row))
    console.print("", table, "")


def say(console: Console, line: str) -> None:
    console.print(terminal.text(line))


def format_hours(hours: float | None) -> str:
    if hours is None:
        return MISSING
    return f"{hours:.4f}" if 0 < hours < 0.1 else f"{hours:.2f}"


def format_percent(ratio: float | None) -> str:
    return MISSING if ratio is None else f"{ratio:.0%}"


def format_watt_hours(amount: float) -> str:
    return f"{amount / 1000:.2f} kWh" if amount >= 1000 else f"{amount:.2f} Wh"


def to_csv(rows: Iterable[Mapping[str, object]], columns: Iterable[str]) -> bytes:
    """Write the rows so that a spreadsheet runs none of their text. None is an empty cell."""
    text, names = io.StringIO(), list(columns)
    # With all text quoted, a spreadsheet that splits at semicolons finds no new cell in it.
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerow(names)
    writer.writerows([_cell(row.get(name)) for name in names] for row in rows)
    return text.getvalue().encode()


def _cell(value: object) -> object:
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, str):
        return value
    text = one_line(value)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text
