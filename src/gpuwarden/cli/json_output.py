"""JSON as every command prints it."""

import json

import msgspec


def to_json(content: object, indent: int | None = 2) -> str:
    """Encode as ASCII JSON, so that no control character in a name reaches the terminal."""
    return json.dumps(msgspec.to_builtins(content), indent=indent)
