"""Decides which requests are admitted, by the web configuration file."""

import asyncio
import base64
import hmac
import operator
import secrets
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from gpuwarden.base.errors import InputError, located
from gpuwarden.base.text_files import read_text
from gpuwarden.integrations.web import config as web_config
from gpuwarden.integrations.web.config import RateLimit, Tls, WebConfig
from gpuwarden.integrations.web.routes import Reply, text_reply
from gpuwarden.integrations.web.tls import make_context, names_in

_CHALLENGE = {"WWW-Authenticate": 'Basic realm="gpuwarden", charset="UTF-8"'}
_MAX_REMEMBERED = 256
_MAX_WAITING = 16
# All that bcrypt ever reads of a password.
_MAX_PASSWORD_BYTES = 72
# One core at most is taken from the node's work.
_checker = ThreadPoolExecutor(max_workers=1)


class TokenBucket:
    """Enforces the web configuration's rate_limit."""

    def __init__(self, limit: RateLimit, clock: Callable[[], float] = time.monotonic) -> None:
        self._limit = limit
        self._clock = clock
        self._tokens, self._counted_at = float(limit.burst), clock()

    def take(self) -> bool:
        """Returns whether a request may pass. One that may not pass uses no token."""
        now = self._clock()
        earned = (now - self._counted_at) / self._limit.interval
        self._tokens, self._counted_at = min(self._tokens + earned, self._limit.burst), now
        if self._tokens < 1:
            return False
        self._tokens -= 1
        return True


class TooBusyError(Exception):
    """So many unknown passwords wait for their check that this one is refused."""


class Passwords:
    """Checks passwords on a thread, and remembers the results, since bcrypt is slow."""

    def __init__(self, users: Mapping[str, str]) -> None:
        import bcrypt  # most agents have no passwords

        self._bcrypt = bcrypt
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
                _checker, self._bcrypt.checkpw, password[:_MAX_PASSWORD_BYTES], hashed
            )
        finally:
            del self._checks[digest]
        is_right = matches and name in self._hashes
        digests = self._known[is_right]
        digests[digest] = None
        if len(digests) > _MAX_REMEMBERED:
            del digests[next(iter(digests))]
        return is_right


class AccessControl:
    """Checks each request's certificate, rate and password against one configuration.

    Creating it loads the certificates, which blocks and raises InputError. It keeps what the
    `previous` one knows about passwords and the rate, unless their settings have changed.
    """

    _passwords: Passwords | None
    _bucket: TokenBucket | None

    def __init__(self, config: WebConfig, previous: "AccessControl | None" = None) -> None:
        if previous:
            _check_change(previous.config, config)
        self.config: WebConfig = config
        self.context = make_context(config.tls) if config.tls else None
        self._passwords = Passwords(config.users) if config.users else None
        self._bucket = TokenBucket(config.rate_limit) if config.rate_limit else None
        if previous and previous.config.users == config.users:
            self._passwords = previous._passwords
        if previous and previous.config.rate_limit == config.rate_limit:
            self._bucket = previous._bucket

    @property
    def trust(self) -> tuple[str, str] | None:
        """The settings that decide which clients pass the handshake."""
        tls = self.config.tls
        return (tls.client_auth_type, tls.client_ca) if tls else None

    async def refusal(
        self, authorization: str, certificate: Mapping[str, Any] | None
    ) -> Reply | None:
        """Returns the reply that refuses a request, or None if the request is admitted."""
        allowed = self.config.tls.client_allowed_sans if self.config.tls else None
        if allowed is not None and set(names_in(certificate)).isdisjoint(allowed):
            return text_reply(403, "the client certificate has no name that is allowed here")
        # Before the passwords, so that it also slows down guessing.
        if self._bucket and not self._bucket.take():
            return text_reply(429, "too many requests for the web configuration's rate_limit")
        try:
            if self._passwords and not await self._passwords.admit(authorization):
                return text_reply(401, "a valid name and password are needed", _CHALLENGE)
        except TooBusyError:
            return text_reply(503, "too many passwords are being checked", {"Retry-After": "1"})
        return None


class ConfigFile:
    """The web configuration file, if there is one, and the certificates that it names."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        # All that the last reading needed, whether it succeeded or not.
        self.paths = [path] if path else []

    def load(self, previous: AccessControl | None = None) -> AccessControl:
        """Reads the files. Raises InputError."""
        if not self.path:
            return AccessControl(WebConfig())
        # PyYAML is loaded only for those who use it.
        from gpuwarden.base.yaml_files import read_yaml

        content = read_yaml(self.path)
        with located(self.path):
            config = web_config.parse_web_config(content)
            files = {
                part: self.path.parent / name
                for part in ("cert", "key", "client_ca")
                if config.tls and (name := getattr(config.tls, f"{part}_file"))
            }
            self.paths = [self.path, *files.values()]
            texts = {part: read_text(path) for part, path in files.items()}
            tls = replace(config.tls, **texts) if config.tls else None
            return AccessControl(replace(config, tls=tls), previous)

    def warnings(self, access: AccessControl) -> Iterator[str]:
        yield from (f"{self.path}: {each}" for each in access.config.warnings)
        if self.path and not (access.config.tls or access.config.users):
            yield f"{self.path} asks for neither TLS nor passwords, so anyone may scrape"


def _check_change(old: WebConfig, new: WebConfig) -> None:
    """Raises InputError if a reload would drop a protection, as a half-written file could."""
    if bool(new.tls) != bool(old.tls):
        raise InputError(f"TLS can be turned {'on' if new.tls else 'off'} only by a restart")
    if old.users and not new.users:
        raise InputError("basic authentication can be turned off only by a restart")
    if old.tls and new.tls and any(map(operator.lt, _demands(new.tls), _demands(old.tls))):
        raise InputError("the demands on client certificates can be lowered only by a restart")
    if old.rate_limit and not new.rate_limit:
        raise InputError("rate_limit can be turned off only by a restart")


def _demands(tls: Tls) -> tuple[bool, ...]:
    policy = tls.client_auth_type
    return (
        policy == web_config.REQUIRED,
        policy in (web_config.REQUIRED, web_config.IF_GIVEN),
        tls.client_allowed_sans is not None,
    )
