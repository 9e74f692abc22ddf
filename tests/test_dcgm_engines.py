"""What real DCGM engines do: blanks, the kernel log, lingering slices, limits and versions."""

import pytest
from msgspec.structs import replace

from gpuwarden.driver.dcgm_overlay import DcgmOverlay
from gpuwarden.driver.worker.dcgm.engine import Engine
from gpuwarden.driver.worker.dcgm.watches import Watches
from gpuwarden.driver.worker.errors import DriverGoneError
from gpuwarden.model import catalogue
from gpuwarden.model.devices import ProfilingState, Status
from gpuwarden.model.sample import GpuReport, Readings, Sample, SliceReport
from gpuwarden.sim.dcgm import Library
from rigs.dcgm import EMBEDDED, SHARED, DcgmNode
from rigs.health import issues
from rigs.scheduled import dra, owners

ACTIVITY, POWER = "DCGM_FI_PROF_GR_ENGINE_ACTIVE", "DCGM_FI_DEV_POWER_USAGE"
LAST_XID = "DCGM_FI_DEV_XID_ERRORS"
RELEASES = ["3.3.9", "4.6.0"]


@pytest.fixture
def dcgm(node, monkeypatch):
    node.now = 10_000.0
    return DcgmNode(node, monkeypatch)


def healthy(scrape, gpu):
    return scrape.value("gpuwarden_device_healthy", gpu=gpu, gi=None)


@pytest.mark.parametrize("version", RELEASES)
def test_a_lost_gpu_is_down_and_unhealthy_until_it_returns(dcgm, version):
    dcgm.create("h100*2", version)
    dcgm.start()
    assert dcgm.after(2).up(0) == 1
    dcgm.machine.fault("0", "lost")
    scrape = dcgm.after(0.5)
    assert (scrape.up(0), healthy(scrape, 0), scrape.value(POWER, gpu=0)) == (0, 0, None)
    assert ("lost", "reboot") in issues(scrape, gpu=0)
    assert (scrape.up(1), healthy(scrape, 1), scrape.source_up("dcgm")) == (1, 1, 1)
    dcgm.machine.fault("0", "none")
    scrape = dcgm.after(2)
    assert (scrape.up(0), scrape.value(POWER, gpu=0)) == (1, 70)


def test_a_gpu_that_was_lost_before_the_start_is_unhealthy(dcgm):
    dcgm.create("h100*2")
    dcgm.machine.fault("0", "lost")
    dcgm.start()
    scrape = dcgm.after(2)
    assert (scrape.up(0), issues(scrape, gpu=0), scrape.up(1)) == (0, [("lost", "reboot")], 1)


def test_blanks_for_all_gpus_at_once_condemn_none(dcgm):
    dcgm.create("h100*2", "3.3.9")
    dcgm.start()
    dcgm.after(2)
    for gpu in "01":
        dcgm.machine.fault(gpu, "lost")
    scrape = dcgm.after(2)
    assert (scrape.up(0), scrape.up(1)) == (0, 0)
    assert ("lost", "reboot") not in issues(scrape, gpu=0)


@pytest.mark.parametrize("version", RELEASES)
@pytest.mark.parametrize("alone", [True, False])
def test_an_old_xid_119_does_not_stop_the_embedded_engine(dcgm, version, alone):
    dcgm.create("a100*2", version)
    dcgm.machine.load("1", 0.5)
    dcgm.log_xid(0, 119, seconds_ago=3600)
    dcgm.start(EMBEDDED, alone=alone)
    scrape = dcgm.after(6)
    assert (scrape.activity(gpu=1), scrape.up(0), healthy(scrape, 0)) == (0.5, 1, 1)


@pytest.mark.parametrize("version", RELEASES)
@pytest.mark.parametrize("alone", [True, False])
def test_a_host_engine_that_an_xid_has_stopped_is_down(dcgm, version, alone):
    dcgm.create("a100*2", version)
    dcgm.log_xid(0, 119, seconds_ago=3600)
    dcgm.start(alone=alone)
    scrape = dcgm.after(2)
    assert "XID 119" in dcgm.problem
    assert "restart nv-hostengine" in dcgm.problem
    assert not scrape.find("gpuwarden_health_issue")
    assert scrape.profiling(gpu=1) == (None if alone else "failing")


