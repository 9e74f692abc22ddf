"""Every source of owners, behind one face."""

import asyncio
import contextlib
import time
from collections.abc import Callable

from gpuwarden.agent.settings import Settings
from gpuwarden.host.job_files import JobFolder
from gpuwarden.kubernetes.source import KubernetesSource
from gpuwarden.model.snapshot import SourceStatus
from gpuwarden.ownership.attribute import Schedulers
from gpuwarden.slurm.source import SlurmSource

_FIRST_LISTING_PATIENCE = 0.25


class Sources:
    """Its tasks belong to `tasks`. It calls `changed` whenever one of them has news."""

    def __init__(
        self,
        settings: Settings,
        tasks: asyncio.TaskGroup,
        changed: Callable[[], None],
        *,
        in_host_pids: bool,
    ) -> None:
        self._tasks = tasks
        self._kubernetes = KubernetesSource(settings.kubernetes, tasks, changed)
        self._slurm = settings.slurm and SlurmSource(
            settings.slurm, changed, in_host_pids=in_host_pids
        )
        self._folder = settings.job_folder and JobFolder(settings.job_folder, changed)

    async def start(self) -> None:
        """Waits briefly, since a claim counts for a reading only if it was there before it."""
        began = time.monotonic()
        pollers = [each for each in (self._slurm, self._folder) if each]
        for poller in pollers:
            self._tasks.create_task(poller.run())
        self._kubernetes.start()
        await self._kubernetes.confirm(began, _FIRST_LISTING_PATIENCE)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout_at(began + _FIRST_LISTING_PATIENCE):
                for poller in pollers:
                    await poller.ready.wait()

    async def confirm(self, moment: float, patience: float) -> None:
        await self._kubernetes.confirm(moment, patience)

    def said(self) -> Schedulers:
        return Schedulers(
            self._kubernetes.evidence(),
            self._slurm.evidence() if self._slurm else None,
            self._folder.files if self._folder else None,
        )

    def statuses(self) -> tuple[SourceStatus, ...]:
        others = (each.status() for each in (self._slurm, self._folder) if each)
        return (*self._kubernetes.statuses(), *filter(None, others))
