import re
from pathlib import Path

import pytest
import yaml

from gpuwarden.metrics import own
from gpuwarden.usage.families import TEAM_FAMILIES
from rules.runner import CASES, RULES, failures, failures_on_the_fleet, has_data

PAGE = (Path(__file__).parent.parent / "docs/prometheus.md").read_text(encoding="utf-8")


def rules():
    groups = yaml.safe_load(RULES.read_text(encoding="utf-8"))["groups"]
    return {rule["record"]: rule["expr"] for group in groups for rule in group["rules"]}


def examples():
    blocks = re.findall(r"```promql\n(.*?)```", PAGE, re.DOTALL)
    return [example for block in blocks for example in block.split("\n\n")]


@pytest.mark.usefixtures("promtool")
@pytest.mark.parametrize("path", sorted(CASES.glob("*.yaml")), ids=lambda path: path.stem)
def test_the_rules_give_the_expected_values(path):
    assert failures(path) == ""


def test_the_rules_read_only_series_that_the_agent_serves_and_no_option_renames():
    families = own.DEVICE_METRICS + own.OWNER_METRICS + own.SOURCE_METRICS
    families += tuple(TEAM_FAMILIES.values())
    read = set(re.findall(r"\b(?:gpuwarden|DCGM)_\w+", "".join(rules().values())))
    assert read <= {family.name for family in families}


def test_no_rule_reads_a_recorded_series_that_may_be_left_from_before_a_restart():
    bounded = r"(?:\{[^}]*\})?(?:\[1ms\]|\[1d\]| offset )"
    for name, expr in rules().items():
        plain = re.findall(rf"gpuwarden:\w+:\w+\b(?!{bounded})", expr)
        assert set(plain) <= {"gpuwarden:internal:previous_evaluation"}, name


def test_the_manual_names_every_public_rule_and_no_other():
    public = {name for name in rules() if ":internal:" not in name}
    assert set(re.findall(r"gpuwarden:\w+:\w+", PAGE)) == public


@pytest.mark.usefixtures("promtool")
def test_every_example_in_the_manual_returns_data(tmp_path):
    moved = re.findall(r"^\| `(.*hpc_job.*)`.* \| `(.+)` \|$", PAGE, re.MULTILINE)
    assert moved
    old_series = [
        {"series": f'{name}{{hpc_job="2"}}', "values": "1x12"}
        for before, _ in moved
        for name in re.findall(r"DCGM_\w+", before)
    ]
    shown = [*examples(), *(query for row in moved for query in row)]
    assert failures_on_the_fleet(tmp_path, has_data(shown), old_series) == ""


@pytest.mark.usefixtures("promtool")
def test_the_node_level_join_gives_a_job_its_nodes_mean_while_it_runs(tmp_path):
    join = examples()[-1]
    expected = {f"count({join})": 2, f"round(min({join}), 0.001)": 0.425}
    assert failures_on_the_fleet(tmp_path, expected) == ""
