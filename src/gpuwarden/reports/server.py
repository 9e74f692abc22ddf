"""The client for Prometheus's HTTP API, with limits on the size and time of each reply."""

import math
import re
import ssl
from collections.abc import Callable, Iterator
from typing import Annotated, NamedTuple
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import httpx2
import msgspec

from gpuwarden import __version__
from gpuwarden.base.errors import InputError
from gpuwarden.base.text import brief
from gpuwarden.base.threads import start_thread
from gpuwarden.reports.access import PrometheusAccess

# Parsing takes up to 20 times as much memory.
_MAX_BYTES = 32 * 2**20
# Far below Prometheus's 11,000, so that an answer for many series stays small too.
_MAX_POINTS = 1000
_LONGEST_QUOTE = 300
_MAX_WARNINGS = 20
_TOO_MUCH = re.compile(
    r"too many|exceed|timed out|timeout|limit|cannot select more|not enough memory", re.IGNORECASE
)


# Takes what a report is doing, such as "Searching", and how many of how many parts are done.
ShowProgress = Callable[[str, int, int], None]
_Point = tuple[Annotated[float, msgspec.Meta(ge=-1e10, le=1e11)], str]


class TooMuchError(InputError):
    """A query was too large. The server may answer it for a shorter period."""


class Series(NamedTuple):
    labels: dict[str, str]
    points: list[tuple[float, float]]


class _Result(msgspec.Struct):
    metric: dict[str, str]
    value: _Point | None = None
    values: list[_Point] = []


class _Data(msgspec.Struct):
    result: list[_Result] | None


class _Reply(msgspec.Struct):
    status: str
    data: _Data | None = None
    error: str = ""
    warnings: list[str] | None = None
    # VictoriaMetrics's way to say that a part of its storage did not answer.
    partial: bool = msgspec.field(default=False, name="isPartial")


class PrometheusClient:
    """Runs queries, which raise InputError. Points that are not finite numbers are left out."""

    def __init__(self, access: PrometheusAccess, timeout: float) -> None:
        self.url = access.url
        self.warnings: list[str] = []
        self.progress: ShowProgress = lambda activity, done, total: None
        self._access = access
        self._timeout = timeout
        self._client = _open_client(access, timeout)

    def at(self, query: str, time: float) -> list[Series]:
        return self._ask("query", query=query, time=f"{time:.3f}")

    def samples(self, selector: str, start: float, end: float) -> list[Series]:
        """Fetch raw samples, including both ends. One series may come in several parts."""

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
        """Evaluate a query at the multiples of `step`. Query frontends would move other times."""

        def ask(first: int, last: int) -> list[Series]:
            times = {"start": str(first * step), "end": str(last * step), "step": str(step)}
            return self._ask("query_range", query=query, **times)

        return list(in_parts(ask, math.ceil(start / step), math.floor(end / step), _MAX_POINTS))

    def _ask(self, endpoint: str, **form: str) -> list[Series]:
        try:
            # In a thread, since httpx's timeout is for each read and not for the whole reply.
            reply, body = start_thread(lambda: self._post(endpoint, form)).result(self._timeout)
        except (httpx2.HTTPError, httpx2.InvalidURL, OSError, ValueError) as error:
            raise self._unreachable(error) from error
        status, headers = reply.status_code, reply.headers
        if status in (401, 403):
            raise InputError(
                f"{self.url} refuses access (HTTP {status}); "
                "check the token, the user name and password, or --tenant"
            )
        if 300 <= status < 400:
            target = re.sub(r"(?<=//)[^/]*@|/api/v1/.*|[?#].*", "", headers.get("Location", ""))
            raise InputError(
                f"{self.url} redirects to {self._quote(target) or '/'}, which is not followed; "
                "give the server's final URL, and credentials if the target is a login page"
            )
        try:
            answer = msgspec.json.decode(body, type=_Reply)
            found = [_series(each) for each in (answer.data and answer.data.result) or ()]
        except (ValueError, RecursionError):
            answer, found = _Reply(""), []
        if answer.status != "success" or answer.data is None or status != 200:
            raise self._refusal(status, answer.error)
        partial = ["the answer is partial"] if answer.partial else []
        for text in partial + (answer.warnings or [])[:_MAX_WARNINGS]:
            warning = self._without_secrets(text)[:_LONGEST_QUOTE]
            if len(self.warnings) < _MAX_WARNINGS and warning not in self.warnings:
                self.warnings.append(warning)
        return found

    def _post(self, endpoint: str, form: dict[str, str]) -> tuple[httpx2.Response, bytes]:
        # Thanos would pick a replica for each series, and so tear single scrapes apart.
        form = form | {"dedup": "false"}
        with self._client.stream("POST", f"{self.url}/api/v1/{endpoint}", data=form) as reply:
            try:
                return reply, _read_body(reply)
            except TooMuchError:
                if reply.status_code != 200:
                    return reply, b""  # the status alone must tell what went wrong
        raise TooMuchError(
            f"{self.url} answers a query with over {_MAX_BYTES // 2**20} MiB; "
            "narrow the report with --label, or check that --prometheus names the server"
        )

    def _unreachable(self, error: BaseException) -> InputError:
        while not isinstance(error, OSError) and (wrapped := error.__cause__ or error.__context__):
            error = wrapped
        cause = getattr(error, "strerror", None) or str(error).rstrip(".")
        remedy = "check --prometheus and that the server is running"
        if isinstance(error, ssl.SSLCertVerificationError):
            cause, remedy = error.verify_message, "check the host name, or give --ca-file"
        elif isinstance(error, TimeoutError):
            cause, remedy = "timed out", "check --prometheus, or raise --timeout"
        return InputError(f"cannot query {self.url}: {self._quote(cause)}; {remedy}")

    def _refusal(self, status: int, error: str) -> InputError:
        if _TOO_MUCH.search(error) or status == 504:
            reason = self._quote(error) or "HTTP 504"
            return TooMuchError(
                f"{self.url} refuses a query as too large ({reason}); narrow the report with "
                "--label, or raise the server's limits"
            )
        if error:
            return InputError(f"{self.url} answers '{self._quote(error)}'; see the server's log")
        if status >= 500 or status == 429:
            return InputError(f"{self.url} cannot answer now (HTTP {status}); try again later")
        return InputError(
            f"{self.url} does not answer like Prometheus (HTTP {status}); "
            "give the part of its URL before /api/v1/query"
        )

    def _quote(self, text: str) -> str:
        return brief(self._without_secrets(text), _LONGEST_QUOTE)

    def _without_secrets(self, text: str) -> str:
        for secret in self._access.secrets:
            text = text.replace(secret, "(secret)")
        return text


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


