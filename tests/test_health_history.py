"""Each GPU's history across boots, and the repeat offenders that it shows."""

import json
import shutil
import time
from pathlib import Path

import pytest
from click.testing import CliRunner

from gpuwarden.base.durations import WEEK
from gpuwarden.cli.health import health
from gpuwarden.health import history
from gpuwarden.model.devices import Gpu
from gpuwarden.model.repairs import Result
from rigs.agent import wait_for
from rigs.health import clear, healthy, issues, reboot, restart
from rigs.node import finish
from rigs.scheduled import plugin

OFFENDER = ("repeat_offender", "inspect")


@pytest.fixture
def wall(monkeypatch):
    """Lets days pass for the history."""

    class Wall:
        ahead = 0.0

        def time(self):
            return time.time() + self.ahead

    wall = Wall()
    for module in ("history_service", "checks.repeat_offender"):
        monkeypatch.setattr(f"gpuwarden.health.{module}.time", wall)
    return wall


@pytest.fixture
def three(node):
    node.machine.create("h100*3")
    restart(node)
    return node


def command(node, *args):
    finish(node.agent.history.flush())
    args = ["history", *args, "--state-dir", str(node.folder)]
    return CliRunner().invoke(health, args, env={"GPUWARDEN_SIM": str(node.machine.folder)})


def shown(node, *args):
    return json.loads(command(node, *args, "--json").output)["gpus"]


def events(node, gpu="0"):
    (found,) = shown(node, gpu)
    return [(each["kind"], each["reason"], each["count"]) for each in found["events"]]


def fail(node, fault="xid=62", gpu="0"):
    node.machine.fault(gpu, fault)
    return node.cycle(2)


def test_faults_and_repairs_outlive_restarts_and_reboots_and_are_recorded_once(three):
    fail(three)
    restart(three)
    reboot(three)
    fail(three, "xid=64")
    reboot(three)
    clear(three, "0")
    assert events(three) == [
        ("issue", "xid_62", 1),
        ("reboot", None, 1),
        ("issue", "xid_64", 1),
        ("reboot", None, 1),
        ("cleared", None, 1),
    ]
    assert events(three, "1") == []
    text = command(three).output
    assert "UTC  A microcontroller halted (xid_62, action: reset).\n" in text
    assert text.count("It has had no fault and no reset.") == 2


def test_a_gpu_is_found_by_any_name_and_by_uuid_and_serial_once_it_is_gone(three):
    fail(three, "xid=64")
    (gpu,) = shown(three, "0")
    assert gpu["serial"]
    for name in (gpu["uuid"].lower(), gpu["serial"], gpu["pci_bus_id"][4:]):
        assert shown(three, name) == [gpu]
    three.machine.fault("0", "removed")
    reboot(three)
    assert shown(three, "0")[0]["uuid"] != gpu["uuid"]
    assert shown(three, gpu["serial"])[0]["events"][0] == gpu["events"][0]
    assert "has no GPU '7'" in str(command(three, "7").exception)


def test_a_gpu_that_fails_at_boot_keeps_its_history_although_it_has_no_uuid(three):
    (gpu,) = shown(three, "1")
    three.stop()
    three.machine.reboot()
    three.machine.fault("1", "init-failed")
    restart(three)
    assert events(three, gpu["uuid"]) == [("issue", "missing", 1)]


def test_a_fault_that_keeps_coming_back_after_repairs_makes_a_repeat_offender(three):
    fail(three)
    reboot(three)
    assert issues(fail(three)) == [("xid_62", "reset")]
    clear(three, "0")
    assert issues(fail(three)) == [("xid_62", "reset"), OFFENDER]
    scrape = reboot(three)
    assert (issues(scrape), healthy(scrape)) == ([OFFENDER], [1, 1, 1])
    clear(three, "0")
    assert issues(restart(three)) == []
    assert issues(fail(three)) == [("xid_62", "reset")]


def test_a_fault_that_comes_back_on_most_gpus_makes_none(three):
    for _ in range(3):
        fail(three, gpu="all")
        fail(three, "xid=74", "1")
        scrape = reboot(three)
    assert issues(scrape) == issues(scrape, gpu=1) == [OFFENDER]


def test_different_faults_or_one_that_ends_by_itself_make_none(three):
    for code in (62, 74, 95):
        fail(three, f"xid={code}")
        clear(three, "0")
    for _ in range(5):
        fail(three, "lost", "1")
        fail(three, "none", "1")
    assert issues(three.cycle()) == []
    assert events(three, "1") == [("issue", "lost", 5)]


