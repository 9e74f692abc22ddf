"""The syntax that slurm.conf, gres.conf and cgroup.conf share."""

import re
from collections.abc import Iterator
from pathlib import Path

SIZE_LIMIT = 16 * 2**20
_MOST_FILES = 1000

_COMMENT = re.compile(r"(?<!\\)#.*")
_CONTINUATION = re.compile(r"\\[^\S\n]*\n")
_INCLUDE = re.compile(r"\s*include\s+(\S+)", re.IGNORECASE)
_PAIR = re.compile(r'(?<!\S)([A-Za-z0-9_.]+)\s*=\s*(?:"([^"]*)"|(\S*))')

# One line's settings, with the keys in lower case.
Line = dict[str, str]


class ConfError(Exception):
    """The message names the file and the cause."""


class ConfReader:
    """Follows includes, and notes every file that it tried so that a change can be noticed."""

    def __init__(self) -> None:
        self._stamps: dict[Path, object] = {}
        self._cluster = ""
        self._opened = 0

    @property
    def is_outdated(self) -> bool:
        return any(_stamp(path) != stamp for path, stamp in self._stamps.items())

    def lines(self, path: Path) -> list[Line]:
        """Raises ConfError."""
        return list(self._lines(path, (path,)))

    def _lines(self, path: Path, chain: tuple[Path, ...]) -> Iterator[Line]:
        text = _CONTINUATION.sub("", _COMMENT.sub("", self._text(path)) + "\n")
        for line in text.split("\n"):
            if include := _INCLUDE.match(line):
                # A relative name is relative to the first file, not to the one that has it.
                target = chain[0].parent / include[1].replace("%c", self._cluster)
                if target in chain or len(chain) > 20 or self._opened > _MOST_FILES:
                    raise ConfError(f"the includes of {path} never end")
                if "*" not in include[1]:  # Slurm skips patterns
                    yield from self._lines(target, (*chain, target))
            elif pairs := parse_line(line):
                self._cluster = pairs.get("clustername", self._cluster).lower()
                yield pairs

    def _text(self, path: Path) -> str:
        self._stamps[path] = _stamp(path)
        self._opened += 1
        try:
            with path.open("rb") as file:
                data = file.read(SIZE_LIMIT + 1)
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", None) or error
            raise ConfError(f"cannot read {path}: {cause}") from error
        if len(data) > SIZE_LIMIT:
            raise ConfError(f"{path} is larger than 16 MiB")
        return data.decode("utf-8-sig", errors="replace")


def parse_line(line: str) -> Line:
    return {key.lower(): quoted or plain for key, quoted, plain in _PAIR.findall(line)}


def _stamp(path: Path) -> object:
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
