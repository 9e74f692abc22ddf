"""The totals of each job and pod, over all its devices on this node."""

from collections.abc import Iterable, Iterator, Sequence

from gpuwarden.model.owners import HOST, Labels
from gpuwarden.model.usage import UsageRecord
from gpuwarden.usage.holding import Subject, subject_in

KEPT_FOR = 600.0
MAX_ENDED = 1000
# A run has a record for each device, and another whenever it comes back to one.
_MAX_RECORDS = 256


class OwnerTotals:
    """Keeps the finished records of each run, for some minutes after its last."""

    def __init__(self) -> None:
        # The oldest first, each with the moment at which it was last in use.
        self._finished: dict[tuple[Subject, str], tuple[float, list[UsageRecord]]] = {}

    def add(self, record: UsageRecord, now: float) -> None:
        if not _has_totals(record):
            return
        key = subject_in(record), record.run_id
        _, records = self._finished.pop(key, (now, []))
        self._finished[key] = now, [*records[1 - _MAX_RECORDS :], record]

    def runs(
        self, running: Iterable[UsageRecord], now: float
    ) -> Iterator[tuple[Labels, Sequence[UsageRecord]]]:
        """List each run's labels and records, and forget those that ended long ago."""
        finished, groups = self._finished, dict[tuple[Subject, str], list[UsageRecord]]()
        for record in filter(_has_totals, running):
            groups.setdefault((subject_in(record), record.run_id), []).append(record)
        for key in groups.keys() & finished.keys():
            finished[key] = now, finished.pop(key)[1]
        for key in list(finished):
            if len(finished) > MAX_ENDED or now - finished[key][0] > KEPT_FOR:
                del finished[key]
        by_labels: dict[Labels, list[UsageRecord]] = {}
        for key in finished | groups:
            records = [*finished.get(key, (now, []))[1], *groups.get(key, ())]
            by_labels.setdefault(_labels_of(records[0]), []).extend(records)
        return iter(by_labels.items())


def _has_totals(record: UsageRecord) -> bool:
    return record.owner.get("source") != HOST


def _labels_of(record: UsageRecord) -> Labels:
    own = (e for e in record.owner.items() if e[0] != "container" and not e[0].startswith("dra_"))
    return (*own, ("run", record.details.get("run", "0")), ("node_name", record.node_name))
