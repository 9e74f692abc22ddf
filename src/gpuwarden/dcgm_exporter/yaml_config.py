"""Translates dcgm-exporter's YAML file, of version 1 or 2, into the flags that it stands for."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from gpuwarden.base.durations import parse_duration
from gpuwarden.base.errors import InputError, located
from gpuwarden.base.patterns import Matcher, Pattern, PatternError, Regex, check_patterns
from gpuwarden.base.text import brief, quoted
from gpuwarden.base.yaml_files import LONGEST_VALUE, read_yaml
from gpuwarden.dcgm_exporter import yaml_keys as keys
from gpuwarden.dcgm_exporter.flags import FLAGS, MAX_MILLISECONDS, SWITCH, FlagValue
from gpuwarden.dcgm_exporter.intervals import Group
from gpuwarden.dcgm_exporter.series.derived import CLOCK_COUNT, XID_COUNT
from gpuwarden.model.counters_csv import Row

_WINDOWS = {XID_COUNT: "xid-count-window-size", CLOCK_COUNT: "clock-events-count-window-size"}
_JOB_FOLDER = "/var/lib/dcgm-exporter/job-mapping"
_LONGEST_MATCHES = 2**14
_MAX_ENTRIES = 16
_MAX_GROUPS = 100
_PARTS = {"switch-devices": "links", "cpu-devices": "cores"}
_SWITCH_WORDS = dict.fromkeys(("true", "y", "yes", "on"), "true")
_SWITCH_WORDS |= dict.fromkeys(("false", "n", "no", "off"), "false")
# The items of a list may hold commas.
ITEM_SEPARATOR = "\n"


class Entry(NamedTuple):
    """One entry under metrics: a file or rows of counters, or neither, and their intervals."""

    file: FlagValue | None = None
    rows: list[Row] | None = None
    interval: FlagValue | None = None
    groups: Sequence[Group] = ()


class YamlConfig(NamedTuple):
    """The flags that a file stands for, and its entries under metrics: at least one."""

    version: str
    given: dict[str, FlagValue]
    entries: Sequence[Entry] = (Entry(),)
    # Known keys that have no effect, and messages about unknown ones.
    ignored: Sequence[str] = ()
    unknown: Sequence[str] = ()
    warnings: Sequence[str] = ()


def read_yaml_config(path: Path) -> YamlConfig:
    """Read and check the file. Raises InputError."""
    content = read_yaml(path, as_text=True)
    version = str(content.pop("version", "")) if isinstance(content, dict) else ""
    version = version.removesuffix(".0")
    if version not in keys.KEYS:
        raise InputError(f"{path} has no known version; begin it with 'version: 1' or 'version: 2'")
    content, unknown = keys.drop_unknown_keys(content, version, path)
    if isinstance(outputs := content.get("outputs"), dict) and len(outputs) > 1:
        raise InputError(f"{path}: outputs has {len(outputs)} entries; keep one")
    listed = _entries(content.pop("metrics", None), version, path)
    reader = _Reader(version, path)
    for number, metrics in enumerate(listed):
        name = f"metrics[{number}]." if len(listed) > 1 else "metrics."
        # Version 1 has its intervals outside metrics, so the rest is read with the first entry.
        reader.read(metrics, name, {} if number else content)
    _check_groups([group for each in reader.entries for group in each.groups], path)
    given, ignored = reader.given, reader.ignored
    if selector := given.pop(keys.GPUS, None):
        given["devices"] = selector
    if level := given.pop(keys.LOG_LEVEL, None):
        given["debug"] = FlagValue(str(level.text == "debug"), level.origin)
        if level.text not in ("debug", "info"):
            ignored.append("observability.logs.level")
    if version == "2" and listed != [None]:
        ignored += _resolve_enrichment(given, str(path))
    return YamlConfig(version, given, reader.entries, ignored, unknown, reader.warnings)


def _entries(metrics: Any, version: str, path: Path) -> list[Any]:
    entries = [e for e in metrics if e is not None] if isinstance(metrics, list) else [metrics]
    if len(entries) > 1 and version == "1":
        raise InputError(f"{path}: metrics has {len(entries)} entries; use version 2 for that")
    if len(entries) > _MAX_ENTRIES:
        raise InputError(f"{path}: metrics has over {_MAX_ENTRIES} entries; merge some of them")
    return entries or [None]


class _Reader:
    """Collects the entries under metrics, and the flags that apply to the whole agent."""

    def __init__(self, version: str, path: Path) -> None:
        self._version, self._path = version, path
        self.given: dict[str, FlagValue] = {}
        self.entries: list[Entry] = []
        self.ignored: list[str] = []
        self.warnings: list[str] = []

    def read(self, metrics: Any, name: str, rest: dict[str, Any]) -> None:
        """Read one entry, which messages call `name`, and the keys in `rest`."""
        version, path = self._version, self._path
        given: dict[str, FlagValue] = {}
        rows, groups = None, list[Group]()
        own = () if metrics in keys.EMPTY else _leaves(metrics, version, path, "metrics.", name)
        for key, shown, value in (*own, *_leaves(rest, version, path)):
            flag, origin = keys.KEYS[version][key], f"{path}: {shown}"
            if flag == keys.FIELDS:
                rows = list(_rows(value, origin))
            elif flag == keys.OVERRIDES:
                windows, warnings = _apply_windows(_windows(value, origin), origin)
                given |= windows
                self.warnings += warnings
                groups += _groups(value, "match", "every", origin)
            elif flag == keys.WATCH_GROUPS:
                groups += _groups(_watch_groups(value, origin), "fields", "interval", origin)
            elif key in keys.ONLY_VALUES and _text(value, origin) != keys.ONLY_VALUES[key]:
                raise InputError(f"{origin}: only {keys.ONLY_VALUES[key]} is supported; use that")
            elif flag == keys.IGNORED:
                if not _is_off(value):
                    self.ignored.append(key)
            elif flag != keys.ACCEPTED and (text := _as_flag(flag, value, origin)):
                given[flag] = FlagValue(text, origin)
        _check_counters(metrics, given, rows, f"{path}: {name[:-1]}")
        _resolve_paths(given, version, path.parent)
        file, interval = given.pop("collectors", None), given.pop("collect-interval", None)
        self.entries.append(Entry(file, rows, interval, groups))
        for flag, each in given.items():
            if self.given.setdefault(flag, each).text != each.text:
                other = self.given[flag].origin.removeprefix(f"{path}: ")
                raise InputError(
                    f"{each.origin} differs from {other}, but it applies to all entries; keep one"
                )


def _leaves(
    node: Any, version: str, path: Path, prefix: str = "", shown: str = ""
) -> Iterator[tuple[str, str, Any]]:
    """Yield each setting's key in the table, its key in the file, and its value."""
    known = keys.known_below(version, prefix)
    if not isinstance(node, dict):
        names = "a name of your choice" if keys.ANY_NAME in known else ", ".join(sorted(known))
        raise InputError(f"{path}: {shown[:-1]} must hold keys; use {names}")
    for name, value in node.items():
        key = prefix + (name if name in known else keys.ANY_NAME)
        if value in keys.EMPTY:
            continue
        if key in keys.KEYS[version]:
            yield key, shown + name, value
        else:
            yield from _leaves(value, version, path, f"{key}.", f"{shown}{brief(name)}.")


