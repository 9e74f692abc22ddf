"""A made-up fence and a made-up procedure, added through the registry alone."""

import json
import sys
from pathlib import Path

import pytest

from gpuwarden.agent import registry
from gpuwarden.model.control import Refusal, ResetRequest, RunProcedure
from rigs import made_up_repairs
from rigs.agent import wait_for
from rigs.health import healthy, issues
from rigs.slurm import write

STORED = Path(__file__).parent / "stored/repair-1-procedure.json"


@pytest.fixture
def site(fast_node):
    """The node, with the made-up integration's folder at `files`."""
    fast_node.files = fast_node.variables["MADE_UP"] = fast_node.folder / "made-up"
    fast_node.variables["GPUWARDEN_HOST_ROOT"] = fast_node.folder / "host"
    write(fast_node.folder / "host/proc/sys/kernel/random/boot_id", "first\n")
    write(fast_node.files / "outcome", "")
    return fast_node


@pytest.fixture
def register(monkeypatch):
    """Adds the made-up integration to the agents that start in this process from then on."""
    integrations = [*registry.INTEGRATIONS, made_up_repairs.MadeUpIntegration]
    return lambda: monkeypatch.setattr(registry, "INTEGRATIONS", integrations)


def stress_test(*gpus, **options):
    return RunProcedure(gpus, procedure="stress_test", arguments={"level": "long"}, **options)


def files(site):
    return sorted(each.name for each in site.files.iterdir() if each.name != "outcome")


def store_journal(site, **changes):
    """Put down the journal of an agent that died during a stress test, and what it had done."""
    saved = json.loads(STORED.read_text()) | {"boot_id": f"first {site.machine.folder}"} | changes
    write(site.folder / "state/repair.simulated.json", json.dumps(saved))
    for name in ("offline-0", "scratch-long"):
        (site.files / name).touch()
    return saved


def test_a_reset_sets_and_lifts_the_new_fence(site, register):
    register()
    site.machine.load("0:2", 0.5, pid=4_000_002)
    site.serve()
    request = site.ask(ResetRequest(("0",)))
    request.until("waiting: PID 4000002")
    assert (files(site), (site.files / "offline-0").read_text()) == (
        ["offline-0"],
        "reset of GPU 0",
    )
    assert site.journal()["fences"] == ["offline_files"]
    site.machine.load("0:2", 0)
    assert (request.reply().succeeded, files(site), site.journal()["fences"]) == (True, [], [])


def test_a_leftover_is_lifted_as_soon_as_its_scheduler_has_started(site, register):
    register()
    write(site.files / "offline-0", "quarantine: GPU 0 has xid_79")
    (site.files / "not-started").touch()
    agent = site.serve("--quarantine")
    for _ in range(8):  # until the agent looks only every 5 minutes
        site.clock.advance(300)
        site.run("status")
    (site.files / "not-started").unlink()
    wait_for(lambda: not files(site), lambda: agent.log)


@pytest.mark.parametrize("restarts", [True, False])
def test_a_paused_quarantine_outlasts_the_absence_of_its_scheduler(site, register, restarts):
    def until_held_back(reason):
        agent.until(
            lambda scrape: (
                site.clock.advance(5)
                or scrape.find("gpuwarden_automation_held_back", reason=reason)
            )
        )

    register()
    agent = site.serve("--quarantine")
    site.machine.fault("0", "xid=64")
    agent.until(lambda scrape: scrape.find("gpuwarden_device_quarantined"))
    (site.files / "not-started").touch()
    if restarts:
        agent.stop()
        agent = site.serve("--quarantine")
    until_held_back("no_fence")
    (site.folder / "state/paused").touch()
    until_held_back("paused")
    (site.files / "not-started").unlink()
    agent.until(lambda scrape: site.clock.advance(5) or scrape.find("gpuwarden_node_fenced"))
    assert files(site) == ["offline-0"]


def test_a_fence_that_cannot_be_set_blocks_every_procedure(site, register):
    register()
    (site.files / "scheduler-down").touch()
    site.serve()
    for request in (ResetRequest(("0",)), stress_test("0")):
        assert "the made-up scheduler is down" in site.ask(request).reply().message
    assert (files(site), site.gpu()["changes"]) == (["scheduler-down"], 0)


