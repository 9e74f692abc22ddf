"""What the simulated engine reads, by field id and in DCGM's units."""

import math
import re

from gpuwarden.sim import links, readings
from gpuwarden.sim.state import Gpu, Instance, State

Value = int | float | str

BLANK_INTEGER, BLANK_DOUBLE = 0x7FFFFFFFFFFFFFF0, float(2**47)
UUID, MIG_MODE, INFOROM_VALID, XID = 54, 67, 84, 230
HOST_WIDE = (1, 2, 4, 5)
_TEXTS = {1, 2, 50, 51, 53, 54, 56, 57, 80, 81, 82, 85, 172, 571, 572}
_DOUBLES = {155, 157, *range(160, 165), 254, 1216, 1218, *range(1001, 1009), *range(1013, 1035)}

_WITHOUT_GPM = ((1002, 1003, 1004, 1006, 1007, 1008), (1005,), (1009, 1010), (1001,))
_WITH_GPM = (tuple(range(1001, 1035)), tuple(range(1040, 1084)))
_CYCLE_COUNTERS = tuple(range(1084, 1097))
# What each reads under full load.
_ACTIVITY = {1001: 1, 1002: 0.9, 1003: 0.45, 1004: 0.7, 1005: 0.6, 1006: 0.05, 1007: 0.25}
_ACTIVITY |= {1008: 0.15, 1013: 0.03, 1014: 0.65, 1015: 0.02, 1016: 0.1}
_VIDEO_ENGINES = (*range(1017, 1024), *range(1025, 1032), 1033)
_GHOST_ACTIVITY, _STUCK_ACTIVITY = 0.4, 0.549615
_POWER_SMOOTHING_SETTING = 90
_SLOWDOWNS = {240: "power-cap", 241: "sw-thermal", 1420: "power-cap", 1422: "sw-thermal"}
_SLOWDOWNS |= {1423: "hw-thermal", 1424: "power-brake"}
# The ids for links 0 to 17, of each of NVML's error counters and of the traffic.
_LINK_ERRORS = {
    2: (*range(400, 406), *range(451, 457), 406, 407, 408, 481, 482, 483),
    3: (*range(410, 416), *range(457, 463), 416, 417, 418, 484, 485, 486),
    0: (*range(420, 426), *range(463, 469), 426, 427, 428, 487, 488, 489),
    1: (*range(430, 436), *range(469, 475), 436, 437, 438, 491, 492, 493),
}
_LINK_TRAFFIC = (*range(440, 446), *range(475, 481), 446, 447, 448, 494, 495, 496)
_FABRIC_FAILED, _NVML_ERROR = 4, -8


def release_of(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)))


def is_profiled(field: int) -> bool:
    return 1000 < field < 1100


def can_profile(gpu: Gpu) -> bool:
    return gpu.kind not in ("rtx4090", "vgpu-fraction", "gb10")


def metric_groups(gpu: Gpu, release: tuple[int, ...]) -> tuple[tuple[int, ...], ...]:
    """Return the groups of profiling fields. With GPM they are the same for every GPU."""
    if not gpu.model.gpm:
        return _WITHOUT_GPM
    return (*_WITH_GPM, _CYCLE_COUNTERS) if release >= (4, 6) else _WITH_GPM


def blank(field: int, *, is_unsupported: bool = False) -> Value:
    """Return DCGM's sentinel for a field without a value."""
    if field in _TEXTS:
        return "<<<NOT_SUPPORTED>>>" if is_unsupported else "<<<NULL>>>"
    return (BLANK_DOUBLE if field in _DOUBLES else BLANK_INTEGER) + 2 * is_unsupported


def profiled(gpu: Gpu, instance: Instance | None, field: int, at: float) -> Value:
    """Return a profiling field's value at the time `at` on the machine's clock."""
    sampled = instance or gpu
    ratio = sampled.ratio
    if field not in _ACTIVITY:
        return blank(field) if instance else _board_profile(gpu, at).get(field, blank(field))
    if sampled.dcgm_fault == "stuck" and field == 1005:
        return _STUCK_ACTIVITY
    if sampled.dcgm_fault == "ghost" and not ratio:
        ratio = _GHOST_ACTIVITY
    # Real activity never repeats to the last bit.
    return _ACTIVITY[field] * ratio * (1 - 1e-9 * abs(math.sin(at * 1000)))


