"""Access to the NVML library below pynvml, and what differs between versions of the driver.

pynvml has no public way to get at the library, so `function_pointer`, `installed_library` and
`install_library` are the only uses of its private names.
"""

import ctypes
import re
from collections.abc import Callable
from typing import Any, NewType

import pynvml

from gpuwarden.driver.worker.errors import optional

Handle = NewType("Handle", object)
# What NVML writes for an amount of memory that it does not know.
NOT_AVAILABLE = 2**64 - 1


def function_pointer(name: str) -> Any:
    """Look up a C function of NVML. Raises NVMLError if it or the library is missing."""
    return pynvml._nvmlGetFunctionPointer(name)


def installed_library() -> Any:
    """Return the library that pynvml calls, or None if it has none yet."""
    return pynvml.nvmlLib


def install_library(library: object) -> None:
    """Make pynvml call this object in place of libnvidia-ml. Do so before NVML's first call."""
    pynvml.nvmlLib = library


def address_of(handle: Any) -> int | None:
    return ctypes.cast(handle, ctypes.c_void_p).value


def parse_version(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"[0-9]+", text)))


def driver_version() -> tuple[int, ...]:
    """Read the driver's version, such as (580, 82, 7). Raises NVMLError."""
    return parse_version(pynvml.nvmlSystemGetDriverVersion())


def has_renumbered_fields(driver: tuple[int, ...]) -> bool:
    """Whether the driver keeps three slowdown times under other field ids.

    Such a driver answers the usual ids with power-smoothing settings.
    """
    return (575,) <= driver < (580, 82)


def has_function(name: str) -> bool:
    """Whether the library has this function. Raises NVMLError if no library is loaded."""
    try:
        function_pointer(name)
    except pynvml.NVMLError_FunctionNotFound:
        return False
    return True


def profile_info(function: Callable[..., Any], *args: Any) -> Any:
    """Call one of pynvml's functions for MIG profiles. R470 has only their first version."""
    try:
        return function(*args)
    except pynvml.NVMLError_FunctionNotFound:
        return function(*args, version=1)


def is_partitioned(gpu: Handle) -> bool:
    """Whether MIG is on, as far as this user may ask. Raises NVMLError."""
    mode = optional(pynvml.nvmlDeviceGetMigMode, gpu)
    return bool(mode and mode[0])
