"""`gpuwarden health`."""

import click

from gpuwarden.cli import client
from gpuwarden.model.control import ClearHealth

_STILL_UNHEALTHY = 1


@click.group()
def health() -> None:
    """Act on the running agent's verdicts."""


@health.command(epilog="Example: gpuwarden health clear 3")
@click.argument("gpus", metavar="GPU...", nargs=-1, required=True)
@client.state_dir_option
@client.config_option
def clear(gpus: tuple[str, ...], state_dir: str | None, config: str | None) -> None:
    """Forget the faults of GPUs and their slices, once they are repaired.

    A GPU is named by index, UUID or PCI bus id. A fault that the driver still reports stays, and
    makes the exit status 1.
    """
    names = tuple(name.encode(errors="replace").decode() for name in gpus)
    reply = client.ask(client.socket_path(state_dir, config), ClearHealth(names))
    for gpu in reply.gpus:
        reasons = ", ".join(issue.reason for issue in gpu.cleared)
        click.echo(f"{gpu.title}: {f'cleared {reasons}' if reasons else 'nothing was cleared'}")
        for issue in gpu.remaining:
            click.echo(f"  {issue.reason} stays: {issue.meaning} (action: {issue.action})")
    if reply.unsaved:
        click.echo(f"gpuwarden: {reply.unsaved}", err=True)
    if any(issue.action.condemns for gpu in reply.gpus for issue in gpu.remaining):
        raise SystemExit(_STILL_UNHEALTHY)
