"""The health checks on NVIDIA's mock NVML, in real time. See docs/development.md.

The mock has no settings that work for a failed fabric, bit errors, PCIe replays, retired pages or
unrepairable memory.
"""

import contextlib
import json
import os
import time
from pathlib import Path

import pytest
import yaml

from rigs.agent import Agent
from rigs.health import healthy, node_issues
from rigs.signals import found
from rigs.slurm import write
from test_mock_recording import path_in

DEV = "DCGM_FI_DEV_"
# By stock configuration, the links that each GPU has up.
STOCK = {"a100": 12, "b200": 0, "gb200": 18, "gb300": 18, "h100": 18, "l40s": 0, "t4": 0}
PROMISED_SECONDS = 60
MASK, STATUS = "CLOCKS_EVENT_REASONS", "FABRIC_MANAGER_STATUS"


def slowed(reason):
    return {"clocks_throttle_reasons": {reason: True}}


def fabric(**settings):
    return {"fabric": settings}


# For each GPU in turn: its settings, a field with the value that shows them, and its issue.
# fmt: off
STAGES = {
    "clocks": ("h100", [
        (slowed("hw_power_brake_slowdown"), MASK, 0x81, "power_brake inspect"),
        (slowed("hw_thermal_slowdown"), MASK, 0x41, "thermal_slowdown inspect"),
        (slowed("sw_thermal_slowdown"), MASK, 0x21, "thermal_slowdown inspect"),
        (slowed("hw_slowdown"), MASK, 0x09, "hardware_slowdown inspect"),
        (slowed("sw_power_cap"), MASK, 0x05, None),
        ({"pcie": {"current_link_width": 8}}, "PCIE_LINK_WIDTH", 8, "pcie_narrow inspect"),
        ({"pcie": {"current_link_gen": 1}}, "PCIE_LINK_GEN", 1, None),
    ]),
    "fabric": ("gb200", [
        (fabric(state="not_started"), STATUS, 1, "fabric_not_started reboot"),
        (fabric(state="in_progress"), STATUS, 2, "fabric_stuck reboot"),
        (fabric(health={"route_unhealthy": True}), "FABRIC_HEALTH_SUMMARY", 2,
         "fabric_unhealthy reboot"),
        (fabric(health={"incorrect_configuration": "no_partition"}), "FABRIC_HEALTH_SUMMARY", 2,
         "fabric_unhealthy reboot"),
        (fabric(health={"degraded_bandwidth": True}), "FABRIC_HEALTH_SUMMARY", 3,
         "fabric_degraded inspect"),
        (fabric(state="not_supported"), STATUS, 0, None),
    ]),
    "memory": ("h100", [
        ({"ecc": {"sram": {"threshold_exceeded": True}}}, "THRESHOLD_SRM", 1,
         "sram_threshold replace"),
        ({"remapped_rows": {"uncorrectable": 512}}, "UNCORRECTABLE_REMAPPED_ROWS", 512,
         "remapped_rows replace"),
        ({"remapped_rows": {"uncorrectable": 511}}, "UNCORRECTABLE_REMAPPED_ROWS", 511, None),
    ]),
}
# fmt: on

pytestmark = pytest.mark.timeout(300)


class Mock:
    """One stock configuration, and a host whose driver was loaded an hour ago."""

    def __init__(self, folder, model):
        configs = path_in("E2E_MOCK_NVML_CONFIG", "a stock YAML file of the mock").parent
        self.config = yaml.safe_load((configs / f"mock-nvml-config-{model}.yaml").read_text())
        self.folder, self.host, self.agents = folder, folder / "host", []
        write(self.host / "proc/sys/kernel/random/boot_id", "first\n")
        write(self.host / "proc/2/comm", "kthreadd\n")
        write(self.host / "dev/kmsg", "")
        (module := self.host / "sys/module/nvidia").mkdir(parents=True)
        os.utime(module, (time.time() - 3600,) * 2)
        for device in self.config["devices"]:
            self.plug(device["pci"]["bus_id"].lower(), "0x030200", "nvidia")

    def plug(self, address, kind, driver):
        folder = self.host / "sys/bus/pci/devices" / address
        write(folder / "vendor", "0x10de\n")
        write(folder / "class", f"{kind}\n")
        (folder / "driver").symlink_to(f"../../drivers/{driver}")

    def override(self, settings):
        """Change the GPUs' settings while the agent runs."""
        devices = {str(index): each for index, each in enumerate(settings)}
        write(draft := self.folder / "draft", json.dumps({"version": 1, "devices": devices}))
        draft.replace(self.folder / "overrides.yaml")

    def start(self, *args):
        # As JSON: PyYAML would unquote a serial with a leading zero, which the mock then refuses.
        write(self.folder / "config.yaml", json.dumps(self.config))
        (own := self.folder / f"agent{len(self.agents)}").mkdir()
        agent = Agent(
            *(own, "--host-root", self.host, "--interval", "5s", *args),
            LD_LIBRARY_PATH=path_in("E2E_MOCK_NVML", "the folder with its libnvidia-ml.so.1"),
            MOCK_NVML_CONFIG=self.folder / "config.yaml",
        )
        self.agents.append(agent)
        agent.until(lambda scrape: len(healthy(scrape)) >= len(self.config["devices"]))
        # The mock would go on with its defaults.
        assert "Failed to load" not in agent.log
        return agent


