"""GpuRepair requests, with the real agent and a stand-in for the API server."""

import pytest

from gpuwarden.integrations.kubernetes.repair_requests import decisions, service
from gpuwarden.model.control import CancelRepair, ResetRequest
from rigs.agent import wait_for
from rigs.api import TAINT, refusal
from rigs.health import healthy
from rigs.requests import requests_for

HOUR, DAY = 3600, 86_400


@pytest.fixture
def requests(fast_node, kubelet_pods, monkeypatch):
    with requests_for(fast_node, kubelet_pods, monkeypatch) as requests:
        yield requests


def waiting_reset(requests, name="first"):
    requests.occupy()
    agent = requests.node.serve()
    requests.create(name, gpus=["0"])
    requests.until(name, "Waiting", text="waiting: PID 4000002")
    return agent


def test_a_reset_shows_what_it_waits_for_and_its_result(fast_node, requests):
    before = fast_node.setup()
    requests.create("other", gpus=["0"], nodeName="other")
    waiting_reset(requests)
    assert "PID 4000002" in requests.status("first")["waitingFor"]
    assert requests.api.taints == [TAINT]
    requests.occupy(0)
    status = requests.until("first")
    assert (status["phase"], status["message"]) == ("Succeeded", "the reset of GPU 0 succeeded")
    assert "5/7 Reset" in status["progress"]
    assert "waitingFor" not in status
    assert status["startedAt"] <= status["finishedAt"]
    assert (requests.resets, fast_node.setup(), requests.api.taints) == (1, before, [])
    assert requests.status("other") == {}


def test_layouts_dry_runs_and_clearing(fast_node, requests):
    agent = fast_node.serve()
    fast_node.machine.fault("0", "xid=48")
    agent.until(lambda scrape: 0 in healthy(scrape, gpu=0, gi=None))
    phase, message = requests.answer("clear", "ClearHealth", gpus=["0"])
    assert (phase, "cleared xid_48" in message) == ("Succeeded", True), message
    before, spec = fast_node.layout(), {"gpus": ["0"], "layout": "4g.40gb"}
    assert requests.answer("dry", "MigLayout", dryRun=True, **spec)[0] == "Succeeded"
    assert "  create 4g.40gb@0" in requests.status("dry")["progress"]
    assert fast_node.layout() == before
    assert requests.answer("real", "MigLayout", **spec)[0] == "Succeeded"
    assert fast_node.layout() == "4g.40gb@0"
    phase, message = requests.answer("all", "MigLayout", layout="off")
    assert (phase, "PID 4000001 is using GPU 1" in message) == ("Rejected", True), message
    assert requests.answer("off", "MigLayout", gpus=["0"], layout="off")[0] == "Succeeded"
    assert not fast_node.gpu()["mig"]


def test_a_layout_for_all_gpus_claims_nothing_of_those_without_mig(fast_node, requests):
    fast_node.machine.create("t4")
    fast_node.serve()
    answer = requests.answer("all", "MigLayout", layout="7g.80gb")
    assert answer == ("Succeeded", "the GPUs that support MIG have that layout")


BAD = {
    "there is no GPU '9'; give its index": {"gpus": ["9"]},
    "Reset needs 'gpus'": {},
    "only the agent sets 'automatic'": {"gpus": ["0"], "automatic": True},
    "Reset takes no 'layout'": {"gpus": ["0"], "layout": "off"},
    "has a control character": {"gpus": ["0\0\x1b[2J"]},
    "does not know the field 'gently'": {"gpus": ["0"], "gently": True},
    "cannot read the spec": {"action": "Reboot"},
    "no right to evict pods; set the chart's repair.evict": {"gpus": ["0"], "evict": True},
    "MigLayout needs a 'layout'": {"action": "MigLayout"},
    "'big' is not a slice; write": {"action": "MigLayout", "layout": "big"},
    "there is no profile 9g.10gb": {"action": "MigLayout", "layout": "9g.10gb"},
    "takes no 'waitSeconds'": {"action": "MigLayout", "layout": "on", "waitSeconds": 0},
    "takes no 'dryRun'": {"action": "ClearHealth", "gpus": ["0"], "dryRun": True},
}


