"""A GPU whose calls time out is left alone, so that the others can be read."""

import pynvml
import pytest
from msgspec.structs import replace

from gpuwarden.driver import pauses
from gpuwarden.driver.protocol import NvmlConfig
from gpuwarden.driver.worker.collector import Collector, GpuTask
from gpuwarden.driver.worker.gpu import GpuReader
from gpuwarden.model import catalogue
from gpuwarden.model.devices import Gpu, Status
from gpuwarden.model.sample import GpuReport, Sample
from rigs.agent import run
from rigs.health import healthy, issues, log_xid, xids

TIMEOUT = "gsp-timeout=0.001"


def cycle(node, seconds=5):
    """Pass the agent's pauses on, as the worker does. Returns whether GPU 0 was called."""
    for reader in node.readers:
        reader.follow_pauses(node.agent.supervisor.config, len(node.readers))
    node.now += seconds
    node.tap.calls.clear()
    first = node.readers[0].read()
    was_called = bool(node.tap.calls)
    node.agent.take(Sample(node.now, 2, (first, node.readers[1].read())))
    node.agent.publish(node.agent.observe())
    return was_called


def paused(node):
    return [gpu.index for gpu in node.agent.supervisor.config.paused]


def test_it_is_tried_less_and_less_often_and_stays_condemned_until_it_answers(two):
    two.machine.fault("0", TIMEOUT)
    tries = [minute for minute in range(25) if cycle(two, 60)]
    assert tries == [0, 2, 7, 23]
    assert (issues(two.scrape()), healthy(two.scrape())) == ([("hung", "reset")], [0, 1])
    two.machine.fault("0", "none")
    cycle(two, pauses.LONGEST_PAUSE)
    cycle(two)
    assert (healthy(two.scrape()), paused(two)) == ([1, 1], [])


def test_a_reading_ends_at_its_second_timeout(two):
    functions = [each for each in two.tap.calls if each.startswith("nvmlDeviceGet")]
    for function in set(functions) - {"nvmlDeviceGetMigMode"}:
        two.tap.fail(function, pynvml.NVML_ERROR_TIMEOUT)
    two.tap.calls.clear()
    assert two.readers[0].read().status is Status.TIMED_OUT
    assert sum(each in two.tap.hooks for each in two.tap.calls) == 2


def test_one_timeout_while_a_session_opens_condemns_nothing(two):
    two.replace_worker()
    two.tap.fail_once("nvmlDeviceGetUUID", pynvml.NVML_ERROR_TIMEOUT)
    assert healthy(two.cycle()) == [1, 1]


def test_a_new_worker_does_not_call_it_either(two):
    two.machine.fault("0", TIMEOUT)
    cycle(two)
    two.replace_worker()
    assert not cycle(two)
    assert healthy(two.scrape()) == [0, 1]


def test_the_states_of_peers_leave_it_out(node):
    node.machine.create("h100*3")
    node.start()
    reading = replace(node.reading, fields=(catalogue.PEERS,))
    collector = Collector([0, 1, 2], reading, print, GpuTask)
    collector.configure(NvmlConfig(reading, (Gpu(1),), 3))
    report = GpuReader(0, reading, node.events, node.clock).read()
    collector.configure(NvmlConfig(reading))
    assert list(report.board.values[catalogue.PEERS]) == [2]


def test_a_pause_does_not_pass_to_the_gpu_that_takes_its_index(node):
    node.machine.create("h100*3")
    node.start()
    node.cycle()
    node.machine.fault("0", TIMEOUT)
    node.cycle()
    node.machine.fault("0", "unlisted")
    node.replace_worker()
    assert cycle(node)
    assert paused(node) == []


def test_a_pause_cuts_a_reading_short_and_leaks_nothing(two):
    two.add_slice(0, "3g.40gb", 0)
    two.add_slice(0, "3g.40gb", 4)
    two.cycle(2)
    contact = two.readers[0].contact
    two.tap.bend("nvmlGpmMigSampleGet", lambda *_: setattr(contact, "is_paused", True))
    assert two.readers[0].read().status is Status.PAUSED
    assert two.tap.live_buffers == 2  # those of the other GPU


@pytest.mark.parametrize("source", ["event", "kernel log"])
def test_xid_119_tells_which_of_the_silent_gpus_to_leave_alone(two, source):
    two.machine.fault("0", "xid=119") if source == "event" else log_xid(two, 0, 119)
    two.agent.health.read_kernel_log(at_once=True)
    assert (two.cycle().up(0), paused(two)) == (1, [])  # while it answers, it harms no other
    silent = tuple(GpuReport(e.gpu, Status.SILENT, began=two.now) for e in two.readers)
    two.agent.take(Sample(two.now + 4, 2, silent))
    two.agent.publish(two.agent.observe())
    assert (paused(two), healthy(two.scrape()), issues(two.scrape(), gpu=1)) == ([0], [0], [])


def test_a_real_agent_reads_the_others_and_calls_it_again_after_health_clear(
    serve, machine, tmp_path
):
    machine.create("h100*3")
    agent = serve("--interval", "1s")
    agent.until(lambda scrape: len(scrape.find("DCGM_FI_DEV_XID_ERRORS")) == 3)
    machine.fault("1", "gsp-timeout=5")

    def others_are_back(scrape):
        assert 0 not in healthy(scrape, gpu=0) + healthy(scrape, gpu=2)
        return not scrape.up(1) and healthy(scrape) == [1, 0, 1]

    assert xids(agent.until(others_are_back)) == {119: 1}
    machine.fault("1", "none")
    done = run(
        *("health", "clear", 1),
        GPUWARDEN_SIM=machine.folder,
        GPUWARDEN_STATE_DIR=tmp_path / "state",
    )
    assert done.returncode == 0, done
    agent.until(lambda scrape: healthy(scrape) == [1, 1, 1])


def test_a_reset_brings_it_back(fast_node):
    agent = fast_node.serve()
    agent.until(lambda scrape: scrape.up(0))
    fast_node.machine.fault("0", TIMEOUT)
    agent.until(lambda scrape: ("hung", "reset") in issues(scrape))
    done = fast_node.run("reset", 0, "--yes")
    assert done.returncode == 0, done
    assert issues(agent.until(lambda scrape: scrape.up(0))) == []
