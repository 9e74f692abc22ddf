"""The node's own issues, the rest of an XID's line, and the operator's changes to actions."""

import json
from pathlib import Path

import pytest

from gpuwarden.agent.settings import load_settings
from gpuwarden.base.errors import InputError
from rigs.health import clear, healthy, issues, look, node_issues, reboot, restart, xids

NODE = "gpuwarden_node_healthy"
SWITCH = "nvidia-nvswitch1: SXid (PCI:0000:c5:00.0): "


@pytest.fixture(autouse=True)
def _two_gpus(node):
    node.machine.create("h100*2")


def messages(scrape, family="gpuwarden_node_issue_info"):
    return [each.labels["message"] for each in scrape.find(family)]


def sxids(scrape):
    found = scrape.find("gpuwarden_sxid_errors_total")
    return {(int(each.labels["sxid"]), each.labels["fatal"]): each.value for each in found}


def test_too_few_gpus_condemn_the_node_and_no_gpu(node):
    assert restart(node, expect_gpus=2).value(NODE) == 1
    scrape = restart(node, expect_gpus=3)
    assert (scrape.value(NODE), healthy(scrape)) == (0, [1, 1])
    assert node_issues(scrape) == [("too_few_gpus", "reboot")]
    assert messages(scrape)[0].startswith(
        "2 GPUs were found, but --expect-gpus says 3 (node, since"
    )
    assert [each.reason for each in clear(node, "node")[0].remaining] == ["too_few_gpus"]
    assert node_issues(restart(node)) == []


def test_fewer_gpus_than_in_the_last_boot_are_to_be_inspected_until_cleared(node):
    fewer = [("fewer_gpus_than_before", "inspect")]
    restart(node)
    node.machine.fault("1", "removed")
    scrape = reboot(node)
    assert (node_issues(scrape), scrape.value(NODE), issues(scrape)) == (fewer, 1, [])
    assert node_issues(restart(node)) == node_issues(reboot(node)) == fewer
    clear(node, "NODE")
    assert node_issues(node.cycle()) == node_issues(reboot(node)) == []


def test_that_issue_ends_when_the_gpu_is_back(node):
    restart(node)
    node.machine.fault("1", "removed")
    reboot(node)
    node.machine.fault("1", "none")
    assert node_issues(reboot(node)) == []


def test_a_fatal_switch_error_is_counted_once_and_condemns_the_node_until_a_reboot(node):
    restart(node)
    node.machine.fault("node", "sxid-nonfatal")
    scrape = look(node)
    assert (sxids(scrape), scrape.value(NODE)) == ({(12028, "false"): 1}, 1)
    node.machine.fault("node", "sxid-fatal")
    for scrape in (look(node), restart(node)):
        assert sxids(scrape) == {(12028, "false"): 1, (20034, "true"): 1}
        assert (node_issues(scrape), scrape.value(NODE)) == ([("nvswitch_error", "reboot")], 0)
        assert "SXid 20034" in messages(scrape)[0]
    scrape = reboot(node)
    assert (sxids(scrape), scrape.value(NODE)) == ({}, 1)


def test_some_switch_errors_are_fatal_whatever_their_line_says(node):
    node.machine.log(SWITCH + "23001, Non-fatal, Link 3 x")
    assert restart(node).value(NODE) == 0
    clear(node, "node")
    assert node.cycle().value(NODE) == 1


def test_the_series_of_switch_errors_are_bounded(node):
    for code in range(30_000, 30_300):
        with node.kernel_log.open("a") as log:
            log.write(f"3,{code},1,-;{SWITCH}{code}, Non-fatal, x\n")
    assert len(sxids(restart(node, host_root=node.host_root))) == 256


@pytest.mark.parametrize("is_log_first", [True, False])
@pytest.mark.parametrize(
    ("fault", "expected"), [("nvlink-fatal", [("xid_149", "reset")]), ("nvlink-nonfatal", [])]
)
def test_an_nvlink_xid_goes_by_its_line(node, fault, expected, is_log_first):
    restart(node)
    node.machine.fault("0", fault)
    if not is_log_first:
        node.cycle()
    for scrape in (look(node), restart(node)):
        assert (xids(scrape), issues(scrape, gpu=0)) == ({149: 1}, expected)


def test_the_next_agent_acts_on_the_line_of_an_xid_that_the_last_only_counted(node):
    restart(node)
    node.machine.fault("0", "nvlink-fatal")
    node.cycle()
    node.machine.refresh()
    scrape = restart(node)
    assert (xids(scrape), issues(scrape)) == ({149: 1}, [("xid_149", "reset")])


