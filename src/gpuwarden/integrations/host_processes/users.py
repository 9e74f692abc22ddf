"""Finds the name that the host has for a UID."""

import pwd
from functools import partial
from pathlib import Path

from gpuwarden.base.errors import ActionError
from gpuwarden.base.threads import SerialIO
from gpuwarden.host.processes import has_root_of_host
from gpuwarden.integrations.host_processes.names import NAME_TIMEOUT


class HostUsers:
    """Reads the host's /etc/passwd, and on the host itself also asks its name service."""

    def __init__(self, host_root: Path) -> None:
        # A container's own file and name service would give the names of other users.
        self.is_on_host = host_root == Path("/") and has_root_of_host(host_root / "proc")
        roots = [host_root] if self.is_on_host or host_root != Path("/") else []
        self._files = [each / "etc/passwd" for each in (*roots, host_root / "proc/1/root")]
        # Apart, so that a name service that hangs costs no local user their name.
        self._file_io, self._service_io = SerialIO(NAME_TIMEOUT), SerialIO(NAME_TIMEOUT)

    async def name_of(self, uid: int) -> str:
        """Return the user's name, which is empty if there is none. Raises ActionError."""
        try:
            name = await self._file_io.run(partial(self._from_file, uid))
            if name or not self.is_on_host:
                return name
            return await self._service_io.run(partial(_from_name_service, uid))
        except OSError as error:
            raise ActionError(
                f"users are shown by number, since their names cannot be read ({error.strerror}); "
                f"try 'getent passwd {uid}' on the host"
            ) from error

    def _from_file(self, uid: int) -> str:
        for path in self._files:
            try:
                with path.open(errors="replace") as lines:
                    rows = (line.split(":", 3) for line in lines if line[0] not in "#+-")
                    return next((row[0] for row in rows if row[2:3] == [str(uid)]), "")
            except (FileNotFoundError, NotADirectoryError, PermissionError):
                continue
        return "" if uid else "root"


def _from_name_service(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return ""
