"""The node labels by which the GPU Operator starts and stops its pods, and what they say."""

import re
from typing import NamedTuple

from gpuwarden.integrations.kubernetes import api
from gpuwarden.integrations.kubernetes.replies import annotations_of, labels_of
from gpuwarden.repair.clients import MPS

PREFIX = "nvidia.com/gpu.deploy."
# Only a label that is RUNNING is paused, so its value alone says what to undo. The operator would
# set a missing or empty label to RUNNING. The chart's affinity has PAUSED too.
RUNNING, PAUSED = "true", "paused-for-gpuwarden"
# Lists the paused labels whose pods the agent's taint would keep out, until those are back.
RETURNING = "gpuwarden/returning-clients"
MIG_CONFIG, MIG_MANAGER = "nvidia.com/mig.config", f"{PREFIX}mig-manager"
OWNS_LAYOUT = f"mig-manager owns the MIG layout of this node ({MIG_CONFIG}={{}})"
ASK_MIG_MANAGER = f"change that label instead, or take the node over with {MIG_MANAGER}=false"
# The node's labels that exist only while feature discovery runs, such as nvidia.com/gpu.product.
DISCOVERED = re.compile(
    r"nvidia\.com/(cuda\.|gfd\.|mig-|mig\.(?!config)|mps\.|vgpu\.(?!config)"
    r"|gpu\.(?!deploy\.|present|workload\.))"
)
# driver-manager appends its value to one that it does not know, and later writes that one back.
_OTHER_PAUSES = {
    "paused-for-driver-upgrade": "is upgrading the driver",
    "paused-for-mig-change": "is changing the MIG layout",
}


class Operand(NamedTuple):
    """A client of the driver that runs while its label is RUNNING."""

    label: str
    title: str
    programs: tuple[str, ...] = ()


PLUGIN = Operand(
    f"{PREFIX}device-plugin", "device plugin", ("nvidia-device-plugin", "mps-control-daemon", MPS)
)
# It goes last, because the kubelet needs it to end the others' pods, which have claims.
DRA_DRIVER = Operand(f"{PREFIX}dra-driver", "DRA driver", ("gpu-kubelet-plugin",))
DISCOVERY = Operand(
    f"{PREFIX}gpu-feature-discovery", "feature discovery", ("gpu-feature-discovery",)
)
OPERANDS = (
    PLUGIN,
    DISCOVERY,
    Operand(f"{PREFIX}dcgm", "DCGM", ("nv-hostengine",)),
    Operand(f"{PREFIX}dcgm-exporter", "dcgm-exporter", ("dcgm-exporter",)),
    Operand(f"{PREFIX}operator-validator", "validator"),
    Operand(f"{PREFIX}dcgm-dra", "DCGM", ("nv-hostengine",)),
    Operand(f"{PREFIX}dcgm-exporter-dra", "dcgm-exporter", ("dcgm-exporter",)),
    Operand(f"{PREFIX}dra-validator", "validator"),
    DRA_DRIVER,
)


def pausable(node: api.Body) -> list[Operand]:
    """List the clients that may run on the node, or that the agent has paused."""
    return [each for each in OPERANDS if labels_of(node).get(each.label) in (RUNNING, PAUSED)]


def paused(node: api.Body) -> list[str]:
    """List the labels that the agent has paused, and that nobody has changed since."""
    return [each.label for each in OPERANDS if labels_of(node).get(each.label) == PAUSED]


def returning(node: api.Body) -> list[str]:
    return annotations_of(node).get(RETURNING, "").split()


def needs_cordon(node: api.Body) -> bool:
    """Whether a cordon must replace the taint for now, to let resumed clients back in."""
    return any(labels_of(node).get(each) == RUNNING for each in returning(node))


def work_under_way(node: api.Body) -> str | None:
    """Say what the operator itself has paused the node's clients for, if it has."""
    for label, value in labels_of(node).items():
        for marker, work in _OTHER_PAUSES.items():
            if label.startswith(PREFIX) and marker in value:
                return f"the GPU Operator {work} on this node ({label}={value})"
    return None


def mig_manager_config(node: api.Body) -> str | None:
    """Return the configuration that mig-manager applies here. Without one it changes nothing."""
    labels = labels_of(node)
    return None if labels.get(MIG_MANAGER) == "false" else labels.get(MIG_CONFIG) or None
