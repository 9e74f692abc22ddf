"""Slices: where each value appears, and how the layout is followed."""

import tempfile
from contextlib import suppress
from pathlib import Path

import pynvml
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuwarden.sim import SimError
from gpuwarden.sim.models import MODELS
from rigs.node import Node

INFO = "gpuwarden_device_info"
SHARE = "gpuwarden_device_share_ratio"
XID = "DCGM_FI_DEV_XID_ERRORS"


def test_board_values_are_on_the_gpu_and_memory_and_activity_on_its_slices(node):
    node.machine.create("h100")
    node.add_slice(0, "3g.40gb", 4, load=1)
    node.add_slice(0, "1g.10gb", 0)
    node.start()
    scrape = node.cycle(2)
    on_gpu, on_slice = scrape.names(gpu=0, gi=None), scrape.names(gi=1)
    assert on_gpu & on_slice == {
        INFO,
        "gpuwarden_device_up",
        "gpuwarden_profiling_state",
        XID,
        "gpuwarden_device_healthy",
        "gpuwarden_device_read_timestamp_seconds",
    }
    assert {"DCGM_FI_DEV_POWER_USAGE", "gpuwarden_board_energy_joules_total"} <= on_gpu
    assert {"DCGM_FI_DEV_FB_USED", "DCGM_FI_PROF_DRAM_ACTIVE", SHARE} <= on_slice
    assert scrape.find("DCGM_FI_DEV_GPU_UTIL") == []


@pytest.mark.parametrize("privileged", [True, False])
def test_compute_instances_count_once_and_an_empty_instance_not_at_all(node, privileged):
    node.machine.create("h100", privileged=privileged)
    gi = node.add_slice(0, "3g.40gb", 0, compute_instances=3)
    node.add_slice(0, "2g.20gb", 4, compute_instances=0)
    node.start()
    scrape = node.cycle()
    assert scrape.one("DCGM_FI_DEV_FB_TOTAL").labels["GPU_I_PROFILE"] == "3g.40gb"
    assert scrape.value(SHARE) == 3 / 7
    assert scrape.devices() == {("0", None), ("0", str(gi))}


def test_a_slice_names_its_parent_its_profile_and_its_place(node):
    node.machine.create("t4,a30")
    node.add_slice(1, "2g.12gb+me", 2)
    rows = [f"DCGM_FI_DEV_{name}, label" for name in ("NAME", "UUID", "SERIAL")]
    node.start(counters=node.counters("DCGM_FI_DEV_FB_TOTAL", *rows))
    scrape = node.cycle()
    truth = node.machine.describe()["gpus"][1]
    assert scrape.one(INFO, gi=3).labels == {
        "gpu": "1",
        "UUID": truth["uuid"],
        "GPU_I_ID": "3",
        "node_name": "node",
        "minor": "0",
        "pci_bus_id": "00000000:2B:00.0",
        "model": "NVIDIA A30",
        "profile": "2g.12gb+me",
        "profile_id": "6",
        "placement_start": "2",
        "placement_size": "2",
        "mig_uuid": truth["slices"][0]["uuid"],
    }
    assert scrape.value(SHARE, gi=3) == 0.5
    labels = scrape.one("DCGM_FI_DEV_FB_TOTAL", gi=3).labels
    assert (labels["device"], labels["DCGM_FI_DEV_NAME"]) == ("nvidia1", "2g.12gb+me")
    assert labels["DCGM_FI_DEV_UUID"] == truth["slices"][0]["uuid"]
    assert labels["DCGM_FI_DEV_SERIAL"] == "1650000000001"


def test_without_privilege_slices_are_served_and_the_log_says_what_is_missing(node, caplog):
    node.machine.create("h100", privileged=False)
    gi = node.add_slice(0, "2g.20gb", 2, load=0.7)
    node.start()
    scrape = node.cycle(5)
    assert (scrape.activity(gi=gi), scrape.value(SHARE, gi=gi)) == (0.7, 2 / 7)
    assert "placement_start" not in scrape.one(INFO, gi=gi).labels
    assert scrape.value(XID, gi=gi) is None
    assert caplog.text.count("NVIDIA_MIG_MONITOR_DEVICES") == 1
    assert "nvmlDeviceGetGpuInstanceById" not in node.tap.calls


def test_what_a_layout_made_unsupported_returns_with_the_next(node):
    rows = "DCGM_FI_DEV_CORRECTABLE_REMAPPED_ROWS"
    node.machine.create("h100")
    node.add_slice(0, "7g.80gb", 0)
    node.start()
    scrape = node.cycle()
    assert (scrape.value(rows), scrape.value(SHARE, gi=0)) == (None, 1)
    node.machine.remove_slice("0", 0)
    scrape = node.cycle()
    assert (scrape.value(rows), scrape.find(SHARE)) == (0, [])
    node.machine.set_mig("0", False)
    scrape = node.cycle()
    assert (scrape.value("DCGM_FI_DEV_GPU_UTIL"), scrape.value(SHARE)) == (0, 1)


