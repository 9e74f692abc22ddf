"""The chart's init container: waits until the GPU Operator has validated the container toolkit.

The validator removes its file when it stops. If a repair has stopped it, only the agent can bring
it back, so the agent must then start without the file.
"""

import asyncio
import contextlib
import os
import signal
import sys
from pathlib import Path

from gpuwarden.integrations.kubernetes import api
from gpuwarden.integrations.kubernetes.gpu_operator import labels
from gpuwarden.integrations.kubernetes.node import read_node
from gpuwarden.integrations.kubernetes.node_fence import is_tainted

_POLL_PERIOD = 1.0
_POLLS_PER_REQUEST = 10
# Enough for a driver to be installed after a reboot.
_POLLS_WHILE_TAINTED = 300


async def wait(ready_file: Path, node_name: str, kubeconfig: Path | None = None) -> str:
    """Return why the agent may start."""
    polls = 0
    while not ready_file.exists():  # noqa: ASYNC240 (nothing else runs here)
        if polls % _POLLS_PER_REQUEST == 0 and (node := await _read(node_name, kubeconfig)):
            if labels.paused(node) or labels.needs_cordon(node):
                return "a repair has paused the GPU Operator's clients, and the agent resumes them"
            if polls >= _POLLS_WHILE_TAINTED and is_tainted(node):
                return "the agent's taint may keep the validator out, and only the agent lifts it"
        polls += 1
        await asyncio.sleep(_POLL_PERIOD)
    return "the GPU Operator has validated the container toolkit"


async def _read(node_name: str, kubeconfig: Path | None) -> api.Body | None:
    try:
        async with api.connect(kubeconfig) as client, asyncio.timeout(api.CALL_TIMEOUT):
            return await read_node(client, node_name)
    except Exception as error:  # the client or the credentials
        print(f"cannot read the node: {api.explain(error, 'get on nodes')}", flush=True)
        return None


if __name__ == "__main__":
    # The first process of a container ignores a signal for which it has no handler.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    print("waiting until the GPU Operator has validated the container toolkit", flush=True)
    with contextlib.suppress(KeyboardInterrupt):
        print(asyncio.run(wait(Path(sys.argv[1]), os.environ["NODE_NAME"])))
        sys.exit(0)
    sys.exit(1)
