"""The worker's entry point. Its arguments are the channel's descriptor and the agent's pid."""

import ctypes
import os
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, NoReturn

import msgspec
import pynvml
from msgspec.structs import replace

from gpuwarden.base import gc_tuning
from gpuwarden.driver.protocol import LENGTH, RECORD_VARIABLE, Command, WorkerConfig, frame
from gpuwarden.driver.worker.collector import Collector
from gpuwarden.driver.worker.errors import DriverGoneError, explain_outage
from gpuwarden.model.operations import Answer, Operation
from gpuwarden.model.sample import Outage

if TYPE_CHECKING:
    from gpuwarden.driver.worker.recorder import CallSink

_PR_SET_PDEATHSIG = 1


def main(descriptor: int, agent_pid: int) -> None:
    # The kernel's kill reaches us even when every thread is stuck or stopped.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != agent_pid:
        return
    channel = socket.socket(fileno=descriptor)
    inbound = channel.makefile("rb")
    plan: WorkerConfig = _receive(inbound, WorkerConfig)
    try:
        if plan.dcgm:
            _read_dcgm(plan, inbound, channel)
        if plan.for_transcript:
            from gpuwarden.driver.worker.call_trace import CallsByThread, transcribe

            calls = CallsByThread()
            channel.sendall(frame(transcribe(_start_nvml(plan, calls), plan, calls)))
            return
        log = None
        if folder := os.environ.get(RECORD_VARIABLE):
            from gpuwarden.driver.worker.recorder import CallLog

            log, plan = CallLog(Path(folder)), replace(plan, with_processes=True)
        indexes = _start_nvml(plan, log)
        if plan.for_surgery:
            _operate(inbound, channel)
        gc_tuning.tune_gc()
        collector = Collector(indexes, plan, lambda message: channel.sendall(frame(message)))
        _start_obeying(inbound, collector.submit)
        collector.run()
    except DriverGoneError as error:
        channel.sendall(frame(Outage(str(error))))


def _read_dcgm(plan: WorkerConfig, inbound: BinaryIO, channel: socket.socket) -> NoReturn:
    from gpuwarden.driver.worker.dcgm.collector import DcgmCollector
    from gpuwarden.driver.worker.dcgm.engine import Engine, load_library

    assert plan.dcgm
    if plan.simulation:
        from gpuwarden.sim.dcgm import Library

    library = Library(Path(plan.simulation)) if plan.simulation else load_library()
    engine = Engine(library, plan.dcgm.engine)
    collector = DcgmCollector(engine, plan, lambda message: channel.sendall(frame(message)))
    _start_obeying(inbound, collector.submit)
    collector.run()


def _start_nvml(plan: WorkerConfig, sink: "CallSink | None") -> list[int]:
    """Returns the indexes to read. With a sink, calls are recorded and none can change a GPU."""
    if plan.simulation:
        pynvml.nvmlLib = _simulated_library(Path(plan.simulation))
    try:
        if sink:
            from gpuwarden.driver.worker.recorder import record_calls

            record_calls(sink)
        pynvml.nvmlInit()
        count: int = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        if plan.simulation:
            raise DriverGoneError(
                f"no simulated driver is loaded in {plan.simulation}; "
                "run 'gpuwarden sim new' or 'gpuwarden sim driver load'"
            ) from error
        raise DriverGoneError(explain_outage(error)) from error
    if count == 0:
        raise DriverGoneError("NVML sees no GPU; in a container, set NVIDIA_VISIBLE_DEVICES=all")
    return [each for each in range(count) if each not in plan.skipped_indexes]


def _simulated_library(folder: Path) -> object:
    from gpuwarden.sim import SimError, holds_replay

    if not holds_replay(folder):
        from gpuwarden.sim.nvml import Library

        return Library(folder)
    from gpuwarden.sim.replay.library import ReplayLibrary

    try:
        return ReplayLibrary(folder)
    except SimError as error:
        raise DriverGoneError(str(error)) from error


def _receive(inbound: BinaryIO, expected: Any) -> Any:
    header = inbound.read(LENGTH.size)
    if len(header) < LENGTH.size:
        _exit(0)
    return msgspec.msgpack.decode(inbound.read(LENGTH.unpack(header)[0]), type=expected)


def _operate(inbound: BinaryIO, channel: socket.socket) -> NoReturn:
    from gpuwarden.driver.worker.changes import perform

    channel.sendall(frame(Answer()))
    while True:
        channel.sendall(frame(perform(_receive(inbound, Operation))))


def _start_obeying(inbound: BinaryIO, submit: Callable[[Command], None]) -> None:
    try:
        threading.Thread(target=_read_commands, args=(inbound, submit), daemon=True).start()
    except RuntimeError as error:
        raise DriverGoneError(
            "no thread could be started; raise the limit on the agent's tasks"
        ) from error


def _read_commands(inbound: BinaryIO, submit: Callable[[Command], None]) -> None:
    while True:
        submit(_receive(inbound, Command))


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
