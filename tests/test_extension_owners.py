"""A made-up scheduler and a made-up output, added through the registry alone."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import pytest

from gpuwarden.agent import registry
from gpuwarden.agent.settings import load_settings
from gpuwarden.base.options import Option, path
from gpuwarden.integrations import Integration, Parts
from gpuwarden.model.addresses import parse_device_name
from gpuwarden.model.control import ResetRequest
from gpuwarden.model.diagnosis import Area, Finding, Level
from gpuwarden.model.field import Kind
from gpuwarden.model.output import Output
from gpuwarden.model.owners import Owner
from gpuwarden.model.snapshot import Family, SourceStatus
from gpuwarden.owners.inventory import Unmatched
from gpuwarden.owners.resolver import COMMON_REASONS, AllocationState, DeviceOwners, Resolver
from gpuwarden.owners.source import OwnerSource
from rigs.agent import wait_for


class BookingResolver(Resolver):
    source = "bookings"
    reasons: ClassVar = {**COMMON_REASONS, "illegible": "it names no device; book again"}

    def __init__(self, inventory, bookings, *, is_up):
        super().__init__(inventory, is_known=is_up)
        self._teams = {}
        for team, name in bookings.items():
            address = parse_device_name(name)
            found = inventory.find(address) if address else Unmatched("illegible")
            if isinstance(found, Unmatched):
                self.reject(f"{team}'s booking", found, 0)
            elif self.accept(f"{team}'s booking", found, 0):
                self._teams[found.key] = team

    def owners_of(self, device):
        if team := self._teams.get(device.key):
            return DeviceOwners([Owner(self.source, (("team", team),))], AllocationState.HELD)
        return DeviceOwners([], AllocationState.FREE if self.is_known else AllocationState.UNKNOWN)

    def families(self, node_name):
        series = [((("node_name", node_name),), len(self._teams))]
        return [Family("bookings_open", Kind.GAUGE, "Open bookings.", series)]


class Bookings(OwnerSource):
    name = "bookings"

    def __init__(self):
        self.bookings, self.problem, self.broken = {}, "", None

    def fail_in(self, method):
        if self.broken == method:
            raise RuntimeError(f"made up in {method}")

    async def confirm(self, moment, timeout):
        self.fail_in("confirm")

    async def refresh(self, timeout):
        self.fail_in("refresh")

    async def doubts(self, devices, snapshot):
        self.fail_in("doubts")
        return await super().doubts(devices, snapshot)

    def resolve(self, inventory, processes, earlier):
        self.fail_in("resolve")
        return BookingResolver(inventory, self.bookings, is_up=not self.problem)

    def statuses(self):
        return [SourceStatus(self.name, not self.problem, self.problem, None)]

    async def findings(self):
        return [Finding(Level.OK, Area.SOURCES, "the calendar is open")]


class Recorder(Output):
    def __init__(self, name):
        self.name, self.is_broken = name, False
        self.devices, self.families, self.xids, self.repairs = (), {}, [], []

    def devices_changed(self, devices):
        self.devices = devices

    def own_families(self):
        return [Family(f"{self.name}_xids", Kind.GAUGE, "Those reported.", [((), len(self.xids))])]

    def publish(self, snapshot, families):
        if self.is_broken:
            raise RuntimeError("made up")
        self.families = {each.name: list(each.series) for each in families}

    def report_xid(self, event):
        self.xids.append(event.code)

    def report_repair(self, reason, message, *, is_warning):
        self.repairs.append(reason)


@pytest.fixture
def lab(monkeypatch):
    @dataclass(frozen=True)
    class Lab(Integration):
        options = (Option("calendar", "FILE", None, path, "The bookings."),)
        source = Bookings()
        recorders = (Recorder("first"), Recorder("second"))

        calendar: Path | None

        @classmethod
        def configure(cls, values, environment):
            return cls(values["calendar"])

        def build(self, context):
            return Parts(owner_sources=[self.source], findings=[self.source.findings])

        def outputs(self, context):
            return self.recorders

    monkeypatch.setattr(registry, "INTEGRATIONS", [*registry.INTEGRATIONS, Lab])
    return Lab


def slice_of_gpu_0(node):
    return f"0.{node.gpu()['slices'][0]['gi']}"


def test_its_option_is_a_flag_a_variable_and_a_key(lab, tmp_path):
    (config := tmp_path / "agent.yaml").write_text("calendar: /key\n")
    given = [({"calendar": "/flag"}, {}), ({}, {"GPUWARDEN_CALENDAR": "/variable"})]
    found = [load_settings(*each) for each in (*given, ({"config": str(config)}, {}))]
    assert [each.integration(lab).calendar.name for each in found] == ["flag", "variable", "key"]


def test_its_owners_show_in_the_metrics_the_status_the_log_and_doctor(lab, fast_node):
    lab.source.bookings = {"vision": slice_of_gpu_0(fast_node), "audio": "the big one"}
    agent = fast_node.serve()
    scrape = agent.until(lambda scrape: scrape.find("gpuwarden_owner_info", source="bookings"))
    (owner,) = scrape.find("gpuwarden_owner_info", source="bookings")
    assert (owner.labels["team"], owner.labels["gpu"]) == ("vision", "0")
    assert sorted(each.value for each in scrape.find("gpuwarden_device_allocated")) == [0, 0, 1]
    unresolved = scrape.find("gpuwarden_unresolved_claims", source="bookings")
    assert {each.labels["reason"]: each.value for each in unresolved} == {
        "not_found": 0,
        "unconfirmed": 0,
        "illegible": 1,
    }
    assert [each.value for each in scrape.find("bookings_open")] == [1]
    assert [each.value for each in scrape.find("gpuwarden_source_up", source="bookings")] == [1]

    status = json.loads(fast_node.run("status", "--json").stdout)
    owners = [e["title"] for part in status["gpus"][0]["slices"] for e in part["owners"]]
    assert (owners, status["unresolved_claims"]) == (["bookings vision"], 1)
    assert "the owner of audio's booking is not shown: it names no device; book again" in agent.log
    findings = json.loads(fast_node.run("doctor", "--json").stdout)["findings"]
    remedies = {each["text"]: each["remedy"] for each in findings}
    assert (
        remedies["the owner of audio's booking is not shown (bookings, illegible)"] == "book again"
    )
    assert "the calendar is open" in remedies


def test_a_reset_waits_for_its_owner_and_then_for_its_doubt(lab, fast_node):
    source = lab.source
    source.bookings = {"vision": slice_of_gpu_0(fast_node)}
    fast_node.serve()
    request = fast_node.ask(ResetRequest(("0",)))
    request.until("bookings vision")
    source.problem = "the calendar is locked; unlock it"
    source.bookings = {}
    request.until("bookings cannot tell who holds it: the calendar is locked")
    assert fast_node.gpu()["resets"] == 0
    source.problem = ""
    assert request.reply().succeeded
    assert fast_node.gpu()["resets"] == 1


@pytest.mark.parametrize("method", ["confirm", "resolve", "refresh", "doubts"])
def test_a_source_that_raises_is_down_and_no_reset_goes_ahead(lab, fast_node, method):
    lab.source.broken = method
    agent = fast_node.serve()
    assert not fast_node.ask(ResetRequest(("0",), wait=0.2)).reply().succeeded
    scrape = agent.until(lambda scrape: not scrape.find("gpuwarden_device_fenced"))
    assert fast_node.gpu()["resets"] == 0
    up = {each.labels["source"]: each.value for each in scrape.find("gpuwarden_source_up")}
    assert (up["bookings"], up["nvml"], "cycle" in up) == (0, 1, False)
    assert scrape.find("DCGM_FI_DEV_POWER_USAGE")
    assert bool(scrape.find("gpuwarden_device_allocated")) == (method in ("refresh", "doubts"))
    assert agent.take_log().count(f"RuntimeError: made up in {method}") == 1


def test_an_expiry_that_has_passed_does_not_make_the_cycle_spin(lab, node, monkeypatch):
    node.machine.create("h100")
    node.start()
    for expires, is_used in ((node.now + 1, True), (node.now - 1, False)):
        monkeypatch.setattr(BookingResolver, "expires", expires)
        review_at = node.agent.publish(node.sample())
        assert (review_at > node.now, review_at == expires) == (True, is_used)


def test_an_output_gets_devices_metrics_xids_and_repairs(lab, fast_node):
    recorder = lab.recorders[0]
    fast_node.serve()
    wait_for(lambda: len(recorder.families.get("gpuwarden_device_up", ())) == 5)
    limits = {dict(labels)["gpu"] for labels, _ in recorder.families["DCGM_FI_DEV_POWER_USAGE"]}
    assert limits == {"0", "1"}
    fast_node.machine.fault("0", "xid=62")
    wait_for(lambda: [each.healthy for each in recorder.devices if not each.slice] == [False, True])
    assert fast_node.ask(ResetRequest(("0",))).reply().succeeded
    assert (recorder.xids, recorder.repairs) == ([62], ["GPUReset"])
    wait_for(lambda: recorder.families["first_xids"] == [((), 1)])


def test_an_output_that_raises_is_down_and_the_others_go_on(lab, fast_node):
    first, second = lab.recorders
    first.is_broken = True
    agent = fast_node.serve()
    scrape = agent.until(lambda scrape: scrape.find("gpuwarden_source_up", source="first"))
    assert [each.value for each in scrape.find("gpuwarden_source_up", source="first")] == [0]
    assert (first.families, bool(second.families["gpuwarden_device_up"])) == ({}, True)
    assert agent.take_log().count("RuntimeError: made up") == 1
