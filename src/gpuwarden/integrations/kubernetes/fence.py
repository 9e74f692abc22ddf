"""Keeps new pods off GPUs by the narrowest means that the cluster has."""

import contextlib
import logging
from collections.abc import AsyncGenerator, Callable, Sequence

from msgspec.structs import replace

from gpuwarden.base.errors import ActionError
from gpuwarden.base.timeouts import up_to
from gpuwarden.integrations.kubernetes import api, device_rules, node_fence, resource_slices
from gpuwarden.integrations.kubernetes.connection import Connection
from gpuwarden.integrations.kubernetes.device_names import is_hami_id, parse_plugin_id
from gpuwarden.integrations.kubernetes.device_rules import DeviceRules, Rule, rules_kept_for
from gpuwarden.integrations.kubernetes.dra_driver import DraDriver
from gpuwarden.integrations.kubernetes.gpu_operator.labels import needs_cordon
from gpuwarden.integrations.kubernetes.node import check_may_patch, patch_node, read_node
from gpuwarden.integrations.kubernetes.node_fence import Mark, own_reason
from gpuwarden.integrations.kubernetes.offered_devices import (
    OfferedDevice,
    devices_in,
    reduce_offers,
)
from gpuwarden.integrations.kubernetes.settings import KubernetesSettings
from gpuwarden.integrations.kubernetes.state import KubernetesState
from gpuwarden.model.fencing import QUARANTINE, Scope
from gpuwarden.repair.fences import Applied, Fence

log = logging.getLogger(__name__)

RULES_TIMEOUT = 4.0
# Under dynamic MIG one GPU has some 25 devices. More rules would take too long to write.
MAX_RULES = 120
_NODE_RIGHTS = "get and patch on nodes"


