"""Matches the XIDs that NVML reports with those of the kernel log."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from gpuwarden.model.devices import Status
from gpuwarden.model.health import GpuState
from gpuwarden.model.sample import Xid

NVML = "nvml"
# NVML can be this late about a GPU that hangs.
_MAX_LAG = 120.0
_USUAL_LAG = 2.0

# A GPU's UUID, an instance id and a code.
_Kind = tuple[str, int | None, int]


@dataclass
class _Lead:
    """How many XIDs of a kind one source has reported before the other."""

    source: str
    times: int
    # The latest time that the other source's copies can have.
    until: float
    # When the GPU was last repaired, if that was after these XIDs.
    repaired_at: float = math.inf

    def close_soon(self, now: float) -> None:
        self.until = min(self.until, now + _USUAL_LAG)


class XidDeduplicator:
    """Counts an XID once, although NVML and the kernel log both report most of them."""

    def __init__(self) -> None:
        # The oldest first. A repair begins a new one.
        self._leads: dict[_Kind, list[_Lead]] = {}
        # NVML's leads that ran out. Their lines still come if the log could not be read meanwhile.
        self._overdue: dict[_Kind, _Lead] = {}

    def shorten_window(self, gpu_uuid: str, now: float, *, awaits_nvml: bool) -> None:
        """After a repair, treat only a copy that is already on its way as a duplicate.

        With `awaits_nvml`, NVML's copies may come until the GPU has answered, as after a stall.
        """
        for key, leads in self._leads.items():
            for lead in leads if key[0] == gpu_uuid else ():
                lead.repaired_at = now
                if lead.source == NVML or not awaits_nvml:
                    lead.close_soon(now)

    def note_readings(self, gpus: Mapping[str, GpuState], now: float) -> None:
        """Stop waiting for the copies of GPUs that have answered since their repair."""
        for key, leads in list(self._leads.items()):
            gpu = gpus.get(key[0])
            for lead in leads:
                if gpu and gpu.status is Status.UP and gpu.read_at > lead.repaired_at:
                    lead.close_soon(now)
            # A copy that came in time may still be unread, as after a freeze of the agent.
            if all(now > each.until + _MAX_LAG for each in leads):
                self._note_overdue(key, self._leads.pop(key))

    def new_among(self, xid: Xid, source: str, now: float) -> int:
        """Return how many of these XIDs the other source has not reported already."""
        key, new = (xid.gpu_uuid, xid.instance_id, xid.code), xid.count
        leads = self._leads.get(key, [])
        self._note_overdue(key, [each for each in leads if xid.at > each.until])
        leads = [each for each in leads if xid.at <= each.until]
        for lead in filter(None, (self._overdue.get(key), *leads)):
            if lead.source != source and xid.at <= lead.until:
                copies = min(new, lead.times)
                lead.times, new = lead.times - copies, new - copies
        self._leads[key] = leads = [each for each in leads if each.times]
        if new:
            # Any lead of the other source is used up by now.
            earlier = leads.pop().times if leads and leads[-1].repaired_at == math.inf else 0
            leads.append(_Lead(source, earlier + new, now + _MAX_LAG))
        return new

    def _note_overdue(self, key: _Kind, leads: list[_Lead]) -> None:
        for lead in (each for each in leads if each.source == NVML):
            kept = self._overdue.setdefault(key, _Lead(NVML, 0, lead.until))
            kept.times, kept.until = kept.times + lead.times, max(kept.until, lead.until)
