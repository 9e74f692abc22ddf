"""--quarantine with a site's own programs, and repairs that decide again."""

import asyncio
import json
import shutil
import time
from pathlib import Path

import pytest

from gpuwarden.agent.settings import load_settings
from gpuwarden.base.errors import ActionError, InputError
from gpuwarden.model.control import ResetRequest
from gpuwarden.model.fencing import parse_limit
from gpuwarden.repair.context import Clock
from gpuwarden.repair.fences import RebootRefusedError
from gpuwarden.repair.program_fence import ProgramFence
from gpuwarden.repair.site_programs import ProgramRebooter
from rigs.agent import COMMAND, wait_for
from rigs.health import issues, reset_results

JOB = 4_000_002
HELD_BACK = "gpuwarden_automation_held_back"


@pytest.fixture
def site(fast_node):
    """The node, with a program that keeps its fence in the file `fence`."""
    path = fast_node.folder / "fence"
    body = f"""[ -e {path}.broken ] && echo no server && exit 1
    [ "$1" = lift ] && exec rm -f {path}
    printf %s "$GPUWARDEN_GPU_INDEXES|$GPUWARDEN_WHOLE_NODE|$GPUWARDEN_REASON" > {path}.new
    mv {path}.new {path}"""
    fast_node.variables["GPUWARDEN_FENCE_COMMAND"] = fast_node.script(path.with_suffix(".sh"), body)
    fast_node.fence_file = path
    return fast_node


def fence(site):
    try:
        return tuple(site.fence_file.read_text().split("|", 2))
    except FileNotFoundError:
        return None


def soon(site, condition):
    return site.eventually(site.agent, condition)


def start(site, *options):
    site.agent = site.serve(*options)
    site.agent.until(lambda scrape: scrape.value("gpuwarden_node_healthy") is not None)
    return site.agent


def status(site):
    return json.loads(site.run("status", "--json").stdout)


def results(site):
    return reset_results(site.agent.scrape())


def own_issues(site):
    return issues(site.agent.scrape(), gpu=0, gi=None)


def waits(site):
    return site.agent.scrape().find("gpuwarden_repair_step", step="wait")


def test_nothing_is_fenced_unless_it_is_asked_for_and_inspect_never_is(site):
    start(site, "--quarantine", "--issue-actions", "xid_13=inspect")
    site.machine.fault("1", "xid=13")
    site.agent.until(issues)
    site.machine.fault("0", "xid=64")
    assert soon(site, lambda: fence(site))[0] == "0"
    site.agent.stop()
    start(site)
    soon(site, lambda: fence(site) is None)


def test_a_verdict_keeps_its_fence_through_restarts_reboots_and_resets_until_cleared(site):
    start(site, "--quarantine")
    site.machine.fault("0", "xid=64")
    expected = ("0", "false", "quarantine: GPU 0 has xid_64 (Remapping a memory row failed)")
    assert soon(site, lambda: fence(site)) == expected
    site.agent.until(lambda scrape: scrape.find("gpuwarden_device_quarantined", gpu=0))
    assert "quarantined: it gets no new work" in site.run("status").stdout
    site.agent.stop()
    done = site.run("reset", 0, "--yes", GPUWARDEN_QUARANTINE="true")
    assert (done.returncode, "xid_64 stays" in done.stdout, fence(site)) == (0, True, expected)
    site.machine.reboot()
    start(site, "--quarantine").until(lambda scrape: scrape.find("gpuwarden_node_fenced"))
    assert fence(site) == expected
    assert site.run("health", "clear", 0).returncode == 0
    soon(site, lambda: fence(site) is None)


def test_a_second_agent_lifts_no_fence_while_the_first_runs(site):
    first = start(site, "--quarantine")
    site.machine.fault("0", "xid=64")
    soon(site, lambda: fence(site))
    lifts = site.folder / "lifts"
    program = site.script(site.folder / "second.sh", f"echo $1 >> {lifts}")
    start(site, "--fence-command", program)
    site.run("status")
    assert not lifts.exists()
    first.stop()
    soon(site, lifts.exists)


def test_an_issue_of_the_node_fences_all_of_it_and_a_removed_fence_is_set_again(site):
    start(site, "--quarantine", "--expect-gpus", 3)
    assert soon(site, lambda: fence(site))[:2] == ("", "true")
    site.fence_file.unlink()
    assert "node has too_few_gpus" in soon(site, lambda: fence(site))[2]


