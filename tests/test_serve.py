"""The real command, with its worker process, on the simulated machine."""

import gzip
import json
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from gpuwarden.integrations.web import _importing_aiohttp
from rigs.agent import is_running, open_files, run, wait_for
from rigs.scrape import Scrape


def test_the_demo_moves_and_promtool_has_no_lint_on_our_families(serve, promtool):
    agent = serve("--demo", "--listen", ":0", GPUWARDEN_SIM="", GPUWARDEN_KUBELET_SOCKET="")
    assert agent.url.startswith("http://127.0.0.1:")
    first = agent.until(
        lambda scrape: (
            scrape.activity(gpu=1, gi=1) is not None and scrape.find("gpuwarden_owner_info", gpu=1)
        )
    )
    assert first.value("gpuwarden_build_info", simulated="true") == 1
    assert first.value("gpuwarden_owner_info", pod="inference-1-4", gpu=1, gi=1) == 1
    complaints = promtool(first.text)
    assert complaints, "DCGM's names break Prometheus's rules, so the linter has not run"
    assert [line for line in complaints if not line.startswith("DCGM_FI_")] == []

    def power(scrape):
        return [each.value for each in scrape.find("DCGM_FI_DEV_POWER_USAGE")]

    agent.until(lambda scrape: power(scrape) != power(first))
    folder = Path(re.search(r"GPUWARDEN_SIM=(\S+)", agent.log)[1])
    assert agent.stop() == 0
    assert not folder.exists()


def test_routes(serve, machine):
    machine.create("t4")
    agent = serve()
    agent.until(lambda scrape: scrape.up(0))
    _, headers, body = agent.get("/metrics", **{"Accept-Encoding": "gzip"})
    assert headers["Content-Encoding"] == "gzip"
    assert headers["Content-Type"].startswith("text/plain; version=0.0.4")
    assert Scrape(gzip.decompress(body).decode()).up(0) == 1
    assert [agent.status(path) for path in ("/health", "/ready", "/other")] == [200, 200, 404]
    assert agent.get("/metrics", method="HEAD")[::2] == (200, b"")
    assert agent.get("/metrics", method="POST")[0] == 405


def test_loads_and_slices_follow_the_sim_commands(serve, machine):
    def sim(*args):
        assert run("sim", *args, GPUWARDEN_SIM=machine.folder).returncode == 0

    sim("new", "h100*2")
    agent = serve()
    sim("slice", "add", 1, "3g.40gb", 4)
    sim("load", "1:4", 0.9, "--memory", "2GiB", "--pid", 42)
    scrape = agent.until(lambda s: s.activity(gpu=1, gi=1) == pytest.approx(0.9, abs=0.01))
    assert scrape.value("DCGM_FI_DEV_FB_USED", gpu=1) == 2048
    sim("load", "1:4", 0)
    agent.until(lambda scrape: scrape.activity(gpu=1, gi=1) == 0)
    sim("slice", "rm", 1, 4)
    agent.until(lambda scrape: scrape.devices() == {("0", None), ("1", None)})


def test_only_the_worker_has_the_library_open(serve, machine):
    machine.create("t4")
    agent = serve()
    agent.until(lambda scrape: scrape.up(0))

    def holds_it(pid):
        return any(each.name == "open.lock" for each in open_files(pid))

    (worker,) = agent.children()
    assert (holds_it(worker), holds_it(agent.process.pid)) == (True, False)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_the_worker_never_outlives_the_agent_even_when_frozen(serve, machine, number):
    machine.create("t4")
    agent = serve()
    agent.until(lambda scrape: scrape.up(0))
    (worker,) = agent.children()
    os.kill(worker, signal.SIGSTOP)
    agent.process.send_signal(number)
    assert agent.process.wait() == (-number if number == signal.SIGKILL else 0)
    wait_for(lambda: not is_running(worker))
    assert "Traceback" not in agent.log


def test_the_json_log_stays_json_whatever_clients_and_libraries_say(serve, machine, tmp_path):
    machine.create("vgpu-fraction")
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\nif 'gpuwarden.driver.worker' in sys.orig_argv: print('a\\nb', flush=True)"
    )
    agent = serve("--log-format", "json", PYTHONPATH=tmp_path)
    agent.until(lambda scrape: scrape.profiling() == "failing")
    with socket.create_connection(("127.0.0.1", int(agent.url.rpartition(":")[2]))) as client:
        client.sendall(b"GET /metrics HTTP/1.1\r\nnot a header\r\n\r\n")
        assert b" 400 " in client.recv(1000)
    agent.stop()
    records = [json.loads(line) for line in agent.log.splitlines()]
    assert all(record.keys() == {"time", "level", "message"} for record in records)
    assert [record["level"] for record in records if "profiling" in record["message"]] == [
        "warning"
    ]
    assert any("printed: a" in record["message"] for record in records)
    assert "Traceback" not in agent.log


@pytest.mark.parametrize(
    ("args", "hint"),
    [
        (["--interval", "100ms"], "200ms"),
        (["--intervall", "1s"], "--interval"),
        (["--interval"], "requires an argument"),
        (["--devices", "g:\nx"], "selector"),
        (["--counters", "/dev/null/a\nb.csv"], "cannot read"),
        (["--config", "/"], "cannot read"),
        (["--listen", "127.0.0.1:{busy}"], "already in use"),
        (["--listen", "127.0.0.1:{busy}", "--demo"], "already in use"),
    ],
)
def test_bad_input_gets_one_line_and_a_failure(tmp_path, args, hint):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        args = [arg.format(busy=taken.getsockname()[1]) for arg in args]
        done = run("serve", *args, GPUWARDEN_SIM=tmp_path, GPUWARDEN_LISTEN="127.0.0.1:0")
    (line,) = done.stderr.splitlines()
    assert (done.returncode, done.stdout) == (2, "")
    assert hint in line


@pytest.mark.parametrize("given", [{}, {"SSL_CERT_FILE": "/our/authorities"}])
def test_loading_the_web_server_leaves_the_choice_of_authorities_as_it_was(monkeypatch, given):
    monkeypatch.setattr(os, "environ", dict(given))
    with _importing_aiohttp():
        assert os.environ["SSL_CERT_FILE"] == os.devnull
    assert os.environ == given


def test_an_agent_does_not_load_the_large_modules_that_it_has_no_use_for():
    script = """import sys, gpuwarden.agent.serve, gpuwarden.cli.main, gpuwarden.doctor
from gpuwarden.integrations.web import _importing_aiohttp
with _importing_aiohttp():
    import gpuwarden.integrations.web.service
print(*sys.modules)"""
    loaded = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert "aiohttp.web_server" in loaded
    unwanted = {"aiohttp.web", "bcrypt", "difflib", "frozenlist._frozenlist", "importlib.metadata"}
    assert loaded & unwanted == set()
