"""The server's URL, credentials and trusted certificates."""

import base64
import re
import ssl
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from gpuwarden.base.errors import InputError

TOKEN_VARIABLE = "GPUWARDEN_PROMETHEUS_TOKEN"
PASSWORD_VARIABLE = "GPUWARDEN_PROMETHEUS_PASSWORD"

_LONGEST_SECRET = 2**16
_MAX_CA_BYTES = 16 * 2**20
_VISIBLE_ASCII = re.compile(r"[!-~]+")


@dataclass(frozen=True)
class PrometheusAccess:
    """How to reach the server. `secrets` has the texts that no message may repeat."""

    url: str
    tls: ssl.SSLContext | None
    headers: dict[str, str] = field(repr=False)
    secrets: tuple[str, ...] = field(repr=False)


def load_access(
    url: str,
    variables: Mapping[str, str],
    *,
    token_file: Path | None,
    username: str | None,
    password_file: Path | None,
    ca_file: Path | None,
    tenant: str | None,
) -> PrometheusAccess:
    """Check the options and read their files. Raises InputError, which never holds a secret."""
    url = _checked(url)
    token = _secret("--token-file", token_file, variables.get(TOKEN_VARIABLE, "")).strip()
    password = _secret("--password-file", password_file, variables.get(PASSWORD_VARIABLE, ""))
    if token and username:
        raise InputError("both a token and --username are given; give only one of them")
    if bool(username) != bool(password):
        raise InputError(
            f"basic authentication needs --username, and --password-file or {PASSWORD_VARIABLE}"
        )
    headers = {}
    if token:
        headers["Authorization"] = f"Bearer {_header_text('the token', token)}"
    elif username:
        token = base64.b64encode(f"{username}:{password}".encode(errors="surrogateescape")).decode()
        headers["Authorization"] = f"Basic {token}"
    if tenant:
        headers["X-Scope-OrgID"] = _header_text("--tenant", tenant)
    return PrometheusAccess(
        url, _tls(url, ca_file), headers, tuple(filter(None, (token, password)))
    )


def _checked(url: str) -> str:
    # The URL is not repeated here, since a faulty one may hold a password.
    if "@" in url or "?" in url or "#" in url:
        raise InputError(
            "--prometheus takes no credentials, query or fragment; "
            "use --token-file, or --username and --password-file"
        )
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable or not _VISIBLE_ASCII.fullmatch(url):
        raise InputError("--prometheus is not a URL; write http://HOST:9090 or https://HOST/PREFIX")
    return url.rstrip("/")


def _secret(flag: str, path: Path | None, otherwise: str) -> str:
    if path is None:
        return otherwise
    try:
        with path.open("rb") as file:
            text = file.read(_LONGEST_SECRET + 1).decode(errors="surrogateescape")
    except OSError as error:
        # The path is not shown, in case the user gave the secret itself instead of a file.
        raise InputError(f"{flag}: {error.strerror}; give a file that you can read") from error
    if not text.strip() or len(text) > _LONGEST_SECRET:
        raise InputError(f"{flag}: the file is empty or too long; put just the secret in it")
    return text.rstrip("\r\n")


def _header_text(what: str, text: str) -> str:
    if not _VISIBLE_ASCII.fullmatch(text):
        raise InputError(f"{what} has spaces, line ends or non-ASCII characters; remove them")
    return text


def _tls(url: str, ca_file: Path | None) -> ssl.SSLContext | None:
    if urlsplit(url).scheme == "http":
        if ca_file:
            raise InputError("--ca-file has no effect on http://; use https://, or leave it out")
        return None
    try:
        if ca_file and (ca_file.is_char_device() or ca_file.stat().st_size > _MAX_CA_BYTES):
            raise InputError(f"--ca-file: {ca_file} is a device or over 16 MiB; give a PEM file")
        return ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        raise InputError(f"--ca-file: {ca_file} is unusable ({error}); give a PEM file") from error
