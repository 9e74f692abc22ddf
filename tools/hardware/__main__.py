"""The command line. The exit status is 0 without a problem, 1 with one, and 2 on an error."""

import atexit
import os
import shutil
import signal
import sys
from pathlib import Path
from typing import Any

import click

from gpuwarden.sim import SimError
from gpuwarden.sim.replay.recording import read_recording
from hardware import files
from hardware.agent import CheckError
from hardware.check import Options, check

_PATH = click.Path(path_type=Path)


@click.group(context_settings={"show_default": True})
def hardware() -> None:
    """Check gpuwarden on a real GPU, and keep the result as a test."""


@hardware.command("check")
@click.option("--out", type=_PATH, default="build/hardware", help="The folder for the results.")
@click.option("--load", metavar="COMMAND", help="A shell command that keeps a GPU busy.")
@click.option("--rounds", type=click.IntRange(1, 300), default=10, help="Pages in each phase.")
@click.option("--interval", type=click.FloatRange(0.2, 10), default=1.0, help="In seconds.")
@click.option(
    "--warm-up", type=click.FloatRange(0), default=90, help="Seconds for the load to start."
)
@click.option("--nvidia-smi", metavar="FILE", help="The program, if it is not on the PATH.")
@click.option("--anonymize", is_flag=True, help="Replace UUIDs, serial numbers and the host name.")
@click.option("--origin", default="", help="What is recorded, in a few words for the recording.")
def run_check(**given: Any) -> None:
    """Compare with nvidia-smi, time and record NVML's calls, and replay them. It only reads."""
    report, passed = check(Options(**given))
    click.echo(f"{report}The results are in {given['out']}.")
    sys.exit(0 if passed else 1)


@hardware.command()
@click.argument("source", type=_PATH)
@click.argument("target", type=_PATH)
def anonymize(source: Path, target: Path) -> None:
    """Write a recording or a doctor's bundle to a new file, without its identifiers."""
    if target.exists():
        raise CheckError(f"{target} exists; name a new file")
    recording = read_recording(source)
    try:
        result = files.anonymized(recording, files.anonymizer_for(recording))
    except ValueError as error:
        raise CheckError(f"{source} has a damaged metrics page ({error}); record again") from error
    files.write_recording(result, target)


if __name__ == "__main__":
    if unpacked := os.environ.pop("HARDWARE_UNPACKED", ""):
        atexit.register(shutil.rmtree, unpacked, ignore_errors=True)
    # As an exception, a signal still ends the load and the agent.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    try:
        hardware(prog_name="tools/hardware/run")
    except (CheckError, SimError, OSError) as error:
        click.echo(f"hardware: {error}", err=True)
        sys.exit(2)
