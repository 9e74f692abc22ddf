"""Owners over time: nobody gets a value that was another's."""

import tempfile
from pathlib import Path

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from rigs.scheduled import ScheduledNode, dra, owners, plugin, unresolved

ALLOCATED = "gpuwarden_device_allocated"
SECONDS = "gpuwarden_device_allocated_seconds_total"
WHOLE = 2
SLICE = "gpu-1-mig-1g10gb-19-0"


@pytest.fixture
def two(scheduled):
    """Pod "sliced" has a slice of GPU 0 through DRA, and "whole" has GPU 1 through a plugin."""
    scheduled.machine.create("h100*2")
    scheduled.add_slice(0, "1g.10gb", 0, load=0.9)
    scheduled.add_slice(0, "1g.10gb", 1)
    scheduled.machine.load("1", 0.8)
    scheduled.give("sliced", dra("claim", SLICE))
    scheduled.give("whole", plugin("nvidia0"))
    scheduled.start()
    scheduled.cycle(2)
    return scheduled


def test_without_a_scheduler_nothing_is_called_free(node):
    node.machine.create("t4")
    node.start()
    assert not [name for name in node.cycle().names() if "alloc" in name or "claims" in name]


@pytest.mark.parametrize("request_arrives", [True, False])
def test_a_new_owner_does_not_inherit_activity(two, request_arrives):
    if not request_arrives:
        two.readers[1].drop_baseline = lambda _: None
    two.now += 4
    two.machine.load("1", 0.1)
    two.pods["next"] = two.pods.pop("whole")
    two.poll()
    scrape = two.publish()
    assert (owners(scrape, gpu=1), scrape.value(ALLOCATED, gpu=1)) == ([], 1)
    scrape = two.cycle()
    assert owners(scrape, gpu=1) == [("next", "1", "")]
    assert (scrape.activity(gpu=1), scrape.profiling(gpu=1)) == (None, "warming")
    assert two.tap.calls.count("nvmlGpmMetricsGet") == (3 if request_arrives else 4)
    assert scrape.activity(gi=7) == 0.9
    assert two.cycle().activity(gpu=1) == 0.1


def test_a_slice_recreated_between_sample_and_listing_has_neither_owner(two):
    two.now += 5
    two.sample()
    two.machine.remove_slice("0", 0)
    two.add_slice(0, "1g.10gb", 0, load=0.2)
    del two.pods["sliced"]
    two.give("next", dra("other", SLICE))
    assert owners(two.publish(), gpu=0) == []
    two.poll()
    scrape = two.publish()
    assert (owners(scrape, gpu=0), unresolved(scrape)) == ([], {"unconfirmed": 1})
    scrape = two.cycle()
    assert (owners(scrape, gpu=0), scrape.activity(gi=7)) == ([("next", "0", "7")], None)
    assert two.cycle().activity(gi=7) == 0.2


def test_a_slice_that_is_younger_than_the_sample_is_no_alarm(two, caplog):
    two.add_slice(0, "3g.40gb", 4)
    two.give("new", dra("other", "gpu-1-mig-3g40gb-9-4"))
    two.poll()
    assert unresolved(two.publish()) == {"unconfirmed": 1}
    assert owners(two.cycle(), pod="new") == [("new", "0", "1")]
    assert "not shown" not in caplog.text


def test_an_outage_keeps_plugin_owners_for_a_minute_and_spares_the_hardware(two):
    before = {name for name in two.cycle().names() if name.startswith("DCGM")}
    two.kubelet_up = False
    assert owners(two.publish()) == [("whole", "1", "")]
    scrape = two.cycle(11)
    assert (owners(scrape), scrape.devices(ALLOCATED)) == ([("whole", "1", "")], {("1", None)})
    assert two.due == two.listing.asked + 60
    two.now = two.due
    scrape = two.publish()
    assert (owners(scrape), scrape.find(ALLOCATED), scrape.find(SECONDS)) == ([], [], [])
    assert {name for name in scrape.names() if name.startswith("DCGM")} == before
    two.kubelet_up = True
    scrape = two.cycle()
    assert (len(owners(scrape)), scrape.activity(gi=7), scrape.activity(gpu=1)) == (2, 0.9, 0.8)


def test_allocated_seconds_count_only_while_it_is_held(two):
    assert two.cycle(2).value(SECONDS, gpu=1) == pytest.approx(15, abs=0.01)
    del two.pods["whole"]
    scrape = two.cycle(3)
    assert scrape.value(SECONDS, gpu=1) == pytest.approx(15, abs=0.01)
    assert (scrape.value(ALLOCATED, gpu=1), scrape.value(SECONDS, gi=8)) == (0, 0)
    assert scrape.find(SECONDS, gpu=0, gi=None) == []