def _is_off(value: Any) -> bool:
    switch = value.get("enabled") if isinstance(value, dict) else value
    return isinstance(switch, str) and _SWITCH_WORDS.get(switch.lower()) == "false"


def _as_flag(flag: str, value: Any, origin: str) -> str:
    if flag == keys.GPUS:
        return _selector(value, origin)
    if flag in _PARTS:
        return _entity_selector(value, _PARTS[flag], origin)
    text = _text(value, origin)
    if flag == "collect-interval" and text:
        return _milliseconds(text, origin)
    if flag == keys.HPC_JOBS or (flag in FLAGS and FLAGS[flag].form == SWITCH):
        return _SWITCH_WORDS.get(text.lower(), text)
    return text


def _milliseconds(duration: str, origin: str) -> str:
    with located(origin):
        number = round(parse_duration(duration, needs_unit=True) * 1000)
        if not 0 < number <= MAX_MILLISECONDS:
            raise InputError(f"{quoted(duration)} is out of range; write 30s or 500ms")
    return str(number)


def _check_counters(
    metrics: Any, given: dict[str, FlagValue], rows: list[Row] | None, origin: str
) -> None:
    if rows is not None and "collectors" in given:
        raise InputError(f"{origin} has both a file and fields; keep one")
    is_empty = isinstance(metrics, dict) and metrics.get("fields") == []
    if is_empty and "collectors" not in given and "enableExporterMetrics" not in metrics:
        raise InputError(f"{origin}.fields is empty; list some, or remove it")


