"""What the agents of a cluster share: the places within --quarantine-limit, and the pause.

A place is a Lease with a number below the limit in its name, so only one node can create it. Each
GPU node also has a Lease that only counts it. Kubernetes deletes both with their node.
"""

import math
import random
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import NamedTuple

from gpuwarden.base.errors import ActionError
from gpuwarden.base.text import brief, first_few
from gpuwarden.integrations.kubernetes import api
from gpuwarden.integrations.kubernetes.connection import Connection
from gpuwarden.integrations.kubernetes.node import NODE_LABEL, owned_by, read_node, short_name
from gpuwarden.integrations.kubernetes.settings import (
    LEASE_LABEL,
    PAUSE,
    KubernetesSettings,
    pause_path,
)
from gpuwarden.model.fencing import Limit, Scope
from gpuwarden.repair.fences import Limiter, NoRightsError

_PLACE, _MEMBER = "place", "node"
# After a bad release, every node of the fleet asks for the count and for a place.
COUNT_PERIOD, RETRY_PAUSE = 120.0, 10.0
_NAMES_SHOWN = 5


class _Lease(NamedTuple):
    name: str
    uid: str
    kind: str
    holder: str


@dataclass(eq=False)
class LeaseLimiter(Limiter):
    """Holds this node's place within the limit, as a Lease."""

    settings: KubernetesSettings
    connection: Connection
    clock: Callable[[], float]
    is_in_use: Callable[[], bool]
    # Whether this is one of the GPU nodes that the limit is a share of.
    counts: Callable[[], bool]
    _fleet_size: int = 0
    _count_at: float = -math.inf
    _refusal: str | None = None
    _retry_at: float = -math.inf

    async def hold(self, limit: Limit, scope: Scope) -> str | None:
        if not self.is_in_use():
            return None
        if self._refusal and self.clock() < self._retry_at:
            return self._refusal
        async with self.connection.session("the fleet's limit", self._rights) as client:
            places = await self._own_places(client, registers=True)
            # A request that had timed out may have landed after the next one.
            await self._delete(client, places[1:])
            self._refusal = None if places else await self._take_place(client, limit)
        self._retry_at = self.clock() + RETRY_PAUSE
        return self._refusal

    async def release(self) -> None:
        self._refusal = None
        if self.is_in_use():
            async with self.connection.session("the fleet's limit", self._rights) as client:
                await self._delete(client, await self._own_places(client, registers=self.counts()))

    @property
    def _rights(self) -> str:
        return f"get on nodes, and list, create and delete on leases in {self.settings.namespace}"

    @property
    def _path(self) -> str:
        return f"/apis/coordination.k8s.io/v1/namespaces/{self.settings.namespace}/leases"

    async def _own_places(self, client: api.Client, *, registers: bool) -> list[_Lease]:
        """List this node's places. If it `registers`, also see to it that the node is counted."""
        name = short_name(self.settings.node)
        own = await self._list(client, f"{NODE_LABEL}={name}")
        if registers and not any(each.kind == _MEMBER for each in own):
            await self._create(client, _MEMBER, name)
        return [each for each in own if each.kind == _PLACE]

    async def _take_place(self, client: api.Client, limit: Limit) -> str | None:
        lost: set[str] = set()
        while True:
            places = await self._list(client, f"{LEASE_LABEL}={_PLACE}")
            if any(each.holder == self.settings.node for each in places):
                return None
            # No limit is below 1, so the first fault needs no count.
            most = limit.of(await self._count(client) if places and limit.is_percentage else 0)
            number = _free_number({each.name for each in places}, lost, most)
            if number is None:
                return _describe([each.holder for each in places], most)
            if await self._create(client, _PLACE, number):
                return None
            lost.add(_name(_PLACE, number))

    async def _count(self, client: api.Client) -> int:
        if self.clock() >= self._count_at:
            self._fleet_size = len(await self._list(client, f"{LEASE_LABEL}={_MEMBER}"))
            self._count_at = self.clock() + COUNT_PERIOD
        return self._fleet_size

    async def _list(self, client: api.Client, labels: str) -> list[_Lease]:
        with api.ignoring(api.NOT_FOUND):
            return sorted((await client.list(self._path, "", _reduce, labels))[0].values())
        return []

    async def _create(self, client: api.Client, kind: str, key: str | int) -> bool:
        """Return False if the Lease exists already."""
        node = self.settings.node
        try:
            owner = await read_node(client, node)
        except ActionError as error:  # the agent's own plugin has never needed the right name
            raise NoRightsError(str(error)) from error
        metadata = {
            "name": _name(kind, key),
            "labels": {LEASE_LABEL: kind, NODE_LABEL: short_name(node)},
            "ownerReferences": owned_by(owner),
        }
        try:
            await client.create(
                self._path, {"metadata": metadata, "spec": {"holderIdentity": node}}
            )
        except api.ApiError as error:
            if error.code == api.NOT_FOUND:
                raise NoRightsError(
                    f"there is no namespace {self.settings.namespace}; create it, or give "
                    "--fleet-namespace"
                ) from error
            if error.code != api.CONFLICT:
                raise
            return False
        return True

    async def _delete(self, client: api.Client, leases: Collection[_Lease]) -> None:
        for each in leases:
            # By now another node may have a place of that name.
            with api.ignoring(api.NOT_FOUND, api.CONFLICT):
                await client.delete(f"{self._path}/{each.name}", each.uid)


def _name(kind: str, key: str | int) -> str:
    return f"gpuwarden-{kind}-{key}"


def _free_number(taken: Collection[str], lost: Collection[str], most: int) -> int | None:
    """Choose a number such that nodes which choose at the same time cannot exceed `most`."""
    free = [number for number in range(most) if _name(_PLACE, number) not in taken]
    # Places from a higher limit count too, so each takes one of the highest numbers away.
    free = [each for each in free[: max(0, most - len(taken))] if _name(_PLACE, each) not in lost]
    # At random, so that few of the nodes that ask at once have to try again.
    return random.choice(free) if free else None


def _describe(holders: Collection[str], most: int) -> str:
    names = first_few(sorted(set(holders)), _NAMES_SHOWN)
    return f"{most} allowed, held by {names or 'other Leases'}"


def _reduce(body: api.Body) -> _Lease:
    metadata, holder = body["metadata"], (body.get("spec") or {}).get("holderIdentity", "")
    return _Lease(
        metadata["name"], metadata["uid"], metadata["labels"].get(LEASE_LABEL, ""), holder
    )


@dataclass(eq=False)
class PauseConfigMap:
    """A switch that pauses automation while a ConfigMap exists. Its key `reason` is shown."""

    settings: KubernetesSettings
    connection: Connection
    is_in_use: Callable[[], bool]

    async def __call__(self) -> str | None:
        if not self.is_in_use():
            return None
        namespace = self.settings.namespace
        rights = f"get on the ConfigMap {PAUSE} in {namespace}"
        async with self.connection.session("the fleet's pause", rights) as client:
            with api.ignoring(api.NOT_FOUND):
                found = await client.get(pause_path(namespace))
                reason = brief((found.get("data") or {}).get("reason", ""))
                why = f" ({reason})" if reason else ""
                return f"the ConfigMap {namespace}/{PAUSE} exists{why}; delete it to resume"
        return None
