"""Standard fields: their values, what is remembered, and what a bad answer costs."""

import os
from collections import Counter
from pathlib import Path

import pynvml
import pytest

from gpuwarden.model import catalogue
from gpuwarden.model.field import Getter, Retired
from gpuwarden.sim.models import MODELS

DEV = "DCGM_FI_DEV_"
GOLDEN = Path(__file__).with_name("golden")
FIELDS = [field for field in catalogue.FIELDS.values() if field.name not in catalogue.INTERNAL]


def every_field(node):
    fields = FIELDS
    rows = [f"{each.name},{each.kind}" for each in fields if not isinstance(each.source, Retired)]
    return node.counters(*rows)


@pytest.fixture
def h100(node):
    node.machine.create("h100")
    node.machine.load("0", 0.5, memory=3 * 2**30 + 1)
    node.start()
    return node


@pytest.mark.parametrize("model", [*MODELS, "h100-mig"])
def test_golden_scrape(node, model):
    """After a deliberate change, run with UPDATE_GOLDEN=1 and read the diff."""
    node.machine.create(model.removesuffix("-mig"))
    if model.endswith("-mig"):
        node.add_slice(0, "1g.10gb", 1, load=0.25)
        node.add_slice(0, "3g.40gb", 4, load=1)
    else:
        node.machine.load("0", 0.5, memory=2**30)
    node.start()
    changing = ("# HELP", "gpuwarden_source_last_success", "gpuwarden_build_info")
    changing += ("gpuwarden_device_read_timestamp",)
    lines = [line for line in node.cycle(2).text.splitlines() if not line.startswith(changing)]
    path = GOLDEN / f"{model}.prom"
    if os.environ.get("UPDATE_GOLDEN"):
        path.write_text("\n".join(lines) + "\n")
    assert lines == path.read_text().splitlines()


def test_the_catalogue_has_no_clashes_and_names_real_functions():
    fields = FIELDS
    ids = [field.id for field in fields if field.id is not None]
    assert len(ids) == len(set(ids)) == 469
    assert len(catalogue.BY_SPELLING) == sum(len(field.spellings) for field in fields)
    holds = {}
    for getter in (field.source for field in fields if isinstance(field.source, Getter)):
        assert hasattr(pynvml, getter.function)
        # Fields that share a call share its result.
        assert holds.setdefault((getter.function, getter.args), getter.hold) == getter.hold


def test_every_field_reads_on_every_model_without_an_error(node, promtool):
    node.machine.create(",".join(MODELS) + ",h100")
    node.add_slice(len(MODELS), "3g.40gb", 0, load=0.5)
    node.start(counters=every_field(node), names="both")
    scrape = node.cycle(2)
    for reason in ("read_failed", "sentinel", "out_of_range", "not_finite"):
        assert scrape.dropped(reason) == 0
    assert not [line for line in promtool(scrape.text) if line.startswith("gpuwarden_")]
    seen = scrape.names() | {label for sample in scrape.samples for label in sample.labels}
    never_simulated = ("PCIE_TX_THR", "PCIE_RX_THR", "APP_", "POWER_INFOROM", "C2C", "CACHE")
    never_simulated += ("NVDEC7", "NVJPG7", "NVOFA1", "CYCLES_ELAPSED", "PWR_SMOOTHING", "CC_MODE")
    never_simulated += ("AUTOBOOST", "CHASSIS", "TRAY_INDEX")
    unseen = {field.name for field in FIELDS} - seen
    assert {name for name in unseen if not any(part in name for part in never_simulated)} == set()


@pytest.mark.parametrize(
    ("model", "name", "value"),
    [
        ("h100", "CUDA_COMPUTE_CAPABILITY", 589824),
        ("h100", "POWER_USAGE_INSTANT", 385),
        ("h100", "POWER_MGMT_LIMIT_MIN", 350),
        ("h100", "GPU_TEMP_LIMIT", 35),
        ("h100", "FB_USED_PERCENT", 1024 / (81559 - 479)),
        ("h100", "FABRIC_MANAGER_STATUS", 3),
        ("h100", "FABRIC_CLIQUE_ID", 7),
        ("t4", "FABRIC_CLIQUE_ID", None),
        ("t4", "MIG_MODE", 0),
        ("h100", "MIG_MAX_SLICES", 0),
        ("h100", "NVLINK_BANDWIDTH_L0", 750),
        ("h100", "NVLINK_TX_BANDWIDTH_TOTAL", 9000),
        ("h100", "NVLINK_THROUGHPUT_BYTES_PER_SECOND", 13_500_000 * 1024),
        ("h100", "NVLINK_THROUGHPUT_L17_BYTES_PER_SECOND", 750_000 * 1024),
        ("h100", "NVLINK_TX_BYTES_PER_SECOND", 9_000_000 * 1024),
        ("h100", "NVLINK_RX_L17_BYTES_PER_SECOND", 250_000 * 1024),
        ("h100", "VIDEO_MAX_CLOCK_HERTZ", 1_545_000_000),
        ("rtx4090", "FAN_SPEED_RATIO", 0.55),
        ("a100", "NVLINK_ERROR_DL_CRC", 3),
        ("b200", "NVLINK_COUNT_EFFECTIVE_BER_FLOAT", 15e-255),
        ("vgpu-fraction", "VGPU_LICENSE_STATUS", 1),
        ("h100", "APP_SM_CLOCK", None),
    ],
)
def test_conversions(node, model, name, value):
    node.machine.create(model)
    node.machine.load("0", 0.5, memory=2**30)
    node.start(counters=node.counters(DEV + name))
    expected = value if value is None else pytest.approx(value, rel=1e-9, abs=0)
    assert node.cycle(2).value(DEV + name) == expected


