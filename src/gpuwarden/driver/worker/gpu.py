"""Reads the GPU at one index and its slices, through its losses, returns and resets."""

import time
from collections import Counter, deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pynvml
from pynvml import NVMLError

from gpuwarden.driver.protocol import DropBaseline, NvmlConfig, ReadConfig
from gpuwarden.driver.worker import errors
from gpuwarden.driver.worker.contact import Contact, PausedError
from gpuwarden.driver.worker.device import DeviceReader, answers
from gpuwarden.driver.worker.layout import Layout, LiveSlice, Signature, id_and_name
from gpuwarden.driver.worker.library import Handle
from gpuwarden.driver.worker.profiler import Target
from gpuwarden.driver.worker.read_result import ReadResult
from gpuwarden.driver.worker.setup_reader import MigModes, SetupReader
from gpuwarden.driver.worker.unified_memory import with_unified_memory
from gpuwarden.driver.worker.xids import XidBuffer, XidWatcher
from gpuwarden.model import catalogue
from gpuwarden.model.devices import Gpu, Status
from gpuwarden.model.field import Field, Role
from gpuwarden.model.sample import GpuReport, SliceReport
from gpuwarden.model.selector import Selector

_Clock = Callable[[], float]
# Destroying a slice takes the driver about a second, so none is replaced sooner than this.
_QUICK_READING = 0.05


class SliceSet:
    """Reads the watched slices of one partitioned GPU, and follows them as they come and go."""

    def __init__(
        self,
        handle: Handle,
        selector: Selector,
        new_reader: Callable[[], DeviceReader],
        clock: _Clock,
    ) -> None:
        self._handle = handle
        self._selector = selector
        self._new_reader = new_reader
        self._clock = clock
        self._scanned_at = clock()
        self._layout = Layout(handle)
        self._live: list[LiveSlice] = []
        self._numbers: dict[int, int] = {}
        self.readers: dict[Signature, DeviceReader] = {}
        # Why the last scan or reading may have missed a slice.
        self.error_code: int | None = None

    def scan(self, gpu: Gpu) -> bool:
        """Read the layout, and return whether it has changed. Raises NVMLError."""
        self._scanned_at = self._clock()
        live, self.error_code = self._layout.scan()
        changed = [each.signature for each in live] != [each.signature for each in self._live]
        if changed:
            if self._selector.slice_numbers:
                self._numbers = self._layout.dcgm_numbers(gpu.index)
            for reader in self.readers.values():
                reader.forget()
        self._live = live
        return changed

    def read(
        self, gpu: Gpu, with_processes: bool, contact: Contact
    ) -> list[tuple[SliceReport, ReadResult]]:
        """Read each watched slice of the last scan that still exists afterwards."""
        results = []
        # Every reader stays listed meanwhile, so that it is closed if the reading is cut short.
        stale = set(self.readers)
        for live in self._live:
            instance_id = live.slice.instance_id
            if not self._selector.watches_slice(gpu, live.slice, self._numbers.get(instance_id)):
                continue
            reader = self.readers.get(live.signature) or self._new_reader()
            self.readers[live.signature] = reader
            stale.discard(live.signature)
            result = ReadResult(contact)
            target = Target(self._handle, instance_id, live.handles)
            readings = reader.read(target, result, with_processes)
            # A slice swapped during its reading would lend its values to its predecessor.
            if not self._is_confirmed(live):
                self._layout.forget(live.signature)
                self.readers.pop(live.signature).close()
                continue
            if catalogue.NAME in readings.values:
                readings.values[catalogue.NAME] = live.slice.profile
            results.append((SliceReport(live.slice, readings), result))
        for signature in stale:
            self.readers.pop(signature).close()
        return results

    def _is_confirmed(self, live: LiveSlice) -> bool:
        """Whether the slice's handle is known to lead to the same slice still."""
        handle, signature = live.handles[0], live.signature
        try:
            if pynvml.nvmlDeviceGetUUID(handle) != signature.uuids[0]:
                return False
            if self._clock() < self._scanned_at + _QUICK_READING:
                return True
            # Another slice in the same position has the same UUID.
            return id_and_name(handle) == (signature.instance_id, signature.names[0])
        except NVMLError as error:
            if not isinstance(error, errors.SLICE_GONE_ERRORS):
                self.error_code = error.value
            return False


