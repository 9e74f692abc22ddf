"""Finds the examples in the docs, so that tests run those very lines."""

import re
from pathlib import Path

_DOCS = Path(__file__).resolve().parents[2] / "docs"


def example(page, text):
    """Return the one block of code on a page that has `text`."""
    blocks = re.findall(r"^```\w*\n(.*?)^```", (_DOCS / page).read_text(), re.DOTALL | re.MULTILINE)
    (block,) = (each for each in blocks if text in each)
    return block
