"""Reads a GPU's place in an NVLink rack, such as a GB200 NVL72."""

import ctypes
from types import SimpleNamespace

import pynvml

from gpuwarden.driver.worker.library import Handle

_UNSET = 0xFF


def read_place(gpu: Handle) -> SimpleNamespace:
    """Give None for each part that the rack has not set. Raises NVMLError."""
    info = pynvml.c_nvmlPlatformInfo_v2_t()
    pynvml.nvmlDeviceGetPlatformInfo(gpu, ctypes.byref(info))

    def raw(name: str) -> bytes:
        """Give a member's bytes, which pynvml would take for text."""
        member = getattr(type(info), name)
        return bytes(info)[member.offset : member.offset + member.size]

    serial = raw("chassisSerialNumber").partition(b"\0")[0]
    slot, tray = raw("slotNumber")[0], raw("trayIndex")[0]
    return SimpleNamespace(
        guid=f"0x{int.from_bytes(raw('ibGuid')[:8], 'little'):016x}",
        serial=serial.decode(errors="replace") if set(serial) - {_UNSET} else None,
        slot=None if slot == _UNSET else slot,
        tray=None if tray == _UNSET else tray,
        host=raw("hostId")[0],
        peer_type=raw("peerType")[0],
        module=raw("moduleId")[0],
    )
