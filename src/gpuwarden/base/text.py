"""Text from outside, made fit to be shown."""


def one_line(text: str) -> str:
    """Spell out line ends and other control characters, so that text stays text."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def brief(text: object, most: int = 100) -> str:
    """One short line for a message, whatever the text holds."""
    shown = one_line(str(text)[: most + 1])
    return shown if len(shown) <= most else f"{shown[:most]}..."


def quoted(text: object) -> str:
    return f"'{brief(text)}'"
