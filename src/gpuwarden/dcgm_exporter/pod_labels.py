"""Reads dcgm-exporter's allow list of pod labels."""

from gpuwarden.base.errors import InputError
from gpuwarden.base.patterns import Pattern, Regex, check_patterns
from gpuwarden.base.yaml_files import LONGEST_VALUE
from gpuwarden.dcgm_exporter.flags import Given
from gpuwarden.dcgm_exporter.yaml_config import ITEM_SEPARATOR


def allowed_labels(listed: Given | None) -> tuple[tuple[Pattern, ...], list[str]]:
    """Returns the usable patterns, and a warning for each other one. Raises InputError."""
    text, origin = listed or ("", "")
    if len(text) > LONGEST_VALUE:
        raise InputError(f"{origin}: the value is longer than 64 KiB; shorten it")
    items = text.split(ITEM_SEPARATOR if ITEM_SEPARATOR in text else ",")
    patterns = [Regex(each.strip()) for each in items if each.strip()]
    if not patterns:
        return ("*",), []
    try:
        wrong = check_patterns(patterns)
    except InputError as error:
        raise InputError(f"{origin}: {error}") from error
    warnings = [f"{origin}: {each}, and admits no label; correct it" for each in wrong.values()]
    return tuple(each for each in patterns if each not in wrong), warnings
