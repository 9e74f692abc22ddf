"""Runs `gpuwarden serve` apart from everything else on the node, and scrapes it."""

import contextlib
import os
import re
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterable, Iterator
from pathlib import Path

from gpuwarden.driver.protocol import RECORD_VARIABLE
from gpuwarden.sim.replay.recording import Phase, install, read_recording
from hardware.page import Page, differences

# Without persistence mode, NVML takes seconds for each GPU to start.
_START_TIMEOUT = 90.0
_REPLAY_TIMEOUT = 30.0
_POLL = 0.05
_DEVICE_FILE = re.compile(r"/dev/(nvidia|dri/).*")
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class CheckError(Exception):
    """The check cannot go on. The message names the cause and the remedy."""


def require_loopback() -> None:
    """Check that 127.0.0.1 can be reached, which it cannot in a new network namespace."""
    try:
        with socket.create_server(("127.0.0.1", 0)) as server:
            socket.create_connection(server.getsockname(), timeout=5).close()
    except OSError as error:
        raise CheckError(
            f"127.0.0.1 cannot be reached ({error}); run 'ip link set lo up'"
        ) from error


class Agent:
    """A running agent whose workers log their calls in `calls_folder`, and cannot change a GPU."""

    def __init__(
        self, folder: Path, counters: Iterable[tuple[str, str]], interval: float, sim: str | None
    ) -> None:
        self.interval = interval
        self.calls_folder, self._log = folder / "calls", folder / "agent.log"
        self.calls_folder.mkdir()
        rows = "".join(f"{name}, {kind}, -\n" for name, kind in counters)
        (folder / "counters.csv").write_text(rows)
        # No setting of the node's own agent may apply, --auto-reset least of all.
        ignored = ("GPUWARDEN_", "KUBE", "NODE_NAME")
        environ = {name: text for name, text in os.environ.items() if not name.startswith(ignored)}
        environ |= {RECORD_VARIABLE: str(self.calls_folder), "GPUWARDEN_SIM": sim or ""}
        options = {
            "listen": "127.0.0.1:0",
            "interval": f"{round(interval * 1000)}ms",
            "counters": folder / "counters.csv",
            "state-dir": folder / "state",
            "node-name": "node",
            "kubelet-socket": "off",
            "slurm": "off",
            "dcgm": "off",
            "nvidia-smi": "false",  # the program that a reset would run
        }
        command = [sys.executable, "-P", "-m", "gpuwarden", "serve", "--no-kernel-log"]
        command += [f"--{name}={text}" for name, text in options.items()]
        with self._log.open("w") as log:
            self.process = subprocess.Popen(command, env=environ, stdout=log, stderr=log)

    def __enter__(self) -> "Agent":
        return self

    def __exit__(self, *_: object) -> None:
        self.process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(10)
        self.process.kill()

    @property
    def log(self) -> str:
        return self._log.read_text(errors="replace")

    def first_page(self) -> Page:
        """Return a page once profiling has had its first window."""
        page, deadline = self.next_page(None, _START_TIMEOUT), time.monotonic() + 10
        while page.find("gpuwarden_profiling_state", state="warming"):
            if time.monotonic() > deadline:
                break
            page = self.next_page(page)
        return self.next_page(page)

    def next_page(self, last: Page | None, timeout: float = 30) -> Page:
        """Return a page on which every GPU that is up was read after `last`."""
        after = max(last.read_times) if last else 0
        for page in self.pages(timeout):
            if min(page.read_times, default=0) > after:
                return page
            # Waiting does not help with these.
            if not last and re.search(
                r"was not found|is not loaded|sees no GPU|no simul", self.log
            ):
                break
        raise CheckError(f"the agent reads no GPU; its log ends:\n{self.log[-2000:]}")

    def pages(self, timeout: float) -> Iterator[Page]:
        """Scrape again and again, until the timeout or the agent's end."""
        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline and self.process.poll() is None:
            if url := re.search(r"http://\S+/metrics", self.log):
                with contextlib.suppress(OSError), _direct.open(url[0], timeout=10) as response:
                    text = response.read().decode()
                    yield Page(text.split("\n"))
            time.sleep(max(_POLL, self.interval / 5))

    def device_files(self) -> dict[str, list[str]]:
        """The GPUs' files that the agent and its workers have open or mapped."""
        workers = [int(each.stem) for each in self.calls_folder.iterdir()]
        return {
            "agent": sorted(_device_files(self.process.pid)),
            "worker": sorted({name for pid in workers for name in _device_files(pid)}),
        }


def _device_files(pid: int) -> set[str]:
    names = []
    with contextlib.suppress(OSError):
        for link in Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(OSError):
                names.append(str(link.readlink()))
        names += Path(f"/proc/{pid}/maps").read_text().splitlines()
    return {found[0] for name in names if (found := _DEVICE_FILE.search(name))}


def replay(path: Path, phase: Phase, folder: Path) -> tuple[Page, list[str]]:
    """Run a whole agent on one phase. Return its page, and the differences from the recording."""
    install(path, phase.name, folder / "machine")
    recorded, page, found = Page(phase.metrics), Page([]), ["the agent gave no page"]
    with Agent(folder, read_recording(path).counters, 0.3, str(folder / "machine")) as agent:
        for page in agent.pages(_REPLAY_TIMEOUT):
            if not (found := list(differences(recorded, page, exact=phase.exact))):
                break
    return page, found