def _board_profile(gpu: Gpu, at: float) -> dict[int, Value]:
    count = gpu.model.nvlinks
    mebibytes = {1009: 1000, 1010: 3000, 1011: 1000 * count, 1012: 500 * count}
    for link in range(count):
        mebibytes |= {1040 + 2 * link: 1000, 1041 + 2 * link: 500}
    cycles = int(gpu.busy_at(gpu, at) * 1_980_000_000)
    return {
        **{field: int(rate * 2**20 * gpu.ratio) for field, rate in mebibytes.items()},
        **dict.fromkeys(_VIDEO_ENGINES, 0.0),
        **dict.fromkeys(_CYCLE_COUNTERS[1:], cycles),
    }


def plain(state: State, gpu: Gpu, instance: Instance | None, at: float) -> dict[int, Value]:
    """Return every field that has a value without profiling. A slice repeats its GPU's values."""
    known = _identity(state, gpu) | _operation(gpu, at) | _memory(gpu, instance, at)
    known |= _pcie(gpu, at) | _links(state, gpu)
    # NVML moved three ids and moved them back. Each engine knows one numbering.
    is_moved = (575,) <= release_of(state.driver_version) < (580, 82)
    if state.dcgm and is_moved == (release_of(state.dcgm.version) >= (4, 6)):
        known |= dict.fromkeys((1422, 1423, 1424), _POWER_SMOOTHING_SETTING)
    if instance:
        profile = gpu.profile_of(instance)
        known[50] = f"{profile.compute_slices}g.{math.ceil(profile.memory_mib / 1024)}gb"
        known[UUID] = gpu.mig_uuid(instance)
    return known


def of_link(state: State, gpu: Gpu, link: int) -> dict[int, Value]:
    """Return the fields of one link of a GPU."""
    is_up = link < links.active(state, gpu)
    rates = {1529: 1500, 1530: 1000, 1531: 500, 1532: 1000 * 2**20, 1533: 500 * 2**20}
    known: dict[int, Value] = {field: int(rate * gpu.ratio) for field, rate in rates.items()}
    known[1508] = int(is_up)
    if gpu.model.capability < (10, 0):
        counters = {1525: 2, 1526: 3, 1527: 0, 1528: 1}
        return known | {field: links.errors(gpu, link, each) for field, each in counters.items()}
    successful, failed = links.recoveries(gpu, link)
    known |= dict.fromkeys(range(580, 593), 0)
    return known | {583: successful, 584: successful, 585: failed}


def _identity(state: State, gpu: Gpu) -> dict[int, Value]:
    model = gpu.model
    return {
        1: state.driver_version,
        2: f"13.{state.driver_version}",
        4: len(state.gpus),
        5: 13010,
        50: model.name,
        51: "GeForce" if model.fan else "NVIDIA",
        52: gpu.index,
        **({53: f"{1650000000 + gpu.seed}{gpu.index:03}"} if model.ecc else {}),
        UUID: gpu.uuid,
        55: gpu.minor,
        56: "2.1",
        57: gpu.bus_id,
        58: model.pci_device << 16 | 0x10DE,
        59: 0x16C110DE,
        63: model.capability[0] << 16 | model.capability[1],
        65: {2: 1, 3: 2}.get(gpu.compute_mode, 0),
        66: int(gpu.persistence),
        MIG_MODE: int(gpu.mig),
        69: model.compute_slices if gpu.mig else 0,
        80: "7.16",
        82: "G520.0200.00.05",
        83: 0x5EED,
        INFOROM_VALID: 1,
        85: "96.00.99.00.01",
        94: int(model.gpm),
        500: 2 * model.guest,
        526: int(model.guest),
    }


