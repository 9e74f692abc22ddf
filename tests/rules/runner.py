"""Runs promtool's test files, and other queries on the series of one of them."""

import json
import subprocess
from pathlib import Path

import yaml

from rigs.prometheus import go_environment

CASES = Path(__file__).parent
RULES = CASES.parents[1] / "src/gpuwarden/assets/rules/recording.yaml"


def failures(path):
    done = subprocess.run(
        ["promtool", "test", "rules", path], capture_output=True, text=True, env=go_environment()
    )
    return done.stdout + done.stderr if done.returncode else ""


def failures_on_the_fleet(folder, expected, more_series=()):
    """Run queries on the series of fleet.yaml. `expected` has each query's one number."""
    case = yaml.safe_load((CASES / "fleet.yaml").read_text(encoding="utf-8"))
    case["rule_files"] = [str(RULES)]
    (test,) = case["tests"]
    test["input_series"] += more_series
    test["promql_expr_test"] = [
        {"expr": expr, "eval_time": "3m", "exp_samples": [{"labels": "{}", "value": value}]}
        for expr, value in expected.items()
    ]
    (folder / "case.yaml").write_text(json.dumps(case), encoding="utf-8")
    return failures(folder / "case.yaml")


def failures_of(folder, tests, *, files=("recording.yaml",), interval="1m"):
    """Run promtool's `tests`, which have a sample and an evaluation in each `interval`."""
    paths = [RULES.parent / name for name in files]
    groups = (each for path in paths for each in yaml.safe_load(path.read_bytes())["groups"])
    case = {
        "rule_files": list(map(str, paths)),
        # Otherwise the order is random, and an alert may see the previous evaluation's series.
        "group_eval_order": [each["name"] for each in groups],
        "evaluation_interval": interval,
        "tests": [{"interval": interval} | test for test in tests],
    }
    (folder / "case.yaml").write_text(json.dumps(case), encoding="utf-8")
    return failures(folder / "case.yaml")


def series(name, values, **labels):
    pairs = ",".join(f"{label}={json.dumps(text)}" for label, text in labels.items())
    return {"series": f"{name}{{{pairs}}}", "values": values}


def expect(expr, at, samples):
    """Build one check. `samples` maps labels, as text without braces, to values."""
    found = [{"labels": f"{{{labels}}}", "value": value} for labels, value in samples.items()]
    return {"expr": f"round({expr}, 0.001)", "eval_time": at, "exp_samples": found}


def has_data(expressions):
    return {f"group({expr}\n)": 1 for expr in expressions}
