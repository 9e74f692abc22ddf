"""Verdicts, from the simulated library and the kernel log to the scrape."""

import asyncio
import json
import shutil
import time
from pathlib import Path

import pynvml
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuwarden.agent.settings import load_settings
from gpuwarden.base.errors import InputError
from gpuwarden.health.kernel_lines import parse_record
from gpuwarden.model.sample import Outage, Xid
from rigs.health import healthy, issues, log_xid, xids
from rigs.signals import uuid_of

LAST_XID = "DCGM_FI_DEV_XID_ERRORS"


@pytest.fixture
def sliced(node):
    node.machine.create("h100*2")
    node.first, node.second = (node.add_slice(0, "3g.40gb", start) for start in (0, 4))
    node.start()
    node.cycle()
    return node


def after(node, *faults, device="0"):
    for fault in faults:
        node.machine.fault(device, fault)
    return look(node)


def look(node):
    for _ in range(2):  # a slice's line waits for the second
        node.agent.health.read_kernel_log()
    return node.cycle()


def restarted(node, **options):
    asyncio.run(node.agent.health.save())
    node.start(**options)
    node.cycle()
    return look(node)


def cleared(node, gpu=0):
    asyncio.run(node.agent.health.clear(node.machine.describe()["gpus"][gpu]["uuid"]))
    return look(node)


@pytest.mark.parametrize("code", [13, 31, 43, 45, 63, 68, 94, 109, 154, 777])
def test_an_xid_that_condemns_nothing_is_still_counted(two, code):
    scrape = after(two, f"xid={code}", f"xid={code}")
    assert (healthy(scrape), issues(scrape), xids(scrape, gpu=0)) == ([1, 1], [], {code: 2})
    assert scrape.value("gpuwarden_xid_last_timestamp_seconds", xid=code) > 1.7e9


@pytest.mark.parametrize(
    ("code", "action"), [(48, "reset"), (119, "reset"), (79, "reboot"), (64, "replace")]
)
def test_a_hardware_fault_condemns_its_gpu_alone(two, code, action, promtool):
    scrape = after(two, f"xid={code}")
    assert (healthy(scrape), issues(scrape)) == ([0, 1], [(f"xid_{code}", action)])
    assert [
        each for each in promtool(scrape.text) if "gpuwarden_" in each and "camel" not in each
    ] == []


def test_a_follow_on_never_replaces_the_cause(two):
    after(two, "xid=62", "xid=45", "xid=62")
    scrape = after(two, "recovery=1", "xid=154", "xid=45")
    assert [reason for reason, _ in issues(scrape)] == ["xid_62", "recovery_action"]
    assert (xids(scrape), scrape.value(LAST_XID, gpu=0)) == ({62: 2, 45: 2, 154: 1}, 45)


def test_the_operators_table_holds_for_stored_verdicts_too(two):
    after(two, "xid=48")
    restarted(two, xid_actions="48=none, 30-31=reboot:Our own words")
    scrape = after(two, "xid=31")
    assert issues(scrape) == [("xid_31", "reboot")]
    assert scrape.one(LAST_XID, gpu=0).labels["err_msg"] == "Our own words"
    assert issues(restarted(two)) == [("xid_48", "reset")]


@pytest.mark.parametrize(
    ("text", "cause"), [("48", "not a rule"), ("9-3=none", "not a rule"), ("48=rest", "mean reset")]
)
def test_a_bad_table_is_refused(text, cause):
    with pytest.raises(InputError, match=f"--xid-actions: .*{cause}"):
        load_settings({"xid-actions": text}, {})


@pytest.mark.parametrize(
    ("fault", "issue"),
    [
        ("recovery=1", ("recovery_action", "reset")),
        ("recovery=2", ("recovery_action", "reboot")),
        ("recovery=4", ("recovery_action", "reset")),
        ("ecc", ("uncorrectable_ecc", "reset")),
        ("remap-pending", ("row_remap_pending", "reset")),
        ("remap-failed", ("row_remap_failed", "replace")),
        ("lost", ("lost", "reboot")),
    ],
)
def test_a_polled_condition_lasts_as_long_as_the_driver_reports_it(two, fault, issue):
    scrape = after(two, fault)
    assert (healthy(scrape), issues(scrape)) == ([0, 1], [issue])
    scrape = after(two, "none")
    assert (healthy(scrape), issues(scrape)) == ([1, 1], [])


def test_a_recovery_action_that_we_do_not_know_is_shown_and_condemns_nothing(two):
    scrape = after(two, "recovery=9")
    assert (healthy(scrape), issues(scrape)) == ([1, 1], [("recovery_action", "none")])


