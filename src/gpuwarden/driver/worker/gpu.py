"""Reads the GPU at one index, through its losses, returns and resets."""

import time
from collections import deque
from collections.abc import Callable

from pynvml import NVMLError

from gpuwarden.driver.protocol import DropBaseline, ReadConfig
from gpuwarden.driver.worker import errors
from gpuwarden.driver.worker.device import answers
from gpuwarden.driver.worker.gpu_session import GpuSession
from gpuwarden.driver.worker.xids import XidBuffer, XidWatcher
from gpuwarden.model import catalogue
from gpuwarden.model.devices import Gpu, Status
from gpuwarden.model.sample import GpuReport


class GpuReader:
    """Opens new sessions as needed. One thread reads; any may use the rest of its interface."""

    def __init__(
        self,
        index: int,
        config: ReadConfig,
        events: XidBuffer,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.gpu = Gpu(index)
        self.has_slices = False
        self.xids = XidWatcher(events, clock)
        self.with_processes = config.with_processes
        # Makes the next reading include the setup, which is otherwise read rarely.
        self.wants_all = False
        self.config = config
        self._clock = clock
        self._session: GpuSession | None = None
        self._energy = 0.0
        self._baselines_to_drop: deque[int | None] = deque(maxlen=1000)

    def read(self) -> GpuReport:
        """Read the GPU, or report why it is down. Raises DriverGoneError."""
        self.xids.had_xid = False
        had_handle = self._session is not None
        report = self._attempt()
        energy = report.board.number(catalogue.ENERGY)
        # A reset starts the energy counter again. After it, or after a change of the MIG mode,
        # the handle may be all that died.
        was_reset = energy is not None and energy < self._energy
        if had_handle and (report.status is not Status.UP or was_reset):
            self.close()
            report = self._attempt()
        if (energy := report.board.number(catalogue.ENERGY)) is not None:
            self._energy = energy
        return report

    def check(self) -> GpuReport | None:
        """Check the GPU between cycles. Returns a full report only if it fails or had an XID."""
        session = self._session
        if session and not session.watched:
            return None
        # An XID is the sign that the driver's recovery action may have changed.
        if session and not self.xids.had_xid and answers(session.handle):
            session.note_utilisation()
            return None
        return self.read()

    def drop_baseline(self, request: DropBaseline) -> None:
        if request.gpu_uuid == self.gpu.uuid:
            self._baselines_to_drop.append(request.instance_id)

    def close(self) -> None:
        if self._session:
            self._session.close()
            self._session = None

    def _attempt(self) -> GpuReport:
        in_full, self.wants_all = self.wants_all, False
        try:
            session = self._session or self._attach()
            self._session, self.gpu = session, session.gpu
            session.follow(self.config)
            while self._baselines_to_drop:
                session.drop_baseline(self._baselines_to_drop.popleft())
            report = session.read(self.with_processes, in_full=in_full)
        except NVMLError as error:
            self.close()
            if error.value in errors.DRIVER_GONE:
                raise errors.DriverGoneError(errors.explain_outage(error)) from error
            status = errors.STATUS_OF.get(error.value, Status.LOST)
            return GpuReport(self.gpu, status, errors.describe(error.value))
        self.gpu, self.has_slices = report.gpu, bool(report.partitioned)
        return report

    def _attach(self) -> GpuSession:
        session = GpuSession(self.gpu.index, self.config, self._clock)
        if session.watched:
            self.xids.follow(session.handle, session.gpu.uuid)
        return session
