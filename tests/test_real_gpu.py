"""The idle half of `make hardware`, on whatever real driver is present. It only reads."""

import shutil
import subprocess

import pytest

from hardware.check import Options, check

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(600)]


def test_the_agent_agrees_with_nvidia_smi_and_its_recording_replays(tmp_path, monkeypatch):
    """The GPUs should be idle or under a steady load."""
    if not shutil.which("nvidia-smi"):
        pytest.skip("nvidia-smi is not installed")
    status = subprocess.run(["nvidia-smi", "-L"], capture_output=True, timeout=60).returncode
    if status in (6, 9, 12):  # no GPU, no driver, no library
        pytest.skip("nvidia-smi finds no driver or no GPU")
    monkeypatch.delenv("GPUWARDEN_SIM", raising=False)
    report, passed = check(Options(tmp_path, rounds=3))
    assert passed, report
