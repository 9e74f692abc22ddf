"""Looks for lost GPUs that only a new NVML session can see.

NVML attaches GPUs when it starts, so a GPU that has come back may need a new worker. Replacing
the worker on the off chance would cost the healthy GPUs a profiling window each time. So a
short-lived probe worker, which profiles nothing, first shows whether that would help.
"""

import contextlib
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from gpuwarden.base.backoff import Backoff
from gpuwarden.base.threads import SerialIO
from gpuwarden.driver.process import Launcher, OccasionalWorker, WorkerGoneError
from gpuwarden.driver.protocol import ProbeConfig, ReadConfig
from gpuwarden.model import catalogue
from gpuwarden.model.devices import Status
from gpuwarden.model.sample import GpuReport, Sample
from gpuwarden.model.selector import Selector

# A probe worker takes about as much CPU time as a minute of the agent's other work.
LONGEST_PAUSE = 300.0
TIMING_OUT = (Status.TIMED_OUT, Status.PAUSED)
# The kernel makes a GPU's entries in these anew whenever the driver takes it.
_GPU_FOLDERS = ("sys/bus/pci/drivers/nvidia", "proc/driver/nvidia/gpus", "dev")
_GPU_ENTRY = re.compile(r"nvidia[0-9]+|[0-9a-f:]+\.[0-7]")
_IO_TIMEOUT = 1.0


class GpuResponses:
    """Tracks which of the watched GPUs answer one worker."""

    def __init__(self, selector: Selector) -> None:
        self._selector = selector
        self._latest: dict[int, GpuReport] = {}
        self._count: int | None = None
        # The UUIDs that have answered at any time.
        self.read: set[str] = set()

    def note(self, sample: Sample) -> None:
        self.read.update(each.gpu.uuid for each in sample.reports if each.status is Status.UP)
        self._latest.update((report.gpu.index, report) for report in sample.reports)
        self._count = sample.gpu_count

    @property
    def is_empty(self) -> bool:
        return self._count is None

    @property
    def complete(self) -> bool:
        return len(self._latest) == self._count

    @property
    def down(self) -> frozenset[int]:
        return self.indexes(Status.LOST, Status.AWAITING_RESET, Status.UNREADABLE)

    def lacking(self, expected: set[str]) -> set[str]:
        """Return the expected UUIDs that are down or unlisted. An empty one may be any GPU."""
        down = {self._latest[index].gpu.uuid for index in self.down}
        return (down & {"", *expected}) | (expected - self.reported)

    def has_checked_all_down_in(self, other: "GpuResponses") -> bool:
        """Whether each GPU that is down there has a report here, under the same numbering."""
        return self._count == other._count and other.down <= self._latest.keys()

    @property
    def answering(self) -> set[str]:
        return {each.gpu.uuid for each in self._watched() if each.status is Status.UP}

    @property
    def reported(self) -> set[str]:
        return {each.gpu.uuid for each in self._latest.values()}

    def indexes(self, *statuses: Status) -> frozenset[int]:
        return frozenset(each.gpu.index for each in self._watched() if each.status in statuses)

    def _watched(self) -> list[GpuReport]:
        return [each for each in self._latest.values() if self._selector.concerns(each.gpu)]


class ProbeWorker(OccasionalWorker):
    """Starts a second worker to see which GPUs answer a new NVML session."""

    def __init__(self, launcher: Launcher, reading: ReadConfig) -> None:
        super().__init__(launcher)
        # It needs real readings: a lost GPU may still give its identity, from the driver's memory.
        fields = tuple(name for name in reading.fields if not catalogue.FIELDS[name].is_profiled)
        self._reading = replace(reading, fields=fields)

    async def probe(self, running: GpuResponses, timeout: float) -> set[str]:
        """Return the UUIDs that answer, or none while the last probe worker is still stuck."""
        if self.is_running:
            return set()
        responses = GpuResponses(self._reading.selector)
        config = ProbeConfig(self._reading, running.indexes(Status.SILENT, *TIMING_OUT))
        try:
            async with self._started(config) as worker:
                # A GPU that has begun to hang would delay the result, so do not wait for all.
                while not (responses.complete or responses.has_checked_all_down_in(running)):
                    message = await worker.receive(timeout)
                    if not isinstance(message, Sample):
                        break
                    responses.note(message)
        except (OSError, WorkerGoneError):  # OSError includes TimeoutError
            return set()
        return responses.answering


class SearchSchedule:
    """Says when a probe worker is worth its cost, during the life of one main worker."""

    def __init__(self, root: Path, shortest_pause: float) -> None:
        self._root = root
        self._io = SerialIO(_IO_TIMEOUT)
        self._entries: set[tuple[str, int]] = set()
        self._pause = Backoff(2 * shortest_pause, LONGEST_PAUSE)
        self.reset()

    async def has_new_gpu(self) -> bool:
        """Whether the kernel driver has taken a GPU since the last call."""
        before = self._entries
        with contextlib.suppress(OSError):
            self._entries = await self._io.run(lambda: set(_gpu_entries(self._root)))
        return not self._entries <= before

    def reset(self, *, is_urgent: bool = False) -> None:
        """Begin again with the shortest pause. An urgent search does so for any lost GPU."""
        self._last: float | None = None
        self._due, self._is_urgent = -math.inf, is_urgent
        self._pause.reset()

    def take_turn(self, now: float, *, were_all_read: bool) -> bool:
        """Whether to search now. A worker that has read the lost GPUs sees them return itself."""
        if self._last is None:
            self._last = now
        is_rare = were_all_read and not self._is_urgent
        if now < (self._last + LONGEST_PAUSE if is_rare else self._due):
            return False
        self._last, self._due = now, now + self._pause.next()
        return True


def _gpu_entries(root: Path) -> Iterator[tuple[str, int]]:
    for folder in _GPU_FOLDERS:
        with contextlib.suppress(OSError), os.scandir(root / folder) as entries:
            yield from ((e.path, e.inode()) for e in entries if _GPU_ENTRY.fullmatch(e.name))
