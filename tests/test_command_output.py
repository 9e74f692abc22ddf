"""What the commands print where the locale cannot encode a name."""

import socketserver
import threading

import msgspec
from click.testing import CliRunner

from gpuwarden.cli.reset import reset
from gpuwarden.model.control import SOCKET_NAME, Finished, Progress


class Agent(socketserver.StreamRequestHandler):
    def handle(self):
        if self.rfile.readline():
            for reply in (Progress("waiting for job 7 of 漢"), Finished(True, "done")):
                self.wfile.write(msgspec.json.encode(reply) + b"\n")


def test_a_name_that_the_locale_lacks_does_not_end_a_repair(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with socketserver.UnixStreamServer(SOCKET_NAME, Agent) as agent:
        threading.Thread(target=agent.serve_forever, args=(0.01,), daemon=True).start()
        try:
            runner = CliRunner(charset="latin-1", catch_exceptions=False)
            done = runner.invoke(reset, ["0", "--yes", "--state-dir", str(tmp_path)])
        finally:
            agent.shutdown()
    assert (done.exit_code, done.stdout) == (0, "waiting for job 7 of \\u6f22\nDone.\n")
