"""NVSwitches and their links, on the simulated DCGM."""

import os
import signal

import pytest
from msgspec.structs import replace

from gpuwarden.base.errors import InputError
from gpuwarden.integrations.nvswitch.fields import BY_SPELLING
from rigs.agent import run, wait_for
from rigs.entities import SwitchNode, findings

DEV = "DCGM_FI_DEV_NVSWITCH_"
TEMP, SENT, FATAL = f"{DEV}TEMPERATURE_CURRENT", f"{DEV}THROUGHPUT_TX", f"{DEV}FATAL_ERRORS"
STATUS, REPLAYS, LINK_FATAL = (
    f"{DEV}LINK_{each}" for each in ("STATUS", "REPLAY_ERRORS", "FATAL_ERRORS")
)
EVERY_ROW = [f"{each.names[0]}, {each.kind}" for each in dict.fromkeys(BY_SPELLING.values())]


@pytest.fixture
def hgx(node, monkeypatch):
    """Two H100s, whose 36 links lead to the ports 0 to 8 of four switches."""
    hgx = SwitchNode(node, monkeypatch)
    hgx.create("h100*2")
    return hgx


def by_place(scrape, name):
    """Return a field's values by the number of the switch, or of the switch and the link."""
    found = {}
    for each in scrape.find(name):
        switch = int(each.labels["nvswitch"].removeprefix("nvswitch"))
        found[(switch, int(each.labels["nvlink"])) if "nvlink" in each.labels else switch] = (
            each.value
        )
    return found


def workers(agent, count):
    """Wait until the agent has that many, since one that only checks the library soon ends."""
    return wait_for(lambda: len(found := agent.children()) == count and set(found))


def is_up(scrape):
    return scrape.value("gpuwarden_source_up", source="nvswitch")


@pytest.mark.parametrize("version", ["3.3.9", "4.3.1", "4.6.0"])
def test_each_value_is_on_its_own_switch_or_link(hgx, version):
    hgx.create("h100*2", version)
    hgx.start(TEMP, REPLAYS, "DCGM_FI_DRIVER_VERSION, label", f"{DEV}PCIE_BUS, label")
    scrape = hgx.after(1)
    assert by_place(scrape, TEMP) == {n: 35 + n for n in range(4)}
    assert by_place(scrape, REPLAYS) == {(n, p): 100 * n + p for n in range(4) for p in range(9)}
    host = {"node_name": "node", "Hostname": "node", "DCGM_FI_DRIVER_VERSION": "590.48.01"}
    switch = {"nvswitch": "nvswitch2"}
    assert scrape.one(TEMP, **switch).labels == switch | host | {f"{DEV}PCIE_BUS": "7"}
    assert scrape.one(REPLAYS, nvlink=4, **switch).labels == {"nvlink": "4"} | switch | host
    assert (is_up(scrape), len(scrape.devices())) == (1, 2)
    assert f"{DEV}PCIE_BUS" not in scrape.one("DCGM_FI_DEV_GPU_TEMP", gpu=0).labels


def test_nscq_gives_every_number_and_no_raw_bytes_as_an_id(hgx):
    hgx.create("h100*2", "4.7.0")
    hgx.start(*EVERY_ROW)
    scrape = hgx.after(1)
    numbers = {each.names[0] for each in BY_SPELLING.values() if each.kind != "label"}
    assert scrape.names(nvswitch="nvswitch1") == numbers
    assert f"{DEV}DEVICE_UUID" not in scrape.one(TEMP, nvswitch="nvswitch1").labels
    assert "NSCQ counts throughput in Mibit" in findings(hgx.node)


