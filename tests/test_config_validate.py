"""`gpuwarden config validate` and `gpuwarden dcgm-exporter config validate`."""

import json
import socket
import subprocess
import sys

import pytest

from rigs.agent import TIMEOUT, environment, run

OURS, THEIRS = ("config", "validate"), ("dcgm-exporter", "config", "validate")
# Runs the command, and ends it with status 9 if it reaches for the network or starts a process.
WATCHED = """import os, sys
from gpuwarden.cli.main import main
BARRED = ("socket.bind", "socket.connect", "subprocess.Popen", "os.fork", "os.posix_spawn")
sys.addaudithook(lambda event, _: event in BARRED and os._exit(9))
try:
    main()
finally:
    print("pynvml" in sys.modules)
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ours.yaml").write_text("interval: 2s\ncounters: c.csv\n")
    (tmp_path / "theirs.yaml").write_text("version: 2\nmetrics: [{file: c.csv, every: 2s}]\n")
    (tmp_path / "c.csv").write_text("DCGM_FI_DEV_GPU_TEMP, gauge, x\n")
    return tmp_path


@pytest.mark.parametrize(
    "words",
    [
        (*OURS, "ours.yaml", "--kubeconfig", "c.csv", "--pod-metadata", "--slurm", "on"),
        (*THEIRS, "theirs.yaml", "--", "-k", "-m", "ns:name"),
    ],
)
def test_it_starts_nothing_and_writes_nothing(folder, words):
    before = sorted(folder.iterdir())
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        done = subprocess.run(
            [sys.executable, "-c", WATCHED, *words],
            env=environment(GPUWARDEN_LISTEN=address, GPUWARDEN_STATE_DIR=folder / "state"),
            capture_output=True,
            text=True,
            timeout=TIMEOUT,
        )
    assert (done.returncode, done.stderr, done.stdout.split()[-1]) == (0, "", "False")
    assert ".yaml: valid (0 errors, 0 warnings)\n" in done.stdout
    assert ("ConfigMap" in done.stdout) == ("-m" in words)
    assert sorted(folder.iterdir()) == before


@pytest.mark.parametrize(
    ("words", "variables", "cause"),
    [
        ((*OURS, "theirs.yaml"), {}, "line 1: 'version' is not an option"),
        ((*OURS, "--interval", "1ms"), {}, "--interval: 1ms is too short"),
        (OURS, {"GPUWARDEN_CONFIG": "gone.yaml"}, "cannot read gone.yaml"),
        ((*OURS, "--web-config-file", "web.yml"), {}, "web.yml: "),
        ((*THEIRS, "ours.yaml"), {}, "has no known version"),
        ((*THEIRS, "theirs.yaml", "--", "-x", "0"), {}, "-x: '0' is not a valid time"),
        (THEIRS, {"DCGM_EXPORTER_CONFIG_FILE": "gone.yaml"}, "cannot read gone.yaml"),
        (("dcgm-exporter", "--web-config-file=web.yml", *OURS), {}, "web.yml: "),
    ],
)
def test_what_would_not_start_is_invalid(folder, words, variables, cause):
    (folder / "web.yml").write_text("tls_server_config: {cert_file: c.csv, key_file: c.csv}")
    done = run(*words, **variables)
    assert (done.returncode, done.stdout) == (1, "")
    result, error, *_ = done.stderr.splitlines()
    assert result.endswith(": invalid (1 error, 0 warnings)")
    assert error.startswith("error ")
    assert cause in error


def test_warnings_leave_it_valid_unless_it_is_strict(folder):
    (folder / "theirs.yaml").write_text("version: 2\nmetrcs: [{every: 1s}]")
    done = run(*THEIRS, "theirs.yaml")
    assert (done.returncode, "valid (0 errors, 1 warning)" in done.stdout) == (0, True)
    assert "did you mean metrics" in done.stderr
    assert run(*THEIRS, "theirs.yaml", "--", "--strict").returncode == 1


def test_a_schedulers_file_that_cannot_be_read_is_a_warning():
    done = run(*OURS, "--json", "--slurm", "on", "--gres-conf", "gone.conf")
    (finding,) = json.loads(done.stdout)["data"]["diagnostics"]
    assert (done.returncode, finding["severity"]) == (0, "warning")
    assert "gone.conf" in finding["summary"]


def test_a_later_flag_wins_and_json_goes_to_standard_output():
    words = ("dcgm-exporter", "-c", "0", *OURS, "-o", "json", "theirs.yaml")
    bad, good = run(*words), run(*words, "--", "-c=900")
    assert (bad.returncode, bad.stderr, good.returncode) == (1, "", 0)
    report = json.loads(bad.stdout)
    assert (report["format_version"], report["command"]) == (1, "config.validate")
    assert (report["data"]["path"], report["data"]["valid"]) == ("theirs.yaml", False)
    assert [each["severity"] for each in report["data"]["diagnostics"]] == ["error"]
    assert json.loads(good.stdout)["data"]["checked"] == ["settings", "counters"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("config validate ours.yaml --config c.csv", "different files"),
        ("dcgm-exporter --config-file c.csv config validate theirs.yaml", "different files"),
        ("dcgm-exporter config show", "only validate"),
        ("dcgm-exporter config validate a b", "one PATH"),
        ("dcgm-exporter config validate -c 1", "put flags after '--'"),
        ("dcgm-exporter config validate -o yaml", "text or json"),
        ("dcgm-exporter config validate -- theirs.yaml", "only flags"),
        ("dcgm-exporter config validate -- --config-file=x", "may not follow"),
    ],
)
def test_wrong_usage_has_its_own_status(words, cause):
    done = run(*words.split())
    assert (done.returncode, done.stdout, cause in done.stderr) == (2, "", True)


@pytest.mark.parametrize("words", ["help", "config", "help config validate", "config validate -h"])
def test_help(words):
    done = run("dcgm-exporter", *words.split())
    assert (done.returncode, "config validate" in done.stdout) == (0, True)
