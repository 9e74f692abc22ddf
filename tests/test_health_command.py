"""`gpuwarden health check`, its documented scripts, and an issue's sentence in every output."""

import html
import json
import os
import signal
import socket
import subprocess

import pytest
from click.testing import CliRunner
from msgspec.structs import replace

from gpuwarden.base.sockets import short_address
from gpuwarden.cli import health_check
from gpuwarden.cli.health_line import health_line_of
from gpuwarden.model.sample import Outage
from rigs.agent import COMMAND, TIMEOUT, environment, wait_for
from rigs.api import FakeApi
from rigs.health_scripts import install
from rules.runner import RULES, failures

STATUS = "/api/v1/nodes/node/status"


def check(repair_node, *args, **variables):
    done = repair_node.run("health", "check", *args, **variables)
    assert (done.stdout.count("\n"), done.stderr) == (1, "")
    assert done.stdout.startswith(("OK: ", "UNHEALTHY: ", "UNKNOWN: ")[done.returncode])
    return done.returncode, done.stdout


def said(node):
    return str(health_line_of(node.agent.status()))


@pytest.fixture
def two(node):
    """Two GPUs, on the simulated machine's own host root."""
    node.machine.create("h100*2")
    node.host_root = None
    return node


def test_inspect_is_a_warning_and_the_gravest_issue_is_named(two):
    two.start()
    two.cycle(2)
    assert said(two) == "OK: 2 GPUs are fit for work."
    two.machine.fault("0", "xid=54")
    two.cycle()
    assert said(two).startswith("OK: 2 GPUs are fit for work. Warning: ")
    two.machine.fault("0", "xid=48")
    two.machine.fault("1", "xid=64")
    two.cycle()
    assert said(two).startswith("UNHEALTHY: ")
    assert said(two).endswith("replaced. Run 'gpuwarden status' for 1 more.")


def test_what_is_condemned_outranks_what_is_unknown(two):
    two.start()
    two.cycle(2)
    two.agent.take(Outage("the driver is gone"))
    two.agent.publish(two.agent.observe())
    assert said(two) == "UNKNOWN: the driver is gone"
    two.machine.fault("0", "xid=48")
    two.cycle()
    two.agent.take(Outage("the driver is gone"))
    two.agent.publish(two.agent.observe())
    assert said(two).startswith("UNHEALTHY: ")
    two.now += 11
    assert said(two) == "UNKNOWN: the last cycle is too old"


def test_an_unjudged_gpu_or_node_and_a_failed_repair_are_unknown(two):
    two.start()
    two.cycle(2)
    status = two.agent.status()
    first, second = status.gpus
    for change, words in (
        ({"gpus": (first, replace(second, healthy=None))}, "the health of GPU 1 is unknown"),
        ({"gpus": (first, replace(second, fenced=True))}, "GPU 1 is still fenced"),
        ({"node_healthy": None}, "the health of the node itself is unknown"),
    ):
        assert str(health_line_of(replace(status, **change))).startswith(f"UNKNOWN: {words}")


def test_watching_only_slices_is_no_doubt(two):
    two.add_slice(0, "1g.10gb", 0)
    two.start(devices="i")
    two.cycle(2)
    assert said(two) == "OK: 1 GPU is fit for work."


def test_a_gpu_that_is_passed_on_is_no_doubt(two):
    two.start()
    two.cycle(2)
    two.machine.fault("1", "vfio")
    two.cycle(2)
    assert said(two) == "OK: 1 GPU is fit for work."


def test_a_missing_gpu_is_named_even_if_its_action_is_none(two):
    two.machine.fault("1", "init-failed")
    two.start(issue_actions="missing=none")
    two.cycle(2)
    assert said(two).startswith("OK: 1 GPU is fit for work. Warning: The driver failed to start")


def test_without_an_agent_it_reads_the_gpus(repair_node):
    assert check(repair_node) == (0, "OK: 2 GPUs are fit for work.\n")
    assert check(repair_node, GPUWARDEN_EXPECT_GPUS=9)[0] == 1
    repair_node.machine.fault("1", "init-failed")
    assert "The driver failed to start the GPU" in check(repair_node)[1]
    assert not (repair_node.folder / "state").exists()


@pytest.mark.parametrize(
    ("fault", "reason"), [("fabric=failed", "fabric_failed"), ("nvlink-down", "nvlinks_down")]
)
def test_without_an_agent_a_fault_that_must_last_is_unknown(repair_node, fault, reason):
    repair_node.machine.create("h100*2", age=3600)
    repair_node.machine.fault("1", fault)
    status, line = check(repair_node)
    assert (status, line.split(",")[0]) == (2, f"UNKNOWN: GPU 1 shows {reason}")
    assert check(repair_node, GPUWARDEN_ISSUE_ACTIONS=f"{reason}=inspect")[0] == 0