@pytest.mark.parametrize(
    ("outcome", "words"),
    [
        ("right", "the stress test of GPU 0 succeeded"),
        ("wrong", "GPU 0 has wrong_sums"),
        ("bug", "gpuwarden has a bug"),
    ],
)
def test_the_new_procedure_runs_only_on_fenced_and_idle_gpus(site, register, outcome, words):
    register()
    site.machine.load("0:2", 0.5, pid=4_000_002)
    agent = site.serve()
    plan = site.ask(stress_test("0", dry_run=True))
    assert (plan.reply().succeeded, files(site)) == (True, [])
    assert plan.said[:2] == ["Add up numbers.", "Meanwhile, take 1 GPU offline."]

    request = site.ask(stress_test("0"))
    request.until("waiting: PID 4000002")
    assert files(site) == ["offline-0"]
    site.machine.load("0:2", 0)
    request.until("3/3")
    assert files(site) == ["offline-0", "scratch-long"]
    scrape = agent.until(lambda found: found.find("gpuwarden_repair_step", step="run"))
    assert {each.labels["gpu"] for each in scrape.find("gpuwarden_device_fenced")} == {"0"}
    assert "another repair is running" in site.ask(ResetRequest(("1",))).reply().message

    write(site.files / "outcome", outcome)
    reply = request.reply()
    assert (reply.succeeded, words in reply.message, files(site)) == (outcome == "right", True, [])
    scrape = agent.until(lambda found: not found.find("gpuwarden_device_fenced"))
    assert issues(scrape, gi=None) == ([("wrong_sums", "replace")] if outcome == "wrong" else [])
    assert not any(each.value for each in scrape.find("gpuwarden_resets_total"))
    assert (site.gpu()["changes"], healthy(scrape, gpu=1)) == (0, [1, 1])
    agent.log = ""  # the bug's traceback is expected


def test_a_gpu_whose_owners_are_unknown_is_refused_to_every_procedure(site, register):
    register()
    site.serve("--devices", "g")
    assert "--devices leaves out" in site.ask(stress_test("0")).reply().message


@pytest.mark.parametrize("name", ["unheard_of", "reset", "mig_layout"])
def test_only_a_procedure_that_takes_such_a_request_is_run_by_name(site, name):
    site.serve()
    reply = site.ask(RunProcedure(("0",), procedure=name)).reply()
    assert (type(reply), f"'{name}'" in reply.message, site.journal()) == (Refusal, True, {})


def test_after_a_kill_the_new_procedure_cleans_up_from_its_saved_state(site, register):
    first = site.serve_as_process(command=(sys.executable, "-P", made_up_repairs.__file__, "serve"))
    site.ask(stress_test("0")).until("3/3")
    first.process.kill()
    first.process.wait()
    assert files(site) == ["offline-0", "scratch-long"]
    assert site.journal()["repair"].items() >= json.loads(STORED.read_text())["repair"].items()
    assert site.journal()["fences"] == ["offline_files"]
    register()
    agent = site.serve()
    wait_for(lambda: "interrupted stress test of GPU 0: undone" in agent.log, lambda: agent.log)
    assert (files(site), site.journal()["repair"], site.gpu()["changes"]) == ([], None, 0)


def test_an_agent_without_the_procedure_keeps_its_journal_for_one_that_has_it(site, register):
    saved = store_journal(site)
    agent = site.serve()
    wait_for(lambda: "'stress_test', which this agent does not have" in agent.log)
    agent.until(lambda scrape: scrape.find("gpuwarden_device_fenced", gpu=0))
    wait_for(lambda: "'stress_test'" in site.ask(ResetRequest(("1",))).reply().message)
    agent.stop()
    assert (site.journal(), files(site)) == (saved, ["offline-0", "scratch-long"])
    register()
    site.serve()
    wait_for(lambda: not files(site))


def test_an_agent_without_the_fence_keeps_it_in_the_journal_for_one_that_has_it(site, register):
    store_journal(site, repair=None)
    done = site.run("reset", 0, "--yes")
    assert "the fence 'offline_files', which this agent does not have" in done.stdout
    assert (site.journal()["fences"], site.gpu()["resets"]) == (["offline_files"], 1)
    register()
    site.serve()
    wait_for(lambda: files(site) == ["scratch-long"])


def test_a_reboot_ends_a_repair_of_an_unknown_kind(site):
    store_journal(site, boot_id="earlier", fences=[], fenced_gpus={})
    site.serve()
    wait_for(lambda: site.journal()["repair"] is None)