def _open_client(access: PrometheusAccess, timeout: float) -> httpx2.Client:
    # Not httpx's own choice, which would also send the credentials to the host in ALL_PROXY.
    url = urlsplit(access.url)
    proxy = None if proxy_bypass(url.netloc) else getproxies().get(url.scheme)
    # Loading the system's certificates takes longer than many a report. This context trusts nobody.
    is_plain = url.scheme == "http" and not proxy
    verify = access.tls or (ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT) if is_plain else True)
    try:
        return httpx2.Client(
            headers={"Accept-Encoding": "gzip", "User-Agent": f"gpuwarden/{__version__}"}
            | access.headers,
            verify=verify,
            timeout=timeout,
            follow_redirects=False,
            trust_env=False,
            proxy=f"http://{proxy}" if proxy and "://" not in proxy else proxy,
            # The server may close an idle connection just as the next query goes out.
            limits=httpx2.Limits(max_keepalive_connections=0),
        )
    except (httpx2.InvalidURL, ImportError, ValueError) as error:
        # The proxy's URL is not shown, since it may hold a password.
        raise InputError(
            f"the variable {url.scheme}_proxy does not name an HTTP proxy; "
            "correct it, or add the server to no_proxy"
        ) from error


def _read_body(reply: httpx2.Response) -> bytes:
    """Return the unpacked body. The size limit holds both as it is sent and once it is unpacked."""

    def limited(pieces: Iterator[bytes]) -> Iterator[bytes]:
        size = 0
        for piece in pieces:
            size += len(piece)
            if size > _MAX_BYTES:
                raise TooMuchError
            yield piece

    if int(reply.headers.get("Content-Length", 0)) > _MAX_BYTES:
        raise TooMuchError
    pieces = limited(reply.iter_raw())
    if reply.headers.get("Content-Encoding") == "gzip":
        packed = httpx2.Response(200, headers={"Content-Encoding": "gzip"}, content=pieces)
        pieces = limited(packed.iter_bytes())
    return b"".join(pieces)


def _series(result: _Result) -> Series:
    points = [(time, float(text)) for time, text in filter(None, [result.value, *result.values])]
    return Series(result.metric, [point for point in points if math.isfinite(point[1])])
