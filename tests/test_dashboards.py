import json

import pytest
import yaml

from dashboards.files import files
from rigs.dashboards import FOLDER, queries
from rules.runner import CASES, RULES, failures, failures_on_the_fleet, has_data

# The SDK favours a newer format, which older Grafanas cannot import.
pytestmark = pytest.mark.filterwarnings("ignore:Prefer using dashboardv2")

JOB = {"node_name": "n1", "source": "slurm", "owner": "2"}
POD = {"node_name": "n1", "source": "kubelet", "owner": "ml/web"}


def panels(dashboard, values):
    found = queries(values, span=100, step=10)
    return {each.title: each.expr for each in found if each.dashboard == dashboard}


def test_the_shipped_dashboards_are_current():
    shipped = {path.name: path.read_text(encoding="utf-8") for path in FOLDER.iterdir()}
    assert shipped == files(), "run make dashboards"


def test_no_query_reads_a_series_that_an_option_renames():
    assert [each for each in queries(JOB) if "DCGM" in each.expr] == []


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
    series = [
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
    assert failures_on_the_fleet(tmp_path, expected, series) == ""


@pytest.mark.usefixtures("promtool")
def test_the_health_panels_show_issues_and_make_up_no_zeros(tmp_path):
    labels = 'node_name="n3",gpu="0",UUID="F",instance="i3"'
    series = [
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
    assert failures_on_the_fleet(tmp_path, expected, series) == ""


@pytest.mark.usefixtures("promtool")
def test_the_fleets_totals_count_each_gpu_once(tmp_path):
    shown = panels("fleet", JOB)
    expected = {
        shown["Allocated GPUs"]: 3.75,
        shown["Idle GPUs"]: 1,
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
    series = [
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
    assert failures_on_the_fleet(tmp_path, expected, series) == ""
