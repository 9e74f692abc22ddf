"""`gpuwarden sim`."""

import os
import re
import textwrap
from collections.abc import Sequence
from pathlib import Path

import click

from gpuwarden.agent.settings import SIM_VARIABLE
from gpuwarden.base.errors import InputError
from gpuwarden.base.text import quoted
from gpuwarden.cli.arguments import json_option
from gpuwarden.cli.json_output import to_json
from gpuwarden.sim import holds_replay
from gpuwarden.sim.faults import GPU_FAULTS, NODE_FAULTS
from gpuwarden.sim.machine import MAX_SEED, Machine
from gpuwarden.sim.models import MODELS

_SIZE = re.compile(r"([0-9]{1,15}(?:\.[0-9]+)?) ?(?:([kmgt])(i)?)?b?", re.IGNORECASE)


def _folder() -> Path:
    if not os.environ.get(SIM_VARIABLE):
        raise InputError(f"{SIM_VARIABLE} is not set; set it to the simulated machine's folder")
    return Path(os.environ[SIM_VARIABLE])


def _machine() -> Machine:
    if holds_replay(_folder()):
        raise InputError(
            f"{_folder()} replays a recording, which cannot be shown or changed; "
            "use 'gpuwarden status', or make a machine with 'gpuwarden sim new h100'"
        )
    return Machine(_folder())


def _bytes(text: str) -> int:
    found = _SIZE.fullmatch(text)
    if not found:
        raise InputError(f"--memory: {quoted(text)} is not a size; write 2GiB or 512MiB")
    power = "kmgt".index(found[2].lower()) + 1 if found[2] else 0
    return int(float(found[1]) * (1024 if found[3] else 1000) ** power)


_EXAMPLES = """\b
Examples:
  gpuwarden sim new 'h100*2,t4'
  gpuwarden sim slice add 1 3g.40gb 4
  gpuwarden sim load 1:4 0.9
"""


@click.group(epilog=_EXAMPLES)
def sim() -> None:
    """Create and change the simulated machine in the folder GPUWARDEN_SIM.

    Name a GPU by its index, UUID or PCI bus id, and a slice as GPU:START.
    """


@sim.command(epilog=f"Models: {', '.join(MODELS)}.")
@click.argument("models")
@click.option("--unprivileged", is_flag=True, help="Refuse the calls that need root.")
@click.option("--unstable-minors", is_flag=True, help="Change minor numbers with the MIG mode.")
@click.option("--nvswitch", is_flag=True, help="Link the GPUs through a switch.")
@click.option("--bridged", is_flag=True, help="Link pairs of GPUs directly.")
@click.option(
    "--age",
    type=click.IntRange(0, 10**8),
    default=0,
    metavar="SECONDS",
    help="How long ago the driver was loaded.",
)
@click.option("--dcgm", is_flag=True, help="Add a simulated DCGM.")
@click.option(
    "--seed",
    type=click.IntRange(0, MAX_SEED),
    metavar="N",
    help="The same seed gives the same UUIDs.  [default: the replaced machine's, or a random one]",
)
def new(models: str, unprivileged: bool, age: int, seed: int | None, **features: bool) -> None:
    """Create a machine such as 'h100*8' or 'a100*2,t4', replacing any existing one."""
    machine = Machine(_folder())
    seed = machine.own_seed() if seed is None else seed
    machine.create(models, privileged=not unprivileged, age=age, seed=seed, **features)


@sim.command()
@click.argument("file", type=click.Path(path_type=Path))
@click.option(
    "--phase",
    metavar="NAME",
    help="The phase to replay: idle or load.  [default: the recording's last phase]",
)
def replay(file: Path, phase: str | None) -> None:
    """Replay a recording or a bundle from 'doctor', replacing any existing machine."""
    from gpuwarden.sim.replay.recording import install

    install(file, phase, _folder())


@sim.command("dcgm")
@click.argument("mode", type=click.Choice(["run", "stop", "restart", "freeze", "stall"]))
def dcgm_engine(mode: str) -> None:
    """Control the DCGM engine. A frozen engine does not answer. A stalled one does not sample."""
    _machine().set_dcgm(mode)


@sim.command("switch")
@click.argument("name", metavar="SWITCH[:LINK]")
@click.argument("fault")
def switch_fault(name: str, fault: str) -> None:
    """Give an NVSwitch or its link a fault: sxid=N, silent (switch), down, off (link) or clear."""
    _machine().fault_switch(name, fault)


@sim.group("slice")
def slices() -> None:
    """Add and remove MIG slices."""


