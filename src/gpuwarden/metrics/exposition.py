"""Prometheus's text format."""

from collections.abc import Iterable
from functools import lru_cache

from gpuwarden.model.owners import Labels


def header(name: str, kind: str, help_text: str) -> str:
    escaped = help_text.replace("\\", r"\\").replace("\n", r"\n")
    return f"# HELP {name} {escaped}\n# TYPE {name} {kind}\n"


@lru_cache(maxsize=4096)
def label_text(labels: Labels) -> str:
    """What goes between the braces. An empty label is no label, so it is left out."""
    return ",".join(f'{name}="{_escape(value)}"' for name, value in labels if value)


def family(head: str, name: str, series: Iterable[tuple[str, int | float]]) -> str:
    """A family without series is left out, header and all."""
    lines = "".join([f"{name}{{{labels}}} {value}\n" for labels, value in series])
    return head + lines if lines else ""


def _escape(value: str) -> str:
    return value.replace("\\", r"\\").replace('"', r"\"").replace("\n", r"\n")