@pytest.mark.parametrize("delay", [0, 0.5])
def test_the_xid_that_stops_a_host_engine_condemns_its_gpu_alone(dcgm, delay):
    dcgm.create("h100*2")
    dcgm.start()
    dcgm.after(2 + delay)
    dcgm.log_xid(0, 119)
    scrape = dcgm.after(3)
    assert (issues(scrape, gpu=0), issues(scrape, gpu=1)) == ([("xid_119", "reset")], [])
    assert (scrape.source_up("dcgm"), scrape.find(POWER)) == (0, [])


@pytest.mark.parametrize("skew", [0, 7200, -7200])
@pytest.mark.parametrize("address", [EMBEDDED, SHARED])
def test_only_an_xid_since_the_start_condemns(dcgm, address, skew):
    dcgm.create("h100*2")
    dcgm.skew = skew
    dcgm.log_xid(0, 79, seconds_ago=3600)
    dcgm.start(address)
    scrape = dcgm.after(4)
    assert (healthy(scrape, 0), scrape.value(LAST_XID, gpu=0)) == (1, 79)
    dcgm.log_xid(1, 79)
    scrape = dcgm.after(2)
    assert (issues(scrape, gpu=0), issues(scrape, gpu=1)) == ([], [("xid_79", "reboot")])


@pytest.mark.parametrize(
    ("gap", "seconds_ago", "is_fatal"), [(10, 5, True), (10, 11, False), (300, 200, False)]
)
def test_a_new_worker_takes_the_recent_xids_that_no_other_has(dcgm, gap, seconds_ago, is_fatal):
    dcgm.create("h100")
    dcgm.start(EMBEDDED)
    dcgm.after(2)
    dcgm.replace_worker(xids_known_until=dcgm.node.now)
    dcgm.node.now += gap
    dcgm.log_xid(0, 119, seconds_ago)
    assert issues(dcgm.after(3), gpu=0) == [("xid_119", "reset")] * is_fatal


def test_an_xid_condemns_whatever_the_counters_file_lists(dcgm):
    dcgm.create("h100")
    dcgm.start(counters=dcgm.node.counters(POWER))
    dcgm.after(2)
    dcgm.machine.fault("0", "xid=48")
    assert issues(dcgm.after(1), gpu=0) == [("xid_48", "reset")]


@pytest.mark.parametrize("alone", [True, False])
def test_a_destroyed_slice_that_is_still_listed_is_left_out(dcgm, alone):
    dcgm.create("a100")
    kept = dcgm.node.add_slice(0, "3g.20gb", 0, load=0.5)
    gone = dcgm.node.add_slice(0, "1g.5gb", 6)
    dcgm.start(alone=alone)
    assert dcgm.after(5.5).devices() == {("0", None), ("0", str(kept)), ("0", str(gone))}
    dcgm.machine.remove_slice("0", 6)
    scrapes = dcgm.run(5)
    assert all(each.devices() == {("0", None), ("0", str(kept))} for each in scrapes)
    assert scrapes[-1].activity(gi=kept) == 0.5


@pytest.mark.parametrize("alone", [True, False])
def test_slices_that_are_renumbered_during_a_poll_lend_each_other_nothing(dcgm, alone, monkeypatch):
    dcgm.create("a100")
    first = dcgm.node.add_slice(0, "1g.5gb", 0, load=0.2)
    second = dcgm.node.add_slice(0, "1g.5gb", 1, load=0.9)
    dcgm.start(alone=alone)
    dcgm.after(5)
    real = Watches.keep

    def add_a_slice_first(*args):
        monkeypatch.setattr(Watches, "keep", real)
        dcgm.machine.add_slice("0", "1g.5gb", 2)
        dcgm.machine.fault("0:1", "xid=31")
        dcgm.node.now += 1
        real(*args)

    monkeypatch.setattr(Watches, "keep", add_a_slice_first)
    scrapes = dcgm.run(6)
    for gi, load in ((first, 0.2), (second, 0.9)):
        assert {each.activity(gi=gi) for each in scrapes} - {None} == {load}
    assert not any(each.find("gpuwarden_xid_errors_total", gi=first, xid=31) for each in scrapes)


def test_a_slice_has_the_uuid_of_each_compute_instance(dcgm):
    dcgm.create("a100")
    dcgm.node.add_slice(0, "3g.20gb", 0, compute_instances=3)
    found = []
    for alone in (True, False):
        dcgm.start(alone=alone)
        dcgm.after(2)
        found += [each.slice.uuids for each in dcgm.node.agent.snapshot.devices if each.slice]
    assert len(found[0]) == 3
    assert found[0] == found[1]


