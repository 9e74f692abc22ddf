"""`gpuwarden assets`."""

import re
import shutil
import sys
from pathlib import Path

import click

from gpuwarden.base.errors import InputError
from gpuwarden.cli.arguments import say

_ASSETS = Path(__file__).parent.parent / "assets"
_STOCK_COMMAND = b"/usr/local/bin/gpuwarden"
_EPILOG = """\b
Examples:
  gpuwarden assets rules /etc/prometheus/gpuwarden
  gpuwarden assets dashboards /var/lib/grafana/dashboards
  gpuwarden assets systemd /etc/systemd/system
"""


@click.command(epilog=_EPILOG)
@click.argument("kind", type=click.Choice(["rules", "dashboards", "systemd"]))
@click.argument("folder", metavar="DIR", type=click.Path(file_okay=False, path_type=Path))
@click.option("--force", is_flag=True, help="Overwrite existing files that differ.")
def assets(kind: str, folder: Path, force: bool) -> None:
    """Write out the Prometheus rules, the dashboards or the systemd unit.

    The unit starts the same gpuwarden program that wrote it.
    """
    files = {folder / each.name: each.read_bytes() for each in sorted((_ASSETS / kind).iterdir())}
    if kind == "systemd":
        files = {path: text.replace(_STOCK_COMMAND, _own_command()) for path, text in files.items()}
    try:
        for path, content in files.items():
            if not force and path.exists() and path.read_bytes() != content:
                raise InputError(
                    f"{path} already exists with other content; move it away, or give --force"
                )
        folder.mkdir(parents=True, exist_ok=True)
        for path, content in files.items():
            # Prometheus and Grafana may be watching the folder.
            draft = path.with_name(f".{path.name}.new")
            draft.write_bytes(content)
            draft.replace(path)
            say(str(path))
    except OSError as error:
        raise InputError(
            f"cannot write into {folder}: {error.strerror}; choose another folder, or run as root"
        ) from error


def _own_command() -> bytes:
    """Return the command that started this process, quoted for a unit file."""
    script = Path(sys.argv[0]).name == "gpuwarden" and shutil.which(sys.argv[0])
    program = str(Path(script or sys.executable).absolute())
    if not program.isprintable() or re.search(r"""["'\\]""", program):
        raise InputError(f"systemd cannot start {program}; install under a path without quotes")
    spelled = program.replace("%", "%%")
    spelled = f'"{spelled}"' if " " in spelled else spelled
    return (spelled + ("" if script else " -P -m gpuwarden")).encode()
