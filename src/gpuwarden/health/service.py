"""Feeds the health tracker from the worker and the kernel log, and keeps its state on disk."""

import asyncio
import contextlib
import logging
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NoReturn

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from gpuwarden.base import state_files
from gpuwarden.base.errors import ActionError
from gpuwarden.base.state_files import Lock, load, read, write_atomically
from gpuwarden.base.threads import SerialIO
from gpuwarden.health import kernel_log
from gpuwarden.health.tracker import HealthTracker
from gpuwarden.health.xid_counts import XidDeduplicator
from gpuwarden.model.health import Check, GpuState, HealthState, Issue, XidEvent
from gpuwarden.model.rate_limiter import RateLimiter
from gpuwarden.model.sample import Events, Xid
from gpuwarden.model.selector import Selector
from gpuwarden.model.snapshot import SourceStatus
from gpuwarden.model.xids import XidRule

log = logging.getLogger(__name__)

_IO_TIMEOUT = 5.0
_MAX_EARLY_XIDS = 10_000
_SAVE_PAUSE = 0.2
_SAVE_RETRY = 5.0
_SMALLEST_STEP = 0.1


_VERSION = 1
_LOSS = "the stored health issues are lost, so look through the kernel log for XIDs"


class _Saved(Struct):
    version: int
    boot_id: str
    health: HealthState


class HealthFile:
    """The file health.json. Its methods block, apart from `encode`."""

    def __init__(self, path: Path, boot_id: str) -> None:
        self.path = path
        self._boot_id = boot_id
        # Held by the file's one writer.
        self.lock = Lock(path)

    def load(self) -> HealthState:
        """Read the state, which is empty after a reboot. Raises OSError."""
        saved = load(self.path, _Saved, _VERSION, _LOSS)
        if saved is None:
            return HealthState()
        # After a reboot, all of the kernel log is new.
        return saved.health if saved.boot_id == self._boot_id else HealthState(-1)

    def check(self) -> None:
        """Raise OSError or ValueError unless `load` would accept the file."""
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            read(self.path, _Saved, _VERSION)

    def load_with_time(self) -> tuple[HealthState, float]:
        """Read the state, and when it was written. Raises OSError."""
        stored = self.load()
        try:
            return stored, self.path.stat().st_mtime
        except FileNotFoundError:
            return stored, 0.0

    def encode(self, state: HealthState) -> bytes:
        return msgspec.json.encode(_Saved(_VERSION, self._boot_id, state))

    def save(self, encoded: bytes) -> None:
        """Take the lock and write the file. Raises OSError."""
        self.lock.acquire()
        write_atomically(self.path, encoded)


class HealthSettings(Struct, frozen=True, kw_only=True):
    """What the health service needs of the agent's settings."""

    file: Path
    # What is stored under another boot id is ignored.
    boot_id: str
    xid_rules: Mapping[int, XidRule]
    selector: Selector
    # The root below which dev/kmsg lies. None leaves the kernel log unread.
    kernel_log_root: Path | None
    read_only: bool


