"""Made-up users and processes, as files of the simulated host."""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path


def write_users(folder: Path, names: Mapping[int, str]) -> None:
    rows = (f"{name}:x:{uid}:{uid}::/home/{name}:/bin/sh\n" for uid, name in names.items())
    (folder / "etc").mkdir(exist_ok=True)
    (folder / "etc/passwd").write_text("".join(rows))


def start_process(folder: Path, pid: int, uid: int, cgroup: str, command: Sequence[str]) -> None:
    """Add a process that began with the boot. Nothing runs."""
    name = command[0].rpartition("/")[2][:15]
    files = {
        "comm": f"{name}\n",
        "cmdline": "".join(f"{word}\0" for word in command),
        "status": f"Name:\t{name}\nPPid:\t1\nUid:\t{uid}\t{uid}\t{uid}\t{uid}\n",
        # The 22nd field is the start, in ticks.
        "stat": f"{pid} ({name}) R 1{' 0' * 17} 1\n",
        "cgroup": f"0::{cgroup}\n",
    }
    (process := folder / f"proc/{pid}").mkdir(parents=True, exist_ok=True)
    for each, text in files.items():
        (process / each).write_text(text)


def end_process(folder: Path, pid: int) -> None:
    shutil.rmtree(folder / f"proc/{pid}", ignore_errors=True)
