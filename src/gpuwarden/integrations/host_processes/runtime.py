"""Asks Docker, or a runtime with its API such as Podman, for a container's name."""

import os
from http import HTTPStatus
from pathlib import Path

import aiohttp
import msgspec

from gpuwarden.base.errors import ActionError
from gpuwarden.integrations.host_processes.names import NAME_TIMEOUT

_LONGEST_ANSWER = 2**20
_NOT_DOCKER = "give --container-runtime-socket the socket of Docker or Podman"


class _Container(msgspec.Struct, rename="pascal"):
    id: str
    name: str


class Runtime:
    """A client of the runtime's socket. It only reads, with one request for each container."""

    def __init__(self, socket: Path) -> None:
        self._socket = socket

    async def name_of(self, container_id: str) -> str:
        """Return the name, which is empty for another runtime's container. Raises ActionError."""
        try:
            answer = await self._inspect(container_id)
            found = None if answer is None else msgspec.json.decode(answer, type=_Container)
        except TimeoutError as error:
            raise self._error(f"took over {NAME_TIMEOUT:g} s", "check the runtime") from error
        except aiohttp.ClientConnectorError as error:
            cause = os.strerror(error.errno) if error.errno else "its path is too long"
            remedy = "check that the runtime runs, and that the agent may use its socket"
            raise self._error(f"cannot be reached ({cause})", remedy) from error
        except (aiohttp.ClientError, OSError, ValueError, RecursionError) as error:
            raise self._error("does not answer as Docker does", _NOT_DOCKER) from error
        # A runtime also finds a container by its name, which may look like another's id.
        return found.name.removeprefix("/") if found and found.id == container_id else ""

    async def _inspect(self, container_id: str) -> bytes | None:
        connector = aiohttp.UnixConnector(str(self._socket))
        timeout, url = aiohttp.ClientTimeout(NAME_TIMEOUT), f"/containers/{container_id}/json"
        async with (
            aiohttp.ClientSession("http://runtime", connector=connector, timeout=timeout) as client,
            client.get(url, allow_redirects=False) as response,
        ):
            if response.status == HTTPStatus.NOT_FOUND:
                return None
            if response.status != HTTPStatus.OK:
                remedy = "allow GET /containers/ID/json, and see the runtime's log"
                raise self._error(f"answers with status {response.status}", remedy)
            answer = b""
            async for part in response.content.iter_any():
                if len(answer := answer + part) > _LONGEST_ANSWER:
                    raise self._error("answers with over 1 MiB", _NOT_DOCKER)
            return answer

    def _error(self, cause: str, remedy: str) -> ActionError:
        return ActionError(f"containers are shown by id, since {self._socket} {cause}; {remedy}")
