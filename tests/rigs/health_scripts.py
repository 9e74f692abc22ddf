"""The scripts of docs/health-alerts.md, as the page has them."""

import re
import shlex
from pathlib import Path

from rigs.agent import COMMAND

_PAGE = Path(__file__).resolve().parents[2] / "docs/health-alerts.md"


def install(name, folder, **variables):
    """Write a script to `folder`, which is first on its PATH. Its gpuwarden gets `variables`."""
    blocks = re.findall(r"```(?:ba)?sh\n(.*?)```", _PAGE.read_text(encoding="utf-8"), re.DOTALL)
    (text,) = [each for each in blocks if f"/{name}\n" in each]
    words = ["env", *(f"{key}={value}" for key, value in variables.items()), COMMAND]
    files = {
        name: text.replace("PATH=/usr/local/bin", f"PATH={folder}"),
        "gpuwarden": f'#!/bin/sh\nexec {shlex.join(words)} "$@"\n',
    }
    for each, content in files.items():
        (folder / each).write_text(content)
        (folder / each).chmod(0o755)
    return folder / name
