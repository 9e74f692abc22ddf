"""The schedulers, as a repair needs them. The API server's client is loaded only then."""

import contextlib
import os
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

from gpuwarden.agent.settings import Settings
from gpuwarden.agent.sources import Sources
from gpuwarden.base.errors import ActionError
from gpuwarden.base.threads import in_thread
from gpuwarden.integrations.kubernetes.state import NVIDIA_DRA_DRIVER, DraDevice
from gpuwarden.integrations.slurm.drain import Drain
from gpuwarden.integrations.slurm.state import SlurmState
from gpuwarden.model.owners import JOB_FILES, KUBELET, SLURM, PodName
from gpuwarden.model.snapshot import Device, Snapshot
from gpuwarden.repair.context import Fence

CORDON, DRAIN = "cordon", "drain"
_IO_TIMEOUT = 5.0
_NO_API = "needs the API server; give --kubeconfig, or a service account"


class RepairSchedulers:
    def __init__(
        self,
        settings: Settings,
        sources: Sources,
        snapshot: Callable[[], Snapshot],
        refresh: Callable[[], Awaitable[None]],
    ) -> None:
        self._kubernetes = settings.kubernetes
        self._has_own_plugin = settings.device_plugin is not None
        self._sources = sources
        self._snapshot = snapshot
        self._refresh = refresh

    async def refresh(self) -> None:
        await self._refresh()

    def needed_fences(self, *, with_dra: bool) -> Sequence[str]:
        has_kubelet = self._sources.said().kubernetes is not None
        someone_else_allocates = has_kubelet and (with_dra or not self._has_own_plugin)
        return [CORDON] * someone_else_allocates + [DRAIN] * bool(self._slurm_on_host())

    def fence(self, name: str) -> Fence:
        if name == DRAIN:
            return self._drain()
        self._need_api("cordoning the node")
        from gpuwarden.integrations.kubernetes.node_actions import Cordon

        return Cordon(self._kubernetes)

    def caveats(self) -> Sequence[str]:
        if self._sources.said().job_files is None or self._slurm_on_host():
            return []
        return ["Nothing keeps new jobs off it meanwhile: take the node offline in your scheduler."]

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

    async def dra_manages_mig(self) -> bool | None:
        evidence, socket = self._sources.said().kubernetes, self._kubernetes.socket
        if evidence is None or socket is None:
            return None
        claims = evidence.listing.since if evidence.listing else ()
        driver = socket.parent.parent / "plugins" / NVIDIA_DRA_DRIVER / "dra.sock"
        has_signs = True
        if not any(isinstance(claim.device, DraDevice) for claim in claims):
            with contextlib.suppress(OSError):
                has_signs = await in_thread(partial(os.access, driver, os.F_OK), _IO_TIMEOUT)
        try:
            self._need_api("that")
            from gpuwarden.integrations.kubernetes.node_actions import dra_manages_mig

            published = await dra_manages_mig(self._kubernetes)
        except ActionError as error:
            if has_signs:
                raise ActionError(f"the DRA driver here may manage MIG; {error}") from error
            return None
        return False if published is None and has_signs else published

    def check_eviction(self) -> None:
        self._need_api("--evict")

    async def evict(self, pod: PodName, uid: str) -> None:
        self.check_eviction()
        from gpuwarden.integrations.kubernetes.node_actions import evict

        await evict(self._kubernetes, pod, uid)

    async def _doubts_of_slurm(self, slurm: SlurmState, has_unresolved: bool) -> list[str]:
        """Only the controller knows of a job in its prolog, or of one that runs no step."""
        try:
            present = await self._drain().jobs()
        except ActionError as error:
            return [f"Slurm cannot tell who holds it: {error}"]
        placed = {job.job_id for job in slurm.jobs if job.allocation and not has_unresolved}
        return [f"job {job} is on the node, and may hold it" for job in sorted(present - placed)]

    def _slurm_on_host(self) -> SlurmState | None:
        """In a pod, it has only what that pod holds."""
        slurm = self._sources.said().slurm
        return slurm if slurm and not slurm.in_pod else None

    def _drain(self) -> Drain:
        if not (self._sources.slurm and (slurm := self._slurm_on_host())):
            raise ActionError("Slurm is not found now; resume the node with scontrol yourself")
        return Drain(self._sources.slurm.programs, slurm.node)

    def _need_api(self, what: str) -> None:
        if not self._kubernetes.has_api:
            raise ActionError(f"{what} {_NO_API}")
