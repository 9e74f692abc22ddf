"""NVML and the kernel log both tell of most XIDs."""

from gpuwarden.model.sample import Xid

# NVML can be this late about a GPU that hangs.
_LONGEST_LAG = 120.0
_USUAL_LAG = 2.0


class XidDeduplicator:
    def __init__(self) -> None:
        # For each kind of XID: which source is ahead, by how many, and since when.
        self._leads: dict[tuple[str, int | None, int], tuple[str, int, float]] = {}

    def shorten_window(self, gpu_uuid: str, now: float) -> None:
        """After a repair, only a copy that is already on its way may pass for a repeat."""
        latest = now - _LONGEST_LAG + _USUAL_LAG
        for key, (ahead, lead, since) in self._leads.items():
            if key[0] == gpu_uuid:
                self._leads[key] = (ahead, lead, min(since, latest))

    def new_among(self, xid: Xid, source: str, now: float) -> int:
        """How many of these the other source has not told of already."""
        key = (xid.gpu_uuid, xid.instance_id, xid.code)
        ahead, lead, since = self._leads.pop(key, (source, 0, now))
        if now - since > _LONGEST_LAG:
            lead = 0
        if ahead == source:
            self._leads[key] = (source, lead + xid.count, now)
            return xid.count
        if lead >= xid.count:
            self._leads[key] = (ahead, lead - xid.count, since)
            return 0
        self._leads[key] = (source, xid.count - lead, now)
        return xid.count - lead
