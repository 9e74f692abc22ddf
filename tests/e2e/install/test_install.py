"""The package as users get it: installed outside the checkout, without the development tools."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from rigs.agent import Agent, environment

CHECKOUT = Path(__file__).parents[3]
WHEELS = ("--no-index", "--find-links", CHECKOUT / ".e2e/wheels")


def call(*command, **variables):
    done = subprocess.run(command, cwd="/", env=environment(**variables), capture_output=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.decode()


def wheel(folder):
    """Build a wheel from a clone, since a build leaves files behind and reuses earlier ones."""
    call("git", "clone", "--quiet", CHECKOUT, folder / "source")
    call(
        sys.executable, "-m", "pip", "wheel", *WHEELS, "--no-deps", "-w", folder, folder / "source"
    )
    return next(folder.glob("gpuwarden-*.whl"))


def repository(_):
    return f"git+{CHECKOUT.as_uri()}"


@pytest.mark.parametrize("source", [wheel, repository])
def test_the_last_commit_installs_and_runs(tmp_path, source):
    assert os.environ.get("E2E_ISOLATED") == "yes", "run these tests with 'make e2e'"
    venv = tmp_path / "venv"
    call(sys.executable, "-m", "venv", "--without-pip", venv)
    pip = (sys.executable, "-m", "pip", "--python", venv / "bin/python")
    call(*pip, "install", "--no-compile", *WHEELS, source(tmp_path))
    command = venv / "bin/gpuwarden"
    where = call(venv / "bin/python", "-c", "import gpuwarden; print(gpuwarden.__file__)")
    assert where.startswith(str(venv))
    assert "pause" in call(venv / "bin/kubectl-gpuwarden", "--help")

    agent = Agent(tmp_path, "--demo", command=(command, "serve"), GPUWARDEN_KUBELET_SOCKET="")
    try:
        agent.until(lambda scrape: scrape.find("gpuwarden_owner_info"))
        state = {"GPUWARDEN_STATE_DIR": tmp_path / "state"}
        assert "pod research/training-0" in call(command, "status", **state)
        assert json.loads(call(command, "doctor", "--bundle", "-", **state))["nvml"]["calls"]
        page = agent.get("/")[2].decode()
        assert (page.count("<section"), "prefers-color-scheme" in page) == (5, True)
    finally:
        agent.stop()
    for kind, count in (("rules", 3), ("dashboards", 5), ("systemd", 1)):
        assert len(call(command, "assets", kind, tmp_path / kind).split()) == count
