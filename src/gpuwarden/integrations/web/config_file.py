"""The web configuration file, and the certificates that it names."""

from pathlib import Path

from msgspec.structs import replace

from gpuwarden.base.errors import InputError
from gpuwarden.base.text_files import read_text
from gpuwarden.base.yaml_files import read_yaml
from gpuwarden.integrations.web.config import WebConfig, parse_web_config


class WebFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        # All that the last reading needed, whether it succeeded or not.
        self.paths = [path]

    def read(self) -> WebConfig:
        """With the certificates inline. Raises InputError."""
        content = read_yaml(self._path)
        try:
            config = parse_web_config(content)
        except InputError as error:
            raise InputError(f"{self._path}: {error}") from error
        if not config.tls:
            return config
        files = {
            part: self._path.parent / name
            for part in ("cert", "key", "client_ca")
            if (name := getattr(config.tls, f"{part}_file"))
        }
        self.paths = [self._path, *files.values()]
        texts = {part: read_text(path) for part, path in files.items()}
        return replace(config, tls=replace(config.tls, **texts))
