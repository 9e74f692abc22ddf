"""The options of the web server, and the settings that are made from them."""

import re
from pathlib import Path

from msgspec import Struct

from gpuwarden.base.errors import InputError
from gpuwarden.base.options import MAX_PORT, Option, path, switch
from gpuwarden.base.text import quoted


class WebSettings(Struct, frozen=True):
    # An empty host means every address.
    listen: tuple[str, int]
    config_file: Path | None = None
    # Serve on systemd's sockets, and ignore `listen`.
    systemd_socket: bool = False


def _address(given: str) -> tuple[str, int]:
    found = re.fullmatch(r"(?:(?:\[([^\[\]]+)\]|([^:\[\]/\s]*)):)?([0-9]{1,5})", given)
    if not found or int(found[3]) > MAX_PORT or not given.isprintable():
        raise InputError(
            f"{quoted(given)} is not an address; write :9400, 127.0.0.1:9400 or [::1]:9400, "
            f"with a port up to {MAX_PORT}"
        )
    return found[1] or found[2] or "", int(found[3])


# fmt: off
OPTIONS = (
    Option("listen", "[HOST]:PORT", ":9400", _address,
           "Where to serve. Without a host: on every address, or on loopback under --demo."),
    Option("web-config-file", "FILE", None, path,
           "A file that turns on TLS and passwords, in Prometheus's web configuration format."),
    Option("web-systemd-socket", None, "false", switch,
           "Serve on the sockets that systemd passes, instead of --listen."),
)
# fmt: on
