"""The worker's entry point. Its arguments are the channel's descriptor and the agent's pid.

The code for DCGM, changes, recording and the simulation is imported late, to keep workers small.
"""

import contextlib
import ctypes
import os
import signal
import socket
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import msgspec
import pynvml
from msgspec.structs import replace

from gpuwarden.base import gc_tuning, malloc_tuning
from gpuwarden.driver import protocol
from gpuwarden.driver.protocol import LENGTH, frame
from gpuwarden.driver.worker.any_event import AnyEvent
from gpuwarden.driver.worker.collector import Collector, GpuTask, ListeningGpuTask
from gpuwarden.driver.worker.errors import DriverGoneError, explain_outage
from gpuwarden.driver.worker.library import install_library
from gpuwarden.driver.worker.thread_pool import try_thread
from gpuwarden.model.operations import Answer, Operation

if TYPE_CHECKING:
    from gpuwarden.driver.worker.recorder import CallSink

_PR_SET_PDEATHSIG = 1
_NO_THREAD = "no thread could be started; raise the limit on the agent's tasks"
_NO_GPU = "NVML sees no GPU; in a container, set NVIDIA_VISIBLE_DEVICES=all"


class Worker:
    """Runs one kind of worker, on NVIDIA's libraries or on the simulated machine in a folder."""

    def __init__(self, descriptor: int) -> None:
        self._channel = socket.socket(fileno=descriptor)
        self._inbound = self._channel.makefile("rb")
        start: protocol.Start = self._receive(protocol.Start)
        self._config = start.config
        self._simulation = Path(start.simulation) if start.simulation else None

    def run(self) -> None:
        try:
            match config := self._config:
                case protocol.NvmlConfig():
                    collector = self._collector(config.reading, frozenset(), ListeningGpuTask)
                    collector.configure(config)
                    self.serve(collector)
                case protocol.ProbeConfig():
                    self.serve(self._collector(config.reading, config.skipped_indexes, GpuTask))
                case (
                    protocol.DcgmConfig() | protocol.DcgmProfilerConfig() | protocol.SwitchConfig()
                ):
                    self._read_dcgm(config)
                case protocol.TraceConfig():
                    from gpuwarden.driver.worker import recorder

                    calls = recorder.CallsByThread()
                    indexes = self._start_nvml(calls, config.skipped_indexes)
                    self._send(recorder.trace_calls(indexes, config.reading, calls))
                case protocol.ChangeConfig():
                    self._change_gpus()
                case protocol.LibraryCheckConfig():
                    with self._starting_nvml():
                        pynvml.nvmlInitWithFlags(pynvml.NVML_INIT_FLAG_NO_ATTACH)
                    self._send(Answer())
        except DriverGoneError as error:
            self._send(error.outage)

    def serve(self, collector: Any) -> None:
        """Run a collector's loop, and pass it the agent's commands from another thread."""

        def read_commands() -> None:
            while True:
                collector.inbox.put(self._receive(protocol.Command))

        if not try_thread(read_commands):
            raise DriverGoneError(_NO_THREAD)
        collector.run()

    def _collector(
        self, reading: protocol.ReadConfig, skipped: frozenset[int], new_task: type[GpuTask]
    ) -> Collector:
        if call_log := _open_call_log():
            reading = replace(reading, with_processes=True)
        indexes = self._start_nvml(call_log, skipped)
        gc_tuning.tune_gc()
        # In a recording, each event must appear once.
        any_event = AnyEvent() if len(indexes) > 1 and not call_log else None
        return Collector(indexes, reading, self._send, new_task, any_event)

    def _read_dcgm(
        self, config: protocol.DcgmConfig | protocol.DcgmProfilerConfig | protocol.SwitchConfig
    ) -> None:
        from gpuwarden.driver.worker.dcgm.collector import DcgmCollector, DcgmProfiler
        from gpuwarden.driver.worker.dcgm.engine import Engine, load_library

        if self._simulation:
            from gpuwarden.sim.dcgm import Library

        library = Library(self._simulation) if self._simulation else load_library()
        engine = Engine(library, config.engine)
        if isinstance(config, protocol.SwitchConfig):
            from gpuwarden.driver.worker.dcgm.switches import SwitchCollector

            self.serve(SwitchCollector(engine, config, self._send))
        else:
            kind = DcgmCollector if isinstance(config, protocol.DcgmConfig) else DcgmProfiler
            self.serve(kind(engine, config, self._send))

    def _change_gpus(self) -> NoReturn:
        from gpuwarden.driver.worker.changes import perform

        self._start_nvml(_open_call_log(), frozenset())
        self._send(Answer())
        while True:
            self._send(perform(self._receive(Operation)))

    def _start_nvml(self, sink: "CallSink | None", skipped: frozenset[int]) -> list[int]:
        """Start NVML and return the indexes to read. With a sink, no call can change a GPU."""
        with self._starting_nvml():
            if sink:
                sink.attach()
            pynvml.nvmlInit()
            count: int = pynvml.nvmlDeviceGetCount()
        if count == 0:
            error = DriverGoneError(_NO_GPU)
            error.outage = replace(error.outage, lists_no_gpu=True)
            raise error
        return [each for each in range(count) if each not in skipped]

    @contextlib.contextmanager
    def _starting_nvml(self) -> Iterator[None]:
        if self._simulation:
            install_library(_simulated_nvml(self._simulation))
        try:
            yield
        except pynvml.NVMLError as error:
            if self._simulation and error.value != pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH:
                raise DriverGoneError(
                    f"no simulated driver is loaded in {self._simulation}; "
                    "run 'gpuwarden sim new' or 'gpuwarden sim driver load'"
                ) from error
            raise DriverGoneError(explain_outage(error), error.value) from error

    def _send(self, message: msgspec.Struct) -> None:
        self._channel.sendall(frame(message))

    def _receive(self, expected: Any) -> Any:
        header = self._inbound.read(LENGTH.size)
        if len(header) < LENGTH.size:  # the agent has gone
            os._exit(0)
        return msgspec.msgpack.decode(self._inbound.read(LENGTH.unpack(header)[0]), type=expected)


def _simulated_nvml(folder: Path) -> object:
    from gpuwarden.sim import SimError, holds_replay

    if not holds_replay(folder):
        from gpuwarden.sim.nvml import Library

        return Library(folder)
    from gpuwarden.sim.replay.library import ReplayLibrary

    try:
        return ReplayLibrary(folder)
    except SimError as error:
        raise DriverGoneError(str(error)) from error


def _open_call_log() -> "CallSink | None":
    if not (folder := os.environ.get(protocol.RECORD_VARIABLE)):
        return None
    from gpuwarden.driver.worker.recorder import CallLog

    return CallLog(Path(folder))


if __name__ == "__main__":
    try:
        # The kernel's kill works even when every thread is stuck or stopped.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        malloc_tuning.use_one_arena()
        if os.getppid() == int(sys.argv[2]):
            Worker(int(sys.argv[1])).run()
    except Exception:
        traceback.print_exc()
        os._exit(1)
    # Neither nvmlShutdown nor exit handlers: a stuck thread could block both.
    os._exit(0)
