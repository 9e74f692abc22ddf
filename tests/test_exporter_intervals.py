"""Fields with intervals of their own, several entries under metrics, and -s and -p."""

import json
import time

import pynvml
import pytest
from msgspec.structs import replace

from gpuwarden.base.errors import InputError
from gpuwarden.dcgm_exporter.flags import parse_flags
from gpuwarden.dcgm_exporter.source import ExporterSource
from gpuwarden.integrations.grace import GraceIntegration
from gpuwarden.integrations.nvswitch import SwitchIntegration
from gpuwarden.model.entities import parse_entity_selector
from rigs import node as node_rig
from rigs.dcgm import DcgmNode

DEV = "DCGM_FI_DEV_"
HEAT, CLOCK, MEMORY_HEAT = DEV + "GPU_TEMP", DEV + "VIDEO_CLOCK", DEV + "MEMORY_TEMP"
STATE, RATE = DEV + "NVLINK_GET_STATE", DEV + "NVLINK_BANDWIDTH_TOTAL"
HEALTH = "DCGM_EXP_GPU_HEALTH_STATUS"


def fields(*names):
    return [{"name": each, "prometheus_type": "gauge"} for each in names]


@pytest.fixture
def read(tmp_path):
    def settings_of(content, *words):
        if isinstance(content, list):
            content = {"version": 2, "metrics": content}
        (tmp_path / "config.yaml").write_text(json.dumps(content))
        flags = parse_flags(["--config-file", str(tmp_path / "config.yaml"), *words], {})
        return ExporterSource(flags, {}).first

    return settings_of


@pytest.fixture
def start(node, read, monkeypatch):
    """Run the in-process node with the counters and the interval of these entries."""

    def begin(*entries):
        theirs, real = read(list(entries)), node_rig.load_settings
        changed = {key: getattr(theirs, key) for key in ("counters", "hardware", "interval")}
        monkeypatch.setattr(node_rig, "load_settings", lambda *a: replace(real(*a), **changed))
        monkeypatch.setattr(time, "time", lambda: 1_700_000_000 + node.now)
        node.machine.create("h100")
        node.start()

    return begin


def periods(settings):
    return {each.name: each.period or settings.interval for each in settings.counters}


def test_watch_groups_may_be_slower_or_faster_and_the_shortest_wins(read):
    groups = [
        {"name": "slow", "interval": "5m", "fields": [DEV + "*_TEMP"]},
        {"name": "fast", "interval": "2s", "fields": [HEAT]},
    ]
    content = {"version": 1, "metrics": {"fields": fields(HEAT, MEMORY_HEAT, CLOCK)}}
    found = read(content | {"collection": {"interval": "20s", "watchGroups": groups}})
    assert (found.interval, found.warnings) == (2, ())
    assert periods(found) == {HEAT: 2, MEMORY_HEAT: 300, CLOCK: 20}


def test_each_entry_has_its_own_fields_interval_and_overrides(read, tmp_path):
    (tmp_path / "more.csv").write_text(f"{CLOCK}, gauge\n{MEMORY_HEAT}, gauge\n{STATE}, gauge")
    entries = [
        {"name": "a", "fields": fields(HEAT, CLOCK), "every": "10s"},
        {"file": "more.csv", "every": "1m", "overrides": [{"match": ["/.*TEMP/"], "every": "2h"}]},
    ]
    found = read(entries)
    assert periods(found) == {HEAT: 10, CLOCK: 10, MEMORY_HEAT: 3600, STATE: 60}
    assert "metrics[1].overrides[0].every is out of range" in found.warnings[0]
    assert periods(read(entries, "-c", "3000")) == {HEAT: 3, CLOCK: 3, MEMORY_HEAT: 3600, STATE: 3}
    only_more = read(entries, "-f", str(tmp_path / "more.csv"))
    assert periods(only_more) == {CLOCK: 10, MEMORY_HEAT: 3600, STATE: 10}


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        (
            [{"entities": {"gpu": {"gpus": [0]}}}, {"entities": {"gpu": {"gpus": [1]}}}],
            r"metrics\[1\].entities.gpu differs from metrics\[0\].entities.gpu",
        ),
        (
            [{"fields": fields(HEAT)}, {"fields": [{"name": HEAT, "prometheus_type": "label"}]}],
            "types",
        ),
        ([{"every": "1s"}] * 17, "over 16 entries"),
        ([{"overrides": [{"match": ["a"], "every": "1s"}] * 101}], "over 100 groups"),
        ([{"overrides": [{"match": ["a*"] * 9000, "every": "1s"}]}], "over 16 KiB"),
        ([{"overrides": [{"match": ["/(/"], "every": "1s"}]}], "correct it"),
        ([{"overrides": [{"match": ["a"], "every": "5"}]}], r"overrides\[0\].every: .*no unit"),
        ([{"entities": {"cpu": {"indices": "none", "cores": "none"}}}], "give indices or cores"),
        ([{"entities": {"switch": {"links": ["x"]}}}], "entities.switch"),
        ({"version": 1, "collection": {"watchGroups": [{"name": "a"}]}}, "lacks its fields"),
    ],
    ids=range(10),
)
def test_refusals(read, entries, cause):
    with pytest.raises(InputError, match=cause):
        read(entries)