def test_nvsdm_is_never_asked_for_what_would_spoil_the_other_fields(hgx):
    hgx.create("b200*2")
    hgx.machine.fault_switch("1:3", "down")
    hgx.start(*EVERY_ROW)
    scrape = hgx.after(2)
    assert by_place(scrape, TEMP) == {0: 35, 1: 36}
    links = {(switch, port) for switch in (0, 1) for port in range(1, 19)}
    assert by_place(scrape, STATUS) == dict.fromkeys(links, 2) | {(1, 3): 0}
    assert by_place(scrape, REPLAYS) == {(n, p): 100 * n + p for n, p in links - {(1, 3)}}
    assert scrape.one(TEMP, nvswitch="nvswitch0").labels[f"{DEV}FIRMWARE_VERSION"] == "35.2014.1500"
    said = findings(hgx.node)
    assert "switch 1 link 3 (the link is not active)" in said
    assert "does not have it with NVSDM): " in said
    assert "NVSDM gives throughput as the ports' raw counters" in said


@pytest.mark.parametrize(("models", "size"), [("h100*2", 2**17), ("b200*2", 4)])
def test_the_byte_totals_need_dcgm_4_7_and_spoil_nothing_without_it(hgx, models, size):
    totals = {
        f"{DEV}{link}{way}_BYTES_TOTAL": f"{DEV}{link}THROUGHPUT_{way}"
        for link in ("", "LINK_")
        for way in ("TX", "RX")
    }
    rows = [f"{name}, counter" for name in (*totals, *totals.values())]
    hgx.create(models, "4.7.0")
    hgx.machine.fault_switch("1:3", "down")
    hgx.start(*rows, f"{DEV}NAME, label")
    scrape = hgx.after(3)
    for name, older in totals.items():
        expected = {place: size * value for place, value in by_place(scrape, older).items()}
        assert by_place(scrape, name) == expected
        assert min(expected.values()) > 0
    name = scrape.one(SENT, nvswitch="nvswitch1").labels.get(f"{DEV}NAME")
    assert name == ("MF0;switch1" if models == "b200*2" else None)

    hgx.create(models, "4.6.0")
    hgx.start(*rows)
    assert hgx.after(2).names(nvswitch="nvswitch1") == set(totals.values())
    assert "install DCGM 4.7" in findings(hgx.node)


def test_a_field_in_a_larger_unit_needs_no_newer_dcgm(hgx):
    hgx.create("h100*2", "3.3.9")
    hgx.start(f"{DEV}VOLTAGE_MVOLT", f"{DEV}VOLTAGE_VOLTS", f"{DEV}IDDQ_AMPS, label")
    scrape = hgx.after(1)
    volts = scrape.one(f"{DEV}VOLTAGE_VOLTS", nvswitch="nvswitch2")
    assert (volts.value, volts.labels[f"{DEV}IDDQ_AMPS"]) == (0.782, "0.041")
    assert by_place(scrape, f"{DEV}VOLTAGE_MVOLT")[2] == 782


@pytest.mark.parametrize("slow", [{}, {STATUS: 3600}], ids=["one interval", "slow states"])
def test_nvsdm_recovers_when_a_link_goes_down_or_up(hgx, slow):
    hgx.create("b200*2")
    hgx.start(TEMP, REPLAYS, *slow)
    counters = hgx.node.settings.counters
    hgx.node.agent.cycle.entities.choose([replace(e, period=slow.get(e.name, 0)) for e in counters])
    assert len(by_place(hgx.after(2), REPLAYS)) == 36
    hgx.machine.fault_switch("0:7", "down")
    scrape = hgx.after(8)
    assert (len(by_place(scrape, REPLAYS)), by_place(scrape, TEMP)) == (35, {0: 35, 1: 36})
    hgx.machine.fault_switch("0:7", "clear")
    assert len(by_place(hgx.after(4), REPLAYS)) == 36


@pytest.mark.parametrize(("models", "version"), [("h100*2", "4.2.3"), ("b200*2", "4.5.3")])
def test_links_that_dcgm_cannot_tell_apart_are_absent(hgx, models, version):
    hgx.create(models, version)
    hgx.start(TEMP, f"{DEV}LINK_THROUGHPUT_TX")
    scrape = hgx.after(1)
    assert (by_place(scrape, TEMP)[1], scrape.find(f"{DEV}LINK_THROUGHPUT_TX")) == (36, [])
    assert "install DCGM 4.6" in findings(hgx.node)