@pytest.mark.parametrize("alone", [True, False])
def test_56_slices_leave_most_groups_to_other_clients(dcgm, alone):
    dcgm.create("a100*8")
    for gpu in range(8):
        for start in range(7):
            dcgm.machine.add_slice(str(gpu), "1g.5gb", start)
    dcgm.start(alone=alone)
    scrape = dcgm.after(3)
    assert (len(scrape.find(ACTIVITY)), len(scrape.find("DCGM_FI_PROF_PCIE_TX_BYTES"))) == (56, 8)
    assert len(dcgm.engine.groups) <= (13 if alone else 9)


def test_a_watch_that_fails_is_tried_again_without_disturbing_its_neighbours(dcgm):
    dcgm.create("a100")
    good = dcgm.node.add_slice(0, "3g.20gb", 0, load=0.5)
    bad = dcgm.node.add_slice(0, "1g.5gb", 6)
    dcgm.machine.fault("0:6", "gpm")
    dcgm.start()
    assert dcgm.after(3).profiling(gi=bad) == "failing"
    scrapes = dcgm.run(12)
    dcgm.machine.fault("0:6", "none")
    scrapes += dcgm.run(12)
    assert {each.activity(gi=good) for each in scrapes} == {0.5}
    assert scrapes[-1].activity(gi=bad) == 0


def test_more_than_64_profiling_fields_are_served(dcgm):
    names = [f.name for f in catalogue.FIELDS.values() if f.id and 1000 < f.id < 1076]
    assert len(names) > 64
    dcgm.create("h100")
    dcgm.machine.load("0", 1)
    dcgm.start(counters=dcgm.node.counters(*names))
    scrape = dcgm.after(3)
    assert scrape.activity(gpu=0) == 1
    assert scrape.value("DCGM_FI_PROF_NVLINK_L17_RX_BYTES") == 500 * 2**20


@pytest.mark.parametrize("alone", [True, False])
@pytest.mark.parametrize(("library", "engine"), [("4.5.3", "3.3.9"), ("4.6.0", "4.5.3")])
def test_a_library_newer_than_its_engine_is_named_as_the_cause(dcgm, library, engine, alone):
    dcgm.create("a100", engine)
    (dcgm.machine.folder / "libdcgm.so.4").write_text(library)
    dcgm.start(alone=alone)
    scrape = dcgm.after(2)
    assert f"library ({library}) is newer than its engine ({engine})" in dcgm.problem
    assert scrape.profiling(gpu=0) == (None if alone else "failing")


def test_a_library_older_than_its_engine_works(dcgm):
    dcgm.create("a100")
    (dcgm.machine.folder / "libdcgm.so.4").write_text("3.3.9")
    dcgm.start()
    assert dcgm.after(3).activity(gpu=0) == 0


def test_the_owners_are_confirmed_as_of_a_sample_that_is_newer_than_nvmls(dcgm):
    dcgm.create("a100")
    dcgm.machine.set_mig("0", True)
    dcgm.node.add_slice(0, "3g.20gb", 0)
    dcgm.start(alone=False)
    dcgm.after(3)
    dcgm.node.now += 1
    dcgm.poll()
    assert dcgm.node.agent.observe().read_until == dcgm.node.now


def test_a_slow_kubelet_gives_no_pod_the_activity_of_its_successor(scheduled, monkeypatch):
    node, dcgm = scheduled, DcgmNode(scheduled, monkeypatch)
    dcgm.create("a100")
    node.machine.set_mig("0", True)
    gi = node.add_slice(0, "3g.20gb", 0, load=0.2)
    node.give("old", dra("claim", f"gpu-{node.gpu(0)['minor']}-mig-3g20gb-9-0"))
    dcgm.start(alone=False)
    node.poll()
    dcgm.run(3)
    node.poll()
    scrape = node.publish()
    assert (owners(scrape), scrape.activity(gi=gi)) == ([("old", "0", str(gi))], 0.2)

    # Neither NVML nor the kubelet answers, and DCGM cannot tell the next slice from this one.
    node.machine.load("0:0", 0.9)
    for _ in range(4):
        node.now += 0.5
        dcgm.poll()
    node.seen = node.agent.observe()
    scrape = node.publish()
    assert (owners(scrape), scrape.activity(gi=gi)) == ([("old", "0", str(gi))], None)
    node.poll()
    assert node.publish().activity(gi=gi) == 0.9, "it was the same pod after all"


