"""Makes the HTTP client for the API server, from the pod's service account or a kubeconfig."""

import contextlib
import logging
import os
import ssl
from collections.abc import AsyncGenerator, Callable
from http import HTTPStatus
from pathlib import Path
from typing import Any, TypeVar

import httpx2

from gpuwarden.base.errors import InputError
from gpuwarden.base.text_files import stamp_of
from gpuwarden.base.threads import SerialIO
from gpuwarden.base.yaml_files import read_yaml
from gpuwarden.integrations.kubernetes.settings import SERVICE_ACCOUNT_TOKEN

MAX_ERROR_BODY = 64 * 2**10

_Result = TypeVar("_Result")
# A fence asks every 5 s, which is just when httpx would close an idle connection.
_LIMITS = httpx2.Limits(max_connections=100, max_keepalive_connections=20, keepalive_expiry=30)
_files = SerialIO(timeout=5.0)
# The last client's parameters, and what they were made from. Each new TLS context may read the
# system's authorities, which takes 1.7 MiB that malloc then keeps.
_last: dict[str, Any] = {}

for _name in ("httpx2", "httpcore2"):  # they log every request
    logging.getLogger(_name).setLevel(logging.WARNING)


async def http_client(kubeconfig: Path | None) -> httpx2.AsyncClient:
    """Read the credentials again, which picks up rotated ones. None is the service account."""
    client = await _in_thread(lambda: _from_kubeconfig(kubeconfig) if kubeconfig else _in_pod())
    client.event_hooks["response"].append(_cut_error_body)
    return client


def _in_pod() -> httpx2.AsyncClient:
    host, port = os.environ["KUBERNETES_SERVICE_HOST"], os.environ["KUBERNETES_SERVICE_PORT"]
    return httpx2.AsyncClient(
        base_url=httpx2.URL(scheme="https", host=host, port=int(port)),
        verify=ssl.create_default_context(cafile=SERVICE_ACCOUNT_TOKEN.with_name("ca.crt")),
        auth=_TokenFile(SERVICE_ACCOUNT_TOKEN),
        limits=_LIMITS,
    )


def _from_kubeconfig(kubeconfig: Path) -> httpx2.AsyncClient:
    """Let lightkube interpret a kubeconfig. Only this uses its undocumented `client_adapter`."""
    # Imported here, since lightkube loads 3 MiB of typed models that an agent in a pod never needs.
    from lightkube import KubeConfig
    from lightkube.config import client_adapter

    content = read_yaml(path := kubeconfig.expanduser())
    if not isinstance(content, dict) or not {"clusters", "contexts"} <= content.keys():
        raise InputError(f"{path} is not a kubeconfig, because it has no clusters or contexts")
    config = KubeConfig.from_dict(content, fname=path).get()
    assert config
    user = config.user
    files = (
        config.cluster.certificate_auth,
        *((user.client_cert, user.client_key) if user else ()),
    )
    basis = (config, [stamp_of(Path(config.abs_file(each))) for each in files if each])
    if _last.get("basis") != basis:
        _last.update(basis=basis, parameters=client_adapter.ConnectionParams().httpx_params(config))
    client = httpx2.AsyncClient(**_last["parameters"], limits=_LIMITS)
    if user and user.token_file:  # lightkube would read it on the event loop
        client.auth = _TokenFile(path.parent / user.token_file)
    return client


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


class _TokenFile(httpx2.Auth):
    """A bearer token from a file, which is read again when the API server refuses the token."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._token = ""

    async def async_auth_flow(
        self, request: httpx2.Request
    ) -> AsyncGenerator[httpx2.Request, httpx2.Response]:
        for _ in range(2):
            self._token = self._token or (await _in_thread(self._path.read_text)).strip()
            request.headers["Authorization"] = f"Bearer {self._token}"
            if (yield request).status_code != HTTPStatus.UNAUTHORIZED:
                return
            self._token = ""


async def _in_thread(read: Callable[[], _Result]) -> _Result:
    try:
        return await _files.run(read)
    except TimeoutError as error:
        raise InputError("reading the kubeconfig, a certificate or the token hangs") from error
