"""A GB10's memory is the system's. It is served as that, and never as the GPU's own."""

import json
import re

import pytest

from gpuwarden.cli.top_devices import DeviceTable, device_rows, history_lines
from gpuwarden.model import status_words as words
from gpuwarden.sim.nvml.abi import fill
from rigs.agent import wait_for
from rigs.scheduled import plugin

GIB = 2**30
USED, TOTAL = (f"gpuwarden_device_unified_memory_{each}_bytes" for each in ("used", "total"))


@pytest.fixture
def spark(node):
    node.machine.create("gb10,t4")
    node.machine.load("0", 0.5, pid=10, memory=30 * GIB)
    node.start()
    return node


def of_frame_buffer(scrape):
    names = (e for e in scrape.names() if "_FB_" in e or e.startswith("gpuwarden_device_memory_"))
    return [name for name in names if scrape.find(name, gpu=0)]


def test_it_has_series_and_keys_of_its_own(spark):
    scrape = spark.cycle()
    assert (scrape.value(USED, gpu=0), scrape.value(TOTAL, gpu=0)) == (36 * GIB, 120 * GIB)
    assert (of_frame_buffer(scrape), scrape.find(TOTAL, gpu=1)) == ([], [])

    gb10, t4 = spark.agent.status(with_history=True).gpus
    assert (gb10.memory_used_bytes, gb10.memory_total_bytes) == (None, None)
    assert (gb10.unified_memory_used_bytes, t4.unified_memory_used_bytes) == (36 * GIB, None)
    assert gb10.history.unified_memory_used_bytes[-1] == 36 * GIB
    assert set(gb10.history.memory_used_bytes) == {None}
    assert t4.history.unified_memory_used_bytes is None
    assert (words.memory(gb10), words.memory_ratio(gb10)) == ("36.0/120 GiB unified", 0.3)
    assert not [key for key in gb10.unknown if "memory" in key]


def test_a_driver_that_reports_it_as_a_frame_buffer_is_not_believed(spark):
    def answer(_real, _handle, out):
        fill(out, total=120 * GIB, reserved=0, used=114 * GIB, free=6 * GIB)
        return 0

    spark.tap.hooks["nvmlDeviceGetMemoryInfo_v2"] = answer
    scrape = spark.cycle()
    assert scrape.value("gpuwarden_device_memory_total_bytes", gpu=1) == 120 * GIB
    assert (of_frame_buffer(scrape), scrape.value(USED, gpu=0)) == ([], 36 * GIB)


def test_with_huge_pages_only_those_count(spark):
    (spark.machine.folder / "proc/meminfo").write_text(
        "MemTotal: 125829120 kB\nMemAvailable: 9000000 kB\n"
        "HugePages_Total:   51200\nHugePages_Free:   40960\nHugepagesize:  2048 kB\n"
    )
    scrape = spark.cycle()
    assert (scrape.value(USED, gpu=0), scrape.value(TOTAL, gpu=0)) == (20 * GIB, 100 * GIB)


@pytest.mark.parametrize(
    "text",
    [
        None,
        b"\xff",
        b"MemTotal: 100 kB\nMemFree: 50 kB\n",
        b"MemTotal: 100 kB\nMemAvailable: 101 kB\n",
        b"MemTotal: 0 kB\nMemAvailable: 0 kB\n",
        b"MemTotal: 100 kB\nMemAvailable: 50 kB\nHugePages_Total: 5\n",
    ],
)
def test_without_a_usable_meminfo_it_is_absent_with_a_reason(spark, text):
    assert spark.cycle().find(USED)
    path = spark.machine.folder / "proc/meminfo"
    path.unlink() if text is None else path.write_bytes(text)
    scrape = spark.cycle()
    assert (scrape.find(USED), scrape.find(TOTAL), scrape.up(0)) == ([], [], 1)
    assert "/proc/meminfo" in spark.agent.status().gpus[0].unknown["memory_used_bytes"].cause


def test_a_lost_gpu_has_none(spark):
    assert spark.cycle().find(USED)
    spark.machine.fault("0", "lost")
    assert spark.cycle().find(USED) == []
    assert words.memory(spark.agent.status().gpus[0]) == words.UNKNOWN


def test_top_marks_it(spark):
    spark.cycle()
    rows = device_rows(spark.agent.status(with_history=True), with_slices=True)
    assert "36.0/120 unified" in DeviceTable(rows, 80).line(0, "").plain
    _, memory, _ = (each.plain for each in history_lines(rows[0], 80))
    assert memory.startswith("unified")
    assert memory.endswith("0-120 GiB")


def test_status_and_the_page_mark_it_and_it_is_no_pods_peak(repair_node, kubelet_pods):
    repair_node.machine.create("gb10")
    repair_node.machine.load("0", 0.5, memory=30 * GIB)
    kubelet_pods.give("pod", plugin(repair_node.gpu()["uuid"]))
    agent = repair_node.serve("--kubelet-socket", kubelet_pods.socket)
    agent.until(lambda scrape: scrape.value("gpuwarden_device_allocated_seconds_total"))

    def measured():
        records = json.loads(repair_node.run("usage", "--json").stdout)["records"]
        return [each for each in records if each["measured_gpu_seconds"]]

    assert "36.0/120 GiB unified" in agent.get("/")[2].decode()
    assert re.search(r"36\.0/120 GiB unified +pod ns/pod", repair_node.run("status").stdout)
    (record,) = wait_for(measured)
    assert (record["peak_memory_bytes"], record["gpu"]["memory_total_bytes"]) == (None, None)
