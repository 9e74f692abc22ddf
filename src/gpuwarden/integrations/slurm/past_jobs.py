"""Asks Slurm which jobs have ended on this node while the agent was not looking."""

import contextlib
import re
import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence

from msgspec.structs import replace

from gpuwarden.integrations.slurm.gres_detail import parse_count
from gpuwarden.integrations.slurm.job_records import label, name_labels
from gpuwarden.integrations.slurm.programs import ProgramError, Programs
from gpuwarden.integrations.slurm.state import Amount, JobRun

_ENDED_STATES = "CG,CD,CA,F,TO,NF,PR,OOM,DL"
_QUEUE_ROW = re.compile(r"^([0-9]{1,10}) ([0-9]{1,11}) ([0-9]{1,11})$", re.MULTILINE)
_FIELDS = (
    *("JobIDRaw", "JobID", "UID", "User", "Account", "Partition"),
    *("Start", "End", "NNodes", "AllocTRES", "JobName"),
)
_TRES = re.compile(r"(?:^|,)gres/(gpu|shard|mps)(?::([^=,]+))?=([0-9]{1,9})(?=,|$)")
_PART = re.compile(r"([0-9]{1,10})([_+])([0-9]{1,10})")
_LATEST = 2**36
# Parsing holds up the agent's cycle.
_MAX_ROWS = 50_000


async def ended_in_queue(
    programs: Programs, nodes: Sequence[str], since: float
) -> set[tuple[str, int]]:
    """Return the id and start of the jobs that the controller still knows. Raises ProgramError.

    It asks only for numbers, so that no job can forge a row.
    """
    output = await programs.run(
        *("squeue", "--noheader", "--all", "--states", _ENDED_STATES),
        *("--nodelist", ",".join(nodes), "--format", "%A %S %e"),
        unix_times=True,
    )
    if output.status:
        raise ProgramError.of("squeue", output)
    rows = _QUEUE_ROW.findall(output.text)
    return {(job_id, int(start)) for job_id, start, end in rows if int(end) >= since}


async def ended_in_accounting(
    programs: Programs, nodes: Sequence[str], seconds: float
) -> list[JobRun]:
    """Return the runs of the last `seconds` from the accounting database. Raises ProgramError."""
    # No job can have this in its name.
    delimiter = f"|{secrets.token_hex(8)}|"
    output = await programs.run(
        *("sacct", "--noheader", "--allusers", "--allocations", "--duplicates", "--parsable"),
        *(f"--delimiter={delimiter}", "--nodelist", ",".join(nodes), "--format", ",".join(_FIELDS)),
        *("--starttime", f"now-{round(seconds)}seconds", "--endtime", "now"),
        unix_times=True,
    )
    if output.status:
        raise ProgramError.of("sacct", output)
    return list(parse_accounting(output.text, delimiter))


def parse_accounting(text: str, delimiter: str) -> Iterator[JobRun]:
    """Parse sacct's rows, without those that are unreadable or have not begun.

    Raises ProgramError.
    """
    if text.count(delimiter) > _MAX_ROWS * len(_FIELDS):
        raise ProgramError(f"sacct lists over {_MAX_ROWS} jobs of this node; bill them from sacct")
    cells = text.split(delimiter)
    for first in range(0, len(cells) - len(_FIELDS), len(_FIELDS)):
        with contextlib.suppress(ValueError):
            yield _run_of(cells[first : first + len(_FIELDS)])


def join_resized(rows: Iterable[JobRun], seen: Mapping[str, tuple[int, float]]) -> list[JobRun]:
    """Make one run of the rows that Slurm ends and begins whenever a job changes its size.

    `seen` has a run's start and a time at which it still ran, by job id. Its first row may be
    too old to be listed.
    """
    runs: dict[tuple[str, int], JobRun] = {}
    # The start of each run, by its job and its end so far.
    starts: dict[tuple[str, int | None], int] = {}
    for row in sorted(rows, key=lambda each: (each.start or 0, each.end is None, each.end)):
        start = starts.get((row.job_id, row.start), row.start or 0)
        if (span := seen.get(row.job_id)) and span[0] <= start <= span[1]:
            start = span[0]
        first = runs.get((row.job_id, start), row)
        runs[row.job_id, start] = replace(first, start=start, end=row.end, has_ended=row.has_ended)
        starts[row.job_id, row.end] = start
    return list(runs.values())


def _run_of(row: Sequence[str]) -> JobRun:
    raw_id, shown_id, uid, user, account, partition, start, end, nodes, tres, name = row
    part = _PART.fullmatch(shown_id)
    ids = (part[1], part[3]) if part else None
    found = [Amount(kind, model, int(count)) for kind, model, count in _TRES.findall(tres.lower())]
    # A GRES with a type is listed without it too.
    typed = {each.name for each in found if each.type}
    is_running = end == "Unknown"
    began = _number(start, 0, _LATEST)
    return JobRun(
        job_id=str(_number(raw_id.strip(), 0, 2**32)),
        team=(label(user), label(account), label(partition)),
        uid=_number(uid, 0, 2**32),
        names=name_labels(name, *((ids, None) if part and part[2] == "_" else (None, ids))),
        start=began,
        end=None if is_running else _number(end, began, _LATEST),
        has_ended=not is_running,
        node_count=_number(nodes, 1, 2**32),
        gres=tuple(each for each in found if each.type or each.name not in typed),
    )


def _number(text: str, least: int, limit: int) -> int:
    if not least <= (number := parse_count(text)) < limit:
        raise ValueError(f"{number} is out of range")
    return number
