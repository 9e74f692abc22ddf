"""`gpuwarden health`."""

import contextlib

import click

from gpuwarden.cli.arguments import FAILED, agent_options, as_text
from gpuwarden.cli.client import Client
from gpuwarden.model.control import Cleared, ClearHealth

_EXAMPLES = """\b
Examples:
  gpuwarden health clear 3
"""


@click.group(epilog=_EXAMPLES)
def health() -> None:
    """Act on the running agent's verdicts."""


@health.command(epilog="Example: gpuwarden health clear 3")
@click.argument("gpus", metavar="GPU...", nargs=-1, required=True)
@agent_options
def clear(gpus: tuple[str, ...], state_dir: str | None, config: str | None) -> None:
    """Forget the faults of GPUs and their slices, once they are repaired.

    A GPU is named by index, UUID or PCI bus id. A fault that the driver still reports stays, and
    makes the exit status 1.
    """
    client = Client(state_dir, config)
    # A reset that ran alone may have left a fence. Else a missing agent means a wrong folder.
    with client.with_or_without_agent() if client.has_journal else contextlib.nullcontext():
        reply = client.ask(ClearHealth(as_text(gpus)), Cleared)
    for gpu in reply.gpus:
        reasons = ", ".join(
            [issue.reason for issue in gpu.cleared] + ["its fence"] * gpu.was_fenced
        )
        click.echo(f"{gpu.title}: {f'cleared {reasons}' if reasons else 'nothing was cleared'}")
        for issue in gpu.remaining:
            click.echo(f"  {issue.reason} stays: {issue.meaning} (action: {issue.action})")
    if reply.unsaved:
        click.echo(f"gpuwarden: {reply.unsaved}", err=True)
    if any(issue.action.is_fatal for gpu in reply.gpus for issue in gpu.remaining):
        raise SystemExit(FAILED)
