"""Each file in tests/recordings/ replays to its own page, beneath the whole agent."""

import os
from pathlib import Path

import pytest
from msgspec.structs import replace

from gpuwarden.sim.replay.recording import read_recording
from hardware.agent import replay
from hardware.files import device_lines, write_recording
from hardware.page import Page
from hardware.smi import compare

FILES = sorted((Path(__file__).parent / "recordings").glob("*.json"))
PHASES = [(path, phase.name) for path in FILES for phase in read_recording(path).phases]


def agreements(page, phase):
    return {(each.device, each.subject) for each in compare(page, phase.nvidia_smi) if each.agrees}


@pytest.mark.parametrize(("path", "name"), PHASES, ids=[f"{p.stem}-{n}" for p, n in PHASES])
def test_it_replays_to_the_same_page(path, name, tmp_path):
    recording = read_recording(path)
    (phase,) = (each for each in recording.phases if each.name == name)
    recorded = Page(phase.metrics)
    assert recorded.find("gpuwarden_device_up")
    page, differences = replay(path, phase, tmp_path)
    # Not even a deliberate change may take us further from nvidia-smi.
    assert agreements(recorded, phase) <= agreements(page, phase)
    if differences and os.environ.get("UPDATE_GOLDEN"):
        updated = replace(phase, metrics=device_lines(page))
        phases = [updated if each is phase else each for each in recording.phases]
        write_recording(replace(recording, phases=phases), path)
    else:
        assert differences == []
