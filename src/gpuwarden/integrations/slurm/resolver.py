"""Matches the devices that the controller gave each job, and checks them against its use."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping
from typing import ClassVar, TypeVar

from msgspec.structs import replace

from gpuwarden.integrations.slurm.gres_detail import MAX_DEVICES
from gpuwarden.integrations.slurm.gres_map import NO_MAP, GresMap, JobDevice, MapCheck
from gpuwarden.integrations.slurm.state import Allocation, Grant, GresOrder, Job, JobRun, SlurmState
from gpuwarden.model.diagnosis import Notice, note, warning
from gpuwarden.model.field import Kind
from gpuwarden.model.owners import SLURM, SLURM_ENVIRON, Labels, Owner, PodName, Unresolved
from gpuwarden.model.sample import Process
from gpuwarden.model.snapshot import Device, DeviceKey, Family
from gpuwarden.model.usage import UsedGpu, fraction_of, used_gpu
from gpuwarden.owners.inventory import Inventory, Unmatched, explain_address
from gpuwarden.owners.resolver import AllocationState, DeviceOwners, ProcessView, Resolver
from gpuwarden.owners.use import Sharer, sharers

CONTRADICTED_JOBS = Family(
    "gpuwarden_slurm_contradicted_jobs",
    Kind.GAUGE,
    "Running jobs that use a device which the agent's GRES map does not give them.",
)
_UNKNOWN_JOB = "unknown_job"
_Value = TypeVar("_Value")
_POD_UNKNOWN = (
    "AutoDetect numbers the GPUs of slurmd's pod, but the kubelet does not list exactly one pod "
    "with GPUs under the node's name; check the kubelet's socket, or give --gres-map"
)
_MAP_IS_WRONG = (
    "a confined job uses another device than the GRES map says, so jobs are shown only on devices "
    "that they were seen to use; check gres.conf and restart slurmd, or give --gres-map"
)


class SlurmResolver(Resolver):
    """The jobs of one listing. `earlier` is the last cycle's `check`."""

    source = SLURM
    reasons: ClassVar = {
        **Resolver.reasons,
        Unresolved.CONFLICT: "Slurm numbers the devices differently than expected; give --gres-map",
        Unresolved.UNKNOWN_NAME: "none of the job's nodes has this node's name; give --node-name",
        NO_MAP: "the order of Slurm's devices is unknown; see the findings on the sources",
        _UNKNOWN_JOB: "the controller does not report the job; with PrivateData, run as root",
    }

    def __init__(
        self,
        inventory: Inventory,
        state: SlurmState,
        processes: ProcessView,
        pods: Mapping[DeviceKey, set[PodName]],
        earlier: MapCheck | None,
    ) -> None:
        super().__init__(inventory, is_known=state.listed)
        # What each name in `unresolved` stands for: a job, a node and maybe one grant.
        self._asked: dict[Hashable, tuple[Job, str, Grant | None]] = {}
        self._state = state
        self._processes = processes
        self._jobs = {job.name: job for job in state.jobs}
        self._pods = _devices_by_name(pods) if state.in_pod else {}
        self._maps: dict[str, GresMap] = {}
        self._allocated: set[DeviceKey] = set()
        self._proven: dict[DeviceKey, list[JobDevice]] = defaultdict(list)
        self._all_known = state.listed and all(job.allocation for job in state.jobs)
        if not state.in_pod:
            self._map_of(state.node)

        self._used: dict[str, dict[DeviceKey, Device]] = defaultdict(dict)
        for device in inventory.devices:
            for process in device.readings.processes or ():
                job = self._jobs.get(self._job_name(process))
                if job and job.since <= device.read_from:
                    self._used[job.name][device.key] = device
        by_job = [self._devices_of(job) for job in state.jobs]
        self.check = MapCheck(earlier, state.order_of)
        for all_held in (all_held for all_held, is_whole in by_job if all_held and is_whole):
            used = list(filter(self._is_mapped, self._used[all_held[0].job.name].values()))
            self.check.compare(all_held, used, is_confined=state.confines_devices)
        for held in _not_superseded([held for all_held, _ in by_job for held in all_held]):
            self._enter(held)
        self._self_declared = self._from_environ()

    @property
    def nodes(self) -> list[str]:
        """The Slurm nodes on this machine."""
        return list(self._pods) or [self._state.node]

    def possible_devices(self, run: JobRun) -> tuple[tuple[UsedGpu, float | None], ...]:
        """Say what is sure about an ended job's devices here. Slurm keeps only their number."""
        nodes = [each for each in self.nodes if each in run.nodes] or self.nodes[:1]
        found: list[tuple[UsedGpu, float | None]] = []
        for node, amount in ((node, each) for node in nodes for each in run.gres):
            gres = self._map_of(node)
            devices, others = gres.devices_of_type(amount.type), gres.unmatched_of_type(amount.type)
            count, rest = divmod(amount.number, run.node_count or 1)
            models = {each.gpu.model for each in devices}
            profiles = {each.slice.profile if each.slice else "" for each in devices}
            fractions = set(map(fraction_of, devices))
            for entry in others:
                models.add("")
                profiles.add("")
                fractions.add(1.0 if entry.address and entry.address.is_whole_gpu else None)
            if gres.has_unwatched(amount.type):  # the job may be another agent's to bill
                fractions.add(None)
            gpu = UsedGpu(index=None, uuid="", model=_only(models, ""), profile=_only(profiles, ""))
            if amount.name != "gpu" or rest or not 0 < count <= MAX_DEVICES:
                found.append((gpu, None))
            elif count == len(devices) and not others:
                found += [(used_gpu(each), fraction_of(each)) for each in devices]
            else:
                found += [(gpu, _only(fractions, None))] * count
        return tuple(found)

    def is_logged(self, reason: str, *, is_down: bool) -> bool:
        # The map and a source that is down have notices of their own.
        has_notice = reason == NO_MAP or (reason == _UNKNOWN_JOB and is_down)
        return not has_notice and super().is_logged(reason, is_down=is_down)

    def notices(self) -> Iterator[Notice]:
        problems = {each.problem for each in self._maps.values() if each.problem}
        for problem in (*problems, _MAP_IS_WRONG) if self.check.conflicts else problems:
            yield warning(f"Slurm's jobs cannot be matched to their devices: {problem}")
        for job_id, device in self.check.contradicted.items():
            yield warning(
                f"job {job_id} uses {device}, which the map of GRES indexes does not give it; "
                "check gres.conf or give --gres-map, and set ConstrainDevices=yes so that jobs "
                "cannot use other devices"
            )._replace(key=("contradiction", device))
        if not (self._state.shows_every_job or self._state.in_pod):
            yield note(
                "no device is reported as free, because the agent would not see a Slurm job that "
                "runs no job step; set PrologFlags=Contain in a slurm.conf that the agent can "
                "read, and give the agent the host's /sys/fs/cgroup"
            )

    def families(self, node_name: str) -> Iterator[Family]:
        series = ((("node_name", node_name),), len(self.check.contradicted))
        yield CONTRADICTED_JOBS._replace(series=[series])

    def explain(self, allocation: Hashable) -> Iterator[str]:
        job, node, grant = self._asked[allocation]
        yield f"job {job.job_id or job.name} is on this node"
        if job.allocation is None:
            yield f"the controller has not reported its devices{'' if job.unanswered else ' yet'}"
        elif grant is None:
            nodes = sorted(name for names, _ in job.allocation.grants for name in names)
            listed = ", ".join(nodes[:20])
            yield f"the controller gave it devices on {listed}, and this node is {node}"
        else:
            yield from _explain_grant(grant, node, self._map_of(node), self.inventory)
            if used := self._used[job.name].values():
                yield f"its processes are on {', '.join(each.title for each in used)}"

    def owners_of(self, device: Device) -> DeviceOwners:
        all_held = self._proven[device.key]
        # Jobs that hold compute instances of one slice have equal parts of it.
        shards: dict[str, float] = defaultdict(float)
        for held in all_held:
            shards[held.job.name] += held.grant.shards or 1
        own, known = self._sort_processes(device, shards)
        parts = [
            Sharer(_labels(self._jobs[name]), part / sum(shards.values()), own.get(name))
            for name, part in sorted(shards.items())
        ]
        runs = (self._jobs[name].run for name in sorted(shards))
        owners = [
            replace(owner, run=run.id) if run else owner
            for owner, run in zip(sharers(SLURM, parts, device.readings), runs, strict=True)
        ]
        if device.key not in self._allocated and len(self._self_declared[device.key]) == 1:
            labels = _labels(self._self_declared[device.key][0])
            owners.append(Owner(SLURM_ENVIRON, labels, is_allocation=False))
        since = max((held.job.since for held in all_held), default=-math.inf)
        return DeviceOwners(owners, self._state_of(device), since, known)

    def _enter(self, held: JobDevice) -> None:
        if not self.check.is_trusted(held):
            self.unresolved[held.named] = Unresolved.CONFLICT
            return
        self._allocated.add(held.device.key)
        if self.accept(held.named, held.device, held.job.since):
            self._proven[held.device.key].append(held)

    def _state_of(self, device: Device) -> AllocationState:
        if device.key in self._allocated:
            return AllocationState.HELD
        if self._state.in_pod and self._pods:
            return AllocationState.NOT_MANAGED
        maps = self._maps.values()
        if not maps or any(each.problem for each in maps) or self.is_in_doubt(device):
            return AllocationState.NOT_MANAGED if self._state.in_pod else AllocationState.UNKNOWN
        if not self._is_mapped(device):
            return AllocationState.NOT_MANAGED
        sees_all = self._all_known and self._state.shows_every_job and not self.check.conflicts
        return AllocationState.FREE if sees_all else AllocationState.UNKNOWN

    def _map_of(self, node: str) -> GresMap:
        if node not in self._maps:
            order, visible = self._state.order_of(node), self._pods.get(node)
            # With a count, the map at least notices that the pod lacks some of the GPUs.
            if self._state.in_pod and not visible and order.detection and order.count is None:
                order = GresOrder(problem=_POD_UNKNOWN)
            self._maps[node] = GresMap(order, self.inventory, visible)
        return self._maps[node]

    def _local_grants(self, allocation: Allocation) -> dict[str, tuple[Grant, ...]] | None:
        """Return the grants by Slurm node, or None if no node of the job is known to be here."""
        here = self._pods.keys() or {self._state.node}
        local = {node: grants for nodes, grants in allocation.grants for node in nodes & here}
        if local or not any(grants for _, grants in allocation.grants):
            return local
        (nodes, grants), *others = allocation.grants
        # A job that is here and has one node names this one.
        return None if others or len(nodes) > 1 else {min(nodes): grants}

    def _devices_of(self, job: Job) -> tuple[list[JobDevice], bool]:
        """Match the job's grants to devices, and tell whether it surely holds no other."""
        title = f"job {job.job_id or job.name}'s devices"
        local = self._local_grants(job.allocation) if job.allocation else None
        if local is None:
            reason = _UNKNOWN_JOB if job.unanswered else Unresolved.UNCONFIRMED
            self.unresolved[title] = Unresolved.UNKNOWN_NAME if job.allocation else reason
            self._asked[title] = (job, self._state.node, None)
            self._all_known = False
            return [], False
        all_held, is_whole = [], True
        for node, grant in ((node, each) for node, grants in local.items() for each in grants):
            named = f"GRES {grant.index} of {node} (job {job.job_id})"
            self._asked[named] = (job, node, grant)
            found = self._map_of(node).find(grant)
            if isinstance(found, Unmatched):
                self.reject(named, found, job.since)
                is_whole = is_whole and not found.candidates
            else:
                all_held.append(JobDevice(job, named, found, node, grant))
        return all_held, is_whole

    def _is_mapped(self, device: Device) -> bool:
        """Whether Slurm manages the device. Every job may open one that gres.conf leaves out."""
        return any(each.has(device) for each in self._maps.values())

    def _from_environ(self) -> dict[DeviceKey, list[Job]]:
        declared: dict[DeviceKey, list[Job]] = defaultdict(list)
        nodes = self.nodes
        for job in self._state.jobs:
            if not (job.environ_indexes and job.job_id and len(nodes) == 1):
                continue
            found = [self._map_of(nodes[0]).find(Grant(index)) for index in job.environ_indexes]
            devices = {each.key: each for each in found if isinstance(each, Device)}
            if self._used[job.name].keys() <= devices.keys():
                for key, device in devices.items():
                    declared[key] += [job] if job.since <= device.read_from else []
        return declared

    def _job_name(self, process: Process) -> str:
        origin = self._processes.origins.get(process.pid)
        return (origin and origin.job) or self._state.by_pid.get(process.pid, "")

    def _sort_processes(
        self, device: Device, holders: Mapping[str, float]
    ) -> tuple[dict[str, list[Process]], dict[int, Labels | None]]:
        """Return each holder's processes, if all are known, and the jobs' PIDs."""
        processes = device.readings.processes
        measured = self._processes.lists_are_whole and processes is not None
        own: dict[str, list[Process]] = {name: [] for name in holders if measured}
        known: dict[int, Labels | None] = {}
        for process in processes or ():
            name = self._job_name(process)
            if name in holders:
                own.get(name, []).append(process)
                known[process.pid] = None
            elif name:
                known[process.pid] = self._user_labels(name, device)
            else:  # it may be a job's that is hidden, or an MPS server that works for them
                own.clear()
        return own, known

    def _user_labels(self, name: str, device: Device) -> Labels | None:
        """Label a job without an allocation here. One that is starting or ending gets no series."""
        job = self._jobs.get(name)
        if job is None:
            is_unlisted = name.isdecimal() and not self._state.list_is_proven
            return (("job_id", name),) if is_unlisted else None
        settled = (job.allocation and job.allocation.grants) or job.unanswered
        return _labels(job) if settled and job.job_id and job.since <= device.read_from else None


