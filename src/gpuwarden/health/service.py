"""Feeds the health tracker from the worker and the kernel log, and keeps its state on disk."""

import asyncio
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple, NoReturn

from msgspec import Struct
from msgspec.structs import replace

from gpuwarden.base import state_files
from gpuwarden.base.errors import ActionError
from gpuwarden.base.threads import SerialIO
from gpuwarden.health import kernel_log
from gpuwarden.health.actions import Overrides
from gpuwarden.health.check_runner import check_declarations
from gpuwarden.health.file import HealthFile
from gpuwarden.health.host_reader import HostReader
from gpuwarden.health.missing_gpus import MissingGpus, bus_of
from gpuwarden.health.node import OWN_FAULTS, NodeTracker
from gpuwarden.health.tracker import SMALLEST_STEP, HealthTracker
from gpuwarden.health.xid_intake import XidIntake
from gpuwarden.model.checks import AnyCheck, BaseCheck, Check, Expectation, NodeCheck, NodeState
from gpuwarden.model.devices import Gpu, Status
from gpuwarden.model.health import Issue
from gpuwarden.model.sample import Events
from gpuwarden.model.selector import Selector
from gpuwarden.model.snapshot import NodeVerdict, SourceStatus

_IO_TIMEOUT = 5.0
_SAVE_PAUSE = 0.2
_SAVE_RETRY = 5.0


class HealthSettings(Struct, frozen=True, kw_only=True):
    """What the health service needs of the agent's settings."""

    file: Path
    # What is stored under another boot id is ignored.
    boot_id: str
    overrides: Overrides
    selector: Selector
    # Where the node's proc, sys and dev are. None if the GPUs may be another node's.
    host_root: Path | None
    reads_kernel_log: bool
    # Tells by its minor, if that is known, whether the agent's container was not given a GPU.
    is_hidden: Callable[[int | None], bool]
    wants_all_gpus: bool
    read_only: bool


class Checks(NamedTuple):
    """All that judges the GPUs and the node."""

    of_gpus: Sequence[Check]
    of_node: Sequence[NodeCheck]
    # Each says how many GPUs the node should have, if it can.
    expectations: Sequence[Callable[[], Expectation | None]]

    @property
    def all(self) -> list[AnyCheck]:
        return [*self.of_gpus, *self.of_node]


