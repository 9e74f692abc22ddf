"""Runs the installed command, as a user does."""

import asyncio
import contextlib
import ctypes
import os
import re
import subprocess
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path

from rigs.scrape import Scrape

COMMAND = str(Path(sys.executable).with_name("gpuwarden"))
# It only ends a broken test. The benchmarks measure speed.
TIMEOUT = 40

direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def environment(**more):
    """Return this process's environment, cut off from the host's schedulers and settings."""
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("GPUWARDEN_", "KUBERNETES_"))
        and name not in ("NODE_NAME", "KUBECONFIG")
    }
    # No scheduler that happens to be here may be reached.
    inherited["GPUWARDEN_KUBELET_SOCKET"] = "off"
    inherited["GPUWARDEN_SLURM"] = "off"
    if not more.get("GPUWARDEN_SIM"):  # nor its processes and kernel log
        inherited["GPUWARDEN_HOST_ROOT"] = str(Path(__file__).parent)
    return inherited | {name: str(value) for name, value in more.items()}


def run(*args, **variables):
    """Run `gpuwarden` to its end."""
    return subprocess.run(
        [COMMAND, *map(str, args)],
        env=environment(**variables),
        capture_output=True,
        text=True,
        timeout=TIMEOUT,
    )


def wait_for(condition, explain=lambda: "", longest_pause=0.05):
    """Return the condition's first true result. After the timeout, fail with `explain()`."""
    began = time.monotonic()
    while not (result := condition()):
        waited = time.monotonic() - began
        assert waited < TIMEOUT, f"the condition never became true\n{explain()}"
        time.sleep(min(max(0.05, waited / 5), longest_pause))
    return result


async def until(condition):
    """Wait like `wait_for`, inside an event loop."""
    for _ in range(TIMEOUT * 50):
        if result := condition():
            return result
        await asyncio.sleep(0.02)
    raise AssertionError("the condition never became true")


def make_unkillable(pid):
    """Trace a process, so that it cannot be reaped, like one that is stuck in the driver."""
    seize = 0x4206
    assert ctypes.CDLL(None, use_errno=True).ptrace(seize, pid, None, None) == 0, ctypes.get_errno()


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def open_files(pid):
    """List what a process has open, without whatever it closes meanwhile."""
    found = []
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            found.append(descriptor.readlink())
    return found


class Agent:
    """A running `gpuwarden serve` on loopback, with its log and state in `folder`."""

    def __init__(self, folder, *args, command=(COMMAND, "serve"), **variables):
        self._log = folder / "agent.log"
        defaults = {
            "GPUWARDEN_LISTEN": "127.0.0.1:0",
            "GPUWARDEN_INTERVAL": "300ms",
            "GPUWARDEN_STATE_DIR": folder / "state",
        }
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [*command, *map(str, args)],
                env=environment(**defaults | variables),
                stderr=log,
            )

    @property
    def log(self):
        return self._log.read_text()

    @property
    def url(self):
        return wait_for(lambda: re.search(r"(https?://\S+)/metrics", self.log), lambda: self.log)[1]

    def get(self, path, method="GET", **headers):
        request = urllib.request.Request(self.url + path, headers=headers, method=method)
        try:
            response = direct.open(request, timeout=TIMEOUT)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return response.status, response.headers, response.read()

    def status(self, path):
        return self.get(path)[0]

    def scrape(self):
        status, _, body = self.get("/metrics")
        assert status == 200
        return Scrape(body.decode())

    def until(self, condition):
        """Return the first scrape that meets the condition."""
        # A scrape costs more than a cycle, so a long wait makes only two in each.
        return wait_for(lambda: condition(found := self.scrape()) and found, lambda: self.log, 0.15)

    def children(self):
        pid = self.process.pid
        return [int(each) for each in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]

    def wait_for_children_to_end(self, count):
        """Return once that many more children have ended, however briefly they lived."""

        # Polling the list of children would miss most. Each adds to this total when it is reaped.
        def page_faults():
            return Path(f"/proc/{self.process.pid}/stat").read_text().rpartition(")")[2].split()[8]

        for _ in range(count):
            before = page_faults()
            wait_for(lambda before=before: page_faults() != before, lambda: self.log)

    def stop(self):
        self.process.terminate()
        try:
            return self.process.wait(TIMEOUT)
        finally:
            self.process.kill()


@contextlib.contextmanager
def starting_agents(folder, *, allow_tracebacks=False, **defaults):
    """Yield a function that starts an agent with these variables, and stop them all afterwards."""
    agents = []

    def start(*args, **variables):
        agents.append(Agent(folder, *args, **defaults | variables))
        return agents[-1]

    try:
        yield start
    finally:
        for agent in agents:
            agent.stop()
    for agent in agents:
        assert allow_tracebacks or "Traceback" not in agent.log, agent.log
