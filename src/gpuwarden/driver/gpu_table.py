"""Folds the worker's samples into the present state of the node."""

import contextlib
import math
from collections import Counter
from collections.abc import Callable, Iterator
from operator import attrgetter
from pathlib import Path

from gpuwarden.driver.known_gpus import KnownGpus
from gpuwarden.driver.pauses import Pauses
from gpuwarden.driver.stalls import StallJudge
from gpuwarden.host import pci
from gpuwarden.host.device_files import DeviceFiles
from gpuwarden.model.devices import Gpu, ProfilingState, Slice, Status
from gpuwarden.model.health import GpuState
from gpuwarden.model.sample import HIDDEN, GpuReport, Outage, Readings, Sample
from gpuwarden.model.selector import Selector
from gpuwarden.model.snapshot import Device
from gpuwarden.model.units import Drop

# A worker reports a hang sooner. This holds even if workers die or change meanwhile.
MAX_SILENCE = 9.5
# A GPU that another driver has given back needs a new worker before it answers.
RETURN_GRACE = 30.0
_TOO_OLD = "its last reading is too old"
_UNLISTED = "NVML no longer lists it"
_HUNG = "it is hung (it alone has stopped answering)"
_TIMING_OUT = "its calls time out and stall the other GPUs, so it is called only rarely"
_NO_READINGS = Readings()
_INDEX = attrgetter("gpu.index")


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
        # Whether it is down only because the driver, the worker or the agent is slow.
        self.is_stalled = False
        # While the worker waits for it, and it is not known to hang: when it last answered a call.
        self.silent_since: float | None = None
        # Why it counts as hanging. That outlasts a worker, and ends with the GPU's next answer.
        self._hang = ""
        # The driver that has it in place of NVIDIA's, and when one last did.
        self.other_driver, self.passed_on_at = "", -math.inf
        # The last report with readings. While the GPU is down, only its layout is used.
        self.report = GpuReport(gpu, Status.LOST)
        # By instance id, the device's identity, its busy seconds if any, and its measured ones.
        self._totals: dict[int | None, tuple[object, float | None, float]] = {None: (None, None, 0)}

    def take(self, report: GpuReport, now: float, wall_offset: float) -> None:
        if report.status is Status.SILENT:
            self.fall_silent(report.began, f"it is silent ({report.problem})")
            return
        if report.status in (Status.TIMED_OUT, Status.PAUSED):
            self.hang(_TIMING_OUT)
            return
        self._hang = ""
        if report.status is not Status.UP:
            self.go_down(report.status, f"it is {report.status} ({report.problem})")
            return
        self.gpu, self.report, self.problem = report.gpu, report, ""
        self.status, self.answered = Status.UP, now
        self.is_stalled, self.silent_since = False, None
        self.other_driver, self.passed_on_at = "", -math.inf
        self._read_at = round(report.ended + wall_offset, 3)
        # A slice that is gone loses its totals, unless the reading may have missed it.
        before = self._totals
        self._totals = dict(before) if report.layout_problem else {}
        for part, readings in self._parts():
            key, identity = (part.instance_id, part.identity) if part else (None, None)
            earlier, total, measured = before.get(key, (identity, None, 0.0))
            if earlier != identity:
                total, measured = None, 0.0
            if readings.busy_seconds is not None:
                total = (total or 0.0) + readings.busy_seconds
            self._totals[key] = identity, total, measured + readings.measured_seconds

    def go_down(self, status: Status | None, problem: str, *, is_stall: bool = False) -> None:
        self.status, self.problem = status, problem
        self.is_stalled, self.silent_since = is_stall, None

    def hang(self, problem: str) -> None:
        self._hang = problem
        self.go_down(Status.HUNG, problem)

    def fall_silent(self, since: float, problem: str) -> None:
        if self._hang:
            self.hang(self._hang)
        else:
            self.go_down(None, problem, is_stall=True)
            self.silent_since = since

    def state(self) -> GpuState:
        report, up = self.report, not self.problem
        return GpuState(
            self.gpu,
            self.status,
            report.partitioned,
            tuple(each.slice for each in report.slices),
            report.board.values if up else {},
            report.began if up and not report.layout_problem else -math.inf,
            report.ended,
        )

    def devices(self, selector: Selector) -> Iterator[Device]:
        """Yield the GPU and its slices as far as they are watched, without values if it is down."""
        up = not self.problem
        board = self.report.board if up else _NO_READINGS
        whole = 1.0 if self.report.partitioned is False else None
        for part, readings in self._parts():
            if part is None and not selector.watches_board(self.gpu):
                continue
            _, total, measured = self._totals[part.instance_id if part else None]
            readings = readings if up else _NO_READINGS
            yield Device(
                gpu=self.gpu,
                slice=part,
                up=up,
                share=part.share if part else whole,
                readings=readings,
                board=board,
                busy_seconds=_busy_seconds(readings, total) if part or whole else None,
                allocatable=bool(part or whole),
                read_from=self.report.began,
                read_until=self.report.ended,
                read_at=self._read_at if up else None,
                measured_seconds=measured,
                problem=self.problem,
                partitioned=self.report.partitioned,
                is_passed_on=self.status is Status.PASSED_ON,
                is_stalled=self.is_stalled,
            )

    def _parts(self) -> Iterator[tuple[Slice | None, Readings]]:
        yield None, self.report.board
        for each in self.report.slices:
            yield each.slice, each.readings


