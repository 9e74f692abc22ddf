"""The calls about NVLinks and the fabric."""

import ctypes
from typing import Any

from gpuwarden.sim import drivers, links
from gpuwarden.sim.nvml.abi import Code, fill, number, put, require, target
from gpuwarden.sim.nvml.getters import pci_info
from gpuwarden.sim.nvml.session import Session
from gpuwarden.sim.state import Gpu

_GPU, _SWITCH = 0, 2
_ERROR_COUNTERS = 5
_PRM_COUNTERS = (1, 2, 101, 102, 103, 201, *range(301, 308), 1001)
_UNSIGNED_LONG_LONG = 3


def nvmlDeviceGetGpuFabricInfo(session: Session, handle: Any, out: Any) -> None:
    _fill_fabric(session, handle, out, version=1)


def nvmlDeviceGetGpuFabricInfoV(session: Session, handle: Any, out: Any) -> None:
    _fill_fabric(session, handle, out, target(out).version >> 24)


def _fill_fabric(session: Session, handle: Any, out: Any, version: int) -> None:
    """Without a fabric the call succeeds, and the state stays 0."""
    gpu, state = session.physical_gpu(handle), session.state
    is_known = version < 3 or drivers.has_fabric_summary(state.driver_version)
    require(is_known, Code.ARGUMENT_VERSION_MISMATCH)
    if fabric := links.fabric(state, gpu):
        fill(out, state=fabric.state, status=fabric.status, cliqueId=7)
        target(out).clusterUuid = type(target(out).clusterUuid)(*range(16))
        if version >= 2:
            fill(out, healthMask=fabric.mask)
        if version >= 3:
            fill(out, healthSummary=fabric.summary)


def _with_link(session: Session, handle: Any, link: Any) -> tuple[Gpu, bool]:
    """Return the GPU, and whether that link of it is up."""
    gpu = session.gpu(handle)
    require(gpu.model.nvlinks)
    require(number(link) < gpu.model.nvlinks, Code.INVALID_ARGUMENT)
    return gpu, number(link) < links.active(session.state, gpu)


def _far_end(session: Session, handle: Any, link: Any) -> Gpu | None:
    """Return the peer, or None for a switch. A link that is down has no far end."""
    gpu, is_up = _with_link(session, handle, link)
    require(is_up)
    return links.peer(session.state, gpu)


def nvmlDeviceGetNvLinkState(session: Session, handle: Any, link: Any, out: Any) -> None:
    put(out, _with_link(session, handle, link)[1])


def nvmlDeviceGetNvLinkErrorCounter(
    session: Session, handle: Any, link: Any, counter: Any, out: Any
) -> None:
    gpu, _ = _with_link(session, handle, link)
    require(gpu.model.capability < (10, 0))
    require(number(counter) < _ERROR_COUNTERS, Code.INVALID_ARGUMENT)
    put(out, links.errors(gpu, number(link), number(counter)))


def nvmlDeviceReadPRMCounters_v1(session: Session, handle: Any, reference: Any) -> None:
    """The call succeeds as a whole, and gives a status for each counter. Ports count from 1."""
    gpu, request = session.physical_gpu(handle), target(reference)
    require(gpu.model.nvlinks and gpu.model.capability >= (10, 0))
    for counter in request.counters[: request.numCounters]:
        port, out = counter.inputValue.localPort, counter.outputValue
        successful, failed = links.recoveries(gpu, port - 1)
        counts = dict.fromkeys(_PRM_COUNTERS, 0) | {1: failed, 2: successful, 101: successful}
        is_known = 1 <= port <= gpu.model.nvlinks and counter.counterId in counts
        out.status = Code.SUCCESS if is_known else Code.INVALID_ARGUMENT
        out.outputType = _UNSIGNED_LONG_LONG
        out.outputValue.ullVal = counts[counter.counterId] if is_known else 7


def nvmlDeviceGetPlatformInfo(session: Session, handle: Any, out: Any) -> None:
    """An HGX board is in no NVLink rack, so the rack's members are unset."""
    gpu = session.physical_gpu(handle)
    require(gpu.model.nvlinks and gpu.model.capability >= (10, 0))
    fill(out, slotNumber=0xFF, trayIndex=0xFF, hostId=1, peerType=1, moduleId=gpu.index + 1)
    guid = (0x2C5E_AB00_0000_0100 + gpu.index).to_bytes(8, "little")
    ctypes.memmove(ctypes.addressof(target(out)) + type(target(out)).ibGuid.offset, guid, 8)


def nvmlDeviceGetNvLinkRemoteDeviceType(session: Session, handle: Any, link: Any, out: Any) -> None:
    put(out, _GPU if _far_end(session, handle, link) else _SWITCH)


def nvmlDeviceGetNvLinkRemotePciInfo_v2(session: Session, handle: Any, link: Any, out: Any) -> None:
    if peer := _far_end(session, handle, link):
        fill(out, **pci_info(peer.bus_id, peer.model.pci_device))
    else:
        address = links.SWITCH_ADDRESSES[number(link) % len(links.SWITCH_ADDRESSES)]
        fill(out, **pci_info(f"0000{address}".upper(), links.SWITCH_DEVICE))


def nvmlDeviceGetP2PStatus(session: Session, one: Any, other: Any, what: Any, out: Any) -> None:
    pair = session.physical_gpu(one), session.physical_gpu(other)
    over_nvlink, not_supported = 2, 5
    is_linked = all(links.is_wired(gpu) and not gpu.mig for gpu in pair)
    if session.state.bridged:
        is_linked &= pair[0].index ^ 1 == pair[1].index
    put(out, 0 if is_linked and number(what) == over_nvlink else not_supported)
