"""Reads the processes on one GPU or slice."""

import ctypes
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import pynvml
from pynvml import NVMLError

from gpuwarden.driver.worker import library
from gpuwarden.driver.worker.errors import UNSUPPORTED, permanent_reason
from gpuwarden.driver.worker.library import Handle
from gpuwarden.model.sample import Process

COMPUTE = "nvmlDeviceGetComputeRunningProcesses"
GRAPHICS = "nvmlDeviceGetGraphicsRunningProcesses"
MPS_CLIENTS = "nvmlDeviceGetMPSComputeRunningProcesses"

_USUAL_CAPACITY = 16
_TRIES = 3


class _Entry(ctypes.Structure):
    """NVML's nvmlProcessInfo_t."""

    _fields_ = (
        ("pid", ctypes.c_uint),
        ("usedGpuMemory", ctypes.c_ulonglong),
        ("gpuInstanceId", ctypes.c_uint),
        ("computeInstanceId", ctypes.c_uint),
    )


class _WideEntry(ctypes.Structure):
    """What R535 writes before 535.98, through the same functions."""

    _fields_ = (*_Entry._fields_, ("usedGpuCcProtectedMemory", ctypes.c_ulonglong))


class ProcessLists:
    """Reads NVML's three lists of the processes on a device.

    pynvml's own functions ask twice, and on an old driver raise an error that is not an NVMLError.
    """

    def __init__(self) -> None:
        self._interface: tuple[str, type[ctypes.Structure]] | None = None

    def read(self, function: str, handle: Handle) -> list[Any]:
        """Read the list that `function` names, as `_Entry` structs. Raises NVMLError."""
        suffix, entry = self._interface = self._interface or _find_interface()
        call, capacity = library.function_pointer(function + suffix), _USUAL_CAPACITY
        for _ in range(_TRIES):
            count, entries = ctypes.c_uint(capacity), (entry * capacity)()
            code = call(handle, ctypes.byref(count), entries)
            if code != pynvml.NVML_ERROR_INSUFFICIENT_SIZE:
                break
            # More may have started by the next call.
            capacity = 2 * max(capacity, count.value)
        if code != pynvml.NVML_SUCCESS:
            raise NVMLError(code)
        return entries[: count.value]


def _find_interface() -> tuple[str, type[ctypes.Structure]]:
    """Find the suffix of this driver's functions, and the type of entry that they write."""
    if not library.has_function(f"{COMPUTE}_v3"):  # R470, and 535.98
        return "_v2", _Entry
    return "_v3", _WideEntry if (535,) <= library.driver_version() < (535, 98) else _Entry


class ProcessReader:
    """Merges NVML's lists into one, with each process's memory and utilisation."""

    def __init__(self, interval: float, *, is_slice: bool) -> None:
        self._interval = interval
        self._is_slice = is_slice
        self._list = ProcessLists().read
        self.forget()

    def forget(self) -> None:
        """Ask again for what was refused."""
        self._lists = [COMPUTE, GRAPHICS, MPS_CLIENTS]
        # NVML has no utilisation by process under MIG.
        self._has_utilisation = not self._is_slice

    def read(self, handles: Sequence[Handle]) -> tuple[tuple[Process, ...] | None, bool]:
        """Return the processes, or None if any may be missing, and whether use was measured."""
        memory: dict[int, int | None] = {}
        has_mps_clients = False
        for function in list(self._lists):
            try:
                listed = [each for handle in handles for each in self._list(function, handle)]
            except NVMLError as error:
                if error.value in UNSUPPORTED and function != COMPUTE:
                    self._lists.remove(function)
                    continue
                if permanent_reason(error.value):
                    self._lists.clear()
                return None, False
            # A process in two lists has the same memory in both.
            for each in listed:
                size = each.usedGpuMemory
                memory[each.pid] = None if size == library.NOT_AVAILABLE else size
                has_mps_clients |= function == MPS_CLIENTS
        if not self._lists:
            return None, False
        # The work of MPS clients is counted for their server, so they would all read 0.
        ratios = None
        if self._has_utilisation and not has_mps_clients:
            ratios = self._utilisation(handles[0]) if memory else {}
        processes = tuple(
            Process(pid, size, None if ratios is None else ratios.get(pid, 0.0))
            for pid, size in memory.items()
        )
        return processes, ratios is not None

    def _utilisation(self, handle: Handle) -> dict[int, float | None] | None:
        """Read the utilisation by PID. NVML lists only the processes that did something."""
        since = int((time.time() - self._interval) * 1e6)
        try:
            samples = pynvml.nvmlDeviceGetProcessUtilization(handle, since)
        except NVMLError as error:
            # pynvml raises on a success without samples, too.
            if error.value in (pynvml.NVML_ERROR_NOT_FOUND, pynvml.NVML_SUCCESS):
                return {}
            self._has_utilisation = permanent_reason(error.value) is None
            return None
        percents = defaultdict(list)
        for sample in samples:
            percents[sample.pid].append(sample.smUtil)
        return {
            pid: sum(seen) / len(seen) / 100 if max(seen) <= 100 else None
            for pid, seen in percents.items()
        }
