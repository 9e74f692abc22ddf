"""DCGM_EXP_GPU_HEALTH_STATUS follows the issues, under DCGM's names."""

import pytest
from msgspec.structs import replace

from gpuwarden.dcgm_exporter.flags import parse_flags
from gpuwarden.dcgm_exporter.source import ExporterSource
from rigs import node as node_rig
from rigs.signals import run, stage, start

HEALTH = "DCGM_EXP_GPU_HEALTH_STATUS"


@pytest.fixture(autouse=True)
def _as_exporter(node, monkeypatch):
    words, real = ["-f", str(node.counters(HEALTH))], node_rig.load_settings
    theirs = ExporterSource(parse_flags(words, {}), {"NODE_NAME": "n1"}).first
    changes = {key: getattr(theirs, key) for key in ("counters", "hardware", "devices")}
    monkeypatch.setattr(node_rig, "load_settings", lambda *args: replace(real(*args), **changes))


def failing(scrape, **labels):
    samples = [each for each in scrape.find(HEALTH, **labels) if each.value]
    texts = (
        "{health_watch} {0:.0f} {health_error_code}".format(e.value, **e.labels) for e in samples
    )
    return [each.replace("DCGM_FR_", "") for each in texts]


def after(node, *faults):
    stage(node, *faults)
    node.agent.health.read_kernel_log(at_once=True)
    return run(node, 60)


@pytest.mark.parametrize(
    ("model", "fault", "result"),
    [
        ("h100", "fabric=not-started", "NVLINK 20 FABRIC_PROBE_STATE"),
        ("h100", "fabric=in-progress", "NVLINK 10 FABRIC_PROBE_STATE"),
        ("h100", "fabric=failed", "NVLINK 20 FABRIC_PROBE_STATE"),
        ("h100", "fabric=unhealthy", "NVLINK 20 FIELD_VIOLATION"),
        ("h100", "fabric=degraded", "NVLINK 20 FIELD_VIOLATION"),
        ("h100", "nvlink-down", "NVLINK 20 NVLINK_DOWN"),
        ("b200", "nvlink-errors", "NVLINK 20 NVLINK_EFFECTIVE_BER_THRESHOLD"),
        ("h100", "nvlink-fatal", "NVLINK 20 XID_ERROR"),
        ("h100", "logged-recovery=2", "DRIVER 20 GPU_RECOVERY_REBOOT"),
        ("h100", "recovery=3", "DRIVER 10 GPU_RECOVERY_DRAIN_P2P"),
        ("h100", "xid=54", "POWER 10 XID_ERROR"),
        ("h100", "xid=142", "ALL 10 XID_ERROR"),
        ("h100", "power-brake", "POWER 10 CLOCK_THROTTLE_POWER"),
        ("h100", "hw-thermal", "THERMAL 10 CLOCK_THROTTLE_THERMAL"),
        ("h100", "pcie-width=8", "PCIE 10 PCIE_WIDTH"),
        ("h100", "pcie-replays", "PCIE 10 PCI_REPLAY_RATE"),
        ("h100", "sram", "MEM 20 SRAM_THRESHOLD"),
        ("h100", "unrepairable", "MEM 20 FAULTY_MEMORY"),
        ("t4", "retired-pages=63", "MEM 20 RETIRED_PAGES_LIMIT"),
        ("t4", "retired-pages-uncorrectable=16", "MEM 20 RETIRED_PAGES_DBE_LIMIT"),
        ("h100", "remaps=512", "MEM 10 UNCORRECTABLE_ROW_REMAP_LIMIT"),
        ("h100", "ecc-storm", "MEM 10 VOLATILE_SBE_DETECTED"),
    ],
)
def test_an_issue_of_a_gpu_fails_its_watch(node, model, fault, result):
    start(node, f"{model}*2")
    scrape = after(node, f"0 {fault}")
    assert (failing(scrape, gpu=0), failing(scrape, gpu=1)) == ([result], [])


@pytest.mark.parametrize(
    ("fault", "code"),
    [("fabric-manager-dead", "FABRIC_PROBE_STATE"), ("sxid-fatal", "NVSWITCH_FATAL_ERROR")],
)
def test_an_issue_of_the_fabric_fails_it_on_every_gpu(node, fault, code):
    start(node, "h100*2")
    assert failing(after(node, f"node {fault}")) == [f"NVLINK 20 {code}"] * 2


def test_a_library_that_no_job_can_start_with_fails_the_drivers_watch(node, monkeypatch):
    start(node, "h100*2")
    monkeypatch.setattr(type(node.agent.supervisor), "has_library_mismatch", True)
    assert failing(after(node)) == ["DRIVER 20 GPU_RECOVERY_REBOOT"] * 2


def test_a_missing_gpu_fails_under_its_bus_id(node):
    start(node, "h100*2", "1 init-failed")
    bus_id = node.machine.describe()["gpus"][1]["pci_bus_id"]
    scrape = after(node)
    assert failing(scrape) == failing(scrape, pci_bus_id=bus_id) == ["ALL 20 FALLEN_OFF_BUS"]


def test_an_issue_that_the_operator_has_turned_off_fails_none(node):
    start(node, "h100", options={"issue_actions": "pcie_narrow=none"})
    assert failing(after(node, "0 pcie-width=8")) == []
