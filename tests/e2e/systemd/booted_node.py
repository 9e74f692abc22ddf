"""A node on which systemd is process 1, and a shell on it."""

import json
import os
import subprocess
import urllib.request
from pathlib import Path

from rigs.agent import TIMEOUT, wait_for
from rigs.docs import example
from rigs.scrape import Scrape

MACHINE = "/srv/machine"
# What `status` says when it has read the GPUs itself.
NO_AGENT = "without an agent"
_CHECKOUT = Path(__file__).parents[3]
_VARIABLES = (
    *("PATH=/usr/local/bin:/usr/sbin:/usr/bin", "LANG=C.UTF-8", "TERM=xterm"),
    *("PIP_NO_INDEX=1", "PIP_FIND_LINKS=/root/wheels", f"GPUWARDEN_SIM={MACHINE}"),
)
_UIDS = {"root": 0, "alice": 5001, "bob": 5002}


class BootedNode:
    """It shares the rig's network. Its processes and files end with `power_off`."""

    def __init__(self):
        assert os.environ.get("E2E_ISOLATED") == "yes", "run these tests with 'make e2e'"
        script = (
            'echo $$ > "$E2E_CGROUP/cgroup.procs" && exec unshare --cgroup --mount --pid --fork'
            " --kill-child tests/e2e/systemd/boot"
        )
        # Where `log` begins.
        self.since = "@0"
        self._unshare = subprocess.Popen(["sh", "-c", script], cwd=_CHECKOUT)
        self._pid = wait_for(self._systemds_pid)
        wait_for(lambda: self.run("systemctl is-system-running").stdout == "running\n")

    def _systemds_pid(self):
        assert self._unshare.poll() is None, "the node did not boot"
        parent = self._unshare.pid
        pid = Path(f"/proc/{parent}/task/{parent}/children").read_text().strip()
        return pid and Path(f"/proc/{pid}/comm").read_text() == "systemd\n" and pid

    def command(self, user="root"):
        """Return what makes the words after it run on the node."""
        ids = (f"--setuid={_UIDS[user]}", f"--setgid={100 if _UIDS[user] else 0}")
        enter = ("nsenter", f"--target={self._pid}", "--mount", "--pid", "--cgroup", *ids)
        return (*enter, "env", "--ignore-environment", *_VARIABLES)

    def run(self, script, user="root", timeout=2 * TIMEOUT):
        return subprocess.run(
            [*self.command(user), "sh", "-ec", script],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=timeout,
        )

    def sh(self, script, user="root", **options):
        """Run lines that must succeed, and return all that they print."""
        done = self.run(script, user, **options)
        assert done.returncode == 0, f"{script}\n{done.stdout}\n{self.log()}"
        return done.stdout

    def path(self, name):
        return Path(f"/proc/{self._pid}/root{name}")

    def write(self, name, text, mode=0o644):
        (path := self.path(name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        path.chmod(mode)

    def configure(self, **options):
        """Put options into /etc/default/gpuwarden, and restart the agent."""
        lines = (f"GPUWARDEN_{name.upper()}={value}\n" for name, value in options.items())
        self.write("/etc/default/gpuwarden", "".join(lines))
        self.sh("systemctl restart gpuwarden")

    def allow_repairs(self):
        drop_in = example("systemd.md", "CAP_SYS_ADMIN")
        self.write("/etc/systemd/system/gpuwarden.service.d/override.conf", drop_in)
        self.sh("systemctl daemon-reload")

    def gpu(self, index):
        return json.loads(self.sh("gpuwarden sim show --json"))["gpus"][index]

    def show(self, key, unit="gpuwarden"):
        return self.sh(f"systemctl show --value --property {key} {unit}").strip()

    def log(self):
        return self.run(f"journalctl --unit gpuwarden --output cat --since {self.since}").stdout

    def until(self, condition):
        return wait_for(condition, self.log, longest_pause=0.5)

    def scrape(self, port=9400):
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics", timeout=TIMEOUT) as answer:
            return Scrape(answer.read().decode())

    def until_scraped(self, name, **labels):
        return self.until(lambda: self.scrape().find(name, **labels))

    def power_off(self):
        journal = self.run("journalctl --output short-precise").stdout
        Path(os.environ["E2E_LOGS"], "journal.log").write_text(journal)
        self._unshare.kill()
        self._unshare.wait()