def _operation(gpu: Gpu, at: float) -> dict[int, Value]:
    model, ratio = gpu.model, gpu.ratio
    celsius, max_watts = gpu.celsius, float(model.max_watts)
    known: dict[int, Value] = {100: 1980 if ratio else 345, 101: 2619, 102: 1545 if ratio else 765}
    known |= {113: 1980, 114: 2619, 115: 1545, 190: 0 if ratio else 8}
    # A GPU without the sensor reads 0.
    known |= {140: celsius + 6 if model.hbm else 0, 150: celsius}
    known |= {151: 95, 152: 87, 158: 89, 159: 92}
    known |= {155: float(gpu.watts), 156: round(gpu.joules_at(at) * 1000), 157: float(gpu.watts)}
    limit = gpu.power_limit / 1000 if gpu.power_limit else max_watts
    known |= {160: limit, 161: max_watts // 2, 162: max_watts, 163: max_watts, 164: limit}
    known |= dict.fromkeys((*range(240, 248), *range(1420, 1425)), 0)
    known[112] = readings.clock_event_reasons(gpu)
    known |= {id_: readings.slowdown_nanoseconds(gpu, why, at) for id_, why in _SLOWDOWNS.items()}
    if model.capability >= (8, 9):
        known[153] = 87 - celsius
    if model.fan:
        known[191] = round(30 + 50 * ratio)
    if not gpu.mig:
        known |= {203: round(100 * ratio), 204: round(60 * ratio), 206: 0, 207: 0}
    return known


def _memory(gpu: Gpu, instance: Instance | None, at: float) -> dict[int, Value]:
    model = gpu.model
    total = gpu.profile_of(instance).memory_mib if instance else model.memory_mib
    reserved, used = 0 if instance else 479, (instance or gpu).memory // 2**20
    known: dict[int, Value] = {1523: gpu.recovery_action}
    if total:
        known |= {90: total, 92: 1, 93: total - 1, 250: total, 252: used, 253: reserved}
        known |= {251: total - reserved - used, 254: used / (total - reserved)}
    if not model.ecc:
        return known
    worn = readings.sram_errors(gpu)
    known |= {300: 1, 301: 1, 311: gpu.uncorrectable_errors, 313: gpu.uncorrectable_errors + worn}
    known |= dict.fromkeys(range(314, 345), 0) | {345: worn}
    known |= dict.fromkeys((310, 318), readings.corrected_errors(gpu, at, is_aggregate=False))
    known |= dict.fromkeys((312, 328), readings.corrected_errors(gpu, at, is_aggregate=True))
    if model.retires_pages:
        known |= {390: gpu.amount("retired-pages"), 391: gpu.amount("retired-pages-uncorrectable")}
        return known | {392: int(gpu.remap_pending)}
    known |= {346: gpu.amount("sram"), 1507: gpu.amount("unrepairable")}
    known |= {385: 2556, 386: 4, 387: 0, 388: 0, 389: 0}
    rows = {393: gpu.amount("remaps"), 394: 0}
    rows |= {395: int(gpu.remap_failed), 396: int(gpu.remap_pending)}
    return known if gpu.instances else known | rows


def _pcie(gpu: Gpu, at: float) -> dict[int, Value]:
    return {
        202: readings.pcie_replays(gpu, at),
        235: readings.max_pcie_generation(gpu),
        236: 16,
        237: readings.pcie_generation(gpu),
        238: readings.pcie_width(gpu),
        1501: 0,
    }


def _links(state: State, gpu: Gpu) -> dict[int, Value]:
    model, count = gpu.model, gpu.model.nvlinks
    # Without a fabric, the engine passes on the zeros of NVML's struct.
    known: dict[int, Value] = {170: 0, 172: "00000000-0000-0000-0000-000000000000"}
    known |= {173: 0, 174: 0, 175: 0}
    if not count:
        return known
    if fabric := links.fabric(state, gpu):
        known |= {170: _FABRIC_FAILED if fabric.status else fabric.state}
        known |= {172: "00010203-0405-0607-0809-0a0b0c0d0e0f"}
        known |= {173: 7, 174: fabric.mask, 175: fabric.summary}
        if fabric.is_complete:
            known[171] = _NVML_ERROR if fabric.status else 0
    rates = {449: 1500 * count, 843: 1000 * count, 897: 500 * count}
    for link in range(count):
        rates |= {_LINK_TRAFFIC[link]: 1500, 825 + link: 1000, 879 + link: 500}
    known |= {field: int(rate * gpu.ratio) for field, rate in rates.items()}
    if model.capability >= (10, 0):
        counts = dict.fromkeys((*range(1200, 1215), 1219, *range(1404, 1420)), 0)
        recoveries = [links.recoveries(gpu, link) for link in range(count)]
        successful, failed = map(sum, zip(*recoveries, strict=True))
        counts |= {1211: successful, 1212: failed, 1213: successful + failed}
        mantissa, exponent = readings.bit_error_ratio(gpu)
        known |= dict.fromkeys((1215, 1217), mantissa << 8 | exponent)
        known |= dict.fromkeys((1216, 1218), float(f"{mantissa}e-{exponent}"))
        place: dict[int, Value] = {575: 1, 576: 1, 577: gpu.index + 1}
        place[571] = f"{0x2C5E_AB00_0000_0100 + gpu.index:#018x}"
        return known | counts | place
    for counter, fields in _LINK_ERRORS.items():
        known |= {fields[link]: links.errors(gpu, link, counter) for link in range(count)}
    # For the last three it reads link 0 alone.
    counters = {409: 2, 419: 3, 429: 0, 439: 1, 1220: 4}
    totals = {field: links.errors(gpu, count - 1, each) for field, each in counters.items()}
    return known | totals | dict.fromkeys((497, 498, 499), 0)
