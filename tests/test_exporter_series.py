"""dcgm-exporter's series."""

import json
import re
import signal
from pathlib import Path

import pytest
from msgspec.structs import replace

from gpuwarden.dcgm_exporter.flags import parse_flags
from gpuwarden.dcgm_exporter.series import derived, watches
from gpuwarden.dcgm_exporter.series.error_classes import ERROR_CLASSES
from gpuwarden.dcgm_exporter.series.history import RecentHistory
from gpuwarden.dcgm_exporter.series.watches import evaluate_watches
from gpuwarden.dcgm_exporter.source import ExporterSource
from gpuwarden.model.devices import Gpu
from gpuwarden.model.health import XidCount
from gpuwarden.model.sample import Readings
from gpuwarden.model.snapshot import Device
from rigs import node as node_rig
from rigs.agent import COMMAND, run
from rigs.scheduled import dra, plugin, uid_of

POWER, USED = "DCGM_FI_DEV_POWER_USAGE", "DCGM_FI_DEV_FB_USED"
XIDS, HEALTH = "DCGM_EXP_XID_ERRORS_COUNT", "DCGM_EXP_GPU_HEALTH_STATUS"


@pytest.fixture
def start(scheduled, monkeypatch):
    """The in-process node, with dcgm-exporter's words on top of its own settings."""

    def begin(*words):
        def load(*args):
            theirs = ExporterSource(parse_flags(words, {}), {"NODE_NAME": "n1"}).first
            keys = ("counters", "hardware", "devices")
            return replace(real(*args), **{key: getattr(theirs, key) for key in keys})

        monkeypatch.setattr(node_rig, "load_settings", load)
        scheduled.start()

    real = node_rig.load_settings
    scheduled.machine.create("h100*2")
    scheduled.machine.add_slice("1", "1g.10gb", 0)
    scheduled.machine.add_slice("1", "3g.40gb", 4)
    return begin


@pytest.mark.parametrize(
    ("selector", "devices"),
    [
        ("f", {("0", None), ("1", "1"), ("1", "7")}),
        ("g", {("0", None), ("1", None)}),
        ("i", {("1", "1"), ("1", "7")}),
        ("g:1+i", {("1", None), ("1", "1"), ("1", "7")}),
    ],
)
def test_slices_repeat_their_gpus_values(scheduled, start, selector, devices, promtool):
    start("-d", selector)
    scrape = scheduled.cycle(2)
    ids = {each["profile"]: str(each["gi"]) for each in scheduled.gpu(1)["slices"]}
    spelled = {"1": ids["3g.40gb"], "7": ids["1g.10gb"], None: None}
    assert scrape.devices(POWER) == {(gpu, spelled[gi]) for gpu, gi in devices}
    assert len({each.value for each in scrape.find(POWER, gpu=1)}) == 1
    assert not scrape.find("DCGM_FI_DEV_GPU_UTIL", gpu=1)
    assert all(e.labels["Hostname"] == e.labels["hostname"] == "n1" for e in scrape.find(POWER))
    assert not [line for line in promtool(scrape.text) if line.startswith("gpuwarden_")]


