"""Makes the HTTP client for the API server, from the pod's service account or a kubeconfig."""

import os
import ssl
from collections.abc import AsyncGenerator, Callable
from http import HTTPStatus
from pathlib import Path
from typing import TypeVar

import httpx2

from gpuwarden.base.errors import InputError
from gpuwarden.base.threads import SerialIO
from gpuwarden.base.yaml_files import read_yaml
from gpuwarden.integrations.kubernetes.settings import SERVICE_ACCOUNT_TOKEN

_Result = TypeVar("_Result")
_files = SerialIO(timeout=5.0)


async def http_client(kubeconfig: Path | None) -> httpx2.AsyncClient:
    """Read the credentials again, which picks up rotated ones. None is the service account."""
    if kubeconfig:
        return await _from_kubeconfig(kubeconfig)
    host, port = os.environ["KUBERNETES_SERVICE_HOST"], os.environ["KUBERNETES_SERVICE_PORT"]
    authority = SERVICE_ACCOUNT_TOKEN.with_name("ca.crt")
    return await _in_thread(
        lambda: httpx2.AsyncClient(
            base_url=httpx2.URL(scheme="https", host=host, port=int(port)),
            verify=ssl.create_default_context(cafile=authority),
            auth=_TokenFile(SERVICE_ACCOUNT_TOKEN),
        )
    )


async def _from_kubeconfig(kubeconfig: Path) -> httpx2.AsyncClient:
    """Let lightkube interpret a kubeconfig. Only this uses its undocumented `client_adapter`."""
    # Imported here, since lightkube loads 3 MiB of typed models that an agent in a pod never needs.
    from lightkube import KubeConfig
    from lightkube.config import client_adapter

    def load() -> httpx2.AsyncClient:
        content = read_yaml(path := kubeconfig.expanduser())
        if not isinstance(content, dict) or not {"clusters", "contexts"} <= content.keys():
            raise InputError(f"{path} is not a kubeconfig, because it has no clusters or contexts")
        config = KubeConfig.from_dict(content, fname=path).get()
        assert config
        client = client_adapter.AsyncClient(config, client_adapter.ConnectionParams())
        if config.user and config.user.token_file:  # lightkube would read it on the event loop
            client.auth = _TokenFile(Path(config.user.token_file))
        return client

    return await _in_thread(load)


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
