"""Starting, configuring and restarting the shipped unit, as the systemd page describes it."""

import pytest

from booted_node import NO_AGENT
from rigs.docs import example

pytestmark = pytest.mark.timeout(300)  # the first test installs


def test_status_finds_the_agent_right_after_the_install(installed):
    node, printed = installed
    assert NO_AGENT not in printed
    assert printed.count("NVIDIA H100") == 4, printed
    assert node.show("UnitFileState") == "enabled"


def test_the_agent_is_confined(node):
    node.configure()
    pid = node.show("MainPID")
    status = node.path(f"/proc/{pid}/status").read_text()
    assert "NoNewPrivs:\t1\nSeccomp:\t2\n" in status
    dac_read_search, sys_ptrace, mknod, syslog = 1 << 2, 1 << 19, 1 << 27, 1 << 34
    assert f"CapEff:\t{dac_read_search | sys_ptrace | mknod | syslog:016x}" in status
    assert "Read-only file system" in node.run(f"touch /proc/{pid}/root/etc/new").stdout


def test_options_come_from_etc_default_and_a_reload_reads_the_counters(node):
    # The agent watches this file itself, so only the log can tell that the signal came.
    node.write("/etc/gpuwarden/counters.csv", "DCGM_FI_DEV_GPU_TEMP, gauge, Heat.\n")
    node.configure(listen="127.0.0.1:9500", counters="/etc/gpuwarden/counters.csv")
    scrape = node.until(lambda: (found := node.scrape(9500)).find("DCGM_FI_DEV_GPU_TEMP") and found)
    assert not scrape.find("DCGM_FI_DEV_POWER_USAGE")
    pid = node.show("MainPID")
    node.sh("systemctl reload gpuwarden")
    node.until(lambda: "reloaded: the counters are the same" in node.log())
    assert node.show("MainPID") == pid


def test_a_reload_right_after_a_start_does_not_end_the_agent(node):
    node.sh("systemctl start gpuwarden && systemctl reload gpuwarden")
    assert NO_AGENT not in node.run("gpuwarden status").stdout
    assert (node.show("ActiveState"), node.show("NRestarts")) == ("active", "0")


def test_a_wrong_option_fails_the_start_and_the_journal_says_why(node):
    node.write("/etc/default/gpuwarden", "GPUWARDEN_INTERVAL=soon\n")
    assert node.run("systemctl start gpuwarden").returncode == 1
    node.until(lambda: "GPUWARDEN_INTERVAL" in node.log())
    node.sh("systemctl stop gpuwarden")
    assert NO_AGENT in node.sh("gpuwarden status")


def test_a_killed_agent_comes_back_with_its_verdicts_and_without_its_old_worker(node):
    node.configure(interval="500ms")
    # Only the stored verdict tells of this XID. It is repeated until the agent listens for events.
    fault = "gpuwarden sim fault 1 unlogged-xid=48; grep xid_48 /var/lib/gpuwarden/health*.json"
    node.until(lambda: node.run(fault).returncode == 0)
    processes = node.path("/sys/fs/cgroup/system.slice/gpuwarden.service/cgroup.procs")
    before = set(processes.read_text().split())
    assert len(before) > 1
    node.sh(f"kill -9 {node.show('MainPID')}")
    node.until(lambda: (node.show("NRestarts"), node.show("SubState")) == ("1", "running"))
    assert before.isdisjoint(processes.read_text().split())
    node.until(lambda: "XID 48" in node.run("gpuwarden status").stdout)


def test_the_first_scrape_starts_the_agent_on_systemds_socket(node):
    node.write("/etc/systemd/system/gpuwarden.socket", example("systemd.md", "[Socket]"))
    node.sh(example("systemd.md", "enable --now gpuwarden.socket"))
    assert node.show("ActiveState") == "inactive"
    node.until_scraped("DCGM_FI_DEV_GPU_TEMP")
    # In two steps, since a stopping agent closes the connections that it has already accepted.
    node.sh("systemctl stop gpuwarden && systemctl start --no-block gpuwarden")
    node.until_scraped("DCGM_FI_DEV_GPU_TEMP")  # a refused connection would raise
