"""HTML in which every plain string is text."""

from collections.abc import Iterable
from html import escape

from gpuwarden.base.text import one_line


class Html(str):
    """Markup that is used as it is."""


# None stands for nothing.
Content = str | Iterable["Content"] | None

_VOID = ("link", "meta")


def tag(element: str, /, *content: Content, **attributes: object) -> Html:
    """`element` may end in classes, as in div.card.wide. In attributes, _ stands for -."""
    name, *classes = element.split(".")
    attributes["class"] = " ".join(classes) or None
    spelled = "".join(
        f' {key.replace("_", "-")}="{_text(str(value))}"'
        for key, value in attributes.items()
        if value is not None
    )
    return Html(f"<{name}{spelled}>" + ("" if name in _VOID else f"{_joined(content)}</{name}>"))


def _joined(content: Content) -> str:
    if isinstance(content, str):
        return content if isinstance(content, Html) else _text(content)
    return "".join(map(_joined, content or ()))


def _text(text: str) -> str:
    return escape(one_line(text))
