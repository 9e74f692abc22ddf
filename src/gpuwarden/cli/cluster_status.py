"""`gpuwarden cluster status`. It lays out its table itself, since a pipe must get whole lines."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence

import click

from gpuwarden.base.text import brief, counted
from gpuwarden.cli.arguments import as_text, printable, say
from gpuwarden.cli.cluster_options import fleet_options, open_fleet
from gpuwarden.cli.json_output import to_json
from gpuwarden.model.fleet import FleetNode, FleetNodeState, FleetStatus
from gpuwarden.model.node_summary import GpuNote

_HEADER = ("NODE", "STATE", "GPUS", "HEALTHY", "UNHEALTHY", "FENCED", "REPAIRING", "DETAILS")
_COLOURS = {
    FleetNodeState.UNHEALTHY: "red",
    FleetNodeState.SILENT: "red",
    FleetNodeState.HEALTHY: "green",
    FleetNodeState.NOT_ENABLED: None,
    FleetNodeState.NO_GPUS: None,
}
_HINTS = {
    FleetNodeState.SILENT: "Silent: look at the agent's pod. If you removed the agent for good, "
    "run 'kubectl annotate node NODE gpuwarden/summary-'.",
    FleetNodeState.NOT_ENABLED: "Not enabled: no agent publishes a summary there. Set "
    "nodeSummary.enabled=true in the chart, and check that the agent runs on the node.",
}
_MAX_DETAILS = 500
_EXAMPLES = """\b
Examples:
  gpuwarden cluster status
  gpuwarden cluster status --selector pool=training --json
"""


@click.command(epilog=_EXAMPLES)
@click.option("--selector", "-l", metavar="LABELS", default="", help="Show only these nodes.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@fleet_options
def status(selector: str, as_json: bool) -> None:
    """Show every GPU node, the worst first."""
    found = open_fleet().status(*as_text([selector]))
    if as_json:
        click.echo(to_json(found))
        return
    if found.nodes:
        click.echo("\n".join(_table(found.nodes)) + "\n")
    for line in _totals(found):
        say(line)


def _table(nodes: Sequence[FleetNode]) -> Iterator[str]:
    rows = [list(_HEADER), *([printable(cell) for cell in _row(each)] for each in nodes)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for node, row in zip((None, *nodes), rows, strict=True):
        cells = [cell.ljust(width) for cell, width in zip(row[:-1], widths, strict=False)]
        if node and not os.environ.get("NO_COLOR"):
            cells[1] = click.style(cells[1], fg=_COLOURS.get(node.state, "yellow"))
        yield "  ".join((*cells, row[-1])).rstrip()


def _row(node: FleetNode) -> list[str]:
    gpus = node.gpus
    counts = gpus and (gpus.total, gpus.healthy, gpus.unhealthy, gpus.fenced, gpus.repairing)
    details = brief("; ".join(_details(node)), _MAX_DETAILS)
    return [node.name, _words(node.state), *map(str, counts or "-----"), details]


def _details(node: FleetNode) -> Iterator[str]:
    if node.problem:
        yield node.problem
    if node.node_reasons:
        yield f"node: {', '.join(node.node_reasons)}"
    alike: dict[str, list[str]] = {}
    for note in node.notes:
        alike.setdefault(_describe(note), []).append(note.gpu)
    yield from (f"GPU {','.join(gpus)}: {text}" for text, gpus in alike.items())
    if node.notes_left_out:
        yield counted(node.notes_left_out, "more GPU")
    if node.held_back:
        yield f"held back: {node.held_back}"
    if node.fenced_for is not None:
        # The notes have the cause, if there are any.
        yield "node fenced" + ("" if node.notes or not node.fenced_for else f" ({node.fenced_for})")
    elif node.cordoned:
        yield "node cordoned"
    if node.ready is False:
        yield "node not ready"


def _describe(note: GpuNote) -> str:
    words = [f"{', '.join(note.reasons)} (action: {note.action})"] if note.reasons else []
    if note.repair_step:
        words.append(f"repair: {note.repair_step}")
    elif note.fenced:
        words.append("fenced")
    if note.passed_on:
        words.append("passed on")
    return ", ".join(words) or ("unhealthy" if note.healthy is False else "health unknown")


def _totals(found: FleetStatus) -> Iterator[str]:
    states = Counter(each.state for each in found.nodes)
    if not states:
        yield f"No GPU node was found in the context {found.context}."
        return
    by_state = ", ".join(f"{count} {_words(state)}" for state, count in states.items())
    yield f"{counted(len(found.nodes), 'node')} in the context {found.context}: {by_state}."
    yield from _about_the_pause(found)
    yield from (text for state, text in _HINTS.items() if state in states)


def _about_the_pause(found: FleetStatus) -> Iterator[str]:
    switches = {each.namespace: each for each in found.pauses if each.paused}
    for each in switches.values():
        why = f" ({each.reason})" if each.reason else ""
        yield f"Automation is paused in the namespace {each.namespace}{why}."
    # A node may have a pause of its own, and the user may lack the right to read the fleet's.
    if names := [
        each.name for each in found.nodes if each.paused and each.namespace not in switches
    ]:
        shown = brief(", ".join(names))
        yield f"Automation was paused when {counted(len(names), 'agent')} last looked: {shown}"


def _words(state: FleetNodeState) -> str:
    return state.replace("_", " ").replace("gpus", "GPUs")
