"""`gpuwarden status`."""

import json
import os
import re
import signal
import socket
import stat
import subprocess
import time
import unicodedata
from pathlib import Path

import msgspec
import pytest
from msgspec.structs import replace
from rich.cells import cell_len

from gpuwarden.base.sockets import short_address
from gpuwarden.model import status as model
from gpuwarden.model.processes import ProcessStatus
from gpuwarden.model.status_words import age
from rigs.agent import COMMAND, TIMEOUT, Agent, environment, run, wait_for
from rigs.fork_server import NEW_INTERPRETER
from rigs.scheduled import plugin
from rigs.terminal import Terminal

HOSTILE = "\x1b[2J\x9b31m\x07\r\u202e[red]<b>漢字"


def glance(node):
    return msgspec.to_builtins(node.agent.status())


def asked(repair_node, **variables):
    done = repair_node.run("status", "--json", **variables)
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout)


def test_the_values_are_those_of_the_scrape(scheduled):
    scheduled.machine.create("h100*2,t4")
    gi = scheduled.add_slice(1, "2g.20gb", 2, load=0.4)
    scheduled.machine.load("0", 0.9, memory=2**31)
    scheduled.machine.load("2", 0.3)
    scheduled.give("train", plugin(scheduled.gpu(0)["uuid"]))
    scheduled.start()
    scrape = scheduled.cycle(3)
    whole, parent, old = glance(scheduled)["gpus"]
    assert (whole["activity_ratio"], whole["activity_source"]) == (0.9, "profiling")
    assert (old["activity_ratio"], old["activity_source"]) == (0.3, "utilization")
    assert whole["memory_used_bytes"] == 2**31
    assert whole["power_watts"] == scrape.value("DCGM_FI_DEV_POWER_USAGE", gpu=0)
    assert (whole["power_limit_watts"], whole["healthy"], whole["mig"]) == (700, True, False)
    assert [each["title"] for each in whole["owners"]] == ["pod ns/train"]
    assert (parent["mig"], parent["slots"], parent["activity_ratio"]) == (True, 8, None)
    (part,) = parent["slices"]
    facts = ("instance_id", "start", "size", "activity_ratio", "allocated")
    assert [part[key] for key in facts] == [gi, 2, 2, 0.4, False]


def test_it_needs_no_configured_field(node):
    node.machine.create("a30")
    node.add_slice(0, "1g.6gb", 0)
    node.start(counters=node.counters("DCGM_FI_DEV_SM_CLOCK"))
    assert "POWER_USAGE" not in node.cycle(2).text
    (gpu,) = glance(node)["gpus"]
    assert gpu["power_watts"] > 0 < gpu["temperature_celsius"]
    assert (gpu["slots"], gpu["slices"][0]["activity_ratio"]) == (4, None)


def test_a_lost_gpu_and_a_stalled_cycle_have_no_values(node):
    node.machine.create("h100*2")
    node.start()
    node.cycle(2)
    node.machine.fault("1", "lost")
    node.cycle()
    well, lost = glance(node)["gpus"]
    assert (well["up"], lost["up"], lost["healthy"]) == (True, False, False)
    assert lost["power_watts"] is lost["activity_ratio"] is lost["memory_used_bytes"] is None
    node.now += 11
    assert (glance(node)["gpus"], glance(node)["problem"]) == ((), "the last cycle is too old")


def test_slices_of_a_gpu_that_is_not_watched_still_show_its_fault(node):
    node.machine.create("h100")
    node.add_slice(0, "1g.10gb", 0)
    node.start(devices="i")
    node.cycle()
    node.machine.fault("0", "xid=48")
    node.cycle()
    (gpu,) = glance(node)["gpus"]
    assert [each["reason"] for each in gpu["issues"]] == ["xid_48"]
    assert (gpu["healthy"], gpu["slices"][0]["healthy"], gpu["power_watts"]) == (False, False, None)


def test_every_key_is_documented():
    page = (Path(__file__).parents[1] / "docs/status.md").read_text()
    structs = [each for each in vars(model).values() if hasattr(each, "__struct_fields__")]
    structs.append(ProcessStatus)
    keys = {key for each in structs for key in each.__struct_fields__}
    assert len(keys) > 40
    assert [key for key in keys if f"`{key}`" not in page] == []


def test_the_released_keys_stay(repair_node):
    def shape(value):
        if isinstance(value, dict):
            return {(key, *path) for key, each in value.items() for path in shape(each) | {()}}
        return set().union(*map(shape, value)) if isinstance(value, list) else set()

    repair_node.machine.fault("1", "ecc")
    (folder := repair_node.folder / "jobs").mkdir()
    (folder / repair_node.gpu(1)["slices"][0]["uuid"]).write_text("12")
    released = json.loads((Path(__file__).parent / "golden/status-1.json").read_text())
    assert shape(released) <= shape(asked(repair_node, GPUWARDEN_HPC_JOB_MAPPING_DIR=folder))