def test_a_bad_request_is_told_the_cause(fast_node, requests):
    requests.api.denied_verbs.add("create")
    for number, spec in enumerate(BAD.values()):
        requests.create(f"bad-{number}", **spec)
    fast_node.serve()
    for number, cause in enumerate(BAD):
        status = requests.until(f"bad-{number}")
        assert (status["phase"], cause in status["message"]) == ("Rejected", True), status
        assert status["message"].isprintable()
    assert (fast_node.gpu()["changes"], requests.resets) == (0, 0)


def test_a_request_from_a_backup_does_not_run_again(fast_node, requests):
    requests.create("copy", gpus=["0"])
    requests.server.change("copy", {"metadata": {"labels": {"velero.io/restore-name": "monday"}}})
    fast_node.serve()
    status = requests.until("copy")
    assert (status["phase"], "backup" in status["message"]) == ("Rejected", True)
    assert requests.resets == 0


def test_requests_run_in_order_and_a_deleted_one_does_not(fast_node, requests, monkeypatch):
    monkeypatch.setattr(decisions, "MAX_QUEUED", 3)
    waiting_reset(requests)
    for name, layout in {"z": "4g.40gb", "dropped": "7g.80gb", "a": "2g.20gb@0"}.items():
        requests.create(name, "MigLayout", gpus=["0"], layout=layout)
    assert "3 requests in its queue" in requests.answer("surplus", gpus=["0"])[1]
    assert requests.until("a", "Queued")["waitingFor"] == "the request dropped"
    requests.delete("dropped")
    requests.until("a", "Queued", text="the request z")
    requests.delete("first")
    requests.until("z", "Running", "Rejected")
    assert (requests.resets, requests.api.taints) == (0, [])
    requests.until("a")
    assert [each["phase"] for each in requests.server.history("dropped")] == ["Queued"]
    events = [
        (e["metadata"]["name"], e["status"]["phase"])
        for _, e in requests.server.events
        if "status" in e
    ]
    assert events.index(("z", "Rejected")) < events.index(("a", "Running"))


def test_a_request_waits_for_a_command_on_the_node(fast_node, requests):
    requests.occupy()
    fast_node.serve()
    command = fast_node.ask(ResetRequest(("0",)))
    command.until("waiting: PID")
    requests.create("next", gpus=["0"])
    assert requests.until("next", "Queued")["waitingFor"] == "the reset of GPU 0 is under way"
    command.cancel()
    assert not command.reply().succeeded
    requests.until("next", "Waiting")
    assert fast_node.ask(CancelRepair()).reply().succeeded
    assert requests.until("next")["phase"] == "Cancelled"


def test_a_finalizer_does_not_keep_a_deleted_request_running(requests):
    waiting_reset(requests)
    requests.create("second", gpus=["0"])
    for name in ("second", "first"):
        requests.server.change(name, {"metadata": {"deletionTimestamp": requests.server.time()}})
        assert requests.until(name)["phase"] == "Cancelled"
    assert requests.resets == 0


def test_a_wait_that_times_out_fails(fast_node, requests):
    requests.occupy()
    fast_node.serve()
    phase, message = requests.answer("brief", gpus=["0"], waitSeconds=0)
    assert (phase, "after 0 s, PID 4000002" in message) == ("Failed", True), message


@pytest.mark.parametrize("skew", [-3 * DAY, 3 * DAY])
def test_expiry_goes_by_the_api_servers_clock(fast_node, requests, skew):
    server, spec = requests.server, {"action": "ClearHealth", "gpus": ["0"]}
    server.ahead = skew

    def seen(phase, ago, **more):
        return {"age": 40 * DAY, "status": {"phase": phase, "seenAt": server.time(ago), **more}}

    requests.create("unseen", gpus=["0"], age=HOUR + 60)
    requests.create("forgotten", gpus=["0"], **seen("Queued", 2 * DAY))
    requests.create("abandoned", gpus=["0"], **seen("Waiting", HOUR, agentId="lost"))
    requests.create("old", **spec, **seen("Succeeded", 31 * DAY))
    requests.create("kept", **spec, **seen("Succeeded", 29 * DAY))
    requests.create("patient", **spec, **seen("Queued", 600))
    requests.create("recent", **spec, age=HOUR - 600)
    fast_node.serve()
    phases = {"unseen": "Expired", "forgotten": "Expired", "abandoned": "Failed"}
    phases |= dict.fromkeys(("kept", "patient", "recent"), "Succeeded")
    assert {name: requests.until(name)["phase"] for name in phases} == phases
    wait_for(lambda: "old" not in server.objects)
    assert (server.objects.keys(), requests.resets) == (phases.keys(), 0)


