"""dcgm-exporter's counters file: rows of field name, type and help text."""

import csv
import re
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from gpuwarden.base.errors import InputError, did_you_mean
from gpuwarden.base.text import quoted
from gpuwarden.model import catalogue, units
from gpuwarden.model.counters import Counter, stock_counter
from gpuwarden.model.entities import EntityField
from gpuwarden.model.field import Kind, Retired

# Spreadsheets choose their own separator, so each row uses the first one on its line.
_SEPARATOR = re.compile(r"[,;\t|]")
# A first cell that is, or contains, the name of a field. Its row is no title.
_FIELD_LIKE = re.compile(r"^(dcgm|[a-z]+_(fi|exp))_\w+$|dcgm_(fi|exp)_\w", re.IGNORECASE)
# A quoted help text over several lines. A CSV reader would let a stray quote swallow later rows.
_MULTILINE_ROW = re.compile(
    r'^"?dcgm_\w+"?(?:[,;\t] *"?\w*"?)[,;\t] *"[^"\n]*(?:\n(?!dcgm_)[^"\n]*){1,5}"$',
    re.IGNORECASE | re.MULTILINE,
)
SKIPPED = "; the row is skipped"
# This is more than DCGM has fields.
_MAX_BAD_ROWS = 1000
# Each "did you mean" takes milliseconds.
_MAX_HINTS = 20
# The help text is sent with every scrape.
_LONGEST_HELP = 4096
_DERIVED_NAMES = [
    f"DCGM_EXP_{name}"
    for name in (
        *("XID_ERRORS_COUNT", "XID_ERRORS_TOTAL", "CLOCK_EVENTS_COUNT", "CLOCK_EVENTS_TOTAL"),
        *("GPU_HEALTH_STATUS", "P2P_STATUS"),
    )
]
_KINDS = frozenset(Kind)
_PADDING = " \t\u00a0\u200b\ufeff\"'"
# The fields of DCGM that gpuwarden does not collect. docs/migration.md gives the reasons.
_OF_DEVICES = (
    r"(CONNECTX|DIAG|FBC)_\w+",
    r"NVLINK_(ERROR|P2P_STATUS)|GPU_NVLINK_ERRORS|P2P_NVLINK_STATUS",
    r"VGPU_(?!LIC)\w+|(CREATABLE|SUPPORTED)_VGPU_TYPE_IDS|SUPPORTED_TYPE_INFO",
    r"(ENFORCED|REQUESTED|VALID)_POWER_PROFILE_MASK|BOARD_POWER_PROFILE_[A-Z]+_MASK",
    r"(CPU|MEM|MEMORY)_AFFINITY_\d|MIG_(ATTRIBUTES|[CG]I_INFO)",
    r"CLOCKS_SUPPORTED|SUPPORTED_CLOCKS",
    r"ACCOUNTING_DATA|PROCESS_ACCOUNTING_STATS|ENC_STATS|CUDA_VISIBLE_DEVICES_STR",
)
_OF_THE_EXPORTER = r"DCGM_EXP_(SYSTEM_HEALTH_STATUS|FIELD_POLICY_\w+)"
_OF_THE_SYSTEM = (
    r"(IMEX|GPU_TOPOLOGY)_\w+|BIND_UNBIND_EVENT|CUDA_GPU_VISIBLE_DEVICES|PROCESS_NAME|SYNC_BOOST",
    r"SYSTEM_(GPU_(AFFINITY|BIND_EVENT|SYNC_BOOST)|(NVLINK|PCI)_TOPOLOGY|PROCESS_NAME)",
)


# Gives the fields, by every spelling, of the integration whose names begin as this one does.
EntityFields = Callable[[str], Mapping[str, EntityField]]


class Row(NamedTuple):
    """The cells of one row. `place` names its file and line."""

    place: str
    name: str
    kind: str
    help: str


def parse_counters(
    text: str, origin: str, *, strict: bool = False, entity_fields: EntityFields = lambda _: {}
) -> tuple[list[Counter], list[str]]:
    """Return the counters of a file, and its warnings. Raises InputError."""
    return counters_of(rows_in(text, origin), origin, strict=strict, entity_fields=entity_fields)


def has_only_comments(text: str) -> bool:
    return all(line.lstrip()[:1] in ("", "#") for line in text.splitlines())


def rows_in(text: str, origin: str) -> list[Row]:
    """Split a file into rows, leaving out comments and any title or header."""
    rows: list[Row] = []
    text = re.sub(r"\r\n?", "\n", text)
    # Joined lines are put back empty, so that the line numbers stay right.
    text = _MULTILINE_ROW.sub(lambda m: m[0].replace("\n", " ") + "\n" * m[0].count("\n"), text)
    for number, line in enumerate(text.split("\n"), start=1):
        if not line:
            continue
        name, kind, help_text = _cells(line)
        is_heading = not rows and not _FIELD_LIKE.search(name) and kind not in _KINDS
        if name and not name.startswith("#") and not is_heading:
            rows.append(Row(f"{origin}, line {number}", name, kind, help_text))
    return rows


