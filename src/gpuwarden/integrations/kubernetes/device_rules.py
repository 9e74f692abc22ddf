"""Keeps new ResourceClaims off single devices, with a DeviceTaintRule for each."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from gpuwarden.integrations.kubernetes import api
from gpuwarden.integrations.kubernetes.device_names import parse_dra_name
from gpuwarden.integrations.kubernetes.node import NODE_LABEL, owned_by, short_name
from gpuwarden.integrations.kubernetes.node_fence import TAINT, TAINT_REASON, is_own_taint
from gpuwarden.integrations.kubernetes.offered_devices import OfferedDevice
from gpuwarden.integrations.kubernetes.replies import annotations_of
from gpuwarden.integrations.kubernetes.settings import KubernetesSettings
from gpuwarden.integrations.kubernetes.state import NVIDIA_DRA_DRIVER
from gpuwarden.model.devices import Gpu
from gpuwarden.model.fencing import Scope

RIGHTS = "list, create, patch and delete on devicetaintrules"
_GPU = "gpuwarden/gpu"
# The GPU of a rule that was made for only some of that GPU's devices.
_SLICES_OF = "slices of "
_VERSIONS = [f"resource.k8s.io/{each}" for each in ("v1", "v1beta2", "v1beta1", "v1alpha3")]
# How long the agent goes by what it has learnt about the cluster.
RECHECK_PERIOD = 60.0


class Rule(NamedTuple):
    """One of the agent's rules. `device` is None if an edit has left it without effect."""

    name: str
    device: tuple[str, str] | None
    gpu: str
    reason: str


class DeviceRules:
    """This node's rules. Its coroutines raise what `api.Client` raises."""

    def __init__(self, settings: KubernetesSettings, clock: Callable[[], float]) -> None:
        self._settings, self._clock = settings, clock
        self._node = short_name(settings.node)
        # Why `read` has last returned None, and `have_effect` False.
        self.obstacle = self.gate_obstacle = ""
        self._version: str | None = None
        self._search_at = self._gate_check_at = -math.inf
        self._has_seen_rules = False

    async def read(self, client: api.Client) -> list[Rule] | None:
        """List the rules. None if the cluster serves none, or has never let the agent see one."""
        if self._version is None and self._clock() < self._search_at:
            return None
        known, selector = self._version, f"{NODE_LABEL}={self._node}"
        obstacle = "the cluster does not serve DeviceTaintRules"
        for version in sorted(_VERSIONS, key=lambda each: each != known):
            try:
                found, _ = await client.list(_path(version), "", _reduce, labels=selector)
            except api.ApiError as error:
                if error.code == api.FORBIDDEN and not self._has_seen_rules:
                    obstacle = api.forbidden(RIGHTS)
                    break
                if error.code != api.NOT_FOUND:
                    raise
            else:
                self._version, self._has_seen_rules = version, bool(found)
                return list(found.values())
        self._version, self.obstacle = None, obstacle
        self._search_at = self._clock() + RECHECK_PERIOD
        return None

    async def have_effect(self, client: api.Client) -> bool:
        """Whether the feature gate is on. Without it, rules are accepted and then ignored."""
        if self._clock() >= self._gate_check_at:
            try:
                is_on = await self._keeps_taints(client)
                self.gate_obstacle = "" if is_on else "the feature gate DRADeviceTaints is off"
            except api.ApiError as error:
                if error.code not in (api.FORBIDDEN, api.NOT_FOUND):
                    raise
                self.gate_obstacle = api.explain(error, "create on resourceslices")
            self._gate_check_at = self._clock() + RECHECK_PERIOD
        return not self.gate_obstacle

    def wanted(self, scope: Scope, devices: Mapping[OfferedDevice, Gpu]) -> list[Rule]:
        return [
            Rule(
                f"gpuwarden.{self._node}.{each.name}",
                (each.pool, each.name),
                gpu.uuid if gpu in scope.gpus else _SLICES_OF + gpu.uuid,
                scope.reason,
            )
            for each, gpu in devices.items()
        ]

    async def write(
        self, client: api.Client, node: api.Body, wanted: Iterable[Rule], present: Iterable[Rule]
    ) -> None:
        """Create or correct the `wanted` rules."""
        by_name = {each.name: each for each in present}
        for rule in wanted:
            if rule.name not in by_name:
                await client.create(_path(self._version), self._body(rule, node))
            elif rule != by_name[rule.name]:
                await client.patch(f"{_path(self._version)}/{rule.name}", self._body(rule, node))
            self._has_seen_rules = True

    async def delete(self, client: api.Client, rules: Iterable[Rule]) -> None:
        for rule in rules:
            with api.ignoring(api.NOT_FOUND):
                await client.delete(f"{_path(self._version)}/{rule.name}")

    async def _keeps_taints(self, client: api.Client) -> bool:
        """Try a ResourceSlice in a dry run. Only with the gate does its device keep a taint."""
        if self._version == _VERSIONS[0]:
            return True

        async def create(root: str) -> api.Body:
            facts = {"taints": [TAINT]}
            device = {"name": "test", **({"basic": facts} if root.endswith("v1beta1") else facts)}
            pool = {"name": "test", "resourceSliceCount": 1}
            spec = {"driver": "gpuwarden", "nodeName": self._settings.node, "pool": pool}
            body = {
                "metadata": {"generateName": "gpuwarden-"},
                "spec": spec | {"devices": [device]},
            }
            return await client.create(f"{root}/resourceslices", body, dryRun="All")

        (kept,) = (await api.first_found(api.DRA_APIS, create))["spec"]["devices"]
        return bool(kept.get("basic", kept).get("taints"))

    def _body(self, rule: Rule, node: api.Body) -> api.Body:
        assert rule.device
        pool, device = rule.device
        metadata = {
            "name": rule.name,
            "labels": {NODE_LABEL: self._node},
            "annotations": {TAINT_REASON: rule.reason, _GPU: rule.gpu},
            "ownerReferences": owned_by(node),
        }
        selector = {"driver": NVIDIA_DRA_DRIVER, "pool": pool, "device": device}
        spec = {"deviceSelector": selector, "taint": TAINT}
        kind = {"apiVersion": self._version, "kind": "DeviceTaintRule"}
        return kind | {"metadata": metadata, "spec": spec}


def rules_kept_for(scope: Scope, present: Sequence[Rule]) -> list[Rule] | None:
    """Return the rules that were made for all of `scope`, for as long as the driver is away."""
    kept: list[Rule] = []
    for gpu in scope.all_gpus:
        names = (gpu.uuid,) if gpu in scope.gpus else (gpu.uuid, _SLICES_OF + gpu.uuid)
        own = [each for each in present if each.device and each.gpu in names]
        # After a reboot, the same name may mean another GPU.
        addresses = (parse_dra_name(each.device[1]) for each in own if each.device)
        if not (gpu.uuid and own) or any(e and gpu.minor not in (None, e.minor) for e in addresses):
            return None
        kept += (each._replace(reason=scope.reason) for each in own)
    return kept


def _path(version: str | None) -> str:
    return f"/apis/{version}/devicetaintrules"


def _reduce(body: api.Body) -> Rule:
    selector, notes = body["spec"].get("deviceSelector") or {}, annotations_of(body)
    works = is_own_taint(body["spec"]["taint"]) and selector.get("driver") == NVIDIA_DRA_DRIVER
    device = (selector.get("pool", ""), selector.get("device", "")) if works else None
    return Rule(body["metadata"]["name"], device, notes.get(_GPU, ""), notes.get(TAINT_REASON, ""))