def test_links_have_a_series_each_and_the_directions_are_not_swapped(node):
    node.machine.create("h100")
    node.machine.load("0", 1)
    node.start(counters=every_field(node))
    scrape = node.cycle(2)
    sent = scrape.find("DCGM_FI_PROF_NVLINK_TX_BYTES_PER_LINK")
    assert {each.labels["nvlink"]: each.value for each in sent} == {
        str(link): 1000 * 2**20 for link in range(18)
    }
    assert scrape.value("DCGM_FI_PROF_NVLINK_L17_RX_BYTES") == 500 * 2**20
    assert scrape.value("DCGM_FI_PROF_NVLINK_TX_BYTES") == 18 * 1000 * 2**20


def test_current_names_come_in_their_own_units(h100):
    h100.start(names="current")
    scrape = h100.cycle(2)
    assert scrape.value(DEV + "SM_CLOCK_HERTZ") == 1_980_000_000
    assert scrape.value(DEV + "GPU_UTIL_RATIO") == 0.5
    assert scrape.value(DEV + "FB_USED_BYTES") == 3 * 2**30 + 1
    assert scrape.value(DEV + "GPU_ENERGY_JOULES_TOTAL") == 3850
    assert scrape.value("DCGM_FI_PROF_GR_ENGINE_UTIL_RATIO") == 0.5
    power = scrape.one(DEV + "BOARD_POWER_WATTS")
    assert (power.value, power.labels["DCGM_FI_SYSTEM_DRIVER_VERSION"]) == (385, "590.48.01")
    assert not scrape.names() & {DEV + "GPU_UTIL", DEV + "POWER_USAGE", DEV + "FB_TOTAL"}


def test_a_new_unit_outside_the_default_set_is_served_only_as_spelled(h100):
    old, new = DEV + "POWER_VIOLATION", DEV + "GPU_POWER_THROTTLE_SECONDS_TOTAL"
    h100.machine.fault("0", "power-cap")
    h100.start(names="current", counters=h100.counters(old))
    assert {old, new} & h100.cycle().names() == {old}
    h100.start(counters=h100.counters(old, new))
    scrape = h100.cycle()
    assert scrape.value(new) == scrape.value(old) / 1e9 > 0


def test_both_names_are_the_union(h100):
    names = {}
    for naming in ("classic", "current", "both"):
        h100.start(names=naming)
        names[naming] = h100.cycle(2).names()
    assert names["both"] == names["classic"] | names["current"]


def test_accounting_does_not_depend_on_the_counters(h100):
    h100.start(counters=h100.counters("dcgm_gpu_temp"))
    scrape = h100.cycle(2)
    assert {name for name in scrape.names() if "gpuwarden" not in name} == {"dcgm_gpu_temp"}
    assert scrape.value("gpuwarden_device_memory_used_bytes") == 3 * 2**30 + 1
    assert scrape.value("gpuwarden_board_energy_joules_total") == 3850


def test_a_steady_cycle_batches_and_asks_for_nothing_twice(node):
    node.machine.create("t4")
    node.start(names="both")
    node.cycle(2)
    assert sorted(name.removeprefix("nvmlDeviceGet") for name in node.tap.calls) == [
        *("ClockInfo", "ClockInfo", "CurrentClocksEventReasons", "DecoderUtilization"),
        *("EncoderUtilization", "FieldValues", "MemoryInfo_v2"),
        *("PowerUsage", "TemperatureV", "UtilizationRates", "nvmlEventSetWait_v2"),
    ]


