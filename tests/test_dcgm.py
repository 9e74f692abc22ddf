"""DCGM as a source, down to the C interface of its stand-in."""

import ctypes
import math
import time

import pytest

from gpuwarden.driver.worker.dcgm import abi, values
from gpuwarden.driver.worker.dcgm.engine import FieldValue
from gpuwarden.driver.worker.dcgm.reader import EntityReader
from gpuwarden.driver.worker.read_result import ReadResult
from gpuwarden.model import catalogue
from rigs.agent import open_files, run, wait_for
from rigs.health import issues

DRAM, BUSY = "DCGM_FI_PROF_DRAM_ACTIVE", "gpuwarden_device_busy_seconds_total"
ENGINE = ("--dcgm-engine", "/simulated.sock")


@pytest.fixture
def a100(machine):
    """GPU 0 is whole, and GPU 1 has a busy and an idle slice."""
    machine.create("a100*2,h100", dcgm=True)
    machine.load("0", 0.5, pid=4_000_001)
    machine.add_slice("1", "3g.20gb", 0)
    machine.add_slice("1", "1g.5gb", 6)
    machine.load("1:0", 0.9, pid=4_000_002, memory=2**30)
    machine.busy, machine.idle = (e["gi"] for e in machine.describe()["gpus"][1]["slices"])
    return machine


def profiled(agent, machine):
    def is_whole(scrape):
        found = (
            scrape.activity(gpu=0),
            *(scrape.activity(gi=e) for e in (machine.busy, machine.idle)),
        )
        return found == (0.5, 0.9, 0)

    return agent.until(is_whole)


def dropped(scrape, reason):
    return scrape.value("gpuwarden_source_dropped_values_total", source="dcgm", reason=reason)


def test_the_structs_have_the_documented_sizes_and_version_words():
    sizes = [ctypes.sizeof(each) for each in (abi.Pair, abi.Value, abi.Node, abi.MetricGroup)]
    assert sizes == [8, 4128, 164, 136]
    kinds = (abi.ConnectParams, abi.Hierarchy, abi.MetricGroups, abi.VersionInfo)
    assert [ctypes.sizeof(each) for each in kinds] == [16, 73480, 1376, 516]
    words = [abi.versioned(each).version for each in kinds]
    assert words == [0x02000010, 0x02011F08, 0x03000560, 0x02000204]
    assert (abi.Value.microseconds.offset, abi.Value.content.offset) == (24, 32)
    assert (abi.Node.instance_id.offset, abi.Node.slices.offset) == (148, 160)


