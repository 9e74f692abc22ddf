import json
import re

import pytest
import yaml

from dashboards.files import files
from gpuwarden.model import catalogue
from rigs.dashboards import FOLDER, queries
from rules.runner import CASES, RULES, failures, failures_on_the_fleet, has_data, series

# The SDK favours a newer format, which older Grafanas cannot import.
pytestmark = pytest.mark.filterwarnings("ignore:Prefer using dashboardv2")

JOB = {"node_name": "n1", "source": "slurm", "owner": "2"}
POD = {"node_name": "n1", "source": "kubelet", "owner": "ml/web"}


EVERY = sorted(path.stem for path in FOLDER.iterdir())


def panels(dashboard, values):
    found = queries(values, span=100, step=10, dashboards=[dashboard])
    return {each.title: each.expr for each in found}


def test_the_shipped_dashboards_are_current():
    shipped = {path.name: path.read_text(encoding="utf-8") for path in FOLDER.iterdir()}
    assert shipped == files(), "run make dashboards"


def test_a_query_reads_only_default_fields_and_each_under_both_names():
    for each in queries(JOB, dashboards=EVERY):
        read = set(re.findall(r"DCGM_\w+", each.expr))
        classic = read & set(catalogue.DEFAULT_NAMES)
        assert read == classic | {catalogue.current_name(catalogue.FIELDS[e]) for e in classic}


def test_panels_fit_the_grid_without_overlapping():
    for text in files().values():
        cells = [
            (x, y)
            for place in (panel["gridPos"] for panel in json.loads(text)["panels"])
            for x in range(place["x"], place["x"] + place["w"])
            for y in range(place["y"], place["y"] + place["h"])
        ]
        assert len(cells) == len(set(cells))
        assert max(x for x, _ in cells) == 23


@pytest.mark.usefixtures("promtool")
@pytest.mark.parametrize("values", [JOB, POD], ids=["job", "pod"])
def test_every_query_returns_data_on_a_healthy_fleet(tmp_path, values):
    found = list(queries(values))
    assert {each.dashboard for each in found} == {"fleet", "node", "owner"}
    assert failures_on_the_fleet(tmp_path, has_data(each.expr for each in found)) == ""


@pytest.mark.usefixtures("promtool")
def test_a_job_with_an_odd_name_shows_its_own_device_and_time_after_it_has_ended(tmp_path):
    name = "a\"} or x{y='.*\\ $(1|2)"
    labels = 'node_name="n1",gpu="1",UUID="B",instance="i1",source="job_files"'
    more = [
        {
            "series": f"gpuwarden_owner_info{{{labels},job_id={json.dumps(name)}}}",
            "values": "_x6 1 1 1 1 stale",
        }
    ]
    shown = panels("owner", {**JOB, "source": "job_files", "owner": name})
    expected = {
        f"count({shown['Devices']})": 1,
        f"round(sum({shown['GPU-hours']}) * 3600)": 60,
        f"round(sum({shown['Mean activity']}), 0.001)": 0.9,
        f"sum({shown['Peak memory']})": 60,
        f"round(sum({shown['Energy (estimate)']}) * 3.6e6)": 600 * 60,
        f"count({shown['Activity']}) or vector(0)": 0,
    }
    assert failures_on_the_fleet(tmp_path, expected, more) == ""


@pytest.mark.usefixtures("promtool")
def test_the_health_panels_show_issues_and_make_up_no_zeros(tmp_path):
    labels = 'node_name="n3",gpu="0",UUID="F",instance="i3"'
    more = [
        {"series": f"gpuwarden_{name}{{{labels}{more}}}", "values": f"{value}x12"}
        for name, more, value in (
            ("device_up", "", 1),
            ("device_healthy", "", 0),
            ("health_issue", ',reason="xid_79",action="reboot"', 1),
            ("xid_errors_total", ',xid="79"', 2),
        )
    ]
    shown = panels("fleet", JOB)
    expected = {
        f"count(({shown['Health states']}) == 0)": 1,
        f"sum(({shown['Health states']}) and on (action) gpuwarden_health_issue)": 0,
        f"count(({shown['XIDs']}) >= 0)": 1,
        f"sum(({shown['XIDs']}) >= 0)": 2,
    }
    assert failures_on_the_fleet(tmp_path, expected, more) == ""


@pytest.mark.usefixtures("promtool")
def test_the_fleets_totals_count_each_gpu_once(tmp_path):
    shown = panels("fleet", JOB)
    expected = {
        shown["Allocated GPUs"]: 3.75,
        f"round({shown['Idle GPUs']}, 0.001)": 1.35,
        shown["Unused GPUs"]: 1,
        shown["Free GPUs"]: 1.25,
        # increase() stretches its samples to the ends of the range.
        f"abs({shown['Energy']} * 3.6e6 / (1680 * 100) - 1) < bool 0.1": 1,
    }
    assert failures_on_the_fleet(tmp_path, expected) == ""


