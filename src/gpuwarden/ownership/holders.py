"""From the claims on one device to its holders."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from gpuwarden.model.claims import NVIDIA_DRA_DRIVER, Claim, DraDevice, Pod
from gpuwarden.model.owners import Labels
from gpuwarden.model.snapshot import Device
from gpuwarden.ownership.pods import pod_labels

_REPLICA = re.compile(r"(?:::|/vgpu)([0-9]+)$")


class Held(NamedTuple):
    """A claim, with `container` empty where that is unproven."""

    claim: Claim
    container: str
    since: float
    pod: Pod | None


class Holder(NamedTuple):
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


def holders_of(device: Device, held: Iterable[Held]) -> list[Holder]:
    """One for each set of labels. Its share is its part of the replicas that are handed out."""
    units: set[tuple[Labels, str | DraDevice]] = set()
    first: dict[Labels, Held] = {}
    for each in held:
        labels = pod_labels(each.claim.pod, each.container, each.pod)
        labels += _dra_labels(each.claim.device, device)
        units.add((labels, each.claim.device))
        first.setdefault(labels, each)
    counts = Counter(labels for labels, _ in units)
    replicas = defaultdict(list)
    for labels, named in units:
        if isinstance(named, str) and (found := _REPLICA.search(named)):
            replicas[labels].append(found[1])
    return [
        Holder(
            labels,
            each.container,
            each.pod,
            counts[labels] / len(units),
            tuple(sorted(replicas[labels])),
        )
        for labels, each in sorted(first.items(), key=lambda item: item[0])
    ]


def _dra_labels(dra: str | DraDevice, device: Device) -> Labels:
    if not isinstance(dra, DraDevice):
        return ()
    labels: Labels = (
        ("dra_claim_name", dra.claim_name),
        ("dra_claim_namespace", dra.claim_namespace),
        ("dra_driver_name", NVIDIA_DRA_DRIVER),
        ("dra_pool_name", dra.pool),
        ("dra_device_name", dra.name),
    )
    if part := device.slice:
        labels += (("dra_mig_profile", part.profile), ("dra_mig_device_uuid", part.uuids[0]))
    return labels
