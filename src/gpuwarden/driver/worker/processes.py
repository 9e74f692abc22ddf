"""Reads the processes on one GPU or slice."""

import ctypes
import math
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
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
_USUAL_SAMPLES = 128
_TRIES = 3
# How long the lists of graphics and MPS processes are taken to stay empty, if nothing changes.
_EMPTY_FOR = 44.0

_MemoryByPid = dict[int, int | None]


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


def _utilisation_samples(handle: Handle, since: int) -> list[Any]:
    """Do in one call what pynvml does in two. Raises NVMLError."""
    call, capacity = library.function_pointer("nvmlDeviceGetProcessUtilization"), _USUAL_SAMPLES
    count, samples = ctypes.c_uint(capacity), (pynvml.c_nvmlProcessUtilizationSample_t * capacity)()
    code = call(handle, samples, ctypes.byref(count), ctypes.c_ulonglong(since))
    if code not in (pynvml.NVML_SUCCESS, pynvml.NVML_ERROR_INSUFFICIENT_SIZE):
        raise NVMLError(code)
    if code or count.value >= capacity:  # a full buffer may lack some
        return list(pynvml.nvmlDeviceGetProcessUtilization(handle, since))
    return list(samples[: count.value])


def _find_interface() -> tuple[str, type[ctypes.Structure]]:
    """Find the suffix of this driver's functions, and the type of entry that they write."""
    if not library.has_function(f"{COMPUTE}_v3"):  # R470, and 535.98
        return "_v2", _Entry
    return "_v3", _WideEntry if (535,) <= library.driver_version() < (535, 98) else _Entry


class ProcessReader:
    """Merges NVML's lists into one, with each process's memory and utilisation."""

    def __init__(self, interval: float, clock: Callable[[], float], *, is_slice: bool) -> None:
        self._interval = interval
        self._clock = clock
        self._is_slice = is_slice
        self._list = ProcessLists().read
        self.forget()

    def forget(self) -> None:
        """Ask again for what was refused."""
        self._lists = [COMPUTE, GRAPHICS, MPS_CLIENTS]
        # NVML has no utilisation by process under MIG.
        self._has_utilisation = not self._is_slice
        # What the device looked like when it had only compute processes, and until when that holds.
        self._only_compute: tuple[object, float] = (None, -math.inf)

    def read(
        self, handles: Sequence[Handle], used_memory: object, *, is_active: bool
    ) -> tuple[tuple[Process, ...] | None, bool]:
        """Return the processes, or None if any may be missing, and whether use was measured."""
        if not self._lists:
            return None, False
        try:
            memory = self._memory_by_pid(COMPUTE, handles)
            graphics, clients = self._others(handles, used_memory, (is_active, memory))
        except NVMLError as error:
            if permanent_reason(error.value):
                self._lists.clear()
            return None, False
        # A process in two lists has the same memory in both.
        memory = memory | graphics | clients
        # The work of MPS clients is counted for their server, so they would all read 0.
        ratios = None
        if self._has_utilisation and not clients:
            ratios = self._utilisation(handles[0]) if memory else {}
        processes = tuple(
            Process(pid, size, None if ratios is None else ratios.get(pid, 0.0))
            for pid, size in memory.items()
        )
        return processes, ratios is not None

    def _others(
        self, handles: Sequence[Handle], used_memory: object, work: object
    ) -> tuple[_MemoryByPid, _MemoryByPid]:
        """List the graphics and MPS processes. A first one would change the memory in use."""
        looks, now = (used_memory, work), self._clock()
        if looks == self._only_compute[0] and now < self._only_compute[1]:
            return {}, {}
        self._only_compute = (None, -math.inf)
        graphics, clients = (self._memory_by_pid(e, handles) for e in (GRAPHICS, MPS_CLIENTS))
        if used_memory is not None and not (graphics or clients):
            self._only_compute = (looks, now + _EMPTY_FOR)
        return graphics, clients

    def _memory_by_pid(self, function: str, handles: Sequence[Handle]) -> _MemoryByPid:
        if function not in self._lists:
            return {}
        try:
            listed = [each for handle in handles for each in self._list(function, handle)]
        except NVMLError as error:
            if error.value not in UNSUPPORTED or function == COMPUTE:
                raise
            self._lists.remove(function)
            return {}
        sizes = ((each.pid, each.usedGpuMemory) for each in listed)
        return {pid: None if size == library.NOT_AVAILABLE else size for pid, size in sizes}

    def _utilisation(self, handle: Handle) -> dict[int, float | None] | None:
        """Read the utilisation by PID. NVML lists only the processes that did something."""
        since = int((time.time() - self._interval) * 1e6)
        try:
            samples = _utilisation_samples(handle, since)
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
