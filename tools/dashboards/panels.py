"""The kinds of panel. None of them draws a missing value as 0 or bridges a gap."""

from collections.abc import Mapping
from string import ascii_uppercase

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, table, timeseries
from grafana_foundation_sdk.models.common import (
    BarAlignment,
    BigValueColorMode,
    BigValueGraphMode,
    GraphDrawStyle,
    StackingMode,
)
from grafana_foundation_sdk.models.dashboard import DataTransformerConfig
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

from dashboards.frame import DATASOURCE

COUNT, RATIO, BYTES, WATTS, KWH = "none", "percentunit", "bytes", "watt", "kwatth"
CELSIUS, HERTZ, BYTE_RATE = "celsius", "hertz", "binBps"
# A subquery over the dashboard's time range.
WHOLE_RANGE = "[$__range:$__interval]"
DEVICE = "GPU {{gpu}} {{slice}}"


def with_slice(expr: str) -> str:
    """Add the label `slice`, which the legend DEVICE shows."""
    return f'label_replace({expr}, "slice", "slice $1", "GPU_I_ID", "(.+)")'


def hours(expr: str) -> str:
    """Add the value up over the time range, so that GPUs become GPU-hours."""
    return f"sum_over_time(({expr}){WHOLE_RANGE}) * $__interval_ms / 3.6e6"


def _query(expr: str, position: int = 0) -> prometheus.Dataquery:
    return (
        prometheus.Dataquery().datasource(DATASOURCE).expr(expr).ref_id(ascii_uppercase[position])
    )


def number(
    title: str, description: str, unit: str, expr: str, *, width: int = 4, legend: str = ""
) -> stat.Panel:
    return (
        stat.Panel()
        .title(title)
        .description(description)
        .datasource(DATASOURCE)
        .with_target(_query(expr).instant().legend_format(legend or title))
        # Sets $__interval, which would otherwise grow as the panel shrinks.
        .max_data_points(1500)
        .unit(unit)
        .no_value("unknown")
        .reduce_options(common.ReduceDataOptions().calcs(["last"]))
        .color_mode(BigValueColorMode.NONE)
        .graph_mode(BigValueGraphMode.NONE)
        .span(width)
        .height(4)
    )


def graph(
    title: str, description: str, unit: str, lines: Mapping[str, str], *, width: int = 12
) -> timeseries.Panel:
    """Build a graph. `lines` maps each legend to its query."""
    panel = (
        timeseries.Panel()
        .title(title)
        .description(description)
        .datasource(DATASOURCE)
        .unit(unit)
        .min(0)
        .span_nulls(False)
        .legend(common.VizLegendOptions().show_legend(True))
        .span(width)
        .height(8)
    )
    for position, (legend, expr) in enumerate(lines.items()):
        panel.with_target(_query(expr, position).range().legend_format(legend))
    return panel.max(1) if unit == RATIO else panel


def bars(title: str, description: str, unit: str, lines: Mapping[str, str]) -> timeseries.Panel:
    """Build stacked bars, each for the `$__interval` that ends at its time."""
    return (
        graph(title, description, unit, lines)
        .draw_style(GraphDrawStyle.BARS)
        .bar_alignment(BarAlignment.BEFORE)
        .fill_opacity(80)
        .stacking(common.StackingConfig().mode(StackingMode.NORMAL))
        .interval("10m")
        .max_data_points(40)
    )


def columns(title: str, description: str, values: Mapping[str, str]) -> table.Panel:
    """Build a wide table with a column for each query, and sort it by the first."""
    names = {f"Value #{ascii_uppercase[position]}": name for position, name in enumerate(values)}
    order = {"excludeByName": {"Time": True}, "renameByName": names}
    first = common.TableSortByFieldState().display_name(next(iter(values))).desc(True)
    panel = (
        table.Panel()
        .title(title)
        .description(description)
        .datasource(DATASOURCE)
        .with_transformation(DataTransformerConfig("merge", options={}))
        .with_transformation(DataTransformerConfig("organize", options=order))
        .sort_by([first])
        .decimals(2)
        .filterable(True)
        .span(24)
        .height(12)
    )
    for position, expr in enumerate(values.values()):
        panel.with_target(_query(expr, position).instant().format(PromQueryFormat.TABLE))
    return panel


def listing(
    title: str,
    description: str,
    expr: str,
    *,
    value: str = "",
    link: dashboard.DashboardLink | None = None,
    width: int = 12,
) -> table.Panel:
    """Build a table with a row for each series. Its values are shown only under a `value` title."""
    columns = {
        "excludeByName": {"Time": True, "__name__": True, "Value": not value},
        "renameByName": {"Value": value},
    }
    return (
        table.Panel()
        .title(title)
        .description(description)
        .datasource(DATASOURCE)
        .with_target(_query(expr).instant().format(PromQueryFormat.TABLE))
        .max_data_points(1500)
        .with_transformation(DataTransformerConfig("organize", options=columns))
        .data_links([link] if link else [])
        .filterable(True)
        .span(width)
        .height(8)
    )
