"""Reads a job's record from `scontrol show job -d` or `squeue --json`."""

import contextlib
import re
from collections.abc import Iterable, Sequence
from typing import Annotated, NamedTuple

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from gpuwarden.integrations.slurm.gres_detail import parse_amounts, parse_grants
from gpuwarden.integrations.slurm.hostlist import MAX_NAMES, expand
from gpuwarden.integrations.slurm.state import Allocation, Amount, JobRun
from gpuwarden.model.owners import Labels

_MAX_LABEL = 256
# For one job. Nodes that were given the same GRES count as one node.
_MAX_GRANTS = 100_000
_MAX_RESOURCES = 4 * 2**20
_HOLDING = frozenset(("RUNNING", "SUSPENDED", "CONFIGURING", "STOPPED", "SIGNALING", "RESIZING"))
_FAILED = frozenset(("FAILED", "NODE_FAIL", "BOOT_FAIL", "OUT_OF_MEMORY"))
_ENDED = _FAILED | {"COMPLETED", "CANCELLED", "TIMEOUT", "PREEMPTED", "DEADLINE"}
_NODE_LINE = re.compile(r"^ +Nodes=(\S+) CPU_IDs=\S* Mem=[0-9]+ GRES=(.*)$", re.MULTILINE)
# Slurm writes all of it before the name.
_HEAD = re.compile(
    r"JobId=[0-9]+ (?:ArrayJobId=([0-9]{1,10}) ArrayTaskId=([0-9]{1,10}) )?"
    r"(?:ArrayTaskThrottle=\S+ )?"
    r"(?:HetJobId=([0-9]{1,10}) HetJobOffset=([0-9]{1,10}) )?JobName=(.*)"
)
_UNIX_TIMES = re.compile(r"^   StartTime=[0-9]+ ", re.MULTILINE)


class JobRecord(NamedTuple):
    """The controller's record of a job. One that is starting or ending has no `allocation`."""

    job_id: str
    sluid: str
    allocation: Allocation | None
    # None for a job that is waiting to run.
    run: JobRun | None = None


def parse_text(text: str) -> JobRecord:
    """Parse scontrol's text. Raises ValueError unless it is one job's, and unambiguous.

    A job's name, comment or command can add lines, but cannot take Slurm's own away. So a line
    whose beginning occurs once is Slurm's, and so is all between two such lines in the resource
    section, where users write nothing.
    """

    def only(beginning: str, rest: str = "") -> re.Match[str]:
        is_alone = text.startswith(beginning) + text.count(f"\n{beginning}") == 1
        line = re.search(f"^{beginning}{rest}", text, re.MULTILINE) if is_alone else None
        if line is None:
            raise ValueError(f"it does not have exactly one {beginning.strip()}")
        return line

    job_id = only("JobId=", r"([0-9]{1,10}) ")[1]
    sluids = re.findall(r"^   SLUID=(\S+)$", text, re.MULTILINE)
    resources = text[only("   Socks/Node=").end() : only("   MinCPUsNode=").start()]
    state = only("   JobState=", r"([A-Z_]+) ")[1]
    user, uid = only("   UserId=", r"(.*?)\(([0-9]{1,10})\) GroupId=").groups()
    account = only("   Priority=", r"\S+ Nice=\S+ Account=(.*?) QOS=")[1]
    partition = only("   Partition=", r"(\S+) ")[1]
    restarts, start, end = None, None, None
    if "\n   Requeue=" in text:
        restarts = int(only("   Requeue=", r"\S+ Restarts=([0-9]{1,10}) ")[1])
    # A wrapper may not pass SLURM_TIME_FORMAT on, and the usual format lacks the time zone.
    if _UNIX_TIMES.search(text):
        first, last = only("   StartTime=", r"([0-9]{1,11}) EndTime=([0-9]{1,11})?").groups()
        start, end = int(first), int(last) if last else None
    details, team = _by_node(resources), (label(user), label(account), label(partition))
    head, total = _HEAD.match(text), re.search(r"^   JOB_GRES=(.*)$", resources, re.MULTILINE)
    run = JobRun(
        job_id=job_id,
        team=team,
        uid=int(uid),
        names=name_labels(head[5], (head[1], head[2]), (head[3], head[4])) if head else (),
        restarts=restarts,
        start=start,
        end=end,
        gres=parse_amounts(total[1]) if total else (),
    )
    return _record(run, sluids[0] if len(sluids) == 1 else "", {state}, details)


def name_labels(name: str, array: Sequence[object] | None, het: Sequence[object] | None) -> Labels:
    """Label a job with the first line of its name, and with its whole job's id and its part."""
    labels = {"job_name": name.partition("\n")[0][:_MAX_LABEL]}
    pairs = {("array_job_id", "array_task_id"): array, ("het_job_id", "het_job_offset"): het}
    for names, ids in pairs.items():
        if ids and ids[0] and ids[1] is not None:
            labels.update(zip(names, map(str, ids), strict=True))
    return tuple(each for each in labels.items() if each[1])


def _by_node(resources: str) -> list[tuple[list[str], str]]:
    _check_length(len(resources))
    details, room = [], MAX_NAMES
    for line in _NODE_LINE.finditer(resources):
        if not (nodes := expand(line[1], room)):
            raise ValueError("a line of its resources names no node")
        details.append((nodes, line[2]))
        room -= len(nodes)
    return details


def _check_length(length: int) -> None:
    if length > _MAX_RESOURCES:
        raise ValueError("its list of resources is longer than 4 MiB")


