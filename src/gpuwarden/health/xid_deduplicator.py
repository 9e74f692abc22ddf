"""Matches the XIDs that NVML reports with those of the kernel log."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from gpuwarden.model.devices import Status
from gpuwarden.model.health import GpuState
from gpuwarden.model.sample import Xid

NVML = "nvml"
# NVML can be this late about a GPU that hangs.
_MAX_LAG = 120.0
_USUAL_LAG = 2.0

_Kind = tuple[str, int | None, int]


class _Lead(NamedTuple):
    """How many XIDs of a kind one source has reported before the other, and since when."""

    source: str
    times: int
    since: float
    # After a repair: when that was, and until when the other source's copies may still come.
    repaired_at: float = 0.0
    until: float = math.inf


class XidDeduplicator:
    """Counts an XID once, although NVML and the kernel log both report most of them."""

    def __init__(self) -> None:
        self._leads: dict[_Kind, _Lead] = {}
        self._before_repairs: dict[_Kind, list[_Lead]] = {}

    def shorten_window(self, gpu_uuid: str, now: float, *, awaits_nvml: bool) -> None:
        """After a repair, treat only a copy that is already on its way as a duplicate.

        With `awaits_nvml`, NVML's copies may come until the GPU has answered, as after a stall.
        """
        for key in [each for each in self._leads if each[0] == gpu_uuid]:
            lead = self._leads.pop(key)
            until = math.inf if awaits_nvml and lead.source != NVML else now + _USUAL_LAG
            kept = self._before_repairs.setdefault(key, [])
            kept.append(lead._replace(repaired_at=now, until=until))

    def note_readings(self, gpus: Mapping[str, GpuState], now: float) -> None:
        """Stop waiting for the copies of GPUs that have answered since their repair."""
        earlier, self._before_repairs = self._before_repairs, {}
        for key, leads in earlier.items():
            gpu = gpus.get(key[0])
            for lead in leads:
                if gpu and gpu.status is Status.UP and gpu.read_at > lead.repaired_at:
                    lead = lead._replace(until=min(lead.until, now + _USUAL_LAG))
                if lead.times and _is_open(lead, now):
                    self._before_repairs.setdefault(key, []).append(lead)

    def new_among(self, xid: Xid, source: str, now: float) -> int:
        """Return how many of these XIDs the other source has not reported already."""
        key, times = (xid.gpu_uuid, xid.instance_id, xid.code), xid.count
        for number, earlier in enumerate(leads := self._before_repairs.get(key, [])):
            if earlier.source != source and _is_open(earlier, now):
                leads[number] = earlier._replace(times=max(0, earlier.times - times))
                times = max(0, times - earlier.times)
        if not times:
            return 0
        last = self._leads.pop(key, _Lead(source, 0, now))
        lead = last.times if _is_open(last, now) else 0
        if last.source == source:
            self._leads[key] = _Lead(source, lead + times, now)
            return times
        if lead >= times:
            self._leads[key] = last._replace(times=lead - times)
            return 0
        self._leads[key] = _Lead(source, times - lead, now)
        return times - lead


def _is_open(lead: _Lead, now: float) -> bool:
    return now <= min(lead.until, lead.since + _MAX_LAG)
