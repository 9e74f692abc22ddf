"""Programs that the tests need, and that are not Python's."""

import os
import shutil

import pytest


def needed(program, package):
    """Return a program's path. Without the program the test is skipped, or fails in CI."""
    path = shutil.which(program)
    if not path:
        reason = f"{program} is missing; it is in Debian's package {package}"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    return path
