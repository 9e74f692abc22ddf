"""The status's history of each device, and its recent XIDs."""

import time

import msgspec
import pytest

from gpuwarden.integrations.web.node_cards import chart


def history(node, gpu=0):
    return node.agent.status(with_history=True).gpus[gpu].history


def test_a_step_is_the_mean_of_its_readings_and_only_given_when_asked(node):
    node.machine.create("t4")
    node.start()
    for load in (0.2, 0.4, 0.9):
        node.machine.load("0", load, memory=2**30)
        node.cycle(seconds=1)
        node.agent.publish(node.agent.observe())  # no new reading
    found = history(node)
    assert found.activity_ratio == (None,) * 59 + (0.5,)
    assert found.memory_used_bytes[-1] == 2**30
    assert found.start + 59 * found.step_seconds == pytest.approx(time.time() - 3, abs=2)
    assert node.agent.status().gpus[0].history is None


def test_gaps_stay_gaps_and_old_values_leave(two):
    two.machine.load("0", 0.5)
    two.cycle(3, seconds=5)
    two.now += 15  # the agent is frozen
    two.cycle(seconds=5)
    two.machine.fault("0", "lost")
    two.cycle(2, seconds=5)
    known = [each is not None for each in history(two).power_watts[-8:]]
    assert known == [True, True, False, False, False, True, False, False]
    two.cycle(seconds=300)
    assert set(history(two).power_watts) == {None}


def test_a_slice_that_is_created_again_starts_without_history(node):
    node.machine.create("h100")
    first = node.add_slice(0, "7g.80gb", 0, load=0.9)
    node.start()
    node.cycle(4, seconds=5)
    assert 0.9 in node.agent.status(with_history=True).gpus[0].slices[0].history.activity_ratio
    node.machine.load("0:0", 0)
    node.machine.remove_slice("0", 0)
    node.cycle(seconds=5)
    assert node.add_slice(0, "7g.80gb", 0, load=0.1) == first
    node.cycle(3, seconds=5)
    (part,) = node.agent.status(with_history=True).gpus[0].slices
    assert set(part.history.activity_ratio) == {None, 0.1}


def test_its_size_does_not_depend_on_the_interval(node):
    node.machine.create("h100")
    node.start(interval="200ms")
    node.cycle(60)
    found = msgspec.to_builtins(history(node))
    assert len(found["power_watts"]) == 60
    assert sum(each is not None for each in found["power_watts"]) == 3


def test_the_chart_breaks_at_a_gap_and_draws_zero():
    drawn = chart((0, 0, 1, None, None, 0.5), 1)
    assert 'd="M0 50H1L2 0H2M5 25H5"' in drawn


def test_xids_are_listed_for_a_day_with_the_operators_meaning(node):
    node.machine.create("h100")
    node.start(xid_actions="31=none:Our own words")
    node.cycle()
    for fault in ("xid=13*3", "xid=31"):
        node.machine.fault("0", fault)
        node.cycle()
    found = [(e.code, e.count, e.meaning) for e in node.agent.status().gpus[0].xids]
    assert found == [(31, 1, "Our own words"), (13, 3, "A kernel raised an exception")]
    node.agent.health.wall = lambda: time.time() + 86_500
    assert node.agent.status().gpus[0].xids == ()
