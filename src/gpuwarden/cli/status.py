"""`gpuwarden status`. It imports rich and the agent late, so that --help is quick."""

import click

from gpuwarden.cli.arguments import FAILED, agent_options

_EPILOG = """The exit status is 1 when there are no values to show.

\b
Examples:
  gpuwarden status
  gpuwarden status --watch
  gpuwarden status --processes
  gpuwarden status --json | jq '.gpus[] | select(.healthy == false) | .uuid'
"""


@click.command(epilog=_EPILOG)
@click.option("--json", "as_json", is_flag=True, help="Print JSON, one line per --watch update.")
@click.option("--watch", "-w", is_flag=True, help="Refresh every second, until Ctrl-C.")
@click.option("--processes", "-p", is_flag=True, help="Also list the processes and their commands.")
@agent_options
def status(
    as_json: bool, watch: bool, processes: bool, state_dir: str | None, config: str | None
) -> None:
    """Show each GPU and slice: activity, memory, power, owner and health.

    The command asks the running agent. If none is running, it reads the GPUs directly.
    """
    from gpuwarden.cli import status_display
    from gpuwarden.cli.client import AgentClient

    client = AgentClient(state_dir, config, read_only=True, is_public=True)
    display = status_display.StatusDisplay(client, as_json=as_json, with_commands=processes)
    if watch:
        display.watch()
    elif display.show().problem:
        raise SystemExit(FAILED)