@pytest.mark.parametrize(
    "code",
    [
        pynvml.NVML_ERROR_NOT_SUPPORTED,
        pynvml.NVML_ERROR_NO_PERMISSION,
        pynvml.NVML_ERROR_DEPRECATED,
    ],
)
def test_a_refusal_is_remembered_until_the_mig_mode_changes(h100, caplog, code):
    h100.tap.fail_once("nvmlDeviceGetPowerUsage", code)
    assert h100.cycle(3).value(DEV + "POWER_USAGE") is None
    assert "nvmlDeviceGetPowerUsage" not in h100.tap.calls
    assert caplog.text.count("GPU 0 lacks DCGM_FI_DEV_POWER_USAGE: not ") == 1
    h100.machine.set_mig("0", True)
    assert h100.cycle().value(DEV + "POWER_USAGE") == 70


def test_a_refusal_is_forgotten_when_the_energy_counter_begins_again(h100):
    h100.tap.fail_once("nvmlDeviceGetPowerUsage", pynvml.NVML_ERROR_NOT_SUPPORTED)
    h100.cycle(3)

    def just_reset(_handle, _count, values):
        for item in values._obj:
            if item.fieldId == pynvml.NVML_FI_DEV_TOTAL_ENERGY_CONSUMPTION:
                item.value.ullVal = 5

    h100.tap.bend("nvmlDeviceGetFieldValues", just_reset)
    scrape = h100.cycle()
    assert (scrape.value(DEV + "POWER_USAGE"), scrape.activity()) == (385, None)


@pytest.mark.parametrize(
    ("function", "lost"),
    [("nvmlDeviceGetPowerUsage", "POWER_USAGE"), ("nvmlDeviceGetFieldValues", "MEMORY_TEMP")],
)
@pytest.mark.parametrize(
    "code", [pynvml.NVML_ERROR_UNKNOWN, pynvml.NVML_ERROR_TIMEOUT, pynvml.NVML_ERROR_UNINITIALIZED]
)
def test_a_passing_error_costs_its_own_fields_one_cycle(h100, function, lost, code):
    before = h100.cycle(2).value(DEV + lost)
    h100.tap.fail_once(function, code)
    scrape = h100.cycle()
    assert (scrape.value(DEV + lost), scrape.value(DEV + "GPU_TEMP"), scrape.up(0)) == (None, 52, 1)
    assert scrape.dropped("read_failed") > 0
    assert h100.cycle().value(DEV + lost) == before


@pytest.mark.parametrize(
    ("function", "member", "raw", "name", "reason"),
    [
        ("nvmlDeviceGetPowerUsage", "value", 2**32 - 1, "POWER_USAGE", "sentinel"),
        ("nvmlDeviceGetTemperatureV", "temperature", 511, "GPU_TEMP", "out_of_range"),
        ("nvmlDeviceGetUtilizationRates", "gpu", 255, "GPU_UTIL", "out_of_range"),
        ("nvmlDeviceGetMemoryInfo_v2", "used", 2**64 - 1, "FB_USED", "sentinel"),
    ],
)
def test_an_impossible_reading_is_absent_and_counted(h100, function, member, raw, name, reason):
    h100.cycle()
    h100.tap.bend(function, lambda _, out: setattr(out._obj, member, raw))
    scrape = h100.cycle()
    assert scrape.value(DEV + name) is None
    assert scrape.dropped(reason) > 0


def test_a_rate_needs_two_readings_and_never_runs_backwards(h100):
    rate = DEV + "NVLINK_BANDWIDTH_TOTAL"
    assert h100.cycle().value(rate) is None
    assert h100.cycle().value(rate) == 13500

    def cleared(_handle, _count, values):
        for item in values._obj:
            if item.fieldId in (138, 139):
                item.value.ullVal = 0

    h100.tap.bend("nvmlDeviceGetFieldValues", cleared)
    assert h100.cycle().value(rate) is None


def test_an_old_driver_is_read_through_its_old_functions(h100):
    for function in ("nvmlDeviceGetTemperatureV", "nvmlDeviceGetMemoryInfo_v2"):
        h100.tap.fail(function, pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)
    scrape = h100.cycle()
    assert scrape.value(DEV + "GPU_TEMP") == 52
    assert (scrape.value(DEV + "FB_USED"), scrape.value(DEV + "FB_RESERVED")) == (3072 + 479, None)


@pytest.mark.parametrize(
    ("version", "asked"),
    [("570.86", 269), ("575.57.08", 251), ("580.65.06", 251), ("580.82.07", 269)],
)
def test_slowdown_counters_are_asked_for_by_the_drivers_own_ids(h100, version, asked):
    h100.machine.load_driver(version)
    h100.start(counters=h100.counters(DEV + "CLOCKS_EVENT_REASON_SW_THERM_SLOWDOWN_NS"))
    ids = set()
    h100.tap.bend("nvmlDeviceGetFieldValues", lambda *a: ids.update(v.fieldId for v in a[2]._obj))
    h100.cycle()
    assert ids & {251, 252, 253, 269, 270, 271} == {asked, asked + 1, asked + 2}


