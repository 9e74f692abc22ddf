"""Prints usage records as a table with findings, as JSON or as CSV."""

from collections.abc import Iterable, Iterator, Sequence

import click

from gpuwarden.base.durations import format_duration
from gpuwarden.cli.arguments import say, warn
from gpuwarden.cli.json_output import to_json
from gpuwarden.cli.report_output import (
    ESTIMATED_ENERGY,
    USE_NUMBERS,
    print_findings,
    print_table,
    to_csv,
    use_cells,
)
from gpuwarden.cli.usage_reader import Found
from gpuwarden.model.status_words import UNKNOWN
from gpuwarden.model.usage import UsageRecord
from gpuwarden.reports import records as figures
from gpuwarden.reports.period import format_time

VERSION = 1
_MAX_ROWS = 200
_COLUMNS = (
    *("id", "node_name", "source", "job_id", "user", "account", "partition"),
    *("job_name", "array_job_id", "array_task_id", "het_job_id", "het_job_offset", "run"),
    *("namespace", "pod", "pod_uid", "gpu", "uuid", "gpu_instance_id", "model", "profile"),
    *("start", "end", "is_running", "was_shared"),
    *("gpu_seconds", "measured_gpu_seconds", "busy_gpu_seconds"),
    *("energy_joules", "energy_is_estimate", "peak_memory_bytes"),
    *("throttled_seconds", "xids", "issues", "container"),
)


def print_json(found: Found) -> None:
    """Print one record on each line, which is quick for any number of them."""
    findings = [
        {"owner": run[0].owner, "details": run[0].details}
        | {"kind": each.kind, "cause": each.cause, "text": each.text}
        for run in figures.runs_of(found.records)
        for each in figures.findings_of_run(run)
    ]
    click.echo(f'{{"version": {VERSION}, "records": [', nl=False)
    _print_items(found.records)
    if findings:
        click.echo(', "findings": [', nl=False)
        _print_items(findings)
    click.echo("}")
    _warn(found)


def _print_items(items: Sequence[object]) -> None:
    for number, item in enumerate(items):
        click.echo(f"{',' if number else ''}\n  {to_json(item, indent=None)}", nl=False)
    click.echo("\n]" if items else "]", nl=False)


def print_csv(found: Found) -> None:
    click.echo(to_csv(map(_csv_row, found.records), _COLUMNS), nl=False)
    _warn(found)


def _csv_row(record: UsageRecord) -> dict[str, object]:
    gpu, throttled = record.gpu, record.throttled_seconds.items()
    return {
        **record.owner,
        **record.details,
        **{name: getattr(record, name) for name in _COLUMNS if hasattr(record, name)},
        "gpu": gpu.index,
        "uuid": gpu.uuid,
        "gpu_instance_id": gpu.instance_id,
        "model": gpu.model,
        "profile": gpu.profile,
        "start": format_time(record.start),
        "end": format_time(record.end),
        "throttled_seconds": " ".join(f"{why}={seconds}" for why, seconds in throttled if seconds),
        "xids": " ".join(str(each.code) for each in record.xids),
        "issues": " ".join(each.reason for each in record.issues),
    }


def _warn(found: Found) -> None:
    for warning in found.warnings:
        warn(warning)


def print_summary(found: Found) -> None:
    records = found.records
    _warn(found)
    if not records:
        own = " An ordinary user sees only their own." if found.has_only_own else ""
        say(f"No usage record on this node matches.{own}")
        return
    shown = records[-_MAX_ROWS:]
    nodes = ", ".join(dict.fromkeys(each.node_name for each in records))
    end = max(each.end for each in records)
    say(f"GPU use on {nodes}, {format_time(records[0].start)} to {format_time(end)}")
    has_runs = any(each.details.get("run", "0") != "0" for each in shown)
    rows = [_row(each, has_runs=has_runs) for each in shown]
    if len(records) > 1:
        rows += (
            {"Owner": title} | use_cells(figures.total_of(part)) for title, part in _totals(records)
        )
    print_table(rows, USE_NUMBERS)
    for note in _notes(records):
        say(note)
    ids = {each.id for each in shown}
    runs = [run for run in figures.runs_of(records) if any(each.id in ids for each in run)]
    print_findings(list(_findings(runs, has_runs=has_runs)))


def _totals(records: Sequence[UsageRecord]) -> list[tuple[str, Sequence[UsageRecord]]]:
    """Group the records for the totals. Use on the host may overlap a job's, so it stays apart."""
    used = [each for each in records if figures.is_of_host(each)]
    given = [each for each in records if not figures.is_of_host(each)]
    if used and given:
        return [("Total allocated", given), ("Total not allocated", used)]
    return [("Total", records)]


def _row(record: UsageRecord, *, has_runs: bool) -> dict[str, str]:
    return {
        "Owner": figures.title_of(record),
        "Name": record.details.get("job_name", ""),
        "User": record.owner.get("user", ""),
        "Run": record.details.get("run", "") if has_runs else "",
        "GPU": figures.device_of(record),
        "Type": record.gpu.profile or record.gpu.model or UNKNOWN,
        "Start": format_time(record.start),
        "Held": format_duration(record.end - record.start),
        **use_cells(figures.total_of([record])),
        "State": "running" if record.is_running else "",
    }


def _notes(records: Sequence[UsageRecord]) -> Iterator[str]:
    if len(records) > _MAX_ROWS:
        yield (
            f"The total covers all {len(records)} records, and the rows and findings the last "
            f"{_MAX_ROWS}. --csv and --json give all."
        )
    if figures.total_of(records).energy_is_estimate:
        yield ESTIMATED_ENERGY
    if any(each.gpu.index is None for each in records):
        yield "An unknown GPU was held while the agent did not see it. Only the times are known."
    if part := figures.unmeasured_part(records):
        yield (
            f"{part:.0%} of this time was not measured. Activity and peak memory leave it out. "
            "The energy may be too low."
        )


def _findings(runs: Sequence[Sequence[UsageRecord]], *, has_runs: bool) -> Iterable[str]:
    for run in runs:
        title = figures.title_of(run[0])
        if has_runs and "run" in run[0].details:
            title += f", run {run[0].details['run']}"
        for finding in figures.findings_of_run(run):
            yield f"{title}: {finding.text}" if len(runs) > 1 else finding.text
