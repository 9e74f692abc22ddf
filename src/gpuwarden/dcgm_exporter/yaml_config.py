"""Translates dcgm-exporter's YAML file, of version 1 or 2, into the flags that it stands for."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from gpuwarden.base.durations import parse_duration
from gpuwarden.base.errors import InputError, located
from gpuwarden.base.patterns import Matcher, Pattern, PatternError, Regex, check_patterns
from gpuwarden.base.text import brief, quoted
from gpuwarden.base.yaml_files import LONGEST_VALUE, read_yaml
from gpuwarden.dcgm_exporter import yaml_keys as keys
from gpuwarden.dcgm_exporter.flags import FLAGS, MAX_MILLISECONDS, SWITCH, FlagValue
from gpuwarden.dcgm_exporter.series.derived import CLOCK_COUNT, XID_COUNT
from gpuwarden.model.counters_csv import Row

_WINDOWS = {XID_COUNT: "xid-count-window-size", CLOCK_COUNT: "clock-events-count-window-size"}
_JOB_FOLDER = "/var/lib/dcgm-exporter/job-mapping"
_LONGEST_MATCHES = 2**14
_ROW_KEYS = ("name", "prometheusType", "prometheus_type", "help")
_SWITCH_WORDS = dict.fromkeys(("true", "y", "yes", "on"), "true")
_SWITCH_WORDS |= dict.fromkeys(("false", "n", "no", "off"), "false")
# The items of a list may hold commas.
ITEM_SEPARATOR = "\n"


class YamlConfig(NamedTuple):
    """The flags and the counters' rows in a file. `rows` is None if it lists no fields."""

    version: str
    given: dict[str, FlagValue]
    rows: list[Row] | None = None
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
    _require_one_entry(content, path)
    given: dict[str, FlagValue] = {}
    rows, ignored = None, []
    warnings: list[str] = []
    for key, shown, value in _leaves(content, version, path):
        flag, origin = keys.KEYS[version][key], f"{path}: {shown}"
        if flag == keys.FIELDS:
            rows = list(_rows(value, origin))
        elif flag == keys.OVERRIDES:
            windows, warnings = _apply_windows(_windows(value, origin), origin)
            given |= windows
            if any(each.get("every") for each in value):
                ignored.append(f"{key}.every")
        elif key in keys.ONLY_VALUES and _text(value, origin) != keys.ONLY_VALUES[key]:
            raise InputError(f"{origin}: only {keys.ONLY_VALUES[key]} is supported; use that")
        elif flag == keys.IGNORED:
            if not _is_off(value):
                ignored.append(key)
        elif flag != keys.ACCEPTED and (text := _as_flag(flag, value, origin)):
            given[flag] = FlagValue(text, origin)
    _check_counters(content.get("metrics"), given, rows, path)
    _resolve_paths(given, version, path.parent)
    if selector := given.pop(keys.GPUS, None):
        given["devices"] = selector
    if level := given.pop(keys.LOG_LEVEL, None):
        given["debug"] = FlagValue(str(level.text == "debug"), level.origin)
        if level.text not in ("debug", "info"):
            ignored.append("observability.logs.level")
    if version == "2" and content.get("metrics") is not None:
        ignored += _resolve_enrichment(given, str(path))
    return YamlConfig(version, given, rows, ignored, unknown, warnings)


def _require_one_entry(content: dict[str, Any], path: Path) -> None:
    if isinstance(sets := content.get("metrics"), list):
        if len(sets) > 1:
            raise InputError(f"{path}: metrics has {len(sets)} entries; merge them into one")
        content["metrics"] = next(iter(sets), None)
    if isinstance(outputs := content.get("outputs"), dict) and len(outputs) > 1:
        raise InputError(f"{path}: outputs has {len(outputs)} entries; keep one")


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
    metrics: Any, given: dict[str, FlagValue], rows: list[Row] | None, path: Path
) -> None:
    if rows is not None and "collectors" in given:
        raise InputError(f"{path}: metrics has both a file and fields; keep one")
    is_empty = isinstance(metrics, dict) and metrics.get("fields") == []
    if is_empty and "collectors" not in given and "enableExporterMetrics" not in metrics:
        raise InputError(f"{path}: metrics.fields is empty; list some, or remove it")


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
    if not isinstance(value, dict):
        raise InputError(f"{origin}: this must hold keys; use policy, gpus or instances")
    value = {key: each for key, each in value.items() if each not in (None, "")}
    is_listed = bool(value.keys() - {"policy"})
    if value.get("policy") not in (None, "explicit" if is_listed else "flex"):
        raise InputError(f"{origin}: use the policy flex alone, or explicit with gpus or instances")
    if not is_listed:
        return "f"
    terms = []
    for letter, key in (("g", "gpus"), ("i", "instances")):
        chosen = ",".join(_text(value.get(key, "none"), origin).replace(",", " ").split())
        if chosen not in ("none", ""):
            terms.append(letter if chosen == "all" else f"{letter}:{chosen}")
    if not terms:
        raise InputError(f"{origin}: this selects no device; give gpus or instances")
    return "+".join(terms)


def _windows(overrides: Any, origin: str) -> dict[Pattern, str]:
    """Give the window of each pattern in milliseconds, in the order in which they apply."""
    if not isinstance(overrides, list) or not all(isinstance(each, dict) for each in overrides):
        raise InputError(f"{origin}: this is not a list of overrides; begin each with '- match:'")
    if not all(each.get("match") for each in overrides):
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
        if wrong := check_patterns(window_of):
            raise InputError(f"{next(iter(wrong.values()))}; correct it")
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


def _rows(value: Any, origin: str) -> Iterator[Row]:
    if not isinstance(value, list) or not all(isinstance(each, dict) for each in value):
        raise InputError(f"{origin}: this is not a list of fields; begin each with '- name:'")
    for number, entry in enumerate(value, start=1):
        place = f"{origin}, entry {number}"
        name, camel, snake, words = (_text(entry.get(k) or "", place).strip() for k in _ROW_KEYS)
        yield Row(place, name, (camel or snake).lower(), words)
