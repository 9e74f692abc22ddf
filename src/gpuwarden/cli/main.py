"""The `gpuwarden` command."""

import sys
from pathlib import Path

import click

from gpuwarden import __version__
from gpuwarden.agent.logs import one_line
from gpuwarden.cli.client import FAILED
from gpuwarden.cli.exporter import dcgm_exporter
from gpuwarden.cli.health import health
from gpuwarden.cli.mig import mig
from gpuwarden.cli.report import report
from gpuwarden.cli.reset import reset
from gpuwarden.cli.serve import serve
from gpuwarden.cli.sim import sim
from gpuwarden.model.errors import ActionError, InputError
from gpuwarden.sim import SimError

_BAD_INPUT = 2
_INTERRUPTED = 130


@click.group(
    commands=[serve, dcgm_exporter, health, mig, reset, report, sim],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__, message="gpuwarden %(version)s")
def gpuwarden() -> None:
    """Tell Prometheus what every NVIDIA GPU and MIG slice is doing."""


def main() -> None:
    # Under a link of that name, units and images that start dcgm-exporter need no change.
    prefix = ["dcgm-exporter"] if Path(sys.argv[0]).name == "dcgm-exporter" else []
    try:
        sys.exit(
            gpuwarden.main(prefix + sys.argv[1:], prog_name="gpuwarden", standalone_mode=False)
        )
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "gpuwarden"
        _complain(f"{' '.join(error.format_message().split())} See '{command} --help'.")
    except (InputError, SimError) as error:
        _complain(str(error))
    except ActionError as error:
        _complain(str(error))
        sys.exit(FAILED)
    except click.Abort:
        sys.exit(_INTERRUPTED)
    sys.exit(_BAD_INPUT)


def _complain(message: str) -> None:
    click.echo(f"gpuwarden: {one_line(message)}", err=True)
