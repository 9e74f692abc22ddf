"""`gpuwarden cluster pause` and `resume`."""

from collections.abc import Callable

import click

from gpuwarden.agent.registry import KubernetesIntegration
from gpuwarden.base.errors import InputError, located
from gpuwarden.cli.arguments import as_text, say, warn
from gpuwarden.cli.cluster_options import fleet_options, open_fleet
from gpuwarden.model.fleet import Fleet

_NOT_DONE = 2
_namespace = click.option(
    "--namespace", "-n", metavar="NAME", help="The agents' namespace.  [default: ask the cluster]"
)


@click.command(epilog="\b\nExamples:\n  gpuwarden cluster pause --reason 'driver upgrade'")
@click.option("--reason", metavar="TEXT", default="", help="What others are shown as the reason.")
@_namespace
@fleet_options
def pause(reason: str, namespace: str | None) -> None:
    """Pause all automatic fences, resets and reboots.

    Fences that stand stay, and the repairs that you ask for go on.
    """

    def act(fleet: Fleet, name: str) -> str:
        fleet.pause(name, *as_text([reason]))
        return f"Automation is paused in the namespace {name}."

    _in_each_namespace(namespace, act)


@click.command(epilog="\b\nExamples:\n  gpuwarden cluster resume")
@_namespace
@fleet_options
def resume(namespace: str | None) -> None:
    """End the pause of all automation."""

    def act(fleet: Fleet, name: str) -> str:
        outcome = "is resumed" if fleet.resume(name) else "was not paused"
        return f"Automation {outcome} in the namespace {name}."

    _in_each_namespace(namespace, act)


def _in_each_namespace(given: str | None, act: Callable[[Fleet, str], str]) -> None:
    """Act in the namespace of each release. A failure in one does not stop the others."""
    with located("--namespace"):
        named = [] if given is None else [KubernetesIntegration.parse_namespace(given)]
    fleet, has_failed = open_fleet(), False
    if not (names := named or fleet.namespaces()):
        names = [KubernetesIntegration.default_namespace]
        warn(f"no agent's namespace was found; if it is not {names[0]}, give --namespace")
    for name in names:
        try:
            say(act(fleet, name))
        except InputError as error:
            warn(str(error))
            has_failed = True
    if has_failed:
        raise SystemExit(_NOT_DONE)
