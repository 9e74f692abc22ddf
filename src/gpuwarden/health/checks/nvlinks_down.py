"""NVLinks that should be up and are not."""

import math
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from msgspec.structs import replace

from gpuwarden.health import interconnect as fabric
from gpuwarden.health.interconnect import FABRIC_STATUS, Interconnect
from gpuwarden.health.trends import Streaks
from gpuwarden.model import catalogue
from gpuwarden.model.checks import Check, NodeState
from gpuwarden.model.devices import Status
from gpuwarden.model.health import Action, Fault, Figures, GpuHealth, GpuState
from gpuwarden.model.nvlinks import SWITCH, UNKNOWN_END, end_at

_OWN = Fault("nvlinks_down", Action.RESET, "Some of the GPU's NVLinks are down")
_SHARED = replace(
    _OWN,
    action=Action.REBOOT,
    meaning="NVLinks are down on most GPUs, which points to a switch or to Fabric Manager",
    remedy="restart Fabric Manager, and if that does not help, drain the node and reboot it",
)
# With a far end, the key of the note that says how many links should lead there.
_NOTE = f"{_OWN.reason}."


class _Links(NamedTuple):
    """One GPU's links that are up."""

    # The model, and whether it has a fabric. GPUs of one kind are wired alike.
    kind: tuple[str, bool]
    total: int
    # By far end, where that is known.
    counts: dict[int, int]


class NvLinksDownCheck(Check):
    """Expects the links that the GPU had earlier in this boot, or that its like neighbours have."""

    fields = (catalogue.NVLINKS, FABRIC_STATUS)
    faults = (_OWN,)

    def __init__(self, interconnect: Interconnect) -> None:
        self._interconnect = interconnect
        self._streaks = Streaks()
        # All by UUID.
        self._links: dict[str, _Links] = {}
        self._expected: dict[str, int] = {}
        self._complete_at: dict[str, float] = {}
        self._excused: set[str] = set()
        # For each GPU on a switch, whether it lacks links.
        self._is_short: dict[str, bool] = {}
        # The far ends at which a link can be up now.
        self._ready_ends: set[int] = set()
        # The same, with those whose links may still be coming up.
        self._whole_ends: set[int] = set()
        self._is_fabric_partial = self._knows_peers = False

    def compare(self, node: NodeState, now: float) -> None:
        self._links = {e.gpu.uuid: links for e in node.gpus if (links := _links_of(e))}
        self._is_short = {e: short for e, short in self._is_short.items() if e in self._links}
        self._expected, self._excused = {}, set()
        whole = [e for e in node.gpus if e.status is Status.UP and e.partitioned is False]
        self._whole_ends = {end_at(each.gpu.pci_bus_id) for each in whole}
        self._ready_ends = {
            end_at(each.gpu.pci_bus_id) for each in whole if not self._is_training(each, now)
        }
        self._knows_peers = node.listed_count is not None
        self._is_fabric_partial = bool(
            self._interconnect.has_partitions
            or self._interconnect.misses_manager
            or any(each.values.get(FABRIC_STATUS) == fabric.IN_PROGRESS for each in whole)
        )

    def run(self, gpu: GpuState, stored: GpuHealth | None, now: float) -> list[Fault] | None:
        uuid = gpu.gpu.uuid
        if gpu.partitioned:  # MIG switches the links off
            return self._streaks.judge(uuid, None, gpu.read_at)
        if gpu.status is not Status.UP:
            self._streaks.forget(uuid)
        if stored is None or (links := self._links.get(uuid)) is None:
            return None
        wanted = self._wanted(links, stored)
        can_judge = self._can_judge(gpu, has_switch=SWITCH in wanted)
        if links.total >= sum(wanted.values()):
            if links.total:
                self._complete_at[uuid] = now
        elif self._is_training(gpu, now) or not can_judge:
            if can_judge and links.total < _due(links, wanted, self._whole_ends):
                self._excused.add(uuid)
            self._streaks.forget(uuid)
            return None
        due = _due(links, wanted, self._ready_ends)
        self._expected[uuid], is_short = max(due, links.total), links.total < due
        if SWITCH in wanted:
            self._is_short[uuid] = is_short
        fault = _SHARED if SWITCH in wanted and self._are_most_short() else _OWN
        return self._streaks.judge(uuid, fault if is_short else None, gpu.read_at)

    def add_figures(self, gpu: GpuState, figures: Figures) -> Figures:
        if (links := self._links.get(gpu.gpu.uuid)) is None:
            return figures
        expected = self._expected.get(gpu.gpu.uuid)
        suspected = figures.suspected + self._streaks.seen(gpu.gpu.uuid)
        if gpu.gpu.uuid in self._excused:
            figures = replace(figures, excused=(*figures.excused, _OWN))
        return replace(
            figures, nvlinks_up=links.total, nvlinks_expected=expected, suspected=suspected
        )

    def _wanted(self, links: _Links, stored: GpuHealth) -> dict[int, int]:
        """Return how many links should lead to each far end, and remember that."""
        notes = stored.notes.items()
        wanted = {int(k.removeprefix(_NOTE)): int(n) for k, n in notes if k.startswith(_NOTE)}
        alike = [each.counts for each in self._links.values() if each.kind == links.kind]
        for end, count in (*links.counts.items(), *_like_neighbours(links.counts, alike)):
            if count > wanted.get(end, 0):
                stored.notes[f"{_NOTE}{end}"] = wanted[end] = count
        return wanted

    def _is_training(self, gpu: GpuState, now: float) -> bool:
        """Whether its links may still be coming up. That is over once all have been seen up."""
        uuid, interconnect = gpu.gpu.uuid, self._interconnect
        complete_at = self._complete_at.get(uuid, -math.inf)
        if interconnect.is_recovering(uuid, now) and complete_at <= interconnect.disturbed_at[uuid]:
            return True
        has_trained = gpu.values.get(FABRIC_STATUS) == fabric.JOINED
        has_trained |= complete_at >= interconnect.loaded_at
        return interconnect.is_starting(now) and not has_trained

    def _can_judge(self, gpu: GpuState, *, has_switch: bool) -> bool:
        """Whether enough is known of the far ends: the whole fabric, or every GPU."""
        if not has_switch:
            return self._knows_peers
        is_out = gpu.values.get(FABRIC_STATUS) in (fabric.NOT_STARTED, fabric.FAILED)
        return not (is_out or self._is_fabric_partial)

    def _are_most_short(self) -> bool:
        return sum(self._is_short.values()) > max(1, len(self._is_short) / 2)