def test_the_flags_and_keys_choose_switches_and_cpus(read):
    def chosen(found):
        return [found.integration(e).selector for e in (SwitchIntegration, GraceIntegration)]

    entries = [
        {"fields": fields(DEV + "CPU_UTIL_TOTAL"), "entities": {"cpu": {"cores": [2, 3]}}},
        {"fields": fields(HEAT), "entities": {"switch": {"indices": [1], "links": "none"}}},
    ]
    assert chosen(read(entries)) == list(map(parse_entity_selector, ("g:1", "g+i:2,3")))
    found = read(entries, "-s", "i", "-p", "g:0")
    assert chosen(found) == list(map(parse_entity_selector, ("i", "g:0")))
    assert (list(periods(found)), found.warnings) == ([DEV + "CPU_UTIL_TOTAL", HEAT], ())


@pytest.mark.parametrize(("every", "cycles"), [("10s", 5), ("11s", 5), ("3s", 1)])
def test_a_slow_field_is_read_just_before_it_would_outlive_its_interval(node, start, every, cycles):
    start(
        {"fields": fields(HEAT), "every": "2s"},
        {"fields": fields(CLOCK, MEMORY_HEAT, STATE), "every": every},
    )
    first = node.cycle()
    node.machine.load("0", 1)
    node.machine.fault("0", "nvlink-down=1")
    for cycle in range(1, cycles + 1):
        scrape = node.cycle()
        assert scrape.value(HEAT) != first.value(HEAT)
        has_changed = [scrape.value(e) != first.value(e) for e in (CLOCK, MEMORY_HEAT)]
        assert [*has_changed, scrape.value(STATE, nvlink=17) == 0] == [cycle == cycles] * 3


def test_a_slow_field_goes_with_its_gpu_and_comes_back_fresh(node, start):
    start({"every": "1s", "fields": fields(HEAT)}, {"every": "1h", "fields": fields(CLOCK, STATE)})
    idle = node.cycle().value(CLOCK)
    node.machine.fault("0", "lost")
    assert not {CLOCK, STATE} & node.cycle().names()
    node.machine.fault("0", "none")
    node.machine.load("0", 1)
    assert node.cycle().value(CLOCK) > idle


def test_a_slow_field_that_fails_when_it_is_due_is_absent(node, start):
    start({"every": "1s", "fields": fields(HEAT)}, {"every": "3s", "fields": fields(CLOCK)})
    node.cycle()
    node.tap.fail("nvmlDeviceGetClockInfo", 999)
    assert [CLOCK in node.cycle().names() for _ in range(3)] == [True, True, False]


def test_rates_and_what_the_checks_need_do_not_slow_down(node, start):
    slow = fields(RATE, DEV + "ROW_REMAP_FAILURE", DEV + "GPU_UTIL")
    start({"every": "1s", "fields": fields(HEAT)}, {"every": "1h", "fields": slow})
    node.cycle()
    node.machine.load("0", 0.5)
    node.machine.fault("0", "remap-failed")
    scrape = node.cycle()
    assert [scrape.value(each["name"]) for each in slow] == [13500, 1, 50]


def test_a_slow_health_status_does_not_pass_while_its_fault_lasts(node, start):
    start({"every": "10s", "fields": fields(HEAT)}, {"every": "5m", "fields": fields(HEALTH)})

    def with_more_replays(_handle, _count, values):
        for item in values._obj:
            if item.fieldId == pynvml.NVML_FI_DEV_NVLINK_REPLAY_ERROR_COUNT_TOTAL:
                item.value.ullVal = int(node.now)

    node.tap.bend("nvmlDeviceGetFieldValues", with_more_replays)
    node.cycle(31)
    assert {node.cycle().value(HEALTH, health_watch="NVLINK") for _ in range(12)} == {20}


def test_a_health_status_rests_on_no_counter_that_has_long_been_absent(node, start):
    start({"every": "10s", "fields": fields(HEALTH)})
    node.machine.load("0", 1)
    node.machine.fault("0", "power-cap")
    node.cycle(2)
    node.tap.fail("nvmlDeviceGetFieldValues", 999)
    node.machine.fault("0", "none")
    assert [node.cycle(n).value(HEALTH, health_watch="POWER") for n in (1, 7)] == [10, 0]


def test_dcgm_samples_a_slow_field_at_its_interval(node, start, monkeypatch):
    dcgm = DcgmNode(node, monkeypatch)
    start({"every": "1s", "fields": fields(HEAT)}, {"every": "8s", "fields": fields(CLOCK)})
    dcgm.create("h100")
    dcgm.start()
    dcgm.run(1)
    node.machine.load("0", 1)
    assert [each.value(CLOCK) for each in dcgm.run(8)] == [765] * 14 + [1545] * 2
    node.machine.set_dcgm("stall", "4.6.0")
    assert CLOCK not in dcgm.after(5).names()
