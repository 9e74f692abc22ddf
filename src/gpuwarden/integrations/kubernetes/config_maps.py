"""Reads one key of a ConfigMap."""

import asyncio
from pathlib import Path

from gpuwarden.base.errors import InputError
from gpuwarden.integrations.kubernetes import api


async def read_key(kubeconfig: Path | None, namespace: str, name: str, key: str) -> str:
    """Return the text under `key`. Raises InputError."""
    title = f"the ConfigMap {namespace}:{name}"
    try:
        async with asyncio.timeout(api.CALL_TIMEOUT), api.connect(kubeconfig) as client:
            found = await client.get(f"/api/v1/namespaces/{namespace}/configmaps/{name}")
    except Exception as error:  # whatever the client or the credentials raise
        if api.status_code(error) == api.NOT_FOUND:
            raise InputError(f"{title} does not exist; create it, or correct its name") from error
        raise InputError(f"{title}: {api.explain(error, 'get on configmaps')}") from error
    text = (found.get("data") or {}).get(key)
    if not isinstance(text, str):
        raise InputError(f"{title} has no key {key!r}; put the counters there")
    return text