def _due(links: _Links, wanted: dict[int, int], peers: set[int]) -> int:
    """Count the links that should be up, if only those to switches and to `peers` must be."""
    return sum(
        count if end == SWITCH or end in peers else links.counts.get(end, 0)
        for end, count in wanted.items()
    )


def _links_of(gpu: GpuState) -> _Links | None:
    ends = gpu.values.get(catalogue.NVLINKS)
    if gpu.partitioned is not False or not isinstance(ends, dict):
        return None
    counts = {int(e): count for e, count in Counter(ends.values()).items() if e != UNKNOWN_END}
    return _Links((gpu.gpu.model, bool(gpu.values.get(FABRIC_STATUS))), len(ends), counts)


def _like_neighbours(own: dict[int, int], alike: list[dict[int, int]]) -> Iterable[tuple[int, int]]:
    """Say how many links the neighbours suggest for each far end."""
    if own.keys() <= {SWITCH}:
        return [(SWITCH, max(each.get(SWITCH, 0) for each in alike))]
    # Only GPUs with as many peers, and with the same number of links to each, compare.
    even = (set(each.values()) for each in alike if len(each) == len(own) and SWITCH not in each)
    most = max((min(each) for each in even if len(each) == 1), default=0)
    # A pair of cards has three bridges, and may have been given only one or two.
    if len(own) == 1 and 3 * min(own.values()) in (most, 2 * most):
        return []
    return [(end, most) for end in own]
