"""A Prometheus with a made-up history, and its CPU time."""

import contextlib
import os
import subprocess
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from rigs.prometheus import Prometheus


def lines(name: str, labels: Mapping[str, object], samples: Iterable[tuple[int, float]]) -> str:
    """Write one series from its Unix times and values."""
    head = name + "{" + ",".join(f'{label}="{text}"' for label, text in labels.items()) + "}"
    return "".join([f"{head} {value} {at}\n" for at, value in samples])


@contextlib.contextmanager
def prometheus_with(history: Iterable[str]) -> Iterator[Prometheus]:
    """Run a server on these series, which may be too large to hold in memory."""
    with tempfile.TemporaryDirectory() as folder:
        with (text := Path(folder, "history")).open("w") as file:
            file.writelines(history)
            file.write("# EOF\n")
        backfill = ["promtool", "tsdb", "create-blocks-from", "--max-block-duration=20000h"]
        subprocess.run([*backfill, "-q", "openmetrics", text, f"{folder}/data"], check=True)
        with Prometheus(Path(folder)) as server:
            yield server


def cpu_seconds(server: Prometheus) -> float:
    fields = Path(f"/proc/{server.process.pid}/stat").read_text().split()
    return (int(fields[13]) + int(fields[14])) / os.sysconf("SC_CLK_TCK")
