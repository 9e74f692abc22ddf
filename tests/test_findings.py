"""The plain findings at the end of a report."""

import pytest
from msgspec.structs import replace

from gpuwarden.model.usage import RecordedIssue, RecordedXid
from gpuwarden.reports.findings import DeviceFacts, findings_of
from gpuwarden.reports.slices import smaller_slice
from gpuwarden.sim.models import MODELS

GIB = 2**30
H100 = "NVIDIA H100 80GB HBM3"
AT = 1_772_334_720.0  # 2026-03-01 03:12 UTC


def device(**changes):
    """An hour on a GPU that was well used."""
    usual = {"gpu": "0", "node_name": "gpu12", "model": H100, "held_seconds": 3600.0}
    usual |= {"measured_seconds": 3595.0, "activity": 0.9, "peak_memory_bytes": 60 * GIB}
    return DeviceFacts(**usual | changes)


def xid(code, at=AT, count=1):
    return RecordedXid(code=code, count=count, at=at, meaning="", action="")


def issue(reason, action="inspect"):
    return RecordedIssue(reason=reason, at=AT, meaning="It is bad", action=action)


def texts(*devices):
    return [each.text for each in findings_of(devices)]


UNUSED = {"gpu": "1", "activity": 0.0, "peak_memory_bytes": 0}


def test_a_good_job_has_no_findings():
    assert texts(device(), device(gpu="1", throttled_seconds={"power_cap": 3000})) == []


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, "GPU 1 was never used."),
        ({"node_name": "gpu13"}, "GPU 1 on gpu13 was never used."),
        ({"is_running": True}, "GPU 1 has not been used so far."),
        (
            {"measured_seconds": 3300.0},
            "GPU 1 was never used in the 55 minutes in which it was measured.",
        ),
        (
            {"peak_memory_bytes": 5 * GIB},
            "GPU 1 was never used for computing, though it held 5.0 GiB of memory.",
        ),
        ({"activity": 2 / 3600}, "GPU 1 was busy for under 1% of the time."),
        ({"activity": None, "measured_seconds": 0.0}, None),
        ({"measured_seconds": 1800.0}, None),
        ({"held_seconds": 4.0, "measured_seconds": 3.0}, None),
        ({"held_seconds": 20.0, "measured_seconds": 6.0}, None),
    ],
)
def test_a_gpu_is_called_unused_only_on_enough_evidence(changes, expected):
    assert texts(device(), device(**UNUSED | changes)) == ([expected] if expected else [])


def test_a_slice_is_suggested_for_the_one_gpu_that_a_job_used():
    light = device(activity=0.1, peak_memory_bytes=2 * GIB)
    assert texts(light, device(**UNUSED)) == [
        "GPU 1 was never used.",
        "GPU 0 was 10% busy, with at most 2.0 GiB of memory: "
        "a 1g.10gb slice would have been enough.",
    ]
    assert texts(light, device(gpu="1")) == []


@pytest.mark.parametrize(
    "changes",
    [
        {"peak_memory_bytes": None},
        {"peak_memory_bytes": 78 * GIB},
        {"activity": 0.6},
        {"measured_seconds": 600.0},
        {"held_seconds": 8.0, "measured_seconds": 8.0},
        {"is_shared": True},
        {"model": "Tesla T4"},
        {"model": "NVIDIA H100-20C"},
        {"profile": "1g.10gb"},
        {"profile": "2g.12gb+me", "model": "NVIDIA A30"},
        {"profile": "1c.3g.40gb"},
    ],
)
def test_no_slice_is_suggested_unless_it_is_known_to_fit(changes):
    assert texts(device(**{"activity": 0.1, "peak_memory_bytes": 2 * GIB} | changes)) == []


@pytest.mark.parametrize(
    ("held", "activity", "gib", "expected"),
    [
        ("", 0.1, 9.9, "1g.20gb"),
        ("", 0.2, 2, "2g.20gb"),
        ("", 0.1, 30, "3g.40gb"),
        ("", 0.5, 2, "4g.40gb"),
        ("3g.40gb", 0.25, 2, "1g.10gb"),
        ("3g.40gb", 0.8, 2, None),
    ],
)
def test_memory_and_activity_both_decide_the_slice(held, activity, gib, expected):
    assert smaller_slice(H100, held, activity, int(gib * GIB)) == expected


@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
def test_a_suggested_slice_exists_and_has_room(model):
    profiles, suggested = {each.name: each for each in model.profiles}, set()
    for mib in range(256, 200_000, 256):
        for activity in (0.01, 0.2, 0.3, 0.45):
            if name := smaller_slice(model.name, "", activity, mib * 2**20):
                suggested.add(name)
                assert mib < profiles[name].memory_mib
                assert activity < profiles[name].compute_slices / model.compute_slices
    assert bool(suggested) == bool(profiles)


def test_a_slowdown_is_told_once():
    slowed = {"hw_power_brake": 2400.0, "sw_thermal": 20.0}
    assert texts(device(gpu="5", throttled_seconds=slowed, issues=[issue("power_brake")])) == [
        "GPU 5 on gpu12 was slowed by its power brake for 40 minutes."
    ]


def test_an_xid_is_put_down_to_the_hardware_or_the_program():
    (lost,) = findings_of([device(xids=[xid(79)], issues=[issue("xid_79", "reboot")])])
    assert (lost.cause, lost.text) == (
        "hardware",
        "XID 79 at 03:12 UTC on 2026-03-01: the hardware failed. "
        "The GPU is gone from the PCIe bus (GPU 0 on gpu12).",
    )
    (crash,) = findings_of([device(xids=[xid(31, count=3)])])
    assert (crash.cause, crash.text) == (
        "program",
        "XID 31: an illegal address, most likely the program's "
        "(GPU 0 on gpu12, 3 times, first at 03:12 UTC on 2026-03-01).",
    )
    causes = {
        code: findings_of([device(xids=[xid(code)])])[0].cause for code in (45, 94, 109, 119, 999)
    }
    assert [code for code, cause in causes.items() if cause != "unknown"] == [94, 119]


@pytest.mark.parametrize(
    "devices",
    [
        [device(xids=[xid(31)], is_shared=True)],
        [device(xids=[replace(xid(31), is_shared=True)])],
        [device(xids=[xid(31)], issues=[issue("repeat_offender")])],
        [device(xids=[xid(31, AT + 5)]), device(gpu="1", xids=[xid(79)])],
        [device(xids=[xid(79)]), device(**UNUSED)],
        [device(issues=[issue("lost", "reboot")]), device(**UNUSED)],
    ],
)
def test_the_program_is_not_blamed_in_doubt(devices):
    causes = {each.cause for each in findings_of(devices)}
    assert causes
    assert "program" not in causes


def test_a_health_issue_is_named():
    assert texts(device(issues=[issue("pcie_narrow")] * 2)) == [
        "GPU 0 on gpu12 had the health issue pcie_narrow from 03:12 UTC on 2026-03-01. It is bad."
    ]


def test_a_large_job_gets_a_short_list_with_the_failure_first():
    devices = [device(node_name=f"gpu{n}", xids=[xid(45)]) for n in range(1000)]
    found = texts(*devices, device(xids=[xid(79)]))
    assert found[0].startswith("XID 79")
    assert found[9:] == ["There are 992 more findings of this kind."]
