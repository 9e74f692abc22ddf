"""Reads the watched slices of one partitioned GPU, following them as they come and go."""

from collections.abc import Callable

from pynvml import NVMLError

from gpuwarden.driver.worker.device import DeviceReader
from gpuwarden.driver.worker.gpm import Target
from gpuwarden.driver.worker.layout import Handle, Layout, LiveSlice, Signature
from gpuwarden.driver.worker.read_result import ReadResult
from gpuwarden.model import catalogue
from gpuwarden.model.devices import Gpu
from gpuwarden.model.field import Field
from gpuwarden.model.sample import SliceReport
from gpuwarden.model.selector import Selector


class SliceSet:
    def __init__(
        self, handle: Handle, selector: Selector, new_reader: Callable[[], DeviceReader]
    ) -> None:
        self._handle = handle
        self._selector = selector
        self._new_reader = new_reader
        self._layout = Layout(handle)
        self._live: list[LiveSlice] = []
        self._numbers: dict[int, int] = {}
        self._readers: dict[Signature, DeviceReader] = {}
        # Why the last scan or reading may have missed a slice.
        self.error_code: int | None = None

    def scan(self, gpu: Gpu) -> bool:
        """Look at the layout, and say whether it changed. Raises NVMLError."""
        live, self.error_code = self._layout.scan()
        signatures = {each.signature for each in live}
        changed = signatures != {each.signature for each in self._live}
        if changed:
            if self._selector.slice_numbers:
                self._numbers = self._layout.dcgm_numbers(gpu.index)
            for reader in self._readers.values():
                reader.forget()
        self._live = live
        return changed

    def read(self, gpu: Gpu, with_processes: bool) -> list[tuple[SliceReport, ReadResult]]:
        results = []
        stale, self._readers = self._readers, {}
        for live in self._live:
            instance_id = live.slice.instance_id
            if not self._selector.watches_slice(gpu, live.slice, self._numbers.get(instance_id)):
                continue
            reader = stale.pop(live.signature, None) or self._new_reader()
            result = ReadResult()
            target = Target(self._handle, instance_id, live.handles)
            readings = reader.read(target, result, with_processes)
            # A slice swapped while we read it would lend its values to its predecessor.
            if not self._is_confirmed(live):
                self._layout.forget(live.signature)
                reader.close()
                continue
            if catalogue.NAME in readings.values:
                readings.values[catalogue.NAME] = live.slice.profile
            self._readers[live.signature] = reader
            results.append((SliceReport(live.slice, readings), result))
        for reader in stale.values():
            reader.close()
        return results

    def choose(self, fields: list[Field]) -> None:
        for reader in self._readers.values():
            reader.choose(fields)

    def drop_baseline(self, instance_id: int) -> None:
        for signature, reader in self._readers.items():
            if signature.instance_id == instance_id:
                reader.drop_baseline()

    def close(self) -> None:
        while self._readers:
            self._readers.popitem()[1].close()

    def _is_confirmed(self, live: LiveSlice) -> bool:
        try:
            return live.still_exists()
        except NVMLError as error:
            self.error_code = error.value
            return False
