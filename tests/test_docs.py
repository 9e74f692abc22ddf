import re
from pathlib import Path

from gpuwarden.agent.options import CONFIG, all_options
from gpuwarden.health.reasons import builtin_reasons
from gpuwarden.model.units import Drop
from gpuwarden.model.xids import RULES
from metrics_page import updated

DOCS = Path(__file__).parent.parent / "docs"


def test_the_metrics_page_matches_the_catalogue():
    page = (DOCS / "metrics.md").read_text(encoding="utf-8")
    assert page == updated(page), "run make docs"
    assert [reason for reason in Drop if f"`{reason}`" not in page] == []


def test_every_option_is_documented():
    page = (DOCS / "configuration.md").read_text(encoding="utf-8")
    assert [
        each.name
        for each in (*all_options().values(), CONFIG)
        if f"| `--{each.name}` |" not in page
    ] == []


def test_the_health_page_has_every_xid_reason_and_alert():
    page = (DOCS / "health.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| `(\w+)` \| (?:Yes|No) \| ([\d, ]+) \|$", page, re.MULTILINE)
    documented = {int(code): action for action, codes in rows for code in codes.split(",")}
    assert documented == {code: rule.action for code, rule in RULES.items()}
    alerts = (DOCS.parent / "src/gpuwarden/assets/rules/alerts.yaml").read_text(encoding="utf-8")
    names = [*builtin_reasons(), *re.findall(r"alert: (\w+)", alerts)]
    pages = "".join(path.read_text(encoding="utf-8") for path in DOCS.glob("health*.md"))
    assert [name for name in names if f"`{name}`" not in pages] == []
