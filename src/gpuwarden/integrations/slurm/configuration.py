"""Reads what Slurm's configuration files say about this node."""

import contextlib
import re
from collections.abc import Collection, Sequence
from pathlib import Path

from gpuwarden.host import procfs
from gpuwarden.integrations.slurm.conf_syntax import ConfError, ConfReader, Line
from gpuwarden.integrations.slurm.daemon import Daemon
from gpuwarden.integrations.slurm.gres_order import files_of, gres_order
from gpuwarden.integrations.slurm.hostlist import expand, listed
from gpuwarden.integrations.slurm.settings import SlurmSettings
from gpuwarden.integrations.slurm.state import GresEntry, GresOrder
from gpuwarden.model.addresses import Address

_CONFIGLESS = "run/slurm/conf"
_USUAL_FOLDERS = ("etc/slurm", "etc/slurm-llnl", "usr/local/etc", _CONFIGLESS)
_SLICE = re.compile(r"gpu([0-9]{1,6})/gi([0-9]{1,6})/")
_REMEDY = "give --slurm-conf, --gres-conf or --gres-map"


class Configuration:
    """The content of Slurm's files. Making one reads them, which can block."""

    def __init__(self, settings: SlurmSettings, daemon: Daemon | None) -> None:
        self._settings = settings
        self._daemon = daemon
        self._reader = ConfReader()
        self._orders: dict[str, GresOrder] = {}
        self.path = self._locate()
        self._slurm, self.problem = self._read(self.path)
        self._gres_path = settings.gres_conf or self._beside("gres.conf")
        self._gres, self._gres_problem = self._read(self._gres_path)
        self._slices = self._read_slices()

        cgroup_conf, _ = self._read(self._beside("cgroup.conf"))
        is_constrained = _setting(cgroup_conf, "constraindevices") in ("yes", "true", "up", "1")
        self.confines_devices = is_constrained and "cgroup" in _setting(self._slurm, "taskplugin")
        # Each of these flags gives every job a job step that lasts as long as the job.
        flags = _setting(self._slurm, "prologflags").split(",")
        self.shows_stepless_jobs = not {"contain", "x11", "runinjob"}.isdisjoint(flags)
        self.node_name = self._find_name()
        if self.node_name:  # now, since large files would stall the event loop later
            self.order_of(self.node_name)

    def is_outdated(self, daemon: Daemon | None) -> bool:
        """Whether reading the files again could give another result. This can block."""
        return (
            daemon != self._daemon
            or self._reader.is_outdated
            or self._locate() != self.path
            or bool(not self._slices and self._read_slices())
        )

    def order_of(self, node: str) -> GresOrder:
        """Return how slurmd numbers the devices of a Slurm node."""
        if node not in self._orders:
            if len(self._orders) > 100:
                self._orders.clear()
            self._orders[node] = self._work_out_order(node)
        return self._orders[node]

    def _work_out_order(self, node: str) -> GresOrder:
        if self._settings.gres_map:
            return GresOrder(tuple(map(GresEntry, self._settings.gres_map)))
        if self._gres_problem:
            return GresOrder(problem=f"{self._gres_problem}; {_REMEDY}")
        try:
            return gres_order(node, self._gres, self._gres_of(node), self._slices)
        except ValueError as error:
            return GresOrder(
                problem=f"{self._gres_path} does not determine the order: {error}; {_REMEDY}"
            )

    def _gres_of(self, node: str) -> str | None:
        """Return the node's Gres= in slurm.conf, or else on slurmd's command line."""
        default = ""
        for line in self._slurm:
            if line.get("nodename", "").upper() == "DEFAULT":
                default = line.get("gres", default)
            elif _listed(line.get("nodename"), [node]):
                return line.get("gres", default)
        return self._daemon.gres if self._daemon else None

    def _find_name(self) -> str | None:
        """Find the Slurm node's name as slurmd does: from -N, or else by the host name."""
        if self._daemon and self._daemon.node_name:
            return self._daemon.node_name
        known = self._settings.host_names
        own = [name for full in known for name in (full.partition(".")[0], full)]
        hosts = dict.fromkeys((*own, "localhost"))
        lines: dict[str, Line] = {}
        for line in self._slurm:
            if line.get("nodename", "DEFAULT").upper() != "DEFAULT":
                for host in _listed(line.get("nodehostname", line["nodename"]), hosts):
                    lines.setdefault(host, line)
        for host in filter(lines.__contains__, hosts):
            if "nodehostname" not in (line := lines[host]):
                return host
            with contextlib.suppress(ValueError, IndexError):
                return expand(line["nodename"])[expand(line["nodehostname"]).index(host)]
        return self._settings.given_name or (own[0] if own and self._daemon else None)

    def _locate(self) -> Path | None:
        settings, daemon = self._settings, self._daemon
        if settings.slurm_conf:
            return settings.slurm_conf
        named = [daemon.conf if daemon else None, settings.environ.get("SLURM_CONF")]
        folders = (_CONFIGLESS, *_USUAL_FOLDERS) if daemon and daemon.configless else _USUAL_FOLDERS
        paths = [Path(path) for path in named if path]
        paths += [settings.host_root / folder / "slurm.conf" for folder in folders]
        for path in paths:
            with contextlib.suppress(OSError):
                if path.is_file():
                    return path
        return None

    def _beside(self, name: str) -> Path | None:
        return self.path.with_name(name) if self.path else None

    def _read(self, path: Path | None) -> tuple[list[Line], str]:
        if path is None:
            return [], "slurm.conf was not found"
        try:
            return self._reader.lines(path), ""
        except ConfError as error:
            return [], str(error)

    def _read_slices(self) -> dict[int, Address]:
        """Return the slice that each capability file belongs to, by the file's number."""
        if not any("nvidia-cap" in files_of(line) for line in self._gres):
            return {}
        return {
            capability: Address(minor=int(found[1]), instance_id=int(found[2]))
            for name, capability in procfs.mig_minors(self._settings.host_root).items()
            if (found := _SLICE.match(name))
        }


def _listed(hosts: str | None, names: Collection[str]) -> set[str]:
    """Return the names that a host list has. A malformed list has none."""
    try:
        return listed(hosts, names) if hosts else set()
    except ValueError:
        return set()


def _setting(lines: Sequence[Line], key: str) -> str:
    return next((line[key].lower() for line in reversed(lines) if key in line), "")
