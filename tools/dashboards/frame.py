"""What every dashboard has around its panels: variables, links and the time range."""

from collections.abc import Sequence

from grafana_foundation_sdk.builders import dashboard
from grafana_foundation_sdk.models.common import DataSourceRef
from grafana_foundation_sdk.models.dashboard import (
    DashboardCursorSync,
    DashboardLinkType,
    VariableOption,
    VariableRefresh,
    VariableSort,
)

DATASOURCE = DataSourceRef("prometheus", "${datasource}")
_TAG = "gpuwarden"
TEAM = ("user", "account", "partition", "namespace")


def frame(name: str, title: str, description: str) -> dashboard.Dashboard:
    others = dashboard.DashboardLink("gpuwarden").type(DashboardLinkType.DASHBOARDS).tags([_TAG])
    return (
        dashboard.Dashboard(f"gpuwarden / {title}")
        .uid(f"gpuwarden-{name}")
        .description(description)
        .tags([_TAG])
        .time("now-6h", "now")
        .refresh("1m")
        .tooltip(DashboardCursorSync.CROSSHAIR)
        .link(others.keep_time(True))
        .with_variable(
            dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus")
        )
        # For target labels such as `cluster`, which not every site has.
        .with_variable(dashboard.AdHocVariable("filters").label("Filters").datasource(DATASOURCE))
    )


def chosen(label: str) -> str:
    """Match the label with the variable of the same name, taken as text.

    Grafana's default escaping lets a double quote end the string. In a raw string only a backtick
    can, and `choice` offers no value that has one.
    """
    return f"{label}=~`${{{label}:regex}}`"


def choice(label: str, title: str, series: str) -> dashboard.QueryVariable:
    return (
        dashboard.QueryVariable(label)
        .label(title)
        .datasource(DATASOURCE)
        .query(f"label_values({series}, {label})")
        .regex("/^[^`]+$/")
        .allow_custom_value(False)
        .refresh(VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(VariableSort.NATURAL_ASC)
    )


def choices(label: str, title: str, series: str) -> dashboard.QueryVariable:
    """Offer any number of the label's values, and begin with all."""
    everything = VariableOption(text=["All"], value=["$__all"])
    return choice(label, title, series).multi(True).include_all(True).current(everything)


def with_filters(
    board: dashboard.Dashboard, series: str, labels: Sequence[str] = TEAM
) -> dashboard.Dashboard:
    """Add a variable for each label. Its value All also matches a series without that label."""
    for label in labels:
        board.with_variable(choices(label, label.capitalize(), series).all_value(".*"))
    return board


def link(name: str, *labels: str) -> dashboard.DashboardLink:
    """Link a table's row to another dashboard, whose variables are taken from that row."""
    values = "".join(f"&var-{each}=${{__data.fields.{each}:percentencode}}" for each in labels)
    return dashboard.DashboardLink(f"Show this {name}").url(
        f"/d/gpuwarden-{name}?${{__url_time_range}}&${{datasource:queryparam}}{values}"
    )