class GpuSession:
    """Holds one GPU's handle and readers. Raises NVMLError if the whole GPU does not answer."""

    def __init__(self, index: int, config: ReadConfig, clock: _Clock, contact: Contact) -> None:
        self._contact = contact
        self.handle: Handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        self._identify(index)
        self._config = config
        self._clock = clock
        self._fields = [config.field(name) for name in config.fields]
        self._has_mig = True
        self._mig_modes: MigModes | None = None
        self._partitioned: bool | None = None
        self._board: DeviceReader | None = None
        self._slices: SliceSet | None = None
        self._setup = SetupReader(self.handle, clock)
        self._layout_changed = False

    @property
    def watched(self) -> bool:
        return self._config.selector.concerns(self.gpu)

    def follow(self, config: ReadConfig) -> None:
        """Read other fields. Baselines are kept, so that no rate misses a cycle."""
        if config is self._config or _choice_of_fields(config) == _choice_of_fields(self._config):
            return
        self._config = config
        self._fields = [config.field(name) for name in config.fields]
        if self._board:
            self._board.choose(self._board_fields())
        for reader in self._slices.readers.values() if self._slices else ():
            reader.choose(self._fields)

    def read(self, with_processes: bool, *, in_full: bool = False) -> GpuReport:
        """Read the GPU and its slices. `in_full` also reads its setup, even if that is not due."""
        if not self.watched:
            return GpuReport(self.gpu, Status.UP)
        began, own = self._clock(), ReadResult(self._contact)
        layout_error = self._follow_layout()
        assert self._board is not None
        is_whole = self._partitioned is False and self._config.selector.watches_board(self.gpu)
        board = self._board.read(Target(self.handle), own, with_processes and is_whole)
        if self.gpu.has_unified_memory:
            board = with_unified_memory(board, Path(self._config.meminfo))
        slices = self._slices.read(self.gpu, with_processes, self._contact) if self._slices else []
        layout_error = (self._slices and self._slices.error_code) or layout_error
        problem = errors.permanent_reason(layout_error) if layout_error else None
        if layout_error and not problem:
            problem = errors.describe(layout_error)
            own.error_codes.append(layout_error)
        everything = [own, *(result for _, result in slices)]
        _raise_if_dead(everything)
        dropped = [why for result in everything for why in result.dropped]
        power_limit = board.values.get(catalogue.POWER_LIMIT)
        return GpuReport(
            self.gpu,
            Status.UP,
            partitioned=self._partitioned,
            board=board,
            slices=tuple(report for report, _ in slices),
            layout_problem=problem or "",
            dropped=dict(Counter(dropped)) if dropped else {},
            began=began,
            ended=self._clock(),
            setup=self._setup.read(
                power_limit, self._mig_modes, layout_changed=self._layout_changed or in_full
            ),
        )

    def note_utilisation(self) -> None:
        if self._board:
            self._board.note_utilisation(self.handle)

    def drop_baseline(self, instance_id: int | None) -> None:
        if instance_id is None and self._board:
            self._board.drop_baseline()
        for signature, reader in self._slices.readers.items() if self._slices else ():
            if signature.instance_id == instance_id:
                reader.drop_baseline()

    def close(self) -> None:
        self._close_slices()
        if self._board:
            self._board.close()

    def _identify(self, index: int) -> None:
        """Read the GPU's identity. What fails, apart from the UUID, is asked for again later."""
        self._is_identified = True

        def ask(function: Callable[[Handle], Any]) -> Any:
            try:
                return errors.optional(function, self.handle)
            except NVMLError as error:
                if error.value in errors.GPU_GONE:
                    raise
                self._is_identified = False
                return None

        uuid = pynvml.nvmlDeviceGetUUID(self.handle)
        pci = ask(pynvml.nvmlDeviceGetPciInfo)
        model = ask(pynvml.nvmlDeviceGetName) or ""
        minor = ask(pynvml.nvmlDeviceGetMinorNumber)
        self.gpu = Gpu(index, uuid, pci.busId if pci else "", model, minor)

    def _follow_layout(self) -> int | None:
        """Adapt the readers to the layout. Returns an error code if not all of it could be read."""
        error_code, selector = None, self._config.selector
        try:
            partitioned: bool | None = self._read_mig_mode()
        except NVMLError as error:
            partitioned, error_code = None, error.value
        self._contact.raise_if_paused()
        changed = self._board is not None and partitioned != self._partitioned
        self._partitioned = partitioned
        if changed or self._board is None:
            self.close()
            # While the mode is unknown, only the GPU-wide values are sure to be its own.
            role = Role.WHOLE_GPU if partitioned is False else Role.MIG_PARENT
            self._board = self._new_reader(self._board_fields(), role)
        if partitioned and selector.may_watch_slices_of(self.gpu):
            try:
                first_look = self._slices is None
                self._slices = self._slices or SliceSet(
                    self.handle,
                    selector,
                    lambda: self._new_reader(self._fields, Role.SLICE),
                    self._clock,
                )
                changed |= self._slices.scan(self.gpu) and not first_look
                error_code = self._slices.error_code
            except NVMLError as error:
                self._close_slices()
                error_code = error.value
        self._layout_changed = changed
        if changed or not self._is_identified:
            self._identify(self.gpu.index)
        if changed:
            self._board.forget()
        return error_code

    def _read_mig_mode(self) -> bool:
        self._mig_modes = None
        try:
            if self._has_mig:
                self._mig_modes = pynvml.nvmlDeviceGetMigMode(self.handle)
        except errors.UNSUPPORTED_ERRORS:
            self._has_mig = False
        return bool(self._mig_modes and self._mig_modes[0])

    def _board_fields(self) -> list[Field]:
        if self._config.selector.watches_board(self.gpu):
            return self._fields
        inherited = [self._config.field(name) for name in self._config.inherited_fields]
        return [field for field in inherited if not field.is_profiled]

    def _new_reader(self, fields: list[Field], role: Role) -> DeviceReader:
        return DeviceReader(fields, role, self._config.interval, self._clock)

    def _close_slices(self) -> None:
        for reader in self._slices.readers.values() if self._slices else ():
            reader.close()
        self._slices = None


