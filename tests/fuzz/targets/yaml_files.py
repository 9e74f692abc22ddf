"""The options file, the web configuration and dcgm-exporter's file."""

import re

from fuzz.parser import MIB, ROOT, Parser, refused, saved
from gpuwarden.agent.config_file import read_config
from gpuwarden.base.errors import InputError
from gpuwarden.base.yaml_files import read_yaml
from gpuwarden.dcgm_exporter.flags import FLAGS
from gpuwarden.dcgm_exporter.intervals import with_periods
from gpuwarden.dcgm_exporter.yaml_config import read_yaml_config
from gpuwarden.integrations.web.config import parse_web_config
from gpuwarden.model.counters import default_counters
from test_exporter_settings import ONE, TWO

_COUNTERS = default_counters()


def options_file(data: bytes) -> bool:
    try:
        found = read_config(saved("options.yaml", data))
    except InputError as error:
        return refused(error)
    for text, _ in found.values():
        assert b"\0" not in text.encode()
        assert len(text) <= 2**16
    return True


def web_file(data: bytes) -> bool:
    try:
        found = parse_web_config(read_yaml(saved("web.yaml", data)))
    except InputError as error:
        return refused(error)
    assert all(each.isascii() and len(each) == 60 for each in found.users.values())
    assert all(re.fullmatch(r"[ -~]*", each) for each in found.headers.values())
    return True


def exporter_file(data: bytes) -> bool:
    try:
        found = read_yaml_config(saved("exporter.yaml", data))
    except InputError as error:
        return refused(error)
    assert found.given.keys() <= FLAGS.keys()
    assert all(b"\0" not in each.text.encode() for each in found.given.values())
    assert all(b"\0" not in "".join(row).encode() for e in found.entries for row in e.rows or ())
    warnings: list[str] = []
    for entry in found.entries:
        timed = with_periods(_COUNTERS, 30, entry.groups, warnings)
        assert all(0.2 <= each.period <= 3600 for each in timed)
    for warning in (*warnings, *found.warnings, *found.unknown):
        refused(warning)
    return True


def _example(page: str) -> str:
    return (ROOT / "docs" / page).read_text(encoding="utf-8").split("```yaml\n")[1].split("```")[0]


_HASH = f"$2y$10${'a' * 21}e{'a' * 31}"
_TLS = _example("serving.md").replace("$2y$10$...", _HASH)
_USERS = f"basic_auth_users:\n  alice: &a {_HASH}\n  bob: *a\n"
_HEADERS = 'http_server_config: {headers: {<<: {X-XSS-Protection: 1}, X-Frame-Options: "deny"}}\n'
_ENTITIES = "    entities: {switch: {indices: [0, 2-3], links: none}, cpu: {cores: 0-71}}\n"
PARSERS = [
    Parser(options_file, [_example("configuration.md"), '{"node-name": "a", "demo": 1}'], MIB),
    Parser(web_file, [_TLS, _USERS + _HEADERS], MIB),
    Parser(exporter_file, [ONE, TWO, _example("migration.md") + _ENTITIES], MIB),
]