def test_a_link_that_fails_keeps_its_series_and_spoils_no_other(hgx):
    hgx.machine.fault_switch("0:1", "off")
    hgx.start(STATUS, SENT)
    assert (0, 1) not in by_place(hgx.after(1), STATUS)  # like a port without a cable
    for name, fault in {"0:1": "clear", "2:5": "down", "3:0": "off"}.items():
        hgx.machine.fault_switch(name, fault)
    scrape = hgx.after(6)
    states = by_place(scrape, STATUS)
    assert (len(states), states[0, 1], states[2, 5], states[3, 0]) == (36, 2, 3, 0)
    assert len(by_place(scrape, SENT)) == 4


def test_an_old_error_is_served_for_as_long_as_its_switch_answers(hgx):
    hgx.machine.fault_switch("1", "sxid=20034")
    hgx.machine.fault_switch("2:3", "sxid=22013")
    hgx.start(FATAL, LINK_FATAL)
    scrape = hgx.after(6)
    assert by_place(scrape, FATAL) == {0: 0, 1: 20034, 2: 0, 3: 0}
    assert by_place(scrape, LINK_FATAL)[2, 3] == 22013
    hgx.machine.fault_switch("2", "silent")
    scrape = hgx.after(5)
    assert (scrape.find(nvswitch="nvswitch2"), len(by_place(scrape, LINK_FATAL))) == ([], 27)
    assert "switch 2 (DCGM has no fresh value)" in findings(hgx.node)


@pytest.mark.parametrize("skew", [0, 600, -600])
@pytest.mark.parametrize("mode", ["stall", "stop"])
def test_a_dead_engine_leaves_no_value_and_costs_the_gpus_none(hgx, mode, skew):
    hgx.skew = skew
    hgx.start(TEMP, FATAL)
    assert len(by_place(hgx.after(5), TEMP)) == 4
    hgx.machine.set_dcgm(mode)
    scrape = hgx.after(4.5)
    assert (scrape.find(TEMP), scrape.find(FATAL), is_up(scrape)) == ([], [], 0)
    assert len(scrape.find("DCGM_FI_DEV_GPU_TEMP")) == 2
    assert "problem: no NVSwitch field has a value" in findings(hgx.node)
    hgx.machine.set_dcgm("restart")
    assert len(by_place(hgx.after(3), TEMP)) == 4


def test_an_old_sample_does_not_become_fresh_after_an_error(hgx):
    hgx.start(TEMP)
    hgx.after(1)
    hgx.machine.set_dcgm("stall")
    assert not hgx.after(5).find(TEMP)
    module = hgx.engine.switches
    cache, module.cache = module.cache, {}
    hgx.after(0.5)
    module.cache = cache
    assert not hgx.after(0.5).find(TEMP)


def test_a_lost_gpu_changes_no_series_of_a_switch(hgx):
    hgx.start(TEMP, "DCGM_FI_DRIVER_VERSION, label")
    before = hgx.after(1).find(TEMP)
    for gpu in "01":
        hgx.machine.fault(gpu, "lost")
    assert hgx.after(1).find(TEMP) == before


@pytest.mark.parametrize(
    ("selector", "switches", "links"),
    [
        ("g", {0, 1, 2, 3}, set()),
        ("g:1,3", {1, 3}, set()),
        ("i:2", set(), {(n, 2) for n in range(4)}),
        ("g:1+i:0-1", {1}, {(1, 0), (1, 1)}),
        ("g:9", set(), set()),
        ("off", set(), set()),
    ],
)
def test_the_selector_chooses_switches_and_links(hgx, selector, switches, links):
    hgx.start(TEMP, STATUS, switch_devices=selector)
    scrape = hgx.after(1)
    assert (set(by_place(scrape, TEMP)), set(by_place(scrape, STATUS))) == (switches, links)
    assert ("--switch-devices" in findings(hgx.node)) == (not (switches and links))


