"""GPUs that the kernel knows of and NVML does not."""

import shutil
import sys

import pytest

from gpuwarden.health import missing_gpus
from rigs.health import clear, healthy, issues, look, node_issues, reboot, restart, xids

UUID = "GPU-11111111-2222-3333-4444-555555555555"
ELSEWHERE = "00000000:E1:00.0"
MISSING = [("missing", "reboot")]


@pytest.fixture
def bus(node):
    """Creates three GPUs, and gives the bus id of the second."""
    node.machine.create("h100*3")
    return node.machine.describe()["gpus"][1]["pci_bus_id"]


def down(scrape):
    found = scrape.find("gpuwarden_device_up")
    return [each.labels.get("pci_bus_id") for each in found if not each.value]


@pytest.mark.parametrize("fault", ["unlisted", "missing", "init-failed", "off-bus"])
def test_it_is_down_and_unhealthy_until_nvml_lists_it(node, bus, fault, promtool):
    node.machine.fault("1", fault)
    scrape = restart(node)
    assert (down(scrape), issues(scrape), healthy(scrape)) == ([bus], MISSING, [1, 1, 0])
    assert issues(scrape, pci_bus_id=bus) == MISSING
    assert not [line for line in promtool(node.agent.page.body.plain.decode()) if "warden" in line]
    node.machine.fault("1", "none")
    node.replace_worker()
    scrape = node.cycle()
    assert (down(scrape), issues(scrape), healthy(scrape)) == ([], [], [1, 1, 1])


def test_it_has_the_uuid_that_the_driver_knows_and_no_index(node, bus):
    node.machine.fault("1", "missing")
    (series,) = restart(node).find("gpuwarden_device_up", pci_bus_id=bus)
    uuid = node.machine.describe()["gpus"][1]["uuid"]
    assert series.labels == {"UUID": uuid, "pci_bus_id": bus, "node_name": "node"}


@pytest.mark.parametrize("kept", ["sys", "proc/driver"])
def test_either_of_the_hosts_lists_is_enough(node, bus, kept):
    node.machine.fault("1", "missing")
    shutil.copytree(node.machine.folder / kept, node.host_root / kept, symlinks=True)
    assert down(restart(node, host_root=node.host_root)) == [bus]


@pytest.mark.parametrize("fault", ["vfio", "virtual-function", "hidden"])
def test_one_that_is_not_nvmls_to_see_is_not_missing_and_counts_as_present(node, bus, fault):
    node.machine.fault("1", fault)
    for xid in (13, 48) if fault != "virtual-function" else ():
        node.machine.log(f"NVRM: Xid (PCI:{bus[4:-2].lower()}): {xid}, x")
    restart(node, expect_gpus=3)
    scrape = node.cycle(20)
    assert (down(scrape), issues(scrape), node_issues(scrape)) == ([], [], [])
    assert scrape.value("gpuwarden_node_healthy") == 1
    assert node_issues(restart(node, expect_gpus=4)) == [("too_few_gpus", "reboot")]


def test_one_that_is_hidden_later_in_the_boot_still_counts_as_present(node, bus):
    restart(node, expect_gpus=3)
    node.machine.fault("1", "hidden")
    restart(node, expect_gpus=3)
    scrape = node.cycle(20)
    assert (issues(scrape), node_issues(scrape)) == ([], [])
    assert node_issues(restart(node, expect_gpus=4)) == [("too_few_gpus", "reboot")]


@pytest.mark.parametrize(
    ("visible", "fault"),
    [("all", "missing"), ("management.nvidia.com/gpu=all", "missing"), ("void", "init-failed")],
)
def test_one_that_the_runtime_left_out_as_broken_does_not_count(node, bus, visible, fault):
    node.environ["NVIDIA_VISIBLE_DEVICES"] = visible
    restart(node)
    node.stop()
    node.machine.reboot()
    node.machine.fault("1", fault)
    node.machine.fault("1", "hidden")
    (node.machine.folder / "dev/kmsg").write_text("")
    assert node_issues(restart(node)) == [("fewer_gpus_than_before", "inspect")]
    assert ("too_few_gpus", "reboot") in node_issues(restart(node, expect_gpus=3))


def test_one_that_the_driver_was_told_to_leave_out_is_not_missing(node, bus):
    node.machine.fault("1", "missing")
    path = node.machine.folder / f"proc/driver/nvidia/gpus/{bus[4:].lower()}/information"
    path.write_text(path.read_text().replace("No\n", "Yes\n"))
    assert down(restart(node)) == []


@pytest.mark.parametrize(("visible", "count"), [("0,2", 0), (UUID, 0), ("all", 1), ("void", 1)])
def test_a_container_that_asked_for_some_gpus_misses_none(node, bus, visible, count):
    node.machine.fault("1", "unlisted")
    node.environ["NVIDIA_VISIBLE_DEVICES"] = visible
    assert len(down(restart(node))) == count


def test_a_hidden_gpu_is_missing_once_it_falls_off_the_bus_but_not_for_one_bad_start(node, bus):
    node.machine.fault("1", "hidden")
    node.machine.log(f"NVRM: GPU {bus[4:].lower()}: RmInitAdapter failed! (0x62:0x40:1860)")
    assert down(restart(node)) == []
    node.machine.log(f"NVRM: GPU {bus[4:].lower()}: GPU has fallen off the bus.")
    assert down(look(node)) == [bus]


