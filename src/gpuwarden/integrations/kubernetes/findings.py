"""What `doctor` says about the kubelet's allocations."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from gpuwarden.integrations.kubernetes.device_names import parse_dra_name, parse_plugin_id
from gpuwarden.integrations.kubernetes.hami import InitDevice, Unproven
from gpuwarden.integrations.kubernetes.state import (
    Assignment,
    DraDevice,
    HamiDevice,
    KubernetesState,
)
from gpuwarden.model.diagnosis import Area, Finding, Level
from gpuwarden.owners.inventory import Inventory, explain_address


def explain(state: KubernetesState, inventory: Inventory, named: str | DraDevice) -> Iterator[str]:
    """Say how far an allocation could be followed towards its device."""
    what = f"the device plugin's id {named}"
    if isinstance(named, DraDevice):
        what = f"{named.pool}/{named.name}, of the claim {named.claim}"
    for each in state.listing.since if state.listing else ():
        if each.device == named:
            pod = f"{each.pod.namespace}/{each.pod.name}"
            yield f"the kubelet lists container {each.container} of pod {pod} with {what}"
    if not state.kubelet_up:
        yield "that list may be out of date, since the kubelet is not answering"
    if isinstance(named, str):
        yield from explain_address("the id", parse_plugin_id(named), inventory)
        return
    if named in state.access_pending:
        yield "the API server has not reported yet whether the claim has admin access"
    yield from explain_address("the name", parse_dra_name(named.name), inventory)
    for where, uuid in (
        ("the ResourceSlices", state.slice_uuids.get((named.pool, named.name))),
        ("the claim's status", state.status_uuids.get(named)),
    ):
        title = device.title if (device := inventory.live(uuid)) else "not on this node"
        if uuid:
            yield f"according to {where} it is {uuid}, which is {title}"
        else:
            yield f"no UUID is known for it from {where}"


def explain_init_device(held: InitDevice) -> Iterator[str]:
    pod = f"{held.pod.namespace}/{held.pod.name}"
    yield f"according to HAMi's annotation, the init container {held.container} of pod {pod} has it"
    yield "the kubelet cannot confirm that, since it does not list init containers"


def explain_hami(
    listed: Assignment, found: Mapping[Assignment, HamiDevice] | Unproven
) -> Iterator[str]:
    pod = f"{listed.pod.namespace}/{listed.pod.name}"
    yield f"the kubelet lists container {listed.container} of pod {pod} with that id"
    yield "the id is HAMi's, and need not name the GPU that the pod got"
    if isinstance(found, Unproven):
        yield found.cause
    else:
        what = "a slice of " if found[listed].is_slice else ""
        yield f"according to the pod's annotation it has {what}{found[listed].gpu_uuid}"


def about_resource_claims(state: KubernetesState, *, has_api: bool) -> Iterator[Finding]:
    """Report the claims with admin access, and what is unknown without the API server."""
    devices = state.listing.dra_devices() if state.listing else set()
    if devices and not has_api:
        text = "without the API server, DRA devices are matched by their names alone"
        remedy = "if an allocation stays unresolved, give --kubeconfig or a service account"
        yield Finding(Level.NOTE, Area.SOURCES, text, remedy)
    if admins := {each.claim for each in devices if state.admin_access.get(each)}:
        names = ", ".join(sorted(admins))
        text = f"these claims have admin access, so they are not owners: {names}"
        yield Finding(Level.OK, Area.CLAIMS, text)
    unread = devices - state.admin_access.keys() - state.access_pending
    if not unread:
        return
    claims_on = defaultdict(set)
    for each in devices:
        if not state.admin_access.get(each):
            claims_on[each.name].add(each.claim)
    # Unless the driver shares devices among claims, a second claim on one has admin access.
    steps = tuple(
        f"{name} is in several claims, so one probably has admin access: "
        + ", ".join(sorted(claims_on[name]))
        for name in sorted({each.name for each in unread})
        if len(claims_on[name]) > 1
    )
    text = (
        "the agent cannot read ResourceClaims, so it takes those with adminAccess, such as the GPU "
        "Operator's, for owners. Their GPUs never show as free, and real owners get only a share"
    )
    remedy = "set the chart's dra.enabled, or let the agent get resourceclaims from the API server"
    yield Finding(Level.PROBLEM if steps else Level.NOTE, Area.CLAIMS, text, remedy, steps)
