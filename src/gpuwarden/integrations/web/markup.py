"""Builds HTML in which every plain string is escaped."""

from collections.abc import Iterable
from html import escape

from gpuwarden.base.text import one_line


class Html(str):
    """Markup that is used as it is."""


# None stands for nothing.
Content = str | Iterable["Content"] | None


def tag(element: str, /, *content: Content, **attributes: object) -> Html:
    """Makes an element, which may end in classes, as in div.card.wide. In attributes, _ is -."""
    name, *classes = element.split(".")
    attributes["class"] = " ".join(classes) or None
    spelled = "".join(
        f' {key.replace("_", "-")}="{_text(str(value))}"'
        for key, value in attributes.items()
        if value is not None
    )
    rest = "" if name in ("link", "meta") else f"{_joined(content)}</{name}>"
    return Html(f"<{name}{spelled}>{rest}")


def _joined(content: Content) -> str:
    if isinstance(content, str):
        return content if isinstance(content, Html) else _text(content)
    return "".join(map(_joined, content or ()))


def _text(text: str) -> str:
    return escape(one_line(text))
