"""The `gpuwarden` command."""

import errno
import os
import signal
import sys
from importlib import import_module
from pathlib import Path
from typing import cast

import click
from click.shell_completion import CompletionItem

from gpuwarden import __version__
from gpuwarden.base.errors import ActionError, InputError, did_you_mean
from gpuwarden.cli.arguments import FAILED, warn
from gpuwarden.sim import SimError

_BAD_INPUT = 2
_INTERRUPTED = 130


# Each command is in the module of the same name, which is imported only when it is needed.
_COMMANDS = {
    "serve": "Read the GPUs, and serve the metrics and the node page.",
    "status": "Show this node's GPUs, slices, owners and health.",
    "top": "Watch the GPUs, processes and health on a full screen.",
    "doctor": "Explain what is missing, and what to do about it.",
    "health": "Check this node's health, list past faults, and clear issues.",
    "mig": "Show and change MIG layouts.",
    "reset": "Reset GPUs while the others keep working.",
    "cluster": "Show and repair a Kubernetes fleet, with only a kubeconfig.",
    "usage": "Show what jobs and pods used on this node.",
    "report": "Report past GPU use from Prometheus.",
    "config": "Check settings without starting the agent.",
    "dcgm-exporter": "Run the agent with dcgm-exporter's flags and defaults.",
    "assets": "Write out the rules, the dashboards or the systemd unit.",
    "completion": "Print a shell completion script.",
    "sim": "Create and change a simulated machine.",
}
# The command that each other name of the program stands for. Through a link named dcgm-exporter,
# existing units and images can start gpuwarden unchanged.
_OTHER_NAMES = {"dcgm-exporter": ["dcgm-exporter"], "kubectl-gpuwarden": ["cluster"]}
_EPILOG = """\b
Examples:
  gpuwarden serve --demo    Serve a simulated node at http://127.0.0.1:9400/
  gpuwarden status          Show this node's GPUs
  gpuwarden doctor          Find out why something is missing
"""


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        name = cmd_name.replace("-", "_")
        return cast(click.Command, getattr(import_module(f"gpuwarden.cli.{name}"), name))

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        """Offer the commands without importing them, which click's own method would do."""
        names = [name for name in _COMMANDS if name.startswith(incomplete)]
        options = click.Command.shell_complete(self, ctx, incomplete)
        return [CompletionItem(name, help=_COMMANDS[name]) for name in names] + options

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(_COMMANDS.items()))

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] not in _COMMANDS and not args[0].startswith("-") and not ctx.resilient_parsing:
            ctx.fail(f"No such command {args[0][:100]!r}{did_you_mean(args[0], _COMMANDS)}.")
        return super().resolve_command(ctx, args)


@click.group(
    cls=_Commands, epilog=_EPILOG, context_settings={"help_option_names": ["-h", "--help"]}
)
@click.version_option(__version__, message="gpuwarden %(version)s")
def gpuwarden() -> None:
    """Tell Prometheus what every NVIDIA GPU and MIG slice is doing."""


def main() -> None:
    """Run the command line, and turn each expected error into one line and an exit status."""
    if os.getpid() == 1:  # a container's first process ignores a signal that has no handler
        signal.signal(signal.SIGTERM, lambda number, _: os._exit(128 + number))
    prefix = _OTHER_NAMES.get(Path(sys.argv[0]).name, [])
    sys.stdout = sys.stdout or Path(os.devnull).open("w")  # noqa: SIM115 (it was closed)
    try:
        sys.exit(
            gpuwarden.main(prefix + sys.argv[1:], prog_name="gpuwarden", standalone_mode=False)
        )
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "gpuwarden"
        warn(f"{' '.join(error.format_message().split())} See '{command} --help'.")
    except (InputError, SimError) as error:
        warn(str(error))
    except ActionError as error:
        warn(str(error))
        sys.exit(FAILED)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT) or error.filename:
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python flushes again at exit
        warn(f"cannot write the output: {error.strerror}; send it elsewhere")
    except click.Abort:
        sys.exit(_INTERRUPTED)
    sys.exit(_BAD_INPUT)
