"""The PCIe link's width and its replays."""

import pytest

from rigs.signals import found, messages, restart, run, stage, start, stays

NARROW, REPLAYS = ["0 pcie_narrow inspect"], ["0 pcie_replays inspect"]


def test_an_idle_links_lower_generation_is_no_issue(node):
    start(node, "h100", "0 pcie-idle")
    stays(node, 120)


def test_a_link_that_saves_power_is_judged_under_load_only(node):
    start(node, "h100", "0 pcie-idle", "0 pcie-width=4")
    stays(node, 90)
    node.machine.load("0", 0.5)
    (message,) = messages(run(node, 60))
    assert message.startswith("The PCIe link uses only 4 of its 16 lanes (GPU 0, since ")
    node.machine.load("0", 0)
    stays(node, 90, NARROW)


@pytest.mark.parametrize(("width", "expected"), [(8, []), (4, NARROW)])
def test_a_narrow_slot_is_no_issue(node, width, expected):
    start(node, "t4", f"0 pcie-width={width}")
    address = node.machine.describe()["gpus"][0]["pci_bus_id"][4:].lower()
    link = node.machine.folder / "sys/bus/pci/devices" / address
    (port := node.machine.folder / "sys/devices/pci0000:00/0000:00:01.0").mkdir(parents=True)
    (port / "max_link_width").write_text("8\n")
    link.symlink_to(link.rename(port / address))
    assert found(run(node, 90)) == expected


def test_a_superchip_does_not_depend_on_its_link(node):
    start(node, "gb10", "0 pcie-width=1")
    stays(node, 60)


def test_a_guest_goes_by_what_it_has_seen(node):
    start(node, "a100-vm", "0 pcie-width=8")
    stays(node, 60)
    stage(node, "0 pcie-width=4")
    restart(node)
    assert found(run(node, 60)) == NARROW


def add_replays(node, count):
    stage(node, f"0 pcie-replays={count}")
    node.now += 1
    stage(node, "0 none")


@pytest.mark.parametrize(("count", "expected"), [(31, []), (32, REPLAYS)])
def test_sixteen_lanes_of_generation_5_may_replay_31_packets_a_minute(node, count, expected):
    start(node, "h100")
    add_replays(node, count)
    stays(node, 50, expected)
    assert found(run(node, 20)) == []


def test_replays_under_load_are_not_held_against_an_idle_link(node):
    start(node, "h100")
    node.machine.load("0", 1)
    run(node, 60)
    add_replays(node, 20)
    node.machine.load("0", 0)
    stage(node, "0 pcie-idle")
    stays(node, 120)


def test_old_replays_are_no_issue(node):
    node.machine.create("h100")
    add_replays(node, 10**6)
    node.start()
    stays(node, 90)
