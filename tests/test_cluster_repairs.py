"""`gpuwarden cluster reset`, `clear`, `cancel` and `mig apply`, at the API server's socket."""

import os
import pty
import signal
import subprocess

import pytest

from gpuwarden.cli import cluster_progress
from gpuwarden.cli.cluster_progress import FollowedRequest, Outcome, carry_out
from gpuwarden.integrations.kubernetes import KubernetesIntegration
from gpuwarden.model.cluster import RepairAction, RepairSpec
from rigs.agent import COMMAND, TIMEOUT, environment, wait_for
from rigs.fleet import REPAIRS, summary_text

WAITING = {"phase": "Waiting", "waitingFor": "pod team/train"}
DONE = {"phase": "Succeeded", "message": "GPU 3 is back"}
APPLY = ("mig", "apply", "-l", "pool=a", "1g.10gb*7")


@pytest.fixture(autouse=True)
def _nodes(fleet):
    for number in range(1, 7):
        fleet.add_node(f"n{number}", summary_text(), labels={"pool": "a"})


@pytest.fixture
def request_of_n1(fleet):
    with KubernetesIntegration.open_fleet(fleet.kubeconfig, None) as client:
        yield FollowedRequest(
            client, RepairSpec(node_name="n1", action=RepairAction.RESET, gpus=("3",))
        )