def test_a_minor_that_changes_with_the_mode_is_followed_without_an_outage(node):
    node.machine.create("a100*2", unstable_minors=True)
    node.start()
    assert node.cycle().one(INFO, gpu=0).labels["minor"] == "1"
    node.add_slice(0, "1g.5gb", 0)
    scrape = node.cycle()
    assert [each.labels["minor"] for each in scrape.find(INFO, gpu=0)] == ["2", "2"]
    assert scrape.up(0) == 1


def test_while_the_mode_is_unknown_only_board_values_are_served(node, caplog):
    node.machine.create("h100")
    node.add_slice(0, "3g.40gb", 0)
    node.start()
    node.cycle()
    node.tap.fail_once("nvmlDeviceGetMigMode", pynvml.NVML_ERROR_UNKNOWN)
    scrape = node.cycle()
    assert scrape.value("DCGM_FI_DEV_POWER_USAGE") == 70
    assert scrape.find("DCGM_FI_DEV_FB_TOTAL") == []
    assert "its MIG mode is unknown" in caplog.text
    assert "root" not in caplog.text
    assert node.cycle().value("DCGM_FI_DEV_FB_TOTAL") == 40448


def test_a_slot_that_fails_hides_only_its_own_slice(node):
    node.machine.create("h100")
    first, second = (node.add_slice(0, "3g.40gb", start, load=1) for start in (0, 4))
    node.start()
    node.cycle(3)
    node.tap.fail_once("nvmlDeviceGetMigDeviceHandleByIndex", pynvml.NVML_ERROR_UNKNOWN)
    scrape = node.cycle()
    assert (scrape.names(gi=first), scrape.activity(gi=second)) == (set(), 1)
    assert node.cycle().value("gpuwarden_device_busy_seconds_total", gi=first) == 10


def test_an_xid_shows_on_the_slice_that_it_names_and_not_on_a_successor(node):
    node.machine.create("h100")
    first, second = (node.add_slice(0, "3g.40gb", start) for start in (0, 4))
    node.start()
    node.cycle()
    node.machine.fault("0:0", "xid=31")
    scrape = node.cycle()
    assert [scrape.value(XID, gi=gi) for gi in (None, first, second)] == [0, 31, 0]
    node.machine.fault("0:0", "xid=13")
    node.pass_on_events()
    node.machine.remove_slice("0", 0)
    assert node.add_slice(0, "4g.40gb", 0) == first
    assert node.cycle().value(XID, gi=first) == 0


@pytest.mark.parametrize("code", [pynvml.NVML_ERROR_NOT_FOUND, pynvml.NVML_ERROR_UNKNOWN])
@pytest.mark.parametrize(
    "function", ["nvmlDeviceGetGpuInstanceById", "nvmlDeviceGetGpuInstanceProfileInfoV"]
)
def test_a_failing_privileged_call_costs_a_slice_its_placement_at_most(node, function, code):
    node.machine.create("h100")
    gi = node.add_slice(0, "3g.40gb", 4, load=1)
    node.start()
    node.tap.fail(function, code)
    scrape = node.cycle(2)
    assert (scrape.activity(gi=gi), scrape.value(SHARE)) == (1, 3 / 7)
    node.tap.hooks.clear()
    scrape = node.cycle()
    assert scrape.value(INFO, profile="3g.40gb", placement_start=4) == 1
    assert scrape.value("gpuwarden_device_busy_seconds_total") == 10


def test_a_gpu_wide_xid_shows_on_slices_whose_gpu_is_not_watched(node):
    node.machine.create("h100")
    node.add_slice(0, "3g.40gb", 4)
    node.start(devices="i")
    node.cycle()
    node.machine.fault("0", "xid=48")
    assert node.cycle().value(XID) == 48


PLACES = [(profile.name, start) for profile in MODELS["h100"].profiles for start in profile.starts]
CHANGES = st.tuples(st.sampled_from(PLACES), st.sampled_from([0, 0.25, 1]), st.booleans())


@settings(max_examples=30)
@given(st.lists(st.lists(CHANGES, max_size=4), min_size=2, max_size=8))
def test_any_sequence_of_layouts_shows_within_a_cycle_with_no_foreign_activity(steps):
    with tempfile.TemporaryDirectory() as folder:
        node = Node(Path(folder))
        node.machine.create("h100")
        node.start()
        try:
            for changes in steps:
                for (profile, start), load, remove_first in changes:
                    with suppress(SimError):
                        if remove_first:
                            node.machine.remove_slice("0", start)
                    with suppress(SimError):
                        node.add_slice(0, profile, start, load=load)
                truth = node.machine.describe()["gpus"][0]["slices"]
                early, late = node.cycle(), node.cycle()
                assert {(each["gi"], each["uuid"], each["profile"]) for each in truth} == {
                    (int(labels["GPU_I_ID"]), labels["mig_uuid"], labels["profile"])
                    for labels in (sample.labels for sample in early.find(INFO))
                    if "GPU_I_ID" in labels
                }
                for each in truth:
                    assert (early.activity(gi=each["gi"]) or 0) <= each["load"]
                    assert late.activity(gi=each["gi"]) == each["load"]
                assert node.tap.live_buffers == 2 * (len(truth) + 1)
        finally:
            node.stop()
