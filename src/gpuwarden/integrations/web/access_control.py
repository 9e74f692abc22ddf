"""Who may ask: the web configuration in force."""

import logging
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from gpuwarden.base.errors import InputError
from gpuwarden.integrations.web.config import IF_GIVEN, REQUIRED, Tls, WebConfig
from gpuwarden.integrations.web.rate_limit import TokenBucket
from gpuwarden.integrations.web.routes import Reply, note

if TYPE_CHECKING:
    import ssl

    from gpuwarden.integrations.web.passwords import Passwords

log = logging.getLogger(__name__)


class Prepared(NamedTuple):
    """A configuration, with its certificates and passwords ready for use."""

    config: WebConfig
    context: "ssl.SSLContext | None"
    passwords: "Passwords | None"


class AccessControl:
    def __init__(self) -> None:
        self.config = WebConfig()
        self.context: ssl.SSLContext | None = None
        self._passwords: Passwords | None = None
        self._bucket: TokenBucket | None = None
        # An open connection would keep what its handshake was granted.
        self.trust_changed: Callable[[], None] = lambda: None

    def begin(self, config: WebConfig) -> None:
        """Takes the first configuration, before the event loop runs. Raises InputError."""
        self.apply(self.load(config))

    def prepare(self, config: WebConfig) -> Prepared:
        """Checks and loads a change. It reads files, so call it on a thread. Raises InputError."""
        old = self.config
        # A file that is empty for a moment must not open the door.
        if bool(config.tls) != bool(old.tls):
            raise InputError(f"TLS is turned {'on' if config.tls else 'off'} only by a restart")
        if old.users and not config.users:
            raise InputError("basic authentication is turned off only by a restart")
        if (
            old.tls
            and config.tls
            and any(map(operator.lt, _demands(config.tls), _demands(old.tls)))
        ):
            raise InputError("the demands on client certificates are lowered only by a restart")
        if old.rate_limit and not config.rate_limit:
            raise InputError("rate_limit is turned off only by a restart")
        return self.load(config)

    def apply(self, prepared: Prepared) -> None:
        """Puts a configuration in force."""
        old, new = self.config.tls, prepared.config.tls
        for warning in prepared.config.warnings:
            log.warning("the web configuration: %s", warning)
        if (limit := prepared.config.rate_limit) != self.config.rate_limit:
            self._bucket = TokenBucket(limit) if limit else None
        self.config, self.context, self._passwords = prepared
        if old and new and _trust(old) != _trust(new):
            self.trust_changed()

    @property
    def is_open(self) -> bool:
        """Whether whoever could connect may ask."""
        tls = self.config.tls
        has_names = tls and tls.client_allowed_sans is not None
        return not (self._passwords or self._bucket or has_names)

    async def refusal(self, authorization: str, about_peer: Callable[[str], Any]) -> Reply | None:
        tls = self.config.tls
        if tls and tls.client_allowed_sans is not None:
            from gpuwarden.integrations.web.tls import names_in

            if set(names_in(about_peer("peercert"))).isdisjoint(tls.client_allowed_sans):
                return note(403, "this certificate has no name that is allowed here")
        # Before the passwords, so that it also slows down guessing.
        if self._bucket and not self._bucket.take():
            return note(429, "too many requests for the web configuration's rate_limit")
        if passwords := self._passwords:
            from gpuwarden.integrations.web.passwords import TooBusyError

            try:
                if not await passwords.admit(authorization):
                    challenge = {"WWW-Authenticate": 'Basic realm="gpuwarden", charset="UTF-8"'}
                    return note(401, "a valid name and password are needed", challenge)
            except TooBusyError:
                return note(503, "too many passwords are being checked", {"Retry-After": "1"})
        return None

    def load(self, config: WebConfig) -> Prepared:
        """Loads its certificates and passwords, and changes nothing. Raises InputError."""
        context, passwords = self.context, self._passwords
        if config.tls and config.tls != self.config.tls:
            from gpuwarden.integrations.web.tls import make_context

            context = make_context(config.tls)
        if config.users != self.config.users:
            from gpuwarden.integrations.web.passwords import Passwords

            passwords = Passwords(config.users)
        return Prepared(config, context, passwords)


def _demands(tls: Tls) -> tuple[bool, ...]:
    policy = tls.client_auth_type
    return policy == REQUIRED, policy in (REQUIRED, IF_GIVEN), tls.client_allowed_sans is not None


def _trust(tls: Tls) -> tuple[str, str]:
    return tls.client_auth_type, tls.client_ca