def test_a_profile_is_spelled_from_its_sizes(scheduled, start):
    scheduled.machine.add_slice("0", "7g.80gb", 0)
    start()
    scrape = scheduled.cycle()
    size = -(-scrape.value("gpuwarden_device_memory_total_bytes", gpu=0) // 2**30)
    assert scrape.one(POWER, gpu=0).labels["GPU_I_PROFILE"] == f"7g.{size:.0f}gb" != "7g.80gb"


def test_the_old_namespace_and_the_pods_own_labels(scheduled, start):
    start("-k", "-o", "-rbmn", "-f", "/etc/dcgm-exporter/1.x-compatibility-metrics.csv")
    scheduled.give("a", plugin(scheduled.gpu(0)["uuid"]))
    own = {"app.io/x": "1", "app_io/x": "2", "gpu": "3", "9": '"4"'}
    scheduled.watch("a", labels=tuple(sorted(own.items())))
    labels = scheduled.cycle(2).one("dcgm_power_usage", gpu=0).labels
    assert labels.keys().isdisjoint({"UUID", "pod", "pod_uid", "node_name"})
    assert (
        labels.items()
        >= {
            "uuid": scheduled.gpu(0)["uuid"],
            "modelName": "NVIDIA-H100-80GB-HBM3",
            "pod_name": "a",
            "pod_namespace": "ns",
            "container_name": "main",
            "app_io_x": "1",
            "pod_label_app_io_x": "2",
            "pod_label_gpu": "3",
            "pod_label_9": '"4"',
        }.items()
    )


@pytest.mark.parametrize("is_on", [True, False])
def test_sharers_get_series_only_with_virtual_gpus(scheduled, start, is_on):
    start("-k", f"--kubernetes-virtual-gpus={is_on}")
    uuid = scheduled.gpu(0)["uuid"]
    for pid, (pod, replicas) in enumerate({"a": (0, 1), "b": (2,)}.items(), start=1):
        scheduled.give(pod, plugin(*(f"{uuid}::{each}" for each in replicas)))
        scheduled.watch(pod)
        scheduled.process(pid, pod)
        scheduled.machine.load("0", 0.2, pid=pid, memory=pid * 2**30)
    scrape = scheduled.cycle(2)
    power = [(e.labels.get("pod"), e.labels.get("vgpu")) for e in scrape.find(POWER, gpu=0)]
    assert power == ([("a", "0"), ("a", "1"), ("b", "2")] if is_on else [(None, None)])
    used = {each.labels.get("pod_uid"): each.value for each in scrape.find(USED, gpu=0)}
    assert used == {None: 3072} | ({uid_of("a"): 1024, uid_of("b"): 2048} if is_on else {})
    assert len(scrape.find(USED, gpu=0)) == len(used)


@pytest.mark.parametrize("is_on", [True, False])
def test_dra_is_named_on_request(scheduled, start, is_on):
    start("-k", f"--kubernetes-enable-dra={is_on}")
    scheduled.give("a", dra("claim", f"gpu-{scheduled.gpu(0)['minor']}"))
    labels = scheduled.cycle(2).one(POWER, gpu=0).labels
    assert (labels.get("pod"), labels.get("dra_claim_name")) == (
        ("a", "claim") if is_on else (None, None)
    )


def test_the_six_derived_families_and_jobs_under_a_link_of_the_old_name(
    serve, machine, tmp_path, promtool
):
    machine.create("h100*3")
    machine.add_slice("2", "3g.40gb", 4)
    (tmp_path / "c.csv").write_text("".join(f"{each.name}, counter\n" for each in derived.DERIVED))
    (tmp_path / "jobs").mkdir()
    (tmp_path / "jobs/0").write_text('17"\n\n17"\n')
    (link := tmp_path / "dcgm-exporter").symlink_to(COMMAND)
    agent = serve(
        "-f", tmp_path / "c.csv", "-hpc-job-mapping-dir", tmp_path / "jobs", command=[link]
    )
    scrape = agent.until(
        lambda found: len(found.find(XIDS)) == 3 and found.find(XIDS, hpc_job='17"')
    )
    assert {(e.labels["window_size_in_ms"], e.value) for e in scrape.find(XIDS)} == {("300000", 0)}
    assert [each.value for each in scrape.find(HEALTH, gi=None)] == [0] * 33
    peers = scrape.find("DCGM_EXP_P2P_STATUS", gpu=0)
    assert [(e.labels["link_status"], e.value) for e in peers] == [("OK", 0), ("NotSupported", 5)]
    assert scrape.value("DCGM_EXP_CLOCK_EVENTS_COUNT", gpu=0, clock_event="gpu_idle") >= 1

    machine.load("0", 0.5)
    machine.fault("1", "xid=31*2")
    machine.fault("2", "xid=48")
    # The first reading that counts busy time may have read the clock events before the load.
    busy = "gpuwarden_device_busy_seconds_total"
    first = agent.until(lambda found: found.value(busy, gpu=0)).value(busy, gpu=0)
    agent.until(lambda found: (found.value(busy, gpu=0) or 0) > first)
    # Each GPU's XIDs come from a thread of their own, apart from the readings.
    agent.until(lambda found: found.value(XIDS, gpu=1, xid=31) == 2 and found.find(XIDS, xid=48))
    machine.load("0", 0)
    scrape = agent.until(
        lambda found: found.find("DCGM_EXP_CLOCK_EVENTS_TOTAL", gpu=0, clock_event="gpu_idle")
    )
    for family in (XIDS, "DCGM_EXP_XID_ERRORS_TOTAL"):
        assert (scrape.value(family, gpu=1, xid=31), scrape.value(family, gpu=2, xid=48)) == (2, 1)
    bad = {
        (e.labels["gpu"], e.labels["health_watch"], e.value) for e in scrape.find(HEALTH) if e.value
    }
    assert bad == {("1", "MEM", 10), ("2", "ALL", 20)}
    assert not [line for line in promtool(scrape.text) if line.startswith("gpuwarden_")]


def device(at, xids=(), **values):
    board = Readings({getattr(derived, key): value for key, value in values.items()})
    return Device(Gpu(0, "GPU-0"), None, True, 1, board, board, None, True, 0, 0, at, xids=xids)


def test_xids_leave_the_window_and_old_ones_count_once():
    history = RecentHistory(began=1000)
    history.take([device(1000, (XidCount(31, 50, 990),))], 1000)
    history.take([gpu := device(1100, (XidCount(31, 53, 1100),))], 1100)
    assert (history.xids(gpu, 300), history.xids(gpu, 60)) == ({31: 4}, {31: 3})
    history.take([gpu], 1401)
    assert not history.xids(gpu, 300)


def test_a_clock_event_counts_for_each_reading_and_totals_each_beginning():
    history = RecentHistory(began=0)
    for at, bits in enumerate([4, 4, 0, 4, 5]):
        for _ in range(2):  # a page without a new reading
            history.take([device(at * 30, CLOCK_REASONS=bits)], at * 30)
    assert history.clock_events("GPU-0", 100) == {"power_cap": 3, "gpu_idle": 1}
    assert history.clock_totals["GPU-0"] == {"power_cap": 1, "gpu_idle": 1}


def test_cycles_for_a_faster_field_do_not_raise_the_count_of_clock_events():
    history = RecentHistory(began=0)
    for at in range(90):
        history.take([device(at, CLOCK_REASONS=4)], at)
    assert history.clock_events("GPU-0", 300, period=30) == {"power_cap": 3}


def test_growing_counters_warn():
    history = RecentHistory(began=0)
    history.take([device(0, THERMAL_TIME=5, POWER_TIME=5)], 0)
    history.take([gpu := device(60, THERMAL_TIME=6, POWER_TIME=5)], 60)
    assert [e.watch for e in evaluate_watches([gpu], history, 300) if e.status] == ["THERMAL"]
    assert evaluate_watches([replace(gpu, up=False)], history, 300) == []


def test_a_reload_keeps_the_history_and_asks_for_no_restart(exporter, machine, tmp_path):
    machine.create("h100")
    (counters := tmp_path / "c.csv").write_text(f"{XIDS}, gauge\n")
    agent = exporter("-f", counters, "-c", 300)
    agent.until(lambda found: found.find(XIDS))
    machine.fault("0", "xid=31*2")
    agent.until(lambda found: found.value(XIDS, xid=31) == 2)
    counters.write_text(f"{XIDS}, gauge\n{POWER}, gauge\n")
    agent.process.send_signal(signal.SIGHUP)
    assert agent.until(lambda found: found.find(POWER)).value(XIDS, xid=31) == 2
    assert "restart to use" not in agent.log
    bundle = run("doctor", "--bundle", "-", GPUWARDEN_STATE_DIR=tmp_path / "state").stdout
    assert json.loads(bundle)["settings"]["hardware"]["options"]["xid_window_ms"] == 300_000


def test_links_have_dcgm_exporters_labels_once_for_each_gpu(scheduled, start):
    state = "DCGM_FI_DEV_NVLINK_GET_STATE"
    start("-f", str(scheduled.counters(state, "DCGM_FI_DRIVER_VERSION, label")))
    scrape = scheduled.cycle()
    assert [len(scrape.find(state, gpu=gpu)) for gpu in (0, 1)] == [18, 18]
    assert scrape.one(state, gpu=1, nvlink=17).labels.keys() == {
        *("nvlink", "gpu", "gpu_uuid", "pci_bus_id", "device", "model_name"),
        *("Hostname", "hostname", "DCGM_FI_DRIVER_VERSION"),
    }


def test_a_watch_has_the_severity_and_category_of_its_error(scheduled, start):
    start("-f", str(scheduled.counters(HEALTH)))
    scheduled.cycle()
    scheduled.machine.fault("0", "xid=95")
    scrape = scheduled.cycle()
    labels = [scrape.one(HEALTH, gpu=0, health_watch=each).labels for each in ("ALL", "PCIE")]
    found = [(each["health_error_severity"], each["health_error_category"]) for each in labels]
    assert found == [("ISOLATE", "SOFTWARE_XID"), ("NONE", "NONE")]


def test_every_error_code_has_a_severity_and_category():
    source = Path(watches.__file__).read_text()
    words = set(re.findall(r'"([A-Z][A-Z0-9_]+)"', source))
    assert words - set(watches._WATCHES) == ERROR_CLASSES.keys()
