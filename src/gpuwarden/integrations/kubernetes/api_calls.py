"""Short calls to the API server, for repairs and `doctor`.

The API client takes several MiB, so it is loaded only at the first such call.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING

from gpuwarden.base.errors import ActionError
from gpuwarden.base.threads import in_thread
from gpuwarden.integrations.kubernetes.settings import KubernetesSettings

if TYPE_CHECKING:
    from gpuwarden.integrations.kubernetes.api import Client

_IMPORT_TIMEOUT = 60.0


def need_api(settings: KubernetesSettings, purpose: str) -> None:
    """Raise ActionError unless the agent has credentials for the API server."""
    if not settings.has_api:
        raise ActionError(
            f"{purpose} needs the API server; give --kubeconfig, or a service account"
        )


@contextlib.asynccontextmanager
async def api_client(settings: KubernetesSettings, rights: str) -> AsyncIterator["Client"]:
    """Open a client for a few calls that need `rights`. Any failure becomes an ActionError."""
    try:
        # That module imports `api` too. The thread keeps a stalled disk from stopping the agent.
        await in_thread(partial(import_module, f"{__package__}.resource_slices"), _IMPORT_TIMEOUT)
    except OSError as error:
        raise ActionError(
            f"cannot read gpuwarden's own files: {error.strerror}; check their disk"
        ) from error
    from gpuwarden.integrations.kubernetes import api

    try:
        async with asyncio.timeout(api.CALL_TIMEOUT), api.connect(settings.kubeconfig) as client:
            yield client
    except ActionError:
        raise
    except Exception as error:  # whatever the client or the credentials raise
        raise ActionError(f"Kubernetes: {api.explain(error, rights)}") from error
