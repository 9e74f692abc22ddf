"""Reads the kernel log, which also has the XIDs that came while no worker was listening."""

import asyncio
import contextlib
import os
import time
from collections.abc import Callable, Collection
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from gpuwarden.health.kernel_lines import (
    LONGEST_RECORD,
    GpuLine,
    Record,
    SwitchLine,
    XidLine,
    parse_record,
)
from gpuwarden.health.missing_gpus import bus_of
from gpuwarden.health.tracker import HealthTracker
from gpuwarden.host import procfs
from gpuwarden.model.health import LoggedXid
from gpuwarden.model.snapshot import SourceStatus

_MAX_READS = 2000
PERIOD = 0.5
# With no saved position, nobody knows whether the GPU was repaired after an older XID.
MAX_AGE_OF_FATAL_XID = 3600.0
SOURCE = "kernel_log"
_RETRY = 30.0
_MAX_UNPLACED = 200


class NewLines(NamedTuple):
    """What one look at the log has brought."""

    # Each XID with its GPU's UUID.
    xids: list[tuple[str, LoggedXid]]
    # Those of GPUs that NVML does not list.
    unlisted: list[LoggedXid]
    # The other lines, with their wall time and whether they are recent enough to be fatal.
    lines: list[tuple[SwitchLine | GpuLine, float, bool]]


class KernelLog:
    """Reads from the oldest record that the kernel still has, and never blocks."""

    def __init__(self, host_root: Path) -> None:
        self.path = host_root / "dev/kmsg"
        # Whether the last reading stopped short of the end.
        self.has_more = False
        self._host_root = host_root
        self.descriptor: int | None = None
        self._rest = b""

    def uptime(self) -> float | None:
        """Read the seconds since the boot, or return None if that fails."""
        return procfs.uptime(self._host_root)

    def read(self) -> list[Record]:
        """Return the next records, up to a limit after which `has_more` is set. Raises OSError."""
        if self.descriptor is None:
            self.descriptor = os.open(self.path, os.O_RDONLY | os.O_NONBLOCK)
        found: list[Record] = []
        for _ in range(_MAX_READS):
            try:
                data = os.read(self.descriptor, LONGEST_RECORD)
            except BrokenPipeError:  # the kernel has overwritten records that were still unread
                continue
            except BlockingIOError:
                data = b""
            self.has_more = bool(data)
            *lines, rest = (self._rest + data).split(b"\n")
            self._rest = rest[: LONGEST_RECORD + 1]  # so that one too long stays too long
            found += filter(None, map(parse_record, lines))
            if not data or len(found) >= _MAX_READS:
                break
        return found

    def close(self) -> None:
        if self.descriptor is not None:
            os.close(self.descriptor)
        self.descriptor, self._rest, self.has_more = None, b"", False


