"""The calls that the worker spares, and that nothing is missed for it."""

import pytest

from gpuwarden.model import catalogue

MPS = "nvmlDeviceGetMPSComputeRunningProcesses_v3"
UTILISATION = "nvmlDeviceGetProcessUtilization"


@pytest.fixture
def busy(node):
    node.machine.create("h100")
    node.machine.load("0", 0.5, pid=10, memory=2**30)
    node.start()
    node.readers[0].with_processes = True
    node.cycle(2)
    return node


def pids(node):
    node.cycle()
    return [each.pid for each in node.agent.snapshot.devices[0].readings.processes]


def test_a_steady_gpu_has_its_other_lists_read_every_45_seconds(busy):
    calls = [name for _ in range(9) if busy.cycle() for name in busy.tap.calls]
    assert (calls.count(MPS), calls.count(UTILISATION)) == (1, 9)
    assert len(calls) <= 224 * 45 / 60  # what it took before the checks and the host's owners


def test_an_mps_client_is_listed_as_soon_as_it_has_memory_and_until_it_ends(busy):
    busy.machine.load("0", 0.1, pid=11, memory=1, mps=True)
    assert pids(busy) == pids(busy) == [10, 11]
    busy.machine.load("0", 0, pid=11)
    busy.machine.load("0", 0.1, pid=12, memory=1, mps=True)
    assert pids(busy) == [10, 12]


def test_an_mps_client_that_takes_over_a_processs_memory_is_listed_at_once(busy):
    busy.machine.load("0", 0, pid=10)
    busy.machine.load("0", 0.5, pid=11, memory=2**30, mps=True)
    assert pids(busy) == [11]


def test_every_list_is_read_while_the_memory_in_use_is_unknown(busy):
    busy.tap.fail("nvmlDeviceGetMemoryInfo_v2", 999)
    assert all(busy.cycle() and MPS in busy.tap.calls for _ in range(3))


def test_more_samples_than_usual_are_all_read(busy):
    for pid in range(100, 230):
        busy.machine.load("0", 0.01, pid=pid)
    busy.cycle()
    processes = busy.agent.snapshot.devices[0].readings.processes
    assert [each.utilisation for each in processes] == [0.5] + [0.01] * 130


@pytest.mark.parametrize(("rows", "most_cycles"), [([], 3), ([catalogue.POWER_LIMIT], 1)])
def test_a_new_power_limit_shows_within_15_seconds_or_at_once_if_served(node, rows, most_cycles):
    node.machine.create("h100")
    node.start(counters=node.counters(catalogue.POWER, *rows))
    node.cycle()
    node.machine.configure("0", watts=400)
    node.cycle(most_cycles)
    assert node.agent.snapshot.devices[0].readings.number(catalogue.POWER_LIMIT) == 400
