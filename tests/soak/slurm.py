"""A stand-in for Slurm: its jobs' cgroups, and a controller that keeps jobs and a drain."""

import re
import time
from collections import deque
from collections.abc import Sequence
from pathlib import Path

from rigs.slurm import Traces, record
from soak.truth import Gpu, Timeline

NODE_NAME = "gpu1"
_USERS = ("alice(5001)", "bob(5002)")
_TIME_LIMIT = 30 * 86400
# The controller forgets older ones.
_ENDED_JOBS = 200


class Slurm:
    """Hands out `gpus` as whole GPUs. Its clock is the node's."""

    def __init__(
        self, host_root: Path, programs: Path, gpus: Sequence[Gpu], clock_offset: Timeline[int]
    ) -> None:
        self.programs = programs
        self._gpus, self._clock_offset = gpus, clock_offset
        self._starts: dict[str, int] = {}
        self._ended: deque[str] = deque(maxlen=_ENDED_JOBS)
        self._traces = Traces(host_root, programs)
        files = "".join(f"Name=gpu File=/dev/nvidia{each.minor}\n" for each in gpus)
        self._traces.gres(files, f"gpu:{len(gpus)}")
        self._traces.slurmd()
        (programs / "records").mkdir()
        for name in ("scontrol", "sinfo", "squeue", "sacct"):
            (programs / name).unlink(missing_ok=True)
            (programs / name).symlink_to(Path(__file__).with_suffix(".sh").resolve())
        for name in ("drain", "running", "ended"):
            self._write(name, "")

    @property
    def drain(self) -> str:
        """The reason for which the node is drained, or an empty text."""
        return (self.programs / "drain").read_text().strip()

    def set_controller(self, *, is_up: bool) -> None:
        self._traces.controller("up" if is_up else "down")

    def start(self, job_id: str, gpu: Gpu) -> None:
        self._starts[job_id] = start = self._now()
        self._describe(job_id, gpu, "RUNNING", start, start + _TIME_LIMIT)
        self._traces.start(job_id)

    def end(self, job_id: str, gpu: Gpu) -> None:
        start, end = self._starts.pop(job_id), self._now()
        self._ended.append(f"{job_id} {start} {end}\n")
        self._describe(job_id, gpu, "COMPLETED", start, end)
        self._traces.end(job_id)

    def _describe(self, job_id: str, gpu: Gpu, state: str, start: int, end: int) -> None:
        gres = f"gpu:1(IDX:{self._gpus.index(gpu)})" if state == "RUNNING" else ""
        text = record(job_id, gres).replace("RUNNING", state)
        text = text.replace(_USERS[0], _USERS[int(job_id) % len(_USERS)])
        text = re.sub(r"StartTime=\S+ EndTime=\S+", f"StartTime={start} EndTime={end}", text)
        self._write(f"records/{job_id}", text)
        self._write("running", "".join(f"{each}\n" for each in self._starts))
        self._write("ended", "".join(self._ended))

    def _now(self) -> int:
        return int(time.time()) + self._clock_offset.now

    def _write(self, name: str, text: str) -> None:
        draft = self.programs / "draft"
        draft.write_text(text)
        draft.replace(self.programs / name)