def _choice_of_fields(config: ReadConfig) -> object:
    return config.fields, config.inherited_fields, config.unserved_fields, config.periods


def _raise_if_dead(everything: list[ReadResult]) -> None:
    """Raise NVMLError if NVML says that the GPU is gone, or if every query to it failed."""
    codes = [code for result in everything for code in result.error_codes]
    if gone := errors.GPU_GONE.intersection(codes):
        raise NVMLError(min(gone))
    if codes and not any(result.answered for result in everything):
        # A code that names a cause overrides one for which the GPU would just count as lost.
        raise NVMLError(next((code for code in codes if code in errors.STATUS_OF), codes[0]))


class GpuReader:
    """Opens new sessions as needed. One thread reads; any may use the rest of its interface."""

    def __init__(
        self, index: int, config: ReadConfig, events: XidBuffer, clock: _Clock = time.monotonic
    ) -> None:
        self.gpu = Gpu(index)
        self.has_slices = False
        self.xids = XidWatcher(events, clock)
        self.contact = Contact(clock)
        self.with_processes = config.with_processes
        # Makes the next reading include the setup, which is otherwise read rarely.
        self.wants_all = False
        self.config = config
        self._clock = clock
        self._session: GpuSession | None = None
        self._energy = 0.0
        self._baselines_to_drop: deque[int | None] = deque(maxlen=1000)

    def read(self) -> GpuReport:
        """Read the GPU, or report why it is down. Raises DriverGoneError."""
        self.xids.had_xid = False
        had_handle = self._session is not None
        report = self._attempt()
        energy = report.board.number(catalogue.ENERGY)
        # A reset starts the energy counter again. After it, or after a change of the MIG mode,
        # the handle may be all that died.
        was_reset = energy is not None and energy < self._energy
        if report.status is Status.TIMED_OUT:
            tries_again = not had_handle  # opening a session ends at its first timeout
        else:
            tries_again = had_handle and (report.status is not Status.UP or was_reset)
        if tries_again:
            self.close()
            report = self._attempt()
        if (energy := report.board.number(catalogue.ENERGY)) is not None:
            self._energy = energy
        return report

    def check(self) -> GpuReport | None:
        """Check the GPU between cycles. Returns a full report only if it fails or had an XID."""
        session = None if self.contact.is_paused else self._session
        if session and not session.watched:
            return None
        # An XID is the sign that the driver's recovery action may have changed.
        if session and not self.xids.had_xid and answers(session.handle):
            session.note_utilisation()
            return None
        return self.read()

    def follow_pauses(self, config: NvmlConfig, gpu_count: int) -> None:
        """Stop or resume calling the GPU. A reading under way ends after its present call."""
        paused = config.paused if config.gpu_count == gpu_count else ()
        own = next((each for each in paused if each.index == self.gpu.index), None)
        self.contact.is_paused = own is not None
        if own and not self.gpu.uuid:
            self.gpu = own

    def drop_baseline(self, request: DropBaseline) -> None:
        if request.gpu_uuid == self.gpu.uuid:
            self._baselines_to_drop.append(request.instance_id)

    def close(self) -> None:
        if self._session:
            self._session.close()
            self._session = None

    def _attempt(self) -> GpuReport:
        in_full, self.wants_all = self.wants_all, False
        try:
            self.contact.raise_if_paused()
            if (session := self._session) is None:
                session = GpuSession(self.gpu.index, self.config, self._clock, self.contact)
                self._session = session
                if session.watched:
                    self.xids.follow(session.handle, session.gpu.uuid)
            self.gpu = session.gpu
            session.follow(self.config)
            while self._baselines_to_drop:
                session.drop_baseline(self._baselines_to_drop.popleft())
            report = session.read(self.with_processes, in_full=in_full)
        except PausedError:
            self.close()
            return GpuReport(self.gpu, Status.PAUSED)
        except NVMLError as error:
            self.close()
            if error.value in errors.DRIVER_GONE:
                raise errors.DriverGoneError(errors.explain_outage(error)) from error
            status = errors.STATUS_OF.get(error.value, Status.LOST)
            return GpuReport(self.gpu, status, errors.describe(error.value))
        self.gpu, self.has_slices = report.gpu, bool(report.partitioned)
        return report
