"""Profiling that can be believed, tested at the level of NVML's return codes."""

import math

import pynvml
import pytest

from gpuwarden.driver.protocol import DropBaseline

BUSY = "gpuwarden_device_busy_seconds_total"
DRAM = "DCGM_FI_PROF_DRAM_ACTIVE"
GRAPHICS_METRIC, DRAM_METRIC = 1, 10


@pytest.fixture
def h100(node):
    node.machine.create("h100")
    node.machine.load("0", 0.5)
    node.start()
    return node


@pytest.fixture
def sliced(node):
    node.machine.create("h100")
    node.first = node.add_slice(0, "3g.40gb", 0, load=0.8)
    node.second = node.add_slice(0, "3g.40gb", 4, load=0.3)
    node.start()
    return node


def assert_no_buffer_leaks(node):
    for reader in node.readers:
        reader.close()
    assert node.tap.live_buffers == 0


def test_the_first_cycle_has_standard_metrics_and_no_activity(h100):
    scrape = h100.cycle()
    assert scrape.value("DCGM_FI_DEV_GPU_UTIL") == 50
    assert scrape.activity() is None
    assert scrape.profiling() == "warming"
    assert scrape.dropped("no_baseline") > 0
    scrape = h100.cycle()
    assert (scrape.activity(), scrape.value(DRAM), scrape.profiling()) == (0.5, 0.3, "active")
    assert scrape.value("DCGM_FI_PROF_PCIE_RX_BYTES") == 1500 * 2**20


def test_a_value_covers_just_the_last_interval(sliced):
    sliced.cycle(50)
    sliced.now += 2.5
    sliced.machine.load("0:0", 0)
    assert sliced.cycle(seconds=2.5).activity(gi=sliced.first) == 0.4
    scrape = sliced.cycle()
    assert (scrape.activity(gi=sliced.first), scrape.value(DRAM, gi=sliced.first)) == (0, 0)
    assert scrape.activity(gi=sliced.second) == 0.3


def test_full_slices_of_any_size_read_one(node):
    node.machine.create("h100")
    for profile, start in (("1g.10gb", 0), ("1g.10gb", 1), ("2g.20gb", 2), ("3g.40gb", 4)):
        node.add_slice(0, profile, start, load=1)
    node.start()
    scrape = node.cycle(2)
    assert [each.value for each in scrape.find("DCGM_FI_PROF_GR_ENGINE_ACTIVE")] == [1] * 4
    assert node.tap.calls.count("nvmlGpmMigSampleGet") == 4


@pytest.mark.parametrize("seconds", [0.05, 0.1 - 1e-9, 11.5, 900])
def test_samples_too_close_or_across_a_gap_give_nothing(h100, seconds):
    h100.cycle(2)
    scrape = h100.cycle(seconds=seconds)
    assert (scrape.activity(), scrape.profiling()) == (None, "warming")
    assert h100.cycle().activity() == 0.5


@pytest.mark.parametrize(
    ("members", "reason"),
    [
        ({"nvmlReturn": pynvml.NVML_ERROR_UNKNOWN}, "metric_error"),
        ({"value": math.nan}, "not_finite"),
        ({"value": math.inf}, "not_finite"),
        ({"value": float(2**32 - 1)}, "sentinel"),
        ({"value": float(2**64 - 1)}, "sentinel"),
        ({"value": 140737488355328.0}, "out_of_range"),
        ({"value": 130.0}, "out_of_range"),
        ({"value": -1.0}, "out_of_range"),
    ],
)
def test_one_bad_metric_is_absent_and_counted(h100, members, reason):
    h100.cycle(2)
    h100.tap.bend_metric(DRAM_METRIC, **members)
    scrape = h100.cycle()
    assert scrape.value(DRAM) is None
    assert (scrape.activity(), scrape.profiling(), scrape.dropped(reason)) == (0.5, "active", 1)
    h100.tap.hooks.clear()
    assert h100.cycle().value(DRAM) == 0.3
    assert_no_buffer_leaks(h100)


def test_a_small_overshoot_is_clamped(h100):
    h100.tap.bend_metric(GRAPHICS_METRIC, value=100.9)
    scrape = h100.cycle(2)
    assert (scrape.activity(), scrape.dropped("out_of_range")) == (1, 0)


