"""A simulated node to repair, through the installed command."""

import json
import subprocess
import sys
from pathlib import Path

from rigs.agent import COMMAND, TIMEOUT, Agent, environment, run, wait_for
from rigs.slurm import write

_CLIENT = """
import pathlib, sys, time, pynvml
from gpuwarden.sim.nvml import Library
pynvml.nvmlLib = Library(pathlib.Path(sys.argv[1]))
pynvml.nvmlInit()
pathlib.Path("/proc/self/comm").write_text(sys.argv[2])
print(flush=True)
time.sleep(120)
"""
_KEPT = ("mig", "persistence", "compute_mode", "power_limit")


class RepairNode:
    """GPU 0 has slices and a power limit, and GPU 1 is a busy bystander."""

    def __init__(self, folder, machine):
        self.folder, self.machine = folder, machine
        self.hooks = folder / "hooks"
        self.hooks.mkdir()
        self.variables = {
            "GPUWARDEN_SIM": machine.folder,
            "GPUWARDEN_STATE_DIR": folder / "state",
            "GPUWARDEN_HOOKS_DIR": self.hooks,
        }
        self._agents, self._processes = [], []
        machine.create("h100*2")
        machine.add_slice("0", "1g.10gb", 2)
        machine.add_slice("0", "3g.40gb", 4, compute_instances=2)
        machine.configure("0", watts=500)
        machine.add_slice("1", "7g.80gb", 0)
        machine.load("1:0", 0.5, pid=4_000_001)

    def gpu(self, index=0):
        return self.machine.describe()["gpus"][index]

    def setup(self, index=0):
        gpu = self.gpu(index)
        slices = [(e["profile"], e["start"], e["compute_instances"]) for e in gpu["slices"]]
        return slices, *(gpu[key] for key in _KEPT)

    def layout(self, index=0):
        return ",".join(f"{each['profile']}@{each['start']}" for each in self.gpu(index)["slices"])

    def journal(self):
        path = self.folder / "state/repair.simulated.json"
        return json.loads(path.read_text()) if path.exists() else {}

    def run(self, *args, **variables):
        return run(*args, **self.variables | variables)

    def begin(self, *args, command=(COMMAND,), **variables):
        process = subprocess.Popen(
            [*command, *map(str, args)],
            env=environment(**self.variables | variables),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self._processes.append(process)
        return process

    def die_after(self, effects, *args, **variables):
        command = (sys.executable, "-P", Path(__file__).with_name("dying.py"), str(effects))
        return self.begin(*args, command=command, **variables).wait(TIMEOUT)

    def serve(self, *args, **variables):
        agent = Agent(self.folder, *args, **self.variables | variables)
        self._agents.append(agent)
        agent.until(lambda scrape: scrape.find("gpuwarden_source_up", source="nvml"))
        wait_for((self.folder / "state/control.sock").exists)
        return agent

    def client(self, name):
        """Another process with the library open."""
        process = self.begin("-c", _CLIENT, self.machine.folder, name, command=[sys.executable])
        process.stdout.readline()
        return process

    def script(self, path, body):
        write(path, f"#!/bin/sh\n{body}\n")
        path.chmod(0o755)
        return path

    def hook(self, name, client, more=""):
        """It ends `client`, and notes each call."""
        stop = f'[ "$1" = start ] || kill {client.pid} 2>/dev/null'
        self.script(
            self.hooks / name, f'echo "$1" >> {self.folder}/calls\n{stop}\n{more or "true"}'
        )

    @property
    def hook_calls(self):
        path = self.folder / "calls"
        return path.read_text().split() if path.exists() else []

    def smi(self, before="", after=""):
        """The variable for an nvidia-smi that does more than the simulated one."""
        body = f'{before}\n{sys.executable} -m gpuwarden.sim.smi "$@" || exit\n{after}'
        return {"GPUWARDEN_NVIDIA_SMI": self.script(self.folder / "smi", body)}

    def stop(self):
        for process in self._processes:
            process.kill()
            process.wait()
            process.stdout.close()
        for agent in self._agents:
            agent.stop()
            assert "Traceback" not in agent.log