def test_the_issue_ends_after_a_week(three, wall):
    for _ in range(3):
        fail(three)
        reboot(three)
    wall.ahead = WEEK - 3600
    assert issues(three.cycle(seconds=601)) == [OFFENDER]
    wall.ahead += 7200
    assert issues(three.cycle(seconds=601)) == []


@pytest.fixture
def crash(scheduled, monkeypatch):
    """Gives a function with which a namespace's pod raises an XID on a GPU."""
    monkeypatch.setattr(history, "_BURST", 0)
    scheduled.machine.create("h100*3")
    restart(scheduled)

    def crash(gpu, *users, times=1, code=31):
        uuid = scheduled.machine.describe()["gpus"][gpu]["uuid"]
        scheduled.pods.clear()
        for number, user in enumerate(users):
            scheduled.give(f"{user}/pod", plugin(f"{uuid}::{number}"))
        scheduled.cycle(2)
        for _ in range(times):
            scrape = fail(scheduled, f"xid={code}", str(gpu))
        return issues(scrape)

    return crash


def test_crashes_of_three_users_on_one_gpu_make_a_repeat_offender(crash, scheduled):
    assert crash(1, "ann", code=13) == []
    assert crash(0, "ann", times=2) == crash(0, "bob", times=2, code=13) == []
    assert crash(0, "cyd", times=2) == [OFFENDER]
    scrape = reboot(scheduled)
    assert (issues(scrape, gpu=0), healthy(scrape)) == ([OFFENDER], [1, 1, 1])
    assert [shown(scheduled, "0")[0][key] for key in ("crashes", "crashed_users")] == [6, 3]
    assert "ann" not in (scheduled.folder / "history.simulated.json").read_text()


def test_one_owner_that_fails_on_many_gpus_makes_none(crash):
    for gpu in range(3):
        crash(gpu, "ann", times=4)
    assert crash(0, "bob") == crash(0, "cyd") == []


def test_nor_does_one_program_that_crashes_in_a_loop(crash):
    crash(1, "bob")
    assert crash(0, "ann", times=12) == crash(0, "bob") == crash(0, "cyd") == []


def test_nor_do_users_who_crash_everywhere_or_who_share_the_gpu(crash):
    assert crash(2, "ann", "bob", "cyd", times=3) == []
    for user in ("ann", "bob", "cyd"):
        assert crash(0, user) == crash(1, user) == []


def test_a_storm_of_events_displaces_neither_evidence_nor_other_gpus():
    record = history.HistoryRecorder()
    record.restore([], 1.0, has_rebooted=False)
    for number in range(history.MAX_GPUS + 10):
        record.take_gpu(Gpu(1, f"GPU-{number}", "B"), "", (), 1.0)
    gpu = Gpu(0, "GPU-bad", "A")
    record.take_reset(gpu, Result.SUCCESS, "the evidence", 2.0)
    for number in range(1000):
        record.take_reset(gpu, Result.BLOCKED, f"blocked by job {number}" + "x" * 9000, 3.0)
    entry = record.gpus["GPU-bad"]
    assert (len(record.gpus), len(entry.events)) == (history.MAX_GPUS, history.MAX_EVENTS)
    assert (entry.events[0].text, entry.dropped_events) == ("The evidence", 801)
    assert max(len(each.text) for each in entry.events) < 500


def test_a_damaged_file_is_set_aside_and_health_goes_on(three):
    path = three.folder / "history.simulated.json"
    finish(three.agent.history.flush())
    path.write_text("{")
    assert "cannot use" in str(command(three).exception)
    assert healthy(restart(three)) == [1, 1, 1]
    assert len(shown(three)) == 3
    assert [each.read_text() for each in three.folder.glob("history*damaged*")] == ["{"]


def test_resets_are_recorded_with_their_results_with_an_agent_and_without(repair_node):
    def results():
        gpus = json.loads(repair_node.run("health", "history", 0, "--json").stdout)["gpus"]
        return [each["result"] or each["reason"] for each in gpus[0]["events"]]

    assert repair_node.run("reset", 0, "--yes").returncode == 0
    assert results() == ["success"]
    repair_node.serve()
    repair_node.machine.fault("0", "xid=79")
    wait_for(lambda: results() == ["success", "xid_79"], results)
    assert repair_node.run("reset", 0, "--yes").returncode == 1
    wait_for(lambda: results() == ["success", "xid_79", "blocked"], results)


def test_the_first_version_of_the_file_opens(tmp_path):
    shutil.copy(Path(__file__).parent / "stored/history-1.json", tmp_path / "history.json")
    done = CliRunner().invoke(health, ["history", "0", "--json", "--state-dir", str(tmp_path)])
    kinds = [each["kind"] for each in json.loads(done.output)["gpus"][0]["events"]]
    assert kinds == ["issue", "reset", "issue", "reboot", "cleared"]
