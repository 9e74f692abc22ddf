"""The lines of docs/offline-install.md, run as they stand. The rig has no network."""

import os
import platform
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from importlib.metadata import PathDistribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name, parse_wheel_filename

from rigs.agent import Agent, environment
from rigs.docs import example

CHECKOUT = Path(__file__).parents[3]
PAGE = "offline-install.md"

pytestmark = pytest.mark.timeout(300)


def shell(script, folder, **variables):
    """Run lines with this Python as python3, and without this machine's settings for pip."""
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    variables = environment(PATH=path, PIP_CONFIG_FILE=os.devnull, **variables)
    done = subprocess.run(["sh", "-ec", script], cwd=folder, env=variables, capture_output=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.decode()


def fetch(folder, python, machine):
    """Do step 1 in a new clone, and return that."""
    shell(f"git clone --quiet '{CHECKOUT}' clone", folder)
    choice = example(PAGE, "NODE_PYTHON=").replace("3.11", python).replace("x86_64", machine)
    index = {"PIP_NO_INDEX": 1, "PIP_FIND_LINKS": CHECKOUT / ".e2e/index"}
    shell(choice + example(PAGE, "pip download"), folder / "clone", **index)
    return folder / "clone"


def test_a_node_needs_nothing_but_the_archive(tmp_path):
    clone = fetch(tmp_path, sysconfig.get_python_version(), platform.machine())
    (node := tmp_path / "node").mkdir()
    shutil.move(clone / "gpuwarden-wheels.tar", node)
    shutil.rmtree(clone)
    venv = node / "venv"
    lines = example(PAGE, "--no-index").replace("/opt/gpuwarden", str(venv))
    shell(lines, node, PIP_NO_COMPILE="off")  # that is how pip spells --no-compile
    shell(f"{venv}/bin/pip check && {venv}/bin/python -c 'import gpuwarden.cli.top_app'", node)

    command = (venv / "bin/gpuwarden", "serve")
    agent = Agent(node, "--demo", command=command, GPUWARDEN_KUBELET_SOCKET="")
    try:
        agent.until(lambda scrape: scrape.find("gpuwarden_owner_info", source="kubelet"))
    finally:
        agent.stop()


def test_the_wheels_for_another_python_and_architecture_fit_and_are_complete(tmp_path):
    wheels = list((fetch(tmp_path, "3.13", "aarch64") / "gpuwarden-wheels").iterdir())
    parsed = {wheel: parse_wheel_filename(wheel.name) for wheel in wheels}
    tags = {tag for *_, some in parsed.values() for tag in some}
    assert {tag.abi for tag in tags} <= {"none", "abi3", "cp313"}
    assert all(tag.platform == "any" or tag.platform.endswith("_aarch64") for tag in tags)

    # pip evaluates markers for its own Python, so check for the oldest and the newest too.
    names = {name for name, *_ in parsed.values()}
    for version in ("3.11", "3.13", "3.14"):
        node = {"python_version": version, "python_full_version": f"{version}.0"}
        node["platform_machine"] = "aarch64"
        for wheel in wheels:
            node["extra"] = "top" if parsed[wheel][0] == "gpuwarden" else ""
            needed = (e for e in requirements(wheel) if not e.marker or e.marker.evaluate(node))
            assert {canonicalize_name(each.name) for each in needed} <= names, wheel.name


def requirements(wheel):
    (folder,) = (each for each in zipfile.Path(wheel).iterdir() if each.suffix == ".dist-info")
    return map(Requirement, PathDistribution(folder).requires or ())
