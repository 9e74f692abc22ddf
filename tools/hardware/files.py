"""Writes recordings, with one call or series on each line so that a change shows in a diff."""

import json
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from gpuwarden.sim.replay.recording import Recording
from hardware.identifiers import Anonymizer
from hardware.page import Page


def device_lines(page: Page) -> list[str]:
    return [str(each) for each in page.device_series()]


def anonymizer_for(recording: Recording) -> Anonymizer:
    phases = recording.phases
    return Anonymizer(
        (call for phase in phases for call in phase.calls),
        (line for phase in phases for line in phase.metrics),
    )


def anonymized(recording: Recording, anonymizer: Anonymizer) -> Recording:
    """Replace identifiers, and drop the series and labels that name the node or its owners."""
    phases = [replace(each, metrics=device_lines(Page(each.metrics))) for each in recording.phases]
    content = msgspec.to_builtins(replace(recording, phases=phases))
    return msgspec.convert(anonymizer.data(content), Recording)


def write_recording(recording: Recording, path: Path) -> None:
    path.write_text(_as_lines(msgspec.to_builtins(recording), depth=4) + "\n")


def _as_lines(value: Any, depth: int) -> str:
    if depth and isinstance(value, dict):
        members = (f"{json.dumps(key)}: {_as_lines(e, depth - 1)}" for key, e in value.items())
        return "{\n" + ",\n".join(members) + "\n}"
    if depth and isinstance(value, list) and value:
        return "[\n" + ",\n".join(_as_lines(each, depth - 1) for each in value) + "\n]"
    return json.dumps(value, separators=(",", ":"))
