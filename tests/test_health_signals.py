"""What all checks of readings promise: when an issue shows and ends, and what it outlasts."""

import pynvml
import pytest

from gpuwarden.sim.models import MODELS
from rigs.dcgm import DcgmNode
from rigs.health import healthy
from rigs.signals import HOUR, clear, found, messages, restart, run, stage, start, stays

ROWS = [
    ("h100", "fabric=not-started", "fabric_not_started reboot"),
    ("h100", "fabric=in-progress", "fabric_stuck reboot"),
    ("h100", "fabric=failed", "fabric_failed reboot"),
    ("h100", "fabric=unhealthy", "fabric_unhealthy reboot"),
    ("h100", "fabric=degraded", "fabric_degraded inspect"),
    ("h100", "nvlink-down", "nvlinks_down reset"),
    ("b200", "nvlink-errors", "nvlink_errors inspect"),
    ("h100", "power-brake", "power_brake inspect"),
    ("h100", "hw-thermal", "thermal_slowdown inspect"),
    ("h100", "sw-thermal", "thermal_slowdown inspect"),
    ("h100", "hw-slowdown", "hardware_slowdown inspect"),
    ("h100", "pcie-width=8", "pcie_narrow inspect"),
    ("h100", "pcie-replays", "pcie_replays inspect"),
    ("h100", "sram", "sram_threshold replace"),
    ("h100", "unrepairable", "memory_unrepairable replace"),
    ("t4", "retired-pages=63", "retired_pages replace"),
    ("h100", "remaps=512", "remapped_rows replace"),
    ("h100", "ecc-storm", "ecc_storm inspect"),
]
each_row = pytest.mark.parametrize(("model", "fault", "issue"), ROWS, ids=[e[1] for e in ROWS])


@each_row
def test_it_shows_within_a_minute_and_ends_by_itself(node, model, fault, issue):
    start(node, f"{model}*2")
    node.machine.load("0", 0.5)
    stage(node, f"0 {fault}")  # just after a reading, which is the slowest case
    scrape = run(node, 60)
    assert found(scrape) == [f"0 {issue}"]
    assert healthy(scrape) == [issue.endswith("inspect"), 1]
    assert clear(node) == [tuple(issue.split())]
    stage(node, "0 none")
    assert found(run(node, 65)) == []


@each_row
def test_it_outlasts_a_restart_and_missing_readings_unchanged(node, model, fault, issue):
    start(node, f"{model}*2", f"0 {fault}")
    (message,) = messages(run(node, 60))

    def is_unchanged(scrape):
        assert messages(scrape) == [message]

    restart(node)
    run(node, 65, each=is_unchanged)
    calls = ("FieldValues", "GpuFabricInfoV", "CurrentClocksEventReasons", "CurrPcieLinkWidth")
    for name in (*calls, "SramEccErrorStatus", "UnrepairableMemoryFlag_v1", "RetiredPages"):
        node.tap.fail(f"nvmlDeviceGet{name}", pynvml.NVML_ERROR_UNKNOWN)
    run(node, 65, each=is_unchanged)
    node.tap.hooks.clear()
    run(node, 65, each=is_unchanged)


@pytest.mark.parametrize(("interval", "seconds"), [("200ms", 50), ("1h", 2 * HOUR)])
def test_they_show_at_any_interval(node, interval, seconds):
    start(node, "b200", options={"interval": interval})
    faults = ("nvlink-down", "nvlink-errors", "power-brake", "pcie-width=4", "pcie-replays")
    stage(node, *(f"0 {each}" for each in (*faults, "ecc-storm", "sram", "fabric=unhealthy")))
    assert len(found(run(node, seconds))) == 8


def test_one_reading_that_is_passed_again_and_again_proves_nothing(node):
    faults = ("nvlink-down", "power-brake", "pcie-width=4", "fabric=unhealthy")
    start(node, "h100*2", *(f"0 {each}" for each in faults), options={"interval": "1h"})
    for _ in range(20):  # the worker reports only that the GPUs are alive
        node.now += 5
        for record in node.agent.cycle.gpu_table.records():
            record.answered = node.now
        node.agent.publish(node.agent.observe())
    assert (found(node.scrape()), healthy(node.scrape())) == ([], [1, 1])


@pytest.mark.parametrize(
    "fault",
    ["nvlink-down", "fabric=in-progress", "power-brake", "hw-slowdown", "pcie-width=8"],
)
def test_a_few_seconds_are_no_issue(node, fault):
    start(node, "h100*2")
    run(node, 10)
    stage(node, f"0 {fault}")
    stays(node, 15)
    stage(node, "0 none")
    stays(node, 60)


@pytest.mark.parametrize("driver", ["470.256.02", "535.183.01", "570.86.10", "580.95.05"])
def test_no_model_has_an_issue_by_itself(node, driver):
    node.machine.create(",".join(MODELS))
    node.machine.load_driver(driver)
    node.start(host_root=None, interval="15s")
    stays(node, 420)


def test_under_dcgm_the_checks_use_what_it_gives(node, monkeypatch):
    dcgm = DcgmNode(node, monkeypatch)
    dcgm.create("b200*2")
    dcgm.start()
    dcgm.after(2)
    faults = ("nvlink-down", "nvlink-errors", "power-brake", "pcie-width=4", "pcie-replays")
    stage(node, *(f"0 {each}" for each in (*faults, "ecc-storm", "sram", "fabric=failed")))
    scrape = dcgm.after(45)
    expected = {"nvlink_errors", "power_brake", "pcie_narrow", "pcie_replays", "ecc_storm"}
    assert {each.split()[1] for each in found(scrape)} == expected | {"sram_threshold"}
    assert not scrape.find("gpuwarden_nvlinks_up")
    # The driver's load is unknown there, so the fabric's time runs from the first reading.
    node.now += 260
    assert "0 fabric_failed reboot" in found(dcgm.after(160))
