"""`gpuwarden cluster reset`, `clear` and `mig apply`."""

import math
import os
from collections.abc import Sequence

import click

from gpuwarden.base.durations import DAY, parse_duration
from gpuwarden.base.errors import ActionError, InputError, located
from gpuwarden.base.text import brief, counted, quoted
from gpuwarden.cli.arguments import as_text, printable, say, warn
from gpuwarden.cli.cluster_options import fleet_options, open_fleet
from gpuwarden.cli.cluster_progress import FollowedRequest, Outcome, carry_out
from gpuwarden.model.cluster import RepairAction, RepairSpec
from gpuwarden.model.fleet import Fleet, FleetNode, FleetNodeState

# A dry run takes nothing out of service.
_DRY_RUNS_AT_ONCE = 20
_RESET_EXAMPLES = """\b
Examples:
  gpuwarden cluster reset gpu-node-17 3 --dry-run
  gpuwarden cluster reset gpu-node-17 3 --evict --wait 30m
"""
_MIG_EXAMPLES = """\b
Examples:
  gpuwarden cluster mig apply --selector pool=inference '3g.40gb,1g.10gb*4' --dry-run
  gpuwarden cluster mig apply --selector pool=inference --parallel 10 off
"""
_gpus = click.argument("gpus", metavar="GPU...", nargs=-1, required=True)
_yes = click.option("--yes", "-y", is_flag=True, help="Do not ask for confirmation on a terminal.")
_dry_run = click.option(
    "--dry-run", is_flag=True, help="Print the plan and what blocks it; change nothing."
)


@click.command(epilog=_RESET_EXAMPLES)
@click.argument("node")
@_gpus
@_dry_run
@_yes
@click.option("--evict", is_flag=True, help="Evict the pods that hold these GPUs.")
@click.option(
    "--wait",
    metavar="DURATION",
    help="How long to wait until the GPUs are free.  [default: the agent's --reset-wait]",
)
@click.option("--detach", is_flag=True, help="Create the request, and do not follow it.")
@fleet_options
def reset(
    node: str,
    gpus: tuple[str, ...],
    dry_run: bool,
    yes: bool,
    evict: bool,
    wait: str | None,
    detach: bool,
) -> None:
    """Reset GPUs of a node, and show the progress. Ctrl-C cancels.

    A GPU is named by index, UUID or PCI bus id.
    """
    if detach and dry_run:
        raise click.UsageError("--detach excludes --dry-run; choose one.")
    spec = RepairSpec(
        node_name=node,
        action=RepairAction.RESET,
        gpus=as_text(gpus),
        evict=evict,
        wait_seconds=None if wait is None else _seconds(wait),
        dry_run=dry_run,
    )
    fleet = open_fleet()
    _check_agents([fleet.node(node)])
    if not (yes or dry_run):
        evicting = ", evicting its pods" if evict else ""
        _confirm(fleet, f"Reset GPU {', '.join(spec.gpus)} of {node}{evicting}")
    request = FollowedRequest(fleet, spec)
    if detach:
        request.create()
    else:
        carry_out([request])
    _exit([request])


@click.command(epilog="\b\nExamples:\n  gpuwarden cluster clear gpu-node-17 3")
@click.argument("node")
@_gpus
@fleet_options
def clear(node: str, gpus: tuple[str, ...]) -> None:
    """Clear the health issues of GPUs, after you have repaired them.

    Name a GPU by its index, UUID or PCI bus id, or give 'node' for the node's own issues.
    """
    fleet = open_fleet()
    _check_agents([fleet.node(node)])
    spec = RepairSpec(node_name=node, action=RepairAction.CLEAR_HEALTH, gpus=as_text(gpus))
    carry_out(requests := [FollowedRequest(fleet, spec)])
    _exit(requests)


@click.group(epilog=_MIG_EXAMPLES)
def mig() -> None:
    """Change the MIG layout of many nodes."""