def test_an_agent_waits_for_a_fault_to_last(two):
    two.machine.create("h100*2", age=3600)
    two.machine.fault("1", "fabric=failed")
    two.start()
    two.cycle(2)
    assert said(two) == "OK: 2 GPUs are fit for work."


def test_what_keeps_it_from_telling_gives_2(repair_node):
    for arguments in (["--timeout", "0"], ["--timeout", "soon"], ["--what"], ["3"]):
        done = repair_node.run("health", "check", *arguments)
        assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert check(repair_node, "--config", "none.yaml")[0] == 2
    (path := repair_node.folder / "state/health.simulated.json").parent.mkdir()
    path.write_text("{")
    assert "cannot read the health states" in check(repair_node)[1]
    path.unlink()
    repair_node.machine.unload_driver()
    assert "UNKNOWN: no simulated driver is loaded" in check(repair_node)[1]


def test_it_gives_up_on_a_stalled_driver_and_leaves_nothing(repair_node):
    (temporary := repair_node.folder / "tmp").mkdir()
    repair_node.machine.fault("node", "stall")
    assert check(repair_node, "--timeout", "2s", TMPDIR=temporary)[0] == 2
    assert list(temporary.iterdir()) == []


def test_it_asks_an_agent_without_loading_one_and_gives_up_on_one_that_is_stopped(repair_node):
    agent = repair_node.serve()
    done = repair_node.run("health", "check", PYTHONPROFILEIMPORTTIME=1)
    assert done.returncode == 0
    assert [each for each in ("agent.core", " rich", " aiohttp") if each in done.stderr] == []
    agent.process.send_signal(signal.SIGSTOP)
    try:
        assert "no answer within 0.5 s" in check(repair_node, "--timeout", "500ms")[1]
    finally:
        agent.process.send_signal(signal.SIGCONT)


def test_an_answer_that_is_not_understood_gives_2(repair_node):
    (path := repair_node.folder / "state/control.sock").parent.mkdir()
    with socket.socket(socket.AF_UNIX) as server, short_address(path) as address:
        server.bind(address)
        server.listen()
        server.settimeout(TIMEOUT)
        command = repair_node.begin("health", "check")
        server.accept()[0].close()  # it first looks whether anyone listens
        with server.accept()[0] as connection:
            connection.sendall(b"what?\n")
            assert command.wait(TIMEOUT) == 2


def test_a_bug_gives_2(monkeypatch, capfd):
    monkeypatch.setattr(health_check, "AgentClient", None)
    assert CliRunner().invoke(health_check.check).exit_code == 2
    assert capfd.readouterr().out.startswith("UNKNOWN: the check has failed (TypeError")


def test_a_closed_pipe_does_not_change_the_exit_status(repair_node):
    reader, writer = os.pipe()
    os.close(reader)
    variables = environment(**repair_node.variables)
    done = subprocess.run([COMMAND, "health", "check"], env=variables, stdout=writer)
    os.close(writer)
    assert done.returncode == 0


def test_the_reset_of_a_healthy_gpu_never_fails_it(repair_node):
    gate = repair_node.folder / "gate"
    repair_node.serve(**repair_node.smi(before=f"until [ -e {gate} ]; do sleep 0.05; done"))
    reset = repair_node.begin("reset", 0, "--yes")
    wait_for(lambda: "5/7" in reset.stdout.readline())
    assert check(repair_node) == (0, "OK: no GPU is unhealthy, and a repair is running.\n")
    gate.touch()
    while reset.poll() is None:
        assert check(repair_node)[0] == 0
    assert (reset.returncode, check(repair_node)[0]) == (0, 0)


def run_script(repair_node, name, status, line, *, state="idle none", shell=""):
    """Run a documented script with stand-ins. Return its exit status and what it has done."""
    folder = repair_node.folder
    script = install(name, folder)
    repair_node.script(folder / "gpuwarden", f"echo '{line}'; exit {status}")
    repair_node.script(folder / "sinfo", f"echo '{state}'")
    repair_node.script(folder / "scontrol", 'echo "$@"')
    command = ["bash", "-c", shell, script] if shell else [script]
    done = subprocess.run(command, env={"SLURMD_NODENAME": "n"}, capture_output=True, text=True)
    return done.returncode, done.stdout.strip()


@pytest.mark.parametrize(
    ("status", "line", "state", "change"),
    [
        (1, "bad", "mixed none", "State=DRAIN Reason=gpu-health: bad"),
        (1, "bad", "drained fans", ""),
        (1, "bad", "reboot^ gpuwarden: quarantine: GPU 0 has xid_79 : reboot issued", ""),
        (1, "bad", "down* Not responding", ""),
        (2, "?", "idle none", ""),
        (2, "?", "drained gpu-health: bad", ""),
        (0, "OK", "draining gpu-health: bad", "State=UNDRAIN"),
        (0, "OK: no GPU is unhealthy, and a repair is running.", "drained gpu-health: bad", ""),
        (0, "OK", "draining gpuwarden: reset of GPU 0", ""),
    ],
)
def test_the_health_check_program_changes_only_its_own_drain(
    repair_node, status, line, state, change
):
    done = run_script(repair_node, "gpu-health", status, line, state=state)
    assert done == (0, change and f"update NodeName=n {change}")