def test_a_gpu_that_is_not_watched_is_not_missing_and_has_no_xids(node, bus):
    node.machine.fault("1", "xid=79")
    scrape = restart(node, devices="g:0")
    assert (down(scrape), issues(scrape), xids(scrape)) == ([], [], {})


def test_a_gpu_that_was_listed_in_this_boot_is_lost_and_not_also_missing(node, bus):
    restart(node)
    node.machine.fault("1", "missing")
    assert issues(restart(node)) == issues(node.cycle(20)) == [("lost", "reboot")]


def test_the_kernel_log_alone_tells_of_one_that_failed_at_boot(node, bus):
    node.machine.log("NVRM: GPU 0000:e1:00.0: RmInitAdapter failed! (0x62:0x40:1860)")
    scrape = restart(node)
    assert (down(scrape), issues(scrape)) == ([ELSEWHERE], MISSING)
    assert down(restart(node)) == [ELSEWHERE]
    (cleared,) = clear(node, "0000:e1:00.0")
    assert ([each.reason for each in cleared.cleared], down(node.cycle())) == (["missing"], [])


def test_its_xid_is_counted_once_and_logged(node, bus, caplog):
    restart(node)
    node.machine.log(f"NVRM: GPU at PCI:0000:e1:00: {UUID}")
    node.machine.log("NVRM: Xid (PCI:0000:e1:00): 79, GPU has fallen off the bus.")
    for scrape in (look(node), restart(node)):
        assert xids(scrape, pci_bus_id=ELSEWHERE, UUID=UUID) == {79: 1}
        assert issues(scrape) == [*MISSING, ("xid_79", "reboot")]
    assert f"GPU {ELSEWHERE}, which NVML does not list, had XID 79" in caplog.text


def test_its_xids_stay_with_it_when_it_comes_back(node, bus):
    node.machine.fault("1", "unlisted")
    node.machine.log(f"NVRM: Xid (PCI:{bus[4:-2].lower()}): 62, x")
    restart(node)
    node.machine.fault("1", "none")
    node.replace_worker()
    scrape = node.cycle()
    assert (xids(scrape, gpu=1), issues(scrape)) == ({62: 1}, [("xid_62", "reset")])


def test_clearing_does_not_hide_one_that_is_still_on_the_bus(node, bus):
    node.machine.fault("1", "init-failed")
    restart(node)
    (result,) = clear(node, bus)
    assert (result.cleared, [each.reason for each in result.remaining]) == ((), ["missing"])


def test_one_that_is_still_missing_after_a_reboot_is_to_be_replaced(node, bus):
    node.machine.fault("1", "missing")
    restart(node)
    node.stop()
    node.machine.reboot()
    node.machine.fault("1", "missing")
    assert issues(restart(node)) == [("missing", "replace")]
    assert issues(reboot(node)) == []
    node.stop()
    node.machine.reboot()
    node.machine.fault("1", "missing")
    assert issues(restart(node)) == MISSING


def test_one_that_turns_up_has_time_to_reach_nvml_or_another_driver(node, bus):
    node.machine.fault("1", "vfio")
    restart(node)
    searches = []
    node.agent.health.node.missing.search = lambda: searches.append(node.now)
    node.machine.fault("1", "none")
    node.machine.fault("1", "unlisted")
    assert down(node.cycle(int(missing_gpus.GRACE / 5))) == []
    assert searches
    assert down(node.cycle(4)) == [bus]
    node.cycle(60, seconds=60)
    assert len(searches) < 12


def test_a_running_agent_finds_it_again_by_itself(serve, machine):
    machine.create("t4*2")
    machine.fault("1", "vfio")
    command = "from gpuwarden.health import host_reader as h; h.PERIOD = 0.3; "
    command += "from gpuwarden.cli.main import main; main()"
    agent = serve(command=(sys.executable, "-c", command, "serve"))
    agent.until(lambda scrape: scrape.value("gpuwarden_node_healthy") == 1)
    machine.fault("1", "none")
    assert issues(agent.until(lambda scrape: healthy(scrape) == [1, 1])) == []


def test_it_is_found_although_nvml_lists_no_gpu_at_all(serve, machine):
    machine.create("t4")
    machine.fault("0", "init-failed")
    scrape = serve("--expect-gpus", "1").until(issues)
    assert (issues(scrape), node_issues(scrape)) == (MISSING, [("too_few_gpus", "reboot")])


def test_its_action_can_be_lowered(node, bus):
    node.machine.fault("1", "missing")
    scrape = restart(node, issue_actions="missing=inspect")
    assert (down(scrape), healthy(scrape)) == ([bus], [1, 1])
    assert issues(scrape) == [("missing", "inspect")]


def test_lists_that_cannot_be_read_leave_the_nodes_health_unknown(node, bus):
    (node.host_root / "sys/bus/pci").mkdir(parents=True)
    (node.host_root / "sys/bus/pci/devices").symlink_to("devices")
    scrape = restart(node, host_root=node.host_root)
    assert (healthy(scrape), scrape.value("gpuwarden_node_healthy")) == ([1, 1, 1], None)
    assert scrape.value("gpuwarden_source_up", source="health_checks") == 0
