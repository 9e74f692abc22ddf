"""The web server: the metrics, the node page and the probes, with TLS and passwords."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from gpuwarden.base.errors import InputError
from gpuwarden.integrations import Context, Environment, Integration, Validation
from gpuwarden.integrations.web.settings import OPTIONS, WebSettings
from gpuwarden.model.output import Output

# These save 3 MiB in parts of aiohttp that the agent never uses. Its client would parse the
# system's bundle of certificates twice, and its lists of callbacks would load the C++ library.
_IMPORT_VARIABLES = {"SSL_CERT_FILE": os.devnull, "FROZENLIST_NO_EXTENSIONS": "1"}


@dataclass(frozen=True)
class WebIntegration(Integration):
    """Builds the web server. Only an agent that keeps running loads aiohttp (10 MiB)."""

    options = OPTIONS

    settings: WebSettings

    @classmethod
    def configure(cls, values: Mapping[str, Any], environment: Environment) -> Self:
        host, port = values["listen"]
        listen = (host or ("127.0.0.1" if values["demo"] else ""), port)
        return cls(WebSettings(listen, values["web_config_file"], values["web_systemd_socket"]))

    def outputs(self, context: Context) -> Sequence[Output]:
        with _importing_aiohttp():
            from gpuwarden.integrations.web.service import WebService

        return [WebService(self.settings, context)]

    def validate(self, result: Validation) -> None:
        from gpuwarden.integrations.web.access_control import ConfigFile

        if path := self.settings.config_file:
            result.checked.append("web configuration")
            file = ConfigFile(path)
            try:
                result.warnings.extend(file.warnings(file.load()))
            except InputError as error:
                result.errors.append(str(error))


@contextlib.contextmanager
def _importing_aiohttp() -> Iterator[None]:
    """Set `_IMPORT_VARIABLES` during the block."""
    earlier = {name: os.environ[name] for name in _IMPORT_VARIABLES if name in os.environ}
    os.environ.update(_IMPORT_VARIABLES)
    try:
        yield
    finally:
        for name in _IMPORT_VARIABLES:
            del os.environ[name]
        os.environ.update(earlier)
