"""A user's requests to the API server, with errors that name the cause and the remedy."""

import time
from collections.abc import Iterator, Mapping
from http import HTTPStatus
from typing import Any, Generic, TypeVar

import httpx2
import msgspec

from gpuwarden.base.errors import InputError
from gpuwarden.base.text import brief, quoted
from gpuwarden.integrations.kubernetes.kubeconfig.access import Access
from gpuwarden.integrations.kubernetes.replies import ApiError, message_of, time_of
from gpuwarden.model.fleet import UnavailableError

# As kubectl's.
_PAGE_SIZE = 500

_Body = TypeVar("_Body")


class RefusedError(ApiError, InputError):
    """A refusal whose message is for the user."""


class _PageMetadata(msgspec.Struct):
    next: str = msgspec.field(default="", name="continue")


class _Page(msgspec.Struct, Generic[_Body]):
    items: list[_Body] | None
    metadata: _PageMetadata = msgspec.field(default_factory=_PageMetadata)


class Session:
    """Its methods raise InputError. Their `right` is what the user must be granted."""

    def __init__(self, access: Access) -> None:
        self._access = access
        self._http = access.http_client()
        self._was_accepted = False
        self._date = ""

    @property
    def time(self) -> float:
        """When the last reply was sent, by the server's clock if it says so."""
        return time_of(self._date) or time.time()

    def close(self) -> None:
        self._http.close()

    def call(self, method: str, path: str, kind: type[_Body], right: str, **more: Any) -> _Body:
        """Make a request with httpx's arguments, and decode the reply as `kind`."""
        response = self._send(method, path, more)
        if response.status_code == HTTPStatus.UNAUTHORIZED and self._was_accepted:
            # The credentials have expired during a long command.
            expired, self._http = self._http, self._access.http_client()
            expired.close()
            response = self._send(method, path, more)
        self._was_accepted = response.status_code != HTTPStatus.UNAUTHORIZED
        if not response.is_success:
            raise self._error(response, right)
        self._date = response.headers.get("Date", "")
        try:
            return msgspec.json.decode(response.content, type=kind)
        except (ValueError, RecursionError) as error:
            raise UnavailableError(
                f"the answer of {self._access.server} is not Kubernetes' ({brief(error)}); check "
                "the kubeconfig's server and any proxy"
            ) from error

    def list(self, path: str, kind: type[_Body], right: str, selector: str = "") -> Iterator[_Body]:
        """Yield the objects that match a label selector. `time` follows each one's page."""
        query: Mapping[str, object] = {"labelSelector": selector} if selector else {}
        query = {**query, "limit": _PAGE_SIZE}
        page_kind = _Page[kind]  # type: ignore[valid-type]
        while True:
            page = self.call("GET", path, page_kind, right, params=query)
            yield from page.items or ()
            if not page.metadata.next:
                return
            query = {**query, "continue": page.metadata.next}

    def _send(self, method: str, path: str, more: Mapping[str, Any]) -> httpx2.Response:
        try:
            return self._http.request(method, path, extensions=self._access.extensions, **more)
        except httpx2.HTTPError as error:
            raise UnavailableError(
                f"cannot reach the API server at {self._access.server}: "
                f"{brief(str(error) or type(error).__name__, 200)}; check the network and the "
                f"context {quoted(self._access.context)}"
            ) from error

    def _error(self, response: httpx2.Response, right: str) -> InputError:
        code, context = response.status_code, quoted(self._access.context)
        message = brief(message_of(response) or response.reason_phrase, 400)
        if code == HTTPStatus.UNAUTHORIZED:
            text = f"the API server does not accept the credentials of the context {context}"
            return RefusedError(code, f"{text}; log in again, or give another --context")
        if code == HTTPStatus.FORBIDDEN:
            return RefusedError(code, f"the API server forbids it ({message}); ask for {right}")
        if response.is_server_error or code == HTTPStatus.TOO_MANY_REQUESTS:
            return UnavailableError(f"the API server fails with status {code} ({message}); retry")
        return RefusedError(code, f"the API server refuses it with status {code}: {message}")
