"""NVML's three lists of the processes on a device.

pynvml's own functions ask twice, and meet an old driver with an error that is no NVMLError.
"""

import ctypes
from typing import NamedTuple

import pynvml
from pynvml import NVMLError

from gpuwarden.driver.worker.layout import Handle
from gpuwarden.driver.worker.versions import driver_version, has_function

COMPUTE = "nvmlDeviceGetComputeRunningProcesses"
GRAPHICS = "nvmlDeviceGetGraphicsRunningProcesses"
MPS_CLIENTS = "nvmlDeviceGetMPSComputeRunningProcesses"

_USUAL_ROOM = 16
_TRIES = 3
_NOT_AVAILABLE = 2**64 - 1


class _Entry(ctypes.Structure):
    _fields_ = (
        ("pid", ctypes.c_uint),
        ("usedGpuMemory", ctypes.c_ulonglong),
        ("gpuInstanceId", ctypes.c_uint),
        ("computeInstanceId", ctypes.c_uint),
    )


class _WideEntry(ctypes.Structure):
    """What R535 writes before 535.98, through the same functions."""

    _fields_ = (*_Entry._fields_, ("usedGpuCcProtectedMemory", ctypes.c_ulonglong))


class Listed(NamedTuple):
    pid: int
    memory: int | None
    instance_id: int


class ProcessLists:
    def __init__(self) -> None:
        self._interface: tuple[str, type[ctypes.Structure]] | None = None

    def read(self, function: str, handle: Handle) -> list[Listed]:
        """Raises NVMLError."""
        suffix, entry = self._interface = self._interface or _find_interface()
        call, room = pynvml._nvmlGetFunctionPointer(function + suffix), _USUAL_ROOM
        for _ in range(_TRIES):
            count, entries = ctypes.c_uint(room), (entry * room)()
            code = call(handle, ctypes.byref(count), entries)
            if code != pynvml.NVML_ERROR_INSUFFICIENT_SIZE:
                break
            # More may have started by the next call.
            room = 2 * max(room, count.value)
        if code != pynvml.NVML_SUCCESS:
            raise NVMLError(code)
        return [
            Listed(each.pid, _known(each.usedGpuMemory), each.gpuInstanceId)
            for each in entries[: count.value]
        ]


def _find_interface() -> tuple[str, type[ctypes.Structure]]:
    """The suffix of the driver's functions, and the entry that they write."""
    if not has_function(f"{COMPUTE}_v3"):  # R470, and 535.98
        return "_v2", _Entry
    return "_v3", _WideEntry if (535,) <= driver_version() < (535, 98) else _Entry


def _known(memory: int) -> int | None:
    return None if memory == _NOT_AVAILABLE else memory
