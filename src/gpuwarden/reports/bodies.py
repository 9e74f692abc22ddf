"""Reads the body of a reply, within limits on its size and time."""

import gzip
import http.client
import io
import time

# Parsing takes up to 20 times as much memory.
MAX_BYTES = 32 * 2**20


class TooLargeError(Exception):
    """The body has over MAX_BYTES, as it was sent or once it is unpacked."""


def read_body(response: http.client.HTTPResponse, deadline: float) -> bytes:
    """Returns the body, unpacked. `deadline` is on the monotonic clock.

    Raises TooLargeError, TimeoutError, and whatever http.client and gzip raise.
    """
    if (response.length or 0) > MAX_BYTES:
        raise TooLargeError
    body = _read_all(response, deadline)
    if response.length:  # read1() takes an early end for the right one
        raise http.client.IncompleteRead(body, response.length)
    if body and response.headers.get("Content-Encoding") == "gzip":
        with gzip.GzipFile(fileobj=io.BytesIO(body)) as unpacked:
            return _read_all(unpacked, deadline)
    return body


def _read_all(stream: io.BufferedIOBase, deadline: float) -> bytes:
    body = io.BytesIO()
    while piece := stream.read1(2**16):
        body.write(piece)
        if body.tell() > MAX_BYTES:
            raise TooLargeError
        if time.monotonic() > deadline:
            raise TimeoutError("timed out")
    return body.getvalue()
