"""Every source of owners, behind one face."""

import asyncio
import contextlib
import time
from collections.abc import Callable

from gpuwarden.agent.settings import Settings
from gpuwarden.base.tasks import Tasks
from gpuwarden.integrations.job_files.source import JobFolder
from gpuwarden.integrations.kubernetes.source import KubernetesSource
from gpuwarden.integrations.slurm.source import SlurmSource
from gpuwarden.model.owners import JOB_FILES, SLURM
from gpuwarden.model.snapshot import SourceStatus
from gpuwarden.owners.merge import Schedulers

_FIRST_LISTING_TIMEOUT = 0.25
# Local files answer at once, or not for long.
_FILE_TIMEOUT = 0.25


class Sources:
    """Its tasks belong to `tasks`. It calls `changed` whenever one of them has news."""

    def __init__(
        self,
        settings: Settings,
        tasks: Tasks,
        changed: Callable[[], None],
        *,
        in_host_pids: bool,
    ) -> None:
        self._tasks = tasks
        self.kubernetes = KubernetesSource(settings.kubernetes, tasks, changed)
        self.slurm: SlurmSource | None = None
        if settings.slurm:
            self.slurm = SlurmSource(settings.slurm, changed, in_host_pids=in_host_pids)
        self._folder = settings.job_folder and JobFolder(settings.job_folder, changed)
        self._local = [each for each in (self.slurm, self._folder) if each]

    async def start(self) -> None:
        """Waits briefly, since a claim counts for a reading only if it was there before it."""
        if self.slurm:
            self._tasks.supervise(SLURM, self.slurm.run)
        if self._folder:
            self._tasks.supervise(JOB_FILES, self._folder.run, self._folder.withdraw)
        # The cycle asks again, and is supervised.
        with contextlib.suppress(Exception):
            await self.confirm(time.monotonic(), _FIRST_LISTING_TIMEOUT)

    async def confirm(
        self, moment: float, timeout: float, file_timeout: float = _FILE_TIMEOUT
    ) -> None:
        """Wait for claims that are newer than `moment`."""
        kubelet = self.kubernetes.confirm(moment, timeout)
        others = [each.confirm(moment, min(timeout, file_timeout)) for each in self._local]
        await (asyncio.gather(kubelet, *others) if others else kubelet)

    def said(self) -> Schedulers:
        return Schedulers(
            self.kubernetes.evidence(),
            self.slurm.evidence() if self.slurm else None,
            self._folder.files if self._folder else None,
        )

    def statuses(self) -> tuple[SourceStatus, ...]:
        others = (each.status() for each in self._local)
        return (*self.kubernetes.statuses(), *filter(None, others))
