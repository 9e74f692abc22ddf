"""The node's clock is set while health issues and counts are stored."""

import asyncio
import time

import pytest

from gpuwarden.agent.repairs.monitor import RepairMonitor

LAST_XID, STAMP = "DCGM_FI_DEV_XID_ERRORS", "gpuwarden_xid_last_timestamp_seconds"
DAY = 86_400


@pytest.fixture
def set_clock(node, monkeypatch):
    node.machine.create("h100")
    node.start()
    node.cycle()
    real, steps = time.time, []
    monkeypatch.setattr(time, "time", lambda: real() + sum(steps))
    return steps.append


def xid(node, code):
    node.machine.fault("0", f"xid={code}")
    return node.cycle()


@pytest.mark.parametrize("step", [-DAY, DAY])
def test_xids_keep_their_order_and_their_age(node, set_clock, step):
    xid(node, 13)
    xid(node, 43)
    set_clock(step)
    for code in (31, 13):
        assert xid(node, code).value(LAST_XID) == code
    stamps = [each.value for each in node.scrape().find(STAMP)]
    assert stamps == [pytest.approx(time.time(), abs=300)] * 3


def test_a_clock_that_was_set_back_between_two_agents(node, set_clock):
    xid(node, 43)
    asyncio.run(node.agent.health.save())
    set_clock(-DAY)
    node.start()
    node.cycle()
    assert xid(node, 31).value(LAST_XID) == 31


@pytest.mark.parametrize("step", [-DAY, DAY])
@pytest.mark.parametrize("is_before_the_line", [True, False])
def test_a_reset_is_judged_by_the_xids_after_it(node, set_clock, step, is_before_the_line):
    monitor = RepairMonitor(node.agent.cycle)
    (gpu,) = monitor.gpus()
    xid(node, 62)
    set_clock(step * is_before_the_line)
    line = monitor.mark_reset_time()
    set_clock(step * (not is_before_the_line))
    assert monitor.faults_since(gpu, line) == []
    xid(node, 48)
    assert monitor.faults_since(gpu, line) == ["XID 48"]
