"""The fields of each NVLink of a GPU, and the other fields of HGX and Grace machines."""

import pynvml
import pytest
from msgspec.structs import replace

from gpuwarden.model import catalogue
from gpuwarden.model.field import LinkCall, PerLink
from rigs.dcgm import DcgmNode

LINK = "DCGM_FI_DEV_NVLINK_"
STATE, SENT, REPLAYS = "GET_STATE", "TX_THROUGHPUT_PER_LINK", "REPLAY_ERROR_PER_LINK_TOTAL"
ERRORS = [f"{e}_ERROR_PER_LINK_TOTAL" for e in ("REPLAY", "RECOVERY", "CRC_FLIT", "CRC_DATA")]
WENT_DOWN = "PPCNT_PHYSICAL_LINK_DOWN_TOTAL"
ERROR_CALL, PRM_CALL = "nvmlDeviceGetNvLinkErrorCounter", "nvmlDeviceReadPRMCounters_v1"


def start(node, model, *names):
    node.machine.create(model)
    node.machine.load("0", 0.5)
    node.start(counters=node.counters(*(LINK + each for each in names)))


def by_link(scrape, name):
    return {int(each.labels["nvlink"]): each.value for each in scrape.find(LINK + name)}


def test_each_link_has_its_state_errors_and_throughput(node):
    rates = {SENT: 500, "RX_THROUGHPUT_PER_LINK": 250, "THROUGHPUT_PER_LINK": 750}
    start(node, "h100", STATE, *rates, *ERRORS)
    assert by_link(node.cycle(), SENT) == {}, "a rate needs two readings"
    scrape = node.cycle()
    assert by_link(scrape, STATE) == dict.fromkeys(range(18), 1)
    for name, rate in rates.items():
        assert by_link(scrape, name) == dict.fromkeys(range(18), rate)
    for count, name in enumerate(ERRORS, start=1):
        assert by_link(scrape, name) == dict.fromkeys(range(17), 0) | {17: count}


def test_the_fields_with_a_link_in_their_name(node):
    errors = ("REPLAY_ERROR_COUNT_L17", "CRC_DATA_ERROR_L17_TOTAL", "CRC_DATA_ERROR_COUNT_L16")
    rates = ("BANDWIDTH_L17", "TX_BANDWIDTH_L3", "RX_THROUGHPUT_L3")
    start(node, "h100", *errors, *rates)
    scrape = node.cycle(2)
    assert [scrape.value(LINK + each) for each in (*errors, *rates)] == [1, 4, 0, 750, 500, 250]


@pytest.mark.parametrize("model", ["a100", "t4"])
def test_a_link_that_the_gpu_lacks_is_asked_for_once_and_is_no_fault(node, model):
    start(node, model, "REPLAY_ERROR_COUNT_L17", "BANDWIDTH_L17")
    scrape = node.cycle(3)
    assert not [name for name in scrape.names() if LINK in name]
    assert (scrape.up(0), scrape.dropped("read_failed")) == (1, 0)
    assert ERROR_CALL not in node.tap.calls


def test_a_link_that_goes_down_shows_it_and_keeps_its_counters(node):
    recoveries = [f"RECOVERY_{each}_TOTAL" for each in ("SUCCESSFUL", "FAILED", "EVENT")]
    start(node, "b200", STATE, WENT_DOWN, "PPCNT_RECOVERY_SUCCESSFUL_TOTAL", *recoveries)
    node.cycle()
    node.machine.fault("0", "nvlink-down=2")
    node.machine.fault("0", "nvlink-errors")
    scrape = node.cycle()
    assert by_link(scrape, STATE) == {link: link < 16 for link in range(18)}
    assert by_link(scrape, WENT_DOWN) == {link: link >= 16 for link in range(18)}
    assert by_link(scrape, "PPCNT_RECOVERY_SUCCESSFUL_TOTAL")[0] == 4
    assert [scrape.value(LINK + each) for each in recoveries] == [4, 2, 6]


