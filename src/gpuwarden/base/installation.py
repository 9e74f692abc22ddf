"""Notices that gpuwarden's files were replaced while it runs."""

import hashlib
from pathlib import Path

import gpuwarden


def code_digest() -> bytes:
    """Return a digest of the installed source files. It blocks, and raises OSError."""
    digest = hashlib.sha256()
    for path in sorted(Path(gpuwarden.__file__).parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.digest()
