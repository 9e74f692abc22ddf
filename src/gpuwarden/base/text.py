"""Cleans up text from users and other programs, and writes times and sizes for people."""

import re
import time
from collections.abc import Sequence


def one_line(text: str) -> str:
    """Replace line ends and other control characters with their escapes."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def brief(text: object, most: int = 100) -> str:
    """Return `text` as one line of at most `most` characters, for a message."""
    shown = one_line(str(text)[: most + 1])
    return shown if len(shown) <= most else f"{shown[:most]}..."


def quoted(text: object) -> str:
    return f"'{brief(text)}'"


def counted(count: int, noun: str) -> str:
    """Write "1 GPU" or "2 GPUs"."""
    return f"{count} {noun}{'' if count == 1 else 's'}"


def first_few(names: Sequence[object], most: int = 3) -> str:
    """List the first names, and count the others: "a, b, c and 2 more"."""
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(str, names[:most])) + more


def utc_time(wall: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(wall))


def without_blanks(text: str) -> str:
    """Remove white space, except between digits, so that "1 2" is refused and not read as 12."""
    return re.sub(r"(?<![0-9]) | (?![0-9])", "", " ".join(text.split()))


def format_size(size: int) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.0f} MiB"
