"""Reads what Slurm's files say about this node, such as the order in which slurmd numbers GPUs."""

import contextlib
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path

from msgspec.structs import replace

from gpuwarden.host import procfs
from gpuwarden.integrations.slurm.conf_syntax import ConfError, ConfReader, Line
from gpuwarden.integrations.slurm.daemon import Daemon
from gpuwarden.integrations.slurm.gres_detail import MAX_DEVICES, counts_by_type, parse_count
from gpuwarden.integrations.slurm.hostlist import expand, listed
from gpuwarden.integrations.slurm.settings import SlurmSettings
from gpuwarden.integrations.slurm.state import Detection, GresEntry, GresOrder
from gpuwarden.model.addresses import Address, parse_device_file

_CONFIGLESS = "run/slurm/conf"
_USUAL_FOLDERS = ("etc/slurm", "etc/slurm-llnl", "usr/local/etc", _CONFIGLESS)
_SLICE = re.compile(r"gpu([0-9]{1,6})/gi([0-9]{1,6})/")
_REMEDY = "give --slurm-conf, --gres-conf or --gres-map"
_CAPABILITY = re.compile(r"nvidia-cap([0-9]{1,6})\Z")
# The device files of one device. A slice has three.
_MAX_FILES = 64
_LARGE_CLUSTER = 1000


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
        self.node_count = _count(",".join(e["nodename"] for e in self._slurm if "nodename" in e))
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
        named: list[str | Path | None] = []
        if daemon and daemon.conf:  # a container may have it under the same path, or the host's
            named += [daemon.conf, settings.host_root / daemon.conf.lstrip("/")]
        named.append(settings.environ.get("SLURM_CONF"))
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


def _count(hosts: str) -> int:
    """Count a host list's names, as far as that matters for spreading the nodes' calls."""
    try:
        return len(expand(hosts, _LARGE_CLUSTER)) if hosts else 0
    except ValueError:
        return _LARGE_CLUSTER


def _setting(lines: Sequence[Line], key: str) -> str:
    return next((line[key].lower() for line in reversed(lines) if key in line), "")


def gres_order(
    node: str, gres_conf: Sequence[Line], node_gres: str | None, slices: Mapping[int, Address]
) -> GresOrder:
    """Return the node's order, given its Gres= in slurm.conf if known. Raises ValueError."""
    own = [line for line in gres_conf if "nodename" not in line or listed(line["nodename"], [node])]
    detection = _detection(own)
    found = (
        entry for line in own if detection or files_of(line) for entry in _entries(line, slices)
    )
    entries = list(islice(found, MAX_DEVICES + 1))
    if len(entries) > MAX_DEVICES:
        raise ValueError(f"it lists over {MAX_DEVICES} GPUs for {node}")
    counts = None if node_gres is None else counts_by_type(node_gres)
    total = None if counts is None else sum(counts.values())

    if detection:
        return GresOrder(_records(entries, counts), detection, total)
    if not entries and total != 0:
        raise ValueError(f"it has neither AutoDetect nor a File for the GPUs of {node}")
    if counts is None:
        if len({entry.type for entry in entries}) > 1:
            raise ValueError(
                f"it has several types, whose order needs a Gres= for {node} in slurm.conf"
            )
        return GresOrder(tuple(entries))

    if counts.get("") and total != counts[""]:
        raise ValueError(f"slurm.conf gives {node} GPUs both with and without a type")

    # slurmd goes through slurm.conf's types, and takes gres.conf's devices of each in turn.
    ordered: list[GresEntry] = []
    for kind, count in counts.items():
        of_kind = [entry for entry in entries if kind in ("", entry.type)]
        if len(of_kind) < count:
            raise ValueError(f"it lists fewer GPUs for {node} than slurm.conf does")
        ordered += of_kind[:count]
    return GresOrder(tuple(ordered), count=total)


def files_of(line: Line) -> str:
    """Return the device files that a line of gres.conf names, under any of the three keys."""
    return line.get("multiplefiles") or line.get("file") or line.get("files", "")


def _records(entries: Sequence[GresEntry], counts: dict[str, int] | None) -> tuple[GresEntry, ...]:
    """Make a record for each device that slurm.conf counts. Those not in gres.conf lack a file."""
    if counts is None:
        return tuple(entries) if all(entry.file for entry in entries) else ()
    if sum(counts.values()) > MAX_DEVICES:
        raise ValueError(f"slurm.conf counts over {MAX_DEVICES} GPUs")
    if counts.get(""):  # slurmd then ignores the types of gres.conf
        counts = {"": sum(counts.values())}
    records: list[GresEntry] = []
    for kind, count in counts.items():
        typed = [replace(entry, type=kind) for entry in entries if kind in ("", entry.type)]
        records += typed[:count] + [GresEntry(None, kind) for _ in range(count - len(typed))]
    return tuple(records)


def _detection(lines: Sequence[Line]) -> Detection | None:
    """Return the AutoDetect in force. A node's own setting overrides the global one."""
    setting = [line for line in lines if "autodetect" in line]
    setting.sort(key=lambda line: "nodename" in line or "name" in line)
    word = setting[-1]["autodetect"].lower() if setting else ""
    return next((each for each in Detection if each in word), None)


def _entries(line: Line, slices: Mapping[int, Address]) -> Iterator[GresEntry]:
    if line.get("name", "").lower() != "gpu":
        return
    kind, files = line.get("type", "").lower(), files_of(line)
    links = line.get("links", "").split(",")
    link_index = links.index("-1") if "-1" in links else None
    if not files:
        yield from (GresEntry(None, kind) for _ in range(parse_count(line.get("count", "1"))))
    elif "multiplefiles" in line:
        yield GresEntry(_address(expand(files, _MAX_FILES), slices), kind, files, link_index)
    else:
        paths = expand(files, MAX_DEVICES)
        for path in paths:
            # slurmd expands a range only if it has several files.
            file = path if len(paths) > 1 else files
            yield GresEntry(_address([path], slices), kind, file, link_index)


def _address(paths: Sequence[str], slices: Mapping[int, Address]) -> Address | None:
    """Return the one device that all of these files belong to, or None."""
    gpus = {address for path in paths if (address := parse_device_file(path))}
    parts = {slices.get(int(found[1])) for path in paths if (found := _CAPABILITY.search(path))}
    named = parts or gpus
    if len(named) != 1 or (address := next(iter(named))) is None:
        return None
    return address if all(gpu.minor == address.minor for gpu in gpus) else None
