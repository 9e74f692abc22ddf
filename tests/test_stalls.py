"""Silence condemns a GPU only if it is that GPU's own."""

import os
import signal

import pytest

from gpuwarden.driver.stalls import ONLY_GPU_SILENCE
from gpuwarden.model.devices import Status
from gpuwarden.model.sample import GpuReport, Outage, Sample
from rigs.agent import until
from rigs.health import healthy, issues, node_issues
from rigs.node import finish
from test_device_plugin import GPU, host, in_a_loop, offering  # noqa: F401

HUNG = [("hung", "reset")]
STALLED = [("driver_stalled", "reboot")]


def started(node, spec, **options):
    node.machine.create(spec)
    node.start(**options)
    node.cycle()


def stall(node, silent, ticks=1, *, seconds=5, moving=False):
    """Play a worker whose readings of these GPUs are stuck in one call, or `moving` slowly."""
    for _ in range(ticks):
        node.now += seconds
        reports = tuple(
            GpuReport(e.gpu, Status.SILENT, began=node.now if moving else e.contact.answered_at)
            if e.gpu.index in silent
            else e.read()
            for e in node.readers
        )
        node.agent.take(Sample(node.now, len(reports), reports))
        node.agent.publish(node.agent.observe())
    return node.scrape()


def outage(node, message, ticks=1):
    for _ in range(ticks):
        node.now += 2
        node.agent.take(message)
        node.agent.publish(node.agent.observe())
    return node.scrape()


@pytest.mark.parametrize("silent", [{0, 1, 2}, {0, 2}])
def test_gpus_that_fall_silent_together_lose_their_values_and_get_no_verdict(node, silent):
    started(node, "h100*3")
    scrape = stall(node, silent, 20)
    assert [scrape.up(gpu) for gpu in range(3)] == [gpu not in silent for gpu in range(3)]
    assert (issues(scrape), healthy(scrape)) == ([], [1] * (3 - len(silent)))
    assert healthy(node.cycle()) == [1, 1, 1]


def test_the_first_to_stall_and_the_last_to_recover_do_not_hang(node):
    started(node, "h100*3")
    for silent in ({2}, {0, 1, 2}, {0, 1, 2}, {2}, set()):
        assert issues(stall(node, silent)) == []


def test_a_gpu_that_stays_silent_while_the_others_answer_hangs(node):
    started(node, "h100*3")
    stall(node, {0, 1, 2}, 3)
    scrape = stall(node, {1}, 2)
    assert (issues(scrape, gpu=1), healthy(scrape)) == (HUNG, [1, 0, 1])
    assert healthy(node.cycle()) == [1, 1, 1]


def test_a_known_hang_does_not_excuse_the_next_one_even_under_a_new_worker(node):
    started(node, "h100*3")
    stall(node, {0}, 2)
    outage(node, Outage("replaced", is_stall=True))
    assert healthy(stall(node, {0, 1}, 2)) == [0, 0, 1]


@pytest.mark.parametrize("spec", ["h100", "h100*2"])
def test_a_reading_that_is_slow_but_moves_on_is_no_hang(node, spec):
    started(node, spec)
    scrape = stall(node, {0}, 20, moving=True)
    assert (scrape.up(0), issues(scrape)) == (0, [])


def test_the_only_gpu_of_a_node_hangs_after_a_longer_silence(node):
    started(node, "h100")
    assert issues(stall(node, {0}, int(ONLY_GPU_SILENCE / 5))) == []
    assert issues(stall(node, {0})) == HUNG


@pytest.mark.parametrize("spec", ["h100", "h100*2"])
def test_time_in_which_the_worker_did_not_run_is_no_evidence(node, spec):
    started(node, spec)
    assert issues(stall(node, {0}, 3, seconds=600)) == []


def test_a_neighbour_that_is_not_watched_is_no_witness(node):
    started(node, "h100*2", devices="g:0")
    assert issues(stall(node, {0}, 20)) == []


def test_a_lost_neighbour_is_no_witness(node):
    started(node, "h100*2")
    node.machine.fault("1", "lost")
    assert issues(stall(node, {0}, 20)) == [("lost", "reboot")]


@in_a_loop
async def test_the_device_plugin_withdraws_only_the_gpu_with_evidence(node, host):  # noqa: F811
    node.machine.create("h100*3")
    async with offering(node, host):
        stall(node, {0, 1, 2}, 3)
        outage(node, Outage("slow to start", is_stall=True))
        node.machine.fault("1", "xid=62")
        node.pass_on_events()
        node.agent.observe()
        await until(lambda: list(host.health[GPU].values()) == ["Healthy", "Unhealthy", "Healthy"])
        outage(node, Outage("the driver is not loaded"))
        outage(node, Outage("slow to start", is_stall=True))
        await until(lambda: set(host.health[GPU].values()) == {"Unhealthy"})


def test_a_real_agent_condemns_only_the_gpu_that_stays_silent_after_a_stall(serve, machine):
    machine.create("h100*3")
    agent = serve()
    agent.until(lambda scrape: healthy(scrape) == [1, 1, 1])
    (worker,) = agent.children()
    os.kill(worker, signal.SIGSTOP)
    for gpu in "012":
        machine.fault(gpu, "hang")
    os.kill(worker, signal.SIGCONT)
    scrape = agent.until(lambda scrape: not any(scrape.up(gpu) for gpu in range(3)))
    assert (issues(scrape), healthy(scrape)) == ([], [])
    for gpu in "02":
        machine.fault(gpu, "none")
    assert healthy(agent.until(issues)) == [1, 0, 1]


def test_a_stall_of_minutes_is_an_issue_of_the_node_until_the_driver_answers(node):
    started(node, "h100*2")
    assert node_issues(stall(node, {0, 1}, 35)) == []
    scrape = stall(node, {0, 1}, 2)
    assert (node_issues(scrape), issues(scrape)) == (STALLED, [])
    assert node_issues(node.cycle()) == []


def test_a_stall_goes_on_across_new_workers_and_agents(node):
    started(node, "h100*2")
    stall(node, {0, 1}, 20)
    assert node_issues(outage(node, Outage("slow to start", is_stall=True), 41)) == STALLED
    finish(node.agent.health.save())
    node.start()
    assert node_issues(outage(node, Sample(node.now, 2, ()))) == STALLED
    assert node_issues(stall(node, {0, 1})) == STALLED
    assert node_issues(node.cycle()) == []


@pytest.mark.parametrize(
    "how", [{"silent": {0}}, {"silent": {0, 1}, "moving": True}, {"silent": {0, 1}, "seconds": 60}]
)
def test_neither_one_hang_nor_the_agents_own_slowness_is_a_stall_of_the_driver(node, how):
    started(node, "h100*2")
    assert node_issues(stall(node, ticks=40, **how)) == []


@pytest.mark.parametrize("message", [Outage("no driver"), Outage("reset", True, is_stall=True)])
def test_other_outages_are_no_stall(node, message):
    started(node, "h100*2")
    assert node_issues(outage(node, message, 95)) == []
