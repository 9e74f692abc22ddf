"""`gpuwarden usage`. It imports rich and the agent's settings late, so that --help is quick."""

import os
import re
import time
from typing import TYPE_CHECKING, Any

import click

from gpuwarden.base.errors import InputError, located
from gpuwarden.base.text import quoted
from gpuwarden.cli.arguments import (
    agent_options,
    as_text,
    check_one_format,
    csv_option,
    json_option,
)

if TYPE_CHECKING:
    from gpuwarden.cli.usage_reader import Found, Reader
    from gpuwarden.usage.store_types import Selection

_EPILOG = """An ordinary user sees only their own records.

\b
Examples:
  gpuwarden usage --job 4711
  gpuwarden usage --pod research/training-0
  gpuwarden usage --user alice --since 7d --csv > alice.csv
"""
# A job, an array's task or a heterogeneous job's part, with what sacct or sbatch may append.
_JOB_ID = re.compile(r"([0-9]+)(?:_([0-9]+)|\+([0-9]+))?(?:\.(?:[0-9]+|batch|extern))?(?:;\S+)?")
_MAX_NAME = 512
# Slurm gives the job's GPUs to no other job until its epilog has ended.
_EPILOG_WAIT, _EPILOG_PAUSE = 10.0, 0.25


@click.command(epilog=_EPILOG)
@click.option("--job", metavar="ID", help="Only this job, such as 4711, 17_0 or 23+1.")
@click.option("--pod", metavar="NAMESPACE/NAME", help="Only the pods of this name.")
@click.option("--user", metavar="NAME", help="Only this user's jobs and processes.")
@click.option("--since", metavar="TIME", help="Only what ended since then: 90m, 7d, 2026-03-01.")
@click.option("--epilog", is_flag=True, help="In Slurm's epilog: only the job that is ending.")
@json_option
@csv_option
@agent_options
def usage(
    as_json: bool,
    as_csv: bool,
    epilog: bool,
    state_dir: str | None,
    config: str | None,
    **filters: Any,
) -> None:
    """Show what jobs, pods and users used on this node, and what went wrong or to waste.

    The command asks the running agent, or else reads its file. It needs no Prometheus.
    """
    from gpuwarden.cli import usage_display
    from gpuwarden.cli.usage_reader import Reader

    check_one_format(as_json=as_json, as_csv=as_csv)
    if epilog and any(each is not None for each in filters.values()):
        raise InputError("--epilog excludes --job, --pod, --user and --since; leave them out")
    selections = [_ending_job()] if epilog else _selections(**filters)
    reader = Reader(state_dir, config)
    found = _once_ended(reader, selections) if epilog else reader.read(selections)
    if as_json:
        usage_display.print_json(found)
    elif as_csv:
        usage_display.print_csv(found)
    else:
        usage_display.print_summary(found)


def _selections(
    job: str | None, pod: str | None, user: str | None, since: str | None
) -> list["Selection"]:
    from msgspec.structs import replace

    from gpuwarden.reports.period import parse_moment
    from gpuwarden.reports.subjects import split_pod_name
    from gpuwarden.usage.store_types import Selection

    if job is not None and pod is not None:
        raise InputError("--job excludes --pod; choose one")
    selection = Selection(job=_name("--job", job), user=_name("--user", user))
    if since is not None:
        selection = replace(selection, since=parse_moment("--since", since, time.time()))
    if pod := _name("--pod", pod):
        with located("--pod"):
            namespace, name = split_pod_name(pod)
        selection = replace(selection, namespace=namespace, pod=name)
    parts = _JOB_ID.fullmatch(selection.job or "")
    if not parts or parts[1] == selection.job:
        return [selection]
    # Another scheduler's job may have the whole text as its id.
    slurm = replace(selection, job=parts[1], array_task_id=parts[2], het_job_offset=parts[3])
    return [selection, slurm]


def _name(flag: str, text: str | None) -> str | None:
    """Check a name. An empty one, as from a script's unset variable, must not select all."""
    if text is None:
        return None
    if not 0 < len(name := as_text([text])[0].strip()) <= _MAX_NAME:
        raise InputError(f"{flag}: {quoted(name)} is not a name; give 1 to {_MAX_NAME} characters")
    return name


def _ending_job() -> "Selection":
    from gpuwarden.usage.store_types import Selection

    if not (job := os.environ.get("SLURM_JOB_ID")):
        raise InputError("--epilog needs the variable SLURM_JOB_ID; outside an epilog, give --job")
    return Selection(job=_name("SLURM_JOB_ID", job), is_one_job=True)


def _once_ended(reader: "Reader", selections: list["Selection"]) -> "Found":
    """Give the agent time to notice the job's end."""
    deadline = time.monotonic() + _EPILOG_WAIT
    while True:
        found = reader.read(selections)
        has_ended = found.records and not any(each.is_running for each in found.records)
        if has_ended or not found.is_from_agent or time.monotonic() > deadline:
            return found
        time.sleep(_EPILOG_PAUSE)
