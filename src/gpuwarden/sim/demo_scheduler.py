"""Runs the full demo: pods and users with processes, a broken GPU, and one that needs resets."""

import contextlib
import itertools
import math
import shlex
import uuid
from collections.abc import Collection
from typing import Any, NamedTuple

from gpuwarden.sim import SimError, demo, kubelet, processes
from gpuwarden.sim.machine import Machine

_HOST_GPU, _FAILING_GPU, _BROKEN_GPU = "5", "6", "7"
# In seconds. The failing GPU works for a while, and its pod then takes a while to end.
FIRST_FAULT, FAULT_PERIOD, POD_ENDS_AFTER = 5.0, 60.0, 20.0
_USERS = {0: "root", 1000: "alice", 1001: "bob"}
_CONTAINER_ID = "3f9c2a71d4e8b605" * 4
# By container: the command, and the GiB that it takes at most.
_PROGRAMS = {
    "trainer": ("python train.py --config llama-8b.yaml", 36),
    "server": ("tritonserver --model-repository /models", 8),
    "main": ("python -m ipykernel_launcher", 6),
}


class _Process(NamedTuple):
    device: str
    gib: int
    # Of the device's time, at most.
    share: float
    pod: demo.Pod | None = None
    pod_uid: str = ""


class DemoScheduler:
    """Builds the machine, and keeps new pods off the GPUs in `fenced`. Call `step` every second."""

    def __init__(self, machine: Machine) -> None:
        # GPUs by UUID.
        self.fenced: Collection[str] = ()
        self._machine, self._pids = machine, itertools.count(4100, 37)
        # By PID. It is replaced with each change, since other threads read it.
        self._running: dict[int, _Process] = {}
        self._fault_at: float | None = None
        demo.build(machine, "rtx4090", "h100*2")
        machine.fault(_BROKEN_GPU, "remap-failed")
        machine.fault(_BROKEN_GPU, "logged-xid=64")
        processes.write_users(machine.folder, _USERS)
        processes.start_process(machine.folder, 1, 0, "/init.scope", ["/usr/lib/systemd/systemd"])
        session = "/user.slice/user-1000.slice/session-3.scope"
        self._start(_Process(_HOST_GPU, 9, 0.6), 1000, session, "python finetune.py --epochs 3")
        container = f"/system.slice/docker-{_CONTAINER_ID}.scope"
        self._start(_Process(_HOST_GPU, 6, 0.4), 1001, container, "ollama serve")
        self._schedule(machine.describe()["gpus"])

    def step(self, now: float) -> None:
        gpus = self._machine.describe()["gpus"]
        if self._fault_at is None:
            self._fault_at = now + FIRST_FAULT
        if any(str(each["index"]) == _FAILING_GPU and each["faults"] for each in gpus):
            self._fault_at = min(self._fault_at, now)
            if now >= self._fault_at + POD_ENDS_AFTER:
                self._end_pods_on(_FAILING_GPU)
                self._fault_at = -math.inf
        elif self._fault_at == -math.inf:
            self._fault_at = now + FAULT_PERIOD
        elif now >= self._fault_at:
            for fault in ("ecc", "remap-pending", "xid=48"):
                self._machine.fault(_FAILING_GPU, fault)
        self._schedule(gpus)
        for number, (pid, each) in enumerate(self._running.items()):
            wave = demo.wave(number, now)
            memory = round(each.gib * 1024 * (0.7 + 0.3 * wave)) * 2**20
            with contextlib.suppress(SimError):  # someone has removed its slice
                # A load of 0 would end the process.
                self._machine.load(each.device, max(0.01, each.share * wave), pid, memory)

    def pod_list(self) -> bytes:
        """Encode the kubelet's reply."""
        return kubelet.reply(each.pod.encode() for each in self._running.values() if each.pod)

    def pod_objects(self) -> dict[str, dict[str, Any]]:
        """Return what the API server knows of the pods, by UID."""
        return {
            each.pod_uid: {
                "metadata": {"namespace": pod.namespace, "name": pod.name, "uid": each.pod_uid},
                "status": {"phase": "Running"},
            }
            for each in self._running.values()
            if (pod := each.pod)
        }

    def _schedule(self, gpus: list[dict[str, Any]]) -> None:
        running = {each.pod for each in self._running.values()}
        for gpu in gpus:
            if gpu["faults"] or gpu["uuid"] in self.fenced or str(gpu["index"]) == _HOST_GPU:
                continue
            pods = list(demo.pods_on(gpu))
            for pod in (each for each in pods if each not in running):
                (command, gib), uid = _PROGRAMS[pod.container], str(uuid.uuid4())
                share = 1 / sum(each.device == pod.device for each in pods)
                process = _Process(pod.device, gib, share, pod, uid)
                self._start(process, 0, f"/kubepods/pod{uid}", command)

    def _start(self, process: _Process, uid: int, cgroup: str, command: str) -> None:
        pid = next(self._pids)
        processes.start_process(self._machine.folder, pid, uid, cgroup, shlex.split(command))
        self._running = self._running | {pid: process}

    def _end_pods_on(self, device: str) -> None:
        for pid in [pid for pid, each in self._running.items() if each.device == device]:
            self._machine.load(device, 0, pid)
            processes.end_process(self._machine.folder, pid)
            self._running = {other: e for other, e in self._running.items() if other != pid}
