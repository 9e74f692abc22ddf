"""Answers each route with what the cycle has prepared."""

import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from gpuwarden.integrations.web import node_page
from gpuwarden.model.page import Body, Page
from gpuwarden.model.status import NodeStatus

# A page this far past its expiry means that the cycle itself has stopped.
_STALLED_AFTER = 20.0
_STALLED = "the cycle has stopped; restart the agent"

_PLAIN = {
    "Content-Type": "text/plain; version=0.0.4; charset=utf-8",
    "Vary": "Accept-Encoding",
    "X-Content-Type-Options": "nosniff",
}
_GZIP = {"Content-Encoding": "gzip"}
_GZIPPED = _PLAIN | _GZIP
_POLICY = "Content-Security-Policy"
_TEXT = _PLAIN | {"Content-Type": "text/plain; charset=utf-8"}
_HTML = _PLAIN | {
    "Content-Type": "text/html; charset=utf-8",
    "Cache-Control": "no-store",
    _POLICY: (
        f"default-src 'none'; script-src {node_page.SCRIPT_SOURCE}; connect-src 'self'; "
        "style-src 'unsafe-inline'; img-src data:; base-uri 'none'; form-action 'none'"
    ),
}
_ZERO_WEIGHT = re.compile(r"q=0(\.0*)?")


class Reply(NamedTuple):
    status: int
    headers: dict[str, str]
    body: bytes


@dataclass
class Routes:
    """Serves /, /metrics, /health and /ready, and waits for nothing."""

    page: Callable[[], Page]
    status: Callable[[], NodeStatus]
    clock: Callable[[], float] = time.monotonic
    # The page and its staleness when the node page was last rendered, and the result.
    _shown: tuple[object, Body] = (None, Body(b""))

    def answer(self, method: str, path: str, accept_encoding: str) -> Reply:
        if method not in ("GET", "HEAD"):
            return text_reply(405, "only GET and HEAD are allowed", {"Allow": "GET, HEAD"})
        page = self.page()
        overdue = self.clock() - page.expires
        match path:
            case "/metrics":
                body = page.fallback if overdue > 0 else page.body
                if _wants_gzip(accept_encoding):
                    return Reply(200, _GZIPPED, body.gzipped)
                return Reply(200, _PLAIN, body.plain)
            case "/":
                # Rendered when it is asked for, but at most once a cycle.
                if (state := (page, overdue > 0)) != self._shown[0]:
                    self._shown = (state, Body(node_page.render(self.status())))
                if _wants_gzip(accept_encoding):
                    return Reply(200, _HTML | _GZIP, self._shown[1].gzipped)
                return Reply(200, _HTML, self._shown[1].plain)
            case "/health":
                return _probe_reply(_STALLED if overdue > _STALLED_AFTER else page.not_live)
            case "/ready":
                return _probe_reply("the last cycle is too old" if overdue > 0 else page.not_ready)
        return text_reply(404, "not found; try /, /metrics, /health or /ready")


def text_reply(status: int, text: str, headers: dict[str, str] | None = None) -> Reply:
    return Reply(status, _TEXT | (headers or {}), f"{text}\n".encode(errors="replace"))


def headers_of(reply: Reply, configured: dict[str, str]) -> dict[str, str]:
    """Add the operator's headers. If their policy stops the node page's script, it reloads."""
    headers = reply.headers | configured
    if _POLICY in reply.headers and not _allows_script(headers[_POLICY]):
        headers["Refresh"] = node_page.REFRESH
    return headers


def _allows_script(policy: str) -> bool:
    sources = {words[0].lower(): words[1:] for e in policy.split(";") if (words := e.split())}

    def allows(directive: str, *wanted: str) -> bool:
        allowed = sources.get(directive, sources.get("default-src", wanted))
        return any(each in allowed for each in wanted)

    runs = allows("script-src", node_page.SCRIPT_SOURCE, "'unsafe-inline'")
    return runs and allows("connect-src", "'self'", "*")


def _probe_reply(problem: str) -> Reply:
    return text_reply(503 if problem else 200, problem or "OK")


@lru_cache(maxsize=16)
def _wants_gzip(accept_encoding: str) -> bool:
    offers = (offer.partition(";") for offer in accept_encoding.lower().replace(" ", "").split(","))
    accepted = {name: not _ZERO_WEIGHT.fullmatch(weight) for name, _, weight in offers}
    return accepted.get("gzip", accepted.get("*", False))
