"""The in-process node without a scheduler: a host's processes as files, and a runtime's socket."""

import http.server
import json
import socketserver
import threading

from rigs.counting import CountingNode
from rigs.slurm import write

ALICE, BOB = 1000, 1001
PASSWD = f"root:x:0:0::/root:/bin/sh\nalice:x:{ALICE}:100::/:/bin/sh\nbob:x:{BOB}:100::/:/bin/sh\n"
GIB = 2**30


def container_id(number):
    return f"{number:012x}" + "c" * 52


def in_docker(number):
    return f"0::/system.slice/docker-{container_id(number)}.scope"


def write_process(root, pid, uid, cgroup="0::/system.slice/ssh.service", name="python", started=0):
    """`started` is in seconds since the boot."""
    stat = f"{pid} ({name}) S {'0 ' * 18}{round(started * 100)} 0 0\n"
    status = f"Name:\t{name}\nUid:\t{uid}\t0\t0\t0\n"
    for file, text in {"cgroup": cgroup, "comm": name, "status": status, "stat": stat}.items():
        write(root / f"proc/{pid}/{file}", text + "\n")


def host_owners(scrape, family="info", **labels):
    """By an owner's own labels, joined with slashes, its value."""
    names = ("user", "container", "daemon", "overflow")
    return {
        "/".join(filter(None, map(each.labels.get, names))): each.value
        for each in scrape.find(f"gpuwarden_owner_{family}", source="host", **labels)
    }


class LabNode(CountingNode):
    """It has Slurm only once the test starts slurmd."""

    def __init__(self, folder, monkeypatch):
        super().__init__(folder, monkeypatch)
        write(self.host_root / "etc/passwd", PASSWD)
        write_process(self.host_root, 1, 0, "0::/init.scope", "systemd")
        self.are_names_answered = True

    def use(self, pid, uid, *details, load=0.0, gib=1, device="0", mps=False, **more):
        write_process(self.host_root, pid, uid, *details, **more)
        self.machine.load(device, load, pid, gib * GIB, mps)

    def uptime(self):
        return self.now - self._booted

    def publish_only(self):
        """In the agent, tasks of their own look the names up, and then have it publish again."""
        super().publish_only()
        if self.are_names_answered:
            for names in getattr(self.source_named("host"), "names", {}).values():
                self._loop.run_until_complete(names.look_up_due())
            super().publish_only()

    def findings(self):
        return self._loop.run_until_complete(self.source_named("host").findings())

    def records(self):
        found = self._loop.run_until_complete(self.usage.store.ended_since(0))
        return sorted([*found, *self.usage.running()], key=lambda e: (e.start, str(e.owner)))


class FakeRuntime(socketserver.ThreadingUnixStreamServer):
    """Answers as Docker does, or with the status and body in `answer`."""

    daemon_threads = True

    def __init__(self, path):
        super().__init__(str(path), _Handler)
        self.path, self.names, self.requests, self.answer = path, {}, [], None
        self.may_answer = threading.Event()
        self.may_answer.set()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def handle_error(self, request, client_address):
        """The agent may hang up first."""

    def close(self):
        self.may_answer.set()
        self.shutdown()
        self.server_close()


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        runtime, wanted = self.server, self.path.split("/")[2]
        runtime.requests.append(self.path)
        runtime.may_answer.wait()
        status, body = 404, b'{"message": "No such container"}'
        if wanted in runtime.names:
            found = {"Id": wanted, "Name": f"/{runtime.names[wanted]}", "Config": {"Env": []}}
            status, body = 200, json.dumps(found).encode()
        status, body = runtime.answer or (status, body)
        self.send_response(status)
        self.send_header("Location", "/containers/elsewhere/json")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass
