"""A simulated node to repair, through the installed command or with the agent in this process."""

import asyncio
import json
import logging
import socket
import subprocess
import sys
import threading
from concurrent.futures import Future
from pathlib import Path

import msgspec
from msgspec.structs import replace

from gpuwarden.agent.core import create_agent
from gpuwarden.agent.serve import serving
from gpuwarden.agent.settings import load_settings
from gpuwarden.base.sockets import short_address
from gpuwarden.doctor import examine
from gpuwarden.integrations.web import WebIntegration
from gpuwarden.model.control import SOCKET_NAME, Progress, Reply
from gpuwarden.repair.context import Clock
from rigs.agent import COMMAND, TIMEOUT, Agent, environment, run, wait_for
from rigs.scrape import Scrape
from rigs.slurm import write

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
        return self.serve_as_process(*args, **variables)

    def serve_as_process(self, *args, **variables):
        return self._wait_until_up(Agent(self.folder, *args, **self.variables | variables))

    def _wait_until_up(self, agent):
        self._agents.append(agent)
        agent.until(lambda scrape: scrape.source_up("nvml") == 0 or self.has_all_gpus(scrape))
        wait_for((self.folder / "state/control.sock").exists)
        return agent

    def has_all_gpus(self, scrape):
        """Whether as many GPUs are up as have no fault. A worker's first sample can lack some."""
        up = sum(each.value for each in scrape.find("gpuwarden_device_up", gi=None))
        sound = sum(not gpu["faults"] for gpu in self.machine.describe()["gpus"])
        return scrape.source_up("nvml") == 1 and up >= sound

    def client(self, name):
        """Start another process that has the library open."""
        command = (sys.executable, "-P", Path(__file__).with_name("nvml_client.py"))
        process = self.begin(self.machine.folder, name, command=command)
        process.stdout.readline()
        return process

    def script(self, path, body):
        write(path, f"#!/bin/sh\n{body}\n")
        path.chmod(0o755)
        return path

    def hook(self, name, client, more=""):
        """Install a hook that ends `client`, and notes each call."""
        stop = f'[ "$1" = start ] || kill {client.pid} 2>/dev/null'
        self.script(
            self.hooks / name, f'echo "$1" >> {self.folder}/calls\n{stop}\n{more or "true"}'
        )

    @property
    def hook_calls(self):
        path = self.folder / "calls"
        return path.read_text().split() if path.exists() else []

    def smi(self, before="", after=""):
        """Return the variable for an nvidia-smi that does more than the simulated one."""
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


class FastClock(Clock):
    """Real time, except that every pause is short and that a test can jump ahead."""

    def __init__(self):
        self._ahead = 0.0

    def advance(self, seconds):
        self._ahead += seconds

    def now(self):
        return super().now() + self._ahead

    def wall(self):
        return super().wall() + self._ahead

    async def sleep(self, seconds, until=None):
        await super().sleep(min(seconds, 0.1), until)


class InProcessAgent(logging.Handler):
    """The real agent without its HTTP server, in a thread. It collects its own log."""

    def __init__(self, environ, clock):
        super().__init__()
        self.log = ""
        logging.root.addHandler(self)
        started = Future()
        run = self._run(load_settings({}, environ), clock, started)
        self._thread = threading.Thread(target=asyncio.run, args=(run,), daemon=True)
        self._thread.start()
        self._agent, self._end = started.result(TIMEOUT)

    async def _run(self, settings, clock, started):
        stop, loop = asyncio.Event(), asyncio.get_running_loop()
        others = tuple(e for e in settings.integrations if not isinstance(e, WebIntegration))
        agent = create_agent(replace(settings, integrations=others), clock)
        async with serving(agent, examine):
            started.set_result((agent, lambda: loop.call_soon_threadsafe(stop.set)))
            await stop.wait()
        agent.health.close()  # as the end of a process would
        agent.history.close()

    def emit(self, record):
        self.log += f"{record.levelname.lower()} {self.format(record)}\n"

    def take_log(self):
        """Return the log so far and forget it, so that a traceback in it fails no test."""
        log, self.log = self.log, ""
        return log

    def scrape(self):
        return Scrape(self._agent.page.body.plain.decode())

    def until(self, condition):
        """Return the first scrape that meets the condition."""
        return wait_for(lambda: condition(found := self.scrape()) and found, lambda: self.log)

    def stop(self):
        if self._thread.is_alive():
            self._end()
            self._thread.join(TIMEOUT)
        logging.root.removeHandler(self)
        assert not self._thread.is_alive()


class PendingRequest:
    """A request on the control socket. `said` collects its progress lines."""

    def __init__(self, path, request):
        self.said = []
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.settimeout(TIMEOUT)
        with short_address(path) as address:
            self._socket.connect(address)
        self._socket.sendall(msgspec.json.encode(request) + b"\n")
        self._lines = filter(bytes.strip, self._socket.makefile("rb"))

    def until(self, text):
        """Read on up to the progress line that has `text`."""
        assert self._read(text) is None, self.said

    def cancel(self):
        self._socket.shutdown(socket.SHUT_WR)

    def reply(self):
        with self._socket:
            return self._read()

    def _read(self, text=None):
        for line in self._lines:
            message = msgspec.json.decode(line, type=Progress | Reply)
            if not isinstance(message, Progress):
                return message
            self.said.append(message.text.strip())
            if text and text in message.text:
                return None
        raise ConnectionError(f"the agent has ended, after {self.said}")


class InProcessNode(RepairNode):
    """Its agents run in this process, on `clock`. Commands are still processes."""

    def __init__(self, folder, machine):
        super().__init__(folder, machine)
        self.clock = FastClock()

    def serve(self, *args, **variables):
        options = {"GPUWARDEN_INTERVAL": "300ms"}
        for word in map(str, args):
            if word.startswith("--"):
                name, word = f"GPUWARDEN_{word[2:].upper().replace('-', '_')}", "true"
            options[name] = word
        environ = environment(**self.variables | variables | options)
        return self._wait_until_up(InProcessAgent(environ, self.clock))

    def eventually(self, agent, condition):
        """Wait for a condition while the repairs' clock runs fast."""
        return wait_for(lambda: self.clock.advance(1) or condition(), lambda: agent.log)

    def ask(self, request):
        return PendingRequest(self.folder / "state" / SOCKET_NAME, request)
