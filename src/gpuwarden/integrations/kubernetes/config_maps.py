"""One key of a ConfigMap."""

import asyncio
from pathlib import Path

from lightkube.generic_resource import create_namespaced_resource

from gpuwarden.base.errors import InputError
from gpuwarden.integrations.kubernetes import api

_CONFIG_MAP = create_namespaced_resource("", "v1", "ConfigMap", "configmaps")
_TIMEOUT = 10.0


async def read_key(kubeconfig: Path | None, namespace: str, name: str, key: str) -> str:
    """Raises InputError."""
    title = f"the ConfigMap {namespace}:{name}"
    try:
        async with asyncio.timeout(_TIMEOUT), api.connect(kubeconfig) as client:
            found = await client.get(_CONFIG_MAP, name, namespace=namespace)
    except Exception as error:  # whatever the client or the credentials raise
        if api.status_code(error) == api.NOT_FOUND:
            raise InputError(f"{title} does not exist; create it, or correct its name") from error
        raise InputError(f"{title}: {api.explain(error, 'get on configmaps')}") from error
    text = (found.get("data") or {}).get(key)
    if not isinstance(text, str):
        raise InputError(f"{title} has no key {key!r}; put the counters there")
    return text
