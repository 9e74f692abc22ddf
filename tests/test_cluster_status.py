"""`gpuwarden cluster status`, `pause` and `resume`, at the API server's socket."""

import json
import os
import subprocess
import sys
from pathlib import Path

from rigs.agent import environment
from rigs.api import NODES
from rigs.fleet import NOW, counts, summary_text

BAD_GPU = {"gpu": "3", "healthy": False, "fenced": True, "reasons": ["xid_48"], "action": "reset"}
TAINTED = {"taints": [{"key": "gpuwarden/fenced", "effect": "NoSchedule"}]}


def rows(done):
    assert done.returncode == 0, done.stderr
    return [line.split() for line in done.stdout.partition("\n\n")[0].splitlines()[1:]]


def test_every_gpu_node_is_shown_the_worst_first_from_one_list(fleet):
    fleet.add_node("a-healthy", summary_text())
    fleet.add_node("b-no-agent")
    fleet.add_node("c-no-label", labels={}, status={"capacity": {"nvidia.com/gpu": "8"}})
    fleet.add_node("d-cpu", labels={"nvidia.com/gpu.present": "false"})
    fleet.add_node("e-cpu-with-agent", summary_text(gpus=None, problem="no driver"), labels={})
    fleet.add_node("f-no-driver", summary_text(gpus=None, problem="no driver"))
    fleet.add_node("g-repairing", summary_text(gpus=counts(repairing=1)))
    fleet.add_node("h-silent", summary_text(), age=301)
    bad = summary_text(gpus=counts(unhealthy=1, fenced=1), notes=[BAD_GPU])
    fleet.add_node("i-one-bad", bad, spec=TAINTED)
    fleet.add_node("j-two-bad", summary_text(gpus=counts(unhealthy=2)))
    done = fleet.run("status")
    assert [" ".join(row) for row in rows(done)] == [
        "j-two-bad unhealthy 8 6 2 0 0",
        "i-one-bad unhealthy 8 7 1 1 0 GPU 3: xid_48 (action: reset), fenced; node fenced",
        "h-silent silent - - - - - its agent last reported 5m1s ago",
        "f-no-driver unknown - - - - - no driver",
        "g-repairing repairing 8 7 0 0 1",
        "b-no-agent not enabled - - - - -",
        "c-no-label not enabled - - - - -",
        "a-healthy healthy 8 8 0 0 0",
        "e-cpu-with-agent no GPUs - - - - - no driver",
    ]
    assert "9 nodes in the context c: 2 unhealthy, 1 silent, 1 unknown," in done.stdout
    assert [each for each in fleet.requests if each[1].startswith(NODES)] == [("GET", NODES)]


def test_a_gpu_that_is_passed_on_does_not_make_its_node_unknown(fleet):
    for name, passed_on in (("lost-sight", False), ("virtual", True)):
        notes = [{"gpu": "0", "healthy": None, "passed_on": passed_on}]
        fleet.add_node(name, summary_text(gpus=counts(unknown=1), notes=notes))
    assert [" ".join(row) for row in rows(fleet.run("status"))] == [
        "lost-sight unknown 8 7 0 0 0 GPU 0: health unknown",
        "virtual healthy 8 7 0 0 0 GPU 0: passed on",
    ]


def test_a_long_list_is_read_to_its_end_and_a_selector_narrows_it(fleet):
    fleet.page_size = 2
    for number in range(5):
        fleet.add_node(f"n{number}", summary_text(), labels={"odd": str(number % 2)})
    assert len(fleet.status()) == 5
    assert [row[0] for row in rows(fleet.run("status", "-l", "odd=1"))] == ["n1", "n3"]


def test_only_the_api_servers_clock_makes_a_node_silent(fleet):
    fleet.add_node("slow-clock", summary_text(time=NOW - 86_400), age=299)
    fleet.add_node("fast-clock-and-dead", summary_text(time=NOW + 86_400), age=301)
    fleet.add_node("unrecorded", summary_text(time=NOW - 10), age=None)
    fleet.add_node("unrecorded-and-ahead", summary_text(time=NOW + 86_400), age=None)
    fleet.add_node("stopped", summary_text(stopped=True), age=2)
    found = fleet.status()
    assert [name for name, each in found.items() if each["state"] != "silent"] == [
        *("slow-clock", "unrecorded")
    ]
    assert [each["gpus"] for each in found.values() if each["state"] == "silent"] == [None] * 3
    assert found["stopped"]["problem"] == "its agent stopped 2s ago"


