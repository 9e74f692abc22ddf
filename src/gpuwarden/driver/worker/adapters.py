"""Wraps the pynvml functions whose results must be converted to give a field's value."""

import contextlib
import ctypes
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple
from uuid import UUID

import pynvml
from pynvml import NVMLError

from gpuwarden.driver.worker.contact import paused_indexes
from gpuwarden.driver.worker.errors import UNSUPPORTED_ERRORS
from gpuwarden.driver.worker.layout import compute_slice_count, profile_table
from gpuwarden.driver.worker.library import NOT_AVAILABLE, Handle
from gpuwarden.driver.worker.nvlinks import LinkReader
from gpuwarden.driver.worker.rack import read_place
from gpuwarden.driver.worker.thread_pool import join_all, try_thread

_BRANDS = {
    pynvml.NVML_BRAND_QUADRO: "Quadro",
    pynvml.NVML_BRAND_TESLA: "Tesla",
    pynvml.NVML_BRAND_NVS: "NVS",
    pynvml.NVML_BRAND_GRID: "Grid",
    pynvml.NVML_BRAND_GEFORCE: "GeForce",
    pynvml.NVML_BRAND_TITAN: "Titan",
    pynvml.NVML_BRAND_NVIDIA: "NVIDIA",
    pynvml.NVML_BRAND_QUADRO_RTX: "Quadro RTX",
    pynvml.NVML_BRAND_NVIDIA_RTX: "NVIDIA RTX",
    pynvml.NVML_BRAND_GEFORCE_RTX: "GeForce RTX",
    pynvml.NVML_BRAND_TITAN_RTX: "Titan RTX",
    pynvml.NVML_BRAND_NVIDIA_VAPPS: "NVIDIA Virtual Applications",
    pynvml.NVML_BRAND_NVIDIA_VPC: "NVIDIA Virtual PC",
    pynvml.NVML_BRAND_NVIDIA_VCS: "NVIDIA Virtual Compute Server",
    pynvml.NVML_BRAND_NVIDIA_VWS: "NVIDIA RTX Virtual Workstation",
    pynvml.NVML_BRAND_NVIDIA_VGAMING: "NVIDIA vGaming",
}
_DCGM_COMPUTE_MODES = {
    pynvml.NVML_COMPUTEMODE_DEFAULT: 0,
    pynvml.NVML_COMPUTEMODE_PROHIBITED: 1,
    pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS: 2,
}
_DCGM_STATUS = {
    pynvml.NVML_SUCCESS: 0,
    pynvml.NVML_ERROR_INVALID_ARGUMENT: -1,
    pynvml.NVML_ERROR_NOT_SUPPORTED: -6,
    pynvml.NVML_ERROR_TIMEOUT: -11,
    pynvml.NVML_ERROR_NOT_FOUND: -14,
    pynvml.NVML_ERROR_NO_PERMISSION: -17,
    pynvml.NVML_ERROR_GPU_IS_LOST: -18,
    pynvml.NVML_ERROR_RESET_REQUIRED: -19,
    pynvml.NVML_ERROR_INSUFFICIENT_RESOURCES: -49,
    pynvml.NVML_ERROR_UNINITIALIZED: -56,
}
_DCGM_OTHER_NVML_ERROR = -8
_DCGM_FABRIC_FAILED = 4
_P2P_OVER_NVLINK = 2
_PEER_TIMEOUT = 1.0


class Constant(NamedTuple):
    """An answer that will not change, from a function whose others may."""

    value: int


def adapter_for(function: str) -> Callable[..., Any]:
    """Find the callable for a getter's function. It takes a handle, and may return None."""
    if function == "nvmlDeviceGetNvLinkState":  # each GPU needs its own
        return LinkReader()
    if function in _ADAPTERS:
        return _ADAPTERS[function]
    direct: Callable[..., Any] = getattr(pynvml, function)
    return (lambda _: direct()) if function.startswith("nvmlSystem") else direct


def _either(new: Callable[..., Any], old: Callable[..., Any]) -> Callable[..., Any]:
    """Try the new function and then the old. A driver may lack or refuse either."""

    def call(*args: Any) -> Any:
        try:
            return new(*args)
        except UNSUPPORTED_ERRORS:
            return old(*args)

    return call


def _memory(handle: Handle) -> SimpleNamespace:
    try:
        info = pynvml.nvmlDeviceGetMemoryInfo(handle, pynvml.nvmlMemory_v2)
        reserved = info.reserved
    except pynvml.NVMLError_FunctionNotFound:  # before R510, reserved memory counts as used
        info, reserved = pynvml.nvmlDeviceGetMemoryInfo(handle), None
    total, used = info.total, info.used
    if total == 0:  # unified memory: the GPU has none of its own
        raise NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
    usable = total - (reserved or 0)
    ratio = used / usable if usable > 0 and NOT_AVAILABLE not in (total, used) else None
    return SimpleNamespace(
        total=total, used=used, free=info.free, reserved=reserved, used_ratio=ratio
    )


def _compute_capability(handle: Handle) -> int:
    major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
    return int(major << 16 | minor)


def _mig_mode(handle: Handle) -> int:
    """Return 1 if MIG is on, and 0 if it is off or the GPU has none. Raises NVMLError."""
    try:
        return int(pynvml.nvmlDeviceGetMigMode(handle)[0])
    except UNSUPPORTED_ERRORS:
        return 0


def _mig_max_slices(handle: Handle) -> int:
    if not _mig_mode(handle):
        return 0
    return compute_slice_count(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle), profile_table(handle))


