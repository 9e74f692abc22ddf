"""The dashboard of the teams' usage, from the agent's counters through the recording rules."""

import json

import pytest
import yaml

from rigs.dashboards import queries
from rules.runner import RULES, expect, failures_of, has_data, series

pytestmark = pytest.mark.usefixtures("promtool")

WATCHED = series("gpuwarden_source_up", "1x60", source="nvml")


def counters(values, start, *, energy=None, **labels):
    """A team that is measured for 80 % of its time, and busy for 10 % of that."""

    def scaled(factor):
        return " ".join(
            each if each in ("_", "stale") else f"{int(each) * factor}" for each in words
        )

    words = values.split()
    starts = iter(start.split() if " " in start else [start] * len(words))
    began = " ".join(each if each in ("_", "stale") else next(starts) for each in words)
    labels = {"source": "slurm", "model": "H100", "node_name": "n1", "instance": "i"} | labels
    return [
        series("gpuwarden_usage_gpu_seconds_total", scaled(3600), **labels),
        series("gpuwarden_usage_measured_gpu_seconds_total", scaled(2880), **labels),
        series("gpuwarden_usage_busy_gpu_seconds_total", scaled(288), **labels),
        series("gpuwarden_usage_energy_joules_total", energy or scaled(7_200_000), **labels),
        series("gpuwarden_usage_start_timestamp_seconds", began, **labels),
    ]


def shown(span, **chosen):
    found = queries(chosen, span=span, step=span, dashboards=["usage"])
    return {each.name if each.title == "Usage" else each.title: each.expr for each in found}


def by_account(column, at, span, **hours):
    expected = {f'source="slurm",account="{name}"': value for name, value in hours.items()}
    return expect(shown(span, by="account")[column], at, expected)


def failures(folder, *tests, interval="5m"):
    """Run only the teams' group, as seldom as Prometheus does."""
    groups = yaml.safe_load(RULES.read_text(encoding="utf-8"))["groups"]
    (group,) = (each for each in groups if each.get("interval") == "5m")
    (path := folder / "rules.yaml").write_text(json.dumps({"groups": [group]}))
    return failures_of(folder, tests, files=[path], interval=interval)


def test_a_first_sample_a_restart_an_expiry_and_an_outage_lose_nothing(tmp_path):
    # A sample every 5 minutes, in hours. The first range is the 27 minutes before minute 51.
    fleet = [
        WATCHED,
        *counters("10 11 12 13 14 15 16 17 18 19 20", "-9000000", account="steady"),
        *counters("_ _ _ _ _ _ _ 3 3 3 3", "2000", account="first"),
        *counters("_ _ _ _ _ 3 3 3 3 3 3", "1300", account="just_before"),
        *counters("5 5 5 5 5 6 stale _ 8 9 9", "-50", account="restart"),
        *counters("5 5 5 5 5 7 9 2 3 3 3", "-50 " * 7 + "2000 " * 4, account="lost"),
        *counters("1 1 1 1 1 2 2 7 8 8 8", "-50 " * 7 + "2000 " * 4, account="overtaken"),
        *counters("5 5 5 5 5 6 stale _ _ 4 4", "-50 " * 6 + "2600 " * 2, account="expired"),
        *counters("5 6 _ _ _ _ _ _ 14 15 16", "-50", account="outage"),
        *counters("_ _ _ _ _ _ _ _ 14 15 16", "400", account="born_in_outage"),
        *counters("5 5 5 5 5 6 7 stale", "-50", account="moved"),
        *counters("_ _ _ _ _ _ _ 8 9 9 9", "-50", account="moved", instance="new"),
        *counters("_ _ _ _ _ _ _ _ 900 901 902", "-9000000", account="never_scraped"),
    ]
    hours = {"steady": 6, "first": 3, "just_before": 3, "restart": 4, "lost": 7, "overtaken": 9}
    hours |= {"expired": 5, "outage": 10, "born_in_outage": 16, "moved": 4, "never_scraped": 2}
    columns = {"GPU-hours": 1, "Idle GPU-hours": 0.72, "Unmeasured GPU-hours": 0.2}
    checks = [
        by_account(column, "51m", 27 * 60, **{k: round(v * part, 3) for k, v in hours.items()})
        for column, part in (columns | {"Energy (kWh)": 2}).items()
    ]
    # Adjoining bars add up to the same.
    bar = shown(9 * 60, by="model")["GPU-hours over time"]
    bars = zip(("33m", "42m", "51m"), (14, 42, 13), strict=True)
    checks += [expect(f"sum({bar})", at, {"": value}) for at, value in bars]
    # So do they as the steps of one query, which also has 4 + 1 hours from minutes 1 to 23.
    checks.append(expect(f"sum_over_time(sum({bar})[53m:9m])", "54m", {"": 69 + 4 + 1}))
    assert sum(hours.values()) == 14 + 42 + 13
    assert failures(tmp_path, {"input_series": fleet, "promql_expr_test": checks}) == ""