def _resolve_paths(given: dict[str, FlagValue], version: str, folder: Path) -> None:
    """Make paths relative to the file's folder. Version 1 tries the working directory first."""
    for flag in given.keys() & {"collectors", "web-config-file"}:
        text, origin = given[flag]
        if version != "1" or not os.path.lexists(text):
            given[flag] = FlagValue(str(folder / text), origin)


def _resolve_enrichment(given: dict[str, FlagValue], origin: str) -> list[str]:
    """Decide the switches that are auto or not set, and return the keys that have no effect."""
    # Turning these on is safe, since the agent also runs without a kubelet.
    for flag in ("kubernetes", "kubernetes-enable-dra"):
        if flag not in given or given[flag].text == "auto":
            given[flag] = FlagValue("true", origin)
    if "container-labels" not in given or given["container-labels"].text == "auto":
        given["container-labels"] = FlagValue(str("container-runtime-socket" in given), origin)
    jobs = given.pop(keys.HPC_JOBS, FlagValue("auto", origin))
    named = given.pop("hpc-job-mapping-dir", None)
    folder = named or FlagValue(_JOB_FOLDER, origin)
    if os.access(folder.text, os.F_OK) if jobs.text == "auto" else jobs.is_on:
        given["hpc-job-mapping-dir"] = folder
    elif named and jobs.text == "auto":
        return ["sources.hpc_jobs.mapping_dir (the folder does not exist)"]
    return []


def _selector(value: Any, origin: str) -> str:
    value = _mapping(value, "policy, gpus or instances", origin)
    is_listed = bool(value.keys() - {"policy"})
    if value.get("policy") not in (None, "explicit" if is_listed else "flex"):
        raise InputError(f"{origin}: use the policy flex alone, or explicit with gpus or instances")
    return _terms(value, ("gpus", "instances"), "none", origin) if is_listed else "f"


def _entity_selector(value: Any, parts: str, origin: str) -> str:
    """Translate the choice of switches or CPUs, where a list that is left out means all."""
    value = _mapping(value, f"indices or {parts}", origin)
    selector = _terms(value, ("indices", parts), "all", origin)
    return "f" if selector == "g+i" else selector


def _terms(value: dict[str, Any], lists: tuple[str, str], default: str, origin: str) -> str:
    """Write a selector from the list of wholes and the list of their parts."""
    terms = []
    for letter, key in zip("gi", lists, strict=True):
        chosen = ",".join(_text(value.get(key, default), origin).replace(",", " ").split())
        if chosen not in ("none", ""):
            terms.append(letter if chosen == "all" else f"{letter}:{chosen}")
    if not terms:
        raise InputError(f"{origin}: this selects no device; give {' or '.join(lists)}")
    return "+".join(terms)


def _watch_groups(value: Any, origin: str) -> list[dict[str, Any]]:
    groups = _mappings(value, "groups", "name", origin)
    if not all(each.get("fields") and each.get("interval") for each in groups):
        raise InputError(f"{origin}: a group lacks its fields or its interval; give it both")
    return groups


def _groups(items: list[dict[str, Any]], names: str, interval: str, origin: str) -> Iterator[Group]:
    """Yield a group for each item that has the key `interval`. `names` is its patterns' key."""
    for number, item in enumerate(items):
        place = f"{origin}[{number}].{interval}"
        if duration := _text(item.get(interval) or "", place):
            patterns = tuple(_patterns(_text(item[names], origin)))
            yield Group(patterns, FlagValue(_milliseconds(duration, place), place))


def _check_groups(groups: Sequence[Group], path: Path) -> None:
    if len(groups) > _MAX_GROUPS:
        raise InputError(f"{path} has over {_MAX_GROUPS} groups with an interval; merge some")
    patterns = [each for group in groups for each in group.patterns]
    texts = (each.pattern if isinstance(each, Regex) else each for each in patterns)
    if sum(len(each) for each in texts if not each.isidentifier()) > _LONGEST_MATCHES:
        raise InputError(f"{path}: the patterns that have an interval are over 16 KiB; use fewer")
    with located(str(path)):
        _require_valid(patterns)


