"""The pod or job of each process on the GPUs."""

from functools import partial

from gpuwarden.base.threads import SerialIO
from gpuwarden.host.processes import HostProcesses
from gpuwarden.model.owners import Origin
from gpuwarden.model.sample import Sample

_TIMEOUT = 0.5


class OriginTable:
    """Keeps the origins of each GPU's last report."""

    def __init__(self, processes: HostProcesses) -> None:
        self.processes = processes
        self._io = SerialIO(_TIMEOUT)
        # By GPU index and PID. None for a GPU whose processes could not be looked up.
        self._by_gpu: dict[int, dict[int, Origin] | None] = {}

    @property
    def is_complete(self) -> bool:
        return None not in self._by_gpu.values()

    async def look_up(self, sample: Sample) -> None:
        """Look up a sample's processes at once, while their PIDs still mean the same ones."""
        pids = [pid for report in sample.reports for pid in report.pids]
        try:
            origins = await self._io.run(partial(self.processes.origins, pids)) if pids else {}
        except OSError:
            origins = None
        self.take(sample, origins)

    def take(self, sample: Sample, origins: dict[int, Origin] | None) -> None:
        for report in sample.reports:
            pids, known = report.pids, origins or {}
            found = {pid: known[pid] for pid in pids if pid in known}
            self._by_gpu[report.gpu.index] = None if pids and origins is None else found

    def by_pid(self) -> dict[int, Origin]:
        return {pid: e for found in self._by_gpu.values() for pid, e in (found or {}).items()}
