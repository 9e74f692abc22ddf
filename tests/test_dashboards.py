import json

import pytest

from dashboards.files import files
from rigs.dashboards import FOLDER, queries
from rules.runner import failures_on_the_fleet, has_data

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
