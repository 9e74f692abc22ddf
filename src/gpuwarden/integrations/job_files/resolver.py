"""The claims in the job-mapping folder."""

import math
from collections import defaultdict

from gpuwarden.integrations.job_files.state import FiledJob, JobFiles
from gpuwarden.model.owners import JOB_FILES, Unresolved
from gpuwarden.model.snapshot import Device, DeviceKey
from gpuwarden.owners.inventory import Inventory, Unmatched
from gpuwarden.owners.resolver import AllocationState, DeviceClaims, Resolver
from gpuwarden.owners.use import Sharer, sharers


class JobFileResolver(Resolver):
    source = JOB_FILES

    def __init__(self, inventory: Inventory, files: JobFiles) -> None:
        super().__init__(inventory, is_known=files.whole or bool(files.since))
        self._whole = files.whole
        self._claimed: set[DeviceKey] = set()
        self._proven: dict[DeviceKey, dict[str, float]] = defaultdict(dict)
        self.filed: dict[str, FiledJob] = {}
        for job, since in files.since.items():
            named = f"the job file {job.file}"
            self.filed[named] = job
            found = inventory.find(job.address)
            if isinstance(found, Device) and not job.job_id:
                found = Unmatched(Unresolved.UNKNOWN_NAME, [found])
            if isinstance(found, Unmatched):
                self._note_miss(named, found, since)
                continue
            self._claimed.add(found.key)
            if self._note_claim(named, found, since):
                self._proven[found.key][job.job_id] = since

    def tenancy(self, device: Device) -> DeviceClaims:
        jobs = self._proven[device.key]
        members = [Sharer((("job_id", job),), 1 / len(jobs), None) for job in sorted(jobs)]
        vote = (
            AllocationState.FREE
            if self._whole and not self._is_in_doubt(device)
            else AllocationState.UNKNOWN
        )
        pids = [process.pid for process in device.readings.processes or ()]
        if device.key in self._claimed:
            vote = AllocationState.HELD
        return DeviceClaims(
            sharers(JOB_FILES, members, device.readings),
            vote,
            max(jobs.values(), default=-math.inf),
            # Nothing tells such a job's processes from the host's.
            dict.fromkeys(pids if vote is AllocationState.HELD else ()),
        )
