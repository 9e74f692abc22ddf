"""Headless Chromium with its back-forward cache on, and a site whose answers a test decides."""

import contextlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from playwright.sync_api import sync_playwright

from gpuwarden.integrations.web.routes import Routes, text_reply
from gpuwarden.model.page import Body, Page
from rigs.agent import TIMEOUT
from rigs.programs import needed

# Whatever the browser would look up by itself goes nowhere.
_OFFLINE = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
# The address bar's pages would take most of the CPU time. This replaces Playwright's own list, so
# it repeats the features that change how a page is loaded, or that call a server.
_UNUSED_FEATURES = (
    *("WebUIOmniboxPopup", "WebUIOmniboxAimPopup", "AimEnabled", "LensOverlay", "MediaRouter"),
    *("AvoidUnnecessaryBeforeUnloadCheckSync", "DestroyProfileOnBrowserClose", "PaintHolding"),
    *("HttpsUpgrades", "HttpsFirstBalancedModeAutoEnable", "ThirdPartyStoragePartitioning"),
    *("NetworkTimeServiceQuerying", "OptimizationHints", "PreconnectToSearch"),
    "AvoidCorsURLLoaderRestartOnRedirect",
)
_PREFIX = "/nodes/a"


@contextlib.contextmanager
def running_chromium():
    program = needed("chromium", "chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=program,
            args=[_OFFLINE, f"--disable-features={','.join(_UNUSED_FEATURES)}"],
            ignore_default_args=["--disable-back-forward-cache"],
        )
        yield browser
        browser.close()


class Site(ThreadingHTTPServer):
    """The agent's routes for `status`, below a prefix, as behind a proxy."""

    def __init__(self, status):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.status = status
        self.url = f"http://127.0.0.1:{self.server_port}{_PREFIX}/"
        self.asked = []
        # A reply to give in place of the agent's.
        self.instead = None
        # Clear it to make requests hang.
        self.answers = threading.Event()
        self.answers.set()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def reply_to(self, path):
        self.asked.append(path)
        self.answers.wait(TIMEOUT)
        if not path.startswith(f"{_PREFIX}/"):
            return text_reply(404, "outside the prefix")
        page = Page(Body(b"values"), Body(b""), expires=1, not_ready="")
        routes = Routes(lambda: page, lambda: self.status, lambda: 0)
        return self.instead or routes.answer("GET", path.removeprefix(_PREFIX), "gzip")

    def server_close(self):
        self.answers.set()
        self.shutdown()
        super().server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        reply = self.server.reply_to(self.path)
        with contextlib.suppress(ConnectionError):
            self.send_response(reply.status)
            for name, value in reply.headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(reply.body)

    def log_message(self, *_):
        pass
