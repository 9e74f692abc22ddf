"""`gpuwarden cluster cancel`."""

import contextlib
import time
from collections.abc import Sequence

import click

from gpuwarden.base.errors import ActionError, InputError, located
from gpuwarden.base.text import brief, quoted
from gpuwarden.cli.arguments import say
from gpuwarden.cli.cluster_options import fleet_options, open_fleet
from gpuwarden.cli.cluster_progress import cancelled
from gpuwarden.model.cluster import Phase
from gpuwarden.model.fleet import Fleet, NamedRepair

_END_TIMEOUT, _POLL = 30.0, 0.5
_EXAMPLES = """\b
Examples:
  gpuwarden cluster cancel gpu-node-17 3
  gpuwarden cluster cancel reset-gpu-node-17-5f0c21ab
"""


@click.command(epilog=_EXAMPLES)
@click.argument("target", metavar="REQUEST|NODE")
@click.argument("gpus", metavar="[GPU...]", nargs=-1)
@fleet_options
def cancel(target: str, gpus: tuple[str, ...]) -> None:
    """Cancel one request, or the unfinished requests of a node or of some of its GPUs."""
    fleet = open_fleet()
    repairs = _to_cancel(fleet, target, gpus)
    is_shown = _summary_shows(fleet, repairs)
    # Those in the queue first, or the agent might begin one as soon as another ends.
    for each in sorted(repairs, key=lambda each: each.status.phase not in (None, Phase.QUEUED)):
        fleet.delete_repair(each.name)
        say(f"The GpuRepair {cancelled(each)}.")
    if is_shown:
        _wait_for_the_end(fleet, repairs)


def _to_cancel(fleet: Fleet, target: str, gpus: Sequence[str]) -> list[NamedRepair]:
    repairs = fleet.repairs()
    for each in repairs:
        if each.name == target and not gpus:
            # Deleting it would only erase it from the record.
            if each.status.is_final:
                raise ActionError(f"{target} has already ended ({each.status.phase})")
            return [each]
    on_node = [
        each for each in repairs if each.spec.node_name == target and not each.status.is_final
    ]
    named = {each.lower() for each in gpus}
    # A layout that names no GPU is for all of them.
    if found := [
        each
        for each in on_node
        if not (named and each.spec.gpus) or named & {gpu.lower() for gpu in each.spec.gpus}
    ]:
        return found
    if on_node:
        listed = "; ".join(f"{each.name} for GPU {', '.join(each.spec.gpus)}" for each in on_node)
        raise ActionError(f"no request names that GPU; cancel one by name: {brief(listed, 400)}")
    with located(f"no request is named {quoted(target)}"):
        fleet.node(target)
    raise ActionError(f"{target} has no unfinished request; see 'kubectl get gpurepairs'")


def _summary_shows(fleet: Fleet, repairs: Sequence[NamedRepair]) -> bool | None:
    """Whether the node's summary has one of the GPUs under repair. None is unknown."""
    begun = [each.spec for each in repairs if each.status.phase in (Phase.WAITING, Phase.RUNNING)]
    # Not being able to read the node is no reason to leave a request in force.
    with contextlib.suppress(InputError):
        if begun and (node := fleet.node(begun[0].node_name)).gpus:
            indexes = {gpu for each in begun for gpu in each.gpus if gpu.isdigit()}
            return any(e.repair_step and (e.gpu in indexes or not indexes) for e in node.notes)
    return None


def _wait_for_the_end(fleet: Fleet, repairs: Sequence[NamedRepair]) -> None:
    say("Waiting for the agent to end the repair.")
    deadline = time.monotonic() + _END_TIMEOUT
    while _summary_shows(fleet, repairs) is not False:
        if time.monotonic() > deadline:
            say("The node still shows a repair; see 'gpuwarden cluster status'.")
            return
        time.sleep(_POLL)
    say("The repair has ended.")