def test_a_fence_that_fails_is_shown_and_tried_again_and_no_reset_begins_without_it(site):
    (broken := site.folder / "fence.broken").touch()
    start(site, "--quarantine", "--auto-reset")
    site.machine.fault("0", "xid=48")
    soon(site, lambda: waits(site))
    assert site.agent.scrape().value("gpuwarden_source_up", source="fence") == 0
    assert ("no server" in status(site)["gpus"][0]["repair_waiting_for"], results(site)) == (
        True,
        {},
    )
    broken.unlink()
    soon(site, lambda: results(site) == {"success": 1} and fence(site) is None)


def test_without_any_fence_an_alert_can_fire(fast_node):
    start(fast_node, "--quarantine")
    fast_node.machine.fault("0", "xid=64")
    scrape = fast_node.agent.until(lambda scrape: scrape.find(HELD_BACK, reason="no_fence"))
    assert not scrape.find("gpuwarden_device_quarantined")


def test_a_reset_waits_fenced_for_as_long_as_it_takes_and_blocks_no_other(site):
    site.machine.load("0:2", 0.5, pid=JOB)
    site.machine.load("1:0", 0)
    start(site, "--quarantine", "--auto-reset", "--auto-reset-limit", 1, "--reset-wait", "1s")
    site.machine.fault("0", "xid=48")
    soon(site, lambda: waits(site))
    site.clock.advance(3600)
    assert f"its repair waits: PID {JOB}" in site.run("status").stdout
    assert site.ask(ResetRequest(("1",))).reply().succeeded
    assert (fence(site)[0], site.journal()["attempts"]) == ("0", {})
    site.machine.load("0:2", 0)
    soon(site, lambda: results(site) == {"success": 2} and fence(site) is None)
    assert (site.gpu()["resets"], own_issues(site)) == (1, [])


def test_otherwise_the_wait_ends_but_does_not_count_as_an_attempt(site):
    site.machine.load("0:2", 0.5, pid=JOB)
    start(site, "--auto-reset", "--auto-reset-limit", 1, "--reset-wait", "1s")
    site.machine.fault("0", "xid=48")
    soon(site, lambda: results(site) == {"timeout": 1})
    assert (fence(site), site.journal()["attempts"]) == (None, {})
    soon(site, lambda: "; raise --reset-wait, or give --auto-reset-evict" in site.agent.log)
    site.machine.load("0:2", 0)
    site.clock.advance(300)
    soon(site, lambda: site.gpu()["resets"])


@pytest.mark.parametrize("mode", [(), ("--quarantine",)])
@pytest.mark.parametrize("event", ["clear", "xid=64", "xid=79", "pause", "cancel"])
def test_an_automatic_reset_does_not_go_on_once_its_reason_has_changed(site, mode, event):
    site.machine.load("0:2", 0.5, pid=JOB)
    start(site, "--auto-reset", *mode)
    site.machine.fault("0", "xid=48")
    soon(site, lambda: waits(site) and fence(site))
    if event == "clear":
        site.run("health", "clear", 0)
    elif event == "cancel":
        assert "GPU 0 is cancelled" in site.run("reset", "--cancel").stdout
    elif event == "pause":
        (site.folder / "state/paused").touch()
    else:
        site.machine.fault("0", event)
        soon(site, lambda: len(own_issues(site)) == 2)
    site.machine.load("0:2", 0)
    if event == "pause":
        site.clock.advance(300)
        soon(site, lambda: site.agent.scrape().find(HELD_BACK, reason="paused"))
    else:
        soon(site, lambda: not waits(site))
    soon(site, lambda: bool(fence(site)) == (bool(mode) and event != "clear"))
    site.agent.stop()
    assert (site.gpu()["resets"], site.gpu()["changes"]) == (0, 0)


def test_a_cancellation_holds_although_the_nodes_issue_was_stopping_the_reset_anyway(site):
    go = site.folder / "go"
    site.hook("nvtop", site.client("nvtop"), f"until [ -e {go} ]; do sleep 0.1; done")
    start(site, "--quarantine", "--auto-reset")
    site.machine.fault("0", "xid=48")
    soon(site, lambda: "stop nvtop" in site.agent.log)
    site.machine.fault("node", "sxid-fatal")
    soon(site, lambda: "nvswitch_error" in site.agent.log)
    assert site.run("reset", "--cancel").returncode == 0
    go.touch()
    soon(site, lambda: results(site) == {"cancelled": 1})
    site.run("health", "clear", "node")
    site.clock.advance(300)
    site.machine.load("1:0", 0)
    site.machine.fault("1", "xid=48")  # its turn comes after that of GPU 0
    soon(site, lambda: site.gpu(1)["resets"])
    assert site.agent.log.count("GPU 0: 1/7 Fence") == 1


