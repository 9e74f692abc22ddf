"""An authority and its certificates, made by openssl."""

import ssl
import subprocess

import bcrypt

_REQUEST = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"


def hashed(password):
    return bcrypt.hashpw(password.encode(), bcrypt.gensalt(4)).decode()


class Authority:
    def __init__(self, folder, name="ca"):
        self._folder = folder
        self.certificate, self._key = self._make(name, "-addext", "keyUsage=keyCertSign")

    def issue(self, name, alternative="IP:127.0.0.1"):
        """Issue a certificate, and return its path and that of its key."""
        return self._make(
            name,
            *("-CA", self.certificate, "-CAkey", self._key),
            *("-addext", f"subjectAltName={alternative}", "-addext", "basicConstraints=CA:FALSE"),
        )

    def client(self, pair=None):
        context = ssl.create_default_context(cafile=self.certificate)
        if pair:
            context.load_cert_chain(*pair)
        return context

    def _make(self, name, *more):
        certificate, key = self._folder / f"{name}.crt", self._folder / f"{name}.key"
        command = [*_REQUEST.split(), "-subj", f"/CN={name}", "-keyout", key, "-out", certificate]
        subprocess.run([*command, *more], check=True, capture_output=True)
        return certificate, key
