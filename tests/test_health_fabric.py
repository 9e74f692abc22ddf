"""The NVLink fabric, and Fabric Manager."""

import shutil

import pytest

from gpuwarden.health.tracker import REPAIR
from rigs.health import healthy
from rigs.signals import found, reset, restart, run, stage, start, stays, uuid_of

NOT_STARTED = ["0 fabric_not_started reboot"]
MANAGER_DOWN = ["node fabric_manager_down reboot"]


def remove(node, *patterns):
    for path in (each for pattern in patterns for each in node.machine.folder.glob(pattern)):
        shutil.rmtree(path)


def test_the_fabric_has_five_minutes_from_the_drivers_load(node):
    start(node, "h100", "0 fabric=not-started", age=200)
    stays(node, 100)
    assert found(run(node, 40)) == NOT_STARTED


def test_a_new_load_of_the_driver_gives_it_five_more(node):
    start(node, "h100")
    node.machine.load_driver()
    node.replace_worker()
    stage(node, "0 fabric=not-started")
    stays(node, 300)
    assert found(run(node, 60)) == NOT_STARTED


def test_a_kernel_that_drops_its_caches_gives_it_no_more(node):
    start(node, "h100")
    run(node, 300)
    for folder in ("sys/module/nvidia", "proc/driver/nvidia"):
        (node.machine.folder / folder).touch()
    stage(node, "0 fabric=failed")
    assert found(run(node, 60)) == ["0 fabric_failed reboot"]


def test_without_the_load_time_they_run_from_the_first_reading(node):
    start(node, "h100", "0 fabric=not-started", options={"host_root": node.host_root})
    stays(node, 300)
    assert found(run(node, 40)) == NOT_STARTED


def test_a_clock_that_was_set_forward_does_not_shorten_them(node):
    node.machine.create("h100", age=10**6)
    stage(node, "0 fabric=not-started")
    (node.machine.folder / "proc/uptime").write_text("60.00 60.00\n")
    node.start(host_root=None)
    stays(node, 240)


def test_a_gpu_has_time_to_join_again_after_its_reset(node):
    start(node, "h100*2")
    reset(node, 0, "0 fabric=in-progress")
    stays(node, 110)
    assert found(run(node, 60)) == ["0 fabric_stuck reboot"]


@pytest.mark.parametrize(
    ("driver", "fault", "issue"),
    [
        ("535.183.01", "failed", "fabric_failed reboot"),
        ("570.86.10", "unhealthy", "fabric_unhealthy reboot"),
        ("570.86.10", "degraded", "fabric_degraded inspect"),
    ],
)
def test_an_older_driver_tells_without_the_summary(node, driver, fault, issue):
    node.machine.create("h100")
    node.machine.load_driver(driver)
    stage(node, f"0 fabric={fault}")
    node.start(host_root=None, interval="30s")
    assert found(run(node, 390)) == [f"0 {issue}"]


def test_a_host_with_partitions_rests_in_progress(node):
    start(node, "h100*2")
    stage(node, "node fabric-partitions")
    assert healthy(stays(node, 120)) == [1, 1]


def test_in_progress_condemns_nothing_while_the_mode_is_unknown(node):
    start(node, "h100", "node fabric-partitions")
    remove(node, "proc/*/root")
    assert found(run(node, 60)) == ["0 fabric_stuck inspect"]
    config = node.machine.folder / "usr/share/nvidia/nvswitch/fabricmanager.cfg"
    config.parent.mkdir(parents=True)
    config.write_text("# FABRIC_MODE=0\nFABRIC_MODE_RESTART=0\nFABRIC_MODE=1\n")
    assert found(run(node, 20)) == []


def test_slices_need_no_fabric(node):
    start(node, "h100", "0 fabric=in-progress", "node fabric-manager-dead")
    node.add_slice(0, "3g.40gb", 0)
    stays(node, 90)


@pytest.mark.parametrize("model", ["h100", "a100"])
def test_a_dead_fabric_manager_is_the_nodes_issue_and_resets_no_gpu(node, model):
    start(node, f"{model}*8", nvswitch=True)
    stage(node, "node fabric-manager-dead", "all nvlink-down=4")

    def spares_the_gpus(scrape):
        assert healthy(scrape) == [1] * 8

    assert found(run(node, 60, each=spares_the_gpus)) == MANAGER_DOWN
    (issue,) = node.agent.snapshot.node.issues
    assert issue.stops_auto_reset
    restart(node)
    stays(node, 60, MANAGER_DOWN)
    assert node.agent.snapshot.node.issues == (issue,)
    stage(node, "node none", "all none")
    assert found(run(node, 20)) == []


def test_fabric_manager_has_five_minutes_to_start(node):
    start(node, "h100", "node fabric-manager-dead", age=0)
    stays(node, 300)
    assert found(run(node, 45)) == MANAGER_DOWN


def test_it_is_missed_where_it_ran_although_the_switches_are_not_on_the_bus(node):
    node.machine.create("b200", age=3600)
    remove(node, "sys/bus/pci/devices/0000:0[5-8]:00.0")
    node.start(host_root=None)
    stays(node, 30)
    stage(node, "node fabric-manager-dead")
    assert found(run(node, 60)) == MANAGER_DOWN


@pytest.mark.parametrize(
    "unseen", ["proc/2", "sys/bus/pci/devices/0000:0[5-8]:00.0"], ids=["processes", "switches"]
)
def test_fabric_manager_is_not_missed_without_proof(node, unseen):
    node.machine.create("h100", age=3600)
    stage(node, "node fabric-manager-dead")
    remove(node, unseen)
    node.start(host_root=None)
    stays(node, 90)


@pytest.mark.parametrize(
    ("call", "change"),
    [
        ("VirtualizationMode", lambda _, mode: setattr(mode._obj, "value", 1)),
        ("Name", lambda _, name, size: setattr(name, "value", b"NVIDIA GB200")),
    ],
    ids=["guest", "gb200"],
)
def test_nor_where_it_runs_elsewhere(node, call, change):
    node.machine.create("b200", age=3600)
    stage(node, "node fabric-manager-dead")
    node.start(host_root=None)
    node.tap.bend(f"nvmlDeviceGet{call}", change)
    stays(node, 90)


def test_nor_during_a_repair(node):
    start(node, "h100*2")
    node.agent.health.fence(uuid_of(node, 0), REPAIR)
    stage(node, "node fabric-manager-dead")
    stays(node, 90)