class HealthService:
    """The agent's one entry to health. Its `keep_` methods run as its tasks."""

    def __init__(
        self,
        settings: HealthSettings,
        checks: Checks,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """Raises ValueError if a check's declaration is wrong."""
        check_declarations(checks.all, taken=(each.reason for each in OWN_FAULTS))
        # Called when a health state or a count may have changed.
        self.changed: Callable[[], None] = lambda: None
        # Whether every GPU that NVML lists has been reported at least once.
        self.knows_all_gpus = False
        # Whether the checks and the kernel log have had their say since the stored state was read.
        self.has_checked_stored_state = False
        self.boot_id = settings.boot_id
        self._clock = clock
        self._is_read_only = settings.read_only
        self._file = HealthFile(settings.file, self.boot_id)
        self._io = SerialIO(_IO_TIMEOUT)
        self._overrides, self._expectations = settings.overrides, checks.expectations
        missing = MissingGpus(
            settings.is_hidden,
            wants_all=settings.wants_all_gpus,
            is_local=settings.host_root is not None,
        )
        self.node = node = NodeTracker(checks.of_node, self._overrides, settings.selector, missing)
        self.tracker = HealthTracker(
            checks.of_gpus, node, self._overrides, settings.selector, clock
        )
        reading = (each for each in checks.all if type(each).read_host is not BaseCheck.read_host)
        readers = {type(each).__name__: each.read_host for each in reading}
        self.host = HostReader(settings.host_root, {"MissingGpus": missing.read_host} | readers)
        missing.read_again = self.host.ask
        self.xids = XidIntake(self.tracker, self._overrides, clock, self.wall)
        # By how much the wall clock has been set since the start.
        self.clock_steps = 0.0
        self._booted = _boot_time()
        self._kernel: kernel_log.KernelXids | None = None
        self._kernel_root = settings.host_root if settings.reads_kernel_log else None
        # Those of all NVML's GPUs. None while any is unknown.
        self._known_buses: set[str] | None = None
        self._saved = b""
        self._saved_at: float | None = None
        self._save_problem = ""
        self._was_locked_out = False
        self._unsaved = asyncio.Event()
        self.xids.counted = self._unsaved.set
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
        self.tracker.restore(stored, self.wall(), self._booted + self.clock_steps)
        self.xids.repeat_early_xids()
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
        if problem := self._check_problem():
            found.append(SourceStatus("health_checks", False, problem, None))
        return tuple(filter(None, found))

    def _check_problem(self) -> str | None:
        remedy = "is not reported as healthy; see the log, and report the bug"
        for gpu, failure in self.tracker.check_failures.items():
            return f"{failure} on GPU {gpu.index}, so that GPU {remedy}"
        if self.node.check_failure:
            return f"{self.node.check_failure}, so the node {remedy}"
        return next(iter(self.host.problems.values()), None)

    @property
    def has_compared_host(self) -> bool:
        """Whether the host's lists have been compared with NVML's, as far as they can be."""
        return bool(self.host.problems) or (self.host.has_tried and not self.node.missing.is_behind)

    def node_verdict(self) -> NodeVerdict:
        return self.node.verdict(has_read_host=self.host.has_tried and not self.host.problems)

    def wall(self) -> float:
        """Read the wall clock. If it has been set, the stored times are first moved with it."""
        step = _boot_time() - self._booted - self.clock_steps
        if abs(step) > SMALLEST_STEP:
            self.clock_steps += step
            self.tracker.move_times(step)
            self.tracker.state.booted_at = self._booted + self.clock_steps
        return time.time()

    def take_events(self, events: Events) -> None:
        self.tracker.watching.update(events.watching)
        self.xids.take_events(events.xids)

    def take_node(self, node: NodeState) -> None:
        """Check the latest readings."""
        expectations = tuple(filter(None, (each() for each in self._expectations)))
        node, is_complete = replace(node, expectations=expectations), node.listed_count is not None
        self.tracker.take_node(node, self.wall())
        self.knows_all_gpus |= is_complete and not node.driver_problem
        buses = {bus_of(gpu.pci_bus_id) for gpu in node.known}
        self._known_buses = buses if is_complete and "" not in buses else None
        # Before health is served, or a GPU that failed while no agent ran would look healthy.
        if self._kernel and self._kernel.has_pending_work and self.read_kernel_log():
            self.tracker.take_node(node, self.wall())
        self.has_checked_stored_state |= self.tracker.is_restored
        self.xids.note_readings()
        self.xids.log()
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

    async def clear(self, gpu_uuid: str, *, reset_at: float | None = None) -> str:
        """Clear a GPU's issues and save. Returns why they could not be saved, or an empty text."""
        if reset_at is None:  # or a line that is still unread would undo this
            self.read_kernel_log(at_once=True)
            if not (gpu := self.tracker.gpus.get(gpu_uuid)) or gpu.status is not Status.UP:
                self.node.missing.search()
        self.xids.note_repair(gpu_uuid, was_reset=reset_at is not None)
        self.tracker.clear(gpu_uuid, reset_at or self.wall(), was_reset=reset_at is not None)
        self.changed()
        await self.save()
        return self._save_problem

    async def clear_node(self, missing: Gpu | None = None) -> str:
        """Clear the node's own issues, or those of a missing GPU. Returns as `clear` does."""
        self.read_kernel_log(at_once=True)
        if missing:
            self.node.clear_missing(missing, self._clock(), self.wall())
        else:
            self.node.clear(self._clock())
        self.changed()
        await self.save()
        return self._save_problem

    def read_kernel_log(self, *, at_once: bool = False) -> bool:
        """Take in the new lines. Returns whether there were any that matter."""
        if self._kernel is None:
            return False
        self.wall()  # before new lines are stamped, which must not be moved
        before = self._kernel.status
        found = self._kernel.read(self._known_buses, at_once=at_once)
        self.xids.take_lines(found)
        if any(found) or (before and self._kernel.status and before.up != self._kernel.status.up):
            self.changed()
        return any(found)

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

    async def keep_reading_host(self) -> NoReturn:
        await self.host.keep_reading(lambda: self.changed())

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


def _boot_time() -> float:
    return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
