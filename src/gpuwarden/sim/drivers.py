"""How the library differs between versions of the driver."""

import re

# The first branch whose nvidia-ml-py calls each function. R470 has all the others.
_SINCE = {
    "nvmlDeviceGetComputeRunningProcesses_v3": 510,
    "nvmlDeviceGetGraphicsRunningProcesses_v3": 510,
    "nvmlDeviceGetMPSComputeRunningProcesses_v3": 510,
    "nvmlDeviceGetGpuInstanceProfileInfoV": 510,
    "nvmlGpuInstanceGetComputeInstanceProfileInfoV": 510,
    "nvmlDeviceGetMemoryInfo_v2": 510,
    "nvmlGpuInstanceCreateComputeInstanceWithPlacement": 525,
    "nvmlGpuInstanceGetComputeInstancePossiblePlacements": 525,
    "nvmlDeviceGetGpuFabricInfo": 525,
    "nvmlDeviceGetCurrentClocksEventReasons": 535,
    # R535 lacks these. Which branch brought each is not modelled.
    "nvmlDeviceGetGpuFabricInfoV": 536,
    "nvmlDeviceGetMarginTemperature": 536,
    "nvmlDeviceGetSramEccErrorStatus": 536,
    "nvmlDeviceGetTemperatureV": 536,
    "nvmlDeviceGetUnrepairableMemoryFlag_v1": 536,
}
_GPM_SINCE = 525


def _numbers(version: str) -> tuple[int, ...]:
    """Split a version into numbers. A text without any counts as the newest version."""
    return tuple(map(int, re.findall(r"[0-9]{1,9}", version))) or (10**9,)


def exports(version: str, function: str) -> bool:
    numbers = _numbers(version)
    if function.endswith("RunningProcesses_v3") and numbers[:2] == (535, 98):
        return False  # this one release took them out
    return numbers[0] >= (_GPM_SINCE if function.startswith("nvmlGpm") else _SINCE.get(function, 0))


def has_wide_process_entries(version: str) -> bool:
    return (535,) <= _numbers(version) < (535, 98)


def has_compute_modes_for_slices(version: str) -> bool:
    return _numbers(version)[0] > 535


def has_unavailable_event(version: str) -> bool:
    return _numbers(version)[0] >= 570


def has_fabric_summary(version: str) -> bool:
    return _numbers(version)[0] >= 580
