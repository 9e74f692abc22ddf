"""The GPU Operator's labels on a node, through a pause of its clients and their return."""

import asyncio
import contextlib
import copy
import re
from types import SimpleNamespace

from fuzz.parser import KIB, MIB, Parser, printed, refused
from gpuwarden.base.errors import ActionError
from gpuwarden.integrations.kubernetes.gpu_operator import labels
from gpuwarden.integrations.kubernetes.gpu_operator.clients import OperatorClients

# The API server takes no other label.
_LABEL = re.compile(r"((?:[a-z0-9.-]{1,253}/)?[\w.-]{1,63})=([\w.-]{0,63})", re.ASCII)
_SETTINGS = SimpleNamespace(gpu_operator=True, has_api=True, node="gpu1")
_loop = asyncio.new_event_loop()


class _Cluster:
    """One node without pods, in place of the connection and its client."""

    def __init__(self, node_labels: dict[str, str], returning: str) -> None:
        self.metadata = {"name": "gpu1", "resourceVersion": "1", "labels": dict(node_labels)}
        self.metadata["annotations"] = {labels.RETURNING: returning}

    def session(self, *_):
        return contextlib.nullcontext(self)

    async def get(self, _):
        return {"metadata": {key: copy.copy(value) for key, value in self.metadata.items()}}

    async def list(self, *_, **__):
        return {}, "1"

    async def patch(self, _, body, **__):
        for kind in ("labels", "annotations"):
            merged = self.metadata[kind] | body.get("metadata", {}).get(kind, {})
            self.metadata[kind] = {key: each for key, each in merged.items() if each is not None}


async def _pause_and_resume(before: dict[str, str], returning: str) -> bool:
    cluster = _Cluster(before, returning)
    clients = OperatorClients(_SETTINGS, lambda: True, cluster, lambda: 0.0)
    try:
        await clients.check_layout(())
    except ActionError as error:
        refused(error)
    try:
        pause = await clients.survey()
    except ActionError as error:
        assert cluster.metadata["labels"] == before
        return refused(error)
    if pause:
        assert await pause.advance() == []
        assert labels.RUNNING not in (cluster.metadata["labels"][e.label] for e in pause.operands)
    await clients.resume()
    labels.needs_cordon(await cluster.get(""))
    assert not await clients.review()
    own = {each.label for each in labels.OPERANDS if before.get(each.label) == labels.PAUSED}
    assert cluster.metadata["labels"] == before | dict.fromkeys(own, labels.RUNNING)
    return bool(pause)


def node_labels(data: bytes) -> bool:
    found = filter(None, map(_LABEL.fullmatch, printed(data).split()))
    return _loop.run_until_complete(_pause_and_resume(dict(e.groups() for e in found), ""))


def returning_annotation(data: bytes) -> bool:
    running = {each.label: labels.RUNNING for each in labels.OPERANDS}
    return _loop.run_until_complete(_pause_and_resume(running, printed(data)))


_PLUGIN, _DRIVER = labels.PLUGIN.label, labels.DRA_DRIVER.label
_SEEDS = (
    f"{_PLUGIN}=true\n{_DRIVER}={labels.PAUSED}\n{labels.DISCOVERY.label}=false\n",
    f"{_PLUGIN}=true\n{labels.MIG_CONFIG}=all-1g.10gb\n{labels.MIG_MANAGER}=true\n",
    f"{_PLUGIN}={labels.PAUSED}_paused-for-driver-upgrade\n{_DRIVER}=paused-for-mig-change\n",
)
# The API server takes 256 KiB of annotations, and objects of 3 MiB.
PARSERS = [
    Parser(node_labels, _SEEDS, 3 * MIB),
    Parser(returning_annotation, [f"{_PLUGIN} {_DRIVER}"], 256 * KIB),
]
