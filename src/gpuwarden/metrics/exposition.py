"""Prometheus's text format."""

from collections.abc import Iterable

from gpuwarden.model.owners import Labels


def header(name: str, kind: str, help_text: str) -> str:
    escaped = help_text.replace("\\", r"\\").replace("\n", r"\n")
    return f"# HELP {name} {escaped}\n# TYPE {name} {kind}\n"


class _LabelTexts(dict[Labels, str]):
    """Begun anew once it has a quarter more than one page needed, so it stays the node's size."""

    def __init__(self) -> None:
        self._room = 0.0

    def __missing__(self, labels: Labels) -> str:
        # An empty label is no label, so it is left out.
        text = self[labels] = ",".join(
            f'{name}="{_escape(value)}"' for name, value in labels if value
        )
        return text

    def trim_cache(self) -> None:
        self._room = self._room or 1.25 * len(self)
        if len(self) > self._room:
            self._room = 0.0
            self.clear()


_texts = _LabelTexts()
# What goes between the braces.
label_text = _texts.__getitem__
trim_cache = _texts.trim_cache


def family(head: str, name: str, series: Iterable[tuple[str, int | float]]) -> str:
    """A family without series is left out, header and all."""
    lines = "".join([f"{name}{{{labels}}} {value}\n" for labels, value in series])
    return head + lines if lines else ""


def _escape(value: str) -> str:
    return value.replace("\\", r"\\").replace('"', r"\"").replace("\n", r"\n")
