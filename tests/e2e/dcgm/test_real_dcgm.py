"""The agent on the real libdcgm."""

import ctypes
import os
import time
from pathlib import Path

import pytest

from gpuwarden.driver.worker.dcgm.engine import DcgmError, Engine
from gpuwarden.model import catalogue
from gpuwarden.model.field import Retired
from gpuwarden.sim import kubelet
from rigs.health import healthy, issues
from rigs.pods import listed_pods
from stack import GPUS, MIB, uuid

DEV = "DCGM_FI_DEV_"
ROWS = [
    field
    for field in catalogue.FIELDS.values()
    # DCGM makes up a 0 for CC_MODE where NVML refuses it, as the mock does.
    if field.name not in (catalogue.PEERS, f"{DEV}CC_MODE")
    if not isinstance(field.source, Retired)
]


def is_profiled(scrape):
    return all(scrape.activity(gpu=gpu) for gpu in GPUS)


def is_up(scrape):
    return scrape.value("gpuwarden_source_up", source="dcgm")


def test_the_values_are_those_of_the_mocks_configuration(alone):
    scrape = alone().until(is_profiled)
    for gpu in GPUS:
        expected = {
            f"{DEV}GPU_TEMP": 41 + gpu,
            f"{DEV}MEMORY_TEMP": 51 + gpu,
            f"{DEV}POWER_USAGE": 201.5 + gpu,
            f"{DEV}TOTAL_ENERGY_CONSUMPTION": 9_000_000 + gpu,
            f"{DEV}SM_CLOCK": 1200,
            f"{DEV}MEM_CLOCK": 1300,
            f"{DEV}GPU_UTIL": 20 + 20 * gpu,
            f"{DEV}MEM_COPY_UTIL": 10 + gpu,
            f"{DEV}FB_USED": 1000 + gpu,
            f"{DEV}FB_FREE": 38_500 - gpu,
            f"{DEV}FB_RESERVED": 500,
            f"{DEV}CORRECTABLE_REMAPPED_ROWS": 3,
            f"{DEV}XID_ERRORS": 0,
            "DCGM_FI_PROF_GR_ENGINE_ACTIVE": (20 + 20 * gpu) / 100,
            "DCGM_FI_PROF_DRAM_ACTIVE": (10 + gpu) / 100,
            "gpuwarden_device_memory_used_bytes": (1000 + gpu) * MIB,
            "gpuwarden_device_healthy": 1,
        }
        assert {name: scrape.value(name, gpu=gpu, UUID=uuid(gpu)) for name in expected} == expected
        assert scrape.one("gpuwarden_device_info", gpu=gpu).labels["minor"] == str(2 - gpu)
        assert scrape.one(f"{DEV}GPU_TEMP", gpu=gpu).labels["DCGM_FI_DRIVER_VERSION"] == "590.11.22"
    assert {each.labels["source"] for each in scrape.find("gpuwarden_source_up")} == {"dcgm"}


def test_owners_come_from_the_kubelet_and_from_job_files(alone, tmp_path):
    (jobs := tmp_path / "jobs").mkdir()
    (jobs / "2").write_text("4711\n")
    with listed_pods(tmp_path / "kubelet.sock") as pods:
        pods.give("trainer", kubelet.plugin_devices("nvidia.com/gpu", uuid(1)))
        agent = alone("--kubelet-socket", pods.socket, "--hpc-job-mapping-dir", jobs)
        scrape = agent.until(lambda found: len(found.find("gpuwarden_owner_info")) == 2)
    assert scrape.one("gpuwarden_owner_info", pod="trainer").labels["UUID"] == uuid(1)
    assert scrape.one("gpuwarden_owner_info", job_id="4711").labels["UUID"] == uuid(2)
    assert [scrape.value("gpuwarden_device_allocated", gpu=gpu) for gpu in GPUS] == [0, 1, 1]


def test_every_row_reads_the_same_through_nvml(alone, stack, tmp_path):
    counters = tmp_path / "all.csv"
    counters.write_text("".join(f"{field.name},{field.kind}\n" for field in ROWS))
    agents = alone("--counters", counters), stack.serve("--dcgm", "off", "--counters", counters)
    for agent in agents:
        agent.until(is_profiled)
    time.sleep(5)  # for rates, and for what the engine samples more rarely to grow old
    by_dcgm, by_nvml = (rows_in(agent.scrape()) for agent in agents)
    assert len(by_dcgm) > 130
    expected = {name: by_nvml.get(name) for name in by_dcgm}
    assert by_dcgm == pytest.approx(expected, abs=1e-6)
    # An older engine lacks the newer rows.
    if agents[0].scrape().one("gpuwarden_source_info").labels["version"].startswith("4.6"):
        assert by_dcgm.keys() == by_nvml.keys()


def rows_in(scrape):
    found = {each.name: each.value for each in scrape.find(gpu=1, nvlink=None)}
    found |= scrape.one(f"{DEV}GPU_TEMP", gpu=1).labels
    return {name: value for name, value in found.items() if name.startswith("DCGM_FI_")}


