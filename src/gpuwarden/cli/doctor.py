"""The command `gpuwarden doctor`. It imports its work late, so that --help is quick."""

import os

import click

from gpuwarden.base.errors import InputError
from gpuwarden.cli.arguments import FAILED, agent_options
from gpuwarden.cli.completion import Completed

_EPILOG = """The exit status is 0 if there is no problem, 1 if there is one, and 2 if the checks
could not run.

\b
Examples:
  gpuwarden doctor
  gpuwarden doctor --json | jq '.findings[] | select(.level == "problem")'
  gpuwarden doctor --bundle bundle.json
"""


@click.command(epilog=_EPILOG)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.option(
    "--bundle",
    metavar="FILE",
    cls=Completed,
    help="Also write the data for a bug report to a new file. With -, print only that data.",
)
@agent_options
def doctor(as_json: bool, bundle: str | None, state_dir: str | None, config: str | None) -> None:
    """Explain what is missing on this node, and what to do about it.

    This asks the running agent, or reads the GPUs directly if there is none.
    """
    from gpuwarden.cli import doctor_display
    from gpuwarden.cli.client import Client
    from gpuwarden.model.control import Diagnose, Diagnosed
    from gpuwarden.model.diagnosis import Level

    if bundle not in (None, "-") and os.path.lexists(bundle or ""):
        raise InputError(f"{bundle} already exists; name a new file")
    with Client(state_dir, config, read_only=True).with_or_without_agent() as client:
        reply = client.ask(Diagnose(with_bundle=bundle is not None), Diagnosed)
    if bundle != "-":
        doctor_display.show(reply.findings, as_json=as_json)
    if bundle is not None:
        doctor_display.write_bundle(reply.bundle, bundle)
    if any(finding.level is Level.PROBLEM for finding in reply.findings):
        raise SystemExit(FAILED)
