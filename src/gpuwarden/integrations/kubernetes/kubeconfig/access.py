"""Turns a kubeconfig's cluster and user into the TLS settings and headers of an HTTP client."""

import base64
import re
import ssl
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

import httpx2
import msgspec

from gpuwarden import __version__
from gpuwarden.base.errors import InputError
from gpuwarden.base.text import brief, quoted
from gpuwarden.base.text_files import shown_path

_TIMEOUT = httpx2.Timeout(30, connect=10)

Entry = dict[str, Any]


class Access(msgspec.Struct, frozen=True):
    """One context of a kubeconfig, with its entries as they are written there.

    Unusable entries raise InputError, OSError, TypeError or ValueError.
    """

    context: str
    cluster: Entry
    user: Entry

    @property
    def server(self) -> str:
        return brief(self.cluster["server"])

    @property
    def extensions(self) -> dict[str, str]:
        """What each request needs, besides the client."""
        name = self.cluster.get("tls-server-name")
        return {"sni_hostname": str(name)} if name else {}

    @property
    def plugin(self) -> object:
        """The user's `exec` entry, unless a token goes before it."""
        return None if self.user.keys() & {"token", "tokenFile"} else self.user.get("exec")

    def with_credentials(self, issued: Entry) -> Self:
        """Add what the plugin has issued."""
        return msgspec.structs.replace(self, user=self.user | issued)

    def http_client(self) -> httpx2.Client:
        """Make a client for a command, whose user a plugin may ask to log in. Raises InputError."""
        try:
            access = self
            if self.plugin:
                from gpuwarden.integrations.kubernetes.kubeconfig.credential_plugin import (
                    run_plugin,
                )

                access = self.with_credentials(run_plugin(self.plugin, self.cluster))
            options = access.client_options()
            return httpx2.Client(**options, verify=access.tls_context(), timeout=_TIMEOUT)
        except (httpx2.InvalidURL, ImportError, OSError, TypeError, ValueError) as e:
            raise InputError(
                f"the context {quoted(self.context)} is unusable: {brief(e, 200)}; check its "
                "server, certificates and keys in the kubeconfig"
            ) from e

    def client_options(self) -> dict[str, Any]:
        """Return the arguments of an httpx client, apart from those for TLS."""
        user = self.user
        if user.get("as-user-extra"):
            raise ValueError("as-user-extra is not supported")
        headers = [
            ("User-Agent", f"gpuwarden/{__version__}"),
            ("Authorization", self.authorization()),
            ("Impersonate-User", user.get("as")),
            ("Impersonate-Uid", user.get("as-uid")),
            *(("Impersonate-Group", each) for each in user.get("as-groups") or ()),
        ]
        return {
            "base_url": self.cluster["server"],
            "headers": [(name, _header_value(text, name)) for name, text in headers if text],
            "proxy": str(self.cluster.get("proxy-url") or "") or None,
        }

    def authorization(self) -> str | None:
        """Return the header Authorization. A token's file is read anew."""
        match self.user:
            case {"tokenFile": path}:
                try:
                    token = Path(path).read_text().strip()
                except OSError as error:
                    cause = f"{shown_path(path)}: {error.strerror}"
                    raise InputError(f"cannot read the token in {cause}; check the file") from error
            case {"token": token}:
                pass
            case {"username": name, "password": password}:
                return f"Basic {base64.b64encode(f'{name}:{password}'.encode()).decode()}"
            case {"auth-provider": {"config": {"id-token": token}}}:
                pass
            case {"auth-provider": _}:
                raise ValueError("its auth-provider has stored no id-token")
            case _:
                return None
        return _header_value(f"Bearer {token}", "the token")

    def tls_context(self) -> ssl.SSLContext:
        """Load the authority to trust, and the user's certificate."""
        with ExitStack() as stack:

            def file_of(entry: Entry, key: str) -> str | None:
                if not (data := entry.get(f"{key}-data")):
                    return entry.get(key) or None
                # ssl reads a key only from a file. This one is private, and gone once it is loaded.
                path = Path(stack.enter_context(tempfile.TemporaryDirectory()), key)
                path.write_bytes(base64.b64decode(data))
                return str(path)

            if authority := file_of(self.cluster, "certificate-authority"):
                context = ssl.create_default_context(cafile=authority)
                # Python 3.13 would refuse the authorities of older clusters, which kubectl accepts.
                context.verify_flags &= ~ssl.VERIFY_X509_STRICT
            else:
                is_checked = self.cluster.get("insecure-skip-tls-verify") is not True
                context = httpx2.create_ssl_context(verify=is_checked)
            if certificate := file_of(self.user, "client-certificate"):
                context.load_cert_chain(certificate, file_of(self.user, "client-key"))
        return context


def _header_value(text: str, what: str) -> str:
    """Refuse what HTTP does not allow, since httpx's own error would show the secret."""
    if not re.fullmatch(r"[!-~]([ -~]*[!-~])?", text):
        raise ValueError(f"{what} is not valid in a header")
    return text
