"""Sorts NVML's return codes, and puts them into words."""

from collections.abc import Callable
from typing import Any

import pynvml
from pynvml import NVMLError

from gpuwarden.model.devices import Status
from gpuwarden.model.sample import BLOCKED, NO_PERMISSION, NOT_SUPPORTED, NVML_ERROR, Outage

UNSUPPORTED = (
    pynvml.NVML_ERROR_NOT_SUPPORTED,
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
    pynvml.NVML_ERROR_VGPU_ECC_NOT_SUPPORTED,
    pynvml.NVML_ERROR_ARGUMENT_VERSION_MISMATCH,
    pynvml.NVML_ERROR_DEPRECATED,
)
GPU_GONE = frozenset({pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_GPU_NOT_FOUND})
DRIVER_GONE = (
    pynvml.NVML_ERROR_UNINITIALIZED,
    pynvml.NVML_ERROR_DRIVER_NOT_LOADED,
    pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH,
)
# pynvml has a subclass of NVMLError for each code.
UNSUPPORTED_ERRORS = tuple(map(pynvml.nvmlExceptionClass, UNSUPPORTED))
# An empty MIG slot, or a slice that was destroyed while it was being read.
SLICE_GONE_ERRORS = (pynvml.NVMLError_NotFound, pynvml.NVMLError_InvalidArgument)

# Any other error that fails a whole GPU means that it is lost.
STATUS_OF = {
    pynvml.NVML_ERROR_RESET_REQUIRED: Status.AWAITING_RESET,
    pynvml.NVML_ERROR_TIMEOUT: Status.TIMED_OUT,
    pynvml.NVML_ERROR_NO_PERMISSION: Status.UNREADABLE,
    pynvml.NVML_ERROR_OPERATING_SYSTEM: Status.UNREADABLE,
    # The host's memory, not the GPU's.
    pynvml.NVML_ERROR_MEMORY: Status.UNREADABLE,
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND: Status.UNREADABLE,
}

_UNBLOCK = f"{BLOCKED}; allow those devices, or restart the container if it has had them before"

_OUTAGES = {
    pynvml.NVML_ERROR_LIBRARY_NOT_FOUND: (
        "libnvidia-ml.so.1 was not found; install the NVIDIA driver, or add its folder to "
        "LD_LIBRARY_PATH"
    ),
    pynvml.NVML_ERROR_DRIVER_NOT_LOADED: "the NVIDIA kernel driver is not loaded; load it",
    pynvml.NVML_ERROR_UNINITIALIZED: "the NVIDIA driver was reloaded; NVML is started again",
    pynvml.NVML_ERROR_NO_PERMISSION: "this user may not open /dev/nvidia*; grant that access",
    pynvml.NVML_ERROR_OPERATING_SYSTEM: _UNBLOCK,
    pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: (
        "the NVML library and the kernel driver differ in version; reload the driver or reboot"
    ),
}


class DriverGoneError(Exception):
    """This process can get nothing more from NVML. A new one may."""

    def __init__(self, reason: str, code: int | None = None) -> None:
        super().__init__(reason)
        self.outage = Outage(reason, is_mismatch=code == pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH)


def permanent_reason(code: int) -> str | None:
    """Say why asking again is pointless, or return None if the error may pass."""
    if code in UNSUPPORTED:
        return NOT_SUPPORTED
    return NO_PERMISSION if code == pynvml.NVML_ERROR_NO_PERMISSION else None


def permanent_item_reason(code: int) -> str | None:
    """Do the same for an item of a batch, where too new an id is an invalid argument."""
    return NOT_SUPPORTED if code == pynvml.NVML_ERROR_INVALID_ARGUMENT else permanent_reason(code)


def describe(code: int) -> str:
    if code == pynvml.NVML_ERROR_OPERATING_SYSTEM:
        return f"{NVML_ERROR} {code}: {_UNBLOCK}"
    return f"{NVML_ERROR} {code}, {NVMLError(code)}"


def explain_outage(error: NVMLError) -> str:
    """Give the cause and the remedy of an error that keeps NVML as a whole from working."""
    return _OUTAGES.get(error.value, f"{describe(error.value)}; see whether nvidia-smi works")


def optional(function: Callable[..., Any], *args: Any) -> Any:
    """Call an NVML function. Returns None if this device, driver or user never gets an answer."""
    try:
        return function(*args)
    except (UnicodeDecodeError, pynvml.NVMLError_NoPermission, *UNSUPPORTED_ERRORS):
        return None
