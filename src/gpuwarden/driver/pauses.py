"""Decides which GPUs the worker must not call, because their calls time out.

Each such call holds a lock of the whole driver for seconds, and so stalls every other GPU.
"""

import math
from dataclasses import dataclass, field

from gpuwarden.base.backoff import Backoff
from gpuwarden.model.devices import Gpu
from gpuwarden.model.health import GpuHealth

FIRST_PAUSE, LONGEST_PAUSE = 60.0, 900.0
FIRMWARE_TIMEOUT_XID = 119
# An older XID does not explain why a GPU is silent now.
_XID_LIFETIME = 600.0


def had_firmware_timeout(health: GpuHealth, wall: float) -> bool:
    since = max(health.cleared_at, wall - _XID_LIFETIME)
    return any(each.xid == FIRMWARE_TIMEOUT_XID and each.last > since for each in health.counts)


@dataclass
class _Pause:
    gpu: Gpu
    # Minus infinity while the GPU is being tried again.
    until: float = -math.inf
    backoff: Backoff = field(default_factory=lambda: Backoff(FIRST_PAUSE, LONGEST_PAUSE, factor=4))


class Pauses:
    """The GPUs that time out, by index. Each is tried again less and less often."""

    def __init__(self) -> None:
        self._pauses: dict[int, _Pause] = {}

    @property
    def gpus(self) -> tuple[Gpu, ...]:
        return tuple(each.gpu for each in self._pauses.values() if each.until > -math.inf)

    def __contains__(self, gpu_index: int) -> bool:
        """Whether the GPU is paused, or is being tried again."""
        return gpu_index in self._pauses

    def begin(self, gpu: Gpu, now: float) -> None:
        """Pause a GPU, unless it is paused already."""
        pause = self._pauses.setdefault(gpu.index, _Pause(gpu))
        if pause.until == -math.inf:
            pause.gpu, pause.until = gpu, now + pause.backoff.next()

    def retry_due(self, now: float) -> None:
        for pause in self._pauses.values():
            if now >= pause.until:
                pause.until = -math.inf

    def end(self, gpu_index: int) -> None:
        self._pauses.pop(gpu_index, None)

    def end_all(self) -> None:
        self._pauses.clear()
