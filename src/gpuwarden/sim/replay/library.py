"""Stands in for libnvidia-ml.so.1 with recorded answers: set `pynvml.nvmlLib` to it."""

import ctypes
import functools
import itertools
import re
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from gpuwarden.sim import REPLAY_FILE, SimError, holds_replay
from gpuwarden.sim.nvml.abi import Code, NvmlError, require
from gpuwarden.sim.replay.recording import (
    FIELD_VALUES,
    HANDLE_BY_INDEX,
    METRICS,
    SAMPLERS,
    Call,
    Device,
    RecordedCalls,
    read_recording,
)

_FUNCTION_NOT_FOUND = 13
_VERSION_SUFFIX = re.compile(r"(_v\d+|V)$")
_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError)
_WAIT = "nvmlEventSetWait_v2"
_REFERENCE = type(ctypes.byref(ctypes.c_int()))
# Members that the caller sets to say what it asks about.
_SELECTORS = ("sensorType", "fan", "link")


class ReplayLibrary:
    """An NVML whose functions return recorded results. Creating it raises SimError."""

    def __init__(self, folder: Path, clock: Callable[[], float] = time.monotonic) -> None:
        self._folder = folder
        self._stamp = self._file_stamp()
        calls = read_recording(folder / REPLAY_FILE).phases[0].calls
        try:
            self._recorded = RecordedCalls(calls)
        except _MALFORMED as error:
            cause = f"the recording in {folder} has a malformed call ({error!r})"
            raise SimError(f"{cause}; replay another") from error
        self._clock, self._began = clock, clock()
        self._addresses = itertools.count(0x10, 0x10)
        self._item_bytes: dict[int, bytes] = {}
        self._samples: dict[object, Device] = {}
        self._events: dict[object, deque[Any]] = {}
        # These depend on this process's own buffers, or take any mix of items.
        self._special: dict[str, Callable[..., int | None]] = {
            **dict.fromkeys(("nvmlInitWithFlags", "nvmlInit_v2", "nvmlShutdown"), lambda *_: None),
            **dict.fromkeys(("nvmlGpmSampleAlloc", "nvmlEventSetCreate"), self._allocate),
            **dict.fromkeys(("nvmlGpmSampleFree", "nvmlEventSetFree"), self._free),
            **{name: functools.partial(self._take_sample, name) for name in SAMPLERS},
            METRICS: self._get_metrics,
            FIELD_VALUES: self._get_field_values,
            "nvmlDeviceRegisterEvents": self._register_events,
            _WAIT: self._wait_for_event,
        }

    def __getattr__(self, name: str) -> Callable[..., int]:
        if not name.startswith("nvml") or self._is_missing(name):
            raise AttributeError(name)
        function = self._special.get(name) or functools.partial(self._answer, name)

        def call(*args: Any) -> int:
            try:
                self._require_current()
                return int(function(*args) or Code.SUCCESS)
            except NvmlError as error:
                return error.code.value
            except _MALFORMED:
                return Code.UNKNOWN.value

        return call

    def _is_missing(self, name: str) -> bool:
        recorded = self._recorded.by_function
        if name in recorded:
            return recorded[name][-1].code == _FUNCTION_NOT_FOUND
        if name in self._special:
            return False
        # As from an old driver, this sends the caller to the version that was recorded.
        base = _VERSION_SUFFIX.sub("", name)
        return name == "nvmlErrorString" or base in (_VERSION_SUFFIX.sub("", e) for e in recorded)

    def _file_stamp(self) -> object:
        try:
            status = (self._folder / REPLAY_FILE).stat()
        except OSError:
            return None
        return (status.st_ino, status.st_mtime_ns, holds_replay(self._folder))

    def _require_current(self) -> None:
        """Fail as after a reload of the driver if the folder now holds something else."""
        require(self._file_stamp() == self._stamp, Code.UNINITIALIZED)

    def _code_of(self, call: Call) -> int:
        return self._hang() if call.code is None else call.code

    def _hang(self) -> NoReturn:
        while True:
            self._require_current()
            time.sleep(0.05)

    def _answer(self, name: str, *args: Any) -> int:
        """Replay a getter. By-value arguments pick the recorded call, which fills the others."""
        outputs = {i: out for i, each in enumerate(args) if (out := output_of(each)) is not None}
        inputs = {
            position: input_of(each)
            for position, each in enumerate(args)
            if position not in outputs and each is not None
            if not is_text(outputs.get(position - 1))  # a buffer's length
        }
        if name == "nvmlDeviceGetProcessUtilization":
            del inputs[3]  # a time of day
        call = self._choose(name, inputs, outputs)
        if code := self._code_of(call):
            return code
        for position, output in outputs.items():
            if is_text(output):
                fits = len(call.arguments[position].encode()) < len(output)
                require(fits, Code.INSUFFICIENT_SIZE)
            write(output, call.arguments[position])
        return _check_room(name, args, outputs)

    def _choose(self, name: str, inputs: dict[int, object], outputs: dict[int, Any]) -> Call:
        calls = self._recorded.matching(name, inputs)
        if not calls and name == HANDLE_BY_INDEX:
            count = self._recorded.by_function["nvmlDeviceGetCount_v2"][-1].arguments[0]
            require(inputs[0] in range(count), Code.INVALID_ARGUMENT)
            self._hang()  # a bundle leaves out the GPUs that hang
        is_slot = name == "nvmlDeviceGetMigDeviceHandleByIndex"
        require(calls, Code.NOT_FOUND if is_slot else Code.NOT_SUPPORTED)
        otherwise = Code.NOT_SUPPORTED
        structs = {position: each for position, each in outputs.items() if members_of(each)}
        # The call that only asked for a list's length is followed by the one that got the list.
        for call in sorted(calls, key=lambda each: each.code == Code.INSUFFICIENT_SIZE):
            if call.code is None:
                return call
            pairs = [(each, call.arguments[position]) for position, each in structs.items()]
            if all(selects_the_same(*pair) for pair in pairs):
                # A member that was not recorded would read as a made-up zero.
                if all(members_of(struct) <= recorded.keys() for struct, recorded in pairs):
                    return call
                otherwise = Code.ARGUMENT_VERSION_MISMATCH
        raise NvmlError(otherwise)

    def _get_field_values(self, handle: Any, count: Any, values: Any) -> int:
        device = str(input_of(handle))
        calls = self._recorded.matching(FIELD_VALUES, {0: device})
        require(calls)
        if code := self._code_of(calls[0]):
            return code
        for item in output_of(values)[: input_of(count)]:
            key = (device, item.fieldId, item.scopeId)
            self._write_item(item, self._recorded.field_values.get(key))
            if rate := self._recorded.rates.get(key):
                item.value.ullVal += round(rate * (self._clock() - self._began))
        return Code.SUCCESS

    def _write_item(self, item: Any, recorded: dict[str, Any] | None) -> None:
        """Write one item of a batch. Its bytes are cached, since a cycle asks for thousands."""
        if recorded is None:
            item.nvmlReturn = Code.NOT_SUPPORTED
        elif known := self._item_bytes.get(id(recorded)):
            ctypes.memmove(ctypes.addressof(item), known, min(len(known), ctypes.sizeof(item)))
        else:
            write(item, recorded)
            self._item_bytes[id(recorded)] = bytes(item)

    def _allocate(self, out: Any) -> None:
        write(output_of(out), hex(next(self._addresses)))

    def _free(self, pointer: Any) -> None:
        self._samples.pop(input_of(pointer), None)
        self._events.pop(input_of(pointer), None)

    def _take_sample(self, name: str, *args: Any) -> int:
        *device, sample = map(input_of, args)
        calls = self._recorded.matching(name, dict(enumerate(device)))
        require(calls)
        self._samples[sample] = tuple(device)
        return self._code_of(calls[0])

    def _get_metrics(self, reference: Any) -> int:
        request = output_of(reference)
        older, newer = (self._samples.get(input_of(e)) for e in (request.sample1, request.sample2))
        if newer is None or older != newer:
            return Code.INVALID_ARGUMENT
        code = self._recorded.metrics_codes.get(newer, Code.NOT_SUPPORTED)
        has_values = any(device == newer for device, _ in self._recorded.metrics)
        # An invalid argument among successes was about one unknown metric.
        if code and not (code == Code.INVALID_ARGUMENT and has_values):
            return code
        for item in request.metrics[: request.numMetrics]:
            self._write_item(item, self._recorded.metrics.get((newer, item.metricId)))
        return Code.SUCCESS

    def _register_events(self, handle: Any, _types: Any, events: Any) -> int:
        device = input_of(handle)
        calls = self._recorded.matching("nvmlDeviceRegisterEvents", {0: device})
        if code := self._code_of(calls[0]) if calls else 0:
            return code
        waits = self._recorded.by_function.get(_WAIT, ())
        recorded = (each.arguments[1] for each in waits if each.code == 0)
        queue = self._events.setdefault(input_of(events), deque())
        queue.extend(each for each in recorded if each["device"] == device)
        return Code.SUCCESS

    def _wait_for_event(self, events: Any, out: Any, milliseconds: Any) -> int:
        if queue := self._events.get(input_of(events)):
            write(output_of(out), queue.popleft())
            return Code.SUCCESS
        time.sleep(milliseconds.value / 1000)
        return Code.TIMEOUT


def _check_room(name: str, args: tuple[Any, ...], outputs: dict[int, Any]) -> int:
    """Return INSUFFICIENT_SIZE if the count just written exceeds the caller's array."""
    counts = [each.value for each in outputs.values() if isinstance(each, ctypes.c_uint)]
    rooms = [len(e) for e in outputs.values() if isinstance(e, ctypes.Array) and not is_text(e)]
    # For placements, a null pointer is the way to ask for the count.
    if any(each is None for each in args) and "Placements" not in name:
        rooms.append(0)
    return Code.INSUFFICIENT_SIZE if counts and rooms and counts[0] > min(rooms) else Code.SUCCESS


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
