"""The calls about NVLinks and the fabric."""

from typing import Any

from gpuwarden.sim import drivers, links
from gpuwarden.sim.nvml.abi import Code, fill, number, put, require, target
from gpuwarden.sim.nvml.getters import pci_info
from gpuwarden.sim.nvml.session import Session
from gpuwarden.sim.state import Gpu

_GPU, _SWITCH = 0, 2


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
