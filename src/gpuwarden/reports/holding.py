"""The reports on one job or pod, and the list of a user's jobs."""

import re

from msgspec import Struct

from gpuwarden.reports import notes
from gpuwarden.reports.facts import findings_in
from gpuwarden.reports.figures import DeviceUse, RunFigures, Total, total_of
from gpuwarden.reports.findings import JobFinding
from gpuwarden.reports.gathering import gather, runs_of
from gpuwarden.reports.period import Period, format_time
from gpuwarden.reports.server import PrometheusClient
from gpuwarden.reports.subjects import Subject
from gpuwarden.reports.xids import add_xids


class HoldingReport(Struct):
    """The output of `report job` and `report pod`. The field names are the keys of its JSON."""

    report: str
    name: str
    job_name: str | None
    owners: list[dict[str, str]]
    start: str
    end: str
    timeline_step_seconds: float
    is_estimate: bool
    total: Total
    runs: list[RunFigures]
    devices: list[DeviceUse]
    findings: list[JobFinding]
    notes: list[str]
    warnings: list[str]


class JobList(Struct):
    """The output of `report jobs`. The field names are the keys of its JSON."""

    report: str
    user: str
    start: str
    end: str
    is_estimate: bool
    total: Total
    runs: list[RunFigures]
    notes: list[str]
    warnings: list[str]


def holding_report(server: PrometheusClient, subject: Subject, period: Period) -> HoldingReport:
    """Report what a job or pod used of each device that it held. Raises InputError."""
    found = gather(server, subject, period, by_device=True)
    add_xids(server, [each for part in found.parts for each in part.seen], found.lifetime)
    runs = sorted(runs_of(found, period), key=lambda each: (_numbers(each[0].id), each[0].run))
    devices: list[DeviceUse] = []
    for run, parts in runs:
        rows = sorted((row for part in parts for row in part.rows), key=_place)
        for row in rows:
            row.id, row.run = run.id, run.run
        devices += rows
    owners = dict.fromkeys(
        tuple((name, labels[name]) for name in subject.identity if name in labels)
        for labels in found.owners
    )
    names = dict.fromkeys(run.job_name for run, _ in runs)
    return HoldingReport(
        report=subject.kind,
        name=subject.name,
        job_name=next(filter(None, names), None),
        owners=[dict(each) for each in owners],
        start=format_time(found.lifetime.start),
        end=format_time(found.lifetime.end),
        timeline_step_seconds=round(found.lifetime.seconds / found.bars, 3),
        is_estimate=any(run.is_estimate for run, _ in runs),
        total=total_of([each.whole for each in found.parts]),
        runs=[run for run, _ in runs],
        devices=devices,
        findings=findings_in(runs),
        notes=[
            *notes.on_whole(subject, found, period),
            *notes.on_sources(found),
            *notes.on_nodes(found),
            *notes.on_devices(devices),
            *(notes.on_unmeasured(found.parts) if found.has_readings else ()),
        ],
        warnings=server.warnings,
    )


def job_list(server: PrometheusClient, subject: Subject, period: Period) -> JobList:
    """List each run of a user's jobs, the oldest first. Raises InputError."""
    found = gather(server, subject, period, by_device=False)
    runs = [run for run, _ in runs_of(found, period)]
    runs.sort(key=lambda each: (each.start, _numbers(each.id)))
    return JobList(
        report="jobs",
        user=subject.name,
        start=format_time(period.start),
        end=format_time(period.end),
        is_estimate=any(each.is_estimate for each in runs),
        total=total_of([each.whole for each in found.parts]),
        runs=runs,
        notes=list(notes.on_sources(found)),
        warnings=server.warnings,
    )


def _numbers(text: str | None) -> list[str]:
    return [each.zfill(12) for each in re.findall(r"[0-9]+", text or "")]


def _place(use: DeviceUse) -> tuple[object, ...]:
    return use.node_name or "", _numbers(use.gpu), _numbers(use.gpu_instance_id), use.uuid or ""
