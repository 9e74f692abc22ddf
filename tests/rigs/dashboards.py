"""The shipped dashboards' queries, as Grafana would send them."""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

FOLDER = Path(__file__).resolve().parents[2] / "src/gpuwarden/assets/dashboards"

_VARIABLE = re.compile(r"\$\{(\w+):regex\}|\$(__\w+)")


class Query(NamedTuple):
    dashboard: str
    # The panel's title, or `$name` for a variable.
    title: str
    expr: str


def queries(values: Mapping[str, str], *, span: int = 300, step: int = 1) -> Iterator[Query]:
    """Every panel's and variable's query, each fit to run as an instant query.

    `values` has `node_name`, `source` and `owner`. The time range is the last `span` seconds, with
    a point every `step`. A variable's query gives a series for each value that it would offer.
    """
    clock = {"__range": f"{span}s", "__interval": f"{step}s", "__interval_ms": str(step * 1000)}

    def fill(found):
        return _regex(values[found[1]]) if found[1] else clock[found[2]]

    for path in sorted(FOLDER.glob("*.json")):
        for title, expr in _templates(json.loads(path.read_text(encoding="utf-8"))):
            yield Query(path.stem, title, _VARIABLE.sub(fill, expr))


def _templates(dashboard):
    for variable in dashboard["templating"]["list"]:
        if variable["type"] == "query":
            # label_values() is Grafana's, not PromQL.
            series, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]).groups()
            offered = f"group by ({label}) (last_over_time({series}[$__range]))"
            yield f"${variable['name']}", f"{offered} unless on ({label}) vector(1)"
    for panel in dashboard["panels"]:
        for target in panel.get("targets", ()):
            yield panel["title"], target["expr"]


def _regex(value):
    return re.sub(r"[\\^$*+?.()|\[\]{}/]", r"\\\g<0>", value)
