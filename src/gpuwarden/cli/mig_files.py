"""Reads layouts from the files of other tools: mig-parted's YAML, and GKE's gpu_config.json.

Either may lie in a ConfigMap, or among other documents.
"""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta, Struct

from gpuwarden.base.errors import InputError, did_you_mean, located
from gpuwarden.base.text import brief, quoted
from gpuwarden.base.text_files import STANDARD_INPUT, read_text
from gpuwarden.base.yaml_files import parse_documents
from gpuwarden.model.control import LayoutRequest, SliceRequest
from gpuwarden.repair.layout_requests import MAX_SLICES, PROFILE

_PARTED, _GKE = "mig-configs", "gpupartitionsize"
# One of those as a key. A ConfigMap's other files need not be YAML at all.
_LAYOUT_KEY = re.compile(
    rf"""(?:^|[{{,])[^\S\n]*+["']?(?:{_PARTED}|{_GKE})["']?[^\S\n]*+:""", re.I | re.M
)
_MAX_LAYOUTS = 8
_Short = Meta(max_length=256)
_FILTER = re.compile(r"(?:0x)?([0-9a-f]{8})(?::(?:0x)?([0-9a-f]{1,8}))?", re.IGNORECASE)


class _Entry(Struct, rename="kebab", forbid_unknown_fields=True):
    devices: Literal["all"] | Annotated[list[Annotated[int, Meta(ge=0, lt=2**32)]], _Short]
    mig_enabled: bool
    # YAML reads an id without quotes as a number.
    device_filter: str | int | Annotated[list[str | int], _Short] | None = None
    mig_devices: Annotated[dict[str, Any], _Short] | None = None


class _Layout(NamedTuple):
    """A document that has one of the layout keys."""

    # Where it was found, for messages.
    origin: str
    # In lower case.
    keys: dict[str, Any]


def read_layouts(path: Path | None, select: str | None) -> tuple[LayoutRequest, ...]:
    """Read the layouts in `path`, or in the standard input if that is None. Raises InputError."""
    origin = str(path or STANDARD_INPUT)
    layouts = _find_layouts(read_text(path), origin)
    if not layouts:
        raise InputError(
            f"{origin} has neither mig-configs nor GPUPartitionSize; "
            "check that it is the right file"
        )
    if all(_PARTED in each.keys for each in layouts):
        return _from_mig_parted(layouts, select, origin)
    if len(layouts) > 1:
        raise InputError(f"{origin} holds GKE's layout beside another; keep one")
    with _located(layouts[0].origin):
        return (_from_gke(layouts[0].keys[_GKE]),)


def _find_layouts(text: str, origin: str) -> list[_Layout]:
    documents = parse_documents(text, origin)
    layouts = list(_layouts_among(documents, origin))
    embedded = dict(_embedded_files(documents))
    if len(layouts) + len(embedded) > _MAX_LAYOUTS:
        raise InputError(f"{origin} holds over {_MAX_LAYOUTS} layouts; keep the one to apply")
    for content, key in embedded.items():
        where = f"{origin}, {quoted(key)} in data"
        layouts += _layouts_among(parse_documents(content, where), where)
    return layouts


def _layouts_among(documents: list[Any], origin: str) -> Iterator[_Layout]:
    for document in (each for each in documents if isinstance(each, dict)):
        keys = {str(key).lower(): value for key, value in document.items()}
        if _PARTED in keys or _GKE in keys:
            yield _Layout(origin, keys)


def _embedded_files(node: object) -> Iterator[tuple[str, str]]:
    """Yield the text and key of each layout under a `data`, as in ConfigMaps and Helm values."""
    pending = [node]
    while pending:  # aliases can nest deeper than a recursion may go
        node = pending.pop()
        if isinstance(node, list):
            pending += reversed(node)
        elif isinstance(node, dict):
            pending += reversed(node.values())
            data = node.get("data")
            for key, text in data.items() if isinstance(data, dict) else ():
                if isinstance(text, str) and _LAYOUT_KEY.search(text):
                    yield text, key