def begin(fleet, *args, stdin=subprocess.DEVNULL):
    return subprocess.Popen(
        [COMMAND, "cluster", *args],
        env=environment(KUBECONFIG=fleet.kubeconfig),
        stdin=stdin,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def test_a_reset_shows_each_line_of_its_progress_once(fleet):
    running = {"phase": "Running", "progress": ["one", "two\x1b[2J"]}
    last = DONE | {"progress": ["five"], "progressSkipped": 4}
    fleet.agent = lambda spec: [WAITING, WAITING, running, running, last]
    done = fleet.run("reset", "n1", "3", "--evict", "--wait", "30m", "--yes")
    assert (done.returncode, done.stdout.splitlines()[1:]) == (0, [
        *("Waiting: pod team/train", "one", "two\\x1b[2J"),
        *("(2 lines are left out)", "five", "GPU 3 is back."),
    ])  # fmt: skip
    spec = {"nodeName": "n1", "action": "Reset", "gpus": ["3"], "evict": True, "waitSeconds": 1800}
    assert [each["spec"] for each in fleet.repairs.values()] == [spec]


@pytest.mark.parametrize("phase", ["Failed", "Rejected", "Cancelled", "Expired"])
def test_any_other_end_is_status_1_with_the_cause(fleet, phase):
    fleet.agent = lambda spec: [{"phase": phase, "message": "the cause"}]
    done = fleet.run("clear", "n1", "node")
    assert (done.returncode, done.stderr) == (1, f"gpuwarden: {phase.lower()}: the cause\n")
    assert fleet.created == [{"nodeName": "n1", "action": "ClearHealth", "gpus": ["node"]}]


@pytest.mark.parametrize(
    ("args", "status", "text"),
    [
        (("reset", "n11", "0"), 2, "has no node 'n11' (did you mean n1?)"),
        (("reset", "../namespaces", "0"), 2, "has no node"),
        (("reset", "n1", "0", "--wait", "2d"), 2, "a day at most"),
        (("reset", "deaf", "0"), 1, "takes no requests on deaf; set repair.requests=true"),
        (("mig", "apply", "-l", "pool=b", "off"), 1, "takes no requests on deaf"),
        (("mig", "apply", "-l", "pool=c", "off"), 2, "no node matches 'pool=c'"),
        (("mig", "apply", "-l", " ", "off"), 2, "would match every node"),
        (("mig", "apply", "-l", "pool=a", "7x"), 2, "is not a slice"),
        (("cancel", "n11"), 2, "no request is named 'n11'"),
        (("cancel", "n1"), 1, "n1 has no unfinished request"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_created(fleet, args, status, text):
    fleet.add_node("deaf", summary_text(takes_requests=False), labels={"pool": "b"})
    done = fleet.run(*args)
    assert (done.returncode, text in done.stderr, fleet.created) == (status, True, []), done.stderr


def test_a_missing_definition_or_right_is_named(fleet):
    fleet.has_definition = False
    for args in (("reset", "n1", "0", "--yes"), ("cancel", "n1")):
        done = fleet.run(*args)
        assert (done.returncode, "has no resource GpuRepair" in done.stderr) == (2, True)
    fleet.refuses = lambda method, path: method == "POST" and 403
    done = fleet.run(*APPLY, "--dry-run")
    assert (done.returncode, done.stderr.count("ask for create on gpurepairs")) == (2, 1)


@pytest.mark.parametrize(("answer", "status"), [(b"\n", 1), (b"y\n", 0)])
def test_on_a_terminal_it_asks_first(fleet, answer, status):
    keyboard, terminal = pty.openpty()
    os.write(keyboard, answer)
    process = begin(fleet, "reset", "n1", "3", "--detach", stdin=terminal)
    assert "Reset GPU 3 of n1, in the context c?" in process.communicate(timeout=TIMEOUT)[0]
    assert (process.returncode, len(fleet.created)) == (status, 1 - status)
    os.close(keyboard)
    os.close(terminal)


def test_ctrl_c_cancels_what_is_under_way_and_begins_no_more(fleet):
    fleet.agent = lambda spec: [DONE if spec["nodeName"] == "n1" else WAITING]
    process = begin(fleet, *APPLY, "--parallel", "2")
    wait_for(lambda: sum(each.get("status") == WAITING for each in [*fleet.repairs.values()]) == 2)
    process.send_signal(signal.SIGINT)
    printed = process.communicate(timeout=TIMEOUT)[0]
    assert (process.returncode, printed.count("is cancelled")) == (130, 2)
    assert "Left alone: n4, n5, n6." in printed
    assert [each["spec"]["nodeName"] for each in fleet.repairs.values()] == ["n1"]


def test_cancel_deletes_only_the_unfinished_requests_that_it_names(fleet):
    fleet.add_repair("ended", "n1", ["3"], "Succeeded")
    fleet.add_repair("waits", "n1", ["3"], "Waiting")
    fleet.add_repair("other-gpu", "n1", ["4"], "Running")
    fleet.add_repair("other-node", "n2", ["3"], "Waiting")
    fleet.add_repair("of-a-later-release", "n3", ["3"], "Pondering")
    assert "has already ended (Succeeded)" in fleet.run("cancel", "ended").stderr
    assert "waits for GPU 3; other-gpu for GPU 4" in fleet.run("cancel", "n1", "5").stderr
    assert fleet.run("cancel", "n1", "3").stdout == "The GpuRepair waits is cancelled.\n"
    assert "other-gpu is cancelled. It had begun" in fleet.run("cancel", "n1").stdout
    assert fleet.run("cancel", "other-node").returncode == 0
    assert list(fleet.repairs) == ["ended", "of-a-later-release"]


def test_cancel_waits_until_the_summary_shows_that_the_repair_has_ended(fleet):
    fleet.add_repair("waits", "n1", ["3"], "Waiting")
    fleet.add_node("n1", summary_text(notes=[{"gpu": "3", "healthy": True, "repair_step": "wait"}]))
    process = begin(fleet, "cancel", "waits")
    wait_for(lambda: fleet.requests.count(("GET", "/api/v1/nodes/n1")) > 1)
    assert (process.poll(), fleet.repairs) == (None, {})
    fleet.add_node("n1", summary_text())
    assert process.communicate(timeout=TIMEOUT)[0].endswith("The repair has ended.\n")


def test_a_layout_goes_to_a_few_nodes_at_a_time(fleet):
    done = fleet.run(*APPLY, "--yes", "--gpu", "0")
    assert (done.returncode, fleet.most_at_once) == (0, 3)
    assert "is applied to 6 of 6 nodes." in done.stdout
    assert fleet.created[-1] == {
        "nodeName": "n6", "action": "MigLayout", "gpus": ["0"], "layout": "1g.10gb*7"
    }  # fmt: skip


def test_after_a_failure_no_node_begins_and_those_under_way_finish(fleet):
    failed = {"phase": "Failed", "message": "no room"}
    fleet.agent = lambda spec: [failed] if spec["nodeName"] == "n2" else [WAITING, DONE]
    done = fleet.run(*APPLY, "--yes")
    assert (done.returncode, done.stderr) == (1, "gpuwarden: n2: failed: no room\n")
    assert "2 of 6 nodes. Not succeeded: n2. Left alone: n4, n5, n6." in done.stdout
    assert len(fleet.created) == 3


def test_a_dry_run_shows_every_nodes_plan_and_leaves_nothing(fleet):
    blocked, plan = {"phase": "Rejected", "message": "in use"}, DONE | {"progress": ["create it"]}
    begun = {"phase": "Running", "progress": ["create it"]}
    fleet.agent = lambda spec: [blocked] if spec["nodeName"] == "n1" else [begun, plan]
    done = fleet.run(*APPLY, "--dry-run")
    assert (done.returncode, done.stdout.count(": create it\n"), fleet.repairs) == (1, 5, {})
    assert "n2: create it\nn2: GPU 3 is back.\n" in done.stdout
    assert [each["dryRun"] for each in fleet.created] == [True] * 6


def test_a_request_that_no_agent_takes_is_withdrawn(fleet, request_of_n1, monkeypatch, capsys):
    monkeypatch.setattr(cluster_progress, "UNSEEN_TIMEOUT", 0)
    fleet.agent = lambda spec: []
    carry_out([request_of_n1])
    assert (request_of_n1.outcome, fleet.repairs) == (Outcome.NOT_SUCCEEDED, {})
    assert "no agent took the request" in capsys.readouterr().err


def test_following_outlasts_a_short_outage_and_a_silent_agent(
    fleet, request_of_n1, monkeypatch, capsys
):
    monkeypatch.setattr(cluster_progress, "AGENT_CHECK_PERIOD", 0)
    fleet.add_node("n1", summary_text(), age=600)
    fleet.agent, codes = lambda spec: [WAITING, WAITING, DONE], iter([503, 429])
    fleet.refuses = lambda method, path: method == "GET" and next(codes, None)
    carry_out([request_of_n1])
    said = capsys.readouterr().err
    assert (request_of_n1.outcome, said.count("Trying again"), said.count("silent")) == (0, 1, 1)


def test_after_a_long_outage_the_outcome_is_unknown(fleet, request_of_n1, monkeypatch, capsys):
    monkeypatch.setattr(cluster_progress, "OUTAGE_TIMEOUT", 0)
    fleet.refuses = lambda method, path: path.startswith(f"{REPAIRS}/") and 503
    carry_out([request_of_n1])
    assert (request_of_n1.outcome, len(fleet.repairs)) == (Outcome.UNKNOWN, 1)
    assert f"kubectl get gpurepair {request_of_n1.name}" in capsys.readouterr().err
