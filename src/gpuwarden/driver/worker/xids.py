"""Fetches XID events. That is separate from the readings, so a GPU that hangs still reports why."""

import contextlib
import math
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import pynvml
from msgspec.structs import replace
from pynvml import NVMLError

from gpuwarden.driver.worker.any_event import MAX_AT_ONCE, AnyEvent
from gpuwarden.driver.worker.errors import permanent_item_reason, permanent_reason
from gpuwarden.driver.worker.layout import Layout
from gpuwarden.driver.worker.library import Handle, address_of, is_partitioned
from gpuwarden.driver.worker.thread_pool import join_all, try_thread
from gpuwarden.driver.worker.unavailable import UnavailableEvents
from gpuwarden.model.devices import Slice
from gpuwarden.model.sample import Events, Xid
from gpuwarden.model.xids import HIGHEST_XID

_XID, _UNAVAILABLE = pynvml.nvmlEventTypeXidCriticalError, pynvml.nvmlEventTypeGpuUnavailableError
_NO_INSTANCE = 0xFFFFFFFF
# A GPU's own set is emptied this often even if the common one has shown nothing.
_LONGEST_REST = 44.0
_MAX_ANNOUNCED = 256
_MAX_KINDS = 4096
_LAYOUT_LIFETIME = 0.05
_LAYOUT_TIMEOUT = 0.25


class XidBuffer:
    """Collects XIDs from any thread until they are sent. Repeats only raise a count."""

    def __init__(self, filled: Callable[[], None] = lambda: None) -> None:
        """`filled` is called when there is something to take after there was nothing."""
        self._filled = filled
        self._lock = threading.Lock()
        self._xids: dict[object, Xid] = {}
        self._watching: dict[str, bool] = {}

    def add(self, xid: Xid) -> None:
        key = (xid.gpu_uuid, xid.instance_id, xid.slice, xid.code)
        with self._lock:
            self._announce()
            if known := self._xids.get(key):
                self._xids[key] = replace(xid, first=known.first, count=known.count + xid.count)
            elif len(self._xids) < _MAX_KINDS:
                self._xids[key] = xid

    def note_watching(self, gpu_uuid: str, watching: bool) -> None:
        with self._lock:
            self._announce()
            self._watching[gpu_uuid] = watching

    def take(self) -> Events:
        with self._lock:
            events = Events(tuple(self._xids.values()), self._watching)
            self._xids, self._watching = {}, {}
        return events

    def _announce(self) -> None:
        if not self._xids and not self._watching:
            self._filled()


class _Registration(NamedTuple):
    handle: Handle
    uuid: str