def test_a_lost_gpu_is_down_and_unhealthy(alone, stack):
    agent = alone()
    agent.until(is_profiled)
    stack.change(1, failure={"mode": "lost"})
    scrape = agent.until(lambda found: issues(found, gpu=1))
    assert (issues(scrape, gpu=1), healthy(scrape)) == ([("lost", "reboot")], [1, 0, 1])
    assert [scrape.value(f"{DEV}GPU_TEMP", gpu=gpu) for gpu in GPUS] == [41, None, 43]
    stack.change(1)
    agent.until(lambda found: is_profiled(found) and healthy(found) == [1, 1, 1])


def test_an_xid_from_the_driver_makes_its_gpu_unhealthy(alone, stack):
    agent = alone()
    agent.until(is_profiled)
    stack.change(2, failure={"mode": "ecc_uncorrectable", "xid": {"code": 48}})
    scrape = agent.until(lambda found: ("xid_48", "reset") in issues(found, gpu=2))
    assert (healthy(scrape), scrape.value(f"{DEV}XID_ERRORS", gpu=2)) == ([1, 1, 0], 48)


def test_an_old_xid_79_makes_no_gpu_unhealthy(alone, stack):
    stack.log_xid(0, 79, is_old=True)
    agent = alone()
    agent.until(is_profiled)
    stack.log_xid(1, 79, is_old=True)  # as at the end of a long log, which takes a while to read
    time.sleep(3)  # the engine looks at the log once a second
    assert healthy(agent.scrape()) == [1, 1, 1]


def test_an_old_xid_119_does_not_stop_the_embedded_engine(stack):
    stack.log_xid(0, 119, is_old=True)
    agent = stack.serve("--dcgm-only")
    agent.until(is_profiled)
    time.sleep(3)
    stack.change(1, utilization={"gpu": 99})
    assert healthy(agent.until(lambda found: found.activity(gpu=1) == 0.99)) == [1, 1, 1]


def test_a_host_engine_that_an_xid_stops_is_down_and_the_remedy_works(stack):
    agent = stack.serve("--dcgm-only", *stack.start_engine())
    agent.until(is_profiled)
    stack.log_xid(0, 119)
    scrape = agent.until(lambda found: is_up(found) == 0)
    assert (issues(scrape), scrape.find(f"{DEV}GPU_TEMP")) == ([("xid_119", "reset")], [])
    assert "restart nv-hostengine with __DCGM_XID_KMSG__=-79,-119,-120" in agent.log
    stack.stop_engine()
    stack.log_xid(0, 119, is_old=True)
    stack.start_engine(__DCGM_XID_KMSG__="-79,-119,-120")
    assert healthy(agent.until(is_profiled)) == [0, 1, 1]


def test_as_a_second_source_it_profiles_gpus_without_gpm(stack):
    agent = stack.serve(*stack.start_engine(), **stack.without_gpm())
    scrape = agent.until(is_profiled)
    assert [scrape.activity(gpu=gpu) for gpu in GPUS] == [0.2, 0.4, 0.6]
    stack.log_xid(0, 119, is_old=True)
    scrape = agent.until(lambda found: is_up(found) == 0)
    assert (scrape.profiling(gpu=1), scrape.activity(gpu=1)) == ("failing", None)
    assert healthy(scrape) == [1, 1, 1]


def test_embedded_without_its_closed_module_it_says_so(stack):
    stack.log_xid(0, 119, is_old=True)
    agent = stack.serve("--dcgm", "on", **stack.without_gpm())
    agent.until(lambda _: "DCGM's profiling module is not installed" in agent.log)
    time.sleep(3)
    scrape = agent.scrape()
    assert (is_up(scrape), scrape.profiling(gpu=0)) == (1, "unsupported")
    assert "cannot read the driver" not in agent.log


def test_other_clients_of_the_engine_find_groups(stack):
    options = stack.start_engine()
    library = ctypes.CDLL(next(Path(os.environ["E2E_DCGM"]).glob("libdcgm.so.[34]")))
    other = Engine(library, str(stack.socket))

    def free_groups():
        groups = []
        with pytest.raises(DcgmError, match="no room"):
            groups.extend(other.new_group([]) for _ in range(100))
        for group in groups:
            other.destroy_group(group)
        return len(groups)

    before = free_groups()
    stack.serve("--dcgm-only", *options).until(is_profiled)
    # For the plain fields, the XIDs and each GPU's profiling.
    assert before - free_groups() == 2 + len(GPUS)


def test_a_library_newer_than_its_engine_is_named_as_the_cause(stack):
    if not (older := os.environ.get("E2E_OLDER_DCGM")):
        pytest.skip("set E2E_OLDER_DCGM to a folder with the nv-hostengine of DCGM 3")
    agent = stack.serve(*stack.start_engine(older), **stack.without_gpm())
    agent.until(lambda found: "is newer than its engine (3." in agent.log)
    assert (is_up(scrape := agent.scrape()), scrape.profiling(gpu=0)) == (0, "failing")
