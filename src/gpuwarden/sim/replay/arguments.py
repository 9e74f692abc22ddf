"""Tells a live call's inputs from its outputs, and writes recorded values into the outputs."""

import ctypes
from typing import Any

_REFERENCE = type(ctypes.byref(ctypes.c_int()))
# Members that the caller sets to say what it asks about.
_SELECTORS = ("sensorType", "fan", "link")


def output_of(argument: Any) -> Any:
    """The memory that the library may write, or None for an argument passed by value."""
    if isinstance(argument, _REFERENCE):
        return argument._obj  # type: ignore[attr-defined]
    if isinstance(argument, ctypes._Pointer) and argument and ctypes.sizeof(argument._type_):
        return argument.contents
    return argument if isinstance(argument, ctypes.Array) else None


def input_of(argument: Any) -> object:
    """An argument passed by value, as a recording spells it."""
    if isinstance(argument, ctypes._Pointer):
        return hex(ctypes.cast(argument, ctypes.c_void_p).value or 0)
    value = getattr(argument, "value", argument)
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else value


def is_text(output: Any) -> bool:
    return isinstance(output, ctypes.Array) and output._type_ is ctypes.c_char


def members_of(output: Any) -> set[str]:
    return {name for name, *_ in getattr(output, "_fields_", ())}


def selects_the_same(output: Any, recorded: Any) -> bool:
    """Whether a recorded struct is about the same sensor, fan or link as the live one."""
    names = members_of(output).intersection(_SELECTORS)
    return all(recorded.get(name) == getattr(output, name) for name in names)


def write(output: Any, recorded: Any) -> None:
    """Copy a recorded value into an output.

    Raises ValueError, TypeError, LookupError or AttributeError when their shapes differ.
    """
    if recorded is None or isinstance(output, ctypes.c_char_p):
        return
    if isinstance(output, ctypes.Union) and "ullVal" in recorded:
        output.ullVal = recorded["ullVal"]  # it spans all the other members
    elif isinstance(output, ctypes.Structure | ctypes.Union):
        for name, kind, *_ in output._fields_:
            if name in recorded and name != "version":
                write(kind.from_buffer(output, getattr(type(output), name).offset), recorded[name])
    elif is_text(output):
        output.value = recorded.encode()
    elif isinstance(output, ctypes.Array):
        for position, each in enumerate(recorded[: len(output)]):
            kind = output._type_
            write(kind.from_buffer(output, position * ctypes.sizeof(kind)), each)
    elif isinstance(output, ctypes._Pointer):
        ctypes.c_void_p.from_buffer(output).value = int(recorded, 16)
    elif isinstance(output, ctypes.c_double | ctypes.c_float):
        output.value = float(recorded)  # NaN and infinity are recorded as text
    else:
        output.value = recorded
