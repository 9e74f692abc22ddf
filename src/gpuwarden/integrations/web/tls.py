"""Builds the TLS context from the web configuration, and wraps connections in TLS."""

import asyncio
import contextlib
import ipaddress
import re
import ssl
from asyncio.sslproto import SSLProtocol
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NoReturn, cast

from gpuwarden.base.errors import InputError
from gpuwarden.base.programs import memory_file
from gpuwarden.base.text import quoted
from gpuwarden.integrations.web.config import IF_GIVEN, REQUIRED, Tls

_VERSIONS = {"TLS12": ssl.TLSVersion.TLSv1_2, "TLS13": ssl.TLSVersion.TLSv1_3}
_VERIFY = {REQUIRED: ssl.CERT_REQUIRED, IF_GIVEN: ssl.CERT_OPTIONAL}
# Go's names, and OpenSSL's.
_CURVES = {
    "CurveP256": "prime256v1",
    "CurveP384": "secp384r1",
    "CurveP521": "secp521r1",
    "X25519": "X25519",
}
_SUITES = {
    f"TLS_ECDHE_{signature}_WITH_{go}": f"ECDHE-{signature}-{openssl}"
    for signature in ("ECDSA", "RSA")
    for go, openssl in (
        ("AES_128_GCM_SHA256", "AES128-GCM-SHA256"),
        ("AES_256_GCM_SHA384", "AES256-GCM-SHA384"),
        ("CHACHA20_POLY1305_SHA256", "CHACHA20-POLY1305"),
        ("AES_128_CBC_SHA", "AES128-SHA"),
        ("AES_256_CBC_SHA", "AES256-SHA"),
    )
}
# Neither Go nor Python lets anyone choose among these.
_TLS13_SUITES = {"TLS_AES_128_GCM_SHA256", "TLS_AES_256_GCM_SHA384", "TLS_CHACHA20_POLY1305_SHA256"}
_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----[A-Za-z0-9+/=\s]+-----END CERTIFICATE-----")


def make_context(tls: Tls) -> ssl.SSLContext:
    """Builds a server context from settings with their files inline. Raises InputError."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = _VERSIONS[tls.min_version]
    context.maximum_version = _VERSIONS[tls.max_version]
    context.options |= ssl.OP_NO_RENEGOTIATION
    _choose_suites(context, tls)
    for name in tls.curve_preferences[:1]:
        try:
            context.set_ecdh_curve(_CURVES[name])
        except (OSError, ValueError) as error:
            raise InputError(f"this OpenSSL cannot use the curve {name}; choose another") from error
    try:
        with _as_file(tls.cert) as certificate, _as_file(tls.key) as key:
            context.load_cert_chain(certificate, key, _refuse_passphrase)
    except OSError as error:
        cause = getattr(error, "reason", None)
        cause = cause.lower().replace("_", " ") if cause else "no PEM block was found"
        raise InputError(
            f"the certificate and key are not usable ({cause}); give a matching pair in PEM"
        ) from error
    if tls.client_auth_type in _VERIFY:
        context.verify_mode = _VERIFY[tls.client_auth_type]
        # As in Go, an intermediate authority in the file is trusted by itself.
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        try:
            context.load_verify_locations(cadata="\n".join(_CERTIFICATE.findall(tls.client_ca)))
        except (OSError, ValueError) as error:
            raise InputError(
                "client_ca_file has no usable certificate; give the authority's certificate in PEM"
            ) from error
    return context


def small_tls_protocol(
    inner: asyncio.BaseProtocol, context: ssl.SSLContext
) -> asyncio.BaseProtocol:
    """Wraps a server's protocol in asyncio's TLS layer, with small buffers.

    asyncio's own take 256 KiB from the start and over 1 MiB under load, and no public setting
    reaches them all. So this function and its class, and nothing else, use asyncio's private API.
    """
    protocol: Any = _SmallTls(asyncio.get_running_loop(), inner, context, None, server_side=True)  # type: ignore[arg-type]
    protocol._set_read_buffer_limits(protocol.max_size)
    return cast(asyncio.BaseProtocol, protocol)


class _SmallTls(SSLProtocol):
    max_size = 2**12

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        cast(asyncio.Transport, transport).set_write_buffer_limits(1)
        super().connection_made(transport)

    def _fatal_error(self, exc: BaseException, message: str = "Fatal error on transport") -> None:
        super()._fatal_error(exc, message)
        # A failed handshake's traceback is a reference cycle that holds all of OpenSSL's buffers.
        exc.__traceback__ = None


def names_in(certificate: Mapping[str, Any] | None) -> Iterator[str]:
    """Yields a certificate's alternative names, spelled as Go spells them."""
    for kind, name in (certificate or {}).get("subjectAltName", ()):
        if kind in ("DNS", "email", "URI"):
            yield name
        elif kind == "IP Address":
            with contextlib.suppress(ValueError):
                yield str(ipaddress.ip_address(name.strip()))


def _choose_suites(context: ssl.SSLContext, tls: Tls) -> None:
    older = [name for name in tls.cipher_suites if name not in _TLS13_SUITES]
    if unknown := [name for name in older if name not in _SUITES]:
        raise InputError(
            f"the cipher suite {quoted(unknown[0])} is not supported; "
            "use TLS_ECDHE_* ones, such as TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256"
        )
    if older:
        context.set_ciphers(":".join(_SUITES[name] for name in older))
    elif tls.cipher_suites and tls.max_version != "TLS13":
        raise InputError("cipher_suites has no suite for TLS 1.2; add one, or raise max_version")
    elif tls.cipher_suites:
        context.minimum_version = ssl.TLSVersion.TLSv1_3


@contextlib.contextmanager
def _as_file(text: str) -> Iterator[Path]:
    """Yields a path to the text in memory. OpenSSL needs a path, and a key must not be on disk."""
    with memory_file() as file:
        file.write(text.encode(errors="replace"))
        file.flush()
        yield Path(f"/proc/self/fd/{file.fileno()}")


def _refuse_passphrase() -> NoReturn:
    raise InputError("the key has a passphrase; remove it with 'openssl pkey'")
