"""Reads the syntax that slurm.conf, gres.conf and cgroup.conf share."""

import errno
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from gpuwarden.base.text_files import shown_path, stamp_of, why_unreadable

# For a file together with all that it includes. The size alone does not bound time and memory,
# because an Include or a setting takes only a few bytes.
_LIMITS = {"bytes": 16 * 2**20, "files": 1000, "settings": 1_000_000}
_MAX_DEPTH = 20
_MAX_LINE = 2**20
_MAX_PATH = 4096
# After these errors a file is read again, although it has not changed.
_TRANSIENT = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EIO, errno.ESTALE, errno.ETIMEDOUT)

_COMMENT = re.compile(r"(?<!\\)#.*")
_CONTINUATION = re.compile(r"\\[^\S\n]*\n")
_USEFUL_LINE = re.compile(r"^(?:[^\S\n]*+include[^\S\n]++(\S+)|[^=\n]*+=).*", re.I | re.M)
_PAIR = re.compile(r'(?<!\S)([A-Za-z0-9_.]+)\s*=\s*(?:"([^"]*)"|(\S*))')

# One line's settings, with the keys in lower case.
Line = dict[str, str]


class ConfError(Exception):
    """A file cannot be used. The message names the file and the cause."""


class ConfReader:
    """Reads files with their includes, and remembers each one so that a change can be noticed."""

    def __init__(self) -> None:
        self._stamps: dict[Path, object] = {}
        self._cluster = ""
        self._used = Counter[str]()

    @property
    def is_outdated(self) -> bool:
        return any(stamp_of(path) != stamp for path, stamp in self._stamps.items())

    def lines(self, path: Path) -> list[Line]:
        """Return the lines that have settings. Raises ConfError."""
        self._used.clear()
        return list(self._lines(path, (path,)))

    def _lines(self, path: Path, chain: tuple[Path, ...]) -> Iterator[Line]:
        text = _CONTINUATION.sub("", _COMMENT.sub("", self._text(path)) + "\n")
        self._count("settings", text.count("="), path)
        for found in _USEFUL_LINE.finditer(text):
            line, included = found[0], found[1]
            if len(line) > _MAX_LINE:
                raise ConfError(f"{shown_path(path)} has a line that is longer than 1 MiB")
            if included:
                if "*" not in included:  # Slurm skips patterns
                    target = self._target(included, chain)
                    yield from self._lines(target, (*chain, target))
            elif pairs := parse_line(line):
                if "clustername" in pairs:
                    self._cluster = pairs["clustername"].lower()
                yield pairs

    def _target(self, name: str, chain: tuple[Path, ...]) -> Path:
        if len(name) + name.count("%c") * len(self._cluster) > _MAX_PATH:
            raise ConfError(f"{shown_path(chain[-1])} includes a file whose name is too long")
        # A relative name is relative to the first file, not to the one that has the Include.
        target = chain[0].parent / name.replace("%c", self._cluster)
        if target in chain:
            raise ConfError(f"the includes of {shown_path(chain[-1])} never end")
        if len(chain) > _MAX_DEPTH:
            raise ConfError(f"the includes of {shown_path(chain[0])} are over {_MAX_DEPTH} deep")
        return target

    def _text(self, path: Path) -> str:
        self._stamps[path] = stamp_of(path)
        self._count("files", 1, path)
        try:
            with path.open("rb") as file:
                data = file.read(_LIMITS["bytes"] + 1)
        except (OSError, ValueError) as error:
            if getattr(error, "errno", None) in _TRANSIENT:
                self._stamps[path] = object()
            raise ConfError(why_unreadable(path, error)) from error
        self._count("bytes", len(data), path)
        return data.decode("utf-8-sig", errors="replace")

    def _count(self, unit: str, amount: int, path: Path) -> None:
        self._used[unit] += amount
        if self._used[unit] > _LIMITS[unit]:
            raise ConfError(
                f"with {shown_path(path)}, the configuration has over {_LIMITS[unit]:,} {unit}"
            )


def parse_line(line: str) -> Line:
    return {key.lower(): quoted or plain for key, quoted, plain in _PAIR.findall(line)}
