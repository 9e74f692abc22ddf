"""dcgm-exporter's job-mapping folder: a file for each device, with a job on each line."""

import asyncio
import codecs
import errno
import math
import os
import stat
import time
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import ClassVar

from msgspec import Struct

from gpuwarden.base.threads import ReusedThread
from gpuwarden.base.timeouts import Poller
from gpuwarden.integrations import Context
from gpuwarden.model.addresses import Address, parse_device_name
from gpuwarden.model.owners import JOB_FILES, SLURM, Unresolved
from gpuwarden.model.snapshot import Device, DeviceKey, SourceStatus, next_status
from gpuwarden.owners.inventory import Inventory, Unmatched, explain_address
from gpuwarden.owners.resolver import AllocationState, DeviceOwners, ProcessView, Resolver
from gpuwarden.owners.source import LOCAL_TIMEOUT, OwnerSource
from gpuwarden.owners.use import Sharer, sharers

PERIOD = 1.0
MAX_BYTES = 65_536
MAX_JOBS = 64
MAX_ID_LENGTH = 256
MAX_FILES = 4096
_TIMEOUT = 5.0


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


class _FileTooLargeError(Exception):
    """A job file is past a limit, which the message names."""


class JobFolder(OwnerSource):
    """Reads the folder each second, and calls `changed` when its jobs or status change."""

    name = JOB_FILES

    def __init__(self, path: Path, context: Context) -> None:
        self.files = JobFiles()
        self._poller, self._thread = Poller(), ReusedThread()
        self._status: SourceStatus | None = None
        self._path = path
        self._context = context

    def start(self) -> None:
        self._context.tasks.supervise(self.name, lambda: self._poller.run(self.read), self.withdraw)

    def statuses(self) -> Sequence[SourceStatus]:
        return [self._status] if self._status else []

    async def confirm(self, moment: float, timeout: float) -> None:
        await self._poller.confirm(moment, min(timeout, LOCAL_TIMEOUT))

    async def refresh(self, timeout: float) -> None:
        await self._poller.confirm(time.monotonic(), timeout)

    def resolve(
        self, inventory: Inventory, processes: ProcessView, earlier: Sequence[Resolver]
    ) -> Resolver:
        return JobFileResolver(inventory, self.files)

    def withdraw(self, problem: str) -> None:
        """Make every device's allocation unknown."""
        self._take([], problem)

    async def read(self) -> float:
        """Read the folder, and return how long to pause."""
        stuck = f"reading {self._path} hangs; keep it on a local disk"
        alarm = asyncio.get_running_loop().call_later(_TIMEOUT, self.withdraw, stuck)
        try:
            self._take(*await self._thread.run(self._read))
        finally:
            alarm.cancel()
        return PERIOD

    def _take(self, jobs: list[FiledJob], problem: str, whole: bool = False) -> None:
        before = (self.files, self._status and self._status.problem)
        known, now = self.files.since, self._context.clock()
        self.files = JobFiles({job: known.get(job, now) for job in jobs}, whole=whole)
        self._status = next_status(self._status, JOB_FILES, problem, time.time())
        if before != (self.files, problem):
            self._context.changed()

    def _read(self) -> tuple[list[FiledJob], str, bool]:
        """Return the jobs, any problem, and whether every file could be read.

        Every file is read each time. Its time stamp can miss a quick rewrite, and inotify a mount
        or another machine's write.
        """
        try:
            with os.scandir(self._path) as entries:
                files = sorted((each.name, each.path) for each in islice(entries, MAX_FILES + 1))
        except OSError as error:
            remedy = "create it, or check its rights"
            return [], f"cannot list {self._path}: {error.strerror}; {remedy}", False
        if len(files) > MAX_FILES:
            return [], f"{self._path} has over {MAX_FILES} files; keep only job files in it", False
        jobs, problem, whole = [], "", True
        for name, path in files:
            if address := parse_device_name(name):
                try:
                    jobs += [FiledJob(name, address, each) for each in _job_ids(path)]
                except FileNotFoundError:
                    continue  # an epilog has just removed it
                except _FileTooLargeError as error:
                    # Some of its jobs would get the shares of all.
                    jobs.append(FiledJob(name, address, ""))
                    problem = f"{path} has over {error}; have the epilog remove ended jobs"
                except OSError as error:
                    whole = False
                    # Following a link would let whoever writes the folder publish any file.
                    is_link = error.errno == errno.ELOOP
                    cause = "it is a link" if is_link else error.strerror
                    problem = f"cannot read {path}: {cause}; make it a plain, readable file"
        return jobs, problem, whole


def _job_ids(path: str) -> list[str]:
    """Read a file's jobs. One that has only unusable lines gives one empty id."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
    try:
        is_plain = stat.S_ISREG(os.fstat(descriptor).st_mode)
        data = os.read(descriptor, MAX_BYTES + 1) if is_plain else b""
    finally:
        os.close(descriptor)
    if len(data) > MAX_BYTES:
        raise _FileTooLargeError("64 KiB")
    texts = (
        line.decode("utf-8-sig", errors="surrogateescape").strip()
        for line in data.splitlines()
        if len(line) <= MAX_ID_LENGTH
    )
    usable = list(dict.fromkeys(text for text in texts if text and text.isprintable()))
    if len(usable) > MAX_JOBS:
        raise _FileTooLargeError(f"{MAX_JOBS} jobs")
    return usable or ([""] if data.removeprefix(codecs.BOM_UTF8).strip() else [])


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