class XidWatcher:
    """Fetches one GPU's XIDs. While one thread is in it, or stuck in it, others return at once."""

    def __init__(self, buffer: XidBuffer, clock: Callable[[], float] = time.monotonic) -> None:
        # Set with each XID, and cleared by the GPU's reader.
        self.had_xid = False
        self._buffer = buffer
        self._clock = clock
        self._wanted: _Registration | None = None
        self._registered: _Registration | None = None
        self._tried: _Registration | None = None
        self._refused: _Registration | None = None
        self._events: Any = None
        self._layout: tuple[float, dict[int, Slice] | None] = (-math.inf, None)
        self._scan_thread: threading.Thread | None = None
        self._in_use = threading.Lock()
        self._unavailable = UnavailableEvents(clock)
        # Given before the first fetch, it spares those that would find nothing.
        self.any_event: AnyEvent | None = None
        self._may_join = True
        self._joined: _Registration | None = None
        # The events that it has shown since the last fetch, each with a time before it occurred.
        self._announced: deque[tuple[Any, float]] = deque(maxlen=_MAX_ANNOUNCED)
        self._received_at = self._rest_until = -math.inf

    def follow(self, handle: Handle, uuid: str) -> None:
        """Switch to a new handle. The last registration stays until the next `fetch`."""
        self._wanted = _Registration(handle, uuid)

    @property
    def has_new_handle(self) -> bool:
        return self._wanted is not self._tried

    @property
    def may_have_events(self) -> bool:
        """False if the common event set shows that a fetch would find nothing."""
        is_joined = self._joined is not None and self._joined is self._registered is self._wanted
        is_known = is_joined and self.any_event is not None and self.any_event.is_current
        return not is_known or bool(self._announced) or self._clock() >= self._rest_until

    def fetch(self, wait: float = 0) -> bool:
        """Buffer the events that come within `wait`. Returns False if none can be fetched."""
        if not self._in_use.acquire(blocking=False):
            return False
        try:
            self._tried = self._wanted
            if self._registered and self._registered is not self._wanted:
                with contextlib.suppress(NVMLError):
                    self._receive(self._registered)
                self._unregister()
            if not self._registered and self._wanted and self._wanted is not self._refused:
                self._register(self._wanted)
            if self._registered:
                self._receive(self._registered, wait)
        except NVMLError as error:
            # It may be another GPU that is lost, and this one's events would go with the set.
            if self._registered and error.value == pynvml.NVML_ERROR_GPU_IS_LOST:
                return False
            self._refused = self._wanted if permanent_reason(error.value) else None
            self._unregister()
        finally:
            self._in_use.release()
        return self._registered is not None

    def _register(self, target: _Registration) -> None:
        self._events, kinds = pynvml.nvmlEventSetCreate(), _XID | _UNAVAILABLE
        try:
            pynvml.nvmlDeviceRegisterEvents(target.handle, kinds, self._events)
        except NVMLError as error:
            # A driver that lacks one kind of event registers none.
            if not permanent_item_reason(error.value):
                raise
            pynvml.nvmlDeviceRegisterEvents(target.handle, kinds := _XID, self._events)
        self._registered = target
        self._buffer.note_watching(target.uuid, True)
        # Only once, since a GPU cannot be taken out of a set again.
        if self.any_event and self._may_join:
            self._may_join = False
            if self.any_event.add(target.handle, kinds, lambda *e: self._announced.append(e)):
                self._joined = target

    def _unregister(self) -> None:
        if self._events is not None:
            with contextlib.suppress(NVMLError):
                pynvml.nvmlEventSetFree(self._events)
        if self._registered:
            self._buffer.note_watching(self._registered.uuid, False)
        self._events = self._registered = None

    def _receive(self, target: _Registration, wait: float = 0) -> None:
        announced = [self._announced.popleft() for _ in range(len(self._announced))]
        timeout_ms, self._rest_until = 0 if announced else int(wait * 1000), -math.inf
        try:
            for position in range(MAX_AT_ONCE):
                event = pynvml.nvmlEventSetWait_v2(self._events, 0 if position else timeout_ms)
                self._received_at = self._clock()
                self._take(event, target)
        except pynvml.NVMLError_Timeout:
            self._rest_until = self._clock() + _LONGEST_REST
            # A library may give each event to only one of the sets, as NVIDIA's mock does.
            for event, occurred_after in announced:
                if self._received_at < occurred_after:
                    self._take(event, target)

    def _take(self, event: Any, target: _Registration) -> None:
        if event.eventType == _UNAVAILABLE:
            event.eventData = self._unavailable.code_of(event.eventData, event.device)
            event.gpuInstanceId = _NO_INSTANCE
        elif event.eventType != _XID:
            return
        if not self._unavailable.is_copy(event.eventData, is_xid_event=event.eventType == _XID):
            self._buffer.add(self._as_xid(event, target))
            self.had_xid = True

    def _as_xid(self, event: Any, target: _Registration) -> Xid:
        ours = address_of(event.device) == address_of(target.handle)
        uuid = target.uuid if ours else pynvml.nvmlDeviceGetUUID(event.device)
        now = self._clock()
        xid = Xid(uuid, None, min(event.eventData, HIGHEST_XID), first=now, at=now)
        # Without MIG the instance id means nothing, and need not be blank.
        if event.gpuInstanceId == _NO_INSTANCE or (slices := self._slices(event.device)) is None:
            return xid
        return replace(xid, instance_id=event.gpuInstanceId, slice=slices.get(event.gpuInstanceId))

    def _slices(self, gpu: Handle) -> dict[int, Slice] | None:
        """Look up the slices now, since an id may belong to another slice by the next reading."""
        if self._scan_thread and self._scan_thread.is_alive():  # the GPU hangs
            return {}
        if self._clock() - self._layout[0] > _LAYOUT_LIFETIME:
            self._layout = (-math.inf, {})
            self._scan_thread = try_thread(self._scan, gpu)
            join_all([self._scan_thread], _LAYOUT_TIMEOUT)
        return self._layout[1]

    def _scan(self, gpu: Handle) -> None:
        with contextlib.suppress(NVMLError):
            found = Layout(gpu).scan()[0] if is_partitioned(gpu) else None
            slices = None if found is None else {e.slice.instance_id: e.slice for e in found}
            self._layout = (self._clock(), slices)