def test_an_operators_reset_stops_for_a_graver_verdict_and_can_be_cancelled(site):
    site.machine.load("0:2", 0.5, pid=JOB)
    start(site)
    assert "no repair is waiting" in site.run("reset", "--cancel").stderr
    (request := site.ask(ResetRequest(("0",)))).until("waiting")
    assert site.run("reset", "--cancel", 1).returncode == 1
    assert site.run("reset", "--cancel", 0).returncode == 0
    assert "cancelled" in request.reply().message
    (request := site.ask(ResetRequest(("0",)))).until("waiting")
    site.machine.fault("0", "xid=64")
    assert "xid_64, which no reset can fix" in request.reply().message
    assert (site.gpu()["resets"], own_issues(site), fence(site)) == (
        0,
        [("xid_64", "replace")],
        None,
    )


def test_the_pause_holds_new_fences_back_and_keeps_the_standing_ones(site):
    start(site, "--quarantine", "--pause-file", site.folder / "pause")
    site.machine.fault("0", "xid=64")
    soon(site, lambda: fence(site))
    (site.folder / "pause").touch()
    site.machine.fault("1", "xid=64")
    soon(site, lambda: site.agent.scrape().find(HELD_BACK, reason="paused"))
    assert (fence(site)[0], status(site)["automation"]["paused"]) == ("0", True)
    (site.folder / "pause").unlink()
    soon(site, lambda: fence(site)[0] == "0,1")


def test_a_step_of_the_wall_clock_does_not_shorten_the_wait_after_a_hang(site):
    start(site, "--auto-reset")
    site.machine.fault("0", "hang")
    site.agent.until(lambda scrape: ("hung", "reset") in issues(scrape))
    wall = site.clock.wall
    site.clock.wall = lambda: wall() + 90
    site.machine.fault("1", "xid=13")
    site.agent.until(lambda scrape: scrape.find("gpuwarden_xid_errors_total"))
    site.run("status")
    assert "automatic reset" not in site.agent.log
    wait_for(lambda: site.clock.advance(60) or "automatic reset" in site.agent.log)


@pytest.mark.parametrize(
    ("body", "issue", "words"),
    [
        ("echo 'Memory test: Fail <&>'; exit 226", ("verify_failed", "replace"), "Fail <&>"),
        ("exec no-such-dcgmi", ("unverified", "reset"), "could not run"),
        ("kill -9 $$", ("unverified", "reset"), "ended by signal 9"),
        (None, ("unverified", "reset"), "No such file"),
    ],
)
def test_a_gpu_that_does_not_pass_the_sites_test_stays_fenced(site, body, issue, words):
    test = site.folder / "verify"
    if body:
        site.script(test, body)
    start(site, "--quarantine", "--verify-command", test)
    reply = site.ask(ResetRequest(("0",))).reply()
    assert (reply.succeeded, words in reply.message) == (False, True)
    soon(site, lambda: own_issues(site) == [issue] and issue[0] in fence(site)[2])
    assert words in status(site)["gpus"][0]["issues"][0]["message"]
    site.script(test, f'cp {site.fence_file} {test}.saw; [ "$GPUWARDEN_GPU_INDEXES" = 0 ]')
    assert site.ask(ResetRequest(("0",))).reply().succeeded
    assert (fence(site), (site.folder / "verify.saw").read_text()[0]) == (None, "0")


def test_the_nodes_imex_recovery_does_not_fail_a_reset(site):
    site.variables |= site.smi(after=f"{COMMAND} sim fault 0 recovery=5")
    start(site)
    assert site.ask(ResetRequest(("0",))).reply().succeeded


def test_the_fence_stays_until_the_gpu_is_back_in_its_fabric(site):
    site.run("mig", "clear", 0, "--mode", "off")
    site.variables |= site.smi(after=f"{COMMAND} sim fault 0 fabric=in-progress")
    start(site)
    (request := site.ask(ResetRequest(("0",)))).until("has not joined the NVLink fabric")
    assert fence(site)
    site.machine.fault("0", "none")
    assert (request.reply().succeeded, fence(site)) == (True, None)


@pytest.mark.parametrize("come_up", [True, False])
def test_a_reset_keeps_the_fence_until_the_nvlinks_are_up(site, come_up):
    site.run("mig", "clear", 0, "--mode", "off")
    site.variables |= site.smi(after=f"{COMMAND} sim fault 0 nvlink-down=2")
    start(site, "--quarantine").until(lambda scrape: scrape.find("gpuwarden_nvlinks_expected"))
    (request := site.ask(ResetRequest(("0",)))).until("some NVLinks of GPU 0 are not up yet")
    if not come_up:
        site.clock.advance(120)
        assert "GPU 0 has nvlinks_down" in request.reply().message
        assert "quarantine: GPU 0 has nvlinks_down" in fence(site)[2]
    assert fence(site)
    site.machine.fault("0", "none")
    assert not come_up or request.reply().succeeded
    soon(site, lambda: fence(site) is None)