def missing_gpus():
    """The series of three missing GPUs on n1, of which only one has a UUID."""
    gpus = ('pci_bus_id="X"', 'pci_bus_id="Y"', 'pci_bus_id="Z",UUID="Z"')
    return [
        {
            "series": f'gpuwarden_{name}{{node_name="n1",instance="i1",{gpu}{more}}}',
            "values": f"{value}x12",
        }
        for gpu in gpus
        for name, more, value in (
            ("device_info", "", 1),
            ("device_up", "", 0),
            ("device_healthy", "", 0),
            ("health_issue", ',reason="missing",action="reboot"', 1),
            ("xid_errors_total", ',xid="79"', 1),
        )
    ]


@pytest.mark.usefixtures("promtool")
def test_missing_gpus_change_no_recorded_series(tmp_path):
    case = yaml.safe_load((CASES / "fleet.yaml").read_text(encoding="utf-8"))
    case["rule_files"] = [str(RULES)]
    case["tests"][0]["input_series"] += missing_gpus()
    (path := tmp_path / "case.yaml").write_text(json.dumps(case))
    assert failures(path) == ""


@pytest.mark.usefixtures("promtool")
def test_each_missing_gpu_is_shown_and_adds_no_capacity(tmp_path):
    fleet, node = panels("fleet", JOB), panels("node", JOB)
    expected = has_data(each.expr for each in queries(JOB)) | {
        fleet["GPUs down"]: 3,
        fleet["Allocated GPUs"]: 3.75,
        fleet["Free GPUs"]: 1.25,
        f"count(({fleet['Health states']}) == 0)": 3,
        f"count(({fleet['XIDs']}) == 1)": 3,
        f"count(({node['GPUs and slices']}) == 0)": 3,
        'count({__name__=~"gpuwarden:(device|board|node):.*", UUID="Z"}) or vector(0)': 0,
    }
    assert failures_on_the_fleet(tmp_path, expected, missing_gpus()) == ""


@pytest.mark.usefixtures("promtool")
def test_the_health_row_shows_node_issues_inspection_links_and_throttling(tmp_path):
    node, gpu = 'node_name="n2",instance="i2"', ',gpu="0",UUID="E"'
    more = [
        {"series": f"gpuwarden_{name}{{{node}{more}}}", "values": values}
        for name, more, values in (
            ("node_healthy", "", "0x12"),
            ("node_issue", ',reason="too_few_gpus",action="reboot"', "1x12"),
            ("node_issue", ',reason="fewer_gpus_than_before",action="inspect"', "1x12"),
            ("health_issue", f'{gpu},reason="xid_54",action="inspect"', "1x12"),
            ("health_issue", f'{gpu},reason="xid_159",action="inspect"', "1x12"),
            ("nvlinks_up", gpu, "16x12"),
            ("nvlinks_expected", gpu, "18x12"),
            ("device_throttled_seconds_total", f'{gpu},reason="power_brake"', "0+15x12"),
        )
    ]
    # Of a panel's queries, this is the last.
    shown = panels("fleet", JOB)
    expected = {
        f"count(({shown['Nodes']}) == 0)": 2,
        f"count(({shown['Nodes']}) == 1)": 1,
        shown["Health"]: 1,
        shown["NVLinks"]: 36,
        f"sum({shown['Throttling']}) > bool 0.5": 1,
    }
    assert failures_on_the_fleet(tmp_path, expected, more) == ""


@pytest.mark.usefixtures("promtool")
def test_a_job_at_ten_percent_is_ninety_percent_idle_and_its_team_can_be_chosen(tmp_path):
    gpu = {"node_name": "n3", "gpu": "0", "UUID": "F", "instance": "i3"}
    job = {"source": "slurm", "job_id": "7", "user": "bob", "account": "x", "partition": "p"}
    more = [
        *(
            series(f"gpuwarden_device_{e}", "1x12", **gpu)
            for e in ("up", "share_ratio", "allocated")
        ),
        series("gpuwarden_device_read_timestamp_seconds", "0+15x12", **gpu),
        series("gpuwarden_device_busy_seconds_total", "0+1.5x12", **gpu),
        series("gpuwarden_owner_info", "1x12", **gpu, **job),
    ]
    owner = panels("owner", JOB | {"owner": "7"})
    held = f"sum({owner['GPU-hours']})"
    by_node = panels("fleet", {})["Idle GPU-hours by node"]
    by_node += ' and on (node_name) gpuwarden_owner_info{user="bob"}'
    expected = {
        f"round(sum({owner['Idle']}), 0.001)": 0.9,
        f"round(sum({owner['Idle GPU-hours']}) / {held}, 0.001)": 0.9,
        f"round(sum({by_node}) / {held}, 0.001)": 0.9,
        f"count({panels('owner', JOB | {'account': 'lab'})['$owner']})": 2,
        f"count({panels('fleet', {'namespace': 'ml'})['Idle GPU-hours by owner']})": 1,
    }
    for label in ("user", "account", "partition"):
        idle = panels("fleet", {label: job[label]})["Idle GPU-hours by owner"]
        expected[f"round(sum({idle}) / {held}, 0.001)"] = 0.9
    assert failures_on_the_fleet(tmp_path, expected, more) == ""


