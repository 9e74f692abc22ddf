"""/metrics, /health and /ready. They only send what the cycle has prepared."""

import re
import time
from collections.abc import Callable
from functools import lru_cache

from gpuwarden.model.page import Page

# A page this far past its expiry means that the cycle itself has stopped.
STALLED_AFTER = 20.0

_PLAIN = {
    "Content-Type": "text/plain; version=0.0.4; charset=utf-8",
    "Vary": "Accept-Encoding",
    "X-Content-Type-Options": "nosniff",
}
_GZIPPED = _PLAIN | {"Content-Encoding": "gzip"}
_NOTE = _PLAIN | {"Content-Type": "text/plain; charset=utf-8"}
_ZERO_WEIGHT = re.compile(r"q=0(\.0*)?")

Reply = tuple[int, dict[str, str], bytes]


class Routes:
    def __init__(self, page: Callable[[], Page], clock: Callable[[], float] = time.monotonic):
        self._page = page
        self._clock = clock

    def answer(self, method: str, path: str, accept_encoding: str) -> Reply:
        if method not in ("GET", "HEAD"):
            return note(405, "only GET and HEAD are allowed", {"Allow": "GET, HEAD"})
        page = self._page()
        overdue = self._clock() - page.expires
        match path:
            case "/metrics":
                body = page.fallback if overdue > 0 else page.body
                if _wants_gzip(accept_encoding):
                    return 200, _GZIPPED, body.gzipped
                return 200, _PLAIN, body.plain
            case "/health":
                stalled = overdue > STALLED_AFTER
                return _verdict("the cycle has stopped; restart the agent" if stalled else "")
            case "/ready":
                return _verdict("the last cycle is too old" if overdue > 0 else page.not_ready)
        return note(404, "not found; try /metrics, /health or /ready")


def note(status: int, text: str, headers: dict[str, str] | None = None) -> Reply:
    return status, _NOTE | (headers or {}), f"{text}\n".encode(errors="replace")


def _verdict(problem: str) -> Reply:
    return note(503 if problem else 200, problem or "OK")


@lru_cache(maxsize=16)
def _wants_gzip(accept_encoding: str) -> bool:
    offers = (offer.partition(";") for offer in accept_encoding.lower().replace(" ", "").split(","))
    accepted = {name: not _ZERO_WEIGHT.fullmatch(weight) for name, _, weight in offers}
    return accepted.get("gzip", accepted.get("*", False))
