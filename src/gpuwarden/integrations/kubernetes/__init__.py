"""Kubernetes: names the pods that hold devices, reports health, and can be the device plugin."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from msgspec.structs import replace

from gpuwarden.base.errors import InputError
from gpuwarden.base.patterns import Pattern
from gpuwarden.integrations import Context, Environment, Integration, Parts, Validation
from gpuwarden.integrations.kubernetes import settings as defaults
from gpuwarden.integrations.kubernetes.settings import (
    OPTIONS,
    KubernetesSettings,
    PluginSettings,
    Sharing,
)
from gpuwarden.model.output import Output

if TYPE_CHECKING:
    from gpuwarden.model.fleet import Fleet

# The options that need the API server, and what an error calls them.
_NEED_API = {
    "pod_metadata": "pod metadata",
    "pod_labels": "pod metadata",
    "node_events": "--node-events",
    "node_condition": "--node-condition",
    "node_summary": "--node-summary",
    "repair_requests": "--repair-requests",
    "gpu_operator": "--gpu-operator",
}
_SWITCHES = (
    *("node_events", "node_condition", "node_summary", "repair_requests"),
    *("auto_reset", "auto_reset_evict", "quarantine", "restore_layout"),
)


@dataclasses.dataclass(frozen=True)
class KubernetesIntegration(Integration):
    """Each part, and its libraries, is loaded only if it is turned on."""

    options = OPTIONS
    default_socket = defaults.DEFAULT_SOCKET
    default_namespace = defaults.DEFAULT_NAMESPACE
    parse_namespace = staticmethod(defaults.parse_namespace)

    settings: KubernetesSettings
    plugin: PluginSettings | None
    node_events: bool
    node_condition: bool
    node_summary: bool
    repair_requests: bool
    auto_reset: bool
    auto_reset_evict: bool
    quarantine: bool
    restore_layout: bool
    # Exists while the node may have a summary.
    summary_marker: Path

    @classmethod
    def configure(cls, values: Mapping[str, Any], environment: Environment) -> Self:
        if values["dcgm_only"] and values["device_plugin"]:
            raise InputError("--dcgm-only excludes --device-plugin; choose one")
        settings = _settings(values, environment)
        plugin = _plugin_settings(values, environment) if values["device_plugin"] else None
        name = "summary-published" + (".simulated" if environment.is_simulated else "")
        marker = values["state_dir"] / name
        return cls(settings, plugin, summary_marker=marker, **{e: values[e] for e in _SWITCHES})

    @staticmethod
    @contextlib.contextmanager
    def open_fleet(kubeconfig: Path | None, context: str | None) -> Iterator["Fleet"]:
        """Open a user's client of a cluster, with kubectl's defaults. Raises InputError."""
        from gpuwarden.integrations.kubernetes.cluster.client import FleetClient
        from gpuwarden.integrations.kubernetes.kubeconfig.files import load_access

        with contextlib.closing(FleetClient(load_access(kubeconfig, context, os.environ))) as fleet:
            yield fleet

    def build(self, context: Context) -> Parts:
        from gpuwarden.integrations.kubernetes.connection import Connection
        from gpuwarden.integrations.kubernetes.dra_driver import DraDriver
        from gpuwarden.integrations.kubernetes.evictor import PodEvictor
        from gpuwarden.integrations.kubernetes.fence import KubernetesFence
        from gpuwarden.integrations.kubernetes.fence_findings import about_fences
        from gpuwarden.integrations.kubernetes.fleet import LeaseLimiter, PauseConfigMap
        from gpuwarden.integrations.kubernetes.gpu_operator import operator_parts
        from gpuwarden.integrations.kubernetes.rights import about_rights
        from gpuwarden.integrations.kubernetes.source import KubernetesSource

        settings, has_plugin = self.settings, self.plugin is not None
        source = KubernetesSource(settings, context)
        if settings.has_demo_api:
            return Parts(owner_sources=[source], findings=[source.findings])
        connection = Connection(settings, context.tasks)
        driver = DraDriver(settings, source.state, context, connection)
        fence = KubernetesFence(settings, source.state, connection, driver, has_plugin)
        is_automatic = self.auto_reset or self.quarantine

        def is_in_use() -> bool:
            return source.state() is not None and not settings.is_demo

        def counts() -> bool:
            return is_automatic and bool(context.status().gpus)

        about = partial(about_fences, settings, is_in_use, fence, self.quarantine, self.auto_reset)
        # Also without a kubelet: a fence in the journal must be lifted, and a DRA driver noticed.
        own = Parts(
            owner_sources=[source],
            fences=[fence],
            limiters=[LeaseLimiter(settings, connection, context.clock, is_in_use, counts)],
            pause_switches=[PauseConfigMap(settings, connection, is_in_use)],
            evictors=[PodEvictor(settings, source.state)],
            mig_guards=[driver.guard_mig],
            findings=[
                source.findings,
                partial(about_rights, settings, source.state, self._actions()),
                about,
            ],
        )
        return Parts.join((own, operator_parts(settings, source.state, connection, context)))

    def _actions(self) -> dict[str, bool]:
        """Return what `doctor` checks the rights for, each with whether the options need it."""
        from gpuwarden.integrations.kubernetes import rights

        actions = {rights.EVICT: self.auto_reset_evict, rights.READ_PODS: False}
        if self.plugin is None or self.quarantine:
            actions[rights.FENCE] = self.auto_reset or self.quarantine
        if self.auto_reset or self.quarantine:
            actions |= dict.fromkeys((rights.COUNT, rights.READ_PAUSE), self.quarantine)
        if self.node_events:
            actions[rights.WRITE_EVENTS] = True
        if self.repair_requests:
            actions[rights.SERVE_REQUESTS] = True
        if self.restore_layout:
            actions.setdefault(rights.READ_PAUSE, False)
        return actions

    def outputs(self, context: Context) -> Sequence[Output]:
        outputs = list(self.oneshot_outputs(context))
        if self.node_events:
            from gpuwarden.integrations.kubernetes.pod_events import PodEvents

            outputs.append(PodEvents(self.settings, context))
        if self.node_condition:
            from gpuwarden.integrations.kubernetes.node_reports import NodeCondition

            outputs.append(NodeCondition(self.settings, context))
        if self.node_summary:
            from gpuwarden.integrations.kubernetes.summary import SummaryWriter

            marker, requests = self.summary_marker, self.repair_requests
            outputs.append(SummaryWriter(self.settings, context, marker, takes_requests=requests))
        elif self.settings.has_api:
            from gpuwarden.integrations.kubernetes.summary_annotation import SummaryRemoval

            outputs.append(SummaryRemoval(self.settings, context, self.summary_marker))
        if self.repair_requests:
            from gpuwarden.integrations.kubernetes.repair_requests.service import RepairRequests

            outputs.append(RepairRequests(self.settings, context))
        if self.plugin:
            from gpuwarden.integrations.kubernetes.plugin.plugin import DevicePlugin

            outputs.append(DevicePlugin(self.plugin, context))
        return outputs

    def oneshot_outputs(self, context: Context) -> Sequence[Output]:
        if not self.node_events:
            return ()
        from gpuwarden.integrations.kubernetes.node_reports import NodeEvents

        return [NodeEvents(self.settings, context)]

    def validate(self, result: Validation) -> None:
        from gpuwarden.base.yaml_files import read_yaml

        if kubeconfig := self.settings.kubeconfig:
            result.checked.append("syntax of the kubeconfig")
            try:
                read_yaml(kubeconfig.expanduser())
            except InputError as error:  # the agent would start without it
                result.warnings.append(str(error))

    def with_demo_kubelet(self, socket: Path, kubeconfig: Path | None = None) -> Self:
        """Take the pods from the demo's kubelet, and their metadata from its API server, if any.

        They are invented, so no cluster is asked.
        """
        settings = replace(self.settings, socket=socket, has_api=False, watch_pods=False)
        if kubeconfig:
            settings = replace(settings, kubeconfig=kubeconfig, watch_pods=True, has_demo_api=True)
        return dataclasses.replace(self, settings=settings)

    def with_pod_labels(self, patterns: tuple[Pattern, ...]) -> Self:
        """Watch the pods, and put the labels that match on the owners."""
        settings = replace(self.settings, watch_pods=True, pod_labels=patterns)
        return dataclasses.replace(self, settings=settings)

    async def read_config_map(self, namespace: str, name: str, key: str) -> str:
        """Read one key of a ConfigMap. Raises InputError."""
        from gpuwarden.integrations.kubernetes.api import read_config_map

        return await read_config_map(self.settings.kubeconfig, namespace, name, key)


def _settings(values: Mapping[str, Any], environment: Environment) -> KubernetesSettings:
    variables = environment.variables
    path, kubeconfig = values["kubelet_socket"], values["kubeconfig"]
    needs_api = next((what for key, what in _NEED_API.items() if values[key]), None)
    is_asked_for = path or kubeconfig or needs_api or values["device_plugin"] or values["demo"]
    is_off_by_default = environment.is_simulated and not is_asked_for
    in_pod = "KUBERNETES_SERVICE_HOST" in variables and os.access(
        defaults.SERVICE_ACCOUNT_TOKEN, os.R_OK
    )
    # A developer's $KUBECONFIG must not get a real node fenced for a simulated GPU.
    may_inherit = needs_api or not environment.is_simulated
    if may_inherit and not kubeconfig and not in_pod and variables.get("KUBECONFIG"):
        kubeconfig = Path(variables["KUBECONFIG"].partition(os.pathsep)[0])
    if needs_api and not (kubeconfig or in_pod):
        raise InputError(
            f"{needs_api} needs the API server; give --kubeconfig, or run in a pod that has a "
            "service account token"
        )
    host_name = next(iter(environment.host_names), "")
    is_off = is_off_by_default or path == "off"
    return KubernetesSettings(
        socket=None if is_off else Path(path or defaults.DEFAULT_SOCKET),
        socket_is_configured=path is not None,
        # --node-name only labels the series; Kubernetes may know the node by another name.
        node=variables.get("NODE_NAME") or values["node_name"] or host_name,
        kubeconfig=kubeconfig,
        has_api=bool(kubeconfig or in_pod),
        watch_pods=values["pod_metadata"] or bool(values["pod_labels"]),
        pod_labels=values["pod_labels"],
        node_name_from_pod=values["node_name_from_pod"],
        is_off_by_default=is_off_by_default,
        is_demo=values["demo"],
        namespace=values["fleet_namespace"] or _own_namespace(in_pod=in_pod and not kubeconfig),
        cordon=values["cordon"],
        gpu_operator=values["gpu_operator"],
    )


def _own_namespace(*, in_pod: bool) -> str:
    with contextlib.suppress(OSError):
        if in_pod:
            return defaults.SERVICE_ACCOUNT_TOKEN.with_name("namespace").read_text().strip()
    return defaults.DEFAULT_NAMESPACE


def _plugin_settings(values: Mapping[str, Any], environment: Environment) -> PluginSettings:
    limit = defaults.MAX_MPS_CLIENTS
    if values["sharing"] is Sharing.MPS and values["replicas"] > limit:
        raise InputError(f"MPS serves {limit} clients at most; give fewer --replicas")
    keys = ("mig_strategy", "replicas", "sharing", "rename_shared", "allocate_by", "cdi_kind")
    return PluginSettings(
        folder=values["device_plugin_dir"],
        host_root=environment.driver_root,
        **{key: values[key] for key in (*keys, "driver_dir", "mps_pipe_dir", "mps_control")},
    )
