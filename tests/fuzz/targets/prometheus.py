"""Prometheus's answers to `gpuwarden report`. No server is contacted."""

import gzip
import math
import time

import httpx2

from fuzz.parser import KIB, MIB, Parser, refused
from gpuwarden.base.errors import InputError
from gpuwarden.reports import server
from gpuwarden.reports.access import PrometheusAccess

_SECRET = "hunter2"
_ACCESS = PrometheusAccess("http://127.0.0.1:1", None, {}, (_SECRET,))


def _refused_without_secret(message: str) -> bool:
    assert _SECRET not in message
    return refused(message)


def _is_taken(status: int, body: bytes, *headers: tuple[bytes, bytes]) -> bool:
    def answer(_: httpx2.Request) -> httpx2.Response:
        return httpx2.Response(status, headers=headers, stream=httpx2.ByteStream(body))

    server._open_client = lambda *_: httpx2.Client(transport=httpx2.MockTransport(answer))
    client = server.PrometheusClient(_ACCESS, 60)
    try:
        found = client.samples("up", 0, 1)
    except InputError as error:
        return _refused_without_secret(str(error))
    assert len(client.warnings) <= 20
    assert not any(_SECRET in each for each in client.warnings)
    for _, points in found:
        assert all(math.isfinite(value) for _, value in points)
        time.gmtime(max(points)[0])
    return True


def answer_body(data: bytes) -> bool:
    return _is_taken(200, data)


def packed_body(data: bytes) -> bool:
    return _is_taken(200, data, (b"Content-Encoding", b"gzip"))


def redirect_target(data: bytes) -> bool:
    return not _is_taken(302, b"", (b"Location", data))


_ANSWERS = (
    b'{"status":"success","data":{"resultType":"matrix","result":[{"metric":{"gpu":"0"},'
    b'"values":[[1,"0.5"],[1772334000.5,"NaN"]]}]},"warnings":["a hunter2"],"isPartial":true}',
    b'{"status":"success","data":{"result":[{"metric":{},"value":[1,"+Inf"]}]}}',
    b'{"status":"error","errorType":"execution","error":"would load too many samples"}',
    b'{"status":"error","error":"no user hunter2"}',
)
PARSERS = [
    Parser(answer_body, _ANSWERS, 32 * MIB),
    Parser(packed_body, [gzip.compress(_ANSWERS[0], mtime=0)], 32 * MIB),
    # The HTTP client takes 100 KiB of headers.
    Parser(redirect_target, ["https://a:b@login.test/api/v1/query?next=1"], 100 * KIB),
]
