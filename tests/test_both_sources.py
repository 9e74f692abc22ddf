"""Every row of the catalogue, through NVML and through DCGM."""

import re

import pytest

from gpuwarden.driver.worker.dcgm import values
from gpuwarden.driver.worker.read_result import ReadResult
from gpuwarden.model import catalogue, units
from gpuwarden.model.field import Retired
from rigs.dcgm import DcgmNode

ROWS = [field for field in catalogue.FIELDS.values() if values.dcgm_id(field)]
SERVED = [field for field in ROWS if not isinstance(field.source, Retired)]
# DCGM reads link 0 alone for these, and we add up all links.
OF_ALL_LINKS = {f"DCGM_FI_DEV_NVLINK_ERROR_DL_{each}" for each in ("CRC", "RECOVERY", "REPLAY")}
# DCGM would put its values on the wrong links.
NOT_THROUGH_DCGM = "DCGM_FI_DEV_NVLINK_PPCNT_IBPC_PORT_XMIT_WAIT"
# No simulated GPU has these.
NEVER_SIMULATED = ("APP_", "POWER_INFOROM", "C2C", "CACHE", "NVDEC7", "NVJPG7", "NVOFA1", "ELAPSED")
NEVER_SIMULATED += ("PWR_SMOOTHING", "CC_MODE", "AUTOBOOST", "CHASSIS", "TRAY_INDEX")


def readings(node):
    return {
        (each.gpu.index, each.slice and each.slice.instance_id, name): value
        for each in node.agent.snapshot.devices
        for name, value in each.readings.values.items()
        if name not in catalogue.INTERNAL
    }


def test_both_sources_give_the_same_value_for_every_row(node, monkeypatch):
    dcgm = DcgmNode(node, monkeypatch)
    dcgm.create("h100,b200,t4,rtx4090,h100")
    for gpu in "0123":
        dcgm.machine.load(gpu, 0.5, memory=2**30)
    node.add_slice(4, "3g.40gb", 0, load=0.25)
    options = {"counters": node.counters(*(f"{e.name},{e.kind}" for e in SERVED)), "names": "both"}
    dcgm.start(**options)
    # Some fields are sampled more rarely than they are asked for.
    dcgm.after(4.5)
    by_dcgm = readings(node)
    node.now -= 2  # so that both read the counters at the same moment
    node.start(interval="1s", **options)
    node.cycle(2)
    by_nvml = readings(node)

    differences = {}
    for key in by_dcgm | by_nvml:
        gpu, _, name = key
        ours, theirs = by_nvml.get(key), by_dcgm.get(key)
        lacks_gpm = gpu in (2, 3) and catalogue.FIELDS[name].is_profiled
        # MIG takes a GPU's links down, and DCGM is asked only for links that have been up.
        if name == NOT_THROUGH_DCGM or (gpu == 4 and name.endswith("_BYTES_PER_LINK")):
            ours = None
        elif ours and re.search(r"NVLINK_(THROUGHPUT|TX|RX)_L\d+_BYTES", name):
            ours -= ours % 1_024_000
        # DCGM rounds NVLink's rate down to 1000 KiB/s.
        expected = ours if isinstance(ours, str | None) else pytest.approx(ours, rel=1e-3, abs=0)
        if theirs != expected and not (lacks_gpm or name in OF_ALL_LINKS):
            differences[key] = ours, theirs
    assert differences == {}
    unseen = {field.name for field in SERVED} - {name for _, _, name in by_dcgm}
    unseen.remove(NOT_THROUGH_DCGM)
    assert {name for name in unseen if not any(part in name for part in NEVER_SIMULATED)} == set()


@pytest.mark.parametrize("content", [0, 1, -1, 2**32 - 1, 2**62, 0.5, float("inf"), "text"])
def test_any_answer_for_any_row_is_a_value_or_has_a_reason(content):
    for field in ROWS:
        findings = ReadResult()
        values.record(field, content, findings)
        assert [*findings.values, *findings.absent] == [field.name]
        if field.unit is not units.TEXT and content in (2**32 - 1, "text"):
            assert not findings.values, field.name


@pytest.mark.parametrize(("code", "served"), [(0, 0), (-8, -8), (1, None), (-5000, None)])
def test_the_fabric_managers_error_code_is_zero_or_negative(code, served):
    field, findings = catalogue.FIELDS["DCGM_FI_DEV_FABRIC_MANAGER_ERROR_CODE"], ReadResult()
    values.record(field, code, findings)
    assert findings.values.get(field.name) == served
