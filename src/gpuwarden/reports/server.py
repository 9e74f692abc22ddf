"""Prometheus's HTTP API."""

import http.client
import math
import re
import ssl
import time
import urllib.parse
import urllib.request
import zlib
from collections.abc import Callable, Iterator
from email.message import Message
from typing import NamedTuple

import msgspec

from gpuwarden import __version__
from gpuwarden.base.errors import InputError
from gpuwarden.reports.access import Access
from gpuwarden.reports.bodies import MAX_BYTES, TooLargeError, read_body

# Far below Prometheus's 11,000, so that an answer for many series stays small too.
_MAX_POINTS = 1000
_LONGEST_QUOTE = 300
_MAX_WARNINGS = 20
_TOO_MUCH = re.compile(
    r"too many|exceed|timed out|timeout|limit|cannot select more|not enough memory", re.IGNORECASE
)


class TooMuchError(InputError):
    """The server might answer for a shorter time."""


class Series(NamedTuple):
    labels: dict[str, str]
    points: list[tuple[float, float]]


class _Result(msgspec.Struct):
    metric: dict[str, str]
    value: tuple[float, str] | None = None
    values: list[tuple[float, str]] = []


class _Data(msgspec.Struct):
    result: list[_Result] | None


class _Answer(msgspec.Struct):
    status: str
    data: _Data | None = None
    error: str = ""
    warnings: list[str] | None = None
    # VictoriaMetrics's way to say that a part of its storage did not answer.
    partial: bool = msgspec.field(default=False, name="isPartial")


class _AsAnswered(urllib.request.HTTPErrorProcessor):
    """Follows no redirect: urllib would hand the credentials to whichever host is named."""

    def http_response(
        self, request: urllib.request.Request, response: http.client.HTTPResponse
    ) -> http.client.HTTPResponse:
        return response

    https_response = http_response


