"""`gpuwarden reset`."""

import sys
from typing import Any

import click
from msgspec.structs import replace

from gpuwarden.base.durations import parse_duration
from gpuwarden.base.errors import located
from gpuwarden.cli.arguments import FAILED, agent_options, as_text, warn
from gpuwarden.cli.client import AgentClient
from gpuwarden.model.control import CancelRepair, ResetRequest

_EPILOG = """\b
Examples:
  gpuwarden reset 3 --dry-run
  gpuwarden reset 3 --evict --wait 30m --yes
  gpuwarden reset --cancel
"""


@click.command(epilog=_EPILOG)
@click.argument("gpus", metavar="GPU...", nargs=-1)
@click.option("--dry-run", is_flag=True, help="Print the plan and what blocks it; change nothing.")
@click.option("--yes", "-y", is_flag=True, help="Do not ask for confirmation.")
@click.option("--evict", is_flag=True, help="Evict the pods that hold these GPUs.")
@click.option(
    "--wait", metavar="DURATION", help="How long to wait until the GPUs are free.  [default: 10m]"
)
@click.option("--cancel", is_flag=True, help="End the waiting repair of these GPUs, or of all.")
@agent_options
def reset(
    gpus: tuple[str, ...],
    dry_run: bool,
    yes: bool,
    evict: bool,
    wait: str | None,
    cancel: bool,
    **agent: Any,
) -> None:
    """Reset GPUs and restore their setup, while the other GPUs keep working.

    A GPU is named by index, UUID or PCI bus id. The command goes through the running agent, or
    works on its own if no agent runs.
    """
    if cancel:
        if dry_run or evict or wait is not None:
            raise click.UsageError("--cancel excludes --dry-run, --evict and --wait; give it alone")
        AgentClient(**agent).finish(CancelRepair(as_text(gpus)))
        return
    if not gpus:
        raise click.UsageError("Missing argument 'GPU...'.")
    with located("--wait"):
        seconds = None if wait is None else parse_duration(wait)
    request = ResetRequest(as_text(gpus), evict=evict, wait=seconds)
    with AgentClient(**agent).with_or_without_agent() as client:
        if dry_run or not yes:
            client.finish(replace(request, dry_run=True))
        if dry_run:
            return
        if not (yes or _is_confirmed()):
            warn("nothing was changed; answer y, or give --yes")
            raise SystemExit(FAILED)
        client.finish(request)


def _is_confirmed() -> bool:
    click.echo("Go on? [y/N] ", nl=False)
    answer = sys.stdin.buffer.readline() if sys.stdin else b""
    if not answer.endswith(b"\n") or not sys.stdin.isatty():
        click.echo()
    return answer.strip().lower() in (b"y", b"yes")