class KubernetesFence(Fence):
    """Taints a DRA driver's devices where that is enough, and else the node.

    It removes one means only once the other stands.
    """

    name = "kubernetes"
    earlier_names = ("cordon",)

    def __init__(
        self,
        settings: KubernetesSettings,
        state: Callable[[], KubernetesState | None],
        connection: Connection,
        driver: DraDriver,
        has_own_plugin: bool,
    ) -> None:
        self._settings, self._state, self._connection = settings, state, connection
        self._driver, self._has_own_plugin = driver, has_own_plugin
        self._rules = DeviceRules(settings, driver.context.clock)
        self._mark = Mark.CORDON if settings.cordon else Mark.TAINT
        # The rules that were last chosen for a scope, and whether any are known to stand.
        self._chosen: Sequence[Rule] = ()
        self._has_rules = False

    @property
    def is_out_of_sight(self) -> bool:
        return self._state() is None

    def describe(self, scope: Scope) -> str:
        if names := [each.device[1] for each in self._chosen if each.device]:
            which = f"{len(names)} DRA devices" if names[1:] else f"the DRA device {names[0]}"
            return f"taint {which} of the Kubernetes node {self._settings.node}"
        return f"{self._mark.name.lower()} the Kubernetes node {self._settings.node}"

    async def is_needed(self, scope: Scope) -> bool:
        if self._state() is None:
            return False
        # Rules stay while their driver is stopped, since it offers the devices again at once.
        if not self._has_own_plugin or scope.is_whole_node or self._has_rules:
            return True
        return await self._driver.is_present()

    async def check(self, scope: Scope) -> None:
        async with self._session() as client:
            node = await read_node(client, self._settings.node)
            # Rules can fail at any time, and the node's taint then takes over.
            await check_may_patch(client, self._settings.node)
            self._chosen = ()
            async with _trying_rules():
                self._chosen = await self._choose(
                    client, node, scope, await self._rules.read(client)
                )

    async def find(self) -> str | None:
        async with self._session() as client:
            node = await read_node(client, self._settings.node)
            return _reason_of(node, await self._rules.read(client) or ())

    async def apply(self, scope: Scope) -> Applied:
        async with self._session() as client:
            node = await read_node(client, self._settings.node)
            present: Sequence[Rule] = ()
            chosen: Sequence[Rule] = ()
            async with _trying_rules():
                readable = await self._rules.read(client)
                present = readable or ()
                scope = _keeping_quarantine(scope, node, present)
                wanted = await self._choose(client, node, scope, readable)
                await self._rules.write(client, node, wanted, present)
                chosen = wanted
            self._chosen, self._has_rules = chosen, bool(chosen)
            if chosen:
                has_stood = {each.device for each in chosen} <= {each.device for each in present}
            else:
                reason = _keeping_quarantine(scope, node, present).reason
                # No DaemonSet's pod is kept out by a cordon.
                mark = Mark.CORDON if needs_cordon(node) else self._mark
                node = await _set_mark(client, node, mark, reason)
                # Whoever has cordoned the node may undo that, so the rules stay.
                if mark is Mark.CORDON and node_fence.has_foreign_cordon(node):
                    return Applied.FOREIGN
                has_stood = own_reason(node) is not None
            # Not at once, since the scheduler may learn of the removal first.
            if has_stood and not scope.is_partial:
                await self._remove_the_rest(client, node, present)
        return Applied.STANDING if has_stood or own_reason(node) is not None else Applied.NEW

    async def lift(self) -> None:
        async with self._session() as client:
            await _set_mark(client, await read_node(client, self._settings.node), None)
        async with self._session(device_rules.RIGHTS) as client:
            await self._rules.delete(client, await self._rules.read(client) or ())
        self._has_rules = False

    async def obstacle_to_rules(self) -> str | None:
        """Say why a DRA driver's GPUs cannot be fenced singly. None if the node has no driver."""
        with contextlib.suppress(ActionError):
            async with self._session() as client:
                node = await read_node(client, self._settings.node)
                if not await self._offers(client):
                    return None
                if self._has_other_plugin(node):
                    return "a device plugin hands out GPUs beside the DRA driver"
                if await self._rules.read(client) is None:
                    return self._rules.obstacle
                return "" if await self._rules.have_effect(client) else self._rules.gate_obstacle
        return None

    def _session(
        self, rights: str = _NODE_RIGHTS
    ) -> contextlib.AbstractAsyncContextManager[api.Client]:
        return self._connection.session("fencing the node", rights)

    async def _choose(
        self, client: api.Client, node: api.Body, scope: Scope, present: Sequence[Rule] | None
    ) -> list[Rule]:
        """Return the rules that cover `scope`, or none if it takes the whole node."""
        if present is None or scope.is_whole_node or self._has_other_plugin(node):
            return []
        offered = await self._offers(client)
        if not ((offered or present) and await self._rules.have_effect(client)):
            return []
        if not offered:  # the node's taint could keep the driver's pod from coming back
            return rules_kept_for(scope, present) or []
        devices = devices_in(scope, offered) or {}
        return self._rules.wanted(scope, devices) if len(devices) <= MAX_RULES else []

    async def _remove_the_rest(
        self, client: api.Client, node: api.Body, present: Sequence[Rule]
    ) -> None:
        # What cannot be removed now only fences too much, and the next call tries again.
        with contextlib.suppress(api.ApiError):
            if self._chosen:
                await _set_mark(client, node, None)
            names = {each.name for each in self._chosen}
            await self._rules.delete(client, (each for each in present if each.name not in names))

    async def _offers(self, client: api.Client) -> list[OfferedDevice]:
        slices = await resource_slices.list_slices(client, self._settings.node, reduce_offers)
        return [device for each in slices for device in each]

    def _has_other_plugin(self, node: api.Body) -> bool:
        """Whether a device plugin, which heeds no rule, may hand out the GPUs too."""
        if self._has_own_plugin:
            return False
        # The capacity stays for five minutes after a plugin has stopped, which covers a restart.
        capacity = (node.get("status") or {}).get("capacity") or {}
        if any(key.startswith("nvidia.com/") and count != "0" for key, count in capacity.items()):
            return True
        state = self._state()
        listed = state.listing.since if state and state.listing else ()
        ids = (each.device for each in listed if isinstance(each.device, str))
        return any(parse_plugin_id(each) or is_hami_id(each) for each in ids)


async def _set_mark(
    client: api.Client, node: api.Body, mark: Mark | None, reason: str = ""
) -> api.Body:
    """Leave `mark` as the agent's only one. Returns the node as it was just before."""
    return await patch_node(client, node, lambda latest: node_fence.patch_for(latest, mark, reason))


@contextlib.asynccontextmanager
async def _trying_rules() -> AsyncGenerator[None]:
    """End the block if it is refused or slow, while there is still time to taint the node."""
    async with up_to(RULES_TIMEOUT):
        try:
            yield
        except api.ApiError as error:
            log.debug("DeviceTaintRules cannot be used now: %s", error)


def _keeping_quarantine(scope: Scope, node: api.Body, rules: Sequence[Rule]) -> Scope:
    """Keep the reason by which a restarted agent knows its quarantine, until it knows more."""
    earlier = _reason_of(node, rules) or ""
    would_hide = earlier.startswith(QUARANTINE) and not scope.reason.startswith(QUARANTINE)
    return replace(scope, reason=earlier) if scope.is_partial and would_hide else scope


def _reason_of(node: api.Body, rules: Sequence[Rule]) -> str | None:
    """Return the reason of what stands. While two differ, that of a quarantine goes first."""
    reasons = [own_reason(node), *(each.reason for each in rules if each.device)]
    found = [each for each in reasons if each is not None]
    return max(found, key=lambda each: each.startswith(QUARANTINE), default=None)
