"""What the commands of `gpuwarden cluster` share: the choice of a cluster."""

import gc
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from gpuwarden.agent.registry import KubernetesIntegration
from gpuwarden.cli.completion import Completed
from gpuwarden.model.fleet import Fleet

_Command = TypeVar("_Command", bound=Callable[..., Any])
# httpcore loads these if it can, for HTTP/2 and for asyncio. That takes a tenth of `status`.
_UNUSED_LIBRARIES = ("h2", "anyio")


def _remember(context: click.Context, option: click.Parameter, value: str | None) -> None:
    if value == "":  # an unset shell variable must not choose the default cluster
        raise click.BadParameter("it is empty.")
    if value is not None:
        context.meta[f"fleet.{option.name}"] = value


def fleet_options(command: _Command) -> _Command:
    """Add the options that `open_fleet` reads. As with kubectl, they may come before a command."""
    for name, metavar, text in (
        ("--context", "NAME", "The kubeconfig's context.  [default: the current one]"),
        ("--kubeconfig", "FILE", "The kubeconfig.  [default: KUBECONFIG, else ~/.kube/config]"),
    ):
        command = click.option(
            name, metavar=metavar, help=text, cls=Completed, expose_value=False, callback=_remember
        )(command)
    return command


def open_fleet() -> Fleet:
    """Open the client, until the command ends. Raises InputError."""
    context = click.get_current_context()
    kubeconfig, name = (context.meta.get(f"fleet.{key}") for key in ("kubeconfig", "context"))
    for each in _UNUSED_LIBRARIES:
        sys.modules.setdefault(each, None)  # type: ignore[arg-type]
    gc.disable()  # loading the libraries makes many objects, and no garbage
    try:
        opened = KubernetesIntegration.open_fleet(Path(kubeconfig) if kubeconfig else None, name)
        return context.with_resource(opened)
    finally:
        gc.freeze()
        gc.enable()
