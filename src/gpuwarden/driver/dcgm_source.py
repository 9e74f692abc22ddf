"""DCGM beside NVML. Its worker starts once a GPU without GPM is seen."""

import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from msgspec.structs import replace

from gpuwarden.agent.settings import Settings
from gpuwarden.base.tasks import Tasks
from gpuwarden.driver.dcgm_overlay import DcgmOverlay, lacks_gpm
from gpuwarden.driver.protocol import DCGM_LIBRARIES, DcgmConfig, WorkerConfig
from gpuwarden.driver.supervisor import Supervisor
from gpuwarden.model.sample import Events, Message
from gpuwarden.model.snapshot import Device, SourceStatus, WorkerCounts, status_after
from gpuwarden.model.units import Drop

_LIBRARY_FOLDERS = (
    *("/usr/lib", "/usr/lib64", "/usr/local/lib"),
    *("/usr/lib/x86_64-linux-gnu", "/usr/lib/aarch64-linux-gnu"),
)


def wants_dcgm(settings: Settings) -> bool:
    """As a second source. The agent's process must not load the library to find out."""
    if settings.dcgm == "off" or settings.dcgm_only:
        return False
    folders = [*filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":")), *_LIBRARY_FOLDERS]
    places = [settings.simulation] if settings.simulation else map(Path, folders)
    is_installed = any(os.access(e / name, os.R_OK) for e in places for name in DCGM_LIBRARIES)
    return is_installed or settings.dcgm == "on" or settings.dcgm_engine is not None


class DcgmSource:
    def __init__(
        self, plan: WorkerConfig, engine: str | None, tasks: Tasks, changed: Callable[[], None]
    ) -> None:
        self._plan = replace(plan, dcgm=DcgmConfig(engine))
        self._tasks = tasks
        self._changed = changed
        self.supervisor = Supervisor(self._plan, self._take)
        self._overlay = DcgmOverlay(plan.interval, self.supervisor.drop_baseline)
        self._status: SourceStatus | None = None
        self.has_started = False

    def statuses(self) -> tuple[SourceStatus, ...]:
        supervisor, dropped = self.supervisor, dict(self._overlay.dropped)
        counts = WorkerCounts(dropped, supervisor.restarts, supervisor.abandoned, tuple(Drop))
        return (replace(self._status, worker=counts),) if self._status else ()

    def change_fields(self, plan: WorkerConfig) -> None:
        self._plan = replace(plan, dcgm=self._plan.dcgm)
        self.supervisor.change_fields(self._plan)

    def profile(self, devices: Sequence[Device], sees_processes: bool) -> tuple[Device, ...]:
        assert self._plan.dcgm
        known = self._plan.dcgm.gpus
        if news := {each.gpu.uuid for each in devices if lacks_gpm(each)} - known:
            self._plan = replace(self._plan, dcgm=replace(self._plan.dcgm, gpus=known | news))
            self.supervisor.change_fields(self._plan)
            if not self.has_started:
                self.has_started = True
                self._tasks.supervise("dcgm", self.supervisor.run, self.supervisor.report_failure)
        return self._overlay.apply(devices, sees_processes=sees_processes)

    def _take(self, message: Message) -> None:
        assert not isinstance(message, Events)
        self._overlay.take(message)
        self._status = status_after(self._status, "dcgm", message, time.time())
        self._changed()
