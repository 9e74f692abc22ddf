"""The in-process node, with a kubelet's answers and a host's processes that the test writes."""

import math

from gpuwarden.integrations.kubernetes.pod_resources import messages, parse_reply
from gpuwarden.integrations.kubernetes.state import KubernetesState, Pod, next_listing
from gpuwarden.model.owners import PodName
from gpuwarden.sim import kubelet
from rigs.node import Node

NVIDIA = "gpu.nvidia.com"


def plugin(*ids, resource="nvidia.com/gpu"):
    return kubelet.plugin_devices(resource, *ids)


def dra(claim, *names):
    return kubelet.dra_claim("ns", claim, *((NVIDIA, "pool", name) for name in names))


def uid_of(name):
    return f"{name.encode().hex()[-8:]:0>8}-1111-2222-3333-444444444444"


def owners(scrape, **labels):
    """Each kubelet owner's pod, GPU and instance id."""
    found = scrape.find("gpuwarden_owner_info", source="kubelet", **labels)
    return sorted(
        (each.labels["pod"], each.labels["gpu"], each.labels.get("GPU_I_ID", "")) for each in found
    )


def unresolved(scrape):
    found = scrape.find("gpuwarden_unresolved_claims")
    return {each.labels["reason"]: each.value for each in found if each.value}


class ScheduledNode(Node):
    def __init__(self, folder):
        super().__init__(folder)
        # What the kubelet would answer now: for each pod, its containers.
        self.pods = {}
        self.kubelet_up = True
        self.listing = None
        self.api = {}
        self.has_kubelet = True

    def start(self, **options):
        super().start(**options)
        self.source_named("kubelet").state = self.kubernetes_state

    def kubernetes_state(self):
        state = KubernetesState(listing=self.listing, kubelet_up=self.kubelet_up, **self.api)
        return state if self.has_kubelet else None

    def gpu(self, index):
        return self.machine.describe()["gpus"][index]

    def give(self, pod, held=b"", **containers):
        self.pods[pod] = containers or {"main": held}

    def watch(self, name, **facts):
        """Let the pod watch know a pod."""
        facts = {"uid": uid_of(name), "cgroup_uid": uid_of(name)} | facts
        others = [pod for pod in self.api.get("pods", ()) if pod.name.name != name]
        self.api["pods"] = (*others, Pod(PodName("ns", name), **facts))
        self.api.setdefault("pods_true_until", math.inf)

    def process(self, pid, pod=None, container=""):
        path = self.host_root / f"proc/{pid}/cgroup"
        path.parent.mkdir(parents=True)
        place = f"/kubepods/pod{uid_of(pod)}/{container}" if pod else "/system.slice/x.service"
        path.write_text(f"0::{place}\n")

    def poll(self):
        self.now += 0.001
        if self.kubelet_up:
            reply = kubelet.reply(
                kubelet.pod(*f"ns/{name}".split("/")[-2:], **each)
                for name, each in self.pods.items()
            )
            parsed = parse_reply(messages.Reply.FromString(reply), {})
            self.listing = next_listing(self.listing, *parsed, self.now, self.now)

    def sample(self):
        for reader in self.readers:
            reader.with_processes = True
        self.seen = super().sample()
        return self.seen

    def publish(self):
        self.due = self.agent.publish(self.seen)
        return self.scrape()

    def cycle(self, count=1):
        """The kubelet is asked before and after the sample, as in the agent."""
        for _ in range(count):
            self.poll()
            if hasattr(self, "seen"):
                self.publish()
            self.now += self.settings.interval - 0.002
            self.sample()
            self.poll()
            scrape = self.publish()
        return scrape