def test_a_process_name_cannot_make_an_xid_fatal(node):
    bus = node.machine.describe()["gpus"][0]["pci_bus_id"][4:-2].lower()
    node.machine.log(f"NVRM: Xid (PCI:{bus}): 145, pid=1, name=Fatal, RLW Nonfatal XC0 i0 Link 07")
    scrape = restart(node)
    assert (xids(scrape), issues(scrape)) == ({145: 1}, [])


def test_a_logged_recovery_action_holds_until_the_next(node):
    restart(node)
    for code, expected in ((1, "reset"), (2, "reboot"), (0, None), (4, "reset"), (5, None)):
        node.machine.fault("0", f"logged-recovery={code}")
        assert issues(look(node)) == ([("xid_154", expected)] if expected else [])


def test_a_recovery_action_that_nvml_reports_too_is_one_issue_and_ends_with_that(node):
    restart(node)
    node.machine.fault("0", "logged-recovery=1")
    node.machine.fault("0", "recovery=1")
    assert issues(look(node)) == [("recovery_action", "reset")]
    node.machine.fault("0", "none")
    assert issues(node.cycle(15)) == []


@pytest.mark.parametrize("option", [{"xid_actions": "149=none"}, {"issue_actions": "xid_149=none"}])
def test_the_operators_action_outranks_the_line(node, option):
    node.machine.fault("0", "nvlink-fatal")
    assert healthy(restart(node)) == [0, 1]
    assert healthy(restart(node, **option)) == [1, 1]


def test_inspect_shows_and_condemns_nothing(node):
    restart(node, issue_actions="Row-Remap-Pending = inspect, xid_13=inspect,")
    node.machine.fault("0", "remap-pending")
    node.machine.fault("1", "xid=13")
    scrape = node.cycle(15)
    assert healthy(scrape) == [1, 1]
    assert issues(scrape) == [("row_remap_pending", "inspect"), ("xid_13", "inspect")]
    assert all(
        each.endswith("; have the GPU inspected.")
        for each in messages(scrape, "gpuwarden_health_issue_info")
    )


def test_a_node_issues_action_can_be_changed(node):
    scrape = restart(node, expect_gpus=3, issue_actions="too_few_gpus=inspect")
    assert (node_issues(scrape), scrape.value(NODE)) == ([("too_few_gpus", "inspect")], 1)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("hung", "write REASON=ACTION"),
        ("hang=reset", "did you mean hung"),
        ("xid_0=reset", "not the reason"),
        ("hung=inspekt", "did you mean inspect"),
    ],
)
def test_a_bad_rule_is_refused_with_its_cause(text, cause):
    with pytest.raises(InputError, match=f"--issue-actions: .*{cause}"):
        load_settings({"issue-actions": text}, {})


def test_only_a_replace_verdict_outlives_a_reboot_and_it_stays_until_cleared(node):
    options = {"issue_actions": "uncorrectable_ecc=replace"}
    restart(node, **options)
    node.machine.fault("0", "xid=64")
    node.machine.fault("0", "xid=62")
    node.machine.fault("1", "ecc")
    before = messages(node.cycle(), "gpuwarden_health_issue_info")
    for _ in range(2):
        scrape = reboot(node, **options)
        assert issues(scrape) == [("xid_64", "replace"), ("uncorrectable_ecc", "replace")]
        assert (healthy(scrape), xids(scrape)) == ([0, 0], {})
        assert set(messages(scrape, "gpuwarden_health_issue_info")) < set(before)
    clear(node, "0", "1")
    assert healthy(reboot(node, **options)) == [1, 1]


def test_a_stored_file_with_the_nodes_part_opens_whole(node):
    saved = json.loads((Path(__file__).parent / "stored/health-1-node.json").read_text())
    saved["boot_id"] = f"first {node.machine.folder}"
    (node.folder / "health.simulated.json").write_text(json.dumps(saved))
    node.machine.fault("1", "pcie-width=8")
    scrape = restart(node, host_root=node.host_root)
    assert issues(scrape) == [
        ("xid_64", "replace"),
        ("xid_149", "reset"),
        ("pcie_narrow", "inspect"),
        ("missing", "reboot"),
        ("xid_62", "reset"),
    ]
    assert node_issues(scrape) == [
        ("fewer_gpus_than_before", "inspect"),
        ("nvswitch_error", "reboot"),
    ]
    assert (xids(scrape), sxids(scrape)) == ({149: 1, 62: 1}, {(20034, "true"): 1})
