"""A GPU that does not answer keeps its identity and loses its values."""

import json

import pynvml
import pytest

from gpuwarden.driver.worker.errors import DriverGoneError
from gpuwarden.model.sample import Outage, Sample
from rigs.health import healthy, issues

IDENTITY = {"gpuwarden_device_info", "gpuwarden_device_up", "gpuwarden_device_share_ratio"}
CONDEMNED = IDENTITY | {
    "gpuwarden_device_healthy",
    "gpuwarden_health_issue",
    "gpuwarden_health_issue_info",
}
BUSY = "gpuwarden_device_busy_seconds_total"


@pytest.fixture
def three(node):
    node.machine.create("h100*3")
    for gpu in "012":
        node.machine.load(gpu, 0.5)
    node.uuids = [gpu["uuid"] for gpu in node.machine.describe()["gpus"]]
    return node


def uuid_of(scrape, gpu):
    return scrape.one("gpuwarden_device_up", gpu=gpu, gi=None).labels.get("UUID")


def write_kernel_list(node, gpus):
    for gpu in gpus:
        folder = node.host_root / "proc/driver/nvidia/gpus" / gpu["pci_bus_id"][4:].lower()
        folder.mkdir(parents=True)
        (folder / "information").write_text(
            f"Model: \t\t NVIDIA H100\nGPU UUID: \t {gpu['uuid']}\n"
            f"Device Minor: \t {gpu['minor']}\n"
        )


def test_a_lost_gpu_and_its_slices_go_down_alone_and_come_back(three, caplog):
    gi = three.add_slice(1, "3g.40gb", 0, load=1)
    three.start()
    three.cycle(3)
    three.machine.fault("1", "lost")
    scrape = three.cycle(3)
    assert scrape.names(gpu=1) == CONDEMNED
    assert [each.value for each in scrape.find("gpuwarden_device_up", gpu=1)] == [0, 0]
    assert (uuid_of(scrape, 1), scrape.activity(gpu=0)) == (three.uuids[1], 0.5)
    assert three.tap.live_buffers == 4
    three.machine.fault("1", "none")
    scrape = three.cycle()
    assert (scrape.up(1), scrape.activity(gi=gi)) == (1, None)
    assert three.cycle().value(BUSY, gi=gi) == 15
    assert (caplog.text.count("is down"), caplog.text.count("GPU 1 is back")) == (1, 1)


def test_a_gpu_that_fails_every_reading_is_down(node):
    node.machine.create("t4")
    node.start()
    node.cycle(2)
    for function in set(node.tap.calls):
        node.tap.fail(function, pynvml.NVML_ERROR_UNKNOWN)
    scrape = node.cycle()
    assert (scrape.up(0), scrape.names(gpu=0)) == (0, CONDEMNED)


def test_a_loss_hidden_in_one_answer_withdraws_all_values(three):
    three.start(devices="g:0")
    three.tap.fail("nvmlDeviceGetPowerUsage", pynvml.NVML_ERROR_GPU_IS_LOST)
    assert three.cycle().up(0) == 0


def test_a_new_worker_does_not_make_a_lost_gpu_nameless(three):
    three.start(state_dir="/dev/null/unwritable")
    three.cycle()
    three.machine.fault("1", "lost")
    three.replace_worker()
    scrape = three.cycle()
    assert (scrape.up(1), uuid_of(scrape, 1)) == (0, three.uuids[1])


def test_an_unwritable_state_folder_is_one_warning(three, caplog):
    three.start(state_dir="/dev/null/unwritable")
    assert three.cycle(3).up(0) == 1
    assert caplog.text.count("--state-dir") == 1


def test_lost_from_the_start_it_has_its_index_until_it_answers(three):
    three.machine.fault("1", "lost")
    three.start()
    scrape = three.cycle()
    assert ([scrape.up(gpu) for gpu in range(3)], uuid_of(scrape, 1)) == ([1, 0, 1], None)
    three.machine.fault("1", "none")
    three.replace_worker()
    scrape = three.cycle()
    assert (scrape.up(1), uuid_of(scrape, 1)) == (1, three.uuids[1])


@pytest.mark.parametrize("meanwhile", ["nothing", "reboot", "other boards", "damage", "new format"])
def test_lost_from_the_start_it_is_named_from_this_boots_saved_list(three, meanwhile):
    three.start()
    three.cycle()
    path = three.folder / "simulated/gpus.json"
    if meanwhile == "reboot":
        three.boot("second")
    elif meanwhile == "other boards":
        three.machine.create("a100*3")
    elif meanwhile == "damage":
        path.write_bytes(path.read_bytes()[:40] + b"\xff")
    elif meanwhile == "new format":
        path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 2}))
    three.machine.fault("1", "lost")
    three.start()
    assert uuid_of(three.cycle(), 1) == (three.uuids[1] if meanwhile == "nothing" else None)


def test_the_first_format_of_the_saved_list_opens(node):
    node.machine.create("t4")
    node.machine.fault("0", "lost")
    (node.folder / "simulated").mkdir()
    (node.folder / "simulated/gpus.json").write_text(
        '{"version":1,"boot_id":"first","gpus":[{"index":0,"uuid":"GPU-1",'
        '"pci_bus_id":"00000000:1A:00.0","model":"Tesla T4","minor":4}]}'
    )
    node.start()
    assert node.cycle().value("gpuwarden_device_info", UUID="GPU-1", minor=4) == 1