def test_a_lost_gpu_keeps_its_owner(two):
    two.machine.fault("1", "lost")
    assert owners(two.cycle(3), gpu=1) == [("whole", "1", "")]


def test_a_finished_pod_never_displaces_a_running_one(two):
    two.give("done", plugin("nvidia0"))
    assert ("whole", "1", "") in owners(two.cycle())
    two.watch("done", phase="Succeeded")
    assert owners(two.cycle(), gpu=1) == [("whole", "1", "")]


def test_a_broken_watch_says_nothing_about_a_newer_pod_of_the_same_name(two):
    two.watch("whole")
    two.watch("again", phase="Succeeded")
    two.api["pods_true_until"] = two.now
    two.give("again", plugin("nvidia1/gi8"))
    scrape = two.cycle()
    assert "pod_uid" in scrape.one("gpuwarden_owner_info", pod="whole").labels
    assert "pod_uid" not in scrape.one("gpuwarden_owner_info", pod="again").labels


def test_a_pod_replaced_under_its_name_counts_as_a_new_owner(two):
    two.watch("whole", uid="new", replaced_at=two.now)
    assert owners(two.publish(), gpu=1) == []
    scrape = two.cycle()
    assert (scrape.find("gpuwarden_owner_info", pod_uid="new") != [], scrape.activity(gpu=1)) == (
        True,
        None,
    )


class Story:
    """Devices are made, handed out, given back and destroyed.

    Places 0 and 1 are DRA slices of GPU 0, whose minor is 1. WHOLE is GPU 1, through a plugin.
    Each pod has a load and an amount of memory that no other has, and so is known by its values.
    """

    def __init__(self, node):
        self.node = node
        self.stage = dict.fromkeys(range(WHOLE + 1), 0)
        self.profile = {}
        self.holder = {}
        self.places = []

    def advance(self, place):
        node, stage = self.node, self.stage[place]
        if stage == 0 and place != WHOLE:
            special = place == 0 and len(self.places) % 3 == 0
            self.profile[place] = "1g10gb-me-20" if special else "1g10gb-19"
            node.add_slice(0, "1g.10gb+me" if special else "1g.10gb", place)
        elif stage == 1:
            self.places.append(place)
            number = self.holder[place] = len(self.places)
            name = f"gpu-1-mig-{self.profile.get(place)}-{place}"
            node.give(f"{number}", plugin("nvidia0") if place == WHOLE else dra(f"c{number}", name))
            node.machine.load("1" if place == WHOLE else f"0:{place}", number / 100, memory=number)
        elif stage == 2:
            del node.pods[f"{self.holder.pop(place)}"]
        elif stage == 3 and place != WHOLE:
            node.machine.remove_slice("0", place)
        self.stage[place] = (stage + 1) % 4

    def tracker(self, scrape):
        for pod, gpu, gi in owners(scrape):
            place, device = self.places[int(pod) - 1], {"gpu": gpu, "gi": gi or None}
            where = scrape.one("gpuwarden_device_info", **device).labels.get("placement_start")
            assert (gpu, where) == (("1", None) if place == WHOLE else ("0", str(place)))
            # A plugin's owner is kept while the kubelet is silent, right or not.
            if place != WHOLE or self.node.listing.asked >= self.node.seen.read_until:
                assert scrape.value("gpuwarden_device_memory_used_bytes", **device) == int(pod)
                assert scrape.activity(**device) in (None, pytest.approx(int(pod) / 100))


STEPS = st.one_of(
    st.sampled_from(["sample", "poll", "poll", "publish", "cycle", "outage"]),
    st.tuples(st.integers(0, WHOLE), st.integers(1, 4)),
)


@settings(max_examples=80, phases=[Phase.generate])
@given(st.lists(STEPS, min_size=15, max_size=40))
def test_no_order_of_events_gives_a_wrong_owner(steps):
    with tempfile.TemporaryDirectory() as folder:
        node = ScheduledNode(Path(folder))
        node.machine.create("h100*2")
        node.start(counters=node.counters("DCGM_FI_PROF_GR_ENGINE_ACTIVE"))
        story = Story(node)
        try:
            node.cycle()
            for step in steps:
                node.now += 0.3
                if step == "outage":
                    node.kubelet_up = False
                elif step == "poll":
                    node.kubelet_up = True
                    node.poll()
                elif isinstance(step, str):
                    getattr(node, step)()
                else:
                    for _ in range(step[1]):
                        story.advance(step[0])
                story.tracker(node.publish())
            node.kubelet_up = True
            scrape = node.cycle(2)
            story.tracker(scrape)
            assert {int(pod) for pod, _, _ in owners(scrape)} == set(story.holder.values())
            assert None not in [
                scrape.activity(gpu=gpu, gi=gi or None) for _, gpu, gi in owners(scrape)
            ]
        finally:
            node.stop()