def narrower_name(text: str, job_id: str) -> str | None:
    """Name the one array task or heterogeneous component that shares the whole job's id."""
    if task := re.search(
        rf"^JobId={job_id} ArrayJobId={job_id} ArrayTaskId=([0-9]{{1,10}}) ", text, re.M
    ):
        return f"{job_id}_{task[1]}"
    return f"{job_id}+0" if text.startswith(f"JobId={job_id} HetJobId={job_id} ") else None


class _NodeList(Struct):
    list: str = ""


class _Resources(Struct):
    nodes: str | _NodeList = ""


class _Step(Struct):
    sluid: str | None = None


class _Number(Struct):
    """How Slurm writes a number from 23.02 on."""

    set: bool = True
    number: int | None = None


def _plain(value: int | _Number | None) -> int | None:
    number = (value.number if value.set else None) if isinstance(value, _Number) else value
    return number if number is not None and 0 <= number < 2**36 else None


class _Job(Struct):
    job_id: Annotated[int, Meta(ge=0, lt=2**32)]
    job_state: str | list[str]
    user_name: str = ""
    user_id: int | None = None
    account: str = ""
    partition: str = ""
    nodes: str = ""
    job_resources: _Resources | None = None
    gres_detail: list[str] = []
    step_id: _Step | None = None
    name: str = ""
    tres_per_node: str = ""
    restart_cnt: int | _Number | None = None
    start_time: int | _Number | None = None
    end_time: int | _Number | None = None
    array_job_id: int | _Number | None = None
    array_task_id: int | _Number | None = None
    het_job_id: int | _Number | None = None
    het_job_offset: int | _Number | None = None


class _Queue(Struct):
    jobs: list[_Job]


def parse_json(text: str, wanted: Iterable[str]) -> list[JobRecord]:
    """Return the readable jobs with these ids or SLUIDs. Raises ValueError on other JSON."""
    try:
        jobs = msgspec.json.decode(text, type=_Queue).jobs
    except RecursionError as error:
        raise ValueError("it is nested too deeply") from error
    names, records = set(wanted), []
    for job in {job.job_id: job for job in jobs}.values():
        sluid = (job.step_id and job.step_id.sluid) or ""
        if not names.isdisjoint((str(job.job_id), sluid)):
            with contextlib.suppress(ValueError):  # it must not cost the others their owners
                records.append(_from_json(job, sluid))
    return records


def _from_json(job: _Job, sluid: str) -> JobRecord:
    listed = job.job_resources.nodes if job.job_resources else ""
    nodes = expand((listed if isinstance(listed, str) else listed.list) or job.nodes)
    _check_length(sum(map(len, job.gres_detail)))
    details = job.gres_detail or [""] * len(nodes)
    by_node = [([node], each) for node, each in zip(nodes, details, strict=True)]
    states = {job.job_state} if isinstance(job.job_state, str) else set(job.job_state)
    user = job.user_name or ("" if job.user_id is None else str(job.user_id))
    array = _plain(job.array_job_id), _plain(job.array_task_id)
    run = JobRun(
        job_id=str(job.job_id),
        team=(label(user), label(job.account), label(job.partition)),
        uid=_plain(job.user_id),
        names=name_labels(job.name, array, (_plain(job.het_job_id), _plain(job.het_job_offset))),
        restarts=_plain(job.restart_cnt),
        start=_plain(job.start_time) or None,
        end=_plain(job.end_time) or None,
        gres=parse_amounts(job.tres_per_node, len(nodes)),
    )
    return _record(run, sluid, states, by_node)


def _record(
    run: JobRun, sluid: str, states: set[str], details: list[tuple[list[str], str]]
) -> JobRecord:
    """Complete a run, whose `end` may be only its time limit. `details` are GRES by nodes."""
    is_completing = "COMPLETING" in states
    if not (is_completing or states & (_HOLDING | _ENDED)):
        return JobRecord(run.job_id, sluid, None)
    allocation = None if is_completing else _allocation(run, states, details)
    has_ended = is_completing or not states & _HOLDING
    nodes = frozenset(node for names, _ in details for node in names)
    holds_any = allocation is not None and any(grants for _, grants in allocation.grants)
    run = replace(
        run,
        end=run.end if has_ended and run.start and run.start <= (run.end or 0) else None,
        has_ended=has_ended,
        nodes=nodes,
        node_count=len(nodes) or 1,
        gres=run.gres or ((Amount("gpu", "", 0),) if holds_any else ()),
    )
    return JobRecord(run.job_id, sluid, allocation, run)


def _allocation(run: JobRun, states: set[str], details: list[tuple[list[str], str]]) -> Allocation:
    by_detail: dict[str, set[str]] = {}
    if states & _HOLDING:
        if not details:
            raise ValueError("it has no line for any node")
        for nodes, detail in details:
            by_detail.setdefault(detail, set()).update(nodes)
    grants, room = [], _MAX_GRANTS
    for detail, names in by_detail.items():
        given = parse_grants(detail)
        grants.append((frozenset(names), given))
        if (room := room - len(given)) < 0:
            raise ValueError(f"it lists over {_MAX_GRANTS} devices")
    return Allocation(run.job_id, *run.team, tuple(grants))


def label(text: str) -> str:
    """Return a name as a label value, which is empty if the name is too long.

    Without accounting, users choose their account's name. Refusing the record would let them hide
    a job, and a shortened name might be someone else's.
    """
    return "" if text == "(null)" or len(text) > _MAX_LABEL else text