def test_only_the_last_repairs_are_kept_and_rejected_ones_go_first(fast_node, requests):
    for number in range(25):
        phase = "Rejected" if number < 3 else "Failed"
        status = {"phase": phase, "seenAt": requests.server.time(HOUR * (number + 2))}
        requests.create(str(number), gpus=["0"], status=status)
    fast_node.serve()
    wait_for(lambda: len(requests.server.objects) == decisions.KEPT_COUNT)
    assert sorted(map(int, requests.server.objects)) == list(range(3, 23))


def test_a_long_wait_is_only_written_as_a_heartbeat(requests):
    waiting_reset(requests)
    requests.create("second", gpus=["0"])
    seen_at = requests.until("second", "Queued")["seenAt"]
    for _ in range(3):
        requests.server.ahead += decisions.EXPIRES_AFTER / 2
        requests.server.expire_watches()
        wait_for(lambda old=seen_at: requests.status("second")["seenAt"] > old)
        seen_at = requests.status("second")["seenAt"]
    assert [each["phase"] for each in requests.server.history("second")] == ["Queued"] * 4


def test_an_api_server_without_selectable_fields(fast_node, requests):
    requests.server.has_selectable_fields = False
    requests.create("listed", gpus=["0"], nodeName="other")
    fast_node.serve().until(lambda s: s.value("gpuwarden_source_up", source="repair_requests"))
    requests.create("watched", gpus=["0"], nodeName="other")
    assert requests.answer("ours", gpus=["0"])[0] == "Succeeded"
    assert (requests.status("listed"), requests.status("watched"), requests.resets) == ({}, {}, 1)


def test_lost_replies_and_new_lists_run_a_request_once(fast_node, requests, monkeypatch):
    monkeypatch.setattr(service, "_LONGEST_RETRY", 0.1)

    def lose_reply(request, answer):
        response = answer()
        if request.method != "PATCH":
            return response
        requests.server.expire_watches()
        return refusal(504)

    requests.server.intercept = lose_reply
    fast_node.serve()
    assert requests.answer("once", gpus=["0"])[0] == "Succeeded"
    # As after a restore of etcd.
    requests.server.change("once", {"status": None})
    assert requests.until("once")["phase"] == "Succeeded"
    assert requests.resets == 1


@pytest.mark.parametrize("code", [404, 503])
def test_an_outage_neither_cancels_a_repair_nor_loses_its_result(requests, code):
    agent = waiting_reset(requests)
    working, requests.server.intercept = requests.server.intercept, lambda *_: refusal(code)
    requests.server.expire_watches()
    agent.until(lambda scrape: scrape.value("gpuwarden_source_up", source="repair_requests") == 0)
    requests.occupy(0)
    agent.until(lambda scrape: scrape.value("gpuwarden_resets_total", result="success"))
    agent.stop()
    assert requests.status("first")["phase"] == "Waiting"
    requests.server.intercept = working
    requests.node.serve()
    assert (requests.until("first")["phase"], requests.resets) == ("Succeeded", 1)


def test_a_reset_succeeds_although_its_fence_cannot_be_lifted_yet(requests):
    waiting_reset(requests)
    requests.api.refused.add(("PATCH", "nodes"))
    requests.occupy(0)
    status = requests.until("first")
    assert (status["phase"], "still fenced" in status["message"]) == ("Succeeded", True)


def test_doctor_names_a_missing_definition_and_missing_rights(fast_node, requests):
    requests.api.repairs = None
    requests.api.denied_verbs.add("delete")
    fast_node.serve().until(lambda s: s.find("gpuwarden_source_up", source="repair_requests"))
    said = " ".join(fast_node.run("doctor").stdout.split())
    assert "does not know the resource GpuRepair" in said
    assert "grant delete on gpurepairs" in said