def _devices_by_name(pods: Mapping[DeviceKey, set[PodName]]) -> dict[str, set[DeviceKey] | None]:
    """Return the devices of each pod name, or None for a name in several namespaces."""
    held: dict[PodName, set[DeviceKey]] = defaultdict(set)
    for key, holders in pods.items():
        for pod in holders:
            held[pod].add(key)
    uses = Counter(pod.name for pod in held)
    return {pod.name: keys if uses[pod.name] == 1 else None for pod, keys in held.items()}


def _not_superseded(all_held: list[JobDevice]) -> list[JobDevice]:
    """Take a device from an old job if a newer job has it, since cgroups can linger."""
    by_index = defaultdict(list)
    for held in all_held:
        by_index[held.node, held.grant.index].append(held)
    return [
        held
        for held in all_held
        if not any(
            other.job.since > held.job.since and not (other.grant.shards and held.grant.shards)
            for other in by_index[held.node, held.grant.index]
        )
    ]


def _labels(job: Job) -> Labels:
    labels: Labels = (("job_id", job.job_id),)
    if given := job.allocation:
        labels += (("user", given.user), ("account", given.account), ("partition", given.partition))
        labels += job.run.names if job.run else ()
    return labels


def _only(values: set[_Value], otherwise: _Value) -> _Value:
    return next(iter(values)) if len(values) == 1 else otherwise


def _explain_grant(grant: Grant, node: str, gres: GresMap, inventory: Inventory) -> Iterator[str]:
    index = "GPUs without an index" if grant.index is None else f"GRES index {grant.index}"
    kind = f", type {grant.type}" if grant.type else ""
    yield f"the controller gave it {index} on {node}{kind}"
    yield f"Slurm's list of that node's devices has {len(gres.entries)} that are known"
    if gres.problem:
        yield gres.problem
    if grant.index is not None and grant.index < len(gres.entries):
        entry = gres.entries[grant.index]
        subject = f"its entry there, of type {entry.type}," if entry.type else "its entry there"
        yield from explain_address(subject, entry.address, inventory)
