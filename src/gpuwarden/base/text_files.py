"""Reading the files that people write."""

import codecs
import os
from pathlib import Path
from typing import NamedTuple

from gpuwarden.base.errors import InputError
from gpuwarden.base.text import brief

SIZE_LIMIT = 2**20
STANDARD_INPUT = "standard input"

# UTF-32's little-endian mark begins with UTF-16's, so it goes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


class Stamp(NamedTuple):
    """It differs once the file has changed."""

    mode: int
    inode: int
    size: int
    modified: int
    changed: int


def read_text(path: Path) -> str:
    """The text of a small file in any common encoding. Raises InputError."""
    try:
        with path.open("rb") as file:
            data = file.read(SIZE_LIMIT + 1)
    except (OSError, ValueError) as error:
        raise InputError(f"{why_unreadable(path, error)}; check the path and its rights") from error
    return _as_text(data, path)


def read_standard_input() -> str:
    """Like `read_text`. Raises InputError."""
    try:
        with os.fdopen(0, "rb", closefd=False) as file:
            data = file.read(SIZE_LIMIT + 1)
    except OSError as error:
        raise InputError(f"cannot read {STANDARD_INPUT}: {error.strerror}; name a file") from error
    return _as_text(data, STANDARD_INPUT)


def _as_text(data: bytes, origin: Path | str) -> str:
    if len(data) > SIZE_LIMIT:
        raise InputError(f"{origin} is larger than 1 MiB; check that it is the right file")
    try:
        text = _decode(data)
    except UnicodeDecodeError:
        text = None
    if text is None or "\0" in text:
        raise InputError(f"{origin} is not a text file; save it as plain UTF-8 text")
    return text


def why_unreadable(path: Path, error: OSError | ValueError) -> str:
    cause = getattr(error, "strerror", None) or error
    return f"cannot read {shown_path(path)}: {brief(cause)}"


def shown_path(path: Path) -> str:
    return brief(path, 400)


def stamp_of(path: Path) -> Stamp | None:
    try:
        found = path.stat()
    except (OSError, ValueError):
        return None
    return Stamp(found.st_mode, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns)


def _decode(data: bytes) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return data.decode(encoding)
    if 0 in data[:2]:
        return data.decode("utf-16-be" if data[0] == 0 else "utf-16-le")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")
