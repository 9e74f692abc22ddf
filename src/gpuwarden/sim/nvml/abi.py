"""Return codes, and the C side of ctypes arguments."""

import ctypes
from collections.abc import Iterable
from enum import IntEnum
from typing import Any, TypeVar

_T = TypeVar("_T")


class Code(IntEnum):
    SUCCESS = 0
    UNINITIALIZED = 1
    INVALID_ARGUMENT = 2
    NOT_SUPPORTED = 3
    NO_PERMISSION = 4
    NOT_FOUND = 6
    INSUFFICIENT_SIZE = 7
    DRIVER_NOT_LOADED = 9
    TIMEOUT = 10
    GPU_IS_LOST = 15
    OPERATING_SYSTEM = 17
    LIB_RM_VERSION_MISMATCH = 18
    IN_USE = 19
    INSUFFICIENT_RESOURCES = 23
    ARGUMENT_VERSION_MISMATCH = 25
    DEPRECATED = 26
    UNKNOWN = 999


NO_INSTANCE = 0xFFFFFFFF


class NvmlError(Exception):
    """Ends a simulated call with this return code."""

    def __init__(self, code: Code) -> None:
        self.code = code


def require(condition: object, otherwise: Code = Code.NOT_SUPPORTED) -> None:
    if not condition:
        raise NvmlError(otherwise)


def first(found: Iterable[_T], otherwise: Code) -> _T:
    """Return the first item, or end the call with the code `otherwise`."""
    for each in found:
        return each
    raise NvmlError(otherwise)


def number(argument: Any) -> int:
    return int(getattr(argument, "value", argument))


def target(reference: Any) -> Any:
    """Return the object that a `byref` argument points to."""
    return reference._obj


def put(reference: Any, value: float) -> None:
    target(reference).value = round(value)


def fill(reference: Any, **members: int | bytes) -> None:
    """Set members of the struct that a `byref` argument points to."""
    struct = target(reference)
    for name, value in members.items():
        getattr(type(struct), name)  # ctypes would silently accept a misspelt member
        setattr(struct, name, value)


def put_text(buffer: Any, length: Any, text: str) -> None:
    require(len(text.encode()) < number(length), Code.INSUFFICIENT_SIZE)
    buffer.value = text.encode()


def address_in(pointer: Any) -> int:
    return ctypes.c_void_p.from_address(ctypes.addressof(pointer)).value or 0


def point(pointer: Any, address: int) -> None:
    """Make a ctypes pointer hold an address."""
    ctypes.c_void_p.from_address(ctypes.addressof(pointer)).value = address
