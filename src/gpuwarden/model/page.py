"""What the web server is given to send."""

from msgspec import Struct


class Body(Struct, frozen=True):
    plain: bytes
    gzipped: bytes


class Page(Struct, frozen=True):
    """`body` holds until `expires`, on the monotonic clock. `fallback` has no device values."""

    body: Body
    fallback: Body
    expires: float
    # Why there are no GPU metrics; empty when there are.
    not_ready: str
