"""The Prometheus Operator's target labels, which are never an owner's."""

import json
import re
from pathlib import Path

import pytest
import yaml

from gpuwarden.sim.machine import Machine
from rigs.agent import COMMAND, Agent, wait_for
from rigs.dashboards import queries
from rigs.pods import listed_pods
from rigs.prometheus import Prometheus, require_prometheus
from rigs.scheduled import plugin
from rules.runner import CASES, RULES, failures

TARGET = {"namespace": "gpu-operator", "pod": "exporter-x7", "container": "exporter"}
DETAILS = {"job_name": "train", "array_job_id": "17", "array_task_id": "0", "het_job_id": "5"}
PAGE = Path(__file__).parent.parent / "docs/migration.md"


def scraped(selector, is_honoured):
    """Label a series as Prometheus would, and give a job the labels that must not matter."""
    name, _, inside = selector.partition("{")
    if not name.startswith("gpuwarden_"):
        return selector
    pairs = re.findall(r'(\w+)="((?:[^"\\]|\\.)*)"', inside)
    labels = dict(pairs)
    if "exported_pod" in labels:
        return selector
    if is_honoured:
        labels = TARGET | labels
    else:
        labels = {f"exported_{k}" if k in TARGET else k: v for k, v in pairs} | TARGET
    if labels.get("source") == "slurm" and name.startswith("gpuwarden_owner_"):
        labels |= DETAILS
    return name + "{" + ",".join(f'{label}="{text}"' for label, text in labels.items()) + "}"


@pytest.mark.usefixtures("promtool")
@pytest.mark.parametrize("is_honoured", [False, True], ids=["renamed", "honoured"])
@pytest.mark.parametrize("name", ["fleet", "sharing", "health_alerts"])
def test_the_rules_give_the_same_values_and_labels(tmp_path, name, is_honoured):
    case = yaml.safe_load((CASES / f"{name}.yaml").read_text(encoding="utf-8"))
    case["rule_files"] = [str((CASES / each).resolve()) for each in case["rule_files"]]
    public = '__name__=~"gpuwarden:(holding|owner|device|board|node):.*"'
    leaks = ('namespace="gpu-operator"', 'pod="exporter-x7"', 'container!=""', 'job_name!=""')
    leaked = " or ".join(f"count({{{public}, {each}}})" for each in leaks)
    for test in case["tests"]:
        for each in test["input_series"]:
            each["series"] = scraped(each["series"], is_honoured)
        test.setdefault("promql_expr_test", []).append({"expr": leaked, "eval_time": "1m"})
    (tmp_path / "case.yaml").write_text(json.dumps(case))
    assert failures(tmp_path / "case.yaml") == ""


@pytest.fixture
def targets(tmp_path):
    """Two nodes, each with a pod on GPU 0, a job on GPU 1, and a free GPU 2.

    One runs as the GPU Operator's exporter. The other honours labels, and has the current names.
    """
    require_prometheus()
    agents = []

    def start(name, model, pods, command, *args):
        folder = tmp_path / name
        (folder / "jobs").mkdir(parents=True)
        (folder / "jobs/1").write_text(f"job-{name}\n")
        machine = Machine(folder / "machine")
        machine.create(f"{model}*3")
        machine.load("0", 0.1, memory=2**30)
        pods.give("train", plugin(machine.describe()["gpus"][0]["uuid"]), namespace=name)
        args += ("--hpc-job-mapping-dir", folder / "jobs")
        variables = {"GPUWARDEN_SIM": machine.folder, "NODE_NAME": name, "GPUWARDEN_USAGE": "true"}
        agents.append(Agent(folder, *args, command=(COMMAND, command), **variables))

    with listed_pods(tmp_path / "a") as first, listed_pods(tmp_path / "b") as second:
        try:
            start(
                *("ml", "h100", first, "dcgm-exporter", "-a", "127.0.0.1:0", "-c", "300", "-k"),
                *("--pod-resources-kubelet-socket", first.socket),
            )
            start(
                *("web", "b200", second, "serve", "--owner-labels", "--names", "current"),
                *("--kubelet-socket", second.socket),
            )
            yield [each.url.removeprefix("http://") for each in agents]
        finally:
            for each in agents:
                each.stop()


def test_a_real_prometheus_bills_nothing_to_the_exporters_namespace(tmp_path, targets):
    groups = yaml.safe_load(RULES.read_text(encoding="utf-8"))["groups"]
    # The teams' rule looks at the counters every 15 s, which would only make this test wait.
    quick = json.dumps({"groups": [each | {"interval": "1s"} for each in groups]})
    (tmp_path / "rules.yaml").write_text(quick.replace("[6m:15s]", "[3s:1s]"))
    config = {
        "global": {"scrape_interval": "1s"},
        "rule_files": [str(tmp_path / "rules.yaml")],
        "scrape_configs": [
            {
                "job_name": address,
                "honor_labels": is_honoured,
                "static_configs": [{"targets": [address], "labels": TARGET}],
            }
            for address, is_honoured in zip(targets, (False, True), strict=True)
        ],
    }
    with Prometheus(tmp_path / "prometheus", config=config) as prometheus:

        def by(label, expr):
            found = prometheus.query(f"sum by ({label}) ({expr}\n)")
            return {each["metric"].get(label, ""): float(each["value"][1]) for each in found}

        def comes_to(expected, label, expr):
            close = pytest.approx(expected, rel=0.03)
            wait_for(lambda: by(label, expr) == close, lambda: f"{expr}\n{by(label, expr)}", 0.5)

        def panels(dashboard, **chosen):
            found = queries(chosen, span=600, dashboards=[dashboard])
            return {(each.title, each.name): each.expr for each in found}

        block = re.search(r"```promql\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)[1]
        for example, value in zip(block.split("\n\n"), (1, 0.9, 1024, 1), strict=True):
            # That example has the classic name, which only the first node serves.
            nodes = ["ml"] if "DCGM_" in example else ["ml", "web"]
            comes_to(dict.fromkeys(nodes, value), "namespace", example)
        # What the page warns of: only the pod on the node that honours labels keeps its namespace.
        plain = '{__name__=~"DCGM_FI_DEV_GPU_TEMP(_CELSIUS)?"} > bool 0'
        comes_to({"gpu-operator": 5, "web": 1}, "namespace", plain)
        comes_to({"ml": 1, "web": 1, "": 2}, "namespace", "gpuwarden:owner:gpus")
        usage = panels("usage", by="namespace")["Usage", "GPU-hours"]
        comes_to({"ml": 1, "web": 1, "": 1}, "namespace", f"({usage}) > bool 0")

        clocks = []
        for name in ("ml", "web"):
            for shown, gpus in (
                (panels("owner", source="kubelet", owner=f"{name}/train"), ["0"]),
                (panels("node", node_name=name), ["0", "1", "2"]),
            ):
                for (title, _), expr in shown.items():
                    if "DCGM_" in expr:
                        comes_to(dict.fromkeys(gpus, 1), "gpu", f"({expr}) >= bool 0")
                    if title == "Clock":
                        clocks += by("gpu", expr).values()
        assert [1e8 < hertz < 3e9 for hertz in clocks] == [True] * 8
