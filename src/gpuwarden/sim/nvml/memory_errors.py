"""The calls that count a GPU's memory errors and retired pages."""

from typing import Any

from gpuwarden.sim import readings
from gpuwarden.sim.nvml.abi import Code, number, put, require, target
from gpuwarden.sim.nvml.session import Session

_CORRECTED, _UNCORRECTED = 0, 1
_DRAM, _SRAM = 2, 7


def nvmlDeviceGetMemoryErrorCounter(
    session: Session, handle: Any, error_type: Any, counter_type: Any, location: Any, out: Any
) -> None:
    gpu, now = session.gpu_and_time(session.gpu(handle))
    require(gpu.model.ecc)
    is_aggregate = bool(number(counter_type))
    counts = {
        (_CORRECTED, _DRAM): readings.corrected_errors(gpu, now, is_aggregate=is_aggregate),
        (_UNCORRECTED, _SRAM): is_aggregate * readings.sram_errors(gpu),
    }
    put(out, counts.get((number(error_type), number(location)), 0))


def nvmlDeviceGetRetiredPages(
    session: Session, handle: Any, cause: Any, count: Any, pages: Any
) -> None:
    gpu, room = session.gpu(handle), number(target(count))
    require(gpu.model.retires_pages)
    retired = gpu.amount("retired-pages-uncorrectable" if number(cause) else "retired-pages")
    put(count, retired)
    require(retired <= room, Code.INSUFFICIENT_SIZE)
    for position in range(retired):
        pages[position] = (number(cause) + 1) << 20 | position
