"""Slowdowns, and the throttled seconds."""

import pynvml
import pytest

from rigs.signals import found, reset, run, stage, start, stays


def throttled(scrape):
    samples = scrape.find("gpuwarden_device_throttled_seconds_total")
    return {each.labels["reason"]: each.value for each in samples}


def bend_counters(node, change):
    def bend(_, count, items):
        for item in items._obj[: count.value]:
            if item.fieldId in (74, 269, 270, 271):
                change(item)

    node.tap.bend("nvmlDeviceGetFieldValues", bend)


def refuse(item):
    item.nvmlReturn = pynvml.NVML_ERROR_NOT_SUPPORTED


def test_the_software_power_cap_is_counted_and_is_no_issue(node):
    start(node, "h100")
    stage(node, "0 power-cap")
    idle = dict.fromkeys(("hw_slowdown", "sw_thermal", "hw_thermal", "hw_power_brake"), 0)
    assert throttled(stays(node, 300)) == idle | {"power_cap": 300}


def test_the_drivers_counter_sees_what_falls_between_readings(node):
    start(node, "h100")
    for _ in range(12):
        stage(node, "0 hw-thermal")
        node.now += 4
        stage(node, "0 none")
        scrape = node.cycle(seconds=1)
    assert (throttled(scrape)["hw_thermal"], found(scrape)) == (48, ["0 thermal_slowdown inspect"])


def test_a_reset_takes_no_time_back(node):
    start(node, "h100")
    stage(node, "0 power-brake")
    run(node, 100)
    reset(node, 0)
    assert throttled(run(node, 20))["hw_power_brake"] == 125


def test_a_counter_that_leaps_invents_no_time(node):
    start(node, "h100")
    bend_counters(node, lambda item: setattr(item.value, "ullVal", 10**15))
    assert set(throttled(stays(node, 60)).values()) == {0}


def test_a_counter_that_stands_still_does_not_hide_the_brake(node):
    start(node, "h100", "0 power-brake")
    bend_counters(node, lambda item: setattr(item.value, "ullVal", 0))
    assert found(run(node, 60)) == ["0 power_brake inspect"]


@pytest.mark.parametrize(("interval", "seconds"), [("5s", 120), ("1m", None)])
def test_without_counters_only_close_readings_measure_time(node, interval, seconds):
    node.machine.create("h100")
    stage(node, "0 power-brake")
    node.start(interval=interval)
    bend_counters(node, refuse)
    node.cycle()
    scrape = run(node, 120)
    assert throttled(scrape).get("hw_power_brake") == seconds
    assert found(scrape) == ["0 power_brake inspect"]


def test_time_without_readings_is_not_guessed(node):
    start(node, "h100", "0 hw-slowdown")
    run(node, 20)
    node.tap.fail("nvmlDeviceGetCurrentClocksEventReasons", pynvml.NVML_ERROR_UNKNOWN)
    assert "hw_slowdown" not in throttled(run(node, 100))
    node.tap.hooks.clear()
    assert throttled(run(node, 15))["hw_slowdown"] == 30


def test_a_guest_has_no_throttled_seconds(node):
    assert throttled(start(node, "vgpu-fraction")) == {}


def test_the_drivers_thermal_slowdown_is_no_issue_on_a_laptop_that_idles(node):
    start(node, "rtx4090", "0 sw-thermal")
    stays(node, 120)
    node.machine.load("0", 0.5)
    assert found(run(node, 60)) == ["0 thermal_slowdown inspect"]
