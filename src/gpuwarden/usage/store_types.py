"""What goes into the store of usage records, and what comes out of it and of its socket."""

import json
from typing import Annotated, NamedTuple

import msgspec
from msgspec import Meta, Struct

from gpuwarden.model.usage import TeamCounter, UsageRecord

# Every user may connect. A connection carries one question and one answer, each a line of JSON.
SOCKET_NAME = "usage.sock"
# SQLite's integers have 64 bits.
_Number = Annotated[int, Meta(ge=0, le=2**62)]


class Stored(Struct, frozen=True):
    """What an agent goes on from."""

    # The Unix time of the last save, if there was one.
    saved_at: float | None = None
    running: list[UsageRecord] = []
    counters: list[TeamCounter] = []
    # Whatever else the counting needs after a restart.
    notes: str = ""


class Changes(NamedTuple):
    """One save. The records are JSON by their ids, and the counters JSON by their labels' JSON."""

    now: float
    running: dict[str, bytes]
    finished: dict[str, bytes]
    counters: dict[bytes, bytes]
    notes: str


class Selection(Struct, frozen=True, kw_only=True):
    """The records that meet all of these conditions. One that is None is met by all."""

    # A job's id, or that of its array or heterogeneous job.
    job: str | None = None
    # Whether `job` means no other task of its array, and no other part of it.
    is_one_job: bool = False
    array_task_id: str | None = None
    het_job_offset: str | None = None
    namespace: str | None = None
    pod: str | None = None
    user: str | None = None
    uid: _Number | None = None
    # The earliest end.
    since: float | None = None

    def matches(self, record: UsageRecord) -> bool:
        owner, details = record.owner, record.details
        is_part = self.array_task_id is not None or self.het_job_offset is not None
        parent = None if self.is_one_job else parent_job_id(record)
        ids = (parent, None if is_part else owner.get("job_id"))
        pairs = (
            (self.array_task_id, details.get("array_task_id")),
            (self.het_job_offset, details.get("het_job_offset")),
            (self.namespace, owner.get("namespace")),
            (self.pod, owner.get("pod")),
            (self.user, owner.get("user")),
            (self.uid, record.uid),
        )
        return (
            (self.job is None or self.job in ids)
            and all(wanted is None or wanted == found for wanted, found in pairs)
            and (self.since is None or record.is_running or record.end >= self.since)
        )


class RecordPage(NamedTuple):
    records: list[UsageRecord]
    # Where the next page begins, if there is one.
    next: int | None
    # How many records were left out because they are damaged.
    damaged: int = 0


class Question(Struct, frozen=True):
    selection: Selection
    # The `next` of the last answer. The first has the records that run, or wait for the disk.
    after: _Number | None = None


class RecordsAnswer(Struct, frozen=True):
    """A page of records."""

    records: list[UsageRecord] = []
    next: int | None = None
    damaged: int = 0
    # Why records may be missing.
    problem: str = ""
    has_only_own: bool = False
    refusal: str = ""


def parent_job_id(record: UsageRecord) -> str | None:
    """Return the id that sbatch printed for an array or a heterogeneous job."""
    return record.details.get("array_job_id") or record.details.get("het_job_id")


def encode(value: object) -> bytes:
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:  # a name from the file system can hold any bytes
        return json.dumps(msgspec.to_builtins(value), ensure_ascii=False).encode(errors="replace")
