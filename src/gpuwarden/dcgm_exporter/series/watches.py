"""Sorts a GPU's health issues and recent readings into DCGM's health watches."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gpuwarden.dcgm_exporter.series import derived
from gpuwarden.dcgm_exporter.series.history import History
from gpuwarden.model.health import Action, Issue
from gpuwarden.model.snapshot import Device

_WATCHES = (
    *("PCIE", "NVLINK", "PMU", "MCU", "MEM", "SM", "INFOROM", "THERMAL", "POWER", "DRIVER", "ALL"),
)
_PASS, _WARN, _FAIL = 0, 10, 20
# Gigabits per lane, by generation. DCGM tolerates one replay in 10^12 bits.
_PCIE_SPEEDS = (2.5, 5, 8, 16, 32, 64)


class WatchResult(NamedTuple):
    """The status of one watch, with DCGM's error code."""

    watch: str
    status: int
    code: str = "XID_ERROR"


_BY_XID = {
    **dict.fromkeys((48, 74, 119, 120, 140), WatchResult("ALL", _FAIL)),
    79: WatchResult("ALL", _FAIL, "FALLEN_OFF_BUS"),
    94: WatchResult("ALL", _WARN, "CONTAINED_ERROR"),
    95: WatchResult("ALL", _FAIL, "UNCONTAINED_ERROR"),
    64: WatchResult("MEM", _FAIL, "ROW_REMAP_FAILURE"),
    **dict.fromkeys((31, 32, 43, 63), WatchResult("MEM", _WARN)),
    **dict.fromkeys((38, 39, 42), WatchResult("PCIE", _WARN)),
    **dict.fromkeys((60, 61, 62), WatchResult("THERMAL", _WARN)),
    **dict.fromkeys((54, 56, 57, 58, 78), WatchResult("POWER", _WARN)),
    **dict.fromkeys((67, 73, 121, 137), WatchResult("NVLINK", _WARN)),
    93: WatchResult("INFOROM", _WARN),
}
_BY_REASON = {
    "lost": WatchResult("ALL", _FAIL, "FALLEN_OFF_BUS"),
    "uncorrectable_ecc": WatchResult("MEM", _FAIL, "VOLATILE_DBE_DETECTED"),
    "row_remap_failed": WatchResult("MEM", _FAIL, "ROW_REMAP_FAILURE"),
    "row_remap_pending": WatchResult("MEM", _WARN, "PENDING_ROW_REMAP"),
    "page_retirement_pending": WatchResult("MEM", _WARN, "PENDING_PAGE_RETIREMENTS"),
}


def evaluate(parts: Sequence[Device], history: History, xid_window: float) -> list[WatchResult]:
    """Give the worst result of each watch for one GPU. A GPU that is down passes no watch."""
    worst = {watch: WatchResult(watch, _PASS, "OK") for watch in _WATCHES if parts[0].up}
    found = [_of_issue(issue) for part in parts for issue in part.issues if issue.action.is_fatal]
    recent = (_BY_XID.get(code) for part in parts for code in history.xids(part, xid_window))
    found += [each for each in recent if each and each.status == _WARN]
    for each in (*found, *_of_readings(parts[0], history)):
        if each.watch not in worst or each.status >= worst[each.watch].status:
            worst[each.watch] = each
    return list(worst.values())


def _of_issue(issue: Issue) -> WatchResult:
    kind, _, code = issue.reason.partition("_")
    if kind == "xid":
        return _BY_XID.get(int(code), WatchResult("ALL", _FAIL))
    recovery = "GPU_RECOVERY_REBOOT" if issue.action is Action.REBOOT else "GPU_RECOVERY_RESET"
    return _BY_REASON.get(issue.reason, WatchResult("DRIVER", _FAIL, recovery))


def _of_readings(device: Device, history: History) -> Iterator[WatchResult]:
    if not device.up:
        return
    uuid, values = device.gpu.uuid, device.board.values
    generation, lanes = values.get(derived.PCIE_GENERATION), values.get(derived.PCIE_LANES)
    if isinstance(generation, int) and isinstance(lanes, int) and generation > 0:
        speed = _PCIE_SPEEDS[min(generation, len(_PCIE_SPEEDS)) - 1]
        if history.growth(uuid, derived.PCIE_REPLAYS) > math.ceil(speed * lanes * 60 / 1000):
            yield WatchResult("PCIE", _WARN, "PCI_REPLAY_RATE")
    if any(history.growth(uuid, field) > 0 for field in derived.LINK_ERRORS):
        yield WatchResult("NVLINK", _FAIL, "NVLINK_ERROR_CRITICAL")
    if any(history.growth(uuid, field) > 0 for field in derived.CRC_ERRORS):
        yield WatchResult("NVLINK", _WARN, "NVLINK_ERROR_THRESHOLD")
    if history.growth(uuid, derived.THERMAL_TIME) > 0:
        yield WatchResult("THERMAL", _WARN, "CLOCK_THROTTLE_THERMAL")
    if history.growth(uuid, derived.POWER_TIME) > 0:
        yield WatchResult("POWER", _WARN, "CLOCK_THROTTLE_POWER")
    if values.get(derived.INFOROM_VALID) == 0:
        yield WatchResult("INFOROM", _WARN, "CORRUPT_INFOROM")
