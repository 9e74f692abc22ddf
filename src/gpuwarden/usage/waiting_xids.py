"""Adds each XID to the records of those who held its device when it occurred."""

from collections import deque
from collections.abc import Sequence

from gpuwarden.model.health import XidEvent
from gpuwarden.usage.holding import Holding

# An XID is fetched up to this long after it occurred.
XID_DELAY = 1.0
_MAX_WAITING = 1000


class WaitingXids:
    """Keeps an XID for `longest_wait` seconds, since its owner may not be shown yet."""

    def __init__(self, longest_wait: float) -> None:
        self._longest_wait = longest_wait
        self._xids: deque[tuple[XidEvent, float, float]] = deque(maxlen=_MAX_WAITING)

    def add(self, event: XidEvent, moment: float, now: float) -> None:
        """Take an XID, which may be from the kernel log of the time before the agent started."""
        self._xids.append((event, moment, now))

    def hand_out(self, holdings: Sequence[Holding], now: float) -> None:
        """Add the XIDs to the holdings that they hit, and keep those that hit none so far."""
        for _ in range(len(self._xids)):
            event, moment, added_at = waiting = self._xids.popleft()
            found = _hit_by(event, moment, holdings)
            for holding in found:
                holding.note_xid(event, is_shared=len(found) > 1 or holding.is_shared)
            if not found and now < added_at + self._longest_wait:
                self._xids.append(waiting)


def _hit_by(event: XidEvent, moment: float, holdings: Sequence[Holding]) -> list[Holding]:
    """Return who held the device, or any slice of the GPU, when an XID occurred."""
    by_device: dict[tuple[str, int | None], list[Holding]] = {}
    for each in holdings:
        gpu = each.record.gpu
        is_here = event.instance_id is None or gpu.instance_id in (None, event.instance_id)
        if gpu.uuid and gpu.uuid == event.gpu_uuid and is_here and each.since <= moment:
            by_device.setdefault((each.subject[0], gpu.instance_id), []).append(each)
    found: list[Holding] = []
    for of_device in by_device.values():
        present = [each for each in of_device if each.missed_at is None]
        # A job that crashes is gone at once, and may have a successor before its XID is known.
        found += (
            [each for each in present if each.shown_at < moment]
            or [e for e in of_device if e.missed_at and moment <= e.until + 1.5 * XID_DELAY]
            or present
        )
    return found
