"""Tells systemd that the agent has started."""

import logging
import os
import socket

log = logging.getLogger(__name__)

# Removed from the environment, since programs such as a hook's systemctl would also report there.
_ADDRESS = os.environ.pop("NOTIFY_SOCKET", "")


def notify_ready() -> None:
    """Let `systemctl start` return. Outside a unit with Type=notify, do nothing."""
    if not _ADDRESS:
        return
    address = f"\0{_ADDRESS[1:]}" if _ADDRESS.startswith("@") else _ADDRESS
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
            sender.settimeout(5)
            sender.sendto(b"READY=1", address)
    except OSError as error:
        log.warning("systemd cannot be told of the start (%s); give the unit Type=exec", error)