@pytest.mark.parametrize(
    ("name", "status", "content", "value"),
    [
        ("DEV_GPU_TEMP", 0, 0x7FFFFFFFFFFFFFF2, None),
        ("DEV_PCIE_REPLAY_COUNTER", 0, 0x7FFFFFF0, None),
        ("DEV_GPU_TEMP", -16, 40, None),
        ("DEV_MEMORY_TEMP", 0, 0, None),
        ("DEV_SERIAL", 0, "<<<NOT_PERM>>>", None),
        ("PROF_SM_ACTIVE", 0, 2.0**47, None),
        ("PROF_SM_ACTIVE", 0, math.nan, None),
        ("PROF_SM_ACTIVE", 0, 1.5, None),
        ("PROF_SM_ACTIVE", 0, 1.01, 1),
        ("DEV_POWER_USAGE", 0, 300.5, 300.5),
        ("DEV_FB_USED_BYTES", 0, 3, 3 * 2**20),
        ("DEV_GPU_UTIL_RATIO", 0, 37, 0.37),
        ("PROF_PEERMEM_CACHE_MISS_RATIO", 0, 37, 0.37),
        ("DEV_PWR_SMOOTHING_PROFILE_TMP_FLOOR_RATIO", 0, 62.5, 0.625),
        ("DEV_PWR_SMOOTHING_PROFILE_RAMP_DOWN_HYST_SECONDS", 0, 1500, 1.5),
        ("DEV_GPU_ENERGY_JOULES_TOTAL", 0, 2**40, 2**40 // 1000),
    ],
)
def test_only_readings_become_values(name, status, content, value):
    field, findings = catalogue.FIELDS[f"DCGM_FI_{name}"], ReadResult()
    if (reading := values.reading_of(FieldValue(status, 0, content))) is not None:
        values.record(field, reading, findings)
    assert findings.values.get(field.name) == value


@pytest.mark.parametrize(
    ("second", "stuck"),
    [
        ({"dram": 0.5, "sm": 0}, {"dram"}),
        ({"dram": 0.5, "sm": 0.3}, {"dram"}),
        ({"dram": 0.5, "sm": 0.2}, set()),
        ({"dram": 0.5}, set()),
    ],
)
def test_a_value_is_stuck_only_beside_peers_that_are_not(second, stuck):
    detector = values.StuckDetector()
    detector.take({"dram": 0.5, "sm": 0.2, "full": 1})
    detector.take(second)
    assert detector.stuck.keys() == stuck
    detector.take({"dram": 0.6, "sm": 0})
    assert not detector.stuck


def test_a_sample_that_is_read_twice_is_not_stuck(monkeypatch):
    reader = EntityReader(1, 0.5, 0, {}, is_slice=False)
    fields = [catalogue.FIELDS[name] for name in (catalogue.ENGINE_ACTIVITY, DRAM)]

    def poll(now, *samples):
        monkeypatch.setattr(time, "monotonic", lambda: now)
        monkeypatch.setattr(time, "time", lambda: now)
        answers = {
            field.id: FieldValue(0, second * 10**6, value)
            for field, (second, value) in zip(fields, samples, strict=True)
        }
        return reader.read(fields, answers, ReadResult(), 0).values

    # The engine takes its next sample between the two fields of one poll.
    poll(101, (100, 0.5), (101, 0.31))
    assert list(poll(101.5, (101, 0.6), (101, 0.31)).values()) == [0.6, 0.31]
    assert reader.generation == 0
    assert list(poll(102.5, (102, 0.7), (102, 0.32)).values()) == [0.7, 0.32]
    assert list(poll(103.5, (103, 0.8), (103, 0.32)).values()) == [0.8]


def test_profiling_that_is_asked_for_late_warms_up(monkeypatch):
    reader, later = EntityReader(1, 0.5, 0, {}, is_slice=False), time.monotonic() + 1000
    monkeypatch.setattr(time, "monotonic", lambda: later)
    reader.read([], {}, ReadResult(), 0)
    assert reader.read([catalogue.FIELDS[DRAM]], {}, ReadResult(), 0).profiling == "warming"


def test_it_profiles_the_gpus_without_gpm_and_follows_the_layout(serve, a100, promtool):
    agent = serve()
    scrape = profiled(agent, a100)
    assert scrape.value("gpuwarden_source_info", source="dcgm", version="4.5.3") == 1
    assert (scrape.profiling(gpu=1, gi=a100.busy), scrape.activity(gpu=1, gi=None)) == (
        "active",
        None,
    )
    assert not [line for line in promtool(scrape.text) if line.startswith("gpuwarden_")]
    agent.until(lambda found: (found.value(BUSY, gi=a100.busy) or 0) > 0.5)

    # The newcomer takes the busy slice's entity id.
    a100.add_slice("1", "1g.5gb", 5)
    a100.load("1:5", 0.2, pid=4_000_003)
    seen = set()

    def has_all(scrape):
        seen.add(scrape.activity(gi=a100.busy))
        return sorted(e.value for e in scrape.find("DCGM_FI_PROF_GR_ENGINE_ACTIVE", gpu=1)) == [
            0,
            0.2,
            0.9,
        ]

    agent.until(has_all)
    assert seen <= {0.9, None}


def test_it_is_not_started_where_it_is_off_or_not_needed(serve, a100):
    for options in (("--dcgm", "off"), ("--devices", "g:2")):
        agent = serve(*options)
        scrape = agent.until(lambda found: found.activity(gpu=2) == 0)
        assert (scrape.source_up("dcgm"), len(agent.children())) == (None, 1)
        agent.stop()


def test_one_failing_watch_spoils_no_other(serve, a100):
    a100.fault("1:6", "gpm")
    scrape = serve().until(lambda found: found.activity(gi=a100.busy) and found.activity(gpu=0))
    assert (scrape.profiling(gi=a100.idle), scrape.activity(gi=a100.idle)) == ("failing", None)


@pytest.mark.parametrize("mode", ["stop", "freeze", "stall"])
def test_an_engine_in_trouble_costs_only_its_own_values(serve, a100, mode):
    agent = serve(*ENGINE)
    profiled(agent, a100)
    a100.set_dcgm(mode)
    scrape = agent.until(
        lambda found: found.activity(gi=a100.busy) is found.activity(gpu=0) is None
    )
    assert (scrape.source_up("dcgm"), scrape.activity(gpu=2), scrape.up(1)) == (
        mode == "stall",
        0,
        1,
    )
    assert (scrape.value(BUSY, gi=a100.busy), dropped(scrape, "stale") > 0) == (
        None,
        mode == "stall",
    )
    a100.set_dcgm("restart")
    profiled(agent, a100)


def test_a_ghost_is_dropped_counted_and_driven_out_by_a_new_watch(serve, a100):
    agent = serve()
    profiled(agent, a100)
    a100.fault("1:6", "ghost")
    seen = []
    agent.until(lambda found: seen.append(found) or dropped(found, "ghost"))

    def has_both(scrape):
        # The new watch costs both slices a window, and one may be back a poll before the other.
        seen.append(scrape)
        return None not in (scrape.activity(gi=a100.idle), scrape.activity(gi=a100.busy))

    last = agent.until(has_both)
    assert {each.activity(gi=a100.idle) for each in seen} <= {0, None}
    assert {each.activity(gi=a100.busy) for each in seen} <= {0.9, None}
    assert (last.value(BUSY, gi=a100.idle), last.activity(gi=a100.busy)) == (0, 0.9)


@pytest.mark.parametrize("options", [(), ("--dcgm-only", *ENGINE)])
def test_a_stuck_value_is_dropped_until_it_changes(serve, a100, options):
    a100.fault("1:0", "stuck")
    agent = serve(*options)
    agent.until(lambda found: (dropped(found, "stuck") or 0) > 2)
    assert profiled(agent, a100).value(DRAM, gi=a100.busy) is None
    a100.fault("1:0", "none")
    agent.until(lambda found: found.value(DRAM, gi=a100.busy) == 0.54)


def test_the_embedded_engine_is_released_for_a_reset(repair_node):
    repair_node.machine.create("a100", dcgm=True)
    repair_node.machine.add_slice("0", "3g.20gb", 4)
    agent = repair_node.serve()
    agent.until(lambda found: found.activity(gpu=0) == 0)
    done = repair_node.run("reset", 0, "--yes")
    assert (done.returncode, repair_node.gpu()["resets"]) == (0, 1), done.stderr
    agent.until(lambda found: found.activity(gpu=0) == 0)


def test_with_a_remote_engine_everything_comes_from_it(exporter, a100, tmp_path):
    a100.set_dcgm("run", version="2.4.1")  # it refuses the newer fields too
    a100.fault("2", "lost")
    agent = exporter("-r", "engine.example:5555")
    scrape = profiled(agent, a100)
    power = scrape.one("DCGM_FI_DEV_POWER_USAGE", gi=a100.busy).labels
    assert (power["Hostname"], power["GPU_I_PROFILE"]) == ("engine.example", "3g.20gb")
    assert scrape.value("gpuwarden_device_memory_used_bytes", gi=a100.busy) == 2**30
    assert (scrape.value("DCGM_FI_DEV_XID_ERRORS", gpu=0), scrape.up(2)) == (0, 0)
    assert {e.labels["source"] for e in scrape.find("gpuwarden_source_up")} == {"dcgm"}
    files = open_files(agent.children()[0])
    assert not [each for each in files if each.name.startswith("nvidia")]
    wait_for(lambda: "2.4.5 or later" in agent.log)

    a100.fault("0", "xid=48")
    scrape = agent.until(lambda found: issues(found, gpu=0))
    assert (issues(scrape, gpu=0), scrape.value("DCGM_FI_DEV_XID_ERRORS", gpu=0)) == (
        [("xid_48", "reset")],
        48,
    )
    a100.fault("1:0", "xid=31")
    scrape = agent.until(lambda found: found.value("DCGM_FI_DEV_XID_ERRORS", gi=a100.busy) == 31)
    assert scrape.value("gpuwarden_xid_errors_total", gi=a100.busy, xid=31) == 1
    assert scrape.value("DCGM_FI_DEV_XID_ERRORS", gi=a100.idle) == 0
    refusal = run("reset", 0, "--yes", "--state-dir", tmp_path / "state")
    assert "reads only DCGM" in refusal.stderr
    a100.fault("1", "lost")
    assert agent.until(lambda found: found.up(1) == 0).up(0) == 1
    a100.set_dcgm("stop")
    agent.until(
        lambda found: not found.find("DCGM_FI_DEV_POWER_USAGE") and found.source_up("dcgm") == 0
    )


def test_alone_an_xid_between_two_workers_is_counted_once(serve, machine):
    machine.create("h100", dcgm=True)
    agent = serve("--dcgm-only", *ENGINE)

    def gpu_is_up(state):
        return lambda found: found.value("gpuwarden_device_up", gpu=0) == state

    agent.until(gpu_is_up(1))
    for logs_xid in (True, False):
        machine.set_dcgm("stop")
        agent.until(gpu_is_up(0))
        if logs_xid:
            bus = machine.describe()["gpus"][0]["pci_bus_id"][4:-2].lower()
            line = f"4,1,{round(time.monotonic() * 1e6)},-;NVRM: Xid (PCI:{bus}): 79, pid=1\n"
            (machine.folder / "kmsg").write_text(line)
        machine.set_dcgm("run")
        scrape = agent.until(
            lambda found: gpu_is_up(1)(found) and found.value("DCGM_FI_DEV_XID_ERRORS", gpu=0) == 79
        )
        assert scrape.value("gpuwarden_xid_errors_total", xid=79) == 1
        assert issues(scrape, gpu=0) == [("xid_79", "reboot")]


def test_alone_a_new_slice_inherits_nothing_from_the_cache(serve, a100):
    agent = serve("--dcgm-only", *ENGINE)
    profiled(agent, a100)
    a100.set_dcgm("stall")
    a100.remove_slice("1", 0)
    a100.add_slice("1", "2g.10gb", 0)
    a100.add_slice("2", "3g.40gb", 0)
    scrape = agent.until(lambda found: found.find("gpuwarden_device_info", profile="2g.10gb"))
    gi = scrape.one("gpuwarden_device_info", profile="2g.10gb").labels["GPU_I_ID"]
    assert not [name for name in scrape.names(gpu=1, gi=gi) if "PROF" in name or "FB_" in name]
    a100.set_dcgm("run")
    scrape = agent.until(
        lambda s: (
            s.activity(gpu=1, gi=gi) == 0 and s.find("gpuwarden_device_info", profile="3g.40gb")
        )
    )
    assert scrape.value(BUSY, gpu=1, gi=gi) == 0
    assert scrape.value("gpuwarden_device_share_ratio", gpu=2) == pytest.approx(3 / 7, abs=1e-5)


def test_a_node_full_of_slices_fits_into_dcgms_groups(serve, machine):
    machine.create("a100*8", dcgm=True)
    for gpu in range(8):
        for start in range(7):
            machine.add_slice(str(gpu), "1g.5gb", start)
    agent = serve("--dcgm-only", *ENGINE, "--interval", "1s")
    scrape = agent.until(lambda found: len(found.find("DCGM_FI_PROF_GR_ENGINE_ACTIVE")) == 56)
    assert len(scrape.find("DCGM_FI_DEV_POWER_USAGE")) == 8
