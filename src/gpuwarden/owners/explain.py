"""How far a claim could be followed towards its device, in words."""

from collections.abc import Iterator

from gpuwarden.integrations.job_files.resolver import JobFileResolver
from gpuwarden.integrations.kubernetes.device_names import parse_dra_name, parse_plugin_id
from gpuwarden.integrations.kubernetes.resolver import KubeletResolver
from gpuwarden.integrations.kubernetes.state import DraDevice, KubernetesState
from gpuwarden.integrations.slurm.resolver import SlurmResolver
from gpuwarden.model.addresses import Address
from gpuwarden.model.snapshot import Device
from gpuwarden.owners.inventory import Inventory
from gpuwarden.owners.resolver import Resolver


def trail(resolver: Resolver, named: str | DraDevice) -> Iterator[str]:
    if isinstance(resolver, KubeletResolver):
        yield from _of_a_pod(resolver.evidence, resolver.inventory, named)
    elif isinstance(resolver, SlurmResolver):
        yield from _of_a_job(resolver, str(named))
    elif isinstance(resolver, JobFileResolver):
        job = resolver.filed[str(named)]
        yield f"{named} " + (f"names job {job.job_id}" if job.job_id else "has no usable line")
        yield from _to_the_device("its name", job.address, resolver.inventory)


def _of_a_pod(
    evidence: KubernetesState, inventory: Inventory, named: str | DraDevice
) -> Iterator[str]:
    what = f"the device plugin's id {named}"
    if isinstance(named, DraDevice):
        what = f"{named.pool}/{named.name}, of the claim {named.claim_namespace}/{named.claim_name}"
    for claim in evidence.listing.since if evidence.listing else ():
        if claim.device == named:
            pod = f"{claim.pod.namespace}/{claim.pod.name}"
            yield f"the kubelet lists container {claim.container} of pod {pod} with {what}"
    if not evidence.kubelet_up:
        yield "that list is old, since the kubelet does not answer now"
    if isinstance(named, str):
        yield from _to_the_device("the id", parse_plugin_id(named), inventory)
        return
    if named in evidence.access_pending:
        yield "the API server has not told yet whether the claim has admin access"
    yield from _to_the_device("the name", parse_dra_name(named.name), inventory)
    for where, uuid in (
        ("the ResourceSlices", evidence.slice_uuids.get((named.pool, named.name))),
        ("the claim's status", evidence.status_uuids.get(named)),
    ):
        device = inventory.live(uuid)
        if uuid:
            yield f"by {where} it is {uuid}, which is {device.title if device else 'not here'}"
        else:
            yield f"no UUID is known for it from {where}"


def _of_a_job(resolver: SlurmResolver, named: str) -> Iterator[str]:
    job, node, grant = resolver.asked[named]
    yield f"job {job.job_id or job.name} is on this node"
    if job.allocation is None:
        yield f"the controller has not told its devices{'' if job.unanswered else ' yet'}"
    elif grant is None:
        nodes = sorted(name for names, _ in job.allocation.grants for name in names)
        yield f"the controller gave it devices on {', '.join(nodes[:20])}, and this node is {node}"
    else:
        gres = resolver.map_of(node)
        index = "GPUs without an index" if grant.index is None else f"GRES index {grant.index}"
        yield f"the controller gave it {index} on {node}" + f", type {grant.type}" * bool(
            grant.type
        )
        yield f"Slurm's list of that node's devices has {len(gres.entries)} that are known"
        if gres.problem:
            yield gres.problem
        if grant.index is not None and grant.index < len(gres.entries):
            entry = gres.entries[grant.index]
            subject = "its entry there" + f", of type {entry.type}," * bool(entry.type)
            yield from _to_the_device(subject, entry.address, resolver.inventory)
        if used := resolver.used_by(job):
            yield f"its processes are on {', '.join(each.title for each in used)}"


def _to_the_device(subject: str, address: Address | None, inventory: Inventory) -> Iterator[str]:
    if address is None:
        yield f"{subject} does not say where the device is"
        return
    yield f"{subject} means {_spelled(address)}"
    if isinstance(found := inventory.find(address), Device):
        yield f"that is {found.title}"
    elif address.uuid and address.uuid.startswith("MIG-"):
        yield "no slice here has that UUID"
    elif not (gpus := inventory.gpus_at(address)):
        known = ", ".join(f"GPU {gpu.index} (minor {gpu.minor})" for gpu in inventory.gpus)
        yield f"there is no such GPU among {known or 'none'}"
    else:
        for gpu in gpus:
            slices = [_layout_of(each) for each in inventory.devices if each.gpu == gpu]
            yield f"{gpu.title} fits, and has {', '.join(filter(None, slices)) or 'no slices'}"


def _spelled(address: Address) -> str:
    gpu = address.uuid or (
        f"the GPU with minor {address.minor}" if address.index is None else f"GPU {address.index}"
    )
    if address.instance_id is not None:
        return f"slice {address.instance_id} of {gpu}"
    if address.profile_id is not None:
        return f"the slice with profile id {address.profile_id} at slot {address.start} of {gpu}"
    return gpu


def _layout_of(device: Device) -> str:
    if (part := device.slice) is None:
        return ""
    place = part.placement
    where = f"profile id {place.profile_id} at slot {place.start}" if place else "place unknown"
    return f"slice {part.instance_id} ({part.profile}, {where})"