def test_a_slice_does_not_get_the_activity_of_one_that_nvml_has_not_seen_yet(dcgm):
    dcgm.create("a100")
    dcgm.machine.set_mig("0", True)
    gi = dcgm.node.add_slice(0, "3g.20gb", 0, load=0.2)
    dcgm.start(alone=False)
    assert dcgm.after(4).activity(gi=gi) == 0.2

    # NVML does not answer, and the next slice gets the same id and UUID.
    dcgm.machine.load("0:0", 0)
    dcgm.machine.remove_slice("0", 0)
    assert dcgm.node.add_slice(0, "4g.20gb", 0, load=0.9) == gi
    for _ in range(12):
        dcgm.node.now += 0.5
        dcgm.poll()
    device = dcgm.node.agent.observe().inventory.devices[1]
    assert (device.slice.profile, device.readings.values.get(ACTIVITY)) == ("3g.20gb", None)
    assert dcgm.after(4).activity(gi=gi) == 0.9


def test_a_device_that_the_engine_never_lists_does_not_warm_for_ever(dcgm):
    dcgm.create("a100")
    dcgm.machine.set_mig("0", True)
    dcgm.start(alone=False)
    dcgm.after(1)
    dcgm.engine._discover = dict  # as an engine without root, which sees no slice
    gi = dcgm.node.add_slice(0, "3g.20gb", 0)
    states = [each.profiling(gi=gi) for each in dcgm.run(15)]
    assert (states[2], states[-1]) == ("warming", "failing")


@pytest.mark.parametrize(
    ("version", "address", "seconds"),
    [("3.3.9", SHARED, 600), ("4.1.0", SHARED, 600), ("4.1.1", SHARED, 4), ("3.3.9", EMBEDDED, 4)],
)
def test_other_clients_keep_their_history(dcgm, version, address, seconds):
    dcgm.create("a100", version)
    dcgm.start(address)
    dcgm.after(1)
    assert min(dcgm.engine.keep_ages) == seconds


def test_an_engine_behind_vsock_takes_a_library_that_can_reach_it(dcgm):
    dcgm.create("a100")
    assert Engine(Library(dcgm.machine.folder), "vsock://3:5555").gpu_ids() == [0]
    dcgm.machine.set_dcgm("run", "4.4.2")
    with pytest.raises(DriverGoneError, match=r"install 4\.5 or later"):
        Engine(Library(dcgm.machine.folder), "vsock://3:5555")


def test_a_ghost_that_ends_before_it_is_proven_is_not_billed(node):
    node.machine.create("a100")
    node.add_slice(0, "3g.20gb", 0)
    node.start()
    node.cycle()
    device, overlay = node.agent.snapshot.devices[1], DcgmOverlay(1, lambda *_: None)
    idle = replace(device.readings, processes=())
    for second, activity in enumerate([0, 0, 0.4, 0]):
        theirs = Readings({ACTIVITY: activity}, {}, ProfilingState.ACTIVE, "", activity, second)
        report = GpuReport(device.gpu, Status.UP, slices=(SliceReport(device.slice, theirs),))
        overlay.take(Sample(second + 1, 1, (report,)))
        read = replace(device, readings=idle, read_from=second, read_until=second)
        (shown,) = overlay.apply([read], sees_processes=True)
    assert (shown.readings.values[ACTIVITY], shown.busy_seconds) == (0, 0)


@pytest.mark.parametrize(
    ("version", "driver", "value"),
    [
        ("4.6.0", "590.48.01", 0),
        ("4.5.3", "580.65.06", 0),
        ("4.6.0", "580.65.06", None),
        ("4.5.3", "590.48.01", None),
        ("3.3.9", "580.65.06", None),
    ],
)
def test_a_slowdown_time_that_dcgm_cannot_read_is_absent_with_a_reason(
    dcgm, version, driver, value
):
    name = "DCGM_FI_DEV_CLOCKS_EVENT_REASON_HW_THERM_SLOWDOWN_NS"
    in_seconds = "DCGM_FI_DEV_GPU_HW_THERMAL_THROTTLE_SECONDS_TOTAL"
    dcgm.create("h100", version)
    dcgm.machine.load_driver(driver)
    dcgm.start(counters=dcgm.node.counters(f"{name},counter", f"{in_seconds},counter"))
    scrape = dcgm.after(2)
    assert scrape.value(name) == scrape.value(in_seconds) == value
    assert (name in dcgm.node.agent.snapshot.devices[0].readings.absent) == (value is None)