@pytest.mark.usefixtures("promtool")
def test_hardware_has_one_unit_under_both_names_and_only_the_jobs_own_time(tmp_path):
    gpu = {"node_name": "n1", "gpu": "3", "UUID": "D", "instance": "i1"}
    throttled = "gpuwarden_device_throttled_seconds_total"
    more = [
        series("gpuwarden_owner_info", "_x8 1x4", **gpu, source="slurm", job_id="7"),
        series("gpuwarden_owner_info", "1x7 stale", **gpu, source="slurm", job_id="6"),
        series(throttled, "0+15x7 105x4", **gpu, reason="hw_power_brake"),
        series(throttled, "0x12", **gpu, reason="power_cap"),
        # With both names, and repeated for two owners.
        *(series("DCGM_FI_DEV_SM_CLOCK", "1980x12", UUID="D", pod=pod) for pod in "ab"),
        *(series("DCGM_FI_DEV_SM_CLOCK_HERTZ", "1980e6x12", UUID="D", pod=pod) for pod in "ab"),
        series("DCGM_FI_DEV_NVLINK_THROUGHPUT_BYTES_PER_SECOND", "2048000x12", UUID="D"),
    ]
    now, ended = (panels("owner", JOB | {"owner": name}) for name in "76")
    classic, node = panels("owner", POD), panels("node", JOB)
    expected = {
        **{f"sum({each['Clock']})": 1980e6 for each in (now, classic)},
        **{f"sum({each['NVLink']})": 2048000 for each in (now, classic)},
        f"sum({classic['Tensor activity']})": 0.4,
        f"count({ended['Clock']}) or vector(0)": 0,
        f"count({now['Throttled time']}) or vector(0)": 0,
        f"count({node['Throttled time']})": 4,
        f"count(({node['Throttled time']}) > 0 and on (UUID, reason) {throttled})": 1,
    }
    assert failures_on_the_fleet(tmp_path, expected, more) == ""


@pytest.mark.usefixtures("promtool")
def test_the_repairs_dashboard_counts_and_lists_each_thing_once(tmp_path):
    node = {"node_name": "n1", "instance": "i1"}
    first, second = (node | {"gpu": gpu, "UUID": uuid} for gpu, uuid in ("2C", "3D"))
    issue, told = {"reason": "xid_48", "action": "reset"}, {"reason": "xid_48", "message": "Reset."}
    present = [
        *(("health_issue", first | issue | part) for part in ({}, {"GPU_I_ID": "1"})),
        *(("health_issue_info", first | told | part) for part in ({}, {"GPU_I_ID": "1"})),
        ("node_issue_info", node | {"reason": "too_few_gpus", "message": "Reboot."}),
        ("device_quarantined", first),
        ("device_fenced", first),
        ("repair_step", first | {"step": "waiting"}),
        ("device_fenced", second),
        ("node_fenced", node | {"fence": "taint"}),
        ("automation_held_back", node | {"reason": "limit"}),
    ]
    more = [
        *(series(f"gpuwarden_{name}", "1x12", **labels) for name, labels in present),
        series("gpuwarden_health_issue", "1x7 stale", **second, reason="hot", action="inspect"),
        series("gpuwarden_resets_total", "0x8 1x3", **node, result="failed"),
        series("gpuwarden_resets_total", "0x12", **node, result="success"),
    ]
    shown = panels("repairs", {})
    ones = ("Unhealthy GPUs", "Quarantined GPUs", "GPUs in repair", "Repairs that need help")
    rows = {"Issues": 2, "Quarantines and repairs": 3, "Fences": 2, "All issues": 2, "Resets": 1}
    waiting = 'label_replace(vector(1), "state", "repair: waiting", "", "")'
    expected = {
        **{shown[title]: 1 for title in (*ones, "Nodes held back")},
        **{shown[title]: 0 for title in ("GPUs to inspect", "Unhealthy nodes", "Nodes paused")},
        **{f"sum({shown[title]})": count for title, count in rows.items()},
        f"count(({shown['Quarantines and repairs']}) and on (state) {waiting})": 1,
    }
    assert failures_on_the_fleet(tmp_path, expected, more) == ""