@pytest.fixture
def mock(tmp_path):
    made = []

    def make(model):
        made.append(Mock(Path(tmp_path, str(len(made))), model))
        return made[-1]

    yield make
    with contextlib.ExitStack() as stack:
        for agent in (agent for each in made for agent in each.agents):
            stack.callback(agent.stop)


def comes_to(agent, expected, meanwhile=lambda: None):
    """Wait for exactly these issues, for as long as they may take."""
    deadline = time.monotonic() + PROMISED_SECONDS
    while found(scrape := agent.scrape()) != expected and time.monotonic() < deadline:
        meanwhile()
        time.sleep(1)
    assert found(scrape) == expected, agent.log
    return scrape


def test_no_stock_configuration_has_an_issue(mock):
    agents = {model: mock(model).start() for model in STOCK}
    for _ in range(15):
        time.sleep(5)
        for model, agent in agents.items():
            scrape = agent.scrape()
            assert (model, found(scrape), set(healthy(scrape))) == (model, [], {1})
    for model, agent in agents.items():
        scrape = agent.scrape()
        for name in ("gpuwarden_nvlinks_up", "gpuwarden_nvlinks_expected"):
            assert (model, {each.value for each in scrape.find(name)}) == (model, {STOCK[model]})
        assert scrape.value("gpuwarden_node_healthy") == 1


@pytest.mark.parametrize(("model", "rows"), STAGES.values(), ids=STAGES)
def test_a_staged_state_shows_and_ends(mock, model, rows):
    staged = mock(model)
    agent = staged.start()
    # A second agent serves the fields, so that the first reads them as slowly as usual.
    names = {DEV + field for _, field, _, _ in rows}
    write(counters := staged.folder / "c.csv", "".join(f"{each}, gauge\n" for each in names))
    witness = staged.start("--counters", counters, "--names", "classic")
    staged.override(settings for settings, *_ in rows)
    comes_to(agent, [f"{gpu} {issue}" for gpu, (*_, issue) in enumerate(rows) if issue])
    scrape = witness.scrape()
    served = [scrape.value(DEV + row[1], gpu=gpu) for gpu, row in enumerate(rows)]
    assert served == [row[2] for row in rows]
    staged.override([])
    comes_to(agent, [])


def test_a_storm_and_throttled_time(mock):
    staged, began = mock("h100"), time.monotonic()

    def grow():
        count = round(1000 * (time.monotonic() - began))
        errors = {"volatile": {"single_bit": {"device_memory": count, "total": count}}}
        brake = slowed("hw_power_brake_slowdown")
        staged.override([{}, {"ecc": {"errors": errors}}, brake])

    expected = ["1 ecc_storm inspect", "2 power_brake inspect"]
    scrape = comes_to(staged.start(), expected, grow)
    seconds = scrape.value(
        "gpuwarden_device_throttled_seconds_total", gpu=2, reason="hw_power_brake"
    )
    assert 20 < seconds < time.monotonic() - began


@pytest.mark.parametrize(("model", "up"), [("h100", 17), ("a100", 0)])
def test_links_that_are_down(mock, model, up):
    staged = mock(model)
    states = ["active"] * up + ["inactive"] * (STOCK[model] - up)
    links = [{"link": n, "state": e, "remote_device_type": "switch"} for n, e in enumerate(states)]
    staged.config["nvlink"]["device_links"] = [{"index": 3, "links": links}]
    scrape = comes_to(staged.start(), ["3 nvlinks_down reset"])
    figures = [scrape.value(f"gpuwarden_nvlinks_{each}", gpu=3) for each in ("up", "expected")]
    assert figures == [up, STOCK[model]]


def test_switches_without_fabric_manager(mock):
    staged = mock("h100")
    staged.plug("0000:05:00.0", "0x068000", "nvidia-nvswitch")
    agent = staged.start()
    assert set(healthy(comes_to(agent, ["node fabric_manager_down reboot"]))) == {1}
    write(staged.host / "proc/900/cmdline", "/usr/bin/nv-fabricmanager\0")
    write(staged.host / "proc/900/comm", "nv-fabricmanage\n")
    comes_to(agent, [])


def test_a_gpu_that_only_the_host_lists_is_missing(mock):
    staged = mock("h100")
    bus_id = "0000" + staged.config["devices"].pop()["pci"]["bus_id"].upper()
    agent = staged.start("--expect-gpus", 8)
    scrape = comes_to(agent, ["? missing reboot", "node too_few_gpus reboot"])
    assert scrape.value("gpuwarden_device_up", pci_bus_id=bus_id) == 0


@pytest.mark.parametrize(("count", "expected"), [(4, []), (5, [("too_few_gpus", "reboot")])])
def test_the_expected_number_of_gpus(mock, count, expected):
    agent = mock("t4").start("--expect-gpus", count)
    assert node_issues(agent.until(lambda each: each.find("gpuwarden_node_healthy"))) == expected
