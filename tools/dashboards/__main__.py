"""Writes the dashboards into a folder: `make dashboards`."""

import sys
from pathlib import Path

from dashboards.files import files

for name, text in files().items():
    Path(sys.argv[1], name).write_text(text, encoding="utf-8")
