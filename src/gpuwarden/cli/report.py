"""`gpuwarden report`, and its reports on jobs and pods."""

from typing import Any

import click

from gpuwarden.cli import report_jobs, report_teams
from gpuwarden.cli.arguments import warn
from gpuwarden.cli.json_output import to_json
from gpuwarden.cli.report_options import report_command, request
from gpuwarden.reports import subjects
from gpuwarden.reports.holding import HoldingReport, JobList, holding_report, job_list

_EXAMPLES = """\b
Examples:
  gpuwarden report job 4711 --prometheus http://prometheus:9090
  gpuwarden report jobs --user ada --prometheus http://prometheus:9090
  gpuwarden report usage --by account --prometheus http://prometheus:9090
  gpuwarden report idle --by account --prometheus http://prometheus:9090
"""


@click.group(epilog=_EXAMPLES)
def report() -> None:
    """Report past GPU use, from any Prometheus-compatible server."""


@report_command(since="60d")
@click.argument("job_id", metavar="ID")
@click.option("--raw", is_flag=True, help="Take ID as sacct's JobIDRaw, which names only one task.")
def job(job_id: str, raw: bool, **given: Any) -> None:
    """Show what a job used of its GPUs, and what went wrong.

    ID is as Slurm prints it: 4711, the array task 17_0, or the component 23+1. The id of an array
    or of a heterogeneous job shows all of it.
    """
    with request(given) as (server, period, owners):
        found = holding_report(server, subjects.job(job_id, owners, is_raw=raw), period)
    _show(found, given)


@report_command(since="7d")
@click.option("--user", metavar="NAME", required=True, help="Whose Slurm jobs to list.")
def jobs(user: str, **given: Any) -> None:
    """List a user's jobs, with what each used of its GPUs."""
    with request(given) as (server, period, owners):
        found = job_list(server, subjects.jobs_of(user, owners), period)
    _show(found, given)


@report_command(since="60d")
@click.argument("name", metavar="NAMESPACE/NAME")
def pod(name: str, **given: Any) -> None:
    """Show what a pod used of its GPUs, and what went wrong."""
    with request(given) as (server, period, owners):
        found = holding_report(server, subjects.pod(name, owners), period)
    _show(found, given)


for _each in (job, jobs, pod, *report_teams.COMMANDS):
    report.add_command(_each)


def _show(result: HoldingReport | JobList, given: dict[str, Any]) -> None:
    if given["as_json"]:
        click.echo(to_json(result))
    elif given["as_csv"]:
        click.echo(report_jobs.as_csv(result), nl=False)
        for note in result.notes:
            warn(note)
    elif isinstance(result, HoldingReport):
        report_jobs.print_holding(result)
    else:
        report_jobs.print_list(result)
