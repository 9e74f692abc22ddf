"""Makes owners of the processes that belong to no pod or job."""

import time
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from pathlib import Path

from gpuwarden.integrations import Context
from gpuwarden.integrations.host_processes.limits import OwnerLimits
from gpuwarden.integrations.host_processes.names import Names
from gpuwarden.integrations.host_processes.users import HostUsers
from gpuwarden.model.diagnosis import Area, Finding, Level
from gpuwarden.model.owners import HOST, OVERFLOW, HostOrigin, Labels, Origin, Owner
from gpuwarden.model.sample import Process
from gpuwarden.model.snapshot import Device, DeviceKey, Snapshot, SourceStatus, titles
from gpuwarden.owners.source import OwnerSource
from gpuwarden.owners.use import totals_of

_SHORT_ID, _FULL_ID = 12, 64
# An owner that is back within this time, or two intervals, goes on with the same run.
_LONGEST_BREAK = 60.0

_Used = list[tuple[Process, HostOrigin]]


class HostSource(OwnerSource):
    """Names the host's users and containers. It never makes a device held, free or doubtful."""

    name = HOST

    def __init__(
        self, host_root: Path, runtime_socket: Path | None, interval: float, context: Context
    ) -> None:
        self.period, self._context = interval, context
        self._accounts = HostUsers(host_root)
        self._users = Names(self._accounts.name_of, context)
        self._containers: Names[str] | None = None
        # By the name of their source.
        self.names: dict[str, Names[int] | Names[str]] = {"user_names": self._users}
        if runtime_socket:
            from gpuwarden.integrations.host_processes.runtime import Runtime

            self._containers = Names(Runtime(runtime_socket).name_of, context)
            self.names["container_runtime"] = self._containers
        self._limits = OwnerLimits()
        # For each PID on a device, since when NVML has listed it, in seconds since the boot.
        self._listed_since: dict[tuple[DeviceKey, int], float] = {}
        # Each recent owner's run, and when it was last shown.
        self._runs: dict[Labels, tuple[str, float]] = {}
        self._devices: Sequence[Device] = ()
        self._shown: dict[DeviceKey, tuple[Owner, ...]] = {}
        # The devices with a process whose user is unknown.
        self._unproven: set[DeviceKey] = set()
        self._is_waiting = self._has_begun = False

    def start(self) -> None:
        for source, names in self.names.items():
            self._context.tasks.supervise(source, names.keep_looking_up)
        self._context.changed()  # which has the worker list the processes

    def statuses(self) -> Sequence[SourceStatus]:
        problems = ((source, names.problem) for source, names in self.names.items())
        return [SourceStatus(source, False, text, None) for source, text in problems if text]

    def is_current(self) -> bool:
        # Until then, the records that an earlier agent left running wait for their owners.
        return self._has_begun

    def is_starting(self, snapshot: Snapshot) -> bool:
        return self._is_waiting

    def host_owners(
        self, devices: Sequence[Device], origins: Mapping[int, Origin], claimed: Container[int]
    ) -> Mapping[DeviceKey, tuple[Owner, ...]]:
        now, self._devices, self._is_waiting = self._context.clock(), devices, False
        used = self._proven(devices, origins, claimed)
        found = [origin for each in used.values() for _, origin in each]
        self._users.want({each.uid for each in found})
        if self._containers:
            self._containers.want({e.container_id for e in found if _is_full_id(e.container_id)})
        self._limits.forget_old(now)
        oldest = now - max(_LONGEST_BREAK, 2 * self.period)
        self._runs = {labels: run for labels, run in self._runs.items() if run[1] > oldest}
        self._shown = {
            each.key: tuple(self._owners(each, used[each.key], now))
            for each in devices
            if used and each.key in used
        }
        self._has_begun |= not self._is_waiting and any(
            each.readings.processes is not None for each in devices
        )
        return self._shown

    async def findings(self) -> list[Finding]:
        """Tell `doctor` what is missing for the host's owners."""
        text = "use outside any pod or job is shown by user and container"
        found = [Finding(Level.OK, Area.SOURCES, text)]
        found += (Finding(Level.NOTE, Area.SOURCES, *each) for each in self._gaps())
        return found

    def _gaps(self) -> Iterator[tuple[str, str]]:
        up = [each for each in self._devices if each.up and each.allocatable]
        shown = [(dict(e.labels), e.uid) for owners in self._shown.values() for e in owners]
        if unlisted := [each for each in up if each.readings.processes is None]:
            yield (
                f"the users of {titles(unlisted)} are unknown, since NVML lists no processes there",
                "run the agent as root, and compare with 'nvidia-smi'",
            )
        if unproven := [each for each in up if each.key in self._unproven]:
            yield (
                f"a process on {titles(unproven)} has no owner, since it has ended, is hidden, or "
                "may be a job's",
                "if /proc is mounted with hidepid, run the agent as root or in that mount's group",
            )
        elif not self._context.sees_all_processes:
            yield (
                "some of the host's processes may be hidden from the agent, and then have no owner",
                "run it as root, and give its container --pid=host (in a pod, hostPID)",
            )
        if not self._accounts.is_on_host and any(e.get("user") == str(uid) for e, uid in shown):
            yield (
                "a user is shown by number, since the agent finds no name in the host's files",
                "give --host-root a folder with the host's proc and etc/passwd, or run the agent "
                "on the host, where it also asks LDAP and the like",
            )
        if not self._containers and any("container" in labels for labels, _ in shown):
            yield (
                "containers are shown by id",
                "for their names, give --container-runtime-socket the socket of Docker or Podman",
            )
        if any(OVERFLOW[0] in labels.items() for labels, _ in shown):
            yield (
                'there are too many users or containers, so some are merged under overflow="true"',
                "'gpuwarden status --processes' lists them all",
            )

    def _proven(
        self, devices: Sequence[Device], origins: Mapping[int, Origin], claimed: Container[int]
    ) -> dict[DeviceKey, _Used]:
        """List each device's processes that are surely the host's, and the ones that NVML means."""
        booted = self._context.clock() - time.clock_gettime(time.CLOCK_BOOTTIME)
        earlier, self._listed_since, self._unproven = self._listed_since, {}, set()
        used: dict[DeviceKey, _Used] = defaultdict(list)
        for device in devices:
            for process in device.readings.processes or ():
                origin = origins.get(process.pid)
                if process.pid in claimed or (origin and (origin.pod_uid or origin.job)):
                    continue
                key = device.key, process.pid
                since = self._listed_since[key] = earlier.get(key, device.read_until - booted)
                # A younger process has only inherited the PID, which the driver may go on listing.
                if origin and origin.host and origin.host.started <= since:
                    used[device.key].append((process, origin.host))
                else:
                    self._unproven.add(device.key)
        return used

    def _labels_of(self, origin: HostOrigin) -> Labels | None:
        """Make an owner's labels, or return None while a name is worth waiting for."""
        user, container = self._users.get(origin.uid), origin.container_id
        if _is_full_id(container):
            name = self._containers.get(container) if self._containers else ""
            if name is None:
                return None
            container = name or container[:_SHORT_ID]
        if user is None:
            return None
        labels = {"user": user or str(origin.uid), "container": container, "daemon": origin.daemon}
        return tuple(each for each in labels.items() if each[1])

    def _groups(self, key: DeviceKey, used: _Used, now: float) -> dict[Labels, _Used]:
        """Sort a device's processes by the labels of their owners, the oldest first."""
        wanted: dict[Labels, _Used] = defaultdict(list)
        for each in sorted(used, key=lambda each: each[1].started):
            if labels := self._labels_of(each[1]):
                wanted[labels].append(each)
            else:
                self._is_waiting = True
        shown = {each.labels for each in self._shown.get(key, ())}
        groups: dict[Labels, _Used] = defaultdict(list)
        for labels, placed in self._limits.place(wanted, shown, now).items():
            groups[placed] += wanted[labels]
        return groups

    def _owners(self, device: Device, used: _Used, now: float) -> Iterator[Owner]:
        groups, readings = self._groups(device.key, used, now), device.readings
        everyone = readings.processes or ()
        is_held = bool(device.allocated) or any(each.is_allocation for each in device.owners)
        daemons = {process.pid for process, origin in used if origin.daemon}
        working = [each for each in everyone if each.pid not in daemons]
        parties = sum(any(not origin.daemon for _, origin in each) for each in groups.values())
        parties += is_held or sum(map(len, groups.values())) < len(everyone)
        for labels, group in sorted(groups.items()):
            own, first = [process for process, _ in group], group[0][1]
            run = self._runs.get(labels, (f"{first.started:.2f}", now))[0]
            self._runs[labels] = run, now
            memory = utilisation = time_share = None
            if is_held or len(own) < len(everyone):
                memory, utilisation = totals_of(own, readings.has_process_utilisation)
                time_share = _time_share(utilisation, working, parties)
            yield Owner(
                HOST,
                labels,
                memory=memory,
                utilisation=utilisation,
                is_allocation=False,
                run=run,
                pids=tuple(each.pid for each in own),
                uid=None if labels == OVERFLOW else first.uid,
                time_share=time_share,
                is_intruder=is_held or device.allocated is not None or bool(device.doubted_by),
            )


def _time_share(own: float | None, everyone: Sequence[Process], parties: int) -> float:
    """Divide a device's time: each party gets its busy time, and an equal part of the rest."""
    ratios = [each.utilisation for each in everyone if each.utilisation is not None]
    if own is None or len(ratios) < len(everyone):
        return 1 / max(parties, 1)
    return own / max(sum(ratios), 1) + max(1 - sum(ratios), 0) / max(parties, 1)


def _is_full_id(container_id: str) -> bool:
    """Whether a runtime made the id. One that a user gave containerd's client is the name."""
    return len(container_id) == _FULL_ID