@pytest.mark.parametrize("listing", ["true", "unreadable UUID", "other order", "one too few"])
def test_lost_from_the_start_it_is_named_by_the_kernel_if_the_lists_agree(three, listing):
    gpus = three.machine.describe()["gpus"]
    if listing == "unreadable UUID":
        gpus[1]["uuid"] = "GPU-????????-????-????-????-????????????"
    elif listing == "other order":
        gpus[0]["uuid"], gpus[1]["uuid"] = gpus[1]["uuid"], gpus[0]["uuid"]
    write_kernel_list(three, gpus[:2] if listing == "one too few" else gpus)
    three.machine.fault("1", "lost")
    three.start()
    labels = three.cycle(2).one("gpuwarden_device_info", gpu=1).labels
    assert labels.get("UUID") == (three.uuids[1] if listing == "true" else None)
    agrees = listing in ("true", "unreadable UUID")
    assert labels.get("pci_bus_id") == ("00000000:2B:00.0" if agrees else None)


def test_a_gpu_that_leaves_the_list_stays_down_while_another_takes_its_index(three):
    three.start()
    three.cycle(2)
    three.machine.fault("0", "unlisted")
    three.replace_worker()
    scrape = three.cycle(2)
    assert {
        (each.labels["gpu"], each.labels["UUID"], each.value)
        for each in scrape.find("gpuwarden_device_up")
    } == {("0", three.uuids[0], 0), ("0", three.uuids[1], 1), ("1", three.uuids[2], 1)}
    assert scrape.value(BUSY, UUID=three.uuids[2]) == 5


def test_a_reloaded_driver_needs_a_new_worker_and_has_new_constants(three):
    three.start()
    three.cycle()
    three.machine.load_driver("595.80")
    with pytest.raises(DriverGoneError, match="reloaded"):
        three.cycle()
    three.agent.take(Outage("reloaded"))
    three.agent.publish(three.agent.observe())
    scrape = three.scrape()
    assert (scrape.value("gpuwarden_source_up", source="nvml"), scrape.names(gpu=0)) == (
        0,
        IDENTITY,
    )
    three.replace_worker()
    scrape = three.cycle()
    assert scrape.one("gpuwarden_device_info", gpu=0).labels["minor"] == "2"
    assert scrape.value("DCGM_FI_DEV_GPU_TEMP", gpu=0, DCGM_FI_DRIVER_VERSION="595.80") == 32


def test_a_check_between_cycles_reports_nothing_until_an_xid_or_a_loss(three):
    three.start()
    three.cycle()
    assert three.readers[0].check() is None
    three.machine.fault("0", "xid=31")
    three.pass_on_events()
    assert three.readers[0].check().status == "up"
    assert three.readers[0].check() is None
    three.machine.fault("0", "lost")
    assert three.readers[0].check().status == "lost"


def test_values_go_within_ten_seconds_whatever_becomes_of_the_workers(three):
    three.start(interval="1h")
    three.cycle()
    for seconds, expected in ((5, [1, 1, 1]), (4.9, [1, 0, 1])):
        three.now += seconds
        three.agent.take(Sample(three.now, 3, (), alive=(0, 2)))
        three.agent.publish(three.agent.observe())
        assert [three.scrape().up(gpu) for gpu in range(3)] == expected
    assert three.scrape().names(gpu=1) == IDENTITY


def test_the_xid_that_comes_with_a_loss_is_kept_and_logged(three, caplog):
    def fall_off_the_bus(real, *args):
        three.tap.hooks.clear()
        three.machine.fault("0", "xid=79")
        three.machine.fault("0", "lost")
        return real(*args)

    three.machine.fault("0", "gpm")
    three.start()
    three.cycle()
    three.tap.hooks["nvmlDeviceGetPowerUsage"] = fall_off_the_bus
    assert three.cycle().up(0) == 0
    assert "its last XID was 79" in caplog.text
    assert "stopped failing" not in caplog.text
    three.machine.fault("0", "none")
    assert three.cycle().value("DCGM_FI_DEV_XID_ERRORS", gpu=0) == 79


@pytest.mark.parametrize(
    ("function", "label"), [("nvmlDeviceGetName", "model"), ("nvmlDeviceGetMinorNumber", "minor")]
)
def test_a_failing_detail_of_the_identity_costs_only_its_label(three, function, label):
    three.start(devices="g:0")
    three.tap.fail(function, pynvml.NVML_ERROR_UNKNOWN)
    scrape = three.cycle()
    assert scrape.up(0) == 1
    assert label not in scrape.one("gpuwarden_device_info").labels
    three.tap.hooks.clear()
    assert label in three.cycle().one("gpuwarden_device_info").labels


@pytest.mark.parametrize("has_new_worker", [False, True])
def test_a_gpu_that_is_given_to_vfio_and_back_is_never_lost(three, caplog, has_new_worker):
    three.start(host_root=None, expect_gpus=3)
    three.cycle(2)
    three.machine.fault("1", "vfio")
    if has_new_worker:
        three.replace_worker()
    scrape = three.cycle(10)
    assert scrape.names(UUID=three.uuids[1]) == IDENTITY
    assert scrape.value("gpuwarden_node_healthy") == 1
    assert "the driver vfio-pci has it" in caplog.text
    assert three.agent.cycle.known_uuids() == {three.uuids[0], three.uuids[2]}
    three.machine.fault("1", "none")
    assert issues(three.cycle()) == []
    three.replace_worker()
    assert healthy(three.cycle()) == [1, 1, 1]


def test_a_gpu_that_does_not_come_back_from_vfio_is_lost(three):
    three.start(host_root=None)
    three.cycle()
    three.machine.fault("1", "lost")
    assert issues(three.cycle()) == [("lost", "reboot")]
    three.machine.fault("1", "vfio")
    assert issues(three.cycle()) == []
    three.machine.fault("1", "none")
    three.machine.fault("1", "lost")
    assert issues(three.cycle(7)) == [("lost", "reboot")]
