"""What the agent keeps of one GPU from cycle to cycle, and from worker to worker."""

import math
from collections.abc import Iterator

from gpuwarden.model.devices import Gpu, ProfilingState, Slice, Status
from gpuwarden.model.health import GpuState
from gpuwarden.model.sample import GpuReport, Readings
from gpuwarden.model.selector import Selector
from gpuwarden.model.snapshot import Device

_NO_READINGS = Readings()


class _Totals:
    def __init__(self, part: Slice | None) -> None:
        self.identity = part and part.identity
        self.busy_seconds: float | None = None


class GpuRecord:
    """One GPU's last report and status, and the busy time of its devices."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        # Why it is down; empty while it is up.
        self.problem = "it has not answered yet"
        # None while nobody can tell.
        self.status: Status | None = None
        # False once NVML has stopped listing it.
        self.is_listed = True
        self.answered = self._read_at = -math.inf
        # When the first sample was taken that has lacked it since it answered.
        self.missed_since = math.inf
        # The last report with readings. While the GPU is down, only its layout is used.
        self.report = GpuReport(gpu, Status.LOST)
        self._totals: dict[int | None, _Totals] = {None: _Totals(None)}

    def take(self, report: GpuReport, now: float, wall_offset: float) -> None:
        if report.status is not Status.UP:
            self.go_down(report.status, f"it is {report.status} ({report.problem})")
            return
        self.gpu, self.report, self.problem = report.gpu, report, ""
        self.status, self.answered = Status.UP, now
        self._read_at = round(report.ended + wall_offset, 3)
        # A slice that is gone loses its totals, unless the reading may have missed it.
        before = self._totals
        self._totals = dict(before) if report.layout_problem else {}
        for part, readings in self._parts():
            key = part.instance_id if part else None
            totals = before.get(key)
            if totals is None or totals.identity != (part and part.identity):
                totals = _Totals(part)
            if readings.busy_seconds is not None:
                totals.busy_seconds = (totals.busy_seconds or 0.0) + readings.busy_seconds
            self._totals[key] = totals

    def go_down(self, status: Status | None, problem: str) -> None:
        self.status, self.problem = status, problem

    def state(self) -> GpuState:
        report, up = self.report, not self.problem
        return GpuState(
            self.gpu,
            self.status,
            report.partitioned,
            tuple(each.slice for each in report.slices),
            report.board.values if up else {},
            report.began if up and not report.layout_problem else -math.inf,
        )

    def devices(self, selector: Selector) -> Iterator[Device]:
        """Yield the GPU and its slices as far as they are watched, without values if it is down."""
        up = not self.problem
        board = self.report.board if up else _NO_READINGS
        whole = 1.0 if self.report.partitioned is False else None
        for part, readings in self._parts():
            if part is None and not selector.watches_board(self.gpu):
                continue
            totals = self._totals[part.instance_id if part else None]
            readings = readings if up else _NO_READINGS
            yield Device(
                gpu=self.gpu,
                slice=part,
                up=up,
                share=part.share if part else whole,
                readings=readings,
                board=board,
                busy_seconds=_busy_seconds(readings, totals) if part or whole else None,
                allocatable=bool(part or whole),
                read_from=self.report.began,
                read_until=self.report.ended,
                read_at=self._read_at if up else None,
                problem=self.problem,
                partitioned=self.report.partitioned,
            )

    def _parts(self) -> Iterator[tuple[Slice | None, Readings]]:
        yield None, self.report.board
        for each in self.report.slices:
            yield each.slice, each.readings


def _busy_seconds(readings: Readings, totals: _Totals) -> float | None:
    """Return the total only while it is measured, since a standstill would read as idleness."""
    measuring = readings.busy_seconds is not None or readings.profiling is ProfilingState.WARMING
    if not measuring or totals.busy_seconds is None:
        return None
    return round(totals.busy_seconds, 6)
