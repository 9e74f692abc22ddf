"""Records each call to the NVML library, and lets only calls through that change nothing."""

import contextlib
import ctypes
import os
import re
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import msgspec
import pynvml

from gpuwarden.driver.protocol import READ_DEADLINE, RECORD_VARIABLE, ReadConfig
from gpuwarden.driver.worker.errors import DriverGoneError
from gpuwarden.driver.worker.gpu import GpuReader
from gpuwarden.driver.worker.library import install_library, installed_library
from gpuwarden.driver.worker.thread_pool import join_all, try_thread
from gpuwarden.driver.worker.xids import XidBuffer
from gpuwarden.model.sample import CallTrace, NvmlCall

_REFERENCE = type(ctypes.byref(ctypes.c_int()))
# A list of what is allowed, so that a function which NVML gains later is refused.
_READ_ONLY = re.compile(
    r"nvml(Device|System|GpuInstance|ComputeInstance)Get[A-Z]\w*"
    r"|nvml(Init|InitWithFlags|Shutdown|DeviceValidateInforom|DeviceIsMigDeviceHandle"
    r"|DeviceReadPRMCounters|DeviceRegisterEvents|EventSet(Create|Wait|Free)"
    r"|Gpm(QueryDeviceSupport|Sample(Alloc|Get|Free)|MigSampleGet|MetricsGet))(_v\d+)?"
)


class CallTiming(msgspec.Struct, frozen=True):
    """What a log of calls keeps besides the call itself."""

    # Unix time of the call's start.
    at: float
    seconds: float
    # Equal for the calls of one process that had the same arguments on entry.
    request: int
    refused: bool


class Recorder:
    """Takes the library's place beneath pynvml. It must be there before NVML's first call."""

    def __init__(self, library: Any, sink: "CallSink") -> None:
        self._library = library
        self._sink = sink

    def __getattr__(self, name: str) -> Callable[..., Any]:
        try:
            function = getattr(self._library, name)
        except AttributeError:
            self._sink.started(name)
            missing = NvmlCall(name, (), pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)
            self._sink.finished(missing, CallTiming(time.time(), 0, hash(name), refused=False))
            raise
        if name == "nvmlErrorString":  # pynvml sets this one's result type
            return function  # type: ignore[no-any-return]
        refused = not _READ_ONLY.fullmatch(name)

        def call(*args: Any) -> Any:
            request = hash((name, *map(_contents, args)))
            self._sink.started(name)
            at, began = time.time(), time.perf_counter()
            code = pynvml.NVML_ERROR_NO_PERMISSION if refused else function(*args)
            timing = CallTiming(at, time.perf_counter() - began, request, refused)
            arguments = tuple(_plain(dereference(each)) for each in args)
            self._sink.finished(NvmlCall(name, arguments, code), timing)
            return code

        return call


class CallSink:
    """Is told of each call to the library."""

    def attach(self) -> None:
        """Put a Recorder beneath pynvml. Raises NVMLError when there is no library."""
        try:
            library = installed_library() or ctypes.CDLL("libnvidia-ml.so.1")
        except OSError as error:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND) from error
        install_library(Recorder(library, self))

    def started(self, function: str) -> None:
        """Note a call that may never return."""

    def finished(self, call: NvmlCall, timing: CallTiming) -> None:
        """Note a call's result."""


class CallLog(CallSink):
    """Appends each finished call to `PID.jsonl` in a folder, as JSON. Raises DriverGoneError."""

    def __init__(self, folder: Path) -> None:
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
        try:
            self._descriptor = os.open(folder / f"{os.getpid()}.jsonl", flags, 0o600)
        except OSError as error:
            raise DriverGoneError(
                f"cannot record in {folder}: {error.strerror}; "
                f"set {RECORD_VARIABLE} to a writable folder, or unset it"
            ) from error

    def finished(self, call: NvmlCall, timing: CallTiming) -> None:
        line = msgspec.structs.asdict(call) | msgspec.structs.asdict(timing)
        os.write(self._descriptor, msgspec.json.encode(line) + b"\n")


class CallsByThread(CallSink):
    """Keeps calls in memory. Each thread has its own list, whose last call may be unfinished."""

    def __init__(self) -> None:
        self._calls: dict[threading.Thread, list[NvmlCall]] = defaultdict(list)

    def started(self, function: str) -> None:
        self._calls[threading.current_thread()].append(NvmlCall(function, (), None))

    def finished(self, call: NvmlCall, timing: CallTiming) -> None:
        self._calls[threading.current_thread()][-1] = call

    def by_gpu(self, readers: dict[int, threading.Thread | None]) -> dict[str, list[NvmlCall]]:
        """Group the calls by the index of the GPU that their thread read."""
        calls = self._calls.copy()
        named = {f"GPU {i}": calls.pop(each, []) if each else [] for i, each in readers.items()}
        return {"other": [call for some in calls.values() for call in some], **named}


def trace_calls(indexes: Sequence[int], config: ReadConfig, calls: CallsByThread) -> CallTrace:
    """Read each GPU twice, and return the calls that the Recorder has given to `calls`."""

    def read(index: int) -> None:
        reader = GpuReader(index, config, XidBuffer())
        reader.with_processes = True
        with contextlib.suppress(DriverGoneError):
            reader.read()
            time.sleep(config.interval)
            reader.read()

    threads = {index: try_thread(read, index) for index in indexes}
    join_all(threads.values(), config.interval + 2 * READ_DEADLINE)
    return CallTrace(calls.by_gpu(threads))


def dereference(value: Any) -> Any:
    """Return what an argument points to. Only an argument is sure to be a valid pointer.

    ctypes has no public way to follow `byref`, so this is the only use of its private `_obj`.
    """
    if isinstance(value, _REFERENCE):
        return value._obj  # type: ignore[attr-defined]
    if hasattr(type(value), "contents") and value and ctypes.sizeof(value._type_):
        return value.contents
    return value


def _contents(value: Any) -> object:
    return value if isinstance(value, int | None) else bytes(dereference(value))


def _plain(value: Any) -> object:
    if isinstance(value, ctypes.Structure | ctypes.Union):
        # Not getattr, with which pynvml would raise on text that is not UTF-8.
        members = (name for name, *_ in getattr(value, "_fields_", ()))
        return {name: _plain(object.__getattribute__(value, name)) for name in members}
    if hasattr(type(value), "contents"):  # a pointer
        return hex(ctypes.cast(value, ctypes.c_void_p).value or 0)
    if isinstance(value, ctypes.Array) and value._type_ is not ctypes.c_char:
        # Most are buffers with room to spare.
        used = -(-len(bytes(value).rstrip(b"\0")) // ctypes.sizeof(value._type_))
        return [_plain(each) for each in value[:used]]
    value = getattr(value, "value", value)
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    # JSON has no NaN.
    is_plain = isinstance(value, int | str | None) or (isinstance(value, float) and value * 0 == 0)
    return value if is_plain else str(value)
