"""The schedulers, as a repair needs them. The API server's client is loaded only then."""

from collections.abc import Awaitable, Callable, Sequence

from gpuwarden.agent.settings import Settings
from gpuwarden.agent.sources import Sources
from gpuwarden.base.errors import ActionError
from gpuwarden.integrations.job_files.caveat import unfenced_warning
from gpuwarden.integrations.kubernetes.dra_driver import DraDriver
from gpuwarden.integrations.kubernetes.eviction import PodEvictor
from gpuwarden.integrations.kubernetes.fence import Cordon
from gpuwarden.integrations.slurm.fence import Drain
from gpuwarden.integrations.slurm.state import SlurmState
from gpuwarden.model.owners import JOB_FILES, KUBELET, SLURM
from gpuwarden.model.snapshot import Device, Snapshot
from gpuwarden.repair.fences import Fence


class RepairSchedulers:
    def __init__(
        self,
        settings: Settings,
        sources: Sources,
        snapshot: Callable[[], Snapshot],
        refresh: Callable[[], Awaitable[None]],
    ) -> None:
        self._sources = sources
        self._snapshot = snapshot
        self._refresh = refresh
        kubernetes, state = settings.kubernetes, sources.kubernetes.evidence
        has_own_plugin = settings.device_plugin is not None
        self.fences: list[Fence] = [Cordon(kubernetes, state, has_own_plugin=has_own_plugin)]
        self.evictors = [PodEvictor(kubernetes)]
        self.mig_guards = [DraDriver(kubernetes, state).guard_mig]
        self.caveats = [unfenced_warning] if settings.job_folder else []
        if sources.slurm:
            self._drain = Drain(sources.slurm.programs, self._slurm_node)
            self.fences.append(self._drain)

    async def refresh(self) -> None:
        await self._refresh()

    async def doubts(self, devices: Sequence[Device]) -> Sequence[str]:
        snapshot = self._snapshot()
        unsure = {source for device in devices for source in device.doubted_by}
        # The slices of a GPU that has never been read may be any that are not found.
        if any(device.read_until < 0 for device in devices):
            unsure |= {source for source, claims in snapshot.unresolved.items() if claims}
        problems = {source.name: source.problem for source in snapshot.sources}
        found = [
            f"{source} cannot tell who holds it: {problems.get(source) or 'see the log'}"
            for source in (KUBELET, JOB_FILES)
            if source in unsure
        ]
        if slurm := self._slurm_on_host():
            found += await self._doubts_of_slurm(slurm, bool(snapshot.unresolved.get(SLURM)))
        return found

    async def _doubts_of_slurm(self, slurm: SlurmState, has_unresolved: bool) -> list[str]:
        """Only the controller knows of a job in its prolog, or of one that runs no step."""
        try:
            present = await self._drain.jobs()
        except ActionError as error:
            return [f"Slurm cannot tell who holds it: {error}"]
        placed = {job.job_id for job in slurm.jobs if job.allocation and not has_unresolved}
        return [f"job {job} is on the node, and may hold it" for job in sorted(present - placed)]

    def _slurm_on_host(self) -> SlurmState | None:
        """In a pod, it has only what that pod holds."""
        slurm = self._sources.said().slurm
        return slurm if slurm and not slurm.in_pod else None

    def _slurm_node(self) -> str | None:
        return slurm.node if (slurm := self._slurm_on_host()) else None