class Server:
    """Queries raise InputError. Points that are no finite number are left out."""

    def __init__(self, access: Access, timeout: float) -> None:
        self.url = access.url
        self.warnings: list[str] = []
        self._access = access
        self._timeout = timeout
        self._opener = urllib.request.build_opener(
            _AsAnswered, urllib.request.HTTPSHandler(context=access.tls)
        )

    def at(self, query: str, time: float) -> list[Series]:
        return self._ask("query", query=query, time=f"{time:.3f}")

    def samples(self, selector: str, start: float, end: float) -> list[Series]:
        """Raw samples, both ends included. One series may come in several parts."""

        def ask(first: int, last: int) -> list[Series]:
            # Whether a range includes its first instant differs between versions.
            found = self.at(f"{selector}[{last - first + 1}ms]", last / 1000)
            return [
                Series(labels, kept)
                for labels, points in found
                if (kept := [each for each in points if round(each[0] * 1000) >= first])
            ]

        first, last = round(start * 1000), round(end * 1000)
        return list(in_parts(ask, first, last, most=last - first + 1, least=60_000))

    def every(self, step: int, query: str, start: float, end: float) -> list[Series]:
        """At the multiples of `step`, to which query frontends would move other times."""

        def ask(first: int, last: int) -> list[Series]:
            times = {"start": str(first * step), "end": str(last * step), "step": str(step)}
            return self._ask("query_range", query=query, **times)

        return list(in_parts(ask, math.ceil(start / step), math.floor(end / step), _MAX_POINTS))

    def _ask(self, endpoint: str, **form: str) -> list[Series]:
        status, headers, body = self._post(endpoint, form)
        if status in (401, 403):
            raise InputError(
                f"{self.url} refuses access (HTTP {status}); "
                "check the token, the user name and password, or --tenant"
            )
        if 300 <= status < 400:
            target = re.sub(r"(?<=//)[^/]*@|/api/v1/.*|[?#].*", "", headers.get("Location", ""))
            raise InputError(
                f"{self.url} redirects to {self._quote(target) or '/'}, which is not followed; "
                "give the server's own URL, and credentials if that is a login page"
            )
        try:
            answer = msgspec.json.decode(body, type=_Answer)
            found = [_series(each) for each in (answer.data and answer.data.result) or ()]
        except (ValueError, RecursionError):
            answer, found = _Answer(""), []
        if answer.status != "success" or answer.data is None or status != 200:
            raise self._refusal(status, answer.error)
        partial = ["the answer is partial"] if answer.partial else []
        for warning in map(self._quote, partial + (answer.warnings or [])[:_MAX_WARNINGS]):
            if len(self.warnings) < _MAX_WARNINGS and warning not in self.warnings:
                self.warnings.append(warning)
        return found

    def _post(self, endpoint: str, form: dict[str, str]) -> tuple[int, Message, bytes]:
        # Thanos would pick a replica for each series, and so tear single scrapes apart.
        data = urllib.parse.urlencode(form | {"dedup": "false"}).encode()
        headers = {"Accept-Encoding": "gzip", "User-Agent": f"gpuwarden/{__version__}"}
        request = urllib.request.Request(
            f"{self.url}/api/v1/{endpoint}", data, headers | self._access.headers
        )
        deadline = time.monotonic() + self._timeout
        try:
            with self._opener.open(request, timeout=self._timeout) as response:
                body = read_body(response, deadline)
        except TooLargeError:
            if response.status == 200:
                raise TooMuchError(
                    f"{self.url} answers a query with over {MAX_BYTES // 2**20} MiB; "
                    "narrow the report with --label, or check that --prometheus names the server"
                ) from None
            body = b""  # the status alone must tell what went wrong
        except (OSError, EOFError, ValueError, http.client.HTTPException, zlib.error) as error:
            raise self._unreachable(getattr(error, "reason", error)) from error
        return response.status, response.headers, body

    def _unreachable(self, cause: object) -> InputError:
        remedy = "check --prometheus and that the server runs"
        if isinstance(cause, ssl.SSLCertVerificationError):
            cause, remedy = cause.verify_message, "check the host name, or give --ca-file"
        elif isinstance(cause, TimeoutError):
            remedy = "check --prometheus, or raise --timeout"
        reason = self._quote(str(getattr(cause, "strerror", None) or cause))
        return InputError(f"cannot query {self.url}: {reason}; {remedy}")

    def _refusal(self, status: int, error: str) -> InputError:
        if _TOO_MUCH.search(error) or status == 504:
            reason = self._quote(error) or "HTTP 504"
            return TooMuchError(
                f"{self.url} finds a query too large ({reason}); narrow it with --label, "
                "or raise the server's limits"
            )
        if error:
            return InputError(f"{self.url} answers {self._quote(error)!r}; see the server's log")
        if status >= 500 or status == 429:
            return InputError(f"{self.url} cannot answer now (HTTP {status}); try again later")
        return InputError(
            f"{self.url} does not answer like Prometheus (HTTP {status}); "
            "give the URL that stands before /api/v1/query"
        )

    def _quote(self, text: str) -> str:
        for secret in self._access.secrets:
            text = text.replace(secret, "(secret)")
        return text[:_LONGEST_QUOTE]


def in_parts(
    ask: Callable[[int, int], list[Series]], first: int, last: int, most: int, least: int = 1
) -> Iterator[Series]:
    """Cover first..last in parts of `most`, and in smaller ones if the server refuses those."""
    while first <= last:
        size = min(most, last - first + 1)
        try:
            found = ask(first, first + size - 1)
        except TooMuchError:
            if size <= least:
                raise
            most = size // 2
        else:
            yield from found
            first += size


def _series(result: _Result) -> Series:
    points = [(time, float(text)) for time, text in filter(None, [result.value, *result.values])]
    return Series(result.metric, [point for point in points if math.isfinite(point[1])])