def test_a_condition_that_cannot_be_read_any_more_has_not_ended(two):
    after(two, "remap-pending")
    two.add_slice(0, "7g.80gb", 0)
    assert issues(look(two), gi=None) == [("row_remap_pending", "reset")]


@pytest.mark.parametrize(
    ("code", "verdict", "expected"),
    [
        (pynvml.NVML_ERROR_RESET_REQUIRED, [0], [("reset_required", "reset")]),
        (pynvml.NVML_ERROR_NO_PERMISSION, [], []),
    ],
)
def test_why_a_gpu_cannot_be_opened_decides_its_verdict(node, code, verdict, expected):
    node.machine.create("h100")
    node.start()
    node.tap.fail("nvmlDeviceGetHandleByIndex_v2", code)
    scrape = node.cycle()
    assert (scrape.up(0), healthy(scrape), issues(scrape)) == (0, verdict, expected)


def test_without_the_driver_health_is_unknown_but_a_verdict_stands(two):
    after(two, "xid=48")
    two.agent.take(Outage("gone"))
    two.now += 60
    two.agent.publish(two.agent.observe())
    scrape = two.scrape()
    assert (healthy(scrape, gpu=0), healthy(scrape, gpu=1)) == ([0], [])
    assert issues(scrape) == [("xid_48", "reset")]


def test_a_gpu_wide_fault_fails_all_slices_later_ones_too(sliced):
    after(sliced, "xid=48")
    sliced.machine.remove_slice("0", 4)
    sliced.add_slice(0, "1g.10gb", 6)
    scrape = look(sliced)
    assert (healthy(scrape, gpu=0), healthy(scrape, gpu=1)) == ([0, 0, 0], [1])
    assert xids(scrape, gi=None) == {48: 1}
    assert len(scrape.find("gpuwarden_xid_errors_total")) == 1


def test_slices_are_judged_when_their_gpu_is_not_watched(sliced):
    restarted(sliced, devices="i")
    assert healthy(after(sliced, "recovery=1")) == [0, 0]


def test_a_slices_fault_is_its_own_and_stays_with_its_place(sliced):
    scrape = after(sliced, "xid=95", device="0:0")
    assert healthy(scrape, gpu=0) == [1, 0, 1]
    assert (xids(scrape, gi=sliced.first), xids(scrape, gi=None)) == ({95: 1}, {})
    assert healthy(restarted(sliced), gpu=0) == [1, 0, 1]

    for start in (0, 4):
        sliced.machine.remove_slice("0", start)
    assert sliced.add_slice(0, "3g.40gb", 4) == sliced.first, "the id, in another place"
    scrape = look(sliced)
    assert (healthy(scrape, gpu=0), xids(scrape)) == ([0, 1], {})
    sliced.add_slice(0, "1g.10gb", 2)
    assert healthy(look(sliced), gpu=0) == [1, 1, 0]


def test_an_xid_is_not_put_on_the_predecessor_of_a_slice_that_was_not_read_yet(sliced):
    for start in (0, 4):
        sliced.machine.remove_slice("0", start)
    assert sliced.add_slice(0, "3g.40gb", 4) == sliced.first
    sliced.machine.fault("0:4", "xid=95")
    sliced.pass_on_events()
    sliced.agent.publish(sliced.agent.observe())
    assert healthy(sliced.scrape(), gi=sliced.first) == [1]
    scrape = look(sliced)
    assert (healthy(scrape, gpu=0), xids(scrape, gi=sliced.first)) == ([1, 0], {95: 1})


def test_nor_is_it_when_the_kernel_log_tells_first(sliced):
    for start in (0, 4):
        sliced.machine.remove_slice("0", start)
    sliced.add_slice(0, "3g.40gb", 4)
    log_xid(sliced, 0, 95, instance=sliced.first)
    sliced.agent.health.read_kernel_log()
    sliced.machine.fault("0:4", "xid=95")
    sliced.pass_on_events()
    other = sliced.add_slice(0, "3g.40gb", 0)
    scrape = look(sliced)
    assert (healthy(scrape, gi=sliced.first), healthy(scrape, gi=other)) == ([0], [1])
    assert xids(scrape) == {95: 1}


