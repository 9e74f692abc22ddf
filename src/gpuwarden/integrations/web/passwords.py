"""Basic authentication against bcrypt hashes."""

import asyncio
import base64
import hmac
import secrets
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

import bcrypt

_MAX_REMEMBERED = 256
_MAX_WAITING = 16
# All that bcrypt ever reads of a password.
_MAX_PASSWORD_BYTES = 72
# One core at most is taken from the node's work.
_checker = ThreadPoolExecutor(max_workers=1)


class TooBusyError(Exception):
    """So many unknown passwords wait for their check that this one is refused."""


class Passwords:
    """Checks passwords on a thread, and remembers the results, since bcrypt is slow."""

    def __init__(self, users: Mapping[str, str]) -> None:
        self._hashes = {name.encode(): hashed.encode() for name, hashed in users.items()}
        # An unknown name costs as much time as the slowest known one.
        self._decoy = max(self._hashes.values(), key=lambda hashed: hashed[4:6])
        # Only keyed digests are kept and compared, so neither memory nor timing leaks a password.
        self._key = secrets.token_bytes(32)
        # Kept apart, so that a flood of wrong passwords pushes out no right one.
        self._known: dict[bool, dict[bytes, None]] = {True: {}, False: {}}
        self._checks: dict[bytes, asyncio.Task[bool]] = {}

    async def admit(self, authorization: str) -> bool:
        """Returns whether an Authorization header has a valid login. Raises TooBusyError."""
        scheme, _, encoded = authorization.partition(" ")
        try:
            credentials = base64.b64decode(encoded.strip(), validate=True)
        except ValueError:
            return False
        if scheme.lower() != "basic" or b":" not in credentials:
            return False
        digest = hmac.digest(self._key, credentials, "sha256")
        for is_right, digests in self._known.items():
            if digest in digests:
                return is_right
        if digest not in self._checks:
            if len(self._checks) >= _MAX_WAITING:
                raise TooBusyError
            self._checks[digest] = asyncio.create_task(self._check(credentials, digest))
        return await asyncio.shield(self._checks[digest])

    async def _check(self, credentials: bytes, digest: bytes) -> bool:
        name, _, password = credentials.partition(b":")
        hashed = self._hashes.get(name, self._decoy)
        try:
            matches = await asyncio.get_running_loop().run_in_executor(
                _checker, bcrypt.checkpw, password[:_MAX_PASSWORD_BYTES], hashed
            )
        finally:
            del self._checks[digest]
        is_right = matches and name in self._hashes
        digests = self._known[is_right]
        digests[digest] = None
        if len(digests) > _MAX_REMEMBERED:
            del digests[next(iter(digests))]
        return is_right
