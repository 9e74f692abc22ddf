"""Matches the job files to the devices."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import ClassVar

from msgspec import Struct

from gpuwarden.model.addresses import Address
from gpuwarden.model.owners import JOB_FILES, SLURM, Unresolved
from gpuwarden.model.snapshot import Device, DeviceKey
from gpuwarden.owners.explain import explain_address
from gpuwarden.owners.inventory import Inventory, Unmatched
from gpuwarden.owners.resolver import AllocationState, DeviceOwners, Resolver
from gpuwarden.owners.use import Sharer, sharers


class FiledJob(Struct, frozen=True):
    """One line of a job file."""

    file: str
    address: Address
    # Empty for a file that has lines, but no usable one.
    job_id: str


class JobFiles(Struct, frozen=True):
    """The folder's contents at the last look."""

    # For each line, since when it has been there without a break.
    since: dict[FiledJob, float] = {}
    # False when the folder, or a file in it, could not be read.
    whole: bool = False


class JobFileResolver(Resolver):
    """The jobs of one reading of the folder."""

    source = JOB_FILES
    reasons: ClassVar = {
        **Resolver.reasons,
        Unresolved.UNKNOWN_NAME: "no line of it is usable; write up to 256 printable bytes on each",
    }
    # A prolog may still be writing job files for the jobs that Slurm itself names.
    yields_to = (SLURM,)

    def __init__(self, inventory: Inventory, files: JobFiles) -> None:
        super().__init__(inventory, is_known=files.whole or bool(files.since))
        self._whole = files.whole
        self._allocated: set[DeviceKey] = set()
        self._proven: dict[DeviceKey, dict[str, float]] = defaultdict(dict)
        self._filed: dict[Hashable, FiledJob] = {}
        for job, since in files.since.items():
            named = f"the job file {job.file}"
            self._filed[named] = job
            found = inventory.find(job.address)
            if isinstance(found, Device) and not job.job_id:
                found = Unmatched(Unresolved.UNKNOWN_NAME, [found])
            if isinstance(found, Unmatched):
                self.reject(named, found, since)
                continue
            self._allocated.add(found.key)
            if self.accept(named, found, since):
                self._proven[found.key][job.job_id] = since

    def owners_of(self, device: Device) -> DeviceOwners:
        jobs = self._proven[device.key]
        parts = [Sharer((("job_id", job),), 1 / len(jobs), None) for job in sorted(jobs)]
        owners = sharers(JOB_FILES, parts, device.readings)
        is_free = self._whole and not self.is_in_doubt(device)
        state = AllocationState.FREE if is_free else AllocationState.UNKNOWN
        pids = []
        if device.key in self._allocated:
            state = AllocationState.HELD
            # Nothing tells such a job's processes from the host's.
            pids = [process.pid for process in device.readings.processes or ()]
        since = max(jobs.values(), default=-math.inf)
        return DeviceOwners(owners, state, since, dict.fromkeys(pids))

    def explain(self, allocation: Hashable) -> Iterator[str]:
        job = self._filed[allocation]
        yield f"{allocation} " + (f"names job {job.job_id}" if job.job_id else "has no usable line")
        yield from explain_address("its name", job.address, self.inventory)
