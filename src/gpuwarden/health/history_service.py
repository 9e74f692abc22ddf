"""Feeds the GPUs' history from the agent's cycles, and keeps it in history.json."""

import asyncio
import math
import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NoReturn

import msgspec
from msgspec import Struct

from gpuwarden.base import state_files
from gpuwarden.base.threads import SerialIO
from gpuwarden.base.timeouts import wait_event
from gpuwarden.health.file import is_same_machine
from gpuwarden.health.history import CRASH_XIDS, HistoryRecorder
from gpuwarden.model import catalogue
from gpuwarden.model.devices import Gpu
from gpuwarden.model.health import Issue, XidEvent
from gpuwarden.model.history import GpuHistory
from gpuwarden.model.output import Output
from gpuwarden.model.repairs import Result
from gpuwarden.model.snapshot import Device, Family, Snapshot, SourceStatus

VERSION = 1
_LOSS = "the GPUs' history begins again"
_IO_TIMEOUT = _RETRY = 5.0
_SAVE_PAUSE = 1.0
_MAX_WAITING = 100
# An older XID may be that of an earlier owner.
_MAX_XID_AGE = 15.0


class SavedHistory(Struct):
    version: int
    boot_id: str
    gpus: list[GpuHistory]


class HistoryService(Output):
    """Keeps `history` up to date and on disk. While the file fails, health goes on without it."""

    name = "history"

    def __init__(self, path: Path, boot_id: str, *, read_only: bool) -> None:
        self.history = HistoryRecorder()
        # Until the stored issues are known, one that is absent has not ended.
        self.knows_issues: Callable[[], bool] = lambda: True
        self._path, self._boot_id, self._is_read_only = path, boot_id, read_only
        self._lock, self._io = state_files.Lock(path), SerialIO(_IO_TIMEOUT)
        self._devices: Sequence[Device] = ()
        # The issues that were cleared, and that a snapshot from just before may still have.
        self._cleared: set[tuple[str, str, float]] = set()
        # The repairs that are not on disk yet, to record again if the file has to be read anew.
        self._unsaved: deque[Callable[[], None]] = deque(maxlen=_MAX_WAITING)
        self._saved_revision = 0
        self._has_lock = False
        self._problem = ""
        self._changed, self._saving = asyncio.Event(), asyncio.Lock()
        self.history.changed = self._changed.set

    def publish(self, snapshot: Snapshot, families: Sequence[Family]) -> None:
        self._devices = snapshot.devices
        if not self.knows_issues():
            return
        issues: dict[str, list[Issue]] = defaultdict(list)
        for device in snapshot.devices:
            if device.issues:
                uuid, cleared = device.gpu.uuid, self._cleared
                issues[uuid] += (
                    e for e in device.issues if (uuid, e.reason, e.since) not in cleared
                )
        if self._cleared:
            self._cleared &= self._shown_issues()
        wall, gpus = time.time(), {each.gpu.uuid: each for each in snapshot.devices}
        for uuid, device in gpus.items():
            if uuid:
                serial = str(device.board.values.get(catalogue.SERIAL, ""))
                self.history.take_gpu(device.gpu, serial, issues.get(uuid, ()), wall)
        for missing in snapshot.node.missing:
            self.history.take_gpu(missing.gpu, "", missing.issues, wall)

    def report_xid(self, event: XidEvent) -> None:
        if event.code in CRASH_XIDS:
            owners = [
                owner
                for device in self._devices
                if device.gpu.uuid == event.gpu_uuid and event.instance_id in (None, device.key[1])
                for owner in device.owners
            ]
            is_recent = time.time() - event.at < _MAX_XID_AGE
            self.history.take_crash(event.gpu_uuid, owners if is_recent else (), event.at)

    def take_reset(self, gpus: Sequence[Gpu], result: Result, message: str) -> None:
        for gpu in gpus:
            self._record(partial(self.history.take_reset, gpu, result, message, time.time()))

    def take_clearing(self, gpu: Gpu, reasons: Sequence[str]) -> None:
        self._cleared |= {e for e in self._shown_issues() if e[0] == gpu.uuid and e[1] in reasons}
        self._record(partial(self.history.take_clearing, gpu, reasons, time.time()))

    def statuses(self) -> Sequence[SourceStatus]:
        return [SourceStatus(self.name, False, self._problem, None)] if self._problem else []

    async def flush(self) -> None:
        """Read the file if that is still to do, and write what has changed."""
        async with self._saving:
            try:
                await self._synchronize()
            except OSError as error:
                self._problem = (
                    f"the GPUs' history is not kept, since {self._path} cannot be used: "
                    f"{state_files.explain(error)}"
                )
            else:
                self._problem = ""

    async def keep_saving(self) -> NoReturn:
        while True:
            self._changed.clear()
            await self.flush()
            await asyncio.sleep(_RETRY if self._problem else _SAVE_PAUSE)
            await wait_event(0 if self._problem else math.inf, self._changed)

    def close(self) -> None:
        self._lock.release()

    def _shown_issues(self) -> set[tuple[str, str, float]]:
        return {(each.gpu.uuid, e.reason, e.since) for each in self._devices for e in each.issues}

    def _record(self, record: Callable[[], None]) -> None:
        record()
        if not self._has_lock:
            self._unsaved.append(record)

    async def _synchronize(self) -> None:
        if self._is_read_only:
            if self.history.gpus is None:
                await self._load()
            return
        if not self._has_lock:
            try:
                await self._io.run(self._lock.acquire)
            except OSError:
                if self.history.gpus is None:  # the checks can still use it
                    await self._load()
                raise
            await self._load()  # whoever had the lock may have written since
            self._has_lock = True
            self._unsaved.clear()
        if (revision := self.history.revision) != self._saved_revision:
            saved = SavedHistory(VERSION, self._boot_id, list((self.history.gpus or {}).values()))
            encoded = msgspec.json.encode(saved)
            await self._io.run(partial(state_files.write_atomically, self._path, encoded))
            self._saved_revision = revision

    async def _load(self) -> None:
        saved = await self._io.run(self._read)
        if saved is None or not is_same_machine(saved.boot_id, self._boot_id):
            saved = SavedHistory(VERSION, self._boot_id, [])
        self.history.restore(saved.gpus, time.time(), has_rebooted=saved.boot_id != self._boot_id)
        for record in self._unsaved:
            record()

    def _read(self) -> SavedHistory | None:
        if not self._is_read_only:
            return state_files.load(self._path, SavedHistory, VERSION, _LOSS)
        try:
            return state_files.read(self._path, SavedHistory, VERSION)
        except (FileNotFoundError, NotADirectoryError, ValueError):
            return None