def counters_of(
    rows: Iterable[Row],
    origin: str,
    *,
    strict: bool = False,
    derived: Iterable[Counter] = (),
    entity_fields: EntityFields = lambda _: {},
) -> tuple[list[Counter], list[str]]:
    """Return the usable rows, and a warning for each row that was skipped.

    Raises InputError when no row is usable, or with `strict` when one is not. A row may also name
    one of the `derived` counters. With those, a file may name only fields that gpuwarden lacks.
    """
    counters: dict[str, Counter] = {}
    stock = {each.name: each for each in derived}
    warnings: list[str] = []
    names_a_lacking_field = False
    for place, name, kind, help_text in rows:
        names_a_lacking_field = names_a_lacking_field or _is_lacking(name)
        try:
            if name in counters and counters[name].kind == kind:
                continue
            if name in counters:
                raise InputError(f"{name} is listed twice, with different types")
            if len(help_text) > _LONGEST_HELP:
                raise InputError(
                    f"the help of {quoted(name)} is over {_LONGEST_HELP} characters long"
                )
            if name in stock:
                counters[name] = Counter(name, stock[name].kind, help_text or stock[name].help)
            elif name in catalogue.BY_SPELLING:
                counters[name] = _gpu_counter(name, kind, help_text)
            elif field := (similar := entity_fields(name)).get(name):
                checked = _kind(name, kind, field.kind, is_text=field.kind is Kind.LABEL)
                counters[name] = Counter(name, checked, help_text or field.help)
            else:
                raise _unknown(name, similar, with_hint=len(warnings) < _MAX_HINTS)
        except InputError as error:
            problem = f"{place}: {error}"
            if strict:
                raise InputError(f"{problem}; correct the row, or leave out --strict") from error
            warnings.append(problem + SKIPPED)
            if len(warnings) > _MAX_BAD_ROWS:
                raise InputError(
                    f"{origin} has over {_MAX_BAD_ROWS} unusable rows ({warnings[0]}); "
                    "check that it is the right file"
                ) from error
    if not counters and not (stock and names_a_lacking_field):
        cause = f" ({warnings[0]})" if warnings else ""
        raise InputError(
            f"{origin} has no usable row{cause}; write rows such as "
            "'DCGM_FI_DEV_GPU_TEMP, gauge, Temperature'"
        )
    return list(counters.values()), warnings


def _is_lacking(name: str) -> bool:
    """Whether the name is a DCGM field for which gpuwarden never has a value."""
    field = catalogue.BY_SPELLING.get(name)
    return isinstance(field.source, Retired) if field else _is_uncollected(name)


def _cells(line: str) -> tuple[str, str, str]:
    line = line.strip()
    found = _SEPARATOR.search(line)
    separator = found.group() if found else ","
    name, kind, rest = (*line.split(separator, 2), "", "")[:3]
    rest = rest.strip().rstrip(separator + " ")
    if len(rest) > 1 and rest[0] == rest[-1] == '"' and len(rest) < csv.field_size_limit():
        rest = separator.join(next(csv.reader([rest], delimiter=separator)))
    return name.strip(_PADDING), kind.partition("#")[0].strip(_PADDING).lower(), rest.strip()


def _gpu_counter(name: str, kind: str, help_text: str) -> Counter:
    field = catalogue.BY_SPELLING[name]
    if isinstance(field.source, Retired):
        raise InputError(f"{name} never has a value, use {field.source.use_instead}")
    checked = _kind(name, kind, field.kind, is_text=field.unit is units.TEXT)
    if checked is Kind.LABEL and not field.fits_in_a_label:
        raise InputError(f"{name} has a value per link, so its type must be {field.kind}")
    return Counter(name, checked, help_text or stock_counter(name).help)


def _kind(name: str, kind: str, own: Kind, *, is_text: bool) -> Kind:
    """Check a row's type. `own` is that of its field."""
    if kind in ("histogram", "summary", "untyped"):  # dcgm-exporter takes these too
        kind = own
    if kind not in _KINDS:
        raise InputError(f"{name} has the type {quoted(kind)}, use gauge, counter or label")
    if is_text and kind != Kind.LABEL:
        raise InputError(f"{name} is text, so its type must be label")
    return Kind(kind)


def _unknown(name: str, similar: Iterable[str], *, with_hint: bool) -> InputError:
    """Say why a name is not served. `similar` are further names that it may have meant."""
    if name in _DERIVED_NAMES:
        return InputError(f"{name} is dcgm-exporter's own, so it needs 'gpuwarden dcgm-exporter'")
    if _is_uncollected(name):
        return InputError(f"{quoted(name)} is one of DCGM's fields that gpuwarden does not collect")
    known = [*catalogue.BY_SPELLING, *_DERIVED_NAMES, *similar] if with_hint else []
    return InputError(f"{quoted(name)} is not a known field{did_you_mean(name.upper(), known)}")


def _is_uncollected(name: str) -> bool:
    """Whether a name that the catalogue lacks is a field of DCGM all the same."""
    pattern = rf"DCGM_FI_(DEV_({'|'.join(_OF_DEVICES)})|{'|'.join(_OF_THE_SYSTEM)})"
    return re.fullmatch(f"{pattern}|{_OF_THE_EXPORTER}", name) is not None