def test_without_an_agent_it_reads_the_gpus_and_leaves_no_trace(repair_node):
    status = asked(repair_node)
    assert status["from_agent"] is False
    assert status["gpus"][1]["slices"][0]["activity_ratio"] == pytest.approx(0.5, abs=0.02)
    assert not (repair_node.folder / "state").exists()


def test_it_shows_the_health_states_of_an_agent_running_or_stopped(repair_node):
    agent = repair_node.serve()
    repair_node.machine.fault("0", "xid=48")
    agent.until(lambda scrape: scrape.find("gpuwarden_health_issue"))
    assert (asked(repair_node)["from_agent"], asked(repair_node)["gpus"][0]["healthy"]) == (
        True,
        False,
    )
    agent.stop()
    done = repair_node.run("status")
    assert re.search(r"GPU 0 .* unhealthy\n  ! xid_48: ", done.stdout)
    assert "without an agent" in done.stdout


def test_an_agent_that_has_just_started_waits_for_a_slow_gpu(repair_node):
    repair_node.machine.fault("1", "stall=nvmlDeviceGetPowerUsage")
    repair_node.serve()
    command = repair_node.begin("status", "--json")
    time.sleep(0.5)
    repair_node.machine.fault("1", "none")
    gpus = json.loads(command.communicate(timeout=TIMEOUT)[0])["gpus"]
    assert len(gpus) == len(repair_node.machine.describe()["gpus"])


def test_health_states_that_cannot_be_read_are_neither_ignored_nor_moved(repair_node):
    (path := repair_node.folder / "state/health.simulated.json").parent.mkdir()
    path.write_text('{"version": 99}')
    done = repair_node.run("status")
    assert (done.returncode, done.stdout, "version 99" in done.stderr) == (2, "", True)
    assert list(path.parent.iterdir()) == [path]


def test_every_user_may_ask_for_the_status_and_nothing_else(repair_node):
    def said(line):
        with socket.socket(socket.AF_UNIX) as client, short_address(public) as address:
            client.connect(address)
            client.sendall(line + b"\n")
            return json.loads(client.makefile().readline())["type"]

    agent, public = repair_node.serve(), repair_node.folder / "state/status.sock"
    wait_for(public.exists)
    assert stat.S_IMODE(public.stat().st_mode) == 0o666
    assert said(b'{"type": "show_status"}') == "status"
    for other in (b'{"type": "reset", "gpus": ["0"]}', b'{"type": "diagnose"}'):
        assert said(other) == "refusal"
    agent.process.kill()
    agent.process.wait()
    (web := repair_node.folder / "web.yml").write_text("{}")
    repair_node.serve("--web-config-file", web)
    wait_for(lambda: not public.exists())


def test_old_values_say_so(node):
    node.machine.create("t4")
    node.start()
    node.cycle()
    status = node.agent.status()
    assert (age(status), age(replace(status, time=status.time + 300))) == ("", "read 300 s ago")


def test_a_selector_without_a_match_and_a_full_disk_fail_in_words(repair_node):
    done = repair_node.run("status", GPUWARDEN_DEVICES="g:7")
    assert (done.returncode, "--devices matches nothing" in done.stdout) == (1, True)
    with Path("/dev/full").open("w") as full:
        done = subprocess.run(
            [COMMAND, "status"],
            env=environment(**repair_node.variables),
            stdout=full,
            stderr=subprocess.PIPE,
        )
    assert (done.returncode, done.stderr.count(b"\n")) == (2, 1)


def test_without_a_driver_it_says_why_and_fails(repair_node):
    repair_node.machine.unload_driver()
    done = repair_node.run("status")
    assert (done.returncode, done.stderr) == (1, "")
    assert "No values: no simulated driver is loaded" in done.stdout


@pytest.mark.parametrize("encoding", ["utf-8", "ascii"])
def test_names_stay_text_within_80_columns(repair_node, kubelet_pods, encoding):
    uuid = repair_node.gpu(1)["slices"][0]["uuid"]
    kubelet_pods.give(HOSTILE, plugin(f"{uuid}::0"))
    kubelet_pods.give("x" * 200, plugin(f"{uuid}::1"))
    agent = repair_node.serve(
        "--node-name", HOSTILE + "\udcff", "--kubelet-socket", kubelet_pods.socket
    )
    agent.until(lambda scrape: len(scrape.find("gpuwarden_owner_info", source="kubelet")) == 2)
    table = repair_node.run("status", PYTHONIOENCODING=encoding, COLUMNS=200).stdout
    assert r"pod ns/\x1b[2J\x9b31m\x07\r\u202e[red]<b>" in table
    assert table.count("x" * 10) >= 18
    assert max(map(cell_len, table.splitlines())) <= 80
    as_json = repair_node.run("status", "--json").stdout
    owners = json.loads(as_json)["gpus"][1]["slices"][0]["owners"]
    assert owners[0]["labels"]["pod"] == HOSTILE
    assert {each for each in table + as_json if unicodedata.category(each)[0] == "C"} == {"\n"}


