"""The whole check: measure, record, replay the recording, and write the report."""

import gzip
import os
import platform
import re
import socket
import tempfile
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import msgspec

from gpuwarden import __version__
from gpuwarden.model import catalogue
from gpuwarden.model.field import Getter, LinkCall, PerLink, Retired, Source
from gpuwarden.sim.replay.recording import Phase, Recording
from hardware.agent import Agent, CheckError, replay, require_loopback
from hardware.calls import LoggedCall, calls_behind, needed_for_replay, read_calls
from hardware.files import anonymized, device_lines, write_recording
from hardware.identifiers import Anonymizer
from hardware.measure import Measurement, measure, measure_under_load
from hardware.report import describe, problems_of
from hardware.smi import NvidiaSmi

_FILES = ("report.txt", "recording.json", "calls.jsonl.gz", "agent.log")
# A page gives the end of its reading to the millisecond, converted from another clock.
_CLOCK_SLACK = 0.005


class Options(NamedTuple):
    out: Path
    rounds: int
    interval: float = 1.0
    load: str | None = None
    warm_up: float = 0.0
    nvidia_smi: str | None = None
    anonymize: bool = False
    origin: str = ""


def check(options: Options) -> tuple[str, bool]:
    """Return the report, and whether it is free of problems. Raises CheckError or OSError."""
    out, sim = options.out, os.environ.get("GPUWARDEN_SIM")
    if taken := [name for name in _FILES if (out / name).exists()]:
        raise CheckError(f"{out / taken[0]} exists; name another folder with OUT= or --out")
    require_loopback()
    out.mkdir(parents=True, exist_ok=True)
    notes, problems, smi = [], [], None
    # A simulated machine gets the real nvidia-smi only if an option names it.
    if options.nvidia_smi or not sim:
        try:
            smi = NvidiaSmi(options.nvidia_smi or "nvidia-smi")
            notes += [f"This nvidia-smi lacks {column}." for column in smi.unknown_columns]
        except CheckError as error:  # a recording is still worth having
            problems.append(f"nothing was compared: {error}")
    else:
        notes.append("Nothing was compared: a simulated machine has no nvidia-smi.")

    measurements, calls, log = _observe(options, smi, sim, problems)
    anonymizer = Anonymizer(calls, []) if options.anonymize else None
    # The logs are most useful when the agent could read nothing.
    if any(each.code == 0 for each in calls):
        _write_logs(out, calls, log, anonymizer)
    if not measurements:
        raise CheckError(problems[-1])
    recording = Recording(
        origin=options.origin or ("a simulated machine" if sim else ""),
        software={
            "gpuwarden": __version__,
            "python": platform.python_version(),
            "kernel": f"{platform.release()} {platform.machine()}",
            "nvidia-ml-py": metadata.version("nvidia-ml-py"),
        },
        counters=_every_counter(),
        phases=[_phase_of(each, calls) for each in measurements],
    )
    recording = anonymized(recording, anonymizer) if anonymizer else recording
    write_recording(recording, out / "recording.json")

    lines, began = [", ".join(f"{k} {v}" for k, v in recording.software.items()), ""], 0.0
    for measurement, phase in zip(measurements, recording.phases, strict=True):
        lines += describe(measurement, [e for e in calls if began < e.at <= measurement.ended])
        began = measurement.ended
        with tempfile.TemporaryDirectory(prefix="gpuwarden-") as folder:
            _, found = replay(out / "recording.json", phase, Path(folder))
        own = [*problems_of(measurement), *(f"in the replay, {each}" for each in found[:10])]
        problems += [f"{phase.name}: {each}" for each in own]
        if not found:
            notes.append(
                f"{phase.name}: the recording replays to the same {len(phase.metrics)} series."
            )
    refused = sorted({each.function for each in calls if each.refused})
    problems += [f"{name} was refused, since it is not known to only read" for name in refused]
    lines += ["== Result", "", *notes, *(f"PROBLEM: {each}" for each in problems)]
    report = "\n".join([*lines, f"Problems: {len(problems)}.", ""])
    report = _anonymized_text(report, anonymizer)
    (out / "report.txt").write_text(report)
    return report, not problems


def _observe(
    options: Options, smi: NvidiaSmi | None, sim: str | None, problems: list[str]
) -> tuple[list[Measurement], list[LoggedCall], str]:
    """Run the agent, and return the measurements, its workers' calls and its log."""
    measurements = []
    with tempfile.TemporaryDirectory(prefix="gpuwarden-") as folder:
        with Agent(Path(folder), _every_counter(), options.interval, sim) as agent:
            try:
                agent.first_page()
                measurements.append(measure("idle", agent, smi, options.rounds))
                if load := options.load:
                    measurements.append(
                        measure_under_load(load, agent, smi, options.rounds, options.warm_up)
                    )
            except CheckError as error:
                problems.append(str(error))
        return measurements, read_calls(agent.calls_folder), agent.log


def _write_logs(
    out: Path, calls: list[LoggedCall], log: str, anonymizer: Anonymizer | None
) -> None:
    with gzip.open(out / "calls.jsonl.gz", "wb") as file:
        for call in map(msgspec.to_builtins, calls):
            file.write(msgspec.json.encode(anonymizer.data(call) if anonymizer else call) + b"\n")
    (out / "agent.log").write_text(_anonymized_text(log, anonymizer))


def _anonymized_text(text: str, anonymizer: Anonymizer | None) -> str:
    if anonymizer is None:
        return text
    host = re.escape(socket.gethostname())
    return re.sub(rf"(?<![\w.-]){host}(?![\w-])", "node", anonymizer.text(text))


def _every_counter() -> list[tuple[str, str]]:
    return [
        (field.name, field.kind.value)
        for field in catalogue.FIELDS.values()
        if field.name not in catalogue.INTERNAL and _can_be_recorded(field.source)
    ]


def _can_be_recorded(source: Source) -> bool:
    """The links' registers come back behind a pointer, and a rack's GUID cannot be anonymized."""
    if isinstance(source, PerLink):
        return source.call is not LinkCall.PRM_COUNTERS
    if isinstance(source, Getter):
        return source.function != "nvmlDeviceGetPlatformInfo"
    return not isinstance(source, Retired)


def _phase_of(measurement: Measurement, calls: list[LoggedCall]) -> Phase:
    page, readings, _ = measurement.best
    until = max(page.read_times) + _CLOCK_SLACK
    needed = needed_for_replay(calls_behind(calls, until))
    return Phase(measurement.name, needed, device_lines(page), nvidia_smi=readings)
