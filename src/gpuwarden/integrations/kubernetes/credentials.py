"""Makes the agent's HTTP client, from the pod's service account or a kubeconfig."""

import contextlib
import logging
import os
import ssl
from collections.abc import AsyncGenerator, Callable
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import Generic, TypeVar

import httpx2

from gpuwarden.base.errors import InputError
from gpuwarden.base.text_files import stamp_of
from gpuwarden.base.threads import SerialIO
from gpuwarden.integrations.kubernetes.kubeconfig.access import Access, Entry
from gpuwarden.integrations.kubernetes.kubeconfig.credential_plugin import run_plugin_unattended
from gpuwarden.integrations.kubernetes.kubeconfig.files import load_agents_access
from gpuwarden.integrations.kubernetes.settings import SERVICE_ACCOUNT_TOKEN

MAX_ERROR_BODY = 64 * 2**10

_Result = TypeVar("_Result")
# A fence asks every 5 s, which is just when httpx would close an idle connection.
_LIMITS = httpx2.Limits(max_connections=100, max_keepalive_connections=20, keepalive_expiry=30)
_files = SerialIO(timeout=5.0)

for _name in ("httpx2", "httpcore2"):  # they log every request
    logging.getLogger(_name).setLevel(logging.WARNING)


class _Cache(Generic[_Result]):
    """Keeps one result, and what it was made from. Unlike lru_cache, that need not be hashable."""

    kept: tuple[object, _Result] | None = None

    def get(self, basis: object) -> _Result | None:
        return kept[1] if (kept := self.kept) and kept[0] == basis else None

    def put(self, basis: object, result: _Result) -> _Result:
        self.kept = basis, result
        return result


# All clients share these. A new context may read the system's authorities, which takes 1.7 MiB
# that malloc then keeps.
_tls = _Cache[ssl.SSLContext]()
_issued = _Cache[Entry]()


async def http_client(kubeconfig: Path | None) -> httpx2.AsyncClient:
    """Read the credentials again, which picks up rotated ones. None is the service account."""
    access = await _in_thread(partial(load_agents_access, kubeconfig) if kubeconfig else _in_pod)
    return await _in_thread(partial(_make_client, access, await _logged_in(access)))


def _in_pod() -> Access:
    host, port = os.environ["KUBERNETES_SERVICE_HOST"], os.environ["KUBERNETES_SERVICE_PORT"]
    cluster = {
        "server": str(httpx2.URL(scheme="https", host=host, port=int(port))),
        "certificate-authority": str(SERVICE_ACCOUNT_TOKEN.with_name("ca.crt")),
    }
    return Access("", cluster, {"tokenFile": str(SERVICE_ACCOUNT_TOKEN)})


async def _logged_in(access: Access) -> Access:
    """Add the plugin's credentials, if there is one. They serve until they are refused."""
    if not access.plugin:
        return access
    if (issued := _issued.get(access)) is None:
        issued = _issued.put(access, await run_plugin_unattended(access.plugin, access.cluster))
    return access.with_credentials(issued)


def _make_client(access: Access, logged_in: Access) -> httpx2.AsyncClient:
    async def add_extensions(request: httpx2.Request) -> None:
        request.extensions.update(access.extensions)

    return httpx2.AsyncClient(
        **logged_in.client_options(),
        verify=_tls_context(logged_in),
        auth=_Renewal(access) if access.plugin or "tokenFile" in access.user else None,
        limits=_LIMITS,
        event_hooks={"request": [add_extensions], "response": [_cut_error_body]},
    )


def _tls_context(access: Access) -> ssl.SSLContext:
    keys = ("client-certificate", "client-key")
    files = (access.cluster.get("certificate-authority"), *map(access.user.get, keys))
    basis = (access, [stamp_of(Path(each)) for each in files if each])
    return _tls.get(basis) or _tls.put(basis, access.tls_context())


async def _cut_error_body(response: httpx2.Response) -> None:
    """Keep only the start of an error's body. It is a hook, since httpx itself reads a 401."""
    if response.is_success:
        return
    whole, start = httpx2.Response(200, headers=response.headers, stream=response.stream), b""
    async with contextlib.aclosing(whole), contextlib.aclosing(whole.aiter_bytes()) as chunks:
        async for chunk in chunks:
            if len(start := start + chunk) > MAX_ERROR_BODY:
                break
    response.headers.pop("Content-Encoding", None)
    response.stream = httpx2.ByteStream(start[:MAX_ERROR_BODY])


class _Renewal(httpx2.Auth):
    """Reads the token's file or runs the plugin again, when the API server refuses a request.

    A new token serves at once. A new certificate serves the next client.
    """

    def __init__(self, access: Access) -> None:
        self._access = access
        self._renewed: str | None = None

    async def async_auth_flow(
        self, request: httpx2.Request
    ) -> AsyncGenerator[httpx2.Request, httpx2.Response]:
        if self._renewed:
            request.headers["Authorization"] = self._renewed
        if (yield request).status_code != HTTPStatus.UNAUTHORIZED:
            return
        _issued.kept = None
        self._renewed = await _in_thread((await _logged_in(self._access)).authorization)
        if self._renewed:
            request.headers["Authorization"] = self._renewed
            yield request


async def _in_thread(read: Callable[[], _Result]) -> _Result:
    try:
        return await _files.run(read)
    except TimeoutError as error:
        raise InputError(
            "reading the kubeconfig, a certificate or the token hangs; check their file system"
        ) from error
