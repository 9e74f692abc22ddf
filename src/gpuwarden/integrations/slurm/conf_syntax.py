"""The syntax that slurm.conf, gres.conf and cgroup.conf share."""

import errno
import re
from collections.abc import Iterator
from pathlib import Path

from gpuwarden.base.text_files import shown_path, stamp_of, why_unreadable
from gpuwarden.integrations.slurm.hostlist import MAX_NAMES, TooLongError, expand

# These count a file together with all that it includes.
SIZE_LIMIT = 16 * 2**20
_MAX_FILES = 1000
_MAX_LINES = 500_000
_MAX_SETTINGS = 1_000_000
_MAX_NAMES = 1_000_000
_LONGEST_LISTS = 2 * 2**20

_DEEPEST = 20
_LONGEST_LINE = 2**20
_LONGEST_PATH = 4096
_HOST_LISTS = ("nodename", "nodehostname")
# After these a file is read again, though it has not changed.
_PASSING = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EIO, errno.ESTALE, errno.ETIMEDOUT)

_COMMENT = re.compile(r"(?<!\\)#.*")
_CONTINUATION = re.compile(r"\\[^\S\n]*\n")
_INCLUDE = re.compile(r"\s*include\s+(\S+)", re.IGNORECASE)
_PAIR = re.compile(r'(?<!\S)([A-Za-z0-9_.]+)\s*=\s*(?:"([^"]*)"|(\S*))')

# One line's settings, with the keys in lower case.
Line = dict[str, str]


class ConfError(Exception):
    """The message names the file and the cause."""


class _Limit:
    def __init__(self, most: int, what: str) -> None:
        self._left, self._what = most, what

    def spend(self, amount: int, path: Path) -> None:
        self._left -= amount
        if self._left < 0:
            raise ConfError(f"{shown_path(path)} takes the configuration past {self._what}")


class _Budget:
    def __init__(self) -> None:
        self.size = _Limit(SIZE_LIMIT, "16 MiB")
        self.files = _Limit(_MAX_FILES, f"{_MAX_FILES} files")
        self.lines = _Limit(_MAX_LINES, f"{_MAX_LINES} lines")
        self.settings = _Limit(_MAX_SETTINGS, f"{_MAX_SETTINGS} settings")
        self.names = _Limit(_MAX_NAMES, f"{_MAX_NAMES} names of nodes")
        self.lists = _Limit(_LONGEST_LISTS, "2 MiB of host lists")


class ConfReader:
    """Follows includes, and notes every file that it tried so that a change can be noticed."""

    def __init__(self) -> None:
        self._stamps: dict[Path, object] = {}
        self._cluster = ""
        self._budget = _Budget()

    @property
    def is_outdated(self) -> bool:
        return any(stamp_of(path) != stamp for path, stamp in self._stamps.items())

    def lines(self, path: Path) -> list[Line]:
        """Raises ConfError."""
        self._budget = _Budget()
        return list(self._lines(path, (path,)))

    def _lines(self, path: Path, chain: tuple[Path, ...]) -> Iterator[Line]:
        text = _CONTINUATION.sub("", _COMMENT.sub("", self._text(path)) + "\n")
        for line in text.split("\n"):
            if len(line) > _LONGEST_LINE:
                raise ConfError(f"{shown_path(path)} has a line that is longer than 1 MiB")
            if include := _INCLUDE.match(line):
                if "*" not in include[1]:  # Slurm skips patterns
                    target = self._target(include[1], chain)
                    yield from self._lines(target, (*chain, target))
            elif pairs := parse_line(line):
                self._budget.settings.spend(line.count("="), path)
                self._count_names(pairs, path)
                if "clustername" in pairs:
                    self._cluster = pairs["clustername"].lower()
                yield pairs

    def _target(self, name: str, chain: tuple[Path, ...]) -> Path:
        if len(name) + name.count("%c") * len(self._cluster) > _LONGEST_PATH:
            raise ConfError(f"{shown_path(chain[-1])} includes a file whose name is too long")
        # A relative name is relative to the first file, not to the one that has it.
        target = chain[0].parent / name.replace("%c", self._cluster)
        if target in chain:
            raise ConfError(f"the includes of {shown_path(chain[-1])} never end")
        if len(chain) > _DEEPEST:
            raise ConfError(f"the includes of {shown_path(chain[0])} are over {_DEEPEST} deep")
        return target

    def _count_names(self, pairs: Line, path: Path) -> None:
        """A few short lines can stand for billions."""
        for key in pairs.keys() & _HOST_LISTS:
            self._budget.lists.spend(len(pairs[key]), path)
            try:
                count = len(expand(pairs[key]))
            except TooLongError as error:
                raise ConfError(f"in {shown_path(path)}, {error}") from error
            except ValueError:  # its user deals with that, but it may have taken as long to find
                count = MAX_NAMES
            self._budget.names.spend(count, path)

    def _text(self, path: Path) -> str:
        self._stamps[path] = stamp_of(path)
        self._budget.files.spend(1, path)
        try:
            with path.open("rb") as file:
                data = file.read(SIZE_LIMIT + 1)
        except (OSError, ValueError) as error:
            if getattr(error, "errno", None) in _PASSING:
                self._stamps[path] = object()
            raise ConfError(why_unreadable(path, error)) from error
        self._budget.size.spend(len(data), path)
        self._budget.lines.spend(data.count(b"\n"), path)
        return data.decode("utf-8-sig", errors="replace")


def parse_line(line: str) -> Line:
    return {key.lower(): quoted or plain for key, quoted, plain in _PAIR.findall(line)}