def test_an_unsupported_metric_is_asked_for_once(h100):
    h100.tap.bend_metric(DRAM_METRIC, nvmlReturn=pynvml.NVML_ERROR_NOT_SUPPORTED)
    scrape = h100.cycle(10)
    assert (scrape.value(DRAM), scrape.dropped("metric_error")) == (None, 1)
    assert scrape.profiling() == "active"


def test_a_metric_that_spoils_the_whole_call_is_singled_out(h100):
    def old_driver(real, request):
        asked = [each.metricId for each in request._obj.metrics[: request._obj.numMetrics]]
        return pynvml.NVML_ERROR_INVALID_ARGUMENT if DRAM_METRIC in asked else real(request)

    h100.tap.hooks["nvmlGpmMetricsGet"] = old_driver
    scrape = h100.cycle(2)
    assert (scrape.activity(), scrape.value(DRAM)) == (0.5, None)
    h100.cycle()
    assert h100.tap.calls.count("nvmlGpmMetricsGet") == 1


def test_samples_that_never_give_a_value_are_failing(h100):
    h100.tap.bend_metric(None, value=math.nan)
    assert h100.cycle(3).profiling() == "failing"
    assert h100.tap.live_buffers == 0


@pytest.mark.parametrize("model", ["a100", "a30", "t4", "rtx4090"])
def test_a_gpu_without_gpm_is_unsupported_and_left_alone(node, caplog, model):
    node.machine.create(model)
    node.start()
    assert node.cycle().profiling() == "unsupported"
    assert "nvmlGpmSampleAlloc" not in node.tap.calls
    assert node.cycle().dropped("sample_failed") == 0
    assert not [name for name in node.tap.calls if "Gpm" in name]
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


@pytest.mark.parametrize(
    ("model", "code", "state"),
    [
        ("h100", pynvml.NVML_ERROR_FUNCTION_NOT_FOUND, "unsupported"),
        ("h100", pynvml.NVML_ERROR_NOT_SUPPORTED, "unsupported"),
        ("h100", pynvml.NVML_ERROR_UNKNOWN, "active"),
        ("a100", pynvml.NVML_ERROR_UNKNOWN, "unsupported"),
        ("vgpu-fraction", pynvml.NVML_ERROR_UNKNOWN, "failing"),
    ],
)
def test_when_the_support_query_fails(node, model, code, state):
    node.machine.create(model)
    node.start()
    node.tap.fail("nvmlGpmQueryDeviceSupport", code)
    scrape = node.cycle(2)
    assert (scrape.profiling(), scrape.value("DCGM_FI_DEV_GPU_UTIL")) == (state, 0)
    assert node.tap.live_buffers == (2 if state == "active" else 0)


@pytest.mark.parametrize(
    "code",
    [pynvml.NVML_ERROR_UNKNOWN, pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_UNINITIALIZED],
)
@pytest.mark.parametrize(
    ("function", "after", "cycles"),
    [
        pytest.param("nvmlGpmSampleAlloc", 0, 1, id="first buffer"),
        pytest.param("nvmlGpmSampleAlloc", 1, 1, id="second buffer"),
        pytest.param("nvmlGpmSampleGet", 0, 1, id="first sample"),
        pytest.param("nvmlGpmSampleGet", 1, 2, id="second sample"),
        pytest.param("nvmlGpmSampleGet", 4, 5, id="later sample"),
        pytest.param("nvmlGpmMetricsGet", 0, 2, id="metrics"),
    ],
)
def test_each_failing_step_frees_its_buffers_and_recovers(h100, function, after, cycles, code):
    h100.tap.fail_once(function, code, after=after)
    scrape = h100.cycle(cycles)
    assert (scrape.profiling(), scrape.activity(), h100.tap.live_buffers) == ("failing", None, 0)
    assert scrape.dropped("sample_failed") > 0
    assert (scrape.up(0), scrape.value("DCGM_FI_DEV_GPU_UTIL")) == (1, 50)
    assert h100.cycle().activity() is None
    scrape = h100.cycle()
    assert (scrape.profiling(), scrape.activity()) == ("active", 0.5)
    assert_no_buffer_leaks(h100)


