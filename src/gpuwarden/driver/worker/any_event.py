"""Finds out with one call whether any GPU has an event, which spares a call for each of them."""

import contextlib
import threading
import time
from collections.abc import Callable
from typing import Any

import pynvml
from pynvml import NVMLError

from gpuwarden.driver.worker.errors import permanent_reason
from gpuwarden.driver.worker.library import Handle, address_of

# So that an endless storm leaves the interpreter to the readings in between.
MAX_AT_ONCE = 20_000
# Is given an event, and a time before it occurred.
_Listener = Callable[[Any, float], None]


class AnyEvent:
    """An event set with all GPUs in it. Each GPU also has its own, which no other can spoil."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        # Whether the listeners have had every event. It is False while a fetch fails or is stuck.
        self.is_current = False
        self._clock = clock
        self._events: Any = None
        self._listeners: dict[int | None, _Listener] = {}
        self._is_spoiled = False
        self._emptied_at = clock()
        self._creating, self._fetching = threading.Lock(), threading.Lock()

    def add(self, gpu: Handle, kinds: int, listener: _Listener) -> bool:
        """Pass the GPU's events to `listener` from now on. Returns False if that is impossible."""
        if self._is_spoiled or not self._create():
            return False
        self._listeners[address_of(gpu)] = listener
        try:
            pynvml.nvmlDeviceRegisterEvents(gpu, kinds, self._events)
        except NVMLError as error:
            # NVML leaves the set in an undefined state.
            self._is_spoiled |= not permanent_reason(error.value)
            return False
        return True

    def fetch(self) -> None:
        """Tell the listeners of the events so far. Returns at once if another thread is at it."""
        self.is_current = False
        if self._events is not None and self._fetching.acquire(blocking=False):
            try:
                self.is_current = self._empty() and not self._is_spoiled
            finally:
                self._fetching.release()

    def _create(self) -> bool:
        if self._events is None and self._creating.acquire(blocking=False):
            with contextlib.suppress(NVMLError):
                self._events = self._events or pynvml.nvmlEventSetCreate()
            self._creating.release()
        return self._events is not None

    def _empty(self) -> bool:
        for _ in range(MAX_AT_ONCE):
            began = self._clock()
            try:
                event = pynvml.nvmlEventSetWait_v2(self._events, 0)
            except pynvml.NVMLError_Timeout:
                self._emptied_at = began
                return True
            except Exception:  # each GPU's own fetch finds out what is wrong
                break
            if listener := self._listeners.get(address_of(event.device)):
                listener(event, self._emptied_at)
        return False