def test_long_profile_and_model_names_keep_the_columns(repair_node):
    repair_node.machine.create("rtxpro6000,h100")
    repair_node.machine.add_slice("0", "1g.24gb+me.all", 0)
    repair_node.machine.add_slice("0", "1g.24gb-me", 3)
    lines = repair_node.run("status").stdout.splitlines()
    gpus = [each for each in lines if each.startswith("GPU")]
    assert re.match(r"GPU 0  RTX PRO 6000 Blackwell.*, MIG  ", gpus[0])
    assert len({each.index(" W ") for each in gpus}) == 1
    devices = [each for each in lines if "GiB" in each]
    assert "1g.24gb+me.all " in devices[0]
    assert {each.index("GiB") + 5 for each in devices} == {lines[1].index("OWNER")}


def test_it_waits_for_an_agent_that_has_just_been_started(repair_node):
    # It stands still before it has loaded its code.
    agent = Agent(
        repair_node.folder, command=(*NEW_INTERPRETER, COMMAND, "serve"), **repair_node.variables
    )
    try:
        wait_for(lambda: Path(f"/proc/{agent.process.pid}/comm").read_text() == "gpuwarden\n")
        agent.process.send_signal(signal.SIGSTOP)
        waiting = repair_node.begin("status", "--json")
        elsewhere = asked(repair_node, GPUWARDEN_STATE_DIR=repair_node.folder / "other")
        assert elsewhere["from_agent"] is False
        agent.process.send_signal(signal.SIGCONT)
        assert json.loads(waiting.stdout.read())["from_agent"] is True
    finally:
        agent.process.send_signal(signal.SIGCONT)
        agent.stop()


@pytest.mark.parametrize(("no_color", "has_escapes"), [("", True), ("1", False)])
def test_colour_is_for_terminals_that_want_it(repair_node, no_color, has_escapes):
    with Terminal("status", **repair_node.variables, NO_COLOR=no_color) as terminal:
        terminal.until("doctor")
        assert terminal.exit_status() == 0
        assert (b"\x1b" in terminal.written) == has_escapes


def test_watch_follows_the_load_and_puts_the_screen_back(repair_node):
    with Terminal("status", "--watch", **repair_node.variables) as terminal:
        terminal.until(" 50%")
        repair_node.machine.load("1:0", 1)
        terminal.until("100%")
        terminal.process.send_signal(signal.SIGINT)
        assert (terminal.exit_status(), terminal.is_restored()) == (0, True)


def test_watch_says_what_does_not_fit(repair_node):
    with Terminal("status", "-w", size=(80, 5), **repair_node.variables) as terminal:
        assert terminal.until("more lines do not fit")


def test_watch_hands_the_driver_over_to_an_agent_and_outlasts_it(repair_node):
    process = repair_node.begin("status", "--watch", "--json")
    assert json.loads(process.stdout.readline())["from_agent"] is False
    agent = repair_node.serve()
    wait_for(lambda: json.loads(process.stdout.readline())["from_agent"])
    agent.stop()
    wait_for(lambda: "no agent listens" in process.stdout.readline())
    assert repair_node.machine.reset("0")


def test_a_closed_pipe_ends_it_quietly(repair_node):
    script = f"{COMMAND} status --watch | head -n 1"
    done = subprocess.run(
        ["sh", "-c", script],
        env=environment(**repair_node.variables),
        capture_output=True,
        timeout=40,
    )
    assert (done.stderr, done.stdout.count(b"\n")) == (b"", 1)


def test_the_list_of_commands_loads_none_and_each_has_help():
    done = run("--help", PYTHONPROFILEIMPORTTIME=1)
    assert "gpuwarden.agent" not in done.stderr
    for group in ("health", "mig", "report", "sim"):
        assert f"\n  {group} " in done.stdout
        assert f"  gpuwarden {group} " in run(group, "--help").stdout


def test_help_has_examples_and_loads_little():
    done = run("status", "--help", PYTHONPROFILEIMPORTTIME=1)
    assert "gpuwarden status --watch" in done.stdout
    assert not re.findall(r"\b(?:rich|asyncio|msgspec|aiohttp)\b", done.stderr)


@pytest.mark.parametrize(
    ("words", "offered"),
    [
        ("sta", ["status"]),
        ("status --w", ["--watch"]),
        ("serve --names c", ["classic", "current"]),
        ("mig a", ["apply"]),
        ("assets s", ["systemd"]),
        ("dcgm-exporter x", []),
    ],
)
def test_bash_completes(words, offered):
    script = f"""source <(gpuwarden completion bash)
        COMP_WORDS=(gpuwarden {words}); COMP_CWORD={len(words.split())}
        _gpuwarden_completion gpuwarden; echo "${{COMPREPLY[@]}}"
    """
    path = f"{Path(COMMAND).parent}:{os.defpath}"
    done = subprocess.run(
        ["bash", "-c", script], env=environment(PATH=path), capture_output=True, text=True
    )
    assert (done.stdout.split(), done.stderr) == (offered, "")
