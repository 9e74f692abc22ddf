"""The processes on one GPU or slice."""

import time
from collections import defaultdict
from collections.abc import Sequence

import pynvml
from pynvml import NVMLError

from gpuwarden.driver.worker.errors import UNSUPPORTED, lasting_reason
from gpuwarden.driver.worker.layout import Handle
from gpuwarden.driver.worker.process_lists import COMPUTE, GRAPHICS, MPS_CLIENTS, ProcessLists
from gpuwarden.model.sample import Process


class ProcessReader:
    def __init__(self, interval: float, *, is_slice: bool) -> None:
        self._interval = interval
        self._is_slice = is_slice
        self._list = ProcessLists().read
        self.forget()

    def forget(self) -> None:
        self._lists = [COMPUTE, GRAPHICS, MPS_CLIENTS]
        # NVML has no utilisation by process under MIG.
        self._has_utilisation = not self._is_slice

    def read(self, handles: Sequence[Handle]) -> tuple[tuple[Process, ...] | None, bool]:
        """None when the list may be incomplete; and whether utilisation was measured."""
        memory: dict[int, int | None] = {}
        mps_clients: set[int] = set()
        for function in list(self._lists):
            try:
                listed = [each for handle in handles for each in self._list(function, handle)]
            except NVMLError as error:
                if error.value in UNSUPPORTED and function != COMPUTE:
                    self._lists.remove(function)
                    continue
                if lasting_reason(error.value):
                    self._lists.clear()
                return None, False
            # A process in two lists has the same memory in both.
            memory.update((each.pid, each.memory) for each in listed)
            if function == MPS_CLIENTS:
                mps_clients.update(each.pid for each in listed)
        if not self._lists:
            return None, False
        # The work of MPS clients is booked on their server, so they would all read 0.
        ratios = None if mps_clients else self._utilisation(handles[0], anyone=bool(memory))
        processes = tuple(
            Process(pid, size, None if ratios is None else ratios.get(pid, 0.0))
            for pid, size in memory.items()
        )
        return processes, ratios is not None

    def _utilisation(self, handle: Handle, *, anyone: bool) -> dict[int, float | None] | None:
        """NVML lists only the processes that did something."""
        if not self._has_utilisation:
            return None
        if not anyone:
            return {}
        since = int((time.time() - self._interval) * 1e6)
        try:
            samples = pynvml.nvmlDeviceGetProcessUtilization(handle, since)
        except NVMLError as error:
            # pynvml raises on a success without samples, too.
            if error.value in (pynvml.NVML_ERROR_NOT_FOUND, pynvml.NVML_SUCCESS):
                return {}
            self._has_utilisation = lasting_reason(error.value) is None
            return None
        percents = defaultdict(list)
        for sample in samples:
            percents[sample.pid].append(sample.smUtil)
        return {
            pid: sum(seen) / len(seen) / 100 if max(seen) <= 100 else None
            for pid, seen in percents.items()
        }
