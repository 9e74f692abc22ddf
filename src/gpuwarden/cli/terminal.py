"""What the commands that draw on a terminal share."""

import os
import sys

from rich.console import Console
from rich.text import Text

from gpuwarden.base.text import one_line
from gpuwarden.model.status_words import Severity

STYLES = {
    Severity.GOOD: "green",
    Severity.PLAIN: "dim",
    Severity.WARNING: "yellow",
    Severity.BAD: "bold red",
}
_PIPE_WIDTH = 80


def open_console() -> Console:
    """Return a console for standard output. Into a pipe it writes 80 columns of plain text."""
    is_terminal = sys.stdout.isatty()
    is_plain = bool(os.environ.get("NO_COLOR")) or not is_terminal
    return Console(
        width=None if is_terminal else _PIPE_WIDTH,
        force_terminal=is_terminal,
        color_system=None if is_plain else "auto",
    )


def can_draw() -> bool:
    """Tell whether standard output can show characters beyond ASCII."""
    return sys.stdout.encoding.lower().startswith("utf")


def text(content: str, style: str = "") -> Text:
    """Wrap untrusted text, so that it is shown without markup or control characters."""
    encoding = sys.stdout.encoding
    return Text(one_line(content).encode(encoding, "backslashreplace").decode(encoding), style)


def hanging(console: Console, lead: Text | str, body: Text) -> list[Text]:
    """Wrap `body` to the console's width, with `lead` before its first line."""
    lines = body.wrap(console, max(20, console.width - len(lead)), overflow="fold")
    for line in lines:
        line.rstrip()
    return [Text.assemble(" " * len(lead) if n else lead, line) for n, line in enumerate(lines)]