@contextlib.contextmanager
def _located(origin: str) -> Iterator[None]:
    try:
        with located(origin):
            yield
    except msgspec.ValidationError as error:
        raise InputError(f"{origin}: {brief(error, 300)}; correct that entry") from error


def _from_gke(size: object) -> LayoutRequest:
    if size is None or size == "":
        return LayoutRequest(None, False)
    return LayoutRequest(None, True, (SliceRequest(_profile(size), count=None),))


def _from_mig_parted(
    layouts: list[_Layout], select: str | None, origin: str
) -> tuple[LayoutRequest, ...]:
    definitions: dict[str, list[tuple[str, Any]]] = {}
    for layout in layouts:
        with _located(layout.origin):
            for name, entries in _configurations(layout.keys).items():
                definitions.setdefault(name, []).append((layout.origin, entries))
    with _located(origin):
        name = _choose(list(definitions), select)
    readings = set()
    for where, entries in definitions[name]:
        with _located(where):
            readings.add(tuple(map(_from_entry, msgspec.convert(entries, list[_Entry]))))
    if len(readings) > 1:
        raise InputError(f"{origin} defines {quoted(name)} twice, in different ways; keep one")
    return readings.pop()


def _configurations(content: dict[str, Any]) -> dict[str, Any]:
    if content.get("version") != "v1":
        raise InputError("it lacks 'version: v1'; add that line")
    if unknown := content.keys() - {"version", "mig-configs"}:
        raise InputError(f"{quoted(min(unknown))} is not a key of mig-parted's files; remove it")
    configs = msgspec.convert(content["mig-configs"], dict[str, Any])
    if not configs:
        raise InputError("mig-configs is empty; add a configuration")
    return configs


def _choose(names: list[str], select: str | None) -> str:
    if select is None and len(names) == 1:
        return names[0]
    if select is None or select not in names:
        hint = brief(did_you_mean(select or "", names), 200)
        problem = f"it has no {quoted(select)}{hint}" if select else "choose one"
        raise InputError(f"{problem}; give --select one of {brief(', '.join(names), 500)}")
    return select


def _from_entry(entry: _Entry) -> LayoutRequest:
    counts = entry.mig_devices
    for name, count in (counts or {}).items():
        if type(count) is not int or not 0 <= count <= MAX_SLICES:
            given = "missing" if count is None else quoted(count)
            raise InputError(
                f"the count of {quoted(name)} is {given}; "
                f"give a whole number >= 0 and <= {MAX_SLICES}, without quotes"
            )
    if entry.mig_enabled and counts is None:
        raise InputError("an entry has mig-enabled but no mig-devices; add them, or {} for none")
    if counts and not any(counts.values()):
        raise InputError("every count of an entry is 0; write mig-devices: {} for no slices")
    if counts and not entry.mig_enabled:
        raise InputError("an entry has mig-devices although mig-enabled is false; change either")
    ids = entry.device_filter
    filters = ids if isinstance(ids, list) else [ids]
    slices = [SliceRequest(_profile(name), n) for name, n in (counts or {}).items() if n]
    return LayoutRequest(
        None if entry.devices == "all" else tuple(map(str, entry.devices)),
        entry.mig_enabled,
        tuple(slices),
        tuple(_model(each) for each in filters if each not in (None, "")),
    )


def _profile(name: object) -> str:
    if not isinstance(name, str) or not re.fullmatch(PROFILE, name.strip().lower()):
        raise InputError(f"{quoted(name)} is not a profile; write one such as 1g.10gb")
    return name.strip().lower()


def _model(text: str | int) -> tuple[int, int]:
    found = _FILTER.fullmatch(f"{text:x}" if isinstance(text, int) else text.strip())
    if not found:
        raise InputError(f"{quoted(text)} is not a device-filter; write one such as 0x233010DE")
    return int(found[1], 16), int(found[2] or "0", 16)