def _busy_seconds(readings: Readings, total: float | None) -> float | None:
    """Return the total only while it is measured, since a standstill would read as idleness."""
    measuring = readings.busy_seconds is not None or readings.profiling is ProfilingState.WARMING
    return round(total, 6) if measuring and total is not None else None


class GpuTable:
    """The latest state of each GPU. It is kept by UUID, since an index can pass to another GPU."""

    def __init__(
        self,
        selector: Selector,
        known_gpus: KnownGpus,
        device_files: DeviceFiles,
        host_root: Path | None,
    ) -> None:
        """`host_root` is None where the GPUs may be another node's."""
        self._host_root = host_root
        self._device_files = device_files
        self._selector = selector
        self._known_gpus = known_gpus
        self._named: dict[str, GpuRecord] = {}
        self._nameless: dict[int, GpuRecord] = {}
        self.dropped = Counter[Drop]()
        # Whether every GPU that NVML lists has been reported.
        self.complete = False
        self._is_from_memory = False
        self.gpu_count = 0
        self.stalls = StallJudge()
        self.pauses = Pauses()

    def take(self, sample: Sample, wall_offset: float) -> None:
        """Apply a sample. `wall_offset` is how far the wall clock is ahead of the monotonic one."""
        if sample.gpu_count != self.gpu_count:  # an index may have passed to another GPU
            self.gpu_count = sample.gpu_count
            self.pauses.end_all()
        if self._is_from_memory:
            self._named, self._is_from_memory = {}, False
        for report in sample.reports:
            record = self._record_for(report)
            record.take(report, sample.taken, wall_offset)
            if report.status is Status.LOST and (withheld := self._why_withheld(record.gpu)):
                record.go_down(None, withheld)
            has_failed_retry = report.status is Status.SILENT and record.gpu.index in self.pauses
            if report.status is Status.TIMED_OUT or has_failed_retry:
                self.pauses.begin(record.gpu, sample.taken)
            elif report.status is Status.UP:
                self.pauses.end(record.gpu.index)
            if report.dropped:
                self.dropped.update(report.dropped)
        for record in self.records():
            if record.gpu.index in sample.alive:
                record.answered = sample.taken
            _check_silence(record, sample.taken)
            if record.gpu.index >= sample.gpu_count:
                self._unlist(record)
                self._nameless.pop(record.gpu.index, None)
        listed = [record for record in self.records() if record.is_listed]
        self.complete = [record.gpu.index for record in listed] == list(range(sample.gpu_count))
        if self.complete:
            self._fill_in_names(listed)
        for record in self._named.values():
            if record.status in (Status.LOST, Status.PASSED_ON) or not record.is_listed:
                self._look_for_other_driver(record, sample.taken)
        if sample.reports or sample.alive:  # else the worker is still within its deadline
            self._judge_silence(listed, sample.taken)

    def pause_silent(self, has_timed_out: Callable[[str], bool], now: float) -> None:
        """Pause each silent GPU whose firmware has timed out, as told by its UUID."""
        for record in self._named.values():
            is_silent = record.silent_since is not None or record.problem == _HUNG
            if is_silent and has_timed_out(record.gpu.uuid):
                record.hang(_TIMING_OUT)
                self.pauses.begin(record.gpu, now)

    def withdraw(self, problem: str, outage: Outage, now: float) -> None:
        """Remove every GPU's values because the source is down. Each keeps its identity."""
        self.stalls.take_outage(now, is_stall=outage.is_stall and not outage.is_release)
        if not (outage.is_stall or outage.is_release):  # a reload of the driver resets the GPUs
            self.pauses.end_all()
        if not self.records():  # so that their stored issues show, even without a driver
            self._named = {gpu.uuid: GpuRecord(gpu) for gpu in self._known_gpus.saved}
            self._is_from_memory = True
        for record in self.records():
            if record.is_listed:
                was_up = record.status in (Status.UP, Status.RELEASED)
                status = Status.RELEASED if outage.is_release and was_up else None
                record.go_down(status, problem, is_stall=outage.is_stall or outage.is_release)

    def expire(self, now: float) -> float:
        """Withdraw the values of GPUs that are silent. Returns when the next one may be."""
        records = self.records()
        for record in records:
            if not record.problem and now >= record.answered + MAX_SILENCE:
                # The silence may be the agent's own, which is no evidence against the GPU.
                record.go_down(None, _TOO_OLD, is_stall=True)
        answered = [record.answered for record in records if not record.problem]
        return min(answered, default=math.inf) + MAX_SILENCE

    def records(self) -> list[GpuRecord]:
        records = [*self._named.values(), *self._nameless.values()]
        return sorted(records, key=_INDEX)

    def devices(self) -> tuple[Device, ...]:
        """List the watched GPUs and slices, as yet without health or owners."""
        return tuple(each for record in self.records() for each in record.devices(self._selector))

    def states(self) -> list[GpuState]:
        """List the GPUs for the health checks."""
        return [each.state() for each in self.records() if self._selector.concerns(each.gpu)]

    def _look_for_other_driver(self, record: GpuRecord, now: float) -> None:
        """NVML loses a GPU that is passed to a virtual machine, but that is no fault."""
        driver = ""
        if self._host_root and record.gpu.pci_bus_id:
            with contextlib.suppress(OSError):
                driver = pci.bound_driver(self._host_root, record.gpu.pci_bus_id)
        record.other_driver = "" if driver == pci.NVIDIA_DRIVER else driver
        if record.other_driver:
            record.passed_on_at = now
            record.go_down(Status.PASSED_ON, f"the driver {driver} has it")
        elif now < record.passed_on_at + RETURN_GRACE:
            record.go_down(Status.PASSED_ON, "another driver has just given it back")
        elif record.status is Status.PASSED_ON:
            record.go_down(Status.LOST, "it has not come back from another driver")

    def _judge_silence(self, listed: list[GpuRecord], taken: float) -> None:
        silent = {e.gpu.index: e.silent_since for e in listed if e.silent_since is not None}
        # The worker reports a GPU that is not watched as up, without calling it.
        answered = (e for e in listed if e.answered == taken and self._selector.concerns(e.gpu))
        hanging = self.stalls.take_sample(
            taken, silent, others_answered=any(answered), is_only_gpu=self.gpu_count == 1
        )
        for record in listed:
            if record.gpu.index == hanging:
                record.hang(_HUNG)

    def _record_for(self, report: GpuReport) -> GpuRecord:
        index, uuid = report.gpu.index, report.gpu.uuid
        here = [record for record in self._named.values() if record.gpu.index == index]
        if not uuid:
            # A new worker cannot name a GPU that is down, but the last one did.
            last = next((each for each in here if each.is_listed), None)
            return last or self._nameless.setdefault(index, GpuRecord(Gpu(index)))
        self._nameless.pop(index, None)
        for record in here:
            if record.gpu.uuid != uuid:
                self._unlist(record)
        if uuid not in self._named:
            self._named[uuid] = GpuRecord(report.gpu)
        self._named[uuid].gpu, self._named[uuid].is_listed = report.gpu, True
        return self._named[uuid]

    def _unlist(self, record: GpuRecord) -> None:
        """Mark a GPU as lost, unless it is or was merely hidden from the agent's container."""
        if withheld := self._why_withheld(record.gpu):
            record.go_down(None, withheld)
        elif record.is_listed:
            record.go_down(Status.LOST, _UNLISTED)
        record.is_listed = False

    def _why_withheld(self, gpu: Gpu) -> str:
        if gpu.minor is None or not self._device_files.is_withheld(gpu.minor):
            return ""
        path = self._device_files.path_of(gpu.minor)
        return f"{HIDDEN}, which cannot open {path}; give its container every GPU, and restart it"

    def _fill_in_names(self, listed: list[GpuRecord]) -> None:
        named = [record.gpu for record in listed if record.gpu.uuid]
        for index, record in list(self._nameless.items()):
            gpu = self._known_gpus.name(index, len(listed), named)
            if gpu is None or gpu.uuid in self._named:
                continue
            record.gpu = gpu
            if gpu.uuid:
                self._named[gpu.uuid] = self._nameless.pop(index)
        if self._nameless:
            return
        gpus = [record.gpu for record in listed]
        missing = self._known_gpus.missing(gpus)
        for gpu in missing:
            self._unlist(self._named.setdefault(gpu.uuid, GpuRecord(gpu)))
        if not missing:
            self._known_gpus.remember(gpus)


def _check_silence(record: GpuRecord, taken: float) -> None:
    """Count a GPU as silent that is long overdue, once a sample has come without it."""
    if record.problem in ("", _TOO_OLD) and taken >= record.answered + MAX_SILENCE:
        record.fall_silent(record.answered, "it has stopped answering")
