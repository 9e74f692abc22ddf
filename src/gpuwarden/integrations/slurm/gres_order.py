"""Works out from Slurm's files the order in which slurmd numbers one node's GPUs."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice

from msgspec.structs import replace

from gpuwarden.integrations.slurm.conf_syntax import Line
from gpuwarden.integrations.slurm.gres_detail import MAX_DEVICES, counts_by_type, parse_count
from gpuwarden.integrations.slurm.hostlist import expand, listed
from gpuwarden.integrations.slurm.state import Detection, GresEntry, GresOrder
from gpuwarden.model.addresses import Address, parse_device_file

_CAPABILITY = re.compile(r"nvidia-cap([0-9]{1,6})\Z")
# The device files of one device. A slice has three.
_MAX_FILES = 64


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