@pytest.mark.parametrize("of_peer", ["", "stall=nvmlDeviceGetPowerUsage"])
def test_a_bridge_that_an_automatic_reset_leaves_down_stays_fenced_until_the_next_try(
    site, of_peer
):
    site.machine.create("a100*2", bridged=True, age=3600)
    delay = f"; {COMMAND} sim fault 1 {of_peer}" if of_peer else ""
    site.variables |= site.smi(after=f"{COMMAND} sim fault 0 nvlink-down{delay}")
    start(site, "--quarantine", "--auto-reset").until(
        lambda scrape: scrape.find("gpuwarden_nvlinks_expected")
    )
    site.machine.fault("0", "xid=48")
    if of_peer:  # the new worker reads the far end later than the GPU itself
        soon(site, lambda: "6/7" in site.agent.log)
        site.agent.until(lambda scrape: scrape.up(0))
        time.sleep(0.3)
        site.machine.fault("1", "none")
    soon(site, lambda: "NVLinks of GPU 0 are not up yet" in site.agent.log)
    site.clock.advance(120)
    soon(site, lambda: "its next try" in site.agent.log)
    assert (fence(site)[0], own_issues(site)) == ("0", [("nvlinks_down", "reset")])


def test_the_node_is_rebooted_once_its_gpus_are_free_and_only_once_a_day(site):
    calls = site.folder / "reboots"
    program = site.script(site.folder / "reboot", f'echo "$GPUWARDEN_REASON" >> {calls}')
    options = ("--quarantine", "--auto-reboot", "--reboot-command", program)
    start(site, *options)
    site.machine.fault("0", "xid=79")
    soon(site, lambda: "automatic reboot: waiting: PID 4000001" in site.agent.log)
    assert (fence(site)[1], calls.exists()) == ("true", False)
    site.machine.load("1:0", 0)
    soon(site, calls.exists)
    site.agent.stop()
    site.machine.reboot()
    start(site, *options)
    soon(site, lambda: fence(site) is None)
    site.machine.fault("0", "xid=79")
    soon(site, lambda: "a day since the last automatic reboot" in site.agent.log)
    assert calls.read_text() == "GPU 0 has xid_79 (The GPU is gone from the PCIe bus)\n"
    site.clock.advance(86_400)
    soon(site, lambda: calls.read_text().count("\n") == 2)


@pytest.mark.parametrize("kind", [RebootRefusedError, ActionError])
def test_only_a_reboot_that_may_take_effect_uses_up_the_day(site, monkeypatch, kind):
    requests = []

    async def fail(self, reason):
        requests.append(reason)
        raise kind("no")

    monkeypatch.setattr(ProgramRebooter, "request", fail)
    site.machine.load("1:0", 0)
    start(site, "--quarantine", "--auto-reboot", "--reboot-command", "/bin/false")
    site.machine.fault("0", "xid=79")
    soon(site, lambda: "the automatic reboot has failed" in site.agent.log)
    is_refused = kind is RebootRefusedError
    assert (site.journal()["rebooted_at"] is None) is is_refused
    site.clock.advance(300)
    soon(site, lambda: requests[1:] if is_refused else "a day since the last" in site.agent.log)


@pytest.mark.parametrize(
    ("text", "nodes", "count"), [("10%", 300, 30), ("10%", 19, 1), ("10%", 0, 1), ("3", 300, 3)]
)
def test_the_limit(text, nodes, count):
    assert parse_limit(text).of(nodes) == count


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        *(({"quarantine-limit": each}, "such as 10%") for each in ("0", "0%", "101%", "0.5", "")),
        ({"auto-reboot": "true"}, "give --quarantine too"),
        ({"verify-command": "dcgmi diag -r 1"}, "put the command in a script"),
    ],
)
def test_a_bad_option_is_refused_with_its_remedy(flags, cause):
    with pytest.raises(InputError, match=cause):
        load_settings(flags, {})


def test_the_first_version_of_the_programs_file_opens(tmp_path):
    path = shutil.copy(Path(__file__).parent / "stored/fence-1.json", tmp_path / "fence.json")
    fence = ProgramFence(tmp_path / "program", path, load_settings({}, {}).repair, Clock())
    assert asyncio.run(fence.find()).startswith("quarantine: GPU 1 has xid_64")
