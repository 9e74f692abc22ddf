"""Turns the event "GPU unavailable" into the XID that caused it.

From R570 on the driver sends it for a firmware timeout and for a GPU that fell off the bus. Neither
of these is sure to come as an XID event. The kernel attaches the code, but NVML may not pass it on.
"""

import math
from collections.abc import Callable

import pynvml
from pynvml import NVMLError

from gpuwarden.driver.worker.adapters import adapter_for
from gpuwarden.driver.worker.errors import GPU_GONE
from gpuwarden.driver.worker.library import Handle
from gpuwarden.driver.worker.thread_pool import join_all, try_thread

_FELL_OFF_THE_BUS, _FIRMWARE_TIMEOUT = 79, 119
_ANSWER_TIMEOUT = 1.0
# Asking a GPU that times out causes the next event, so the answer must last.
_ANSWER_LIFETIME = 60.0
# Two kinds of event for one fault come at the same moment, but a fetch may fall between them.
_PAIR_WINDOW = 10.0


class UnavailableEvents:
    """Interprets one GPU's events."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._is_lost, self._asked_at = False, -math.inf
        # By code, how many more came as XID events than as this event, and when the last came.
        self._leads: dict[int, tuple[int, float]] = {}

    def code_of(self, data: int, gpu: Handle) -> int:
        if data:
            return data
        if self._is_lost or self._clock() - self._asked_at > _ANSWER_LIFETIME:
            self._is_lost, self._asked_at = False, self._clock()
            join_all([try_thread(self._ask, gpu)], _ANSWER_TIMEOUT)
        return _FELL_OFF_THE_BUS if self._is_lost else _FIRMWARE_TIMEOUT

    def is_copy(self, code: int, *, is_xid_event: bool) -> bool:
        """Whether the other kind of event has reported this occurrence already."""
        if code not in (_FELL_OFF_THE_BUS, _FIRMWARE_TIMEOUT):
            return False
        now, step = self._clock(), 1 if is_xid_event else -1
        lead, last = self._leads.get(code, (0, now))
        lead = lead if now - last <= _PAIR_WINDOW else 0
        self._leads[code] = (lead + step, now)
        return lead * step < 0

    def _ask(self, gpu: Handle) -> None:
        try:
            adapter_for("nvmlDeviceGetTemperature")(gpu, pynvml.NVML_TEMPERATURE_GPU)
        except NVMLError as error:
            self._is_lost = error.value in GPU_GONE
