"""What teams have used, from the agents' own counters."""

from grafana_foundation_sdk.builders.dashboard import CustomVariable, Dashboard, Row
from grafana_foundation_sdk.models.dashboard import VariableOption

from dashboards.frame import TEAM, chosen, frame, with_filters
from dashboards.panels import COUNT, KWH, bars, columns, number

_COUNTER = "gpuwarden:team:counter"
_FILTERS = (*TEAM, "model")
_GROUPS = (*_FILTERS, "node_name")
_FIRST_GROUPS = ["account", "namespace"]
# A Slurm job in a pod counts under both sources, so they are never added up.
_BY = "cluster, source, ${by:csv}"
_LEGEND = " ".join(f"{{{{{label}}}}}" for label in ("cluster", "source", *_GROUPS))
# By title: the counter, what it is divided by, the unit and the meaning.
_FIGURES = {
    "GPU-hours": ("gpu_seconds", 3600, COUNT, "Slices and shares count as parts of a GPU."),
    "Idle GPU-hours": ("idle_gpu_seconds", 3600, COUNT, "The measured hours less the busy ones."),
    "Unmeasured GPU-hours": (
        "unmeasured_gpu_seconds",
        3600,
        COUNT,
        "These are neither idle nor busy.",
    ),
    "Energy (kWh)": (
        "energy_joules",
        3_600_000,
        KWH,
        "Of GPUs that report it. The part of a slice or a share is an estimate.",
    ),
}


def _growth(counter: str, span: str) -> str:
    """Give each counter's growth within `span`, which is `$__range` or `$__interval`.

    It grew from its last value before the span, which is recorded at least once a day. Without one,
    it grew from 0 if it is new, and otherwise from its first value in the span.
    """

    def selector(of: str) -> str:
        return f'{_COUNTER}{{of="{of}", {", ".join(map(chosen, _FILTERS))}}}'

    values, starts = selector(counter), selector("start_timestamp_seconds")
    age = f"time() - {span}_ms / 1000 - last_over_time({starts}[{span}])"
    # A counter that began before the span is new too, if Prometheus would have recorded it.
    recording = f"last_over_time(gpuwarden:team:recorded[8d] offset {span})"
    is_new = f"{age} <= 0 or {age} < 7 * 86400 and on (cluster) {recording}"
    # So is one whose team was recorded without it, as energy is until it is measured.
    is_new += f" or ignoring (of) last_over_time({starts}[8d] offset {span})"
    return (
        f"last_over_time({values}[{span}]) - ignoring (of) ("
        f"last_over_time({values}[8d] offset {span})"
        f" or ignoring (of) 0 * ({is_new})"
        f" or ignoring (of) min_over_time({values}[{span}]))"
    )


def _total(title: str, by: str, span: str = "$__range") -> str:
    counter, divisor, *_ = _FIGURES[title]
    return f"clamp_min(sum by ({by}) ({_growth(counter, span)}), 0) / {divisor}"


def _grouping() -> CustomVariable:
    return (
        CustomVariable("by")
        .label("Group by")
        .values(",".join(_GROUPS))
        .options([VariableOption(each in _FIRST_GROUPS, each, each) for each in _GROUPS])
        .current(VariableOption(text=_FIRST_GROUPS, value=_FIRST_GROUPS))
        .multi(True)
        .allow_custom_value(False)
    )


def usage() -> Dashboard:
    board = frame("usage", "Usage", "GPU-hours, idle hours and energy of each team.")
    board.time("now-7d", "now").refresh("").with_variable(_grouping())
    with_filters(board, _COUNTER, _FILTERS).with_row(Row("In the time range"))
    for title, (_, _, unit, meaning) in _FIGURES.items():
        total = _total(title, "cluster, source")
        board.with_panel(
            number(title, meaning, unit, total, width=6, legend="{{cluster}} {{source}}")
        )
    board.with_panel(
        columns(
            "Usage",
            "Counted by the agents, so short jobs are in it too. It is up to 5 minutes behind. "
            "A Slurm job that runs inside a pod is listed as well as the pod.",
            {title: _total(title, _BY) for title in _FIGURES},
        )
    ).with_row(Row("Over time"))
    for title in ("GPU-hours", "Idle GPU-hours"):
        board.with_panel(
            bars(
                f"{title} over time",
                "What was used during an outage of Prometheus is in the first bar after it.",
                COUNT,
                {_LEGEND: _total(title, _BY, "$__interval")},
            )
        )
    return board
