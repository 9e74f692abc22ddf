from pathlib import Path

from gpuwarden.agent.options import CONFIG, OPTIONS
from gpuwarden.model.units import Drop
from metrics_page import updated

DOCS = Path(__file__).parent.parent / "docs"


def test_the_metrics_page_matches_the_catalogue():
    page = (DOCS / "metrics.md").read_text(encoding="utf-8")
    assert page == updated(page), "run make docs"
    assert [reason for reason in Drop if f"`{reason}`" not in page] == []


def test_every_option_is_documented():
    page = (DOCS / "configuration.md").read_text(encoding="utf-8")
    assert [each.name for each in (*OPTIONS, CONFIG) if f"| `--{each.name}` |" not in page] == []
