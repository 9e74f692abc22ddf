"""From the claims on one device to its holders."""

import re
from collections import defaultdict
from collections.abc import Iterable
from operator import itemgetter

from msgspec import Struct

from gpuwarden.integrations.kubernetes.pod_index import pod_labels
from gpuwarden.integrations.kubernetes.state import NVIDIA_DRA_DRIVER, Claim, DraDevice, Pod
from gpuwarden.model.owners import Labels
from gpuwarden.model.snapshot import Device

_REPLICA = re.compile(r"(?:::|/vgpu)([0-9]+)$")


class ResolvedClaim(Struct, frozen=True, gc=False):
    """A claim, with `container` empty where that is unproven."""

    claim: Claim
    container: str
    since: float
    pod: Pod | None


class Holder(Struct, frozen=True, gc=False):
    labels: Labels
    container: str
    pod: Pod | None
    share: float
    replicas: tuple[str, ...]


def proven_containers(claims: Iterable[Claim]) -> dict[Claim, str]:
    """A container may use part of a ResourceClaim, and is listed with all of it regardless."""
    claims = list(claims)
    users = defaultdict(set)
    for claim in claims:
        if isinstance(dra := claim.device, DraDevice):
            users[dra.claim_namespace, dra.claim_name].add((claim.pod, claim.container))

    def is_proven(dra: str | DraDevice) -> bool:
        return (
            not isinstance(dra, DraDevice)
            or dra.claim_size == 1
            or len(users[dra.claim_namespace, dra.claim_name]) == 1
        )

    return {claim: claim.container if is_proven(claim.device) else "" for claim in claims}


def holders_of(device: Device, held: Iterable[ResolvedClaim]) -> list[Holder]:
    """One for each set of labels. Its share is its part of the replicas that are handed out."""
    units: dict[Labels, tuple[ResolvedClaim, set[str | DraDevice]]] = {}
    for each in held:
        labels, name = pod_labels(each.claim.pod, each.container, each.pod), each.claim.device
        if isinstance(name, DraDevice):
            labels += _dra_labels(name, device)
        units.setdefault(labels, (each, set()))[1].add(name)
    total = sum([len(named) for _, named in units.values()])
    return [
        Holder(labels, first.container, first.pod, len(named) / total, _replicas(named))
        for labels, (first, named) in sorted(units.items(), key=itemgetter(0))
    ]


def _replicas(names: Iterable[str | DraDevice]) -> tuple[str, ...]:
    found = [_REPLICA.search(each) for each in names if isinstance(each, str)]
    return tuple(sorted([each[1] for each in found if each]))


def _dra_labels(dra: DraDevice, device: Device) -> Labels:
    labels: Labels = (
        ("dra_claim_name", dra.claim_name),
        ("dra_claim_namespace", dra.claim_namespace),
        ("dra_driver_name", NVIDIA_DRA_DRIVER),
        ("dra_pool_name", dra.pool),
        ("dra_device_name", dra.name),
    )
    if part := device.slice:
        uuid = next(iter(part.uuids), "")
        labels += (("dra_mig_profile", part.profile), ("dra_mig_device_uuid", uuid))
    return labels
