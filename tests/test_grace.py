"""Grace CPUs and their cores, from a host's files."""

import os
import subprocess
import sys

import pytest

from gpuwarden.integrations.grace import files, source
from gpuwarden.integrations.grace.fields import BY_SPELLING
from rigs.agent import TIMEOUT, environment, run
from rigs.entities import GraceHost, findings, start_feed
from rigs.node import finish

DEV = "DCGM_FI_DEV_"
BUSY, TEMP, POWER, CLOCK = (
    f"{DEV}CPU_{each}"
    for each in ("UTIL_TOTAL", "TEMP_CURRENT", "POWER_UTIL_CURRENT", "CLOCK_CURRENT")
)
EVERY_ROW = [f"{each.names[0]}, {each.kind}" for each in dict.fromkeys(BY_SPELLING.values())]
CPU_METER = "sys/class/hwmon/hwmon2/device/power1_average"


class GraceNode(GraceHost):
    def __init__(self, node):
        super().__init__(node.host_root)
        self.node = node
        node.machine.create("h100")

    def start(self, *rows, **options):
        self.node.start(counters=self.node.counters("DCGM_FI_DEV_GPU_TEMP", *rows), **options)
        self.feed = start_feed(self.node, "cpu")
        return self.read()

    def read(self, *ticks, **by_core):
        self.spend(*ticks, **by_core)
        self.feed.take(finish(self.feed.source.read()))
        return self.node.cycle()


@pytest.fixture
def grace(node):
    return GraceNode(node)


def values(scrape, **labels):
    return {each.name.removeprefix(DEV): each.value for each in scrape.find(**labels)}


def test_each_field_has_dcgms_unit_and_dcgm_exporters_labels(grace):
    assert not grace.start(*EVERY_ROW).find(BUSY)  # it needs two readings
    # The last two columns, the guests' times, are part of the first two.
    scrape = grace.read(0, 0, 0, 100, core4=(40, 5, 10, 25, 8, 2, 6, 4, 30, 5))
    shares = {"TOTAL": 0.75, "USER": 0.4, "NICE": 0.05, "SYS": 0.1, "IRQ": 0.02}
    assert values(scrape, cpucore=4) == {
        **{f"CPU_UTIL_{name}": share for name, share in shares.items()},
        "CPU_CLOCK_CURRENT": 3_100_004,
        "CPU_CLOCK_HERTZ": 3_100_004_000,
    }
    assert values(scrape, cpu=1, cpucore=None) == {
        **{f"CPU_UTIL_{name}": round(share / 3, 6) for name, share in shares.items()},
        "CPU_TEMP_CURRENT": 44.9,
        "CPU_TEMP_WARNING": 95,
        "CPU_TEMP_CRITICAL": 104.5,
        "CPU_POWER_UTIL_CURRENT": 71.5,
        "CPU_POWER_LIMIT": 250,
        "SYSIO_POWER_UTIL_CURRENT": 3.5,
        "MODULE_POWER_UTIL_CURRENT": 411.5,
    }
    host = {"node_name": "node", "Hostname": "node"}
    made = {f"{DEV}CPU_VENDOR": "Nvidia", f"{DEV}CPU_MODEL": "Grace"}
    assert scrape.one(TEMP, cpu=0).labels == {"cpu": "0"} | host | made
    assert scrape.one(CLOCK, cpucore=4).labels == {"cpucore": "4", "cpu": "1"} | host
    assert (len(scrape.find(BUSY)), scrape.value("gpuwarden_source_up", source="cpu")) == (8, 1)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "power1_average cannot be read"),
        *((each, "no possible value") for each in ("0", "", "N/A", "4294967295000", "7" * 5000)),
    ],
    ids=lambda each: str(each)[:14],
)
def test_a_missing_or_impossible_reading_is_absent_and_explained(grace, content, cause):
    (grace.root / CPU_METER).unlink() if content is None else grace.write(CPU_METER, content)
    scrape = grace.start(POWER)
    assert [each.labels["cpu"] for each in scrape.find(POWER)] == ["1"]
    assert cause in findings(grace.node)


def test_a_reload_leaves_no_gap_in_the_utilisation_and_no_window_spans_a_pause(grace):
    busy, heat = (BY_SPELLING[each].id for each in (BUSY, TEMP))
    grace.start(BUSY)
    grace.feed.source.choose({busy: 5, heat: 5})
    assert grace.read(25, 0, 0, 75).value(BUSY, cpucore=0) == 0.25
    grace.feed.source.choose({heat: 5})
    grace.feed.source.choose({busy: 5})
    assert not grace.read(25, 0, 0, 75).find(BUSY)


def test_a_sensor_that_appears_later_is_found(grace):
    name = grace.root / "sys/class/hwmon/hwmon2/device/power1_oem_info"
    name.unlink()
    assert grace.start(POWER).value(POWER, cpu=0) is None
    assert "CPU 0 (the kernel lists no such sensor)" in findings(grace.node)
    name.write_text("CPU Power Socket 0\n")
    assert grace.read().value(POWER, cpu=0) == 70.5


def test_no_sensor_is_guessed_for_a_cpu_whose_socket_is_unknown(grace):
    for core in range(3):
        grace.write(f"sys/devices/system/cpu/cpu{core}/topology/physical_package_id", -1)
    assert not grace.start(TEMP).find(TEMP)
    assert "does not tell the CPU's socket" in findings(grace.node)


