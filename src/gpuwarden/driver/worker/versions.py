"""What differs between versions of the driver."""

import re
from collections.abc import Callable
from typing import Any

import pynvml
from pynvml import NVMLError


def driver_version() -> tuple[int, ...]:
    """Raises NVMLError."""
    return tuple(int(digits) for digits in re.findall(r"\d+", pynvml.nvmlSystemGetDriverVersion()))


def has_function(name: str) -> bool:
    """Raises NVMLError when no library is loaded."""
    try:
        pynvml._nvmlGetFunctionPointer(name)
    except NVMLError as error:
        if error.value != pynvml.NVML_ERROR_FUNCTION_NOT_FOUND:
            raise
        return False
    return True


def profile_info(function: Callable[..., Any], *args: Any) -> Any:
    """Call one of pynvml's functions for MIG profiles. R470 has only their first version."""
    try:
        return function(*args)
    except NVMLError as error:
        if error.value != pynvml.NVML_ERROR_FUNCTION_NOT_FOUND:
            raise
    return function(*args, version=1)
