"""The scripts of docs/health-alerts.md, as the page has them."""

import shlex

from rigs.agent import COMMAND
from rigs.docs import example


def install(name, folder, **variables):
    """Write a script to `folder`, which is first on its PATH. Its gpuwarden gets `variables`."""
    text = example("health-alerts.md", f"/{name}\n")
    words = ["env", *(f"{key}={value}" for key, value in variables.items()), COMMAND]
    files = {
        name: text.replace("PATH=/usr/local/bin", f"PATH={folder}"),
        "gpuwarden": f'#!/bin/sh\nexec {shlex.join(words)} "$@"\n',
    }
    for each, content in files.items():
        (folder / each).write_text(content)
        (folder / each).chmod(0o755)
    return folder / name
