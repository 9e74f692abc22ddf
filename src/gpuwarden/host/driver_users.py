"""The processes that have a GPU's device file open, which is what blocks a reset."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from gpuwarden.host.processes import HostProcess, list_pids
from gpuwarden.model.owners import Origin


class NamedProcess(NamedTuple):
    """A process, with the minors of the GPUs that it has open."""

    pid: int
    name: str
    minors: frozenset[int]
    origin: Origin
    # Its arguments and environment, for those that are asked about.
    settings: str = ""


def list_processes(host_root: Path, simulation: Path | None) -> list[NamedProcess]:
    """List all processes but the agent and its workers. This can block.

    Of this host's processes, a simulated machine has only those that have its own files open.
    """
    proc = host_root / "proc"
    only_users = simulation is not None and host_root == Path("/")
    roots = [] if only_users else [""]
    roots += [str(simulation.resolve())] if simulation else []
    folders = "|".join(map(re.escape, roots))
    device_file = re.compile(rf"(?:{folders})/dev/nvidia([0-9]{{1,6}})")
    try:
        pids = list_pids(proc)
        ours = int((proc / "self").readlink().name) if (proc / "self").is_symlink() else None
    except (OSError, ValueError):
        return []
    found = []
    for pid in pids:
        opened = map(device_file.fullmatch, _open_files(proc, pid))
        minors = frozenset(int(each[1]) for each in opened if each)
        if only_users and not minors:
            continue
        process = HostProcess(proc, pid)
        if not (minors and _is_ours_or_gone(process, ours)):
            found.append(_named(process, minors))
    return found


def _is_ours_or_gone(process: HostProcess, agent_pid: int | None) -> bool:
    # A worker that was just killed loses its arguments before it closes its files.
    arguments = process.arguments
    may_be_worker = "gpuwarden.driver.worker" in arguments or arguments == [""]
    is_worker = may_be_worker and agent_pid is not None and process.parent == agent_pid
    return process.pid == agent_pid or is_worker or not os.path.lexists(process.folder)


def _named(process: HostProcess, minors: frozenset[int]) -> NamedProcess:
    # The kernel cuts a name at 15 bytes.
    name = process.name
    if len(name) == 15:
        programs = (Path(word).name for word in process.arguments[:2])
        name = next((each for each in programs if each.startswith(name)), name)
    settings = ""
    if name == "gpu-kubelet-plugin":
        settings = " ".join([*process.arguments, process.environ.get("FEATURE_GATES", "")])
    origin = process.origin if minors else None
    return NamedProcess(process.pid, name, minors, origin or Origin(), settings)


def _open_files(proc: Path, pid: int) -> Iterator[str]:
    with contextlib.suppress(OSError), os.scandir(f"{proc}/{pid}/fd") as entries:
        for entry in entries:
            with contextlib.suppress(OSError):
                yield os.readlink(entry.path)  # noqa: PTH115 (many thousands of times)