def test_a_reload_costs_no_rate_and_no_counter_of_a_link_that_is_down(node):
    start(node, "h100", SENT, REPLAYS)
    node.cycle()
    node.machine.fault("0", "nvlink-down=1")
    before = node.cycle()
    (reader,) = node.readers
    reader.config = replace(reader.config, fields=(*reader.config.fields, LINK + STATE))
    after = node.cycle()
    assert (by_link(after, SENT)[0], by_link(after, REPLAYS)[17]) == (500, 1)
    assert by_link(after, SENT) == by_link(before, SENT)


def test_a_link_has_only_its_state_until_it_comes_up(node):
    start(node, "h100", STATE, REPLAYS)
    node.machine.fault("0", "nvlink-down=1")
    scrape = node.cycle()
    assert (by_link(scrape, STATE)[17], len(by_link(scrape, REPLAYS))) == (0, 17)
    node.machine.fault("0", "none")
    assert by_link(node.cycle(), REPLAYS)[17] == 1


def test_a_driver_without_the_states_still_gives_the_counters(node):
    def refuse_states(_handle, _count, values):
        for item in values._obj:
            if item.fieldId == pynvml.NVML_FI_DEV_NVLINK_GET_STATE:
                item.nvmlReturn = pynvml.NVML_ERROR_INVALID_ARGUMENT

    start(node, "h100", STATE, REPLAYS)
    node.tap.bend("nvmlDeviceGetFieldValues", refuse_states)
    scrape = node.cycle(2)
    assert (by_link(scrape, STATE), len(by_link(scrape, REPLAYS))) == ({}, 18)


def test_an_error_costs_one_link_one_cycle(node):
    start(node, "h100", REPLAYS)
    node.cycle()
    for code, dropped in ((pynvml.NVML_ERROR_NOT_SUPPORTED, 0), (pynvml.NVML_ERROR_UNKNOWN, 1)):
        node.tap.fail_once(ERROR_CALL, code, after=3)
        scrape = node.cycle()
        assert (len(by_link(scrape, REPLAYS)), scrape.dropped("read_failed")) == (17, dropped)
        assert len(by_link(node.cycle(), REPLAYS)) == 18


def test_a_timeout_ends_the_calls_and_serves_nothing_old(node):
    start(node, "h100", *ERRORS)
    node.cycle()
    node.tap.fail(ERROR_CALL, pynvml.NVML_ERROR_TIMEOUT)
    scrape = node.cycle()
    assert (by_link(scrape, REPLAYS), node.tap.calls.count(ERROR_CALL), scrape.up(0)) == ({}, 1, 1)


def test_slow_registers_take_turns_instead_of_holding_up_the_gpu(node):
    def take_time(*_):
        node.now += 0.12

    start(node, "b200", WENT_DOWN)
    node.tap.bend(PRM_CALL, take_time)
    assert sorted(by_link(node.cycle(), WENT_DOWN)) == list(range(9))
    assert sorted(by_link(node.cycle(), WENT_DOWN)) == list(range(9, 18))


def test_a_counter_that_begins_again_gives_no_rate(node):
    def cleared(_handle, _count, values):
        for item in values._obj:
            if (item.fieldId, item.scopeId) == (138, 4):
                item.value.ullVal = 0

    start(node, "h100", SENT)
    node.cycle(2)
    node.tap.bend("nvmlDeviceGetFieldValues", cleared)
    assert set(range(18)) - set(by_link(node.cycle(), SENT)) == {4}


def test_a_lost_gpu_has_no_links(node):
    start(node, "h100", STATE, REPLAYS)
    node.cycle()
    node.machine.fault("0", "lost")
    assert not [name for name in node.cycle().names() if LINK in name]


def test_without_such_a_field_no_link_is_read(node):
    node.machine.create("b200")
    node.start()
    node.cycle()
    assert not {ERROR_CALL, PRM_CALL} & set(node.tap.calls)


