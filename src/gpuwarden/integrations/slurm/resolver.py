"""Slurm's jobs: what the controller gave them, checked against what they use."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping

from gpuwarden.integrations.slurm.gres_map import GresMap
from gpuwarden.integrations.slurm.observed_use import Check, JobClaim, ObservedUse
from gpuwarden.integrations.slurm.state import Allocation, Grant, GresOrder, Job, SlurmState
from gpuwarden.model.owners import SLURM, SLURM_ENVIRON, Labels, Owner, PodName, Unresolved
from gpuwarden.model.sample import Process
from gpuwarden.model.snapshot import Device, DeviceKey, SlurmFindings
from gpuwarden.owners.inventory import Inventory, Unmatched
from gpuwarden.owners.resolver import AllocationState, DeviceClaims, ProcessView, Resolver
from gpuwarden.owners.use import Sharer, sharers

_POD_UNKNOWN = (
    "AutoDetect numbers the GPUs of slurmd's pod, and no one pod of the node's name is known to "
    "hold any; check the kubelet's socket, or give --gres-map"
)
_REFUTED = (
    "a job was confined to another device than its index leads to, so only those that are seen "
    "at work are shown; check gres.conf and restart slurmd, or give --gres-map"
)


class SlurmResolver(Resolver):
    source = SLURM

    def __init__(
        self,
        inventory: Inventory,
        evidence: SlurmState,
        sight: ProcessView,
        pods: Mapping[DeviceKey, set[PodName]],
        earlier: ObservedUse,
    ) -> None:
        super().__init__(inventory, is_known=evidence.listed)
        # What each name in `unresolved` stands for: a job, a node and maybe one grant.
        self.asked: dict[str, tuple[Job, str, Grant | None]] = {}
        self._evidence = evidence
        self._sight = sight
        self._jobs = {job.name: job for job in evidence.jobs}
        self._pods = _devices_by_name(pods) if evidence.in_pod else {}
        self._maps: dict[str, GresMap] = {}
        self._claimed: set[DeviceKey] = set()
        self._proven: dict[DeviceKey, list[JobClaim]] = defaultdict(list)
        self._all_known = evidence.listed and all(job.allocation for job in evidence.jobs)
        if not evidence.in_pod:
            self.map_of(evidence.node)

        self._used: dict[str, dict[DeviceKey, Device]] = defaultdict(dict)
        for device in inventory.devices:
            for process in device.readings.processes or ():
                job = self._jobs.get(self._job_name(process))
                if job and job.since <= device.read_from:
                    self._used[job.name][device.key] = device
        by_job = [self._claims_of(job) for job in evidence.jobs]
        orders = {node: evidence.order_of(node) for node in (*self._maps, *earlier.refuted)}
        self._check = Check(earlier, orders)
        for claims in (claims for claims, is_whole in by_job if claims and is_whole):
            used = list(filter(self._is_mapped, self.used_by(claims[0].job)))
            self._check.compare(claims, used, is_confined=evidence.confines_devices)
        for claim in _not_superseded([claim for claims, _ in by_job for claim in claims]):
            self._enter(claim)
        self._self_declared = self._from_environ()

    @property
    def sightings(self) -> ObservedUse:
        return self._check.sightings

    def findings(self) -> SlurmFindings:
        evidence = self._evidence
        problems = {each.problem for each in self._maps.values() if each.problem}
        return SlurmFindings(
            contradicted=self._check.contradicted,
            map_problems=(*problems, *([_REFUTED] if self._check.refuted else ())),
            may_miss_jobs=not (evidence.shows_every_job or evidence.in_pod),
        )

    def tenancy(self, device: Device) -> DeviceClaims:
        claims = self._proven[device.key]
        # Jobs that hold compute instances of one slice have equal parts of it.
        units: dict[str, float] = defaultdict(float)
        for claim in claims:
            units[claim.job.name] += claim.grant.shards or 1
        own, known = self._sort_processes(device, units)
        members = [
            Sharer(_labels(self._jobs[name]), part / sum(units.values()), own.get(name))
            for name, part in sorted(units.items())
        ]
        owners = sharers(SLURM, members, device.readings)
        if device.key not in self._claimed and len(self._self_declared[device.key]) == 1:
            owners.append(Owner(SLURM_ENVIRON, _labels(self._self_declared[device.key][0])))
        since = max((claim.job.since for claim in claims), default=-math.inf)
        return DeviceClaims(owners, self._vote(device), since, known)

    def used_by(self, job: Job) -> list[Device]:
        return list(self._used[job.name].values())

    def _enter(self, claim: JobClaim) -> None:
        if not self._check.is_credible(claim):
            self.unresolved[claim.named] = Unresolved.CONFLICT
            return
        self._claimed.add(claim.device.key)
        if self._note_claim(claim.named, claim.device, claim.job.since):
            self._proven[claim.device.key].append(claim)

    def _vote(self, device: Device) -> AllocationState:
        if device.key in self._claimed:
            return AllocationState.HELD
        if self._evidence.in_pod and self._pods:
            return AllocationState.NOT_OURS
        maps = self._maps.values()
        if not maps or any(each.problem for each in maps) or self._is_in_doubt(device):
            return AllocationState.NOT_OURS if self._evidence.in_pod else AllocationState.UNKNOWN
        if not any(each.has(device) for each in maps):
            return AllocationState.NOT_OURS
        sees_all = self._all_known and self._evidence.shows_every_job and not self._check.refuted
        return AllocationState.FREE if sees_all else AllocationState.UNKNOWN

    def map_of(self, node: str) -> GresMap:
        if node not in self._maps:
            order, visible = self._evidence.order_of(node), self._pods.get(node)
            # With a count, the map at least notices that the pod has not all of the GPUs.
            if self._evidence.in_pod and not visible and order.detection and order.count is None:
                order = GresOrder(problem=_POD_UNKNOWN)
            self._maps[node] = GresMap(order, self.inventory, visible)
        return self._maps[node]

    def _local_grants(self, allocation: Allocation) -> dict[str, tuple[Grant, ...]] | None:
        """By Slurm node. None when none of the job's nodes is known to be this one."""
        here = self._pods.keys() or {self._evidence.node}
        local = {node: grants for nodes, grants in allocation.grants for node in nodes & here}
        if local or not any(grants for _, grants in allocation.grants):
            return local
        (nodes, grants), *others = allocation.grants
        # A job that is here and has one node names this one.
        return None if others or len(nodes) > 1 else {min(nodes): grants}

    def _claims_of(self, job: Job) -> tuple[list[JobClaim], bool]:
        """Also whether it can hold nothing else."""
        title = f"job {job.job_id or job.name}'s devices"
        local = self._local_grants(job.allocation) if job.allocation else None
        if local is None:
            reason = Unresolved.UNKNOWN_JOB if job.unanswered else Unresolved.UNCONFIRMED
            self.unresolved[title] = Unresolved.UNKNOWN_NAME if job.allocation else reason
            self.asked[title] = (job, self._evidence.node, None)
            self._all_known = False
            return [], False
        claims, is_whole = [], True
        for node, grant in ((node, each) for node, grants in local.items() for each in grants):
            named = f"GRES {grant.index} of {node} (job {job.job_id})"
            self.asked[named] = (job, node, grant)
            found = self.map_of(node).find(grant)
            if isinstance(found, Unmatched):
                self._note_miss(named, found, job.since)
                is_whole = is_whole and not found.candidates
            else:
                claims.append(JobClaim(job, named, found, node, grant))
        return claims, is_whole

    def _is_mapped(self, device: Device) -> bool:
        """Every job may open a GPU that gres.conf leaves out."""
        return any(each.has(device) for each in self._maps.values())

    def _from_environ(self) -> dict[DeviceKey, list[Job]]:
        declared: dict[DeviceKey, list[Job]] = defaultdict(list)
        nodes = list(self._pods) or [self._evidence.node]
        for job in self._evidence.jobs:
            if not (job.environ_indexes and job.job_id and len(nodes) == 1):
                continue
            found = [self.map_of(nodes[0]).find(Grant(index)) for index in job.environ_indexes]
            devices = {each.key: each for each in found if isinstance(each, Device)}
            if self._used[job.name].keys() <= devices.keys():
                for key, device in devices.items():
                    declared[key] += [job] if job.since <= device.read_from else []
        return declared

    def _job_name(self, process: Process) -> str:
        origin = self._sight.origins.get(process.pid)
        return (origin and origin.job) or self._evidence.by_pid.get(process.pid, "")

    def _sort_processes(
        self, device: Device, holders: Mapping[str, float]
    ) -> tuple[dict[str, list[Process]], dict[int, Labels | None]]:
        """The processes of each holder, if all are known, and the jobs' PIDs."""
        processes = device.readings.processes
        measured = self._sight.lists_are_whole and processes is not None
        own: dict[str, list[Process]] = {name: [] for name in holders if measured}
        known: dict[int, Labels | None] = {}
        for process in processes or ():
            name = self._job_name(process)
            if name in holders:
                own.get(name, []).append(process)
                known[process.pid] = None
            elif name:
                known[process.pid] = self._user_labels(name, device)
            else:  # it may be a job's that we cannot see, or an MPS server that works for them
                own.clear()
        return own, known

    def _user_labels(self, name: str, device: Device) -> Labels | None:
        """None for a job that is just coming or going, so that it costs no second series."""
        job = self._jobs.get(name)
        if job is None:
            return (
                None
                if self._evidence.list_is_proven or not name.isdecimal()
                else (("job_id", name),)
            )
        settled = (job.allocation and job.allocation.grants) or job.unanswered
        return _labels(job) if settled and job.job_id and job.since <= device.read_from else None


def _devices_by_name(pods: Mapping[DeviceKey, set[PodName]]) -> dict[str, set[DeviceKey] | None]:
    """None for a name that several namespaces have."""
    held: dict[PodName, set[DeviceKey]] = defaultdict(set)
    for key, holders in pods.items():
        for pod in holders:
            held[pod].add(key)
    uses = Counter(pod.name for pod in held)
    return {pod.name: keys if uses[pod.name] == 1 else None for pod, keys in held.items()}


def _not_superseded(claims: list[JobClaim]) -> list[JobClaim]:
    """A device that has been given anew was given up, even if the old job's cgroup lingers."""
    rivals = defaultdict(list)
    for claim in claims:
        rivals[claim.node, claim.grant.index].append(claim)
    return [
        claim
        for claim in claims
        if not any(
            rival.job.since > claim.job.since and not (rival.grant.shards and claim.grant.shards)
            for rival in rivals[claim.node, claim.grant.index]
        )
    ]


def _labels(job: Job) -> Labels:
    labels: Labels = (("job_id", job.job_id),)
    if given := job.allocation:
        labels += (("user", given.user), ("account", given.account), ("partition", given.partition))
    return labels
