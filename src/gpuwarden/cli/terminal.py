"""What the commands that draw on a terminal share."""

import math
import os
import sys
from collections.abc import Collection, Sequence

from rich.console import Console
from rich.text import Text

from gpuwarden.base.text import format_size
from gpuwarden.cli.arguments import can_draw, printable
from gpuwarden.model import status_words as words
from gpuwarden.model.status import DeviceStatus
from gpuwarden.model.status_words import UNKNOWN, Severity

STYLES = {
    Severity.GOOD: "green",
    Severity.PLAIN: "dim",
    Severity.WARNING: "yellow",
    Severity.BAD: "bold red",
}
_PIPE_WIDTH = 80
_NARROWEST_COLUMN = 4


def open_console() -> Console:
    """Return a console for standard output. Into a pipe it writes 80 columns of plain text."""
    is_terminal = sys.stdout.isatty()
    is_plain = bool(os.environ.get("NO_COLOR")) or not is_terminal
    return Console(
        width=None if is_terminal else _PIPE_WIDTH,
        force_terminal=is_terminal,
        color_system=None if is_plain else "auto",
    )


def text(content: str, style: str = "") -> Text:
    """Wrap untrusted text, so that it is shown without markup or control characters."""
    return Text(printable(content), style)


def hanging(console: Console, lead: Text | str, body: Text) -> list[Text]:
    """Wrap `body` to the console's width, with `lead` before its first line."""
    lines = body.wrap(console, max(20, console.width - len(lead)), overflow="fold")
    for line in lines:
        line.rstrip()
    return [Text.assemble(" " * len(lead) if n else lead, line) for n, line in enumerate(lines)]


def bar(ratio: float | None, width: int, style: str) -> Text:
    if ratio is None:  # an empty bar would read as idle
        return Text(" " * width)
    full, empty = "█·" if can_draw() else "#."
    filled = round(min(1.0, ratio) * width)
    return Text.assemble((full * filled, style), (empty * (width - filled), "dim"))


def chart(values: Sequence[float | None], most: float = 1.0, gap: str = " ") -> str:
    """Draw a column for each value. The lowest is for 0 alone, and an unknown value is a `gap`."""
    levels = "▁▂▃▄▅▆▇█" if can_draw() else "_.:-=+*#"
    top = len(levels) - 1
    return "".join(
        gap if each is None else levels[min(top, math.ceil(round(each / most, 2) * top))]
        for each in values
    )


def format_percent(ratio: float | None) -> str:
    return UNKNOWN if ratio is None else f"{ratio:.0%}"


def format_memory(size: int | None) -> str:
    return UNKNOWN if size is None else format_size(size)


def format_activity(device: DeviceStatus) -> str:
    """Write the activity, with ~ before it if it is NVML's utilisation."""
    return ("~" if device.activity_source == "utilization" else "") + words.activity(device)


def fit(content: Text, width: int, *, to_right: bool = False) -> Text:
    """Return a copy that is exactly `width` wide. One that had to be cut says so at its end."""
    fitted = content.copy()
    if fitted.cell_len > width:
        mark = "…" if can_draw() else ">"
        fitted.truncate(max(0, width - 1), overflow="crop", pad=True)
        fitted.append(mark[:width])
    fitted.align("right" if to_right else "left", width)
    return fitted


def column_widths(
    rows: Sequence[Sequence[Text]], width: int, flexible: Collection[int]
) -> list[int]:
    """Give each column what it needs, and then narrow the widest `flexible` ones until all fit."""
    widths = [min(width, max(e.cell_len for e in column)) for column in zip(*rows, strict=True)]
    while sum(widths) + len(widths) - 1 > width:
        widest = max(flexible, key=widths.__getitem__)
        if widths[widest] <= _NARROWEST_COLUMN:
            break
        widths[widest] -= 1
    return widths


def row(cells: Sequence[Text], widths: Sequence[int], right: Collection[int] = ()) -> Text:
    """Join cells into a line. The columns with the numbers `right` are aligned to the right."""
    pairs = enumerate(zip(cells, widths, strict=True))
    line = Text(" ").join(fit(cell, width, to_right=n in right) for n, (cell, width) in pairs)
    line.rstrip()
    return line
