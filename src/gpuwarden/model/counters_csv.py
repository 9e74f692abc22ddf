"""dcgm-exporter's counters file: rows of field name, type and help text."""

import csv
import re

from gpuwarden.model import catalogue, units
from gpuwarden.model.catalogue.uncollected import is_uncollected
from gpuwarden.model.counters import Counter, stock_counter
from gpuwarden.model.errors import InputError, did_you_mean
from gpuwarden.model.field import Kind, Retired

# Spreadsheets choose their own separator; the first one on the line is the row's.
_SEPARATOR = re.compile(r"[,;\t|]")
# More than DCGM has fields. Finding each one's nearest name takes time.
_MOST_BAD_ROWS = 1000
_PADDING = " \t\u00a0\u200b\ufeff\"'"


def parse_counters(
    text: str, origin: str, *, strict: bool = False
) -> tuple[list[Counter], list[str]]:
    """Return the usable rows, and a warning for each row that was skipped.

    Raises InputError when no row is usable, or with `strict` when one is not.
    """
    counters: dict[str, Counter] = {}
    warnings: list[str] = []
    for number, line in enumerate(re.split(r"\r\n|\r|\n", text), start=1):
        name, kind, help_text = _cells(line)
        is_heading = not counters and not name.lower().startswith("dcgm_")
        if not name or name.startswith("#") or (is_heading and kind not in tuple(Kind)):
            continue
        try:
            if name in counters:
                raise InputError(f"{name} is listed twice")
            counters[name] = _counter(name, kind, help_text)
        except InputError as error:
            problem = f"{origin}, line {number}: {error}"
            if strict:
                raise InputError(f"{problem}; correct the row, or leave out --strict") from error
            warnings.append(f"{problem}; the row is skipped")
            if len(warnings) > _MOST_BAD_ROWS:
                raise InputError(
                    f"{origin} has over {_MOST_BAD_ROWS} unusable rows ({warnings[0]}); "
                    "check that it is the right file"
                ) from error
    if not counters:
        cause = f" ({warnings[0]})" if warnings else ""
        raise InputError(
            f"{origin} has no usable row{cause}; write rows such as "
            "'DCGM_FI_DEV_GPU_TEMP, gauge, Temperature'"
        )
    return list(counters.values()), warnings


def _cells(line: str) -> tuple[str, str, str]:
    line = line.strip()
    found = _SEPARATOR.search(line)
    separator = found.group() if found else ","
    name, kind, rest = (*line.split(separator, 2), "", "")[:3]
    rest = rest.strip().rstrip(separator + " ")
    if len(rest) > 1 and rest[0] == rest[-1] == '"' and len(rest) < csv.field_size_limit():
        rest = separator.join(next(csv.reader([rest], delimiter=separator)))
    return name.strip(_PADDING), kind.strip(_PADDING).lower(), rest.strip()


def _counter(name: str, kind: str, help_text: str) -> Counter:
    field = catalogue.BY_SPELLING.get(name)
    if name.startswith("DCGM_EXP_"):
        raise InputError(f"{name[:100]!r} is dcgm-exporter's own and is not served here")
    if field is None and is_uncollected(name):
        raise InputError(f"{name[:100]!r} is one of DCGM's fields that gpuwarden does not collect")
    if field is None:
        hint = did_you_mean(name.upper(), catalogue.BY_SPELLING)
        raise InputError(f"{name[:100]!r} is no known field{hint}")
    if isinstance(field.source, Retired):
        raise InputError(f"{name} never has a value, use {field.source.use_instead}")
    if kind in ("histogram", "summary"):  # dcgm-exporter takes these, but one value is neither
        kind = field.kind
    if kind not in tuple(Kind):
        raise InputError(f"{name} has the type {kind[:100]!r}, use gauge, counter or label")
    if field.unit is units.TEXT and kind != Kind.LABEL:
        raise InputError(f"{name} is text, so its type must be label")
    if kind == Kind.LABEL and not field.fits_in_a_label:
        raise InputError(f"{name} has a value per link, so its type must be gauge")
    return Counter(name, Kind(kind), help_text or stock_counter(name).help)
