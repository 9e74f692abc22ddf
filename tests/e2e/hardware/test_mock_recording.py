"""`make hardware` on NVIDIA's mock NVML: pytest tests/e2e/hardware. See docs/hardware.md."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import yaml

from gpuwarden.sim.replay.recording import read_recording
from hardware.agent import replay
from hardware.page import Page
from hardware.smi import compare
from rigs.agent import environment, run

ROOT = Path(__file__).parents[3]
BUSY = {
    "utilization": {"gpu": 83, "memory": 40},
    "thermal": {"temperature_gpu_c": 61},
    "processes": [{"pid": 4000001, "type": "C", "used_memory_mib": 512, "sm_util": 83}],
}
# nvidia-smi asks for this through a private table, which the mock answers with 0.
NOT_MOCKED = "enforced.power.limit"

pytestmark = pytest.mark.timeout(300)


def path_in(variable, what):
    if not Path(os.environ.get(variable) or "/nonexistent").exists():
        pytest.fail(f"set {variable} to {what}", pytrace=False)
    return Path(os.environ[variable]).absolute()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("mock")


@pytest.fixture(scope="module")
def mock(folder):
    """The variables that load the mock. Its power moves, so that no two pages are alike."""
    library = path_in("E2E_MOCK_NVML", "the folder with the mock's libnvidia-ml.so.1")
    config = yaml.safe_load(path_in("E2E_MOCK_NVML_CONFIG", "a YAML file of the mock").read_text())
    power = config["device_defaults"]["power"]
    middle = (power["min_limit_mw"] + power["max_limit_mw"]) // 2
    moving = {"power": {"base_mw": middle, "variance_mw": 5000}}
    config["device_defaults"]["dynamic_metrics"] = moving
    # As JSON: PyYAML would unquote a serial with a leading zero, which the mock then refuses.
    (folder / "config.yaml").write_text(json.dumps(config))
    return {"LD_LIBRARY_PATH": library, "MOCK_NVML_CONFIG": folder / "config.yaml"}


@pytest.fixture(scope="module")
def report(folder, mock):
    (folder / "busy.yaml").write_text(json.dumps({"version": 1, "all": BUSY}))
    load = f"cp {folder}/busy.yaml {folder}/overrides.yaml; sleep 300"
    smi = os.environ.get("E2E_NVIDIA_SMI") or folder / "no-nvidia-smi"
    command = ["make", "-C", ROOT, "hardware", f"OUT={folder}/out", f"LOAD={load}", "ANONYMIZE=1"]
    command.append(f"OPTIONS=--rounds 3 --nvidia-smi {smi}")
    done = subprocess.run(command, env=environment(**mock), capture_output=True, text=True)
    assert "== Result" in done.stdout, done.stderr
    # The mock would go on with its defaults.
    assert "Failed to load" not in (folder / "out/agent.log").read_text()
    return done.stdout


def test_the_check_finds_no_problem_of_ours(report):
    problems = [line for line in report.splitlines() if line.startswith("PROBLEM")]
    assert [e for e in problems if NOT_MOCKED not in e and "/no-nvidia-smi" not in e] == []


@pytest.mark.parametrize(("number", "utilisation"), [(0, 0), (1, 83)], ids=["idle", "load"])
def test_its_recording_replays_to_the_same_page(report, folder, number, utilisation, tmp_path):
    path = folder / "out/recording.json"
    page, differences = replay(path, read_recording(path).phases[number], tmp_path)
    assert differences == []
    assert {each.value for each in page.find("DCGM_FI_DEV_GPU_UTIL")} == {utilisation}


def test_the_real_nvidia_smi_agrees(report, folder):
    if not os.environ.get("E2E_NVIDIA_SMI"):
        pytest.skip("E2E_NVIDIA_SMI names no nvidia-smi")
    for phase in read_recording(folder / "out/recording.json").phases:
        found = list(compare(Page(phase.metrics), phase.nvidia_smi))
        assert len(found) > 20
        assert {each.subject for each in found if not each.agrees} <= {NOT_MOCKED}


def test_its_bundle_replays(mock, tmp_path):
    path = tmp_path / "bundle.json"
    done = run("doctor", "--bundle", path, GPUWARDEN_STATE_DIR=tmp_path, **mock)
    assert path.exists(), done.stderr
    page, differences = replay(path, read_recording(path).phases[0], tmp_path)
    assert differences == []
    assert page.find("DCGM_FI_DEV_POWER_USAGE")
