"""`gpuwarden health`."""

import contextlib

import click

from gpuwarden.cli.arguments import FAILED, agent_options, as_text, say, warn
from gpuwarden.cli.client import AgentClient
from gpuwarden.cli.health_check import check
from gpuwarden.cli.health_history import history
from gpuwarden.model.control import Cleared, ClearHealth

_EXAMPLES = "\b\nExamples:\n  gpuwarden health clear 3\n  gpuwarden health clear node"


@click.group(epilog=_EXAMPLES)
def health() -> None:
    """Check this node's health, show past faults, and clear repaired GPUs."""


health.add_command(check)
health.add_command(history)


@health.command(epilog=_EXAMPLES)
@click.argument("gpus", metavar="GPU...", nargs=-1, required=True)
@agent_options
def clear(gpus: tuple[str, ...], state_dir: str | None, config: str | None) -> None:
    """Clear the health issues of GPUs and their slices, after you have repaired them.

    Name a GPU by its index, UUID or PCI bus id, or give 'node' for the node's own issues. An
    issue that the driver still reports is not cleared. If such an issue keeps a GPU or the node
    unhealthy, the exit status is 1.
    """
    client = AgentClient(state_dir, config)
    # A reset that ran without an agent may have left a fence. Without its journal, a missing
    # agent means that the state folder is wrong.
    with client.with_or_without_agent() if client.has_journal else contextlib.nullcontext():
        reply = client.ask(ClearHealth(as_text(gpus)), Cleared)
    for gpu in reply.gpus:
        cleared = [issue.reason for issue in gpu.cleared]
        if gpu.was_fenced:
            cleared.append("its fence")
        outcome = f"cleared {', '.join(cleared)}" if cleared else "nothing was cleared"
        say(f"{gpu.title}: {outcome}")
        for issue in gpu.remaining:
            say(f"  {issue.reason} stays: {issue.message}")
    if reply.unsaved:
        warn(reply.unsaved)
    if any(issue.action.is_fatal for gpu in reply.gpus for issue in gpu.remaining):
        raise SystemExit(FAILED)
