"""`gpuwarden top`. It imports its libraries late, so that --help works without them."""

import os
import sys
from importlib.util import find_spec

import click

from gpuwarden.base.errors import InputError
from gpuwarden.cli.arguments import agent_options

_EPILOG = """\b
Keys:
  1 2 3 4, Tab    The overview, all GPUs and slices, the processes, the issues
  Up, Down        Choose a device or a process, or scroll
  s, r            Sort the processes by the next column, or in reverse
  /               Filter the processes; Esc ends the filter
  q               Quit

\b
Examples:
  gpuwarden top
  ssh -t node7 gpuwarden top
"""


@click.command(epilog=_EPILOG)
@click.option("--ascii", "is_ascii", is_flag=True, help="Draw with ASCII characters only.")
@agent_options
def top(is_ascii: bool, state_dir: str | None, config: str | None) -> None:
    """Watch the GPUs and slices, their owners, processes and health, on a full screen.

    The command only looks. It asks the running agent. If none is running, it reads the GPUs
    directly every few seconds, and closes the driver in between.
    """
    if find_spec("prompt_toolkit") is None:
        raise InputError(
            "top needs the extra of that name; in gpuwarden's source folder, run "
            f"\"{sys.executable} -m pip install '.[top]'\", or use 'gpuwarden status --watch -p'"
        )
    if not (os.isatty(0) and os.isatty(1)) or os.environ.get("TERM") in ("dumb", "unknown"):
        raise InputError(
            "top needs a terminal that can move its cursor; give ssh -t or kubectl exec -it, or "
            "use 'gpuwarden status --watch --processes'"
        )
    from gpuwarden.cli import top_app
    from gpuwarden.cli.client import AgentClient

    top_app.run(AgentClient(state_dir, config, read_only=True, is_public=True), is_ascii=is_ascii)