class HealthService:
    """The agent's one entry to health. `keep_reading` and `keep_saving` run as its tasks."""

    def __init__(
        self,
        settings: HealthSettings,
        checks: Sequence[Check],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        # Called when a health state or a count may have changed, and with each new XID.
        self.changed: Callable[[], None] = lambda: None
        self.listeners: list[Callable[[XidEvent], None]] = []
        # Whether every GPU that NVML lists has been reported at least once.
        self.knows_all_gpus = False
        self.boot_id = settings.boot_id
        self._clock = clock
        self._is_read_only = settings.read_only
        self._file = HealthFile(settings.file, self.boot_id)
        self._io = SerialIO(_IO_TIMEOUT)
        self.tracker = HealthTracker(checks, settings.xid_rules, settings.selector, clock)
        # Until the stored state is read: the XIDs to apply again on top of it.
        self._early_xids: deque[tuple[Xid, float]] = deque(maxlen=_MAX_EARLY_XIDS)
        # By how much the wall clock has been set since the start.
        self.clock_steps = 0.0
        self._booted = _boot_time()
        self._deduplicator = XidDeduplicator()
        self._log_limiter = RateLimiter(burst=20, period=10)
        self._kernel: kernel_log.KernelXids | None = None
        self._kernel_root = settings.kernel_log_root
        self._knows_all_buses = False
        self._saved = b""
        self._saved_at: float | None = None
        self._save_problem = ""
        self._was_locked_out = False
        self._unsaved = asyncio.Event()
        self._has_loaded = asyncio.Event()
        self._saving = asyncio.Lock()

    async def load(self) -> None:
        """Read the stored state. Until that has worked, no device is reported as healthy."""
        async with self._saving:
            if not self.tracker.is_restored:
                await self._load()

    async def _load(self) -> None:
        try:
            stored = await self._io.run(self._file.load)
        except OSError as error:
            self._report(
                f"the stored health is unknown, since {self._file.path} cannot be read: "
                f"{state_files.explain(error)}"
            )
            return
        self.tracker.restore(stored, self.wall())
        while self._early_xids:
            self.tracker.take_xid(*self._early_xids.popleft())
        if self._kernel_root:
            self._kernel = kernel_log.KernelXids(self._kernel_root, self.tracker, self._clock)
        self._has_loaded.set()
        self._report("")
        self.changed()

    async def require_stored_state(self) -> None:
        """Raise ActionError unless the stored state has been read, or can be now."""
        if not self.tracker.is_restored:
            await self.load()
        if not self.tracker.is_restored:
            raise ActionError(self._save_problem)

    def statuses(self) -> tuple[SourceStatus, ...]:
        """Report on the kernel log, and on the file and the checks only while they fail."""
        found = [self._kernel.present_status() if self._kernel else None]
        if self._save_problem:
            found.append(SourceStatus("health_file", False, self._save_problem, self._saved_at))
        if failure := next(iter(self.tracker.check_failures.values()), None):
            found.append(SourceStatus("health_checks", False, failure, None))
        return tuple(filter(None, found))

    def wall(self) -> float:
        """Read the wall clock. If it has been set, the stored times are first moved with it."""
        step = _boot_time() - self._booted - self.clock_steps
        if abs(step) > _SMALLEST_STEP:
            self.clock_steps += step
            self.tracker.move_times(step)
        return time.time()

    def take_events(self, events: Events) -> None:
        self.tracker.watching.update(events.watching)
        for xid in events.xids:
            self._take_xid(self._placed(xid), "nvml")
        self._log_xids()

    def take_gpus(self, gpus: Sequence[GpuState], *, complete: bool) -> None:
        """Check the GPUs' latest readings. `complete` says that these are all the GPUs."""
        self.tracker.take_gpus(gpus, self.wall())
        self.knows_all_gpus |= complete
        self._knows_all_buses = complete and all(each.gpu.pci_bus_id for each in gpus)
        # Before health is served, or a GPU that failed while no agent ran would look healthy.
        if self._kernel and self._kernel.has_pending_work:
            self.read_kernel_log()
        self._log_xids()
        if self._save_problem or self._file.encode(self.tracker.state) != self._saved:
            self._unsaved.set()

    async def reload(self) -> None:
        """Take over what another process has stored meanwhile. Raises OSError."""
        self.tracker.merge(*await self._io.run(self._file.load_with_time))
        self.changed()

    def add_issue(self, gpu_uuid: str, issue: Issue) -> None:
        """Keep an issue that a procedure has found, until the GPU is cleared or reset."""
        self.tracker.add_issue(gpu_uuid, issue)
        self._unsaved.set()
        self.changed()

    def fence(self, gpu_uuid: str, holder: str) -> None:
        """Keep new work off a GPU until every holder has lifted its fence."""
        self.tracker.fences[gpu_uuid].add(holder)
        self.changed()

    def lift_fence(self, gpu_uuid: str, holder: str) -> None:
        self.tracker.fences[gpu_uuid].discard(holder)
        self.changed()

    async def clear(self, gpu_uuid: str, *, was_reset: bool = False) -> str:
        """Clear a GPU's issues and save. Returns why they could not be saved, or an empty text."""
        self.read_kernel_log(at_once=True)  # or a line that is still unread would undo this
        self._deduplicator.shorten_window(gpu_uuid, self._clock())
        self.tracker.clear(gpu_uuid, self.wall(), was_reset=was_reset)
        self.changed()
        await self.save()
        return self._save_problem

    def read_kernel_log(self, *, at_once: bool = False) -> None:
        if self._kernel is None:
            return
        self.wall()  # before new lines are stamped, which must not be moved
        before = self._kernel.status
        found = self._kernel.read(all_are_known=self._knows_all_buses, at_once=at_once)
        for uuid, logged in found:
            at = self._clock() - (self.wall() - logged.at)
            xid = self._placed(Xid(uuid, logged.instance_id, logged.code, first=at, at=at))
            self._take_xid(xid, kernel_log.SOURCE, may_be_fatal=logged.may_be_fatal)
            # Stamps tell when an XID was counted, by either source. The log has the true order.
            if not logged.is_from_the_past:
                self.tracker.make_latest(xid)
        self._log_xids()
        if found or (before and self._kernel.status and before.up != self._kernel.status.up):
            self.changed()

    async def save(self) -> None:
        """Write the state if it has changed. A failure is reported through `statuses`."""
        async with self._saving:
            if not self.tracker.is_restored:  # writing would replace what could not be read
                await self._load()
            if self._is_read_only or not self.tracker.is_restored:
                return
            try:
                await self._write()
            except OSError as error:
                self._was_locked_out |= isinstance(error, BlockingIOError)
                self._report(
                    f"a restart will lose the health state, since {self._file.path} cannot be "
                    f"written: {state_files.explain(error)}"
                )
            else:
                self._report("")

    async def keep_saving(self) -> NoReturn:
        while True:
            if not self._save_problem:
                await self._unsaved.wait()
            self._unsaved.clear()
            await self.save()
            await asyncio.sleep(_SAVE_RETRY if self._save_problem else _SAVE_PAUSE)

    async def keep_reading(self) -> None:
        await self._has_loaded.wait()
        while self._kernel:
            await self._kernel.until_there_is_more()
            self.read_kernel_log()

    def close(self) -> None:
        self._file.lock.release()
        if self._kernel:
            self._kernel.log.close()

    async def _write(self) -> None:
        if self._was_locked_out:
            await self._io.run(self._file.lock.acquire)
            await self.reload()
            self._was_locked_out = False
        encoded = self._file.encode(self.tracker.state)
        if encoded != self._saved or self._save_problem:
            await self._io.run(partial(self._file.save, encoded))
            self._saved, self._saved_at = encoded, round(time.time(), 3)

    def _report(self, problem: str) -> None:
        if problem != self._save_problem:
            self._save_problem = problem
            self.changed()

    def _placed(self, xid: Xid) -> Xid:
        gpu = self.tracker.gpus.get(xid.gpu_uuid)
        if gpu and gpu.partitioned is False and xid.slice is None:  # then the id means nothing
            return replace(xid, instance_id=None)
        return xid

    def _take_xid(self, xid: Xid, source: str, *, may_be_fatal: bool = True) -> None:
        now, gpu = self._clock(), self.tracker.gpus.get(xid.gpu_uuid)
        count = self._deduplicator.new_among(xid, source, now)
        if not count:
            return
        xid, wall_offset = replace(xid, count=count), self.wall() - now
        rule = self.tracker.take_xid(xid, wall_offset, may_be_fatal=may_be_fatal)
        if not self.tracker.is_restored:
            self._early_xids.append((xid, wall_offset))
        self._unsaved.set()
        if may_be_fatal:
            title = gpu.gpu.title if gpu else xid.gpu_uuid
            title += "" if xid.instance_id is None else f" slice {xid.instance_id}"
            event = XidEvent(title, xid.code, count, rule.meaning, rule.action)
            for listener in (self._log_limiter.put, *self.listeners):
                listener(event)

    def _log_xids(self) -> None:
        while event := self._log_limiter.take(self._clock()):
            log.log(logging.WARNING if event.action.is_fatal else logging.INFO, "%s", event)


def _boot_time() -> float:
    return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
