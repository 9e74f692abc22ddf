"""`gpuwarden health history`. It reads the agent's file, and so needs neither agent nor driver."""

import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click

from gpuwarden.base.durations import WEEK
from gpuwarden.base.errors import InputError
from gpuwarden.base.text import quoted, utc_time
from gpuwarden.cli.arguments import agent_flags, agent_options, json_option, printable

if TYPE_CHECKING:
    from gpuwarden.model.history import Event, GpuHistory

_EPILOG = """\b
Examples:
  gpuwarden health history
  gpuwarden health history 3 --json > evidence.json
"""


@click.command(epilog=_EPILOG)
@click.argument("gpu", required=False)
@json_option
@agent_options
def history(gpu: str | None, as_json: bool, state_dir: str | None, config: str | None) -> None:
    """Show the faults and repairs of every GPU, or of one, across reboots.

    Name a GPU by its index, UUID, PCI bus id or serial number. One that has been taken out is
    still known by its UUID and its serial number.
    """
    from gpuwarden.cli.json_output import to_json

    gpus = sorted(_read(state_dir, config), key=lambda e: (e.index is None, e.index or 0))
    if gpu is not None:
        gpus = _named(gpu, gpus)
    if as_json:
        click.echo(to_json({"version": 1, "gpus": [_as_json(each) for each in gpus]}))
    else:
        blocks = ("\n".join(map(printable, _lines(each))) for each in gpus)
        click.echo("\n\n".join(blocks) or "No GPU has been seen yet.")


def _read(state_dir: str | None, config: str | None) -> list["GpuHistory"]:
    from gpuwarden.base import state_files
    from gpuwarden.health.history_service import VERSION, SavedHistory

    path = _path(state_dir, config)
    try:
        return state_files.read(path, SavedHistory, VERSION).gpus
    except (FileNotFoundError, NotADirectoryError) as error:
        raise InputError(
            f"there is no history at {path}; start the agent, or give its --state-dir"
        ) from error
    except OSError as error:
        raise InputError(
            f"cannot read {path}: {error.strerror}; run as the agent's user"
        ) from error
    except ValueError as error:
        raise InputError(
            f"cannot use {path}: {error}; run the release that wrote it, or restart the agent, "
            "which sets a damaged file aside"
        ) from error


def _path(state_dir: str | None, config: str | None) -> Path:
    from gpuwarden.agent import settings

    is_simulated = bool(os.environ.get(settings.SIM_VARIABLE))
    name = settings.state_file_name("history", is_simulated=is_simulated)
    if folder := settings.given_state_dir(agent_flags(state_dir, config), os.environ):
        return folder / name
    # An ordinary user who runs no agent of their own means the system's agent.
    own, system = settings.default_state_dir(os.environ) / name, settings.SYSTEM_STATE_DIR / name
    return system if os.path.lexists(system) and not os.path.lexists(own) else own


def _named(name: str, gpus: list["GpuHistory"]) -> list["GpuHistory"]:
    """Find the GPUs of that name. Those on one board share their serial number."""
    from gpuwarden.model.addresses import spellings
    from gpuwarden.model.devices import Gpu
    from gpuwarden.model.snapshot import NO_INDEX

    def names(each: "GpuHistory") -> set[str]:
        gpu = Gpu(NO_INDEX if each.index is None else each.index, each.uuid, each.pci_bus_id or "")
        return spellings(gpu) | ({each.serial.upper()} if each.serial else set())

    if found := [each for each in gpus if name.strip().upper() in names(each)]:
        return found
    raise InputError(
        f"the history has no GPU {quoted(name)}; give its index, UUID, PCI bus id or serial "
        "number, or leave it out to see all"
    )


def _as_json(gpu: "GpuHistory") -> dict[str, object]:
    keys = ("uuid", "serial", "model", "index", "pci_bus_id", "since", "dropped_events", "events")
    crashes, users = _crashes(gpu)
    return {key: getattr(gpu, key) for key in keys} | {"crashes": crashes, "crashed_users": users}


def _crashes(gpu: "GpuHistory") -> tuple[int, int]:
    """Count the last week's crashes with XID 13 or 31, and their known users."""
    recent = [each for each in gpu.crashes if time.time() - each.last < WEEK]
    return sum(each.count for each in recent), len({each.user for each in recent} - {""})


def _lines(gpu: "GpuHistory") -> Iterator[str]:
    place = f"GPU {gpu.index}" if gpu.index is not None else "A GPU that NVML no longer lists"
    yield ", ".join(filter(None, (place, gpu.model, gpu.pci_bus_id)))
    yield f"  {gpu.uuid}, serial number {gpu.serial or 'unknown'}"
    yield f"  {utc_time(gpu.since)}  The history begins."
    if gpu.dropped_events:
        yield f"  {gpu.dropped_events} of the older events have been removed."
    for event in gpu.events:
        yield f"  {utc_time(event.time)}  {_sentence(event)}."
    crashes, users = _crashes(gpu)
    if crashes:
        yield f"  Crashes with XID 13 or 31 in the last week: {crashes}. Known users: {users}."
    elif not gpu.events:
        yield "  It has had no fault and no reset."


def _sentence(event: "Event") -> str:
    text = event.text.rstrip(".")
    if event.reason:
        text += f" ({event.reason}, action: {event.action})"
    if event.count > 1:
        text += f"; {event.count} times, until {utc_time(event.last)}"
    return text