def _inforom_valid(handle: Handle) -> int:
    try:
        pynvml.nvmlDeviceValidateInforom(handle)
    except pynvml.NVMLError_CorruptedInforom:
        return 0
    return 1


def _link_errors(handle: Handle, link: int, counter: int) -> int:
    try:
        return int(pynvml.nvmlDeviceGetNvLinkErrorCounter(handle, link, counter))
    except pynvml.NVMLError_InvalidArgument as error:  # past the GPU's last link
        raise NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED) from error


def _vgpu_licensed(handle: Handle) -> int | Constant | None:
    licences = pynvml.nvmlDeviceGetGridLicensableFeatures(handle)
    if not licences.isGridLicenseSupported:
        return Constant(0)
    for feature in licences.gridLicensableFeatures[: licences.licensableFeaturesCount]:
        if feature.featureCode == pynvml.NVML_GRID_LICENSE_FEATURE_CODE_VGPU:
            return int(feature.featureState > 0)
    # A guest under another kind of licence is not unlicensed.
    return None


def _sram_threshold_exceeded(handle: Handle) -> int:
    status = pynvml.c_nvmlEccSramErrorStatus_v1_t()
    pynvml.nvmlDeviceGetSramEccErrorStatus(handle, ctypes.byref(status))
    return int(status.bThresholdExceeded)


def _fabric_as(
    struct: Callable[[], Any],
    fill: Callable[[Handle, Any], Any] = pynvml.nvmlDeviceGetGpuFabricInfoV,
) -> Callable[[Handle], SimpleNamespace]:
    def read(handle: Handle) -> SimpleNamespace:
        info = struct()
        fill(handle, ctypes.byref(info))
        # Until the state is "completed" the rest of the struct holds nothing.
        completed = info.state == pynvml.NVML_GPU_FABRIC_STATE_COMPLETED
        joined = completed and info.status == pynvml.NVML_SUCCESS
        return SimpleNamespace(
            status=_DCGM_FABRIC_FAILED if completed and not joined else info.state,
            error=_DCGM_STATUS.get(info.status, _DCGM_OTHER_NVML_ERROR) if completed else None,
            cluster=str(UUID(bytes=bytes(info.clusterUuid))) if joined else None,
            clique=info.cliqueId if joined else None,
            health_mask=getattr(info, "healthMask", None),
            health_summary=getattr(info, "healthSummary", None),
        )

    return read


def _peer_states(gpu: Handle) -> dict[int, int] | None:
    """Ask about each peer on a thread of its own, so that one which hangs cannot block this GPU."""
    states: dict[int, int] = {}

    def ask(index: int) -> None:
        with contextlib.suppress(NVMLError):
            peer = pynvml.nvmlDeviceGetHandleByIndex(index)
            states[index] = pynvml.nvmlDeviceGetP2PStatus(gpu, peer, _P2P_OVER_NVLINK)

    peers = set(range(pynvml.nvmlDeviceGetCount())) - {pynvml.nvmlDeviceGetIndex(gpu)}
    threads = [try_thread(ask, each) for each in peers - paused_indexes]
    if not all(threads):  # an incomplete result would be kept for minutes
        raise NVMLError(pynvml.NVML_ERROR_MEMORY)
    join_all(threads, _PEER_TIMEOUT)
    return dict(sorted(states.copy().items())) or None


_ADAPTERS: dict[str, Callable[..., Any]] = {
    "nvmlDeviceGetBrand": lambda gpu: _BRANDS.get(pynvml.nvmlDeviceGetBrand(gpu), "Unknown"),
    "nvmlDeviceGetComputeMode": lambda gpu: _DCGM_COMPUTE_MODES.get(
        pynvml.nvmlDeviceGetComputeMode(gpu)
    ),
    "nvmlDeviceGetCount": lambda _: pynvml.nvmlDeviceGetCount(),
    "nvmlDeviceGetCudaComputeCapability": _compute_capability,
    "nvmlDeviceGetCurrentClocksEventReasons": _either(
        pynvml.nvmlDeviceGetCurrentClocksEventReasons,
        pynvml.nvmlDeviceGetCurrentClocksThrottleReasons,
    ),
    "nvmlDeviceGetGpuFabricInfoV": _either(
        _fabric_as(pynvml.c_nvmlGpuFabricInfo_v3_t),
        _either(
            _fabric_as(pynvml.c_nvmlGpuFabricInfo_v2_t),
            _fabric_as(pynvml.c_nvmlGpuFabricInfo_t, pynvml.nvmlDeviceGetGpuFabricInfo),
        ),
    ),
    "nvmlDeviceGetGridLicensableFeatures": _vgpu_licensed,
    "nvmlDeviceGetMaxMigDeviceCount": _mig_max_slices,
    "nvmlDeviceGetMemoryInfo": _memory,
    "nvmlDeviceGetMigMode": _mig_mode,
    "nvmlDeviceGetNvLinkErrorCounter": _link_errors,
    "nvmlDeviceGetP2PStatus": _peer_states,
    "nvmlDeviceGetPlatformInfo": read_place,
    "nvmlDeviceGetRetiredPages": lambda gpu, cause: len(
        pynvml.nvmlDeviceGetRetiredPages(gpu, cause)
    ),
    "nvmlDeviceGetSramEccErrorStatus": _sram_threshold_exceeded,
    "nvmlDeviceGetTemperature": _either(
        pynvml.nvmlDeviceGetTemperatureV, pynvml.nvmlDeviceGetTemperature
    ),
    "nvmlDeviceValidateInforom": _inforom_valid,
}
