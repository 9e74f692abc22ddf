"""`gpuwarden doctor`. The work is imported late, so that --help is quick."""

import os

import click

from gpuwarden.base.errors import InputError
from gpuwarden.cli.arguments import FAILED, agent_options
from gpuwarden.cli.completion import Completed

_EPILOG = """The exit status is 0 without a problem, 1 with one, and 2 when it could not look.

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
    help="Also write what a bug report needs to a new file. - prints it instead of the findings.",
)
@agent_options
def doctor(as_json: bool, bundle: str | None, state_dir: str | None, config: str | None) -> None:
    """Explain what is missing on this node, and what to do about it.

    This asks the running agent, or looks for itself where there is none.
    """
    from gpuwarden.cli import doctor_display
    from gpuwarden.cli.client import Client
    from gpuwarden.model.control import Diagnose, Diagnosed
    from gpuwarden.model.diagnosis import Level

    if bundle not in (None, "-") and os.path.lexists(bundle or ""):
        raise InputError(f"{bundle} exists; name a new file")
    with Client(state_dir, config, read_only=True).with_or_without_agent() as client:
        reply = client.ask(Diagnose(with_bundle=bundle is not None), Diagnosed)
    if bundle != "-":
        doctor_display.show(reply.findings, as_json=as_json)
    if bundle is not None:
        doctor_display.write_bundle(reply.bundle, bundle)
    if any(finding.level is Level.PROBLEM for finding in reply.findings):
        raise SystemExit(FAILED)
