"""The rendered metrics, as the cycle gives them to the web server."""

from functools import cached_property

from isal import isal_zlib  # on a full node, seven times as fast as zlib
from msgspec import Struct

_GZIP_CONTAINER = 16 + isal_zlib.MAX_WBITS


class Body:
    def __init__(self, plain: bytes) -> None:
        self.plain = plain

    @cached_property
    def gzipped(self) -> bytes:
        """Compressed on first use, since most pages are replaced before anyone asks for them."""
        return isal_zlib.compress(self.plain, level=1, wbits=_GZIP_CONTAINER)


class Page(Struct, frozen=True):
    """Has `body` until `expires` on the monotonic clock, then `fallback` without device values."""

    body: Body
    fallback: Body
    expires: float
    # Why there are no GPU metrics; empty when there are.
    not_ready: str
    # Why /health fails, so that the agent is restarted; empty while it need not be.
    not_live: str = ""