@pytest.mark.parametrize("status", [0, 1, 2])
def test_the_prolog_fails_on_1_and_the_check_of_nhc_also_on_2(repair_node, status):
    assert run_script(repair_node, "gpu-prolog", status, "")[0] == (status == 1)
    nhc = 'die() { echo "$2"; }; source "$0"; check_gpuwarden'
    done = run_script(repair_node, "gpuwarden.nhc", status, "why", shell=nhc)
    assert done == ((1, "check_gpuwarden: why") if status else (0, ""))


def alerts_differ(scrape, folder, messages):
    """Return promtool's complaints, unless each issue has one alert, which has its sentence."""
    series, alerts = [], {}
    for each in scrape.samples:
        labels = ",".join(f"{name}={json.dumps(text)}" for name, text in each.labels.items())
        if "_issue" in each.name:
            series.append({"series": f"{each.name}{{{labels}}}", "values": "1x3"})
        if each.name in ("gpuwarden_health_issue", "gpuwarden_node_issue"):
            labels, is_node = each.labels, "node" in each.name
            if "GPU_I_ID" in labels and labels["reason"] == "xid_54":  # its GPU's
                continue
            is_fatal, gpu = (
                labels["action"] != "inspect",
                labels.get("gpu", labels.get("pci_bus_id")),
            )
            name = f"Gpu{'Node' * is_node}{'Unhealthy' if is_fatal else 'NeedsInspection'}"
            subject = "The GPU node node" if is_node else f"GPU {gpu} on node"
            state = "is unhealthy" if is_fatal else "needs inspection"
            texts = {"summary": f"{subject} {state}: {labels['reason']}", "owners": "none known"}
            texts["description"] = messages[labels["reason"]]
            labels = labels | {"severity": "critical" if is_fatal else "warning"}
            alerts.setdefault(name, []).append({"exp_labels": labels, "exp_annotations": texts})
    assert sum(map(len, alerts.values())) == len(messages)
    tests = [{"eval_time": "2m", "alertname": k, "exp_alerts": v} for k, v in alerts.items()]
    case = {"interval": "1m", "input_series": series, "alert_rule_test": tests}
    rules = [str(RULES.with_name("alerts.yaml"))]
    (folder / "case.yaml").write_text(json.dumps({"rule_files": rules, "tests": [case]}))
    return failures(folder / "case.yaml")


@pytest.mark.usefixtures("promtool")
def test_every_output_has_each_issue_in_the_same_words(repair_node, tmp_path, monkeypatch):
    machine, api = repair_node.machine, FakeApi(tmp_path, monkeypatch)
    api.bodies = {STATUS: {"status": {}}}
    machine.create("h100*3")
    machine.add_slice("0", "1g.10gb", 0)
    machine.fault("2", "init-failed")

    def condition():
        return api.writes[-1][2]["status"]["conditions"][0] if api.writes else {"message": ""}

    with api.in_background():
        options = ("--expect-gpus", 9, "--node-condition", "--kubeconfig", api.kubeconfig)
        agent = repair_node.serve(*options, NODE_NAME="node", GPUWARDEN_NODE_NAME="node")
        for target, code in (("0", 54), ("0:0", 95), ("1", 48)):
            machine.fault(target, f"xid={code}")

        def messages_in(scrape):
            found = (each.labels for each in scrape.samples if each.name.endswith("_issue_info"))
            return {each["reason"]: each["message"] for each in found}

        scrape = agent.until(lambda scrape: len(messages_in(scrape)) == 5)
        messages = messages_in(scrape)
        assert set(messages) == {"too_few_gpus", "missing", "xid_54", "xid_95", "xid_48"}
        fatal = [text for reason, text in messages.items() if reason != "xid_54"]
        wait_for(lambda: all(each in condition()["message"] for each in fatal), condition)
        assert condition()["status"] == "True"
        assert messages["xid_54"] not in condition()["message"]
        wait_for(lambda: all(each in agent.log for each in messages.values()), lambda: agent.log)
        outputs = {"page": html.unescape(agent.get("/")[2].decode())}
        for command in ("status", "status --json", "doctor", "doctor --json"):
            outputs[command] = " ".join(repair_node.run(*command.split()).stdout.split())
        for name, text in outputs.items():
            assert [each for each in messages.values() if each not in text] == [], name
        assert any(each in check(repair_node)[1] for each in fatal)
        assert alerts_differ(scrape, tmp_path, messages) == ""
