"""The settings of the web server."""

from pathlib import Path

from msgspec import Struct


class WebSettings(Struct, frozen=True):
    """Where the server listens, and the web configuration that guards it."""

    # An empty host means every address.
    listen: tuple[str, int]
    config_file: Path | None = None
    # Serve on systemd's sockets, and ignore `listen`.
    systemd_socket: bool = False
