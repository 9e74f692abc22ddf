"""`gpuwarden mig`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from gpuwarden.base.errors import InputError
from gpuwarden.cli.arguments import agent_options, as_text, can_draw, printable
from gpuwarden.cli.client import AgentClient
from gpuwarden.cli.completion import Completed
from gpuwarden.cli.mig_files import read_layouts
from gpuwarden.model.control import ApplyLayouts, LayoutRequest, Layouts, ShowLayouts, ShownGpu
from gpuwarden.repair.layout_requests import parse_layout

_SLOT_WIDTH = 9
_DRAWING_WIDTH = 72
_EPILOG = """\b
Examples:
  gpuwarden mig apply 0 1 '3g.40gb@4,1g.10gb*4'
  gpuwarden mig apply --file mig-parted.yaml --select all-balanced --dry-run
  kubectl get configmap layouts -o yaml | gpuwarden mig apply -f - -c halves
  gpuwarden mig apply 2 --file /etc/nvidia/gpu_config.json
"""
_dry_run = click.option("--dry-run", is_flag=True, help="Print the plan, and change nothing.")
_EXAMPLES = """\b
Examples:
  gpuwarden mig show
  gpuwarden mig apply 0 1 '3g.40gb@4,1g.10gb*4'
"""


@click.group(epilog=_EXAMPLES)
def mig() -> None:
    """Show and change MIG layouts, one GPU at a time.

    A GPU is named by index, UUID or PCI bus id. These commands go through the running agent, or
    work on their own if no agent runs.
    """


@mig.command()
@click.argument("gpus", metavar="[GPU...]", nargs=-1)
@agent_options
def show(gpus: tuple[str, ...], **agent: Any) -> None:
    """Draw each GPU's slices, and name their owners."""
    with AgentClient(**agent).with_or_without_agent() as client:
        layouts = client.ask(ShowLayouts(as_text(gpus)), Layouts)
    click.echo("\n\n".join("\n".join(map(printable, _drawing(gpu))) for gpu in layouts.gpus))


@mig.command(epilog=_EPILOG)
@click.argument("words", metavar="GPU... PROFILE[*N][@START],...", nargs=-1)
@click.option(
    "--file",
    "--config-file",
    "-f",
    "file",
    metavar="FILE",
    cls=Completed,
    help="A mig-parted YAML file or GKE's gpu_config.json, also in a ConfigMap. Give - for stdin.",
)
@click.option(
    "--select",
    "--selected-config",
    "-c",
    "select",
    metavar="NAME",
    help="The configuration to apply from a mig-parted file.",
)
@_dry_run
@agent_options
def apply(
    words: tuple[str, ...], file: str | None, select: str | None, dry_run: bool, **agent: Any
) -> None:
    """Give GPUs a MIG layout. Slices that match it stay, and no slice in use is destroyed.

    If you name GPUs together with --file, only those GPUs are changed.
    """
    gpus = as_text(words)
    if file is not None:
        layouts = read_layouts(None if file == "-" else Path(file), select)
    elif len(gpus) < 2 or select:
        raise InputError("give GPUs and a layout, as in 0 1 '1g.10gb*7', or else --file")
    else:
        gpus, layouts = gpus[:-1], (LayoutRequest(None, True, parse_layout(gpus[-1])),)
    with AgentClient(**agent).with_or_without_agent() as client:
        client.finish(ApplyLayouts(layouts, gpus, dry_run))


@mig.command()
@click.argument("gpus", metavar="GPU...", nargs=-1, required=True)
@click.option("--mode", type=click.Choice(["on", "off"]), help="Also turn MIG on or off.")
@_dry_run
@agent_options
def clear(gpus: tuple[str, ...], mode: str | None, dry_run: bool, **agent: Any) -> None:
    """Remove all slices of the GPUs. It refuses if one of them is in use."""
    layout = LayoutRequest(None, None if mode is None else mode == "on")
    with AgentClient(**agent).with_or_without_agent() as client:
        client.finish(ApplyLayouts((layout,), as_text(gpus), dry_run))


def _drawing(gpu: ShownGpu) -> Iterator[str]:
    yield "  ".join([gpu.title, gpu.state, ", ".join(gpu.owners)]).rstrip()
    if not gpu.slots:
        return
    width = max(3, min(_SLOT_WIDTH, _DRAWING_WIDTH // gpu.slots))
    cells = {slot: (" ·" if can_draw() else " .").ljust(width) for slot in range(gpu.slots)}
    for instance in (each.instance for each in gpu.slices):
        room = instance.size * width - 2
        cells |= dict.fromkeys(range(instance.start, instance.start + instance.size), "")
        cells[instance.start] = f"[{instance.profile[:room]:^{room}}]"
    yield "  " + "".join(f" {slot}".ljust(width) for slot in range(gpu.slots)).rstrip()
    yield "  " + "".join(cells.values()).rstrip()
    for each in gpu.slices:
        owners = ", ".join(each.owners) if each.instance.parts else "no compute instance"
        note = f" ({each.shortfall})" if each.shortfall and len(each.instance.parts) == 1 else ""
        yield f"  {each.instance!s:<16} {owners}{note}".rstrip()
