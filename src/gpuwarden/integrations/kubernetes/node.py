"""This node's object on the API server, and the objects that belong to it."""

import hashlib
from collections.abc import Callable

from gpuwarden.base.errors import ActionError
from gpuwarden.integrations.kubernetes import api

# On each of the agent's objects. Its value is the node's `short_name`.
NODE_LABEL = "gpuwarden/node"
_MAX_LABEL = 63
_TRIES = 5


def path_of(name: str) -> str:
    return f"/api/v1/nodes/{name}"


async def read_node(client: api.Client, name: str) -> api.Body:
    with api.ignoring(api.NOT_FOUND):
        return await client.get(path_of(name))
    raise ActionError(api.no_such_node(name))


async def check_may_patch(client: api.Client, name: str) -> None:
    """Try a patch of the node in a dry run, which raises what a real one would."""
    await client.patch(path_of(name), {}, dryRun="All")


async def patch_node(
    client: api.Client, node: api.Body, make_patch: Callable[[api.Body], api.Body | None]
) -> api.Body:
    """Send the merge patch that is made for `node`, if any. Returns the node as it was before.

    The patch applies only to that version of the node, and is made anew for a later one.
    """
    name = node["metadata"]["name"]
    for tries_left in reversed(range(_TRIES)):
        if (patch := make_patch(node)) is None:
            break
        metadata = {**patch["metadata"], "resourceVersion": node["metadata"]["resourceVersion"]}
        with api.ignoring(*([api.CONFLICT] if tries_left else [])):
            await client.patch(path_of(name), {**patch, "metadata": metadata})
            break
        node = await read_node(client, name)
    return node


def short_name(name: str) -> str:
    """Return a node's name in a form that fits in a label, and in the name of another object."""
    if len(name) <= _MAX_LABEL:
        return name
    return f"{name[:46].rstrip('.-')}-{hashlib.sha256(name.encode()).hexdigest()[:16]}"


def owned_by(node: api.Body) -> list[api.Body]:
    """Return the ownerReferences of an object that Kubernetes is to delete with the node."""
    name, uid = node["metadata"]["name"], node["metadata"]["uid"]
    return [{"apiVersion": "v1", "kind": "Node", "name": name, "uid": uid}]
