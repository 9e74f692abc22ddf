"""The web server: the metrics, the node page and the probes, with TLS and passwords."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from gpuwarden.base.errors import InputError
from gpuwarden.integrations import Context, Environment, Integration, Validation
from gpuwarden.integrations.web.options import OPTIONS
from gpuwarden.integrations.web.settings import WebSettings

if TYPE_CHECKING:
    from gpuwarden.model.output import Output


@dataclass(frozen=True)
class WebIntegration(Integration):
    """Only an agent that keeps running serves, and loads the server's library."""

    options = OPTIONS

    settings: WebSettings

    @classmethod
    def configure(cls, values: Mapping[str, Any], environment: Environment) -> Self:
        host, port = values["listen"]
        listen = (host or ("127.0.0.1" if values["demo"] else ""), port)
        return cls(WebSettings(listen, values["web_config_file"], values["web_systemd_socket"]))

    def outputs(self, context: Context) -> Sequence[Output]:
        from gpuwarden.integrations.web.output import WebOutput

        return [WebOutput(self.settings, context)]

    def validate(self, result: Validation) -> None:
        from gpuwarden.integrations.web.service import validate

        if path := self.settings.config_file:
            result.checked.append("web configuration")
            try:
                result.warnings.extend(validate(path))
            except InputError as error:
                result.errors.append(str(error))
