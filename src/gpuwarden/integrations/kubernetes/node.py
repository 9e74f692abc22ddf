"""This node's object on the API server, and the objects that belong to it."""

import hashlib

from gpuwarden.base.errors import ActionError
from gpuwarden.integrations.kubernetes import api

# On each of the agent's objects. Its value is the node's `short_name`.
NODE_LABEL = "gpuwarden/node"
_MAX_LABEL = 63


def path_of(name: str) -> str:
    return f"/api/v1/nodes/{name}"


async def read_node(client: api.Client, name: str) -> api.Body:
    with api.ignoring(api.NOT_FOUND):
        return await client.get(path_of(name))
    raise ActionError(api.no_such_node(name))


def short_name(name: str) -> str:
    """Return a node's name in a form that fits in a label, and in the name of another object."""
    if len(name) <= _MAX_LABEL:
        return name
    return f"{name[:46].rstrip('.-')}-{hashlib.sha256(name.encode()).hexdigest()[:16]}"


def owned_by(node: api.Body) -> list[api.Body]:
    """Return the ownerReferences of an object that Kubernetes is to delete with the node."""
    name, uid = node["metadata"]["name"], node["metadata"]["uid"]
    return [{"apiVersion": "v1", "kind": "Node", "name": name, "uid": uid}]


def annotations_of(body: api.Body) -> dict[str, str]:
    return body["metadata"].get("annotations") or {}
