"""Counters that change while the agent runs."""

import signal

import pytest

from rigs.agent import run, wait_for

RATES = "DCGM_FI_PROF_GR_ENGINE_ACTIVE, gauge\nDCGM_FI_DEV_NVLINK_BANDWIDTH_TOTAL, gauge\n"
BEFORE = RATES + "DCGM_FI_DEV_GPU_TEMP, gauge\n"
AFTER = RATES + "DCGM_FI_PROF_SM_ACTIVE, gauge\nDCGM_FI_DEV_SERIAL, label\n"
AFTER += "DCGM_FI_PROF_PCIE_TX_BYTES, gauge\n"


@pytest.fixture
def counters(tmp_path, machine):
    """Laid out as the kubelet does a ConfigMap."""
    machine.create("h100*2")
    machine.add_slice("1", "3g.40gb", 4)
    for name, text in (("old", BEFORE), ("new", AFTER)):
        (tmp_path / name).mkdir()
        (tmp_path / name / "c.csv").write_text(text)
    (tmp_path / "..data").symlink_to("old")
    (tmp_path / "c.csv").symlink_to("..data/c.csv")
    return tmp_path / "c.csv"


def has_rates(scrape):
    active = scrape.devices("DCGM_FI_PROF_GR_ENGINE_ACTIVE") >= {("0", None), ("1", "1")}
    return active and scrape.find("DCGM_FI_DEV_NVLINK_BANDWIDTH_TOTAL", gpu=0)


def test_a_swapped_link_changes_the_counters_without_a_gap(serve, counters, tmp_path):
    agent = serve("--counters", counters, "--interval", "1s")
    agent.until(has_rates)
    workers, seen = agent.children(), []
    (tmp_path / "..new").symlink_to("new")
    (tmp_path / "..new").replace(tmp_path / "..data")
    last = agent.until(lambda scrape: seen.append(scrape) or scrape.find("DCGM_FI_PROF_SM_ACTIVE"))
    assert all(map(has_rates, seen))
    assert last.devices("DCGM_FI_PROF_SM_ACTIVE") >= {("0", None), ("1", "1")}
    assert all("DCGM_FI_DEV_SERIAL" in e.labels for e in last.find("DCGM_FI_PROF_SM_ACTIVE"))
    assert (last.find("DCGM_FI_DEV_GPU_TEMP"), agent.children()) == ([], workers)
    agent.until(lambda scrape: scrape.find("DCGM_FI_PROF_PCIE_TX_BYTES", gpu=1, gi=None))


def test_a_bad_file_keeps_the_old_counters_until_it_is_good(serve, counters):
    agent = serve("--counters", counters, "--strict")
    agent.until(has_rates)
    counters.write_text(AFTER + "DCGM_FI_DEV_GPU_TMP, gauge\n")
    wait_for(lambda: "stay as they were" in agent.log and "line 6" in agent.log)
    counters.unlink()
    wait_for(lambda: "cannot read" in agent.log)
    assert agent.scrape().find("DCGM_FI_DEV_GPU_TEMP")
    counters.write_text(AFTER)
    agent.until(lambda scrape: scrape.find("DCGM_FI_PROF_SM_ACTIVE"))


def test_a_new_worker_reads_the_reloaded_counters(serve, counters, machine):
    agent = serve("--counters", counters)
    agent.until(has_rates)
    machine.unload_driver()
    agent.until(lambda scrape: not scrape.up(0))
    counters.write_text(AFTER)
    wait_for(lambda: "reloaded" in agent.log)
    machine.load_driver()
    agent.until(lambda scrape: scrape.find("DCGM_FI_PROF_SM_ACTIVE"))


def test_the_options_file_can_change_the_counters_and_nothing_else(serve, counters, tmp_path):
    (config := tmp_path / "x.yaml").write_text("names: classic\n")
    agent = serve("--config", config)
    agent.until(has_rates)
    config.write_text(f"counters: {counters}\nnames: current\nnode-name: other\n")
    scrape = agent.until(lambda found: found.find("DCGM_FI_DEV_GPU_TEMP_CELSIUS"))
    assert not scrape.find("DCGM_FI_DEV_SM_CLOCK_HERTZ") + scrape.find(node_name="other")
    assert "restart to use them" in agent.log


def test_sighup_asks_for_a_reload_and_ends_nothing(serve, counters):
    agent = serve()
    agent.until(has_rates)
    agent.process.send_signal(signal.SIGHUP)
    wait_for(lambda: "the counters are the same" in agent.log)
    assert agent.stop() == 0


def test_strict_refuses_to_start_on_an_unusable_row(counters):
    counters.write_text(BEFORE + "DCGM_FI_DEV_GPU_TMP, gauge\n")
    done = run("serve", "--listen", "127.0.0.1:0", "--strict", "--counters", counters)
    assert (done.returncode, "c.csv, line 4" in done.stderr) == (2, True)
