"""What `gpuwarden cluster` reads and writes: nodes, GpuRepairs and the fleet's pause."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from http import HTTPStatus
from typing import Any

from msgspec import Struct, ValidationError, convert, field, to_builtins

from gpuwarden.base.errors import InputError, did_you_mean
from gpuwarden.base.text import brief, quoted
from gpuwarden.integrations.kubernetes.cluster.nodes import NodeObject, judge, rank
from gpuwarden.integrations.kubernetes.cluster.session import RefusedError, Session
from gpuwarden.integrations.kubernetes.kubeconfig.access import Access
from gpuwarden.integrations.kubernetes.replies import ignoring
from gpuwarden.integrations.kubernetes.settings import (
    DEFAULT_NAMESPACE,
    LEASE_LABEL,
    PAUSE,
    pause_path,
)
from gpuwarden.model.cluster import GROUP, KIND, PATH, PLURAL, VERSION, RepairSpec, RepairStatus
from gpuwarden.model.fleet import (
    Fleet,
    FleetNode,
    FleetNodeState,
    FleetPause,
    FleetStatus,
    NamedRepair,
    UnavailableError,
)

_NODES, _LEASES = "/api/v1/nodes", "/apis/coordination.k8s.io/v1/leases"
_NAME = re.compile(r"[a-z0-9][a-z0-9.-]{0,252}")
_NOT_FOUND, _FORBIDDEN = HTTPStatus.NOT_FOUND, HTTPStatus.FORBIDDEN
_NO_DEFINITION = (
    f"the cluster has no resource {KIND}; upgrade gpuwarden's chart with repair.requests=true"
)
# Each node names its own, so `status` must not ask for any number of them.
_MAX_NAMESPACES_READ = 5


class _Metadata(Struct):
    name: str = ""
    namespace: str = ""


class _Object(Struct):
    metadata: _Metadata = field(default_factory=_Metadata)


class _ConfigMap(Struct):
    data: dict[str, str] = {}


class _Repair(Struct):
    metadata: _Metadata
    spec: RepairSpec
    status: RepairStatus = RepairStatus()

    def named(self) -> NamedRepair:
        return NamedRepair(self.metadata.name, self.spec, self.status)


class FleetClient(Fleet):
    """A cluster, as the user of one context may see and change it."""

    def __init__(self, access: Access) -> None:
        self._context, self._session = access.context, Session(access)

    @property
    def context(self) -> str:
        return self._context

    def close(self) -> None:
        self._session.close()

    def status(self, selector: str) -> FleetStatus:
        nodes = [
            node
            for node, has_gpus in self._list_nodes(selector)
            if has_gpus
            or node.state is not FleetNodeState.NOT_ENABLED
            or node.fenced_for is not None
        ]
        nodes.sort(key=rank)
        now, named = self._session.time, _namespaces_of(nodes)[:_MAX_NAMESPACES_READ]
        found = map(self._read_pause, named or [DEFAULT_NAMESPACE])
        # Where no agent names the namespace, the lack of a pause in it says nothing.
        pauses = tuple(each for each in found if named or each.paused)
        return FleetStatus(time=now, context=self._context, pauses=pauses, nodes=tuple(nodes))

    def nodes(self, selector: str) -> list[FleetNode]:
        return sorted((node for node, _ in self._list_nodes(selector)), key=lambda node: node.name)

    def node(self, name: str) -> FleetNode:
        with ignoring(_NOT_FOUND):
            if _NAME.fullmatch(name):
                found = self._session.call("GET", f"{_NODES}/{name}", NodeObject, "get on nodes")
                return judge(found, self._session.time)
        names: list[str] = []
        with ignoring(_FORBIDDEN):
            names = [each.name for each in self.nodes("")]
        raise InputError(
            f"the context {quoted(self._context)} has no node {quoted(name)}"
            f"{did_you_mean(name, names)}; see 'gpuwarden cluster status'"
        )

    def create_repair(self, name: str, spec: RepairSpec) -> None:
        body = {"apiVersion": f"{GROUP}/{VERSION}", "kind": KIND, "metadata": {"name": name}}
        with ignoring(_NOT_FOUND):
            content = body | {"spec": to_builtins(spec)}
            self._session.call("POST", PATH, _Object, f"create on {PLURAL}", json=content)
            return
        raise InputError(_NO_DEFINITION)

    def repair(self, name: str) -> NamedRepair | None:
        with ignoring(_NOT_FOUND):
            return self._session.call("GET", f"{PATH}/{name}", _Repair, f"get on {PLURAL}").named()
        return None

    def repairs(self) -> Sequence[NamedRepair]:
        with ignoring(_NOT_FOUND):
            found = self._session.list(PATH, dict[str, Any], f"list on {PLURAL}")
            return [repair for each in found if (repair := _known_repair(each))]
        raise InputError(_NO_DEFINITION)

    def delete_repair(self, name: str) -> None:
        with ignoring(_NOT_FOUND):
            self._session.call("DELETE", f"{PATH}/{name}", _Object, f"delete on {PLURAL}")

    def namespaces(self) -> Sequence[str]:
        found: list[str] = []
        with ignoring(_FORBIDDEN):
            found += _namespaces_of(self.nodes(""))
        # Every agent that acts by itself has a Lease there, even without a summary.
        with ignoring(_FORBIDDEN, _NOT_FOUND):
            leases = self._session.list(_LEASES, _Object, "list on leases", LEASE_LABEL)
            found += [each.metadata.namespace for each in leases]
        return list(dict.fromkeys(found))

    def pause(self, namespace: str, reason: str) -> None:
        body = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": PAUSE}}
        # Applied, not posted, because only then can a role be limited to this one name.
        options: dict[str, Any] = {
            "json": body | {"data": {"reason": reason}},
            "headers": {"Content-Type": "application/apply-patch+yaml"},
            "params": {"fieldManager": "gpuwarden", "force": "true"},
        }
        with ignoring(_NOT_FOUND):
            self._call_pause("PATCH", namespace, "create and patch", **options)
            return
        raise InputError(f"there is no namespace {namespace}; give the agents' with --namespace")

    def resume(self, namespace: str) -> bool:
        with ignoring(_NOT_FOUND):
            self._call_pause("DELETE", namespace, "delete")
            return True
        return False

    def _list_nodes(self, selector: str) -> list[tuple[FleetNode, bool]]:
        """List whole objects. Only their status shows a GPU node that has no label."""
        found = self._session.list(_NODES, NodeObject, "list on nodes", selector)
        return [(judge(each, self._session.time), each.has_gpus) for each in found]

    def _read_pause(self, namespace: str) -> FleetPause:
        try:
            reason = self._call_pause("GET", namespace, "get").data.get("reason")
        except RefusedError as error:
            return FleetPause(namespace, False if error.code == _NOT_FOUND else None)
        except UnavailableError:
            return FleetPause(namespace, None)
        return FleetPause(namespace, True, brief(reason, 400) if reason else None)

    def _call_pause(self, method: str, namespace: str, verbs: str, **more: Any) -> _ConfigMap:
        right = f"{verbs} on the ConfigMap {PAUSE} in {namespace}"
        return self._session.call(method, pause_path(namespace), _ConfigMap, right, **more)


def _known_repair(body: object) -> NamedRepair | None:
    """Read a GpuRepair. An odd one, such as a later release's, is None and hides no other."""
    try:
        return convert(body, _Repair).named()
    except ValidationError:
        return None


def _namespaces_of(nodes: Iterable[FleetNode]) -> list[str]:
    """List the namespaces that the agents name, the commonest first."""
    counts = Counter(each.namespace for each in nodes if each.namespace)
    return [name for name, _ in counts.most_common()]
