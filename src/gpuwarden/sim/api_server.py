"""Stands in for an API server that only lists and watches pods, on loopback."""

import contextlib
import json
import threading
from collections.abc import Callable, Iterator, Mapping
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, urlsplit

from gpuwarden.sim import SimError

# The pods' objects, by UID.
Pods = Mapping[str, Mapping[str, Any]]
_POLL_PERIOD = 0.1


class _Server(ThreadingHTTPServer):
    def __init__(self, pods: Callable[[], Pods]) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.pods = pods
        # What its only client has been told.
        self.told: Pods = {}
        self.closed = threading.Event()


class _Handler(BaseHTTPRequestHandler):
    server: _Server

    def do_GET(self) -> None:
        url = urlsplit(self.path)
        if url.path != "/api/v1/pods":
            self.send_error(HTTPStatus.NOT_FOUND)
            return
        with contextlib.suppress(ConnectionError):
            self.send_response(HTTPStatus.OK)
            self.end_headers()
            if "watch" in parse_qs(url.query):
                self._watch()
            else:
                self.server.told = self.server.pods()
                self._send({"items": list(self.server.told.values())})

    def _watch(self) -> None:
        told = self.server.told
        while not self.server.closed.wait(_POLL_PERIOD):
            pods = self.server.pods()
            for uid in told.keys() - pods.keys():
                self._send({"type": "DELETED", "object": told[uid]})
            for uid in pods.keys() - told.keys():
                self._send({"type": "ADDED", "object": pods[uid]})
            told = pods

    def _send(self, body: object) -> None:
        self.wfile.write(json.dumps(body).encode() + b"\n")

    def log_message(self, *_: Any) -> None:
        pass


@contextlib.contextmanager
def running_api_server(kubeconfig: Path, pods: Callable[[], Pods]) -> Iterator[None]:
    """Serve pods that come and go but never change, and write a kubeconfig. Raises SimError."""
    try:
        server = _Server(pods)
    except OSError as error:
        raise SimError(f"cannot listen on 127.0.0.1: {error.strerror}; check loopback") from error
    cluster = {"server": f"http://127.0.0.1:{server.server_port}"}
    config = {
        "current-context": "demo",
        "contexts": [{"name": "demo", "context": {"cluster": "demo", "user": "demo"}}],
        "clusters": [{"name": "demo", "cluster": cluster}],
        "users": [{"name": "demo", "user": {"token": "demo"}}],
    }
    with server:
        kubeconfig.write_text(json.dumps(config))
        threading.Thread(target=server.serve_forever, args=(_POLL_PERIOD,), daemon=True).start()
        try:
            yield
        finally:
            server.closed.set()
            server.shutdown()
