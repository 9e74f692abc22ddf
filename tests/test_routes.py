import gzip

import pytest

from gpuwarden.integrations.web.routes import Routes, headers_of
from gpuwarden.model.page import Body, Page

PAGE = Page(Body(b"values"), Body(b"bare"), expires=100, not_ready="")


def answer(path, now=0, encoding=""):
    return Routes(lambda: PAGE, None, lambda: now).answer("GET", path, encoding)


@pytest.mark.parametrize(
    ("encoding", "gzipped"),
    [
        *((each, True) for each in ("gzip", "deflate, GZIP;q=0.5", "*")),
        *((each, False) for each in ("", "identity", "br", "gzip;q=0", "gzip; q=0.0, *")),
    ],
)
def test_a_scrape_sends_the_very_buffer(encoding, gzipped):
    _, headers, body = answer("/metrics", encoding=encoding)
    assert body is (PAGE.body.gzipped if gzipped else PAGE.body.plain)
    assert ("Content-Encoding" in headers) == gzipped
    assert (gzip.decompress(body) if gzipped else body) == b"values"


@pytest.mark.parametrize(
    ("now", "body", "ready", "health"),
    [(99, b"values", 200, 200), (101, b"bare", 503, 200), (121, b"bare", 503, 503)],
)
def test_a_stalled_cycle_first_loses_its_values_and_then_asks_for_a_restart(
    now, body, ready, health
):
    assert answer("/metrics", now)[::2] == (200, body)
    assert (answer("/ready", now)[0], answer("/health", now)[0]) == (ready, health)


@pytest.mark.parametrize(
    ("policy", "reloads"),
    [
        ("frame-ancestors 'none'", False),
        ("default-src 'self' 'unsafe-inline'", False),
        ("default-src 'self'", True),
        ("script-src 'unsafe-inline'; connect-src 'none'", True),
    ],
)
def test_the_node_page_reloads_only_under_a_policy_that_stops_its_script(two, policy, reloads):
    reply = Routes(lambda: PAGE, two.agent.status, lambda: 0).answer("GET", "/", "")
    assert "Refresh" not in headers_of(reply, {})
    assert ("Refresh" in headers_of(reply, {"Content-Security-Policy": policy})) == reloads
