"""Finds a GPU that has come back but that the running worker cannot see.

NVML attaches GPUs when it starts, so such a GPU may need a new worker. Replacing the worker on
the off chance would cost the healthy GPUs a profiling window each time. A short-lived second
worker that reads once, and profiles nothing, tells whether it is worth it.
"""

from msgspec.structs import replace

from gpuwarden.driver.process import WorkerGoneError, WorkerProcess
from gpuwarden.driver.protocol import WorkerConfig
from gpuwarden.model import catalogue
from gpuwarden.model.devices import Status
from gpuwarden.model.sample import GpuReport, Sample
from gpuwarden.model.selector import Selector


class GpuResponses:
    """Which of the watched GPUs answer one worker."""

    def __init__(self, selector: Selector) -> None:
        self._selector = selector
        self._latest: dict[int, GpuReport] = {}
        self._count: int | None = None

    def note(self, sample: Sample) -> None:
        self._latest.update((report.gpu.index, report) for report in sample.reports)
        self._count = sample.gpu_count

    @property
    def complete(self) -> bool:
        return len(self._latest) == self._count

    @property
    def down(self) -> frozenset[int]:
        return self.indexes(Status.LOST, Status.AWAITING_RESET, Status.UNREADABLE)

    def covers_the_down_of(self, other: "GpuResponses") -> bool:
        """With another number of GPUs, the indexes mean others."""
        return self._count == other._count and other.down <= self._latest.keys()

    @property
    def answering(self) -> set[str]:
        return {each.gpu.uuid for each in self._watched() if each.status is Status.UP}

    @property
    def heard_of(self) -> set[str]:
        return {each.gpu.uuid for each in self._latest.values()}

    def indexes(self, *statuses: Status) -> frozenset[int]:
        return frozenset(each.gpu.index for each in self._watched() if each.status in statuses)

    def _watched(self) -> list[GpuReport]:
        return [each for each in self._latest.values() if self._selector.concerns(each.gpu)]


class ProbeWorker:
    def __init__(self, plan: WorkerConfig) -> None:
        # It needs real readings: a lost GPU may still give its identity, from the driver's memory.
        fields = tuple(name for name in plan.fields if not catalogue.FIELDS[name].is_profiled)
        self._plan = replace(plan, fields=fields, with_events=False)
        self._last: WorkerProcess | None = None

    @property
    def is_running(self) -> bool:
        return self._last is not None and not self._last.is_gone()

    async def survey(self, running: GpuResponses, timeout: float) -> set[str]:
        """The UUIDs that answer a new NVML session; none while the last scout is still stuck."""
        if self.is_running:
            return set()
        attendance, hanging = GpuResponses(self._plan.selector), running.indexes(Status.HUNG)
        try:
            with WorkerProcess(replace(self._plan, skipped_indexes=hanging)) as self._last:
                # Not for all, since a GPU that has begun to hang would hold the news up.
                while not (attendance.complete or attendance.covers_the_down_of(running)):
                    message = await self._last.receive(timeout)
                    if not isinstance(message, Sample):
                        break
                    attendance.note(message)
        except (OSError, WorkerGoneError):  # OSError includes TimeoutError
            return set()
        finally:
            if self._last:
                await self._last.wait_until_gone(1)
        return attendance.answering
