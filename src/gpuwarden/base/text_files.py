"""Reads the text files that people write."""

import math
import os
from pathlib import Path
from typing import NamedTuple

from gpuwarden.base.errors import InputError
from gpuwarden.base.text import brief

SIZE_LIMIT = 2**20
STANDARD_INPUT = "standard input"

# The documented encodings. Where several fit a file, the first wins. UTF-16 without a byte order
# mark is last, because almost any even number of bytes is valid in it.
_RANKS = {"utf_8": 0, "utf_16": 0, "utf_32": 0, "cp1252": 1, "utf_16_le": 2, "utf_16_be": 2}


class Stamp(NamedTuple):
    """A file's metadata, which differs once the file has changed."""

    mode: int
    inode: int
    size: int
    modified: int
    changed: int


def read_text(path: Path | None) -> str:
    """Read a small text file, or standard input if `path` is None. Raises InputError."""
    origin = path or STANDARD_INPUT
    try:
        with path.open("rb") if path else os.fdopen(0, "rb", closefd=False) as file:
            data = file.read(SIZE_LIMIT + 1)
    except (OSError, ValueError) as error:
        remedy = "check the path and its permissions" if path else "name a file"
        raise InputError(f"{why_unreadable(origin, error)}; {remedy}") from error
    if len(data) > SIZE_LIMIT:
        raise InputError(f"{origin} is larger than 1 MiB; check that it is the right file")
    from charset_normalizer import from_bytes  # 3 MiB, which an agent without files is spared

    # Without a threshold, since the library would take a file of password hashes for noise.
    fits = from_bytes(data, cp_isolation=[*_RANKS], threshold=math.inf, preemptive_behaviour=False)
    text = str(min(fits, key=lambda each: ("\0" in str(each), _RANKS[each.encoding]), default=""))
    # Every format has some ASCII in its syntax. Other bytes that are read as UTF-16 give none.
    if "\0" in text or not (fits and min(text, default="").isascii()):
        before, nul, _ = data.partition(b"\0")
        line = before.count(b"\n") + 1
        cause = f" (line {line} has a NUL byte)" if nul else ""
        raise InputError(
            f"{origin} is not a text file in UTF-8, UTF-16, UTF-32 or Windows-1252{cause}; "
            "save it as plain UTF-8 text"
        )
    return text


def why_unreadable(path: Path | str, error: OSError | ValueError) -> str:
    cause = getattr(error, "strerror", None) or error
    return f"cannot read {shown_path(path)}: {brief(cause)}"


def shown_path(path: Path | str) -> str:
    return brief(path, 400)


def stamp_of(path: Path) -> Stamp | None:
    """Return the file's stamp, or None if it is missing or cannot be examined."""
    try:
        found = path.stat()
    except (OSError, ValueError):
        return None
    return Stamp(found.st_mode, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns)