@slices.command()
@click.argument("gpu")
@click.argument("profile")
@click.argument("start", type=int)
@click.option("--compute-instances", default=1, show_default=True, help="How many to create.")
def add(gpu: str, profile: str, start: int, compute_instances: int) -> None:
    """Create a GPU instance at a placement, and turn MIG on."""
    _machine().add_slice(gpu, profile, start, compute_instances)


@slices.command()
@click.argument("gpu")
@click.argument("start", type=int)
def rm(gpu: str, start: int) -> None:
    """Destroy the GPU instance that begins at START. MIG stays on."""
    _machine().remove_slice(gpu, start)


@sim.command()
@click.argument("gpu")
@click.argument("mode", type=click.Choice(["on", "off"]))
def mig(gpu: str, mode: str) -> None:
    """Turn a GPU's MIG mode on or off."""
    _machine().set_mig(gpu, mode == "on")


@sim.command()
@click.argument("device", metavar="GPU[:START]")
@click.argument("ratio", type=float)
@click.option("--pid", type=click.IntRange(1, 2**31), help="The process that causes the load.")
@click.option("--memory", default="0", metavar="SIZE", help="The memory it uses, such as 2GiB.")
@click.option("--mps", is_flag=True, help="The process is a client of MPS.")
def load(device: str, ratio: float, pid: int | None, memory: str, mps: bool) -> None:
    """Put a steady load from 0 to 1 on a device. 0 ends the load and its processes."""
    _machine().load(device, ratio, pid, _bytes(memory), mps)


def _listing(title: str, names: Sequence[str]) -> str:
    """Wrap a list for the help. Click would break the names at their hyphens."""
    return "\b\n" + textwrap.fill(f"{title}: {', '.join(names)}.", 76, break_on_hyphens=False)


@sim.command(
    epilog=f"{_listing('Faults of a GPU', GPU_FAULTS)}\n\n"
    + _listing("Faults of the node", NODE_FAULTS)
)
@click.argument("device", metavar="GPU[:START]|all|node")
@click.argument("kind", metavar="FAULT")
def fault(device: str, kind: str) -> None:
    """Raise an XID, start a lasting fault, or end all faults with 'none'."""
    _machine().fault(device, kind)


@sim.command()
@click.argument("text")
def log(text: str) -> None:
    """Add a record to the machine's kernel log."""
    _machine().log(text)


@sim.command()
def reboot() -> None:
    """Begin a new boot with an empty kernel log. Faults of the hardware stay."""
    _machine().reboot()


@sim.command("set")
@click.argument("gpu", metavar="GPU[:START]")
@click.option("--persistence/--no-persistence", default=None, help="Persistence mode.")
@click.option(
    "--compute-mode", type=click.IntRange(0, 3), help="0 is the default; 3 allows only one process."
)
@click.option(
    "--power-limit", type=click.IntRange(1, 10_000), metavar="WATTS", help="The power limit."
)
def configure(
    gpu: str, persistence: bool | None, compute_mode: int | None, power_limit: int | None
) -> None:
    """Change the settings that a reset wipes. A slice has only a compute mode."""
    _machine().configure(gpu, persistence=persistence, compute_mode=compute_mode, watts=power_limit)


@sim.command()
@click.argument("gpu")
def reset(gpu: str) -> None:
    """Reset a GPU, which wipes its slices. Refused while a process has the library open."""
    _machine().reset(gpu)


@sim.command()
@click.argument("action", type=click.Choice(["load", "unload"]))
@click.option("--version", help="The version of the driver that is loaded.")
def driver(action: str, version: str | None) -> None:
    """Unload the driver, or load it again."""
    if action == "load":
        _machine().load_driver(version)
    else:
        _machine().unload_driver()


@sim.command()
@json_option
def show(as_json: bool) -> None:
    """Print the machine's GPUs and slices."""
    machine = _machine().describe()
    if as_json:
        click.echo(to_json(machine))
        return
    for gpu in machine["gpus"]:
        notes = ("  MIG" if gpu["mig"] else "") + "".join(f"  {each}" for each in gpu["faults"])
        click.echo(
            f"{gpu['index']:<5} {gpu['model']:<13} load {gpu['load']:.2f}  {gpu['uuid']}"
            f"  minor {gpu['minor']}{notes}"
        )
        for part in gpu["slices"]:
            name = f"{gpu['index']}:{part['start']}"
            click.echo(
                f"{name:<5} {part['profile']:<13} load {part['load']:.2f}"
                f"  {part['uuid'] or 'no compute instance'}  instance {part['gi']}"
            )
    if machine["faults"]:
        click.echo("  ".join(["node ", *machine["faults"]]))
