"""The worker's entry point. Its arguments are the channel's descriptor and the agent's pid.

Each kind of worker imports its own code only when it starts, to keep the others small.
"""

import ctypes
import os
import signal
import socket
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import msgspec
import pynvml

from gpuwarden.base import gc_tuning
from gpuwarden.driver import protocol
from gpuwarden.driver.protocol import LENGTH, RECORD_VARIABLE, Command, frame
from gpuwarden.driver.worker.collector import Collector
from gpuwarden.driver.worker.errors import DriverGoneError, explain_outage
from gpuwarden.driver.worker.library import install_library
from gpuwarden.driver.worker.thread_pool import try_thread
from gpuwarden.model.operations import Answer, Operation
from gpuwarden.model.sample import Outage

if TYPE_CHECKING:
    from gpuwarden.driver.worker.recorder import CallSink

_PR_SET_PDEATHSIG = 1


class Channel:
    """The worker's end of its connection to the agent."""

    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._inbound = self._socket.makefile("rb")

    def send(self, message: msgspec.Struct) -> None:
        self._socket.sendall(frame(message))

    def receive(self, expected: Any) -> Any:
        """Wait for a message of that type. Ends the process if the agent has gone."""
        header = self._inbound.read(LENGTH.size)
        if len(header) < LENGTH.size:
            _exit(0)
        return msgspec.msgpack.decode(self._inbound.read(LENGTH.unpack(header)[0]), type=expected)


class _RealLibraries:
    def load_dcgm(self) -> Any:
        from gpuwarden.driver.worker.dcgm.engine import load_library

        return load_library()

    def install_nvml(self) -> None:
        """Do nothing, since pynvml loads the real library itself."""

    def explain(self, error: pynvml.NVMLError) -> str:
        return explain_outage(error)


class _SimulatedLibraries:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def load_dcgm(self) -> Any:
        from gpuwarden.sim.dcgm import Library

        return Library(self._folder)

    def install_nvml(self) -> None:
        from gpuwarden.sim import SimError, holds_replay

        if not holds_replay(self._folder):
            from gpuwarden.sim.nvml import Library

            install_library(Library(self._folder))
            return
        from gpuwarden.sim.replay.library import ReplayLibrary

        try:
            install_library(ReplayLibrary(self._folder))
        except SimError as error:
            raise DriverGoneError(str(error)) from error

    def explain(self, error: pynvml.NVMLError) -> str:
        return (
            f"no simulated driver is loaded in {self._folder}; "
            "run 'gpuwarden sim new' or 'gpuwarden sim driver load'"
        )


_Libraries = _RealLibraries | _SimulatedLibraries


def main(descriptor: int, agent_pid: int) -> None:
    """Run the kind of worker that the agent's first message asks for."""
    # The kernel's kill works even when every thread is stuck or stopped.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != agent_pid:
        return
    channel = Channel(descriptor)
    start: protocol.Start = channel.receive(protocol.Start)
    libraries = (
        _SimulatedLibraries(Path(start.simulation)) if start.simulation else _RealLibraries()
    )
    try:
        match start.config:
            case protocol.NvmlConfig() | protocol.ProbeConfig():
                _read_nvml(start.config, libraries, channel)
            case protocol.DcgmConfig() | protocol.DcgmProfilerConfig():
                _read_dcgm(start.config, libraries, channel)
            case protocol.TraceConfig():
                _send_trace(start.config, libraries, channel)
            case protocol.ChangeConfig():
                _change_gpus(libraries, channel)
    except DriverGoneError as error:
        channel.send(Outage(str(error)))


def _read_nvml(
    config: protocol.NvmlConfig | protocol.ProbeConfig, libraries: _Libraries, channel: Channel
) -> NoReturn:
    call_log = _call_log()
    is_probe = isinstance(config, protocol.ProbeConfig)
    skipped = config.skipped_indexes if isinstance(config, protocol.ProbeConfig) else frozenset()
    indexes = _start_nvml(libraries, call_log, skipped)
    gc_tuning.tune_gc()
    collector = Collector(indexes, config.reading, channel.send, with_events=not is_probe)
    if call_log or (isinstance(config, protocol.NvmlConfig) and config.with_processes):
        collector.list_processes()
    _forward_commands(channel, collector.submit)
    collector.run()


def _read_dcgm(
    config: protocol.DcgmConfig | protocol.DcgmProfilerConfig,
    libraries: _Libraries,
    channel: Channel,
) -> NoReturn:
    from gpuwarden.driver.worker.dcgm.collector import DcgmCollector, DcgmProfiler
    from gpuwarden.driver.worker.dcgm.engine import Engine

    engine = Engine(libraries.load_dcgm(), config.engine)
    if isinstance(config, protocol.DcgmConfig):
        collector = DcgmCollector(engine, config, channel.send)
    else:
        collector = DcgmProfiler(engine, config, channel.send)
    _forward_commands(channel, collector.submit)
    collector.run()


def _send_trace(config: protocol.TraceConfig, libraries: _Libraries, channel: Channel) -> None:
    from gpuwarden.driver.worker.recorder import CallsByThread, trace_calls

    calls = CallsByThread()
    indexes = _start_nvml(libraries, calls, config.skipped_indexes)
    channel.send(trace_calls(indexes, config.reading, calls))


def _change_gpus(libraries: _Libraries, channel: Channel) -> NoReturn:
    from gpuwarden.driver.worker.changes import perform

    _start_nvml(libraries, _call_log())
    channel.send(Answer())
    while True:
        channel.send(perform(channel.receive(Operation)))


def _call_log() -> "CallSink | None":
    if not (folder := os.environ.get(RECORD_VARIABLE)):
        return None
    from gpuwarden.driver.worker.recorder import CallLog

    return CallLog(Path(folder))


def _start_nvml(
    libraries: _Libraries, sink: "CallSink | None", skipped: frozenset[int] = frozenset()
) -> list[int]:
    """Start NVML and return the indexes to read. With a sink, no call can change a GPU."""
    libraries.install_nvml()
    try:
        if sink:
            from gpuwarden.driver.worker.recorder import record_calls

            record_calls(sink)
        pynvml.nvmlInit()
        count: int = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        raise DriverGoneError(libraries.explain(error)) from error
    if count == 0:
        raise DriverGoneError("NVML sees no GPU; in a container, set NVIDIA_VISIBLE_DEVICES=all")
    return [each for each in range(count) if each not in skipped]


def _forward_commands(channel: Channel, submit: Callable[[Command], None]) -> None:
    def read_commands() -> None:
        while True:
            submit(channel.receive(Command))

    if not try_thread(read_commands):
        raise DriverGoneError("no thread could be started; raise the limit on the agent's tasks")


def _exit(status: int) -> NoReturn:
    # Neither nvmlShutdown nor exit handlers: a stuck thread could block both.
    os._exit(status)


if __name__ == "__main__":
    try:
        main(int(sys.argv[1]), int(sys.argv[2]))
    except Exception:
        traceback.print_exc()
        _exit(1)
    _exit(0)
