"""Parses Prometheus's web configuration, and refuses a protection that cannot be enforced."""

import re
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from gpuwarden.base.durations import parse_duration
from gpuwarden.base.errors import InputError, did_you_mean, located
from gpuwarden.base.text import brief, quoted

_BCRYPT = re.compile(r"\$2[aby]\$([0-9]{2})\$[./A-Za-z0-9]{21}[.Oeu][./A-Za-z0-9]{31}")
# Each level doubles the time of a check. At 16 it is seconds.
_COSTS = range(4, 17)
_SECTIONS = ("tls_server_config", "http_server_config", "basic_auth_users", "rate_limit")
_BLANK_IF_FALSE = ("rate_limit", "curve_preferences")
_NEVER_BLANK = ("basic_auth_users", "client_allowed_sans")
_VERSIONS = ("TLS10", "TLS11", "TLS12", "TLS13")
_OLDEST_SERVED = "TLS12"
# Those that the most clients have come first.
_CURVES = ("CurveP256", "X25519", "CurveP384", "CurveP521")
_HEADERS: dict[str, tuple[str, ...]] = {
    "Content-Security-Policy": (),
    "Strict-Transport-Security": (),
    "X-Content-Type-Options": ("nosniff",),
    "X-Frame-Options": ("deny", "sameorigin"),
    "X-XSS-Protection": (),
}

REQUIRED = "RequireAndVerifyClientCert"
IF_GIVEN = "VerifyClientCertIfGiven"
# Asking for a certificate that is neither needed nor checked admits the same clients as not asking.
_REQUESTED = "RequestClientCert"
_OPEN_TO_ALL = ("", "NoClientCert", _REQUESTED)
# Python cannot demand a certificate without checking it.
_UNCHECKED = ("RequireAnyClientCert", "RequireClientCert")


class Tls(Struct, frozen=True):
    """The section tls_server_config. The field names are its keys."""

    cert: str = ""
    key: str = ""
    client_ca: str = ""
    cert_file: str = ""
    key_file: str = ""
    client_ca_file: str = ""
    client_auth_type: str = ""
    client_allowed_sans: tuple[str, ...] | None = None
    min_version: str = "TLS12"
    max_version: str = "TLS13"
    cipher_suites: tuple[str, ...] = ()
    curve_preferences: tuple[str, ...] = ()
    # Go ignores it too; the server's order always counts.
    prefer_server_cipher_suites: bool = True


class _Http(Struct, frozen=True):
    # Every client falls back to HTTP/1.1.
    http2: bool = True
    headers: dict[str, str | int] = {}


class _RateLimitSection(Struct, frozen=True):
    # A number is in nanoseconds.
    interval: str | Annotated[int, Meta(ge=0, le=2**63 - 1)] = 0
    burst: Annotated[int, Meta(ge=0, le=2**63 - 1)] = 0


class RateLimit(Struct, frozen=True):
    """One request for each `interval` seconds, of which `burst` can be saved up."""

    interval: float
    burst: int


class WebConfig(Struct, frozen=True):
    """The web configuration as the agent enforces it."""

    tls: Tls | None = None
    headers: dict[str, str] = {}
    users: dict[str, str] = {}
    rate_limit: RateLimit | None = None
    # Where it differs from the file. It never admits a client that the file keeps out.
    warnings: tuple[str, ...] = ()


def parse_web_config(content: object) -> WebConfig:
    """Checks the file's parsed YAML. Raises InputError."""
    sections = _section(content, "the file", _SECTIONS)
    tls = _struct(sections, "tls_server_config", Tls)
    headers = _struct(sections, "http_server_config", _Http).headers
    users = _converted(sections.get("basic_auth_users", {}), dict[str, Any], "basic_auth_users")
    for name, hashed in users.items():
        _check_user(name, str(hashed))
    warnings: list[str] = []
    return WebConfig(
        _checked(tls, warnings) if sections.get("tls_server_config") else None,
        dict(_header(name, str(value)) for name, value in headers.items()),
        users,
        _rate_limit(_struct(sections, "rate_limit", _RateLimitSection), warnings),
        tuple(warnings),
    )


def _section(content: object, title: str, known: tuple[str, ...]) -> dict[str, Any]:
    given = _converted(content, dict[str, Any] | None, title) or {}
    for key, value in given.items():
        if key in _NEVER_BLANK and value is None:
            raise InputError(f"{key} is empty; fill it in, or remove it")
        if key not in known:
            hint = did_you_mean(key.lower(), known)
            raise InputError(f"{quoted(key)} is not a key of {title}{hint}; correct or remove it")
    return {
        key: value
        for key, value in given.items()
        if (value if key in _BLANK_IF_FALSE else value is not None)
    }


def _struct(sections: dict[str, Any], title: str, shape: type[Struct]) -> Any:
    return _converted(_section(sections.get(title), title, shape.__struct_fields__), shape, title)


