"""Faults that the soak test found."""

import itertools
import re
import time

import pytest

from rigs.health import clear, issues, log_xid, look, restart, xids
from rigs.node import finish


def test_the_last_xid_stays_right_after_nvml_has_missed_one(node):
    node.machine.create("h100")
    node.start()
    node.cycle()
    log_xid(node, 0, 31)  # while no worker listens
    node.agent.health.read_kernel_log()
    for code in (31, 43):
        node.machine.fault("0", f"xid={code}")
        log_xid(node, 0, code)
        node.cycle()
    node.agent.health.read_kernel_log()
    scrape = node.cycle()
    assert (xids(scrape), scrape.value("DCGM_FI_DEV_XID_ERRORS")) == ({31: 2, 43: 1}, 43)


def test_lines_that_are_read_together_keep_their_order(node, monkeypatch):
    node.machine.create("h100")
    node.start()
    node.cycle()
    for code in (43, 13):
        log_xid(node, 0, code)
    # Their stamps are microseconds apart, which is less than the error of comparing two clocks.
    errors, real = itertools.count(0, 0.001), time.time
    monkeypatch.setattr(time, "time", lambda: real() - next(errors))
    node.agent.health.read_kernel_log()
    monkeypatch.undo()
    assert node.cycle().value("DCGM_FI_DEV_XID_ERRORS") == 13


@pytest.mark.parametrize("has_read_line", [False, True])
def test_an_xid_that_repeats_just_after_the_agent_has_ended_is_counted(node, has_read_line):
    node.machine.create("h100")
    restart(node)
    node.machine.fault("0", "xid=13")
    node.cycle()
    if has_read_line:
        node.agent.health.read_kernel_log()
    node.machine.fault("0", "logged-xid=13*2")
    assert xids(restart(node)) == {13: 3}
    assert xids(restart(node)) == {13: 3}


def log_xid_at_boot(node, code):
    node.machine.fault("0", f"logged-xid={code}")
    log = node.machine.folder / "dev/kmsg"
    log.write_text(re.sub(r"\d+(?=,-;.*\n\Z)", "0", log.read_text()))


def test_a_line_that_the_last_agent_did_not_reach_follows_what_it_counted_late(node):
    node.machine.create("h100")
    restart(node)
    node.machine.fault("0", "logged-xid=13")
    node.agent.health.read_kernel_log()
    # An agent that was frozen dates a line by when it reads it, which is after the next one came.
    log_xid_at_boot(node, 31)
    scrape = restart(node)
    assert (xids(scrape), scrape.value("DCGM_FI_DEV_XID_ERRORS")) == ({13: 1, 31: 1}, 31)


@pytest.mark.parametrize("later", ["unlogged-xid=13", "xid=13"])
def test_a_line_from_before_what_the_last_agent_counted_stays_before_it(node, later):
    node.machine.create("h100")
    restart(node)
    log_xid_at_boot(node, 31)
    node.machine.fault("0", later)
    node.cycle()
    scrape = restart(node)
    assert (xids(scrape), scrape.value("DCGM_FI_DEV_XID_ERRORS")) == ({13: 1, 31: 1}, 13)


def test_a_snapshot_from_before_a_clearing_is_no_return_of_the_issue(node):
    node.machine.create("h100*2")
    restart(node)
    for _ in range(2):
        node.machine.fault("0", "unlogged-xid=62")
        node.cycle()
        earlier = node.agent.snapshot
        clear(node, "0")
        node.agent.history.publish(earlier, ())
        assert issues(node.cycle(2)) == []


@pytest.mark.parametrize(("readings", "count"), [(0, 1), (3, 2)])
def test_an_event_that_a_stall_held_back_past_a_clearing_is_no_new_xid(node, readings, count):
    node.machine.create("h100")
    restart(node)
    node.machine.fault("0", "logged-xid=62")
    clear(node, "0")
    for _ in range(readings):
        node.cycle(seconds=2)
    node.machine.fault("0", "unlogged-xid=62")
    scrape = node.cycle(seconds=8)
    assert (xids(scrape), len(issues(scrape))) == ({62: count}, count - 1)


def test_an_event_that_a_frozen_agent_reads_late_after_a_clearing_is_no_new_xid(node):
    node.machine.create("h100")
    restart(node)
    node.machine.fault("0", "logged-xid=62")
    clear(node, "0")
    node.cycle(seconds=1)
    node.machine.fault("0", "unlogged-xid=62")
    node.readers[0].xids.fetch()
    node.now += 8
    node.agent.observe()
    scrape = node.cycle(seconds=1)
    assert (xids(scrape), issues(scrape)) == ({62: 1}, [])


def test_a_reset_ends_the_wait_for_an_event_that_a_clearing_began(node):
    node.machine.create("h100")
    restart(node)
    node.machine.fault("0", "logged-xid=62")
    clear(node, "0")
    health, uuid = node.agent.health, node.machine.describe()["gpus"][0]["uuid"]
    finish(health.clear(uuid, reset_at=health.wall()))
    node.machine.fault("0", "unlogged-xid=62")
    scrape = node.cycle(seconds=8)
    assert (xids(scrape), issues(scrape)) == ({62: 2}, [("xid_62", "reset")])


@pytest.mark.parametrize("outage", [60, 600])
def test_the_lines_of_a_log_that_was_unreadable_are_no_new_xids(node, monkeypatch, outage):
    monkeypatch.setattr(time, "time", lambda: 1_700_000_000 + node.now)
    monkeypatch.setattr(time, "clock_gettime", lambda _: node.now)
    node.machine.create("h100")
    hidden = node.kernel_log.rename(node.kernel_log.with_name("hidden"))
    node.kernel_log, path = hidden, node.kernel_log
    node.start()
    node.cycle()
    for _ in range(2):
        node.machine.fault("0", "xid=13")
        log_xid(node, 0, 13, seconds=round(node.now))
        node.cycle()
        node.cycle(seconds=outage / 2)
    log_xid(node, 0, 31, seconds=round(node.now))
    node.kernel_log = hidden.rename(path)
    (node.host_root / "proc/uptime").write_text(f"{node.now:.2f} 0\n")
    assert xids(look(node)) == {13: 2, 31: 1}
    log_xid(node, 0, 13)
    assert xids(look(node)) == {13: 3, 31: 1}
