"""Lists the processes on the GPUs for a command, as far as /proc would show them to its user."""

import contextlib
import os
import socket
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from gpuwarden.agent.control import peer_credentials
from gpuwarden.agent.core import Agent
from gpuwarden.base.threads import SerialIO
from gpuwarden.host import process_details
from gpuwarden.host.process_details import Identity
from gpuwarden.model.owners import Origin
from gpuwarden.model.processes import ProcessList, ProcessStatus
from gpuwarden.model.sample import Process
from gpuwarden.model.snapshot import Device, titles

MAX_PROCESSES = 4096
_FIRST_LIST_TIMEOUT = 2.0
_SO_PEERGROUPS, _GROUPS_SIZE = 59, 1024
_SHORT_ID = 12
_NOT_VISIBLE = "run the agent on the host, or give its container the host's PID namespace"

# One for all callers, so that a stalled /proc costs one thread.
_io = SerialIO(2.0)


class Peer(NamedTuple):
    """The process at the other end of a socket. Its PID is 0 outside the agent's namespace."""

    pid: int
    uid: int
    groups: frozenset[int]

    def sees_everyone(self, proc: Path) -> bool:
        if self.uid in (0, os.geteuid()):
            return True
        if self.pid and process_details.is_in_container(self.pid):
            return False
        return process_details.shows_everyone(proc, self.groups)


def peer_of(connection: socket.socket) -> Peer:
    pid, uid, group = peer_credentials(connection)
    groups = {group}
    with contextlib.suppress(OSError):  # there are too many
        listed = connection.getsockopt(socket.SOL_SOCKET, _SO_PEERGROUPS, _GROUPS_SIZE)
        groups.update(memoryview(listed).cast("I"))
    return Peer(pid, uid, frozenset(groups))


async def list_processes(agent: Agent, peer: Peer) -> ProcessList:
    """List the processes of the last readings. The first call makes the worker read them."""
    if agent.settings.dcgm_only:
        return ProcessList(notes=("Only NVML lists processes; run the agent without --dcgm-only",))
    if not agent.processes.can_look_up:
        return ProcessList(notes=(f"The host's processes are out of sight; {_NOT_VISIBLE}",))
    await _until_listed(agent)
    devices = agent.snapshot.devices
    if agent.cycle.stall() or not any(each.up for each in devices):
        return ProcessList(notes=("No GPU can be read, so no process is known",))
    proc, origins = agent.settings.host_root.absolute() / "proc", agent.cycle.origins.by_pid()
    used = [(device, each) for device in devices for each in device.readings.processes or ()]
    notes = _gaps(devices, len(used), sees_all=agent.processes.sees_all)
    used = used[:MAX_PROCESSES]
    try:
        identities, sees_everyone = await _io.run(
            partial(_look_up, proc, used, peer, agent.cycle.clock)
        )
    except OSError as error:
        return ProcessList(notes=(f"Cannot read {proc} ({error.strerror}); see the agent's log",))
    if not sees_everyone:
        identities = {pid: each for pid, each in identities.items() if each.uid == peer.uid}
        used = [(device, each) for device, each in used if each.pid in identities]
        notes.append("Only your own processes are listed, as in /proc; run as root to see all")
    return ProcessList(
        processes=tuple(_status(d, e, identities.get(e.pid), origins.get(e.pid)) for d, e in used),
        notes=tuple(notes),
        proc=str(proc),
        started={pid: each.started for pid, each in identities.items()},
    )


async def _until_listed(agent: Agent) -> None:
    supervisor = agent.supervisor
    if supervisor.config.reading.with_processes:
        return
    supervisor.list_processes()
    asked = agent.cycle.clock()
    for uuid in agent.cycle.known_uuids():
        supervisor.read_soon(uuid)
    await agent.cycle.until(partial(_is_read_since, agent, asked), _FIRST_LIST_TIMEOUT)


def _is_read_since(agent: Agent, moment: float) -> bool:
    return all(each.read_from > moment for each in agent.snapshot.devices if each.up)


def _gaps(devices: Sequence[Device], count: int, *, sees_all: bool) -> list[str]:
    notes = []
    # A GPU that is down stands for its slices, and one that is partitioned has none of its own.
    lacking = (each for each in devices if each.readings.processes is None)
    if unread := [each for each in lacking if (each.allocatable if each.up else not each.slice)]:
        notes.append(f"The processes of {titles(unread)} are unknown")
    if not sees_all:
        notes.append("Some of the host's processes may be hidden from the agent; run it as root")
    if count > MAX_PROCESSES:
        notes.append(f"Only the first {MAX_PROCESSES} processes are listed")
    return notes


def _look_up(
    proc: Path, used: Sequence[tuple[Device, Process]], peer: Peer, clock: Callable[[], float]
) -> tuple[dict[int, Identity], bool]:
    identities = {}
    for device, process in used:
        identity = process_details.identity_of(proc, process.pid)
        # One that is younger than the reading has only inherited the PID.
        if identity and identity.age >= clock() - device.read_until:
            identities[process.pid] = identity
    return identities, peer.sees_everyone(proc)


def _status(
    device: Device, process: Process, identity: Identity | None, origin: Origin | None
) -> ProcessStatus:
    origin = origin or Origin()
    # Outside any job or pod, the process's owner has the host's names for its user and container.
    names = next((dict(each.labels) for each in device.host_owners if process.pid in each.pids), {})
    container_id = origin.host.container_id if origin.host else origin.container_id
    return ProcessStatus(
        pid=process.pid,
        gpu=device.gpu.index,
        instance_id=device.slice.instance_id if device.slice else None,
        uid=identity.uid if identity else None,
        user=names.get("user") or None,
        owner=_owner_title(device, origin),
        container=names.get("container") or container_id[:_SHORT_ID] or None,
        memory_bytes=process.memory,
        utilization_ratio=process.utilisation,
    )


def _owner_title(device: Device, origin: Origin) -> str | None:
    """Name the job or pod of a process as its device does, or else as its cgroup does."""
    if origin.job:
        found = (e for e in device.owners if ("job_id", origin.job) in e.labels)
        return next((each.title for each in found), f"job {origin.job}")
    if origin.pod_uid:
        found = (e for e in device.owners if e.run_id == origin.pod_uid)
        return next((each.title for each in found), f"pod with UID {origin.pod_uid}")
    return None