class KernelXids:
    """Matches the kernel log's XIDs to GPUs, and keeps the position up to which it has read."""

    def __init__(self, host_root: Path, tracker: HealthTracker, clock: Callable[[], float]) -> None:
        # None until the log's past has been read, or could not be.
        self.status: SourceStatus | None = None
        self.log = KernelLog(host_root)
        self._tracker = tracker
        self._clock = clock
        self._due = 0.0
        self._is_caught_up = False
        self._has_no_past = tracker.state.kernel_log_position is None
        self._held: list[Record] = []
        self._awaits_kernel = False

    def read(self, known_buses: Collection[str] | None, *, at_once: bool = False) -> NewLines:
        """Return what is new. `at_once` does not wait for a slice's name.

        `known_buses` are those of all NVML's GPUs, or None while any is unknown.
        """
        state, found = self._tracker.state, NewLines([], [], [])
        ready = [*self._held, *self._new_records()]
        # A slice's XID waits for one more look: NVML's own event also says which slice has that id.
        of_slices = ((i, each) for i, each in enumerate(ready) if _names_slice(each))
        waits = (i for i, each in of_slices if each not in self._held)
        cut = next(waits, len(ready)) if self._is_caught_up and not at_once else len(ready)
        ready, self._held = ready[:cut], ready[cut:]
        uptime = self.log.uptime() if ready and not self._is_caught_up else None
        for record in ready:
            # The log's clock drifts from the uptime, so only its past is dated by it.
            age = max(0.0, uptime - record.at) if uptime else 0.0
            may_be_fatal = not (self._has_no_past and age > MAX_AGE_OF_FATAL_XID)
            at, is_past = time.time() - age, not self._is_caught_up
            if isinstance(line := record.line, XidLine):
                logged = LoggedXid(line.bus, line.instance_id, line.code, at, may_be_fatal, is_past)
                state.unplaced.append(replace(logged, action=line.action))
            else:
                found.lines.append((line, at, may_be_fatal))
            state.kernel_log_position = record.position
        if self.status and self.status.up:
            self._is_caught_up = True
            if state.kernel_log_position is None:
                state.kernel_log_position = -1
        self._place(found, known_buses)
        return found

    @property
    def has_pending_work(self) -> bool:
        # No new line may come to end the wait of an XID that is held back.
        is_forgotten = self._awaits_kernel and bool(self._held)
        return self.status is None or bool(self._tracker.state.unplaced) or is_forgotten

    def present_status(self) -> SourceStatus | None:
        """Report on the log. While the agent waits for the kernel, it is up to date."""
        if self.status and self._awaits_kernel:
            return replace(self.status, last_success=round(time.time(), 3))
        return self.status

    async def until_there_is_more(self) -> None:
        """Wait until the log may have new records, and for at least one period."""
        descriptor = self.log.descriptor
        if descriptor is not None and self._is_caught_up and not self._held:
            loop, has_more = asyncio.get_running_loop(), asyncio.Event()
            # A plain file cannot be waited for.
            with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
                # A copy, which no failed reading can close under the loop.
                stack.callback(os.close, watched := os.dup(descriptor))
                loop.add_reader(watched, has_more.set)
                self._awaits_kernel = True
                try:
                    await has_more.wait()
                finally:
                    self._awaits_kernel = False
                    loop.remove_reader(watched)
        await asyncio.sleep(max(PERIOD, self._due - self._clock()))

    def _new_records(self) -> list[Record]:
        if self._clock() < self._due:
            return []
        try:
            records = self.log.read()
            while self.log.has_more and not self._is_caught_up and len(records) < 100_000:
                records += self.log.read()
        except OSError as error:
            self.log.close()
            self._due, self._is_caught_up = self._clock() + _RETRY, False
            problem = (
                f"cannot read {self.log.path} ({error.strerror}), so XIDs are missed while no "
                "worker listens; give the agent CAP_SYSLOG, or a privileged container"
            )
            self.status = SourceStatus(SOURCE, False, problem, None, declined=True)
            return []
        self.status = SourceStatus(SOURCE, True, "", round(time.time(), 3))
        position = self._tracker.state.kernel_log_position
        return [each for each in records if position is None or each.position > position]

    def _place(self, found: NewLines, known_buses: Collection[str] | None) -> None:
        """Match XIDs to watched GPUs. Others are kept while any GPU's bus id is unknown."""
        tracker, left = self._tracker, []
        uuids = {bus_of(each.gpu.pci_bus_id): each.gpu.uuid for each in tracker.gpus.values()}
        for logged in tracker.state.unplaced:
            if uuid := uuids.get(logged.bus):
                found.xids.append((uuid, logged))
            elif known_buses is None:
                left.append(logged)
            elif logged.bus not in known_buses:
                found.unlisted.append(logged)
        tracker.state.unplaced = left[:_MAX_UNPLACED]


def _names_slice(record: Record) -> bool:
    return isinstance(record.line, XidLine) and record.line.instance_id is not None