def _converted(content: object, shape: Any, title: str) -> Any:
    try:
        return msgspec.convert(content, shape)
    except msgspec.ValidationError as error:
        raise InputError(f"{title} has the wrong form ({brief(error, 200)}); correct it") from error


def _check_user(name: str, hashed: str) -> None:
    found = _BCRYPT.fullmatch(hashed)
    if ":" in name or not name.isprintable():
        raise InputError(f"nobody can log in as {quoted(name)}; choose a name without a colon")
    if not found or int(found[1]) not in _COSTS:
        raise InputError(
            f"the password of {quoted(name)} is not a bcrypt hash of cost 4 to 16; "
            "make one with 'htpasswd -nBC 10 NAME'"
        )


def _header(name: str, value: str) -> tuple[str, str]:
    proper = next((each for each in _HEADERS if each.lower() == name.lower()), None)
    if not proper:
        raise InputError(f"the header {quoted(name)} cannot be set; use {', '.join(_HEADERS)}")
    choices = _HEADERS[proper]
    if not (value.isascii() and value.isprintable()) or (choices and value.lower() not in choices):
        allowed = " or ".join(choices) or "one line of ASCII"
        raise InputError(f"{proper} cannot be {quoted(value)}; use {allowed}")
    return proper, value


def _rate_limit(given: _RateLimitSection, warnings: list[str]) -> RateLimit | None:
    if isinstance(given.interval, int):
        interval = given.interval / 1e9
    else:
        with located("rate_limit's interval"):
            interval = parse_duration(given.interval or "0", needs_unit=True)
    if not interval:
        if given.burst:
            warnings.append("rate_limit has no effect without an interval; add one")
        return None
    if not given.burst:
        warnings.append("rate_limit has no burst, so every request gets 429; set it to 1 or more")
    return RateLimit(interval, given.burst)


def _checked(tls: Tls, warnings: list[str]) -> Tls:
    for part in ("cert", "key"):
        if not (getattr(tls, part) or getattr(tls, f"{part}_file")):
            raise InputError(f"tls_server_config lacks {part}_file; add it")
    oldest = _served_version("min_version", tls.min_version, warnings)
    newest = _served_version("max_version", tls.max_version, warnings)
    if tls.min_version > tls.max_version:
        raise InputError("min_version is above max_version; change one of them")
    curve = _one_curve(tls.curve_preferences, warnings)
    tls = replace(tls, min_version=oldest, max_version=newest, curve_preferences=curve)
    return replace(tls, client_auth_type=_client_policy(tls, warnings))


def _served_version(key: str, version: str, warnings: list[str]) -> str:
    if version not in _VERSIONS:
        raise InputError(f"this {key} is not supported; use TLS12 or TLS13")
    if version < _OLDEST_SERVED:
        warnings.append(f"{key} is raised from {version} to {_OLDEST_SERVED}, the oldest served")
    return max(version, _OLDEST_SERVED)


def _one_curve(given: tuple[str, ...], warnings: list[str]) -> tuple[str, ...]:
    """Keeps one of the listed curves, since Python cannot limit a server to several."""
    if unknown := [each for each in given if each not in _CURVES]:
        raise InputError(f"{quoted(unknown[0])} is not a curve; use {', '.join(_CURVES)}")
    listed = tuple(each for each in _CURVES if each in given)
    if len(listed) > 1:
        warnings.append(
            f"only {listed[0]} is offered from curve_preferences, so clients must support it"
        )
    return listed[:1]


def _client_policy(tls: Tls, warnings: list[str]) -> str:
    policy, has_authority = tls.client_auth_type, bool(tls.client_ca or tls.client_ca_file)
    has_names = tls.client_allowed_sans is not None
    if policy not in (*_OPEN_TO_ALL, *_UNCHECKED, IF_GIVEN, REQUIRED):
        raise InputError(
            f"the client_auth_type {quoted(policy)} is not supported; "
            f"use {REQUIRED}, {IF_GIVEN} or NoClientCert"
        )
    if policy in _UNCHECKED and not has_authority:
        raise InputError(
            f"{policy} is not supported without an authority, since a certificate cannot be "
            "demanded unchecked; add client_ca_file"
        )
    if policy in _UNCHECKED or (policy == _REQUESTED and has_authority and has_names):
        warnings.append(
            f"{policy} acts as {REQUIRED}, so only the authority's certificates are admitted"
        )
        return REQUIRED
    if has_authority and policy in _OPEN_TO_ALL:
        if policy != _REQUESTED:
            raise InputError(
                f"client_ca_file would admit everyone; set client_auth_type to {REQUIRED}"
            )
        warnings.append(f"{policy} admits everyone, despite client_ca_file; use {REQUIRED}")
    if not has_authority and policy not in _OPEN_TO_ALL:
        raise InputError(f"{policy} needs a certificate authority; add client_ca_file")
    if has_names and policy in _OPEN_TO_ALL:
        raise InputError(f"client_allowed_sans needs client_auth_type: {REQUIRED}; set that")
    return policy