def test_a_fractional_guest_costs_one_log_line_and_few_samples(node, caplog):
    node.machine.create("vgpu-fraction,h100")
    node.start(interval="1s", devices="g:0")
    attempts = []
    for second in range(100):
        scrape = node.cycle()
        attempts += [second] * node.tap.calls.count("nvmlGpmSampleGet")
    assert attempts == [0, 1, 3, 7, 15, 31, 61, 91]
    assert (scrape.profiling(), scrape.value("DCGM_FI_DEV_FB_TOTAL")) == ("failing", 20480)
    assert caplog.text.count("profiling") == 1


def test_the_virtualisation_mode_decides_nothing(h100):
    h100.tap.bend("nvmlDeviceGetVirtualizationMode", lambda _, out: setattr(out._obj, "value", 2))
    assert h100.cycle(2).activity() == 0.5


def test_flapping_is_logged_once(h100, caplog):
    for _ in range(10):
        h100.tap.fail_once("nvmlGpmSampleGet", pynvml.NVML_ERROR_UNKNOWN)
        assert h100.cycle(3).profiling() == "active"
    assert caplog.text.count("is failing") == 1


def test_a_failing_slice_leaves_its_neighbour_alone_and_recovers(sliced):
    sliced.cycle(2)
    sliced.machine.fault("0:0", "gpm")
    for _ in range(10):
        scrape = sliced.cycle()
        assert scrape.activity(gi=sliced.second) == 0.3
        assert scrape.profiling(gi=sliced.first) == "failing"
        assert scrape.value("DCGM_FI_DEV_FB_TOTAL", gi=sliced.first) == 40448
        assert scrape.value(BUSY, gi=sliced.first) is None
    sliced.machine.fault("0:0", "none")
    assert sliced.cycle(7).activity(gi=sliced.first) == 0.8


def test_a_parent_that_cannot_be_sampled_is_unsupported(sliced):
    sliced.tap.fail("nvmlGpmSampleGet", pynvml.NVML_ERROR_NOT_SUPPORTED)
    scrape = sliced.cycle(2)
    assert scrape.profiling(gi=None) == "unsupported"
    assert scrape.activity(gi=sliced.first) == 0.8


def test_only_the_watched_slice_is_sampled(sliced):
    sliced.start(devices=sliced.machine.describe()["gpus"][0]["slices"][1]["uuid"])
    sliced.cycle()
    assert [name for name in sliced.tap.calls if name.endswith("SampleGet")] == [
        "nvmlGpmMigSampleGet"
    ]


@pytest.mark.parametrize("successor", [("1g.10gb+me", 0), ("1g.10gb", 3)])
def test_a_successor_with_the_same_id_starts_without_a_baseline(node, successor):
    node.machine.create("h100")
    gi = node.add_slice(0, "1g.10gb", 0, load=0.1)
    neighbour = node.add_slice(0, "3g.40gb", 4, load=0.3)
    node.start()
    node.cycle(2)
    node.machine.remove_slice("0", 0)
    assert node.add_slice(0, *successor, load=1) == gi
    scrape = node.cycle()
    assert (scrape.activity(gi=gi), scrape.value(BUSY, gi=gi)) == (None, None)
    assert scrape.activity(gi=neighbour) == 0.3
    assert node.cycle().activity(gi=gi) == 1
    assert_no_buffer_leaks(node)


def test_a_slice_recreated_in_place_never_reads_below_zero(sliced):
    sliced.cycle(5)
    sliced.machine.remove_slice("0", 0)
    sliced.add_slice(0, "3g.40gb", 0)
    scrape = sliced.cycle()
    assert (scrape.activity(gi=sliced.first), scrape.profiling(gi=sliced.first)) == (
        None,
        "warming",
    )
    assert sliced.cycle().activity(gi=sliced.first) == 0