def test_a_damaged_summary_spoils_only_its_own_row(fleet):
    damaged = [
        *("", "{", "[]", "x" * 200_000, '{"version": 1}', '{"version": 2, "other": "keys"}'),
        '{"version": 1, "deep": ' + "[" * 2000 + "]" * 2000 + "}",
        *(summary_text(gpus=counts(total=-1)), summary_text(time=10**30)),
        *(summary_text(heartbeat_seconds=10**9), summary_text(namespace="../secrets")),
        summary_text(problem="\ud800"),
    ]
    for number, text in enumerate(damaged):
        fleet.add_node(f"n{number}", text)
    fleet.add_node("sound", summary_text(added_later=True))
    found = fleet.status()
    assert found.pop("sound")["state"] == "healthy"
    assert [each["state"] for each in found.values()] == ["unreadable"] * len(damaged)
    assert "version 2; upgrade" in found["n5"]["problem"]


def test_a_summarys_text_stays_text(fleet):
    text = "\x1b[2J[bold]\nn2  healthy\u202e\u00e9"
    note = {"gpu": text, "healthy": False, "reasons": [text], "action": text, "repair_step": text}
    fleet.add_node("n1", summary_text(problem=text, held_back=text, notes=[note], paused=True))
    fleet.config_maps["gpus"] = {"data": {"reason": text}}
    for args in ((), ("--json",)):
        done = fleet.run("status", *args, PYTHONIOENCODING="ascii")
        assert (done.stdout.replace("\n", "").isprintable(), done.stderr) == (True, "")
        assert "\nn2" not in done.stdout
        assert "[bold]" in done.stdout


def test_the_first_formats_still_read_the_same(fleet):
    tests = Path(__file__).parent
    fleet.add_node("n1", (tests / "stored/node-summary-1.json").read_text(), age=7, spec=TAINTED)
    printed, golden = fleet.run("status", "--json").stdout, tests / "golden/cluster-status-1.json"
    if os.environ.get("UPDATE_GOLDEN"):
        golden.write_text(printed)
    assert json.loads(printed) == json.loads(golden.read_text())


def test_the_pause_is_shown_where_it_can_be_known(fleet):
    fleet.add_node("n1", summary_text(paused=True))
    fleet.config_maps["gpus"] = {"data": {"reason": "upgrade"}}
    assert "paused in the namespace gpus (upgrade)." in fleet.run("status").stdout
    fleet.refuses = lambda method, path: "configmaps" in path and 403
    assert "paused when 1 agent last looked: n1" in fleet.run("status").stdout
    (pause,) = json.loads(fleet.run("status", "--json").stdout)["pauses"]
    assert pause == {"namespace": "gpus", "paused": None, "reason": None}


def test_pause_and_resume_find_every_namespace_of_the_agents(fleet):
    fleet.add_node("n1", summary_text())
    fleet.list("/apis/coordination.k8s.io/v1/leases", {"metadata": {"namespace": "other"}})
    assert fleet.run("pause", "--reason", "upgrade").returncode == 0
    assert {name: each["data"] for name, each in fleet.config_maps.items()} == {
        name: {"reason": "upgrade"} for name in ("gpus", "other")
    }
    fleet.refuses = lambda method, path: "/gpus/" in path and 403
    done = fleet.run("resume")
    assert (done.returncode, list(fleet.config_maps)) == (2, ["gpus"])
    assert "ask for delete on the ConfigMap gpuwarden-pause in gpus" in done.stderr
    assert "was not paused" in fleet.run("resume", "-n", "other").stdout


def test_a_guessed_namespace_is_called_a_guess(fleet):
    done = fleet.run("pause")
    assert ("give --namespace" in done.stderr, list(fleet.config_maps)) == (True, ["gpuwarden"])
    assert "not a namespace" in fleet.run("pause", "-n", "../x").stderr


def test_status_loads_nothing_of_the_agent_or_of_linux(fleet):
    program = (
        "import sys; from gpuwarden.cli.main import gpuwarden; "
        "gpuwarden.main(['cluster', 'status'], standalone_mode=False); print(*sys.modules)"
    )
    variables = environment(KUBECONFIG=fleet.kubeconfig)
    loaded = subprocess.check_output([sys.executable, "-c", program], env=variables, text=True)
    assert "No GPU node was found" in loaded
    unwanted = ("aiohttp", "rich", "pynvml", "grpclib", "gpuwarden.agent.core", "asyncio")
    unwanted += ("h2.connection", "anyio.abc")
    unwanted += tuple(f"gpuwarden.{name}" for name in ("host", "driver", "repair", "health"))
    assert [name for name in unwanted if name in loaded.split()] == []
