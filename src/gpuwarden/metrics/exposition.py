"""Writes families in Prometheus's text format."""

from collections.abc import Sequence

from gpuwarden.model.families import Family
from gpuwarden.model.owners import Labels

# Most label sets stay the same from cycle to cycle, so their text is kept.
_label_texts: dict[Labels, str] = {}
_CACHE_SLACK = 1.25


def to_text(families: Sequence[Family]) -> bytes:
    """Write the families that have series, in their order."""
    # Many series share one tuple of labels, and its id is quicker to look up than its hash.
    by_id: dict[int, str] = {}

    def look_up(labels: Labels) -> str:
        text = by_id[id(labels)] = _label_texts.get(labels) or _write_labels(labels)
        return text

    lines: list[str] = []
    for name, kind, help_text, series in families:
        if series:
            lines.append(f"# HELP {name} {_escape(help_text)}\n# TYPE {name} {kind}\n")
            lines += [
                f"{name}{by_id.get(id(labels)) or look_up(labels)} {value}\n"
                for labels, value in series
            ]
    if len(_label_texts) > _CACHE_SLACK * len(by_id):
        _label_texts.clear()
    # A name from the command line can hold bytes that are not UTF-8.
    return "".join(lines).encode(errors="replace")


def _write_labels(labels: Labels) -> str:
    escaped = ((name, _escape(value).replace('"', r"\"")) for name, value in labels if value)
    pairs = [f'{name}="{value}"' for name, value in escaped]
    text = _label_texts[labels] = f"{{{','.join(pairs)}}}"
    return text


def _escape(text: str) -> str:
    return text.replace("\\", r"\\").replace("\n", r"\n")