def test_a_slice_swapped_during_the_read_lends_nothing_to_its_predecessor(sliced):
    def swap(real, *args):
        del sliced.tap.hooks["nvmlGpmMigSampleGet"]
        sliced.machine.remove_slice("0", 0)
        assert sliced.add_slice(0, "4g.40gb", 0) == sliced.first
        return real(*args)

    sliced.cycle(2)
    sliced.tap.hooks["nvmlGpmMigSampleGet"] = swap
    assert sliced.cycle().names(gi=sliced.first) == set()
    assert (
        sliced.cycle().one("gpuwarden_device_info", gi=sliced.first).labels["profile"] == "4g.40gb"
    )
    assert_no_buffer_leaks(sliced)


def test_a_slice_with_its_predecessors_uuid_and_handle_lends_it_nothing(node):
    node.machine.create("h100")
    old = node.add_slice(0, "2g.20gb", 0)
    node.start()
    node.cycle(2)

    def swap(real, *args):
        del node.tap.hooks["nvmlDeviceGetMemoryInfo_v2"]
        node.now += 1
        node.machine.remove_slice("0", 0)
        node.add_slice(0, "1g.20gb", 0, load=1)
        # As the reader of XIDs does, which leads the old handle to the new slice.
        pynvml.nvmlDeviceGetMigDeviceHandleByIndex(pynvml.nvmlDeviceGetHandleByIndex(0), 0)
        return real(*args)

    node.tap.hooks["nvmlDeviceGetMemoryInfo_v2"] = swap
    assert node.cycle().names(gi=old) == set()
    assert node.cycle().find("gpuwarden_device_info", profile="1g.20gb")


def test_a_baseline_is_dropped_on_request(sliced):
    sliced.cycle(2)
    reader = sliced.readers[0]
    reader.drop_baseline(DropBaseline("GPU-another", sliced.second))
    reader.drop_baseline(DropBaseline(reader.gpu.uuid, sliced.first))
    scrape = sliced.cycle()
    assert (scrape.activity(gi=sliced.first), scrape.activity(gi=sliced.second)) == (None, 0.3)
    assert scrape.value(BUSY, gi=sliced.first) == 4
    assert sliced.cycle().activity(gi=sliced.first) == 0.8


def test_a_burst_between_cycles_counts_as_busy_time(node):
    node.machine.create("h100")
    node.start(counters=node.counters("DCGM_FI_DEV_GPU_TEMP"))
    node.cycle()
    node.machine.load("0", 1)
    node.now += 2
    node.machine.load("0", 0)
    assert node.cycle(seconds=3).value(BUSY) == 2


def test_busy_time_falls_back_to_utilisation_and_is_otherwise_absent(node):
    node.machine.create("a100*2")
    node.machine.load("0", 0.5)
    node.add_slice(1, "3g.20gb", 0, load=1)
    node.start()
    scrape = node.cycle(3)
    assert scrape.value(BUSY, gpu=0) == 5
    assert scrape.find(BUSY, gpu=1) == []
    assert node.cycle(seconds=600).value(BUSY, gpu=0) == 5


def test_busy_time_is_neither_lost_nor_doubled_when_profiling_fails(h100):
    h100.cycle(3)
    h100.tap.fail_once("nvmlGpmSampleGet", pynvml.NVML_ERROR_UNKNOWN)
    assert h100.cycle(4).value(BUSY) == 6 * 5 * 0.5


def test_at_a_long_interval_one_instant_does_not_stand_for_all_of_it(node):
    node.machine.create("t4")
    node.start(interval="1m")
    node.cycle()
    for tick in range(1, 12):
        node.now += 5
        node.machine.load("0", 0.5 if tick == 3 else 0)
        assert node.readers[0].check() is None
    node.machine.load("0", 1)
    assert node.cycle(seconds=5).value(BUSY) == 2.5 + 5


@pytest.mark.parametrize("metric", [GRAPHICS_METRIC, None])
@pytest.mark.parametrize(
    "code", [pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_INVALID_ARGUMENT]
)
def test_a_metric_that_has_worked_is_never_written_off(h100, metric, code):
    h100.cycle(2)
    h100.tap.bend_metric(metric, nvmlReturn=code)
    assert h100.cycle(3).activity() is None
    h100.tap.hooks.clear()
    assert h100.cycle(3).activity() == 0.5
