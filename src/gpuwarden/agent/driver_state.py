"""Whether the driver answers, and what that means for /ready and /health."""

import math
import time
from dataclasses import dataclass

from msgspec.structs import replace

from gpuwarden.driver.supervisor import Supervisor
from gpuwarden.host.device_files import DeviceFiles
from gpuwarden.model.sample import Outage, Sample
from gpuwarden.model.snapshot import SourceStatus, WorkerCounts, status_after
from gpuwarden.model.units import Drop

# The supervisor sends a message more often than this. If it does not, the values go all the same.
VALUE_LIFETIME = 10.0
# What a reset may take besides nvidia-smi, with the driver released.
_RELEASE_ALLOWANCE = 120.0


@dataclass
class DriverState:
    supervisor: Supervisor
    # Those that its workers need. None where DCGM is the only source.
    device_files: DeviceFiles | None
    reset_timeout: float
    # When the last values must be withdrawn.
    expires: float
    # Whether a repair has closed the driver.
    is_released: bool = False
    # Whether it is down only because NVML's list is empty.
    lists_no_gpu: bool = False
    # Names a device file that the agent could open before, and no longer can.
    revoked_access: str | None = None
    _release_ends: float = math.inf

    def __post_init__(self) -> None:
        self.status = SourceStatus(self.supervisor.name, False, "starting", None)
        # DCGM's GPUs may be another node's.
        self.is_local = self.device_files is not None

    def check(self, message: Sample | Outage, now: float) -> Sample | Outage:
        """Return the message, but an outage in place of a release that outlasts any reset."""
        self._check_access(message)
        if isinstance(message, Sample) or not message.is_release:
            self._release_ends = math.inf
            return message
        longest = self.reset_timeout + _RELEASE_ALLOWANCE
        self._release_ends = min(self._release_ends, now + longest)
        if now <= self._release_ends:
            return message
        return Outage(f"a repair has kept the driver released for over {longest:g} s; see the log")

    def take(self, message: Sample | Outage, dropped: dict[Drop, int], now: float) -> None:
        """Update the status from a checked message."""
        supervisor = self.supervisor
        taken = message.taken if isinstance(message, Sample) else now
        status = status_after(self.status, supervisor.name, message, taken + time.time() - now)
        counts = WorkerCounts(
            dropped, supervisor.restarts, supervisor.abandoned, supervisor.drop_reasons
        )
        self.status = replace(status, worker=counts)
        self.expires = taken + VALUE_LIFETIME
        self.is_released = isinstance(message, Outage) and message.is_release
        self.lists_no_gpu = isinstance(message, Outage) and message.lists_no_gpu

    def _check_access(self, message: Sample | Outage) -> None:
        reports = message.reports if isinstance(message, Sample) else ()
        minors = (each.gpu.minor for each in reports if each.gpu.minor is not None)
        self.revoked_access = None
        if self.device_files and (revoked := self.device_files.revoked(minors)):
            self.revoked_access = (
                f"the agent can no longer open {revoked[0]}, as happens to a container on "
                "'systemctl daemon-reload'; restart it"
            )
