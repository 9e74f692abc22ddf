"""Feeds the judge from NVML and the kernel log, and keeps its verdicts on disk."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import NoReturn

from msgspec.structs import replace

from gpuwarden.agent.settings import Settings
from gpuwarden.health.judge import Judge
from gpuwarden.health.repeats import Repeats
from gpuwarden.host import procfs, state_files
from gpuwarden.host.health_file import HealthFile
from gpuwarden.host.kernel_log import KernelLog, LoggedXid
from gpuwarden.host.threads import in_thread
from gpuwarden.model.health import Board, XidNews
from gpuwarden.model.rationing import Ration
from gpuwarden.model.sample import Events, Xid
from gpuwarden.model.snapshot import SourceStatus

log = logging.getLogger(__name__)

KERNEL_LOG_PERIOD = 0.5
# With no saved position, nobody knows whether the GPU was repaired after an older XID.
OLDEST_TO_CONDEMN = 3600.0
_KERNEL_LOG_RETRY = 30.0
_SAVE_PAUSE = 0.2
_SAVE_RETRY = 5.0
_NVML, _KERNEL_LOG = "nvml", "kernel_log"


class Health:
    def __init__(self, settings: Settings, clock: Callable[[], float] = time.monotonic) -> None:
        # Called when a verdict or a count may have changed, and with each piece of news.
        self.changed: Callable[[], None] = lambda: None
        self.listeners: list[Callable[[XidNews], None]] = []
        self._clock = clock
        self._file = _health_file(settings)
        self.judge = Judge(self._file.load(), settings.xid_rules, settings.devices)
        self._repeats = Repeats()
        self._for_the_log = Ration(burst=20, period=10)
        # A real kernel's XIDs are not a simulated GPU's.
        is_foreign = settings.simulation and settings.host_root == Path("/")
        self._kernel = (
            KernelLog(settings.host_root) if settings.kernel_log and not is_foreign else None
        )
        self._kernel_due = 0.0
        self._kernel_has_no_past = self.judge.state.kernel_log_position is None
        self._knows_all_gpus = False
        self._kernel_status: SourceStatus | None = None
        self._saved = b""
        self._saved_at: float | None = None
        self._save_problem = ""
        self._unsaved = asyncio.Event()
        self._saving = asyncio.Lock()

    @property
    def is_informed(self) -> bool:
        """Whether the XIDs from before the start are in the verdicts."""
        return self._knows_all_gpus and (not self._kernel or bool(self._kernel_status))

    def statuses(self) -> tuple[SourceStatus, ...]:
        """The file has one only while it cannot be written."""
        file = SourceStatus("health_file", False, self._save_problem, self._saved_at)
        found = (self._kernel_status, file if self._save_problem else None)
        return tuple(filter(None, found))

    def take_events(self, events: Events) -> None:
        self.judge.watching.update(events.watching)
        for xid in events.xids:
            self._take_xid(xid, _NVML)
        self._log_news()

    def take_boards(self, boards: Iterable[Board], *, complete: bool) -> None:
        self.judge.take_boards(boards, time.time())
        # The kernel log names GPUs by their bus, so it has to wait until they are known.
        if complete and not self._knows_all_gpus:
            self._knows_all_gpus = True
            self.read_kernel_log()
        self._log_news()
        self._unsaved.set()

    def fence(self, gpu_uuid: str, holder: str) -> None:
        self.judge.fence(gpu_uuid, holder)
        self.changed()

    def lift_fence(self, gpu_uuid: str, holder: str) -> None:
        self.judge.lift_fence(gpu_uuid, holder)
        self.changed()

    async def clear(self, gpu_uuid: str) -> str:
        """Returns why that could not be saved, if so."""
        self.read_kernel_log()  # or a line that is still unread would undo this
        self._repeats.forget(gpu_uuid)
        self.judge.clear(gpu_uuid)
        self.changed()
        await self.save()
        return self._save_problem

    def read_kernel_log(self) -> None:
        kernel, state = self._kernel, self.judge.state
        if not (kernel and self._knows_all_gpus and self._clock() >= self._kernel_due):
            return
        try:
            records = kernel.read()
        except OSError as error:
            kernel.close()
            self._kernel_due = self._clock() + _KERNEL_LOG_RETRY
            problem = (
                f"cannot read {kernel.path} ({error.strerror}), so XIDs are missed while the agent "
                "is not running; that takes the host's file, and CAP_SYSLOG"
            )
            self._note(SourceStatus(_KERNEL_LOG, False, problem, None, declined=True))
            return
        position = -1 if state.kernel_log_position is None else state.kernel_log_position
        unread = [record for record in records if record.position > position]
        uptime = kernel.uptime() if unread else None
        for record in unread:
            self._take_record(record, max(0.0, uptime - record.at) if uptime else 0.0)
        state.kernel_log_position = unread[-1].position if unread else position
        if not kernel.has_more:
            self._kernel_has_no_past = False
            self._note(SourceStatus(_KERNEL_LOG, True, "", round(time.time(), 3)))
        if unread:
            self._log_news()
            self.changed()

    async def save(self) -> None:
        async with self._saving:
            encoded, problem = self._file.encode(self.judge.state), ""
            if encoded == self._saved and not self._save_problem:
                return
            try:
                await in_thread(partial(self._file.save, encoded))
                self._saved, self._saved_at = encoded, round(time.time(), 3)
            except OSError as error:
                problem = (
                    f"verdicts will not outlast a restart, since {self._file.path} cannot be "
                    f"written: {state_files.explain(error)}"
                )
            if problem != self._save_problem:
                self._save_problem = problem
                self.changed()

    async def keep_saving(self) -> NoReturn:
        while True:
            await self._unsaved.wait()
            self._unsaved.clear()
            await self.save()
            await asyncio.sleep(_SAVE_RETRY if self._save_problem else _SAVE_PAUSE)

    async def keep_reading(self) -> None:
        while self._kernel:
            self.read_kernel_log()
            await asyncio.sleep(0.01 if self._kernel.has_more else KERNEL_LOG_PERIOD)

    def close(self) -> None:
        self._file.close()
        if self._kernel:
            self._kernel.close()

    def _take_record(self, record: LoggedXid, age: float) -> None:
        for board in self.judge.boards:
            if board.gpu.pci_bus_id.upper().rpartition(".")[0] == record.bus:
                instance_id = None if board.partitioned is False else record.instance_id
                xid = Xid(board.gpu.uuid, instance_id, record.code, self._clock() - age)
                is_stale = self._kernel_has_no_past and age > OLDEST_TO_CONDEMN
                self._take_xid(xid, _KERNEL_LOG, may_condemn=not is_stale)

    def _take_xid(self, xid: Xid, source: str, *, may_condemn: bool = True) -> None:
        now = self._clock()
        count = self._repeats.new_among(xid, source, now)
        if not count:
            return
        wall = time.time() - (now - xid.at)
        rule = self.judge.take_xid(replace(xid, count=count), wall, may_condemn=may_condemn)
        self._unsaved.set()
        if may_condemn:
            news = XidNews(self._title(xid), xid.code, count, rule.meaning, rule.action)
            for listener in (self._for_the_log.put, *self.listeners):
                listener(news)

    def _title(self, xid: Xid) -> str:
        known = (each.gpu.title for each in self.judge.boards if each.gpu.uuid == xid.gpu_uuid)
        part = "" if xid.instance_id is None else f" slice {xid.instance_id}"
        return next(known, xid.gpu_uuid) + part

    def _log_news(self) -> None:
        while news := self._for_the_log.take(self._clock()):
            log.log(logging.WARNING if news.action.condemns else logging.INFO, "%s", news)

    def _note(self, status: SourceStatus) -> None:
        last, self._kernel_status = self._kernel_status, status
        if last is None or last.problem != status.problem:
            self.changed()


def _health_file(settings: Settings) -> HealthFile:
    # The boot's id is the same in every container.
    boot_id = procfs.boot_id(settings.host_root) or procfs.boot_id(Path("/")) or ""
    if settings.simulation:  # which must not touch a real agent's verdicts
        path = settings.state_dir / "health.simulated.json"
        return HealthFile(path, f"{boot_id} {settings.simulation}")
    return HealthFile(settings.state_dir / "health.json", boot_id)