def test_with_slices_alone_watched_each_xid_is_counted_once(sliced):
    restarted(sliced, devices="i")
    scrape = after(sliced, "xid=48")
    assert [each.labels.get("GPU_I_ID") for each in scrape.find("gpuwarden_xid_errors_total")] == [
        None
    ]
    restarted(sliced, devices="i:0")
    after(sliced, "xid=31", device="0:4")
    assert [each.value for each in look(sliced).find(LAST_XID)] == [48]


def test_the_xid_of_a_slice_that_is_gone_is_counted_for_the_gpu(sliced):
    sliced.machine.fault("0:0", "xid=31")
    sliced.machine.remove_slice("0", 0)
    assert xids(sliced.cycle(2), gi=None) == {31: 1}


def test_the_fault_of_a_slice_that_was_never_seen_makes_every_slice_unhealthy(sliced):
    sliced.cycle()
    sliced.agent.health.xids.take_events([Xid(uuid_of(sliced, 0), 99, 48, first=0, at=sliced.now)])
    assert set(healthy(sliced.cycle(2), gpu=0)) == {0}


def test_clearing_forgets_events_and_accepts_the_errors_so_far(two):
    after(two, "xid=48", "ecc", "remap-pending")
    after(two, "xid=48", device="1")
    scrape = cleared(two)
    assert issues(scrape, gpu=0) == [("row_remap_pending", "reset")]
    assert (xids(scrape, gpu=0), healthy(scrape, gpu=1)) == ({48: 1}, [0])
    assert len(issues(restarted(two), gpu=0)) == 1
    assert len(issues(after(two, "ecc", "xid=48"), gpu=0)) == 3
    after(two, "none")
    assert issues(after(two, "ecc"), gpu=0) == [("xid_48", "reset"), ("uncorrectable_ecc", "reset")]


def test_a_verdict_outlives_the_agent_but_not_the_boot(two):
    after(two, "xid=62", "xid=45")
    scrape = restarted(two)
    assert (issues(scrape), xids(scrape)) == ([("xid_62", "reset")], {62: 1, 45: 1})
    two.boot("second")
    scrape = restarted(two)
    assert (healthy(scrape), xids(scrape), scrape.value(LAST_XID, gpu=0)) == ([1, 1], {}, 0)


def test_the_first_version_of_the_file_opens_whole(sliced):
    saved = json.loads((Path(__file__).parent / "stored/health-1.json").read_text())
    saved["boot_id"] = f"first {sliced.machine.folder}"
    (sliced.folder / "health.simulated.json").write_text(json.dumps(saved))
    sliced.machine.fault("1", "ecc")
    log_xid(sliced, 1, 79)
    sliced.start()
    assert (
        sliced.agent.health.tracker.health_of(next(iter(saved["health"]["gpus"]))).setup.power_limit
        == 500_000
    )
    scrape = sliced.cycle()
    assert healthy(scrape) == [1, 0, 1, 0]
    assert issues(scrape) == [("xid_95", "reset"), ("xid_62", "reset")]
    assert (xids(scrape, gi=sliced.first), xids(scrape, gpu=1)) == ({95: 1}, {62: 1, 45: 3, 13: 1})


@pytest.mark.parametrize(
    "content",
    [b"", b'{"version": 1, "boot', b"\xff" * 9, b'{"version": 2}', b"[" * 10**5],
    ids=range(5),
)
def test_a_damaged_file_is_set_aside_and_reported(two, caplog, content):
    (two.folder / "health.simulated.json").write_bytes(content)
    two.start()
    two.cycle()
    after(two, "xid=48")
    assert healthy(restarted(two)) == [0, 1]
    (aside,) = two.folder.glob("*.damaged-*")
    assert aside.read_bytes() == content
    assert caplog.text.count("is damaged") == 1


def test_a_file_that_cannot_be_written_is_reported_and_costs_no_verdict(two):
    blocker = two.folder / "health.simulated.json.new"
    blocker.mkdir()
    after(two, "xid=48")
    asyncio.run(two.agent.health.save())
    scrape = look(two)
    assert (healthy(scrape), scrape.value("gpuwarden_source_up", source="health_file")) == (
        [0, 1],
        0,
    )
    shutil.rmtree(blocker)
    assert healthy(restarted(two)) == [0, 1]


@pytest.mark.parametrize("first", ["nvml", "kernel"])
def test_an_xid_that_both_sources_tell_of_counts_once(sliced, first):
    steps = {
        "nvml": lambda: after(sliced, "xid=31*2", device="0:4"),
        "kernel": lambda: [log_xid(sliced, 0, 31, instance=sliced.second) for _ in range(3)],
    }
    for name in sorted(steps, key=lambda name: name != first):
        steps[name]()
        scrape = look(sliced)
    assert (xids(scrape, gi=sliced.second), xids(scrape, gi=None)) == ({31: 3}, {})


