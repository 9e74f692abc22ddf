"""Turns a kubeconfig's cluster and user into TLS settings and an Authorization header.

lightkube can do this too, but loading its models would take an eighth of the time of `status`.
"""

import base64
import ssl
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import httpx2

from gpuwarden.base.errors import InputError
from gpuwarden.base.text_files import shown_path

_Entry = Mapping[str, Any]


def tls_context(cluster: _Entry, user: _Entry) -> ssl.SSLContext:
    """Raises OSError, TypeError or ValueError."""
    with ExitStack() as stack:

        def file_of(entry: _Entry, key: str) -> str | None:
            if not (data := entry.get(f"{key}-data")):
                return entry.get(key) or None
            # ssl reads a key only from a file. This one is private, and gone once it is loaded.
            path = Path(stack.enter_context(tempfile.TemporaryDirectory()), key)
            path.write_bytes(base64.b64decode(data))
            return str(path)

        if authority := file_of(cluster, "certificate-authority"):
            context = ssl.create_default_context(cafile=authority)
            # Python 3.13 would refuse the authorities of older clusters, which kubectl accepts.
            context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        else:
            is_checked = cluster.get("insecure-skip-tls-verify") is not True
            context = httpx2.create_ssl_context(verify=is_checked)
        if certificate := file_of(user, "client-certificate"):
            context.load_cert_chain(certificate, file_of(user, "client-key"))
    return context


def authorization(user: _Entry) -> str | None:
    """Raises InputError or ValueError."""
    match user:
        case {"tokenFile": path}:
            try:
                return f"Bearer {Path(path).read_text().strip()}"
            except OSError as error:
                cause = f"{shown_path(path)}: {error.strerror}"
                raise InputError(f"cannot read the token in {cause}; log in again") from error
        case {"token": token} | {"auth-provider": {"config": {"id-token": token}}}:
            return f"Bearer {token}"
        case {"username": name, "password": password}:
            return f"Basic {base64.b64encode(f'{name}:{password}'.encode()).decode()}"
        case {"auth-provider": _}:
            raise ValueError("its auth-provider has stored no id-token")
    return None
