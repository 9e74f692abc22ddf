"""Reads every field twice, and writes down each call to the library with its answer."""

import contextlib
import threading
import time
from collections import defaultdict
from collections.abc import Sequence

from gpuwarden.driver.protocol import READ_DEADLINE, ReadConfig
from gpuwarden.driver.worker.errors import DriverGoneError
from gpuwarden.driver.worker.gpu import GpuReader
from gpuwarden.driver.worker.recorder import CallTiming
from gpuwarden.driver.worker.xids import XidBuffer
from gpuwarden.model.sample import CallTrace, NvmlCall

_OTHER = "other"


class CallsByThread:
    """Keeps calls in memory. Each thread has its own list, whose last call may be unfinished."""

    def __init__(self) -> None:
        self._calls: dict[threading.Thread, list[NvmlCall]] = defaultdict(list)

    def started(self, function: str) -> None:
        self._calls[threading.current_thread()].append(NvmlCall(function, (), None))

    def finished(self, call: NvmlCall, timing: CallTiming) -> None:
        self._calls[threading.current_thread()][-1] = call

    def by_name(self, readers: Sequence[threading.Thread]) -> dict[str, list[NvmlCall]]:
        """The calls of each reader under its name, and the rest under "other"."""
        named: dict[str, list[NvmlCall]] = {_OTHER: [], **{each.name: [] for each in readers}}
        for thread, calls in self._calls.copy().items():
            named[thread.name if thread in readers else _OTHER] += calls
        return named


def trace_calls(indexes: Sequence[int], config: ReadConfig, calls: CallsByThread) -> CallTrace:
    """`calls` is the sink of the Recorder that lies beneath pynvml."""

    def read(index: int) -> None:
        reader = GpuReader(index, config, XidBuffer())
        reader.with_processes = True
        with contextlib.suppress(DriverGoneError):
            reader.read()
            time.sleep(config.interval)
            reader.read()

    threads = [threading.Thread(None, read, f"GPU {e}", (e,), daemon=True) for e in indexes]
    deadline = time.monotonic() + config.interval + 2 * READ_DEADLINE
    for thread in threads:
        with contextlib.suppress(RuntimeError):  # without a thread, that GPU has no calls
            thread.start()
    for thread in filter(threading.Thread.is_alive, threads):
        thread.join(max(0.0, deadline - time.monotonic()))
    return CallTrace(calls.by_name(threads))
