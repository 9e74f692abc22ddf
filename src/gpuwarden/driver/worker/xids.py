"""One GPU's XID events."""

import contextlib
import ctypes
from typing import Any

import pynvml
from pynvml import NVMLError

from gpuwarden.driver.worker.errors import lasting_reason
from gpuwarden.driver.worker.layout import Handle
from gpuwarden.model.sample import Xid

_NO_INSTANCE = 0xFFFFFFFF
# A storm must not keep the reader from its other work; the rest stays queued.
_MOST_PER_CYCLE = 1000


class XidWatch:
    """Emptied once a cycle without waiting, on the GPU's own thread."""

    def __init__(self, handle: Handle, uuid: str) -> None:
        self._handle = handle
        self._uuid = uuid
        self._events: Any = None
        self._refused = False

    @property
    def watching(self) -> bool:
        return self._events is not None

    def drain(self) -> list[Xid]:
        found: list[Xid] = []
        try:
            if not self.watching and not self._refused:
                self._register()
            for _ in range(_MOST_PER_CYCLE if self.watching else 0):
                event = pynvml.nvmlEventSetWait_v2(self._events, 0)
                if event.eventType == pynvml.nvmlEventTypeXidCriticalError:
                    found.append(self._as_xid(event))
        except NVMLError as error:
            if error.value != pynvml.NVML_ERROR_TIMEOUT:
                self._refused = lasting_reason(error.value) is not None
                self.close()
        return found

    def close(self) -> None:
        if self.watching:
            with contextlib.suppress(NVMLError):
                pynvml.nvmlEventSetFree(self._events)
            self._events = None

    def _register(self) -> None:
        self._events = pynvml.nvmlEventSetCreate()
        try:
            wanted = pynvml.nvmlEventTypeXidCriticalError
            pynvml.nvmlDeviceRegisterEvents(self._handle, wanted, self._events)
        except NVMLError:
            self.close()
            raise

    def _as_xid(self, event: Any) -> Xid:
        ours = _address(event.device) == _address(self._handle)
        uuid = self._uuid if ours else pynvml.nvmlDeviceGetUUID(event.device)
        instance_id = event.gpuInstanceId
        return Xid(uuid, None if instance_id == _NO_INSTANCE else instance_id, event.eventData)


def _address(handle: Any) -> int | None:
    return ctypes.cast(handle, ctypes.c_void_p).value