def test_the_kernel_log_is_read_on_from_the_saved_position(two):
    log_xid(two, 0, 48)
    after(two, "xid=48")
    cleared(two)
    log_xid(two, 1, 79)  # while no agent reads
    scrape = restarted(two)
    assert (healthy(scrape), xids(scrape)) == ([1, 0], {48: 1, 79: 1})
    assert xids(restarted(two)) == {48: 1, 79: 1}


def test_the_first_agent_counts_old_xids_and_condemns_for_recent_ones(node):
    node.machine.create("h100*2")
    (node.host_root / "proc/uptime").write_text("90000.5 1.0\n")
    log_xid(node, 0, 48, seconds=5)
    log_xid(node, 1, 62, seconds=89_000)
    node.start()
    scrape = node.cycle()
    assert (healthy(scrape), xids(scrape)) == ([1, 0], {48: 1, 62: 1})
    times = [each.value for each in scrape.find("gpuwarden_xid_last_timestamp_seconds")]
    assert times[1] - times[0] == pytest.approx(88_995, abs=60)


def test_the_line_of_a_gpu_that_has_no_name_yet_waits_for_it(node):
    node.machine.create("h100*2")
    log_xid(node, 0, 119)
    node.machine.fault("0", "lost")
    node.start()
    node.cycle()
    node.machine.fault("0", "none")
    assert issues(restarted(node)) == [("xid_119", "reset")]


def test_a_line_that_the_last_agent_did_not_get_to_is_no_second_xid(two):
    after(two, "xid=48")
    cleared(two)
    (two.host_root / "proc/uptime").write_text("6 0")
    log_xid(two, 0, 48, seconds=5)
    scrape = restarted(two)
    assert (healthy(scrape), xids(scrape)) == ([1, 1], {48: 1})


def test_a_copy_that_comes_just_after_clearing_changes_nothing(two):
    log_xid(two, 0, 48)
    asyncio.run(two.agent.health.clear(two.machine.describe()["gpus"][0]["uuid"]))
    two.machine.fault("0", "xid=48")
    two.pass_on_events()
    assert (healthy(look(two)), xids(two.scrape())) == ([1, 1], {48: 1})


def test_a_live_line_is_not_dated_by_the_logs_clock(two):
    (two.host_root / "proc/uptime").write_text("905 0")
    log_xid(two, 0, 48, seconds=5)
    stamp = look(two).value("gpuwarden_xid_last_timestamp_seconds")
    assert stamp == pytest.approx(time.time(), abs=300)


def test_a_stored_verdict_shows_although_the_driver_is_gone(two):
    after(two, "xid=79", "lost")
    assert two.scrape().value(LAST_XID, gpu=0) == 79
    asyncio.run(two.agent.health.save())
    two.start()
    two.agent.take(Outage("gone"))
    two.agent.publish(two.agent.observe())
    assert (healthy(two.scrape()), issues(two.scrape())[0]) == ([0], ("xid_79", "reboot"))


def test_only_the_drivers_own_lines_count(two):
    log_xid(two, 0, 79, priority=12)  # as a process would write it
    with two.kernel_log.open("a") as log:
        log.write("4,200,1,-;oom: killed NVRM: Xid (PCI:0000:1a:00): 79, x\n SUBSYSTEM=pci\n")
        log.write("4,202,1,-,caller=T1;NVRM: Xid (PCI:0000:1a:00): 1")
    assert xids(look(two)) == {}
    with two.kernel_log.open("a") as log:
        log.write("3, name=NVRM: Xid (PCI:0000:1a:00): 79\n")
    assert xids(look(two)) == {13: 1}


@given(st.binary(max_size=20), st.integers(0, 70))
def test_no_record_breaks_the_parser(noise, place):
    line = b"4,7,5000000,-;NVRM: Xid (PCI:0000:1a:00 GPU-I:01 GPU-CI:00): 79, pid=1, x"
    found = parse_record(line[:place] + noise + line[place:])
    assert found is None or 0 <= found.line.code <= 999


def test_a_kernel_log_that_cannot_be_read_is_no_outage(node, caplog):
    node.machine.create("h100")
    node.kernel_log.unlink()
    node.start()
    node.cycle()
    scrape = after(node, "xid=48")
    assert (healthy(scrape), scrape.find(source="kernel_log")) == ([0], [])
    assert "CAP_SYSLOG" in caplog.text
