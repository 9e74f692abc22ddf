"""The people who run `gpuwarden cluster`."""

import json
import os
import subprocess
from pathlib import Path

from rigs.agent import COMMAND, environment, run, wait_for


class User:
    def __init__(self, cluster, name):
        self.variables = {"KUBECONFIG": cluster.kubeconfig(name)}

    def run(self, *args):
        return run("cluster", *args, **self.variables)

    def succeed(self, *args):
        done = self.run(*args)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def kubectl(self, *args):
        """Start kubectl, which finds the plugin on the path."""
        path = f"{Path(COMMAND).parent}:{os.environ['PATH']}"
        return subprocess.Popen(
            ["kubectl", *args],
            env=environment(PATH=path, **self.variables),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def until(self, condition):
        """Return the nodes of the first status that meets the condition."""

        def look():
            nodes = json.loads(self.succeed("status", "--json"))["nodes"]
            return condition(nodes) and nodes

        return wait_for(look, lambda: self.succeed("status")[:3000], longest_pause=1)