@pytest.mark.parametrize(
    ("selector", "error"),
    [("x", "g:0,2-3"), ("g:", "or off"), ("g:3-1", "write 1-3"), ("i:10000", "limit is 9999")],
)
def test_a_bad_selector_is_refused(hgx, selector, error):
    with pytest.raises(InputError, match=f"--switch-devices: .*{error}"):
        hgx.start(switch_devices=selector)


def test_the_option_alone_adds_a_default_set_under_the_chosen_names(hgx):
    hgx.start(switch_devices="f", names="current")
    names = hgx.after(1).names()
    assert {f"{DEV}TEMP_CELSIUS", "DCGM_FI_DEV_SXID_FATAL_ERROR", STATUS} <= names
    assert TEMP not in names
    assert "DCGM_FI_DEV_FB_USED_BYTES" in names


def test_a_text_must_be_a_label(hgx):
    with pytest.raises(InputError, match="its type must be label"):
        hgx.start(f"{DEV}FIRMWARE_VERSION", strict="true")


def test_a_node_without_switches_pages_nobody(hgx):
    hgx.create("t4")
    hgx.start(TEMP)
    assert is_up(hgx.after(1)) is None
    assert "note: no NVSwitch field has a value" in findings(hgx.node)


def test_the_worker_runs_only_while_it_is_asked_for_and_never_blocks_a_reset(repair_node, tmp_path):
    repair_node.machine.create("h100", dcgm=True)
    (counters := tmp_path / "c.csv").write_text(gpu_row := "DCGM_FI_DEV_GPU_TEMP, gauge\n")
    agent = repair_node.serve("--counters", counters)
    (nvml_worker,) = workers(agent, 1)

    counters.write_text(f"{gpu_row}{TEMP}, gauge\n")
    agent.process.send_signal(signal.SIGHUP)
    agent.until(lambda found: found.find(TEMP))
    (worker,) = workers(agent, 2) - {nvml_worker}
    os.kill(worker, signal.SIGSTOP)  # with the driver open, since its engine is embedded
    done = repair_node.run("reset", 0, "--yes")
    assert (done.returncode, repair_node.gpu()["resets"]) == (0, 1), done.stderr
    agent.until(lambda found: found.find(TEMP) and found.up(0))

    counters.write_text(gpu_row)
    agent.process.send_signal(signal.SIGHUP)
    agent.until(lambda found: not found.find(TEMP) and is_up(found) is None)
    workers(agent, 1)


def test_a_frozen_engine_costs_only_the_switches(exporter, machine, tmp_path):
    machine.create("h100", dcgm=True)
    (counters := tmp_path / "c.csv").write_text(f"DCGM_FI_DEV_GPU_TEMP, gauge\n{TEMP}, gauge\n")
    agent = exporter("-f", counters, "-s", "g:1", "-c", 300)
    scrape = agent.until(lambda found: found.find(TEMP))
    assert set(scrape.one(TEMP).labels) == {"nvswitch", "Hostname", "hostname"}
    machine.set_dcgm("freeze")
    scrape = agent.until(lambda found: is_up(found) == 0 and found.up(0))
    assert (scrape.find(TEMP), len(scrape.find("DCGM_FI_DEV_GPU_TEMP"))) == ([], 1)


def test_doctor_says_that_the_switches_need_dcgm(machine, tmp_path):
    machine.create("h100")
    variables = {"GPUWARDEN_STATE_DIR": tmp_path / "state", "GPUWARDEN_SWITCH_DEVICES": "f"}
    done = run("doctor", GPUWARDEN_SIM=machine.folder, **variables)
    assert "no NVSwitch field has a value: only DCGM reads switches" in " ".join(
        done.stdout.split()
    )
    assert done.returncode == 1
