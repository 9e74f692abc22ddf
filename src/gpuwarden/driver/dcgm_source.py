"""Supervises the workers that read DCGM, either in NVML's place or beside it."""

import time
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from gpuwarden.base.tasks import Tasks
from gpuwarden.driver.dcgm_overlay import DcgmOverlay, lacks_gpm
from gpuwarden.driver.process import Launcher
from gpuwarden.driver.protocol import DcgmConfig, DcgmProfilerConfig, ReadConfig, SourceConfig
from gpuwarden.driver.supervisor import Supervisor
from gpuwarden.model.sample import Events, Message, Sample
from gpuwarden.model.snapshot import Device, SourceStatus, WorkerCounts, status_after
from gpuwarden.model.units import Drop


class DcgmSupervisor(Supervisor):
    """Tells each new worker from when on an XID is new."""

    name, drop_reasons = "dcgm", tuple(Drop)
    slow_start = "DCGM does not answer yet; if that lasts, restart its engine"

    def _next_config(self) -> SourceConfig:
        if isinstance(self.config, DcgmConfig):
            return replace(self.config, xids_known_until=self._last_events_at)
        return self.config


class DcgmSource:
    """Profiles the GPUs without GPM through DCGM. Its worker starts with the first such GPU."""

    def __init__(
        self,
        launcher: Launcher,
        reading: ReadConfig,
        engine: str | None,
        tasks: Tasks,
        changed: Callable[[], None],
    ) -> None:
        self._tasks = tasks
        self._changed = changed
        self._gpu_uuids = frozenset[str]()
        config = DcgmProfilerConfig(reading, engine, self._gpu_uuids)
        self.supervisor = DcgmSupervisor(launcher, config, self._take)
        # When DCGM last read a slice.
        self.slices_read_at = 0.0
        self._overlay = DcgmOverlay(reading.interval, self.supervisor.drop_baseline)
        self._status: SourceStatus | None = None

    @property
    def has_started(self) -> bool:
        return bool(self._gpu_uuids)

    def statuses(self) -> tuple[SourceStatus, ...]:
        """Report on DCGM, once its worker has sent something."""
        supervisor, dropped = self.supervisor, dict(self._overlay.dropped)
        counts = WorkerCounts(dropped, supervisor.restarts, supervisor.abandoned, tuple(Drop))
        return (replace(self._status, worker=counts),) if self._status else ()

    def add_gpus(self, gpu_uuids: set[str]) -> None:
        self._gpu_uuids |= gpu_uuids
        self.supervisor.reconfigure(gpu_uuids=self._gpu_uuids)

    def profile(self, devices: Sequence[Device], sees_processes: bool) -> tuple[Device, ...]:
        """Add DCGM's values to the devices. `sees_processes` says that NVML lists them all."""
        supervisor = self.supervisor
        if added := {each.gpu.uuid for each in devices if lacks_gpm(each)} - self._gpu_uuids:
            if not self.has_started:
                self._tasks.supervise("dcgm", supervisor.run, supervisor.report_failure)
            self.add_gpus(added)
        return self._overlay.apply(devices, sees_processes=sees_processes)

    def _take(self, message: Message) -> None:
        assert not isinstance(message, Events)
        self._overlay.take(message)
        if isinstance(message, Sample) and any(each.slices for each in message.reports):
            self.slices_read_at = message.taken
        self._status = status_after(self._status, "dcgm", message, time.time())
        self._changed()