@mig.command(epilog=_MIG_EXAMPLES)
@click.argument("layout")
@click.option("--selector", "-l", metavar="LABELS", required=True, help="The nodes to change.")
@click.option("--gpu", "gpus", metavar="GPU", multiple=True, help="Change only this GPU of each.")
@click.option(
    "--parallel",
    metavar="N",
    type=click.IntRange(1, 100),
    default=3,
    show_default=True,
    help="How many nodes to change at a time.",
)
@_dry_run
@_yes
@fleet_options
def apply(
    layout: str, selector: str, gpus: tuple[str, ...], parallel: int, dry_run: bool, yes: bool
) -> None:
    """Give the GPUs of some nodes a MIG layout, and stop at the first failure.

    LAYOUT is PROFILE[*N][@START],... or 'on' or 'off' for the MIG mode. No slice in use is
    destroyed. Ctrl-C cancels the nodes under way, and begins no other.
    """
    from gpuwarden.repair.layout_requests import parse_layout_or_mode

    parse_layout_or_mode(layout)
    if not selector.strip():  # as from an unset shell variable
        raise InputError("--selector is empty, which would match every node; give labels")
    fleet = open_fleet()
    if not (nodes := fleet.nodes(*as_text([selector]))):
        raise InputError(
            f"no node matches {quoted(selector)}; see 'kubectl get nodes --show-labels'"
        )
    _check_agents(nodes)
    if not (yes or dry_run):
        names = brief(", ".join(each.name for each in nodes), 200)
        _confirm(fleet, f"Apply {layout} to {counted(len(nodes), 'node')} ({names})")
    action, gpus = RepairAction.MIG_LAYOUT, as_text(gpus)
    specs = (
        RepairSpec(node_name=each.name, action=action, gpus=gpus, layout=layout, dry_run=dry_run)
        for each in nodes
    )
    requests = [FollowedRequest(fleet, spec, f"{spec.node_name}: ") for spec in specs]
    try:
        carry_out(requests, _DRY_RUNS_AT_ONCE if dry_run else parallel, goes_on=dry_run)
    finally:
        say(_totals(requests, dry_run=dry_run))
    _exit(requests)


def _seconds(duration: str) -> int:
    with located("--wait"):
        if (seconds := parse_duration(duration)) > DAY:
            raise InputError("a request waits for a day at most; give a shorter time")
    return math.ceil(seconds)


def _check_agents(nodes: Sequence[FleetNode]) -> None:
    """Say at once what the summaries know, instead of after a wait for an agent."""
    if names := [each.name for each in nodes if each.takes_requests is False]:
        raise ActionError(
            f"the agent takes no requests on {brief(', '.join(names), 200)}; set "
            "repair.requests=true in the chart. Nothing was changed"
        )
    if names := [each.name for each in nodes if each.state is FleetNodeState.SILENT]:
        warn(f"the agent is silent on {brief(', '.join(names), 200)}, so it may not answer")


def _confirm(fleet: Fleet, question: str) -> None:
    text = printable(f"{question}, in the context {fleet.context}?")
    if os.isatty(0) and not click.confirm(text, err=True):
        raise ActionError("nothing was changed; answer y, or give --yes")


def _totals(requests: Sequence[FollowedRequest], *, dry_run: bool) -> str:
    done = sum(each.outcome is Outcome.SUCCEEDED for each in requests)
    verb = "can be applied to" if dry_run else "is applied to"
    text = f"The layout {verb} {done} of {counted(len(requests), 'node')}."
    for title, names in (
        ("Not succeeded", [each.spec.node_name for each in requests if each.outcome]),
        ("Left alone", [each.spec.node_name for each in requests if each.outcome is None]),
    ):
        text += f" {title}: {brief(', '.join(names), 400)}." if names else ""
    return text + (" Nothing was changed." if dry_run else "")


def _exit(requests: Sequence[FollowedRequest]) -> None:
    if worst := max(each.outcome or 0 for each in requests):
        raise SystemExit(int(worst))
