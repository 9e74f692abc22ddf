"""The memory of the runs that have been counted to their end."""

import math

import msgspec

from gpuwarden.usage import ended_runs
from gpuwarden.usage.ended_runs import EndedRuns, Ending

GPU, SLICE = ("GPU-a", None, ""), ("GPU-b", 3, "1g.10gb")


def pod(name):
    return "kubelet", (("namespace", "ns"), ("pod", name))


def recent(runs, wall=0, moment=0):
    return [msgspec.json.decode(each, type=Ending) for each in runs.since(wall, moment)]


def test_a_run_keeps_its_last_end_on_each_device():
    runs = EndedRuns()
    endings = [Ending(pod("ü"), "1", *each) for each in ((GPU, 10), (SLICE, 30), (GPU, 20))]
    for each in endings:
        runs.add(each, 0)
    assert recent(runs, 30, 1) == recent(runs, 31, 0) == endings[1:]
    assert recent(runs, 31, 1) == []
    assert [runs.last_end(pod("ü"), ("", "1"), each) for each in (GPU, None)] == [20, 30]
    assert runs.last_end(pod("ü"), ("2",), None) == -math.inf


def test_a_name_that_is_no_valid_text_is_remembered_too():
    runs = EndedRuns()
    runs.add(Ending(("host", (("user", "a\udcff"),)), "", GPU, 1), 0)
    assert runs.may_have(("host", (("user", "a\udcff"),)), "", 1)
    assert [each.subject for each in recent(runs)] == [("host", (("user", "a?"),))]


def test_past_the_limit_the_oldest_run_is_forgotten_but_never_counted_again(monkeypatch):
    monkeypatch.setattr(ended_runs, "_MOST", 2)
    runs = EndedRuns()
    for end, name in enumerate("abc"):
        runs.add(Ending(pod(name), "", GPU, end), end)
    runs.forget_old(3, 0)
    assert [each.subject for each in recent(runs)] == [pod("b"), pod("c")]
    assert runs.may_have(pod("a"), "", 0)
    assert not runs.may_have(pod("d"), "", 0.5)
