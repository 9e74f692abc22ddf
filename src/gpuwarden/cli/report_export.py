"""Reports as CSV."""

import csv
import io
from typing import Any

import msgspec

from gpuwarden.base.text import one_line
from gpuwarden.reports.holding import HoldingReport
from gpuwarden.reports.idle import IdleReport

_FORMULA_STARTS = ("=", "+", "-", "@")


def as_csv(report: HoldingReport | IdleReport) -> bytes:
    rows = _device_rows(report) if isinstance(report, HoldingReport) else _owner_rows(report)
    text = io.StringIO()
    # With all text quoted, a spreadsheet that splits at semicolons finds no new cell in it.
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerow(rows[0])
    writer.writerows([_cell(value) for value in row.values()] for row in rows)
    return text.getvalue().encode()


def _device_rows(report: HoldingReport) -> list[dict[str, Any]]:
    rows = []
    for device in report.devices:
        figures = msgspec.structs.asdict(device)
        del figures["tenures"], figures["timeline"]
        span = {"start": device.tenures[0].start, "end": device.tenures[-1].end}
        rows.append({report.report: report.name} | figures | span)
    return rows


def _owner_rows(report: IdleReport) -> list[dict[str, Any]]:
    rows = []
    for rank, waste in (*enumerate(report.ranking, 1), *((None, x) for x in report.unmeasured)):
        figures = msgspec.structs.asdict(waste)
        owner = figures.pop("owner")
        rows.append({"rank": rank} | owner | figures | {"start": report.start, "end": report.end})
    return rows


def _cell(value: object) -> object:
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, str):
        return value
    text = one_line(value)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text
