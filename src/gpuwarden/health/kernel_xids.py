"""Takes the kernel log's XIDs to the GPUs that they name."""

import asyncio
import contextlib
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from gpuwarden.health.kernel_log import KernelLog, Record
from gpuwarden.health.tracker import HealthTracker
from gpuwarden.model.health import LoggedXid
from gpuwarden.model.snapshot import SourceStatus

PERIOD = 0.5
# With no saved position, nobody knows whether the GPU was repaired after an older XID.
OLDEST_TO_CONDEMN = 3600.0
SOURCE = "kernel_log"
_RETRY = 30.0
_MAX_UNPLACED = 200
# Between the stamps that NVML's event and the kernel's line get for one XID.
_SAME_MOMENT = 2.0


class PlacedXid(NamedTuple):
    gpu_uuid: str
    logged: LoggedXid


class KernelXids:
    def __init__(self, host_root: Path, tracker: HealthTracker, clock: Callable[[], float]) -> None:
        # None until the log's past has been read, or could not be.
        self.status: SourceStatus | None = None
        self._log = KernelLog(host_root)
        self._tracker = tracker
        self._clock = clock
        self._due = 0.0
        self._is_caught_up = False
        self._has_no_past = tracker.state.kernel_log_position is None
        self._held: list[Record] = []
        self._is_woken = False

    def read(self, *, all_are_known: bool, at_once: bool = False) -> list[PlacedXid]:
        state = self._tracker.state
        ready = [*self._held, *self._new_records()]
        # A slice's XID waits for one more look: NVML's own event also says which slice has that id.
        waits = (
            i
            for i, each in enumerate(ready)
            if each.instance_id is not None and each not in self._held
        )
        cut = next(waits, len(ready)) if self._is_caught_up and not at_once else len(ready)
        ready, self._held = ready[:cut], ready[cut:]
        uptime = self._log.uptime() if ready and not self._is_caught_up else None
        for record in ready:
            # The log's clock drifts from the uptime, so only its past is dated by it.
            age = max(0.0, uptime - record.at) if uptime else 0.0
            may_be_fatal = not (self._has_no_past and age > OLDEST_TO_CONDEMN)
            logged = LoggedXid(
                record.bus, record.instance_id, record.code, time.time() - age, may_be_fatal
            )
            state.unplaced.append(replace(logged, is_from_the_past=not self._is_caught_up))
            state.kernel_log_position = record.position
        if self.status and self.status.up:
            self._is_caught_up = True
            state.kernel_log_position = (
                -1 if state.kernel_log_position is None else state.kernel_log_position
            )
        return list(self._placed(all_are_known=all_are_known))

    @property
    def has_pending_work(self) -> bool:
        is_forgotten = self._is_woken and bool(self._held)
        return self.status is None or bool(self._tracker.state.unplaced) or is_forgotten

    def present_status(self) -> SourceStatus | None:
        """While the kernel would wake us, all that it has logged has been read."""
        if self.status and self._is_woken:
            return replace(self.status, last_success=round(time.time(), 3))
        return self.status

    async def until_there_is_more(self) -> None:
        descriptor = self._log.descriptor
        if descriptor is not None and self._is_caught_up and not self._held:
            loop, has_more = asyncio.get_running_loop(), asyncio.Event()
            # Our own copy, which no failed reading can close under the loop.
            with (
                contextlib.suppress(OSError),  # a plain file cannot be waited for
                os.fdopen(os.dup(descriptor), "rb", buffering=0) as watched,
            ):
                loop.add_reader(watched, has_more.set)
                self._is_woken = True
                try:
                    await has_more.wait()
                finally:
                    self._is_woken = False
                    loop.remove_reader(watched)
        await asyncio.sleep(max(PERIOD, self._due - self._clock()))

    def close(self) -> None:
        self._log.close()

    def _new_records(self) -> list[Record]:
        if self._clock() < self._due:
            return []
        try:
            records = self._log.read()
            while self._log.has_more and not self._is_caught_up and len(records) < 100_000:
                records += self._log.read()
        except OSError as error:
            self._log.close()
            self._due, self._is_caught_up = self._clock() + _RETRY, False
            problem = (
                f"cannot read {self._log.path} ({error.strerror}), so XIDs are missed while no "
                "worker listens; that takes CAP_SYSLOG, or a privileged container"
            )
            self.status = SourceStatus(SOURCE, False, problem, None, declined=True)
            return []
        self.status = SourceStatus(SOURCE, True, "", round(time.time(), 3))
        position = self._tracker.state.kernel_log_position
        return [each for each in records if position is None or each.position > position]

    def _placed(self, *, all_are_known: bool) -> Iterator[PlacedXid]:
        """One that names no known GPU is kept while some GPU has yet to give its bus id."""
        tracker, left = self._tracker, []
        uuids = {
            each.gpu.pci_bus_id.upper().rpartition(".")[0]: each.gpu.uuid for each in tracker.boards
        }
        for logged in tracker.state.unplaced:
            if (uuid := uuids.get(logged.bus)) is None:
                left.append(logged)
            # An earlier agent may have had it from NVML, without getting to its line.
            elif not (
                logged.is_from_the_past
                and tracker.had_heard(uuid, logged.code, logged.at - _SAME_MOMENT)
            ):
                yield PlacedXid(uuid, logged)
        tracker.state.unplaced = [] if all_are_known else left[:_MAX_UNPLACED]