def test_what_only_a_check_needs_is_read_slowly_and_a_served_field_each_cycle(h100):
    def count(seconds):
        calls = Counter()
        for _ in range(seconds):
            h100.cycle()
            calls.update(each.removeprefix("nvmlDeviceGet") for each in h100.tap.calls)
        return calls

    h100.start(interval="1s")
    h100.cycle()
    calls = count(44)
    slow = ("CurrentClocksEventReasons", "CurrPcieLinkWidth", "SramEccErrorStatus")
    assert [calls[name] for name in (*slow, "NvLinkRemoteDeviceType")] == [11, 3, 1, 0]
    h100.start(interval="1s", counters=h100.counters(DEV + "PCIE_LINK_WIDTH"))
    assert count(10)["CurrPcieLinkWidth"] == 10


def test_what_only_a_check_needs_fails_without_noise(h100, caplog):
    for name in ("CurrPcieLinkWidth", "SramEccErrorStatus", "NvLinkRemoteDeviceType"):
        h100.tap.fail(f"nvmlDeviceGet{name}", pynvml.NVML_ERROR_UNKNOWN)
    scrape = h100.cycle(3)
    assert (scrape.dropped("read_failed"), scrape.up(0)) == (0, 1)
    for text in (scrape.text, caplog.text):
        assert not [word for word in ("LINK_WIDTH", "SRAM", "FABRIC", "nvlinks") if word in text]


def test_a_gpu_without_memory_of_its_own_has_none_instead_of_zero(node):
    node.machine.create("gb10")
    node.start()
    scrape = node.cycle()
    assert not [name for name in scrape.names() if "FB_" in name or "device_memory" in name]
    assert (scrape.up(0), scrape.value(DEV + "GPU_TEMP")) == (1, 32)


def test_text_stays_text(h100, promtool):
    awkward = 'a "b" \\n \\ c\nd} 1 é'
    h100.start(node_name=awkward, counters=h100.counters(DEV + 'GPU_TEMP, gauge, a \\ "b", c'))
    h100.tap.bend("nvmlDeviceGetName", lambda _, out, __: setattr(out, "value", awkward.encode()))
    scrape = h100.cycle()
    labels = scrape.one(DEV + "GPU_TEMP").labels
    assert labels["modelName"] == labels["node_name"] == labels["Hostname"] == awkward
    assert '# HELP DCGM_FI_DEV_GPU_TEMP a \\\\ "b", c\n' in scrape.text
    promtool(scrape.text)


def test_a_name_that_is_not_utf8_costs_only_the_name(h100):
    h100.tap.bend("nvmlDeviceGetName", lambda _, out, __: setattr(out, "value", b"\xf8\x95"))
    assert "modelName" not in h100.cycle().one(DEV + "GPU_TEMP").labels


def test_the_last_xid_outlives_a_worker(h100):
    assert h100.cycle().value(DEV + "XID_ERRORS", err_code=0) == 0
    h100.machine.fault("0", "xid=31")
    h100.machine.fault("0", "xid=48")
    assert h100.cycle().value(DEV + "XID_ERRORS", err_code=48) == 48
    h100.replace_worker()
    assert h100.cycle().value(DEV + "XID_ERRORS") == 48


def test_the_instance_id_of_an_event_means_nothing_without_mig(h100):
    h100.cycle()
    h100.tap.bend("nvmlEventSetWait_v2", lambda _, out, __: setattr(out._obj, "gpuInstanceId", 0))
    h100.machine.fault("0", "xid=48")
    assert h100.cycle().value(DEV + "XID_ERRORS") == 48


def test_without_events_there_is_no_xid_of_zero(h100, caplog):
    h100.tap.fail("nvmlDeviceRegisterEvents", pynvml.NVML_ERROR_NOT_SUPPORTED)
    assert h100.cycle().value(DEV + "XID_ERRORS") is None
    assert h100.tap.calls.count("nvmlEventSetFree") == 1
    assert "lacks DCGM_FI_DEV_XID_ERRORS" in caplog.text


@pytest.mark.parametrize(
    ("function", "name"),
    [("nvmlDeviceGetPowerUsage", "POWER_USAGE"), ("nvmlDeviceGetFieldValues", "MEMORY_TEMP")],
)
def test_a_field_that_has_worked_is_never_written_off(h100, function, name):
    before = h100.cycle().value(DEV + name)
    h100.tap.fail_once(function, pynvml.NVML_ERROR_NOT_SUPPORTED)
    assert h100.cycle().value(DEV + name) is None
    assert h100.cycle().value(DEV + name) == before


def test_a_missing_sensor_is_absent_and_no_fault(h100):
    h100.tap.bend("nvmlDeviceGetTemperatureV", lambda _, out: setattr(out._obj, "temperature", 0))
    scrape = h100.cycle()
    assert (scrape.value(DEV + "GPU_TEMP"), scrape.dropped("out_of_range")) == (None, 0)
