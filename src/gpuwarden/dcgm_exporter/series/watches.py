"""Sorts health issues, XIDs and readings into DCGM's health watches."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from gpuwarden.dcgm_exporter.series import derived
from gpuwarden.dcgm_exporter.series.history import RecentHistory
from gpuwarden.model.health import Action, Issue
from gpuwarden.model.snapshot import Device
from gpuwarden.model.xids import RECOVERY_XID

_WATCHES = (
    *("PCIE", "NVLINK", "PMU", "MCU", "MEM", "SM", "INFOROM", "THERMAL", "POWER", "DRIVER", "ALL"),
)
_PASS, _WARN, _FAIL = 0, 10, 20


class WatchResult(NamedTuple):
    """The status of one watch, with DCGM's error code."""

    watch: str
    status: int
    code: str = "XID_ERROR"


_TOO_HOT = WatchResult("THERMAL", _WARN, "CLOCK_THROTTLE_THERMAL")
_SHORT_OF_POWER = WatchResult("POWER", _WARN, "CLOCK_THROTTLE_POWER")
_OFF_THE_BUS = WatchResult("ALL", _FAIL, "FALLEN_OFF_BUS")
_NOT_JOINED = WatchResult("NVLINK", _FAIL, "FABRIC_PROBE_STATE")
_BAD_INFOROM = WatchResult("INFOROM", _WARN, "CORRUPT_INFOROM")
_BY_XID = {
    **dict.fromkeys((48, 74, 119, 120, 140), WatchResult("ALL", _FAIL)),
    79: _OFF_THE_BUS,
    94: WatchResult("ALL", _WARN, "CONTAINED_ERROR"),
    95: WatchResult("ALL", _FAIL, "UNCONTAINED_ERROR"),
    63: WatchResult("MEM", _WARN, "PENDING_PAGE_RETIREMENTS"),
    64: WatchResult("MEM", _FAIL, "ROW_REMAP_FAILURE"),
    **dict.fromkeys((31, 32, 43), WatchResult("MEM", _WARN)),
    **dict.fromkeys((38, 39, 42), WatchResult("PCIE", _WARN)),
    60: _TOO_HOT,
    **dict.fromkeys((61, 62), WatchResult("THERMAL", _WARN)),
    57: _SHORT_OF_POWER,
    **dict.fromkeys((54, 56, 58, 78), WatchResult("POWER", _WARN)),
    **dict.fromkeys((67, 73, 121, 137), WatchResult("NVLINK", _WARN)),
    93: _BAD_INFOROM,
}
_NVLINK_XIDS = range(144, 151)
# Where DCGM has a rule, the status is its own, whatever gpuwarden's action is.
_BY_REASON = {
    "lost": _OFF_THE_BUS,
    "missing": _OFF_THE_BUS,
    "uncorrectable_ecc": WatchResult("MEM", _FAIL, "VOLATILE_DBE_DETECTED"),
    "row_remap_failed": WatchResult("MEM", _FAIL, "ROW_REMAP_FAILURE"),
    "row_remap_pending": WatchResult("MEM", _WARN, "PENDING_ROW_REMAP"),
    "page_retirement_pending": WatchResult("MEM", _WARN, "PENDING_PAGE_RETIREMENTS"),
    "sram_threshold": WatchResult("MEM", _FAIL, "SRAM_THRESHOLD"),
    "memory_unrepairable": WatchResult("MEM", _FAIL, "FAULTY_MEMORY"),
    "retired_pages": WatchResult("MEM", _FAIL, "RETIRED_PAGES_LIMIT"),
    "retired_pages_growing": WatchResult("MEM", _FAIL, "RETIRED_PAGES_DBE_LIMIT"),
    "remapped_rows": WatchResult("MEM", _WARN, "UNCORRECTABLE_ROW_REMAP_LIMIT"),
    "ecc_storm": WatchResult("MEM", _WARN, "VOLATILE_SBE_DETECTED"),
    "fabric_not_started": _NOT_JOINED,
    "fabric_stuck": _NOT_JOINED._replace(status=_WARN),
    "fabric_failed": _NOT_JOINED,
    "fabric_unhealthy": WatchResult("NVLINK", _FAIL, "FIELD_VIOLATION"),
    "fabric_degraded": WatchResult("NVLINK", _FAIL, "FIELD_VIOLATION"),
    "nvlinks_down": WatchResult("NVLINK", _FAIL, "NVLINK_DOWN"),
    "nvlink_errors": WatchResult("NVLINK", _FAIL, "NVLINK_EFFECTIVE_BER_THRESHOLD"),
    "pcie_narrow": WatchResult("PCIE", _WARN, "PCIE_WIDTH"),
    "pcie_replays": WatchResult("PCIE", _WARN, "PCI_REPLAY_RATE"),
    "thermal_slowdown": _TOO_HOT,
    "power_brake": _SHORT_OF_POWER,
    "hardware_slowdown": _SHORT_OF_POWER,
}
# These show on every GPU, since they break each. The node's other issues do not.
_BY_NODE_REASON = {
    "fabric_manager_down": _NOT_JOINED,
    "nvswitch_error": WatchResult("NVLINK", _FAIL, "NVSWITCH_FATAL_ERROR"),
    "library_mismatch": WatchResult("DRIVER", _FAIL, "GPU_RECOVERY_REBOOT"),
}
# By the driver's recovery action, where gpuwarden's action does not tell.
_BY_RECOVERY: dict[float | None, WatchResult] = {
    3: WatchResult("DRIVER", _WARN, "GPU_RECOVERY_DRAIN_P2P"),
    4: WatchResult("DRIVER", _FAIL, "GPU_RECOVERY_DRAIN_RESET"),
}