def test_a_cpu_never_gets_the_sensors_of_one_that_is_offline(grace):
    grace.write("sys/devices/system/node/has_cpu", "1")
    scrape = grace.start(TEMP, CLOCK)
    assert (scrape.find(TEMP), len(scrape.find(CLOCK, cpu=1))) == ([], 3)


def test_a_core_that_is_offline_or_runs_backwards_counts_for_nothing(grace):
    grace.start(BUSY)
    del grace.ticks[0]
    scrape = grace.read(50, 0, 0, 50, core1=(-5, 0, 0, 100), core3=(10, 0, 0, 95, -5))
    assert (scrape.find(BUSY, cpucore=0), scrape.find(BUSY, cpucore=1)) == ([], [])
    assert scrape.value(BUSY, cpu=0, cpucore=None) == 0.5
    # The kernel has only moved some time from iowait to idle.
    assert scrape.value(BUSY, cpucore=3) == 0.1


def test_a_read_that_hangs_costs_only_its_own_kind_of_field(grace, monkeypatch):
    assert grace.start(POWER, TEMP).find(POWER)
    monkeypatch.setattr(grace.feed.source._ios[-1], "_timeout", 0.05)
    (meter := grace.root / CPU_METER).unlink()
    os.mkfifo(meter)
    try:
        scrape = grace.read()
    finally:
        meter.write_text("1\n")  # ends the thread
    assert (scrape.find(POWER), len(scrape.find(TEMP)), scrape.up(0)) == ([], 2, 1)
    assert "hangs" in findings(grace.node)


def test_values_expire_if_their_source_stops(grace):
    assert grace.start(TEMP).find(TEMP)
    scrape = grace.node.cycle(seconds=2 * source.READ_TIMEOUT + 2)
    assert (scrape.find(TEMP), scrape.value("gpuwarden_source_up", source="cpu")) == ([], 0)


@pytest.mark.parametrize(
    ("selector", "chosen"),
    [
        ("g", {("0", None), ("1", None)}),
        ("i:2-3", {("0", "2"), ("1", "3")}),
        ("g:1+i:2-3", {("1", None), ("1", "3")}),
    ],
)
def test_the_selector_chooses_cpus_and_cores(grace, selector, chosen):
    grace.start(BUSY, cpu_devices=selector)
    found = grace.read(10, 0, 0, 90).find(BUSY)
    assert {(each.labels["cpu"], each.labels.get("cpucore")) for each in found} == chosen


def test_another_makers_cpu_is_not_served_and_pages_nobody(grace):
    grace.write("sys/devices/soc0/soc_id", "jep106:0a16:0001")
    scrape = grace.start(TEMP)
    assert (scrape.find(TEMP), scrape.find("gpuwarden_source_up", source="cpu")) == ([], [])
    assert "note: no CPU field has a value: this node has no NVIDIA CPU" in findings(grace.node)


@pytest.mark.parametrize("text", ["0-4096", "3-1", "0,0", "1,,2", "x", "0-99999999999"])
def test_a_bad_list_of_cores_takes_the_source_down(grace, text):
    with pytest.raises(ValueError, match="below 4096"):
        files.parse_list(text)
    grace.write("sys/devices/system/node/node0/cpulist", text)
    assert grace.start(TEMP).value("gpuwarden_source_up", source="cpu") == 0


def test_the_command_serves_the_cpus_that_its_option_asks_for(serve, machine):
    machine.create("h100")
    host = GraceHost(machine.folder)
    agent = serve("--cpu-devices", "g")

    def is_measured(scrape):
        host.spend(25, 0, 0, 75)
        return scrape.find(BUSY)

    scrape = agent.until(is_measured)
    assert [scrape.value(each, cpu=0) for each in (BUSY, TEMP, POWER)] == [0.25, 43.9, 70.5]


def test_nothing_is_loaded_unless_it_is_asked_for(machine, tmp_path):
    machine.create("h100", dcgm=True)
    program = """
import os, sys
from gpuwarden.agent import core, settings
core.Agent(settings.load_settings({}, os.environ)).cycle.entities.keep_reading()
print([e for e in sys.modules if any(w in e for w in (".grace.", ".nvswitch.", "entity_feed"))])
"""
    variables = environment(GPUWARDEN_SIM=machine.folder, GPUWARDEN_STATE_DIR=tmp_path)
    command = [sys.executable, "-c", program]
    assert subprocess.check_output(command, env=variables, timeout=TIMEOUT) == b"[]\n"


def test_a_host_label_gives_way_to_the_hardwares_label_of_that_name(grace):
    scrape = grace.start(*EVERY_ROW, host_labels="cpu,host")
    assert scrape.one(CLOCK, cpucore=4).labels == {"cpucore": "4", "cpu": "1", "host": "node"}
    assert scrape.one("DCGM_FI_DEV_GPU_TEMP").labels["cpu"] == "node"


def test_status_does_not_blame_the_rights_for_a_cpu_of_another_maker(serve, machine, tmp_path):
    machine.create("h100")
    agent = serve("--cpu-devices", "f", "--state-dir", tmp_path / "own")
    agent.until(lambda scrape: scrape.up(0) and "no NVIDIA CPU" in agent.log)
    done = run("status", "--state-dir", tmp_path / "own", GPUWARDEN_SIM=machine.folder)
    assert "cpu not available" in " ".join(done.stdout.split())
