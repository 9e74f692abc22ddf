"""Remembers the GPUs of this boot, to name one that has not answered since the agent started."""

import asyncio
import contextlib
import logging
import math
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, wait
from functools import partial
from pathlib import Path
from typing import NoReturn

import msgspec
from msgspec import Struct

from gpuwarden.base import state_files
from gpuwarden.base.threads import SerialIO, start_thread
from gpuwarden.base.timeouts import wait_event
from gpuwarden.host import procfs
from gpuwarden.model.devices import Gpu

log = logging.getLogger(__name__)

_PROCFS_TIMEOUT = 0.1
_IO_TIMEOUT = 5.0
_RETRY = 5.0
_VERSION = 1


class _Saved(Struct):
    version: int
    boot_id: str
    gpus: list[Gpu]


def load_gpus(path: Path, boot_id: str | None) -> list[Gpu]:
    """Read gpus.json, which counts as empty if it is damaged or too new. Raises OSError."""
    try:
        saved = state_files.read(path, _Saved, _VERSION)
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return []
    # GPUs may have been swapped between boots.
    return saved.gpus if saved.boot_id == boot_id else []


class KnownGpus:
    """Keeps gpus.json up to date, and falls back on the kernel driver's list."""

    def __init__(
        self, folder: Path, boot_id: str | None, driver_root: Path, *, read_only: bool
    ) -> None:
        self._is_read_only = read_only
        self._path, self._boot_id = folder / "gpus.json", boot_id
        self._io = SerialIO(_IO_TIMEOUT)
        self._driver_root = driver_root
        self.saved: list[Gpu] = []
        # What the file holds; None until that could be read.
        self._on_disk: list[Gpu] | None = None
        self._changed = asyncio.Event()
        self._from_kernel: Future[list[Gpu]] | None = None
        self._has_logged_error = False

    def name(self, index: int, count: int, answering: Sequence[Gpu]) -> Gpu | None:
        """Identify the GPU at an index, from a list of `count` that agrees with all that answer."""

        def fits(listed: list[Gpu]) -> bool:
            uuids = {gpu.index: gpu.uuid for gpu in listed}
            return list(uuids) == list(range(count)) and all(
                uuids[gpu.index] == gpu.uuid for gpu in answering
            )

        listed = self.saved if fits(self.saved) else self._kernel_list()
        return listed[index] if fits(listed) else None

    def missing(self, listed: Sequence[Gpu]) -> list[Gpu]:
        """Return the GPUs seen earlier in this boot that NVML has stopped listing."""
        saved, uuids = {gpu.uuid: gpu for gpu in self.saved}, {gpu.uuid for gpu in listed}
        if not uuids < saved.keys():  # also when this is another set of GPUs altogether
            return []
        return [gpu for uuid, gpu in saved.items() if uuid not in uuids]

    def remember(self, gpus: list[Gpu]) -> None:
        """Note a complete list, in the order of the indexes, for `keep_saving`."""
        # A list that is still unread may have a GPU which NVML has lost since.
        if self._on_disk is not None and gpus != self.saved:
            self.saved = gpus
            self._changed.set()

    async def load(self) -> None:
        with self._logging_errors("read"):
            gpus = await self._io.run(partial(load_gpus, self._path, self._boot_id))
            self.saved = self._on_disk = gpus

    async def save(self) -> None:
        gpus = self.saved
        if not self._is_read_only and self._on_disk not in (None, gpus):
            with self._logging_errors("write"):
                await self._io.run(partial(self._write, gpus))
                self._on_disk = gpus

    async def keep_saving(self) -> NoReturn:
        """Write the list whenever it changes, and retry a read or write that has failed."""
        while True:
            self._changed.clear()
            await (self.load() if self._on_disk is None else self.save())
            is_done = self._on_disk == self.saved or self._is_read_only
            await wait_event(math.inf if is_done else _RETRY, self._changed)

    def _write(self, gpus: list[Gpu]) -> None:
        if self._boot_id is not None:
            state_files.make_folder(self._path.parent)
            encoded = msgspec.json.encode(_Saved(_VERSION, self._boot_id, gpus))
            state_files.write_atomically(self._path, encoded)

    @contextlib.contextmanager
    def _logging_errors(self, verb: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not self._has_logged_error:
                log.warning(
                    "a GPU that is lost may have no UUID after a restart: cannot %s %s: %s",
                    *(verb, self._path, state_files.explain(error)),
                )
            self._has_logged_error = True

    def _kernel_list(self) -> list[Gpu]:
        if self._from_kernel is None:
            # These files take the driver's locks, so reading them can hang for good.
            self._from_kernel = start_thread(partial(procfs.driver_gpus, self._driver_root))
            wait([self._from_kernel], _PROCFS_TIMEOUT)
        if not self._from_kernel.done():
            return []
        if self._from_kernel.exception():
            self._from_kernel = None
            return []
        return self._from_kernel.result()