def test_the_ids_are_those_that_nvml_has_under_the_same_names():
    checked = 0
    for name, field in ((e.name, e) for e in catalogue.FIELDS.values() if e.id):
        rest = name.removeprefix("DCGM_FI_DEV_")
        if isinstance(field.source, PerLink) and field.source.call is LinkCall.PRM_COUNTERS:
            theirs = (
                rest.replace("NVLINK_", "NVML_PRM_COUNTER_ID_")
                .replace("PHYSICAL", "PHYSICAL_LAYER_CTRS")
                .replace("PPCNT_RECOVERY", "PPCNT_RECOVERY_CTRS")
                .replace("DOWN_COUNTER", "DOWN_EVENTS")
                .replace("IBPC", "PORTCOUNTERS")
                .replace("SUCCESSFUL_EVENTS", "SUCCESSFUL_RECOVERY_EVENTS")
                .replace("SINCE_LAST", "SINCE_LAST_RECOVERY")
                .replace("LAST_TWO", "LAST_TWO_RECOVERIES")
            )
        elif rest.startswith("PWR_SMOOTHING"):
            theirs = f"NVML_FI_{rest}"
        elif rest.startswith(("NVLINK_COUNT_", "C2C_LINK_ERROR")):
            theirs = f"NVML_FI_DEV_{rest}".removesuffix("_FLOAT").replace("_TX_", "_XMIT_")
            received = theirs.replace("_RX_", "_RCV_")
            theirs = received if hasattr(pynvml, received) else theirs.replace("_RX_", "_")
        else:
            continue
        assert field.source.ids == (getattr(pynvml, theirs),), name
        checked += 1
    assert checked == 71


@pytest.mark.parametrize(("version", "asked"), [("580.65.06", 256), ("580.82.07", 251)])
def test_power_smoothing_is_asked_for_by_the_drivers_own_id(node, version, asked):
    def answer(_handle, _count, values):
        for item in values._obj:
            if item.fieldId == asked:
                item.nvmlReturn, item.value.ullVal = 0, 1

    node.machine.create("b200")
    node.machine.load_driver(version)
    node.start(counters=node.counters("DCGM_FI_DEV_PWR_SMOOTHING_ENABLED"))
    node.tap.bend("nvmlDeviceGetFieldValues", answer)
    assert node.cycle().value("DCGM_FI_DEV_PWR_SMOOTHING_ENABLED") == 1


def test_the_place_in_a_rack_is_absent_where_it_is_not_set(node):
    def in_a_rack(_handle, out):
        out._obj.chassisSerialNumber, out._obj.slotNumber = b"1821325191234", 27

    place = "DCGM_FI_DEV_PLATFORM_"
    labels = (f"{place}INFINIBAND_GUID, label", f"{place}CHASSIS_SERIAL_NUMBER, label")
    numbers = [place + each for each in ("MODULE_ID", "CHASSIS_SLOT_NUMBER", "TRAY_INDEX")]
    node.machine.create("b200")
    node.start(counters=node.counters(*labels, *numbers))
    node.tap.bend("nvmlDeviceGetPlatformInfo", in_a_rack)
    scrape = node.cycle()
    assert list(map(scrape.value, numbers)) == [1, 27, None]
    found = scrape.one(numbers[0]).labels
    assert found[f"{place}INFINIBAND_GUID"] == "0x2c5eab0000000100"
    assert found[f"{place}CHASSIS_SERIAL_NUMBER"] == "1821325191234"


@pytest.mark.parametrize(("version", "count"), [("4.6.0", 18), ("4.2.3", 0)])
def test_dcgm_alone_reads_the_links_too(node, monkeypatch, version, count):
    dcgm, profiled = DcgmNode(node, monkeypatch), "DCGM_FI_PROF_NVLINK_RX_BYTES_PER_LINK"
    dcgm.create("t4,h100", version)
    node.machine.load("1", 0.5)
    names = (STATE, SENT, REPLAYS, in_bytes := "TX_PER_LINK_BYTES_PER_SECOND")
    dcgm.start(counters=node.counters(*(LINK + each for each in names), profiled))
    dcgm.run(1)
    node.machine.fault("1", "nvlink-down=1")
    scrape = dcgm.after(2)
    assert by_link(scrape, STATE) == {link: link < 17 for link in range(count)}
    assert by_link(scrape, REPLAYS) == {link: link == 17 for link in range(count)}
    assert by_link(scrape, SENT) == dict.fromkeys(range(count), 500)
    assert by_link(scrape, in_bytes) == dict.fromkeys(range(count), 500_000 * 1024)
    assert [each.value for each in scrape.find(profiled, gpu=1)] == [250 * 2**20] * count
    assert (scrape.up(0), scrape.up(1)) == (1, 1)
    node.machine.fault("1", "lost")
    assert not by_link(dcgm.after(0.5), STATE)
