"""`gpuwarden assets`, and the systemd unit."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from rigs.agent import COMMAND, environment, run
from rigs.programs import needed


def verify(unit):
    done = subprocess.run(
        [needed("systemd-analyze", "systemd"), "verify", unit], capture_output=True, text=True
    )
    # Mistakes in a unit are mostly warnings.
    ours = [line for line in done.stderr.splitlines() if "gpuwarden" in line]
    assert (done.returncode, ours) == (0, []), done.stderr


def test_the_unit_and_the_documented_drop_in_are_valid(tmp_path):
    unit = Path(run("assets", "systemd", tmp_path).stdout.strip())
    assert f"\nExecStart={COMMAND} serve\n" in unit.read_text()
    assert "CAP_SYS_ADMIN" not in unit.read_text()
    verify(unit)
    page = (Path(__file__).parents[1] / "docs/systemd.md").read_text()
    (tmp_path / "gpuwarden.service.d").mkdir()
    (tmp_path / "gpuwarden.service.d/repair.conf").write_text(
        re.search(r"```ini\n(.*?)```", page, re.DOTALL)[1]
    )
    verify(unit)


def test_the_unit_finds_a_command_in_an_odd_place(tmp_path):
    (folder := tmp_path / "100% my $tools").mkdir()
    command = shutil.copy(COMMAND, folder)
    subprocess.run([command, "assets", "systemd", tmp_path], env=environment(), check=True)
    verify(tmp_path / "gpuwarden.service")


def test_the_rules_and_dashboards_are_whole(tmp_path):
    rules = run("assets", "rules", tmp_path / "new/rules").stdout.split()
    assert [Path(each).name for each in rules] == [
        "alerts.yaml",
        "job-alerts.yaml",
        "recording.yaml",
    ]
    subprocess.run([needed("promtool", "prometheus"), "check", "rules", *rules], check=True)
    dashboards = run("assets", "dashboards", tmp_path).stdout.split()
    assert len([json.loads(Path(each).read_text())["title"] for each in dashboards]) == 5


def test_an_edited_file_is_kept_unless_forced(tmp_path):
    (tmp_path / "recording.yaml").write_text("mine")
    done = run("assets", "rules", tmp_path)
    assert (done.returncode, "--force" in done.stderr) == (2, True)
    assert [each.read_text() for each in tmp_path.iterdir()] == ["mine"]
    assert run("assets", "rules", tmp_path, "--force").returncode == 0
    assert run("assets", "rules", tmp_path).returncode == 0


@pytest.mark.parametrize("folder", ["file", "file/below"])
def test_a_bad_folder_is_one_line(tmp_path, folder):
    (tmp_path / "file").touch()
    done = run("assets", "rules", tmp_path / folder)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
