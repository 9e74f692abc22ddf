"""A made-up health check, added through the registry alone."""

from dataclasses import dataclass

import pytest
from msgspec.structs import replace

from gpuwarden.agent import registry
from gpuwarden.integrations import Integration, Parts
from gpuwarden.model.checks import Check
from gpuwarden.model.health import Action, Fault, Issue
from rigs.health import healthy, issues
from rigs.node import finish

# The agent does not read this field unless something asks for it.
WIDTH = "DCGM_FI_DEV_PCIE_LINK_WIDTH"
NARROW = Fault("narrow_link", Action.REPLACE, "The link is too narrow", "reseat GPU {index}")
UP = "gpuwarden_source_up"


class LinkWidthCheck(Check):
    fields = (WIDTH,)
    faults = (NARROW,)

    def __init__(self):
        # By GPU index: the lanes that it should have, and what replaces the check's result.
        self.wanted, self.instead = {}, {}

    def run(self, gpu, stored, now):
        if gpu.gpu.index in self.instead:
            return self.instead[gpu.gpu.index]()
        if (lanes := gpu.values.get(WIDTH)) is None:
            return None
        return [NARROW] if lanes < self.wanted.get(gpu.gpu.index, 0) else []


@pytest.fixture
def check(node, monkeypatch):
    check = LinkWidthCheck()

    @dataclass(frozen=True)
    class MadeUpIntegration(Integration):
        @classmethod
        def configure(cls, values, environment):
            return cls()

        def build(self, context):
            return Parts(checks=[check])

    monkeypatch.setattr(registry, "INTEGRATIONS", [*registry.INTEGRATIONS, MadeUpIntegration])
    node.machine.create("h100*2")
    return check


def meanings(node):
    return [[each.meaning for each in gpu.issues] for gpu in node.agent.status().gpus]


def restart(node):
    finish(node.agent.health.save())
    node.start()


def test_its_issue_shows_in_the_scrape_and_in_status_for_as_long_as_it_lasts(node, check):
    node.start()
    assert healthy(node.cycle()) == [1, 1]
    check.wanted[1] = 32
    scrape = node.cycle()
    assert (healthy(scrape), issues(scrape, gpu=1)) == ([1, 0], [("narrow_link", "replace")])
    assert scrape.find(WIDTH) == []
    assert meanings(node) == [[], ["The link is too narrow"]]
    assert node.agent.snapshot.devices[1].issues[0].remedy == "reseat GPU 1"
    check.wanted.clear()
    assert (healthy(node.cycle()), meanings(node)) == ([1, 1], [[], []])


def test_it_gets_its_field_when_only_slices_are_watched(node, check):
    node.add_slice(0, "3g.40gb", 0)
    check.wanted[0] = 32
    node.start(devices="i")
    assert healthy(node.cycle()) == [0]


def test_its_issue_keeps_its_own_words_while_it_cannot_tell_and_after_a_restart(node, check):
    check.instead[0] = lambda: [replace(NARROW, meaning="Only 4 lanes work")]
    check.wanted[1] = 32
    node.start()
    node.cycle()
    check.instead = dict.fromkeys((0, 1), lambda: None)
    restart(node)
    assert healthy(node.cycle()) == [0, 0]
    assert meanings(node) == [["Only 4 lanes work"], ["The link is too narrow"]]


@pytest.mark.parametrize(
    "bug", [lambda: 1 / 0, lambda: [replace(NARROW, reason="undeclared")], lambda: [None]]
)
def test_a_check_that_fails_makes_only_that_gpus_health_unknown(node, check, caplog, bug):
    node.add_slice(0, "3g.40gb", 0)
    node.start()
    check.instead[0] = bug
    scrape = node.cycle(3)
    assert (healthy(scrape, gpu=0), healthy(scrape, gpu=1)) == ([], [1])
    assert (scrape.up(1), scrape.value(UP, source="health_checks")) == (1, 0)
    assert len(scrape.find("DCGM_FI_DEV_GPU_TEMP")) == 2
    assert caplog.text.count("the health check LinkWidthCheck has failed") == 1
    check.instead.clear()
    scrape = node.cycle()
    assert (healthy(scrape), scrape.value(UP, source="health_checks")) == ([1, 1, 1], None)


def test_a_check_that_fails_hides_neither_its_earlier_issue_nor_those_of_others(node, check):
    check.wanted[0] = 32
    node.start()
    node.cycle()
    check.instead = dict.fromkeys((0, 1), lambda: 1 / 0)
    node.machine.fault("1", "remap-pending")
    scrape = node.cycle()
    assert healthy(scrape) == [0, 0]
    assert issues(scrape) == [("narrow_link", "replace"), ("row_remap_pending", "reset")]


@pytest.mark.parametrize(
    ("attribute", "value", "message"),
    [
        ("fields", ("DCGM_FI_MADE_UP",), "not in the catalogue"),
        ("faults", (replace(NARROW, reason="lost"),), "is taken"),
        ("faults", (replace(NARROW, reason="xid_1"),), "is taken"),
    ],
)
def test_a_wrong_declaration_is_refused_at_the_start(node, check, attribute, value, message):
    setattr(check, attribute, value)
    with pytest.raises(ValueError, match=message):
        node.start()


def test_an_issue_that_no_check_looks_for_lasts_until_it_is_cleared(node, check):
    node.start()
    node.cycle()
    uuid = node.machine.describe()["gpus"][0]["uuid"]
    for _ in range(2):
        node.agent.health.add_issue(uuid, Issue("made_up", Action.RESET, "A test failed", 1.0))
    restart(node)
    assert (healthy(node.cycle()), meanings(node)) == ([0, 1], [["A test failed"], []])
    finish(node.agent.health.clear(uuid))
    assert healthy(node.cycle()) == [1, 1]
