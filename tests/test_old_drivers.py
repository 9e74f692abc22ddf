"""Drivers whose library differs from today's, and errors that are not the GPU's fault."""

import json

import pynvml
import pytest

from rigs.health import issues
from rigs.slurm import write

VERSIONS = ["470.256.02", "515.105.01", "535.54.03", "535.86.10", "535.98", "535.104.05"]


@pytest.mark.parametrize("version", VERSIONS)
def test_every_process_is_listed_with_its_own_memory(node, version):
    node.machine.create("a100")
    node.machine.load_driver(version)
    # More than the first buffer holds.
    expected = {pid: pid * 2**20 for pid in range(100, 120)}
    for pid, memory in expected.items():
        node.machine.load("0", 0.01, pid=pid, memory=memory, mps=pid > 117)
    node.start()
    node.readers[0].with_processes = True
    assert {e.pid: e.memory for e in node.readers[0].read().board.processes} == expected


@pytest.mark.parametrize("version", ["470.256.02", "535.54.03"])
def test_layouts_and_resets_work_and_spare_what_is_busy(repair_node, version):
    repair_node.machine.create("a100")
    repair_node.machine.load_driver(version)
    layout = "2c.3g.20gb@4,1c.3g.20gb@4,1g.5gb+me@0,2g.10gb@2"
    done = repair_node.run("mig", "apply", 0, layout)
    assert done.returncode == 0, done.stderr
    before = repair_node.setup()
    assert repair_node.layout() == "1g.5gb+me@0,2g.10gb@2,3g.20gb@4"
    done = repair_node.run("reset", 0, "--yes")
    assert (done.returncode, repair_node.setup(), repair_node.gpu()["resets"]) == (0, before, 1), (
        done.stderr
    )

    repair_node.machine.load("0:0", 0.5, pid=4_000_001)
    repair_node.machine.load("0:2", 0.5, pid=4_000_002)
    refusal = repair_node.run("mig", "apply", 0, "1g.5gb+me@0").stdout
    assert ("PID 4000001" in refusal, "PID 4000002 is using" in refusal) == (False, True)


def test_a_driver_that_cannot_place_compute_instances_restores_a_journal_with_places(repair_node):
    repair_node.machine.create("a100")
    repair_node.machine.load_driver("515.105.01")
    root = repair_node.folder / "host"
    write(root / "proc/sys/kernel/random/boot_id", "first")
    parts = [{"size": 1, "profile_id": 16, "start": 2}]
    instance = {"profile": "3g.20gb", "profile_id": 9, "compute_slices": 3, "start": 4, "size": 4}
    gpu = {"index": 0, "uuid": repair_node.gpu()["uuid"]}
    setup = {"mig": True, "mig_pending": True, "instances": [instance | {"parts": parts}]}
    repair = {"gpus": [gpu], "step": "restore", "setups": {gpu["uuid"]: setup}, "reset_at": 1.0}
    journal = {"version": 1, "boot_id": f"first {repair_node.machine.folder}", "repair": repair}
    write(repair_node.folder / "state/repair.simulated.json", json.dumps(journal))
    agent = repair_node.serve("--host-root", root)
    agent.until(lambda scrape: scrape.value("gpuwarden_resets_total", result="success"))
    assert repair_node.setup()[0] == [("3g.20gb", 4, [(0, 1)])]


@pytest.mark.parametrize(("version", "is_named"), [("460.106.00", True), ("470.42.01", False)])
def test_doctor_names_a_driver_below_the_minimum(repair_node, version, is_named):
    repair_node.machine.create("t4")
    repair_node.machine.load_driver(version)
    assert ("R470" in repair_node.run("doctor").stdout) == is_named


def test_profiles_are_found_past_an_invalid_one(node):
    def describe(real, gpu, enum, out):
        return pynvml.NVML_ERROR_INVALID_ARGUMENT if enum == 1 else real(gpu, enum, out)

    node.machine.create("h100")
    node.add_slice(0, "1g.20gb", 6)
    node.start()
    node.tap.hooks["nvmlDeviceGetGpuInstanceProfileInfoV"] = describe
    assert node.readers[0].read().setup.layout == "1g.20gb@6"


@pytest.mark.parametrize("from_the_start", [False, True])
def test_a_gpu_that_cgroups_block_is_down_without_a_verdict(node, caplog, from_the_start):
    node.machine.create("h100*2")
    node.start()
    if not from_the_start:
        node.cycle()
    node.machine.fault("0", "blocked")
    scrape = node.cycle(3)
    assert (scrape.up(0), scrape.up(1)) == (0, 1)
    assert issues(scrape) == []
    assert scrape.value("gpuwarden_device_healthy", gpu=0) != 0
    assert "cgroups" in caplog.text
    node.machine.fault("0", "none")
    assert node.cycle().value("gpuwarden_device_healthy", gpu=0) == 1


def test_a_host_without_memory_is_no_lost_gpu(node):
    node.machine.create("h100")
    node.start()
    node.tap.fail("nvmlDeviceGetHandleByIndex_v2", pynvml.NVML_ERROR_MEMORY)
    assert node.readers[0].read().status == "unreadable"


def test_a_gpu_that_cgroups_block_is_not_repaired(repair_node):
    agent = repair_node.serve("--interval", "1s")
    agent.until(lambda scrape: scrape.up(0) == 1)
    repair_node.machine.fault("0", "blocked")
    agent.until(lambda scrape: scrape.up(0) == 0)
    for command in (("reset", 0, "--yes"), ("mig", "clear", 0)):
        done = repair_node.run(*command)
        assert done.returncode != 0
        assert ("which no repair can fix" in done.stderr, repair_node.gpu()["changes"]) == (True, 0)


def test_a_hidden_gpu_has_no_device_file_and_no_place_in_the_list(node):
    def seen():
        node.start()
        return len(node.readers), len(list(node.machine.folder.glob("dev/nvidia*")))

    node.machine.create("h100*2")
    assert seen() == (2, 2)
    node.machine.fault("1", "hidden")
    assert seen() == (1, 1)
    node.machine.fault("1", "none")
    assert seen() == (2, 2)
