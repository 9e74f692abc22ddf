"""Finds the running slurmd, and what it was started with."""

from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct

from gpuwarden.host.processes import HostProcess, list_pids
from gpuwarden.integrations.slurm.conf_syntax import parse_line

_NAMES = ("slurmd", "slurmd-wlm")
# With these options slurmd prints something and exits.
_QUERIES = frozenset(("-C", "-G", "-V", "-h", "--help", "--version"))
# Its short options that take a value.
_WITH_VALUE = "dfLnN"


class Daemon(Struct, frozen=True):
    """How slurmd was started. One in a pod has no details, since any pod can use that name."""

    in_pod: bool = False
    node_name: str | None = None
    conf: str | None = None
    configless: bool = False
    # A dynamic node brings its own Gres=.
    gres: str | None = None


class DaemonFinder:
    """Searches /proc for root's slurmd, and prefers one on the host to one in a pod."""

    def __init__(self, host_root: Path) -> None:
        self._proc = host_root / "proc"
        self._seen: set[int] = set()
        self._pid: int | None = None

    @property
    def process(self) -> HostProcess | None:
        return HostProcess(self._proc, self._pid) if self._pid else None

    def find(self, *, thorough: bool) -> Daemon | None:
        """Find slurmd. Unless `thorough`, only the last one and new processes are examined."""
        if self._pid and (daemon := self._inspect(self._pid)) and not (thorough and daemon.in_pod):
            return daemon
        try:
            pids = set(list_pids(self._proc))
        except OSError:
            return None
        wanted = sorted(pids if thorough else pids - self._seen)
        self._seen = pids
        found = [(pid, daemon) for pid in wanted if (daemon := self._inspect(pid))]
        self._pid, daemon = min(found, key=lambda each: each[1].in_pod) if found else (None, None)
        return daemon

    def _inspect(self, pid: int) -> Daemon | None:
        process = HostProcess(self._proc, pid)
        if process.name not in _NAMES or not process.runs_as_root:
            return None
        arguments = process.arguments[1:]
        if not _QUERIES.isdisjoint(arguments):
            return None
        if (origin := process.origin) and origin.pod_uid:
            return Daemon(in_pod=True)
        options = _options(arguments)
        return Daemon(
            node_name=options.get("N"),
            conf=options.get("f") or process.environ.get("SLURM_CONF"),
            configless="conf-server" in options,
            gres=parse_line(options.get("conf", "")).get("gres"),
        )


def _options(arguments: Sequence[str]) -> dict[str, str]:
    """Return slurmd's options by name or letter, each with what would be its value."""
    options: dict[str, str] = {}
    for argument, following in zip(arguments, [*arguments[1:], ""], strict=False):
        if argument.startswith("--"):
            name, _, value = argument[2:].partition("=")
            options[name] = value or following
        elif argument.startswith("-"):
            for position, letter in enumerate(argument):
                if letter in _WITH_VALUE:
                    options[letter] = argument[position + 1 :] or following
                    break
    return options