def evaluate_watches(
    parts: Sequence[Device],
    history: RecentHistory,
    xid_window: float,
    node_issues: Iterable[Issue] = (),
) -> list[WatchResult]:
    """Give the worst result of each watch for one GPU. A GPU that is down passes no watch."""
    passed = [WatchResult(watch, _PASS, "OK") for watch in _WATCHES if parts[0].up]
    recent = (_BY_XID.get(code) for part in parts for code in history.xids(part, xid_window))
    of_node = (_BY_NODE_REASON.get(e.reason) for e in node_issues if e.action.needs_operator)
    recovery = parts[0].board.number(derived.RECOVERY_ACTION)
    return _worst(
        *passed,
        *(each for each in recent if each and each.status == _WARN),
        *_of_readings(parts[0], history),
        *filter(None, of_node),
        *_of_issues((issue for part in parts for issue in part.issues), recovery),
    )


def watches_of_missing(issues: Iterable[Issue]) -> list[WatchResult]:
    """Give the failing watches of a GPU that NVML does not list."""
    return _worst(*_of_issues(issues, None))


def _worst(*results: WatchResult) -> list[WatchResult]:
    """Keep one result for each watch: the worst, and of equally bad ones the last."""
    worst: dict[str, WatchResult] = {}
    for each in results:
        if each.watch not in worst or each.status >= worst[each.watch].status:
            worst[each.watch] = each
    return list(worst.values())


def _of_issues(issues: Iterable[Issue], recovery: float | None) -> Iterator[WatchResult]:
    return (_of_issue(each, recovery) for each in issues if each.action.needs_operator)


def _of_issue(issue: Issue, recovery: float | None) -> WatchResult:
    status = _FAIL if issue.action.is_fatal else _WARN
    if issue.xid is not None and issue.xid != RECOVERY_XID:
        watch = "NVLINK" if issue.xid in _NVLINK_XIDS else "ALL"
        return _BY_XID.get(issue.xid, WatchResult(watch, status))
    if issue.reason in _BY_REASON:
        return _BY_REASON[issue.reason]
    if issue.reason == "recovery_action" and recovery in _BY_RECOVERY:
        return _BY_RECOVERY[recovery]
    if status == _WARN:
        return WatchResult("ALL", _WARN, "UNKNOWN")
    code = "GPU_RECOVERY_REBOOT" if issue.action is Action.REBOOT else "GPU_RECOVERY_RESET"
    return WatchResult("DRIVER", _FAIL, code)


def _of_readings(device: Device, history: RecentHistory) -> Iterator[WatchResult]:
    """Apply the rules of DCGM that are no issues to gpuwarden."""
    if not device.up:
        return
    uuid = device.gpu.uuid
    if any(history.growth(uuid, field) > 0 for field in derived.LINK_ERRORS):
        yield WatchResult("NVLINK", _FAIL, "NVLINK_ERROR_CRITICAL")
    if any(history.growth(uuid, field) > 0 for field in derived.CRC_ERRORS):
        yield WatchResult("NVLINK", _WARN, "NVLINK_ERROR_THRESHOLD")
    if history.growth(uuid, derived.THERMAL_TIME) > 0:
        yield _TOO_HOT
    if history.growth(uuid, derived.POWER_TIME) > 0:
        yield _SHORT_OF_POWER
    if device.board.values.get(derived.INFOROM_VALID) == 0:
        yield _BAD_INFOROM