def _require_valid(patterns: Iterable[Pattern]) -> None:
    if wrong := check_patterns(patterns):
        raise InputError(f"{next(iter(wrong.values()))}; correct it")


def _windows(overrides: Any, origin: str) -> dict[Pattern, str]:
    """Give the window of each pattern in milliseconds, in the order in which they apply."""
    if not all(each.get("match") for each in _mappings(overrides, "overrides", "match", origin)):
        raise InputError(f"{origin}: an override has no match; add one that names its fields")
    windows = [
        (window, _text(each["match"], origin))
        for each in overrides
        if (window := _text(each.get("window") or "", origin))
    ]
    if sum(len(match) for _, match in windows) > _LONGEST_MATCHES:
        raise InputError(f"{origin}: the matches that have a window are over 16 KiB; use wildcards")
    # The last window that names a pattern counts.
    window_of: dict[Pattern, str] = {}
    for window, match in windows:
        milliseconds = _milliseconds(window, origin)
        for pattern in _patterns(match):
            window_of.pop(pattern, None)
            window_of[pattern] = milliseconds
    with located(origin):
        _require_valid(window_of)
    return window_of


def _apply_windows(
    window_of: dict[Pattern, str], origin: str
) -> tuple[dict[str, FlagValue], list[str]]:
    """Give the flags that the windows stand for, and warnings."""
    whole: dict[str, str] = {}
    partial: dict[str, tuple[str, Regex]] = {}
    for pattern, milliseconds in window_of.items():
        names = list(filter(Matcher([pattern]).matches, _WINDOWS))
        whole |= dict.fromkeys(names, milliseconds)
        # dcgm-exporter ignores a pattern that matches no whole name, so a partial match is safe.
        if not names and isinstance(pattern, Regex):
            search = Regex(pattern.pattern)
            with contextlib.suppress(PatternError):  # 'a)(b' is a pattern only inside a group
                names = list(filter(Matcher([search]).matches, _WINDOWS))
            partial |= dict.fromkeys(names, (milliseconds, search))
    warnings = []
    for name, (milliseconds, search) in partial.items():
        if name not in whole:
            whole[name] = milliseconds
            warnings.append(
                f"{origin}: {quoted(f'/{search.pattern}/')} matches only a part of {name}, so its "
                "window applies here but not in dcgm-exporter; write the whole name"
            )
    return {_WINDOWS[name]: FlagValue(text, origin) for name, text in whole.items()}, warnings


def _patterns(match: str) -> Iterator[Pattern]:
    """Yield patterns for whole names: regular expressions between slashes, or shell patterns."""
    for item in map(str.strip, match.split(ITEM_SEPARATOR if ITEM_SEPARATOR in match else None)):
        if len(item) > 2 and item[0] == item[-1] == "/":
            yield Regex(item[1:-1], is_whole=True)
        elif item:
            yield item


def _text(value: Any, origin: str) -> str:
    items = [each for each in value if each is not None] if isinstance(value, list) else [value]
    if not all(isinstance(item, str) for item in items):
        raise InputError(f"{origin}: this value is nested; give a single value or a flat list")
    end = ITEM_SEPARATOR if isinstance(value, list) else ""
    text = "".join(item.strip() + end for item in items)
    if len(text) > LONGEST_VALUE:
        raise InputError(f"{origin}: the value is longer than 64 KiB; shorten it")
    return text


def _mapping(value: Any, known: str, origin: str) -> dict[str, Any]:
    """Require a mapping, and leave out its keys without a value."""
    if not isinstance(value, dict):
        raise InputError(f"{origin}: this must hold keys; use {known}")
    return {key: each for key, each in value.items() if each not in (None, "")}


def _mappings(value: Any, noun: str, key: str, origin: str) -> list[dict[str, Any]]:
    if not isinstance(value, list) or not all(isinstance(each, dict) for each in value):
        raise InputError(f"{origin}: this is not a list of {noun}; begin each with '- {key}:'")
    return value


def _rows(value: Any, origin: str) -> Iterator[Row]:
    for number, entry in enumerate(_mappings(value, "fields", "name", origin), start=1):
        place = f"{origin}, entry {number}"
        cells = (_text(entry.get(key) or "", place).strip() for key in keys.ROW_KEYS)
        name, camel, snake, words = cells
        yield Row(place, name, (camel or snake).lower(), words)
