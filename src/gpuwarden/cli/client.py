"""Reaches the running agent through its control socket."""

import os
import socket
from pathlib import Path

import click
import msgspec

from gpuwarden.agent.settings import find_state_dir
from gpuwarden.host.sockets import short_address
from gpuwarden.model.control import SOCKET_NAME, Cleared, Refusal, Reply, Request
from gpuwarden.model.errors import InputError

_PATIENCE = 15.0

state_dir_option = click.option("--state-dir", metavar="DIR", help="The agent's state folder.")
config_option = click.option("--config", metavar="FILE", help="Its YAML file, if that names it.")


def socket_path(state_dir: str | None, config: str | None) -> Path:
    given = {"state-dir": state_dir, "config": config}
    flags = {name: text for name, text in given.items() if text is not None}
    return find_state_dir(flags, os.environ) / SOCKET_NAME


def ask(path: Path, request: Request) -> Cleared:
    """Raises InputError."""
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(_PATIENCE)
            with short_address(path) as address:
                connection.connect(address)
            connection.sendall(msgspec.json.encode(request) + b"\n")
            reply: Reply = msgspec.json.decode(connection.makefile("rb").readline(), type=Reply)
    except PermissionError as error:
        raise InputError(f"this user may not open {path}; run as the agent's user") from error
    except (FileNotFoundError, NotADirectoryError, ConnectionRefusedError) as error:
        raise InputError(
            f"no agent listens at {path}; start it, or give its --state-dir"
        ) from error
    except (OSError, ValueError) as error:
        raise InputError(f"the agent at {path} did not answer ({error}); see its log") from error
    if isinstance(reply, Refusal):
        raise InputError(reply.message)
    return reply
