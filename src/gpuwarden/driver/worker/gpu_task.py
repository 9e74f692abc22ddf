"""One GPU's work, as tasks for the crew."""

import contextlib
import math
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from gpuwarden.driver.worker.gpu import GpuReader
from gpuwarden.model.sample import GpuReport

# The driver keeps events until they are fetched.
EVENT_PERIOD = 1.0
_REGISTRATION_TIMEOUT = 0.1


class Done(NamedTuple):
    lane: "GpuTask"
    outcome: GpuReport | Exception | None


class GpuTask:
    def __init__(self, reader: GpuReader, done: deque[Done], *, with_events: bool = True) -> None:
        self.reader = reader
        self.busy = False
        # Infinite while idle, and once it has passed.
        self.deadline = math.inf
        self.hung = False
        # When a thread took up the present reading. None while it waits for one.
        self.began_at: float | None = None
        self._is_full = True
        self._done = done
        self._with_events = with_events
        # Held from when a fetch of events is asked for until it has ended.
        self._listening = threading.Lock()
        self._has_complained = False

    def begin(self, full: bool, deadline: float) -> Callable[[], None]:
        self.busy, self.deadline, self._is_full = True, deadline, full or self.hung
        self.began_at = None
        return self._read

    def postpone(self, deadline: float) -> None:
        """For a reading that had to wait for a thread. A mere check would leave the GPU down."""
        self.deadline, self._is_full = deadline, True

    def begin_listening(self) -> Callable[[], None] | None:
        """None while that is under way."""
        if not (self._with_events and self._listening.acquire(blocking=False)):
            return None
        return self._listen

    def _read(self) -> None:
        self.began_at = time.monotonic()
        try:
            outcome = self.reader.read() if self._is_full else self.reader.check()
            if self._with_events and self.reader.xids.has_new_handle:
                # So that the first reading knows whether events come, and cannot hang on that.
                with contextlib.suppress(RuntimeError):  # no thread: the next fetch registers
                    (registrar := threading.Thread(target=self._fetch, daemon=True)).start()
                    registrar.join(_REGISTRATION_TIMEOUT)
            self._done.append(Done(self, outcome))
        except Exception as error:
            self._done.append(Done(self, error))

    def _listen(self) -> None:
        if self.reader.has_slices:
            with contextlib.suppress(RuntimeError):  # no thread is to be had
                threading.Thread(target=self._keep_waiting, daemon=True).start()
                return
        self._fetch()
        self._listening.release()

    def _keep_waiting(self) -> None:
        """An XID names its slice by an id, which may be another's a moment later."""
        while self.reader.has_slices:
            if not self._fetch(EVENT_PERIOD):
                time.sleep(EVENT_PERIOD)
        self._listening.release()

    def _fetch(self, wait: float = 0) -> bool:
        try:
            return self.reader.xids.pump(wait)
        except Exception:  # a bug, which must not take the readings along
            if not self._has_complained:
                traceback.print_exc()
            self._has_complained = True
            return False
