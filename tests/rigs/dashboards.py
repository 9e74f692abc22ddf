"""The shipped dashboards' queries, as Grafana would send them."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

FOLDER = Path(__file__).resolve().parents[2] / "src/gpuwarden/assets/dashboards"
# Each panel of these has data after a minute of a healthy fleet. The others wait for longer, or for
# a fault.
LIVE = ("fleet", "node", "owner")

_VARIABLE = re.compile(r"\$\{(\w+):(regex|csv)\}|\$(__\w+)")


class Query(NamedTuple):
    dashboard: str
    # The panel's title, or `$name` for a variable.
    title: str
    expr: str
    # The legend, or the title of a table's column.
    name: str = ""


def queries(
    values: Mapping[str, str], *, span: int = 300, step: int = 1, dashboards: Sequence[str] = LIVE
) -> Iterator[Query]:
    """Every panel's and variable's query, each fit to run as an instant query.

    `values` has what was chosen, and at least `node_name`, `source` and `owner` where those are
    used. The time range is the last `span` seconds, with a point every `step`. A variable's query
    gives a series for each value that it would offer.
    """
    clock = {"__range": f"{span}s", "__range_ms": str(span * 1000)}
    clock |= {"__interval": f"{step}s", "__interval_ms": str(step * 1000)}
    for name in dashboards:
        dashboard = json.loads((FOLDER / f"{name}.json").read_text(encoding="utf-8"))
        variables = {each["name"]: each for each in dashboard["templating"]["list"]}

        def fill(found, variables=variables):
            if found[3]:
                return clock[found[3]]
            if found[1] not in values:
                return _at_first(variables[found[1]])
            return _regex(values[found[1]]) if found[2] == "regex" else values[found[1]]

        for title, expr, legend in _templates(dashboard):
            yield Query(name, title, _VARIABLE.sub(fill, expr), legend)


def _at_first(variable):
    """Without an `allValue`, Grafana lists every value that it offers. `.+` stands for that."""
    if variable["current"]["value"] == ["$__all"]:
        return variable.get("allValue", ".+")
    return ",".join(variable["current"]["value"])


def _templates(dashboard):
    for variable in dashboard["templating"]["list"]:
        if variable["type"] == "query":
            # label_values() is Grafana's, not PromQL.
            series, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]).groups()
            offered = f"group by ({label}) (last_over_time({series}[$__range]))"
            # The series without the label is the value All, if that matches it.
            if "allValue" not in variable:
                offered += f" unless on ({label}) vector(1)"
            yield f"${variable['name']}", offered, ""
    for panel in dashboard["panels"]:
        columns = {}
        for each in panel.get("transformations", ()):
            columns |= each["options"].get("renameByName", {})
        for target in panel.get("targets", ()):
            name = target.get("legendFormat") or columns.get(f"Value #{target['refId']}", "")
            yield panel["title"], target["expr"], name


def _regex(value):
    return re.sub(r"[\\^$*+?.()|\[\]{}/]", r"\\\g<0>", value)