def test_what_falls_between_two_evaluations_or_before_the_first(tmp_path):
    between = {
        "interval": "1m",
        "input_series": [
            WATCHED,
            *counters("1 1 1 1 1 1 2 3 1 1 1", "-50 " * 8 + "450 " * 3, account="lost"),
            *counters("_ _ _ _ _ _ 2 3 stale", "330", account="gone"),
        ],
        "promql_expr_test": [by_account("GPU-hours", "10m", 240, lost=3, gone=3)],
    }
    # The counters are older than the rules, and one of them is older than the range.
    installed = {
        "input_series": [
            *counters("40 41 42", "-90000", account="old"),
            *counters("4 5 6", "-1000", account="new"),
            WATCHED,
        ],
        "promql_expr_test": [by_account("GPU-hours", "10m", 3600, old=2, new=6)],
    }
    energy = {
        "input_series": [
            *counters("1 2 3", "-9000000", account="late", energy="_ _ 3600000"),
            *counters("1 2 3", "-9000000", account="never", energy="_"),
        ],
        "promql_expr_test": [by_account("Energy (kWh)", "10m", 240, late=1)],
    }
    assert failures(tmp_path, between, installed, energy) == ""


def test_a_quiet_counter_is_recorded_daily_and_keeps_its_baseline(tmp_path):
    test = {
        "input_series": counters("5 " * 40 + "7", "-9000000", account="quiet"),
        "promql_expr_test": [
            by_account("GPU-hours", "240h", 3600, quiet=2),
            expect(
                'sum(count_over_time(gpuwarden:team:counter{of="gpu_seconds"}[9d]))', "9d", {"": 8}
            ),
        ],
    }
    assert failures(tmp_path, test, interval="6h") == ""


def test_teams_are_grouped_and_chosen_by_their_own_labels_and_never_the_targets(tmp_path):
    target = {"namespace": "gpu-operator", "pod": "agent", "container": "exporter"}
    pods = target | {"source": "kubelet"}
    odd = "a\"} or x{y='.*"
    fleet = [
        WATCHED,
        *counters("1", "-50", **pods, exported_namespace="ml"),
        *counters("2", "-50", **pods | {"namespace": "ml", "node_name": "n2", "model": "B200"}),
        *counters("4", "-50", **pods, exported_namespace="gpu-operator"),
        *counters("8", "-50", **target, user="ann", account="lab", partition="p"),
        *counters("16", "-50", **target, user=odd, account="lab", partition="q"),
    ]
    pod, job = 'source="kubelet"', 'source="slurm"'
    cases = [
        (
            {},
            {
                f'{pod},namespace="ml"': 3,
                f'{pod},namespace="gpu-operator"': 4,
                f'{job},account="lab"': 24,
            },
        ),
        (
            {"by": "model"},
            {f'{pod},model="H100"': 5, f'{pod},model="B200"': 2, f'{job},model="H100"': 24},
        ),
        ({"namespace": "gpu-operator"}, {f'{pod},namespace="gpu-operator"': 4}),
        ({"by": "user", "partition": "p"}, {f'{job},user="ann"': 8}),
        ({"by": "partition", "user": odd}, {f'{job},partition="q"': 16}),
    ]
    checks = [expect(shown(600, **chosen)["GPU-hours"], "1m", rows) for chosen, rows in cases]
    checks += [expect(expr, "1m", {"": 1}) for expr in has_data(shown(600).values())]
    assert failures(tmp_path, {"input_series": fleet, "promql_expr_test": checks}) == ""


def test_the_counter_for_all_further_teams_is_not_the_targets(tmp_path):
    crowd = counters("3", "-50", source="kubelet", overflow="true", namespace="gpu-operator")
    query = 'sum by (namespace) (gpuwarden:team:counter{of="gpu_seconds"})'
    test = {"input_series": crowd, "promql_expr_test": [expect(query, "0m", {"": 3 * 3600})]}
    assert failures(tmp_path, test) == ""
