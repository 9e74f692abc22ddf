"""All that we hold and remember of one GPU, from finding it until it is lost or reset."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import pynvml
from pynvml import NVMLError

from gpuwarden.driver.protocol import ReadConfig
from gpuwarden.driver.worker.device import DeviceReader
from gpuwarden.driver.worker.errors import (
    GPU_GONE,
    STATUS_OF,
    UNSUPPORTED,
    describe,
    lasting_reason,
    optional,
)
from gpuwarden.driver.worker.gpm import Target
from gpuwarden.driver.worker.layout import Handle
from gpuwarden.driver.worker.read_result import ReadResult
from gpuwarden.driver.worker.setup_reader import SetupWatch
from gpuwarden.driver.worker.slices import SliceSet
from gpuwarden.driver.worker.windows import Windows
from gpuwarden.model import catalogue
from gpuwarden.model.devices import Gpu, Status
from gpuwarden.model.field import Field, Role
from gpuwarden.model.sample import GpuReport


class GpuSession:
    """Creating and reading it raise NVMLError when the GPU as a whole does not answer."""

    def __init__(self, index: int, config: ReadConfig, clock: Callable[[], float]) -> None:
        self.handle: Handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        self._identify(index)
        self._config = config
        self._clock = clock
        self._fields = [catalogue.FIELDS[name] for name in config.fields]
        self._has_mig = True
        self._partitioned: bool | None = None
        self._board: DeviceReader | None = None
        self._slices: SliceSet | None = None
        self._setup = SetupWatch(self.handle, clock)
        self._layout_changed = False

    @property
    def watched(self) -> bool:
        return self._config.selector.concerns(self.gpu)

    def follow(self, config: ReadConfig) -> None:
        """Read other fields. Baselines are kept, so that no rate misses a cycle."""
        if config is self._config:
            return
        self._config = config
        self._fields = [catalogue.FIELDS[name] for name in config.fields]
        if self._board:
            self._board.choose(self._board_fields())
        if self._slices:
            self._slices.choose(self._fields)

    def read(self, with_processes: bool, *, in_full: bool = False) -> GpuReport:
        if not self.watched:
            return GpuReport(self.gpu, Status.UP)
        began, own = self._clock(), ReadResult()
        layout_error = self._follow_layout()
        assert self._board is not None
        is_allocatable = self._partitioned is False and self._config.selector.watches_board(
            self.gpu
        )
        board = self._board.read(Target(self.handle), own, with_processes and is_allocatable)
        slices = self._slices.read(self.gpu, with_processes) if self._slices else []
        layout_error = (self._slices and self._slices.error_code) or layout_error
        if layout_error and not lasting_reason(layout_error):
            own.error_codes.append(layout_error)
        everything = [own, *(result for _, result in slices)]
        _raise_if_dead(everything)
        return GpuReport(
            self.gpu,
            Status.UP,
            partitioned=self._partitioned,
            board=board,
            slices=tuple(report for report, _ in slices),
            layout_problem=(lasting_reason(layout_error) or describe(layout_error))
            if layout_error
            else "",
            dropped=dict(Counter(why for result in everything for why in result.dropped)),
            began=began,
            ended=self._clock(),
            setup=self._setup.read(
                board.values.get(catalogue.POWER_LIMIT),
                layout_changed=self._layout_changed or in_full,
            ),
        )

    def note_utilisation(self) -> None:
        if self._board:
            self._board.note_utilisation(Target(self.handle))

    def drop_baseline(self, instance_id: int | None) -> None:
        if instance_id is None and self._board:
            self._board.drop_baseline()
        elif instance_id is not None and self._slices:
            self._slices.drop_baseline(instance_id)

    def close(self) -> None:
        self._close_slices()
        if self._board:
            self._board.close()

    def _identify(self, index: int) -> None:
        """Only the UUID is a must. What else fails is left blank, and asked for again."""
        self._is_identified = True

        def ask(function: Callable[[Handle], Any]) -> Any:
            try:
                return optional(function, self.handle)
            except NVMLError as error:
                if error.value in GPU_GONE:
                    raise
                self._is_identified = False
                return None

        uuid = pynvml.nvmlDeviceGetUUID(self.handle)
        pci = ask(pynvml.nvmlDeviceGetPciInfo)
        self.gpu = Gpu(
            index=index,
            uuid=uuid,
            pci_bus_id=pci.busId if pci else "",
            model=ask(pynvml.nvmlDeviceGetName) or "",
            minor=ask(pynvml.nvmlDeviceGetMinorNumber),
        )

    def _follow_layout(self) -> int | None:
        """Returns an error code when the mode or some of the slices could not be told."""
        error_code = None
        try:
            partitioned: bool | None = self._read_mig_mode()
        except NVMLError as error:
            partitioned, error_code = None, error.value
        changed = self._board is not None and partitioned != self._partitioned
        self._partitioned = partitioned
        if changed or self._board is None:
            self._close_slices()
            self._replace_board_reader()
        if partitioned and self._config.selector.may_watch_slices_of(self.gpu):
            try:
                first_look = self._slices is None
                self._slices = self._slices or SliceSet(
                    self.handle,
                    self._config.selector,
                    lambda: self._new_reader(self._fields, Role.SLICE),
                )
                changed |= self._slices.scan(self.gpu) and not first_look
                error_code = self._slices.error_code
            except NVMLError as error:
                self._close_slices()
                error_code = error.value
        self._layout_changed = changed
        if changed or not self._is_identified:
            self._identify(self.gpu.index)
        if changed and self._board:
            self._board.forget()
        return error_code

    def _read_mig_mode(self) -> bool:
        try:
            return self._has_mig and bool(pynvml.nvmlDeviceGetMigMode(self.handle)[0])
        except NVMLError as error:
            if error.value not in UNSUPPORTED:
                raise
            self._has_mig = False
            return False

    def _replace_board_reader(self) -> None:
        if self._board:
            self._board.close()
        # While the mode is unknown, only board values are sure to be the GPU's own.
        role = Role.WHOLE_GPU if self._partitioned is False else Role.MIG_PARENT
        self._board = self._new_reader(self._board_fields(), role)

    def _board_fields(self) -> list[Field]:
        if self._config.selector.watches_board(self.gpu):
            return self._fields
        inherited = [catalogue.FIELDS[name] for name in self._config.inherited_fields]
        return [field for field in inherited if not field.is_profiled]

    def _new_reader(self, fields: list[Field], role: Role) -> DeviceReader:
        return DeviceReader(fields, role, Windows(self._config.interval), self._clock)

    def _close_slices(self) -> None:
        if self._slices:
            self._slices.close()
            self._slices = None


def _raise_if_dead(everything: list[ReadResult]) -> None:
    """A GPU is dead when NVML says so, or when every question to it failed."""
    codes = [code for result in everything for code in result.error_codes]
    if gone := GPU_GONE.intersection(codes):
        raise NVMLError(min(gone))
    if codes and not any(result.answered for result in everything):
        # A code that names a cause beats one that would only leave the GPU to count as lost.
        raise NVMLError(next((code for code in codes if code in STATUS_OF), codes[0]))
