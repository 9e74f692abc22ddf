"""The batch call, which succeeds as a whole and reports errors for each item."""

import time
from typing import Any

from gpuwarden.sim import links, readings
from gpuwarden.sim.nvml.abi import Code, NvmlError, number, require, target
from gpuwarden.sim.nvml.session import Session
from gpuwarden.sim.state import Gpu, State

_UNSIGNED_INT, _UNSIGNED_LONG_LONG = 1, 3
_WIDE = {3, 4, 5, 6, 83, *range(74, 82), 138, 139, *range(160, 164), *range(201, 272)}
_ALL_LINKS = 0xFFFFFFFF
_HIGHEST_ID = 288
# KiB that one link sends and receives in a second of full load.
_LINK_RATES = {138: 1_000_000, 139: 500_000}
_OF_NVLINK_5 = {*range(201, 205), *range(206, 213), 219, 221, *range(235, 251)}
_SLOWDOWNS = {74: "power-cap", 75: "sw-thermal", 269: "sw-thermal"}
_SLOWDOWNS |= {270: "hw-thermal", 271: "power-brake"}


def nvmlDeviceGetFieldValues(session: Session, handle: Any, count: Any, values: Any) -> None:
    gpu, now = session.gpu_and_time(session.gpu(handle))
    state = session.state
    for item in target(values)[: number(count)]:
        # What a failed item holds is undefined, and so are the spare bytes of a narrow one.
        item.value.ullVal = 0x5A5A5A5A_00000007
        item.timestamp = int(time.time() * 1e6)
        item.valueType = _UNSIGNED_LONG_LONG if item.fieldId in _WIDE else _UNSIGNED_INT
        try:
            value = _value(state, gpu, item.fieldId, item.scopeId, now)
        except NvmlError as error:
            item.nvmlReturn = error.code
        else:
            item.nvmlReturn = Code.SUCCESS
            setattr(item.value, "ullVal" if item.fieldId in _WIDE else "uiVal", round(value))


def _value(state: State, gpu: Gpu, field: int, scope: int, now: float) -> float:
    model = gpu.model
    require(0 < field <= _HIGHEST_ID, Code.INVALID_ARGUMENT)
    require(not model.guest)
    fifth_generation = model.capability >= (10, 0)
    match field:
        case 1 | 2:  # ECC mode
            require(model.ecc)
            return 1
        case 3 | 5:
            require(model.ecc)
            return readings.corrected_errors(gpu, now, is_aggregate=field == 5)
        case 4 | 6:
            require(model.ecc)
            return gpu.uncorrectable_errors + (field == 6) * readings.sram_errors(gpu)
        case 29 | 30:
            require(model.retires_pages)
            return gpu.amount("retired-pages" if field == 29 else "retired-pages-uncorrectable")
        case 31:
            require(model.retires_pages)
            return gpu.remap_pending
        case 142 | 143 | 144 | 145:
            require(model.remaps_rows and not gpu.instances)
            rows = {143: gpu.amount("remaps"), 144: gpu.remap_pending, 145: gpu.remap_failed}
            return rows.get(field, 0)
        case 230:
            return gpu.recovery_action
        case 82:
            require(model.hbm)
            return gpu.celsius + 6
        case 83:
            return gpu.joules_at(now) * 1000
        case 186:
            return gpu.watts * 1000
        case 138 | 139:
            return _links(gpu, scope) * _LINK_RATES[field] * gpu.busy_at(gpu, now)
        case 38 | 45 | 52 | 59 | 160:  # NVLink errors, in all
            require(model.nvlinks and not fifth_generation)
            counter = {52: 0, 59: 1, 38: 2, 45: 3, 160: 4}[field]
            return sum(links.errors(gpu, link, counter) for link in range(model.nvlinks))
        case 161 | 162 | 163:  # NVLink errors, by link: the last one has had a few
            require(_links(gpu, scope) == 1 and not fifth_generation)
            return 3 if scope == model.nvlinks - 1 else 0
        case 213 | 214 | 215:  # recoveries: successful, failed, all
            require(_links(gpu, scope) and fifth_generation)
            chosen = range(model.nvlinks) if scope == _ALL_LINKS else [scope]
            counts = [links.recoveries(gpu, link) for link in chosen]
            return sum(sum(each) if field == 215 else each[field - 213] for each in counts)
        case _ if field in _OF_NVLINK_5:
            require(_links(gpu, scope) and fifth_generation)
        case 220 | 222:
            require(_links(gpu, scope) and fifth_generation)
            mantissa, exponent = readings.bit_error_ratio(gpu)
            return mantissa << 8 | exponent
        case 91:  # the links that it has, up or not
            return _links(gpu, _ALL_LINKS)
        case 147:  # the links that reach a switch
            require(model.nvlinks)
            return links.has_switch(state, gpu) * links.active(state, gpu)
        case 165:
            require(_links(gpu, scope) == 1, Code.INVALID_ARGUMENT)
            return scope < links.active(state, gpu)
        case 94:
            return readings.pcie_replays(gpu, now)
        case _ if field in _SLOWDOWNS:
            return readings.slowdown_nanoseconds(gpu, _SLOWDOWNS[field], now)
        case _:  # other slowdown times and PCIe errors
            require(field in (*range(76, 82), 173))
    return 0


def _links(gpu: Gpu, scope: int) -> int:
    require(gpu.model.nvlinks)
    require(scope == _ALL_LINKS or scope < gpu.model.nvlinks, Code.INVALID_ARGUMENT)
    return gpu.model.nvlinks if scope == _ALL_LINKS else 1
