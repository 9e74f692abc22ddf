"""Runs each target in a process of its own: guided by coverage, then at the size limits."""

import argparse
import importlib
import os
import random
import resource
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from fuzz.mutations import split_for_repeating, with_edge_case
from fuzz.parser import MIB, ROOT, Parser, saved, scratch

TARGETS = (
    *("counters", "selectors", "device_names", "cgroups", "slurm", "kernel_log", "state_files"),
    *("layouts", "options", "yaml_files", "hami", "cluster_objects", "kubeconfigs"),
    *("repair_files", "usage", "host_files", "claims", "gpu_operator", "prometheus"),
)
_FINDINGS = ROOT / "build/fuzz"
_MAX_MEMORY = 1024 * MIB
# Of CPU, for one input of the greatest size. Whatever is worse than linear takes far longer.
_MAX_SECONDS = 10
# Coverage of these would only distract the fuzzer from the parsers.
_NOT_EXPLORED = ("sim", "driver.worker", "metrics", "integrations.web.node_page", "reports")


def _parsers(target: str) -> list[Parser]:
    return importlib.import_module(f"fuzz.targets.{target}").PARSERS


def seeds(target: str, _: float) -> None:
    """Run each parser on its seeds alone."""
    for parser in _parsers(target):
        taken = sum(map(parser.check, parser.inputs))
        print(f"{target}.{parser.name}: took {taken} of {len(parser.inputs)} seeds")


def guided(target: str, seconds: float) -> None:
    """Fuzz with atheris, guided by coverage."""
    import atheris

    others = [f"gpuwarden.{each}" for each in _NOT_EXPLORED]
    with atheris.instrument_imports(include=["gpuwarden"], exclude=others):
        parsers = _parsers(target)
    # The first byte chooses the parser.
    for index, parser in enumerate(parsers):
        for number, seed in enumerate(parser.inputs):
            saved(f"corpus/{index}-{number}", bytes([index]) + seed)

    def mutate(data: bytes, max_size: int, seed: int) -> bytes:
        rng = random.Random(seed)
        if rng.random() < 0.7:
            return atheris.Mutate(data, max_size)
        return (data[:1] + with_edge_case(data[1:], rng))[:max_size]

    def check(data: bytes) -> None:
        if data:
            parsers[data[0] % len(parsers)].check(data[1:])

    flags = {
        "max_total_time": max(1, round(seconds)),
        "max_len": 8192,
        "timeout": 60,
        "rss_limit_mb": _MAX_MEMORY // MIB,
        "artifact_prefix": _FINDINGS / f"{target}-",
        "verbosity": 0,
        "print_final_stats": 1,
    }
    arguments = [target, str(scratch() / "corpus"), *(f"-{k}={v}" for k, v in flags.items())]
    atheris.Setup(arguments, check, custom_mutator=mutate)
    atheris.Fuzz()


def large(target: str, seconds: float) -> None:
    """Repeat a part of a seed until the input has the largest size that is allowed."""

    def too_slow(*_: object) -> None:
        raise SystemExit(f"one input took over {_MAX_SECONDS} s of CPU")

    parsers, rng = _parsers(target), random.Random()
    resource.setrlimit(resource.RLIMIT_DATA, (_MAX_MEMORY, _MAX_MEMORY))
    signal.signal(signal.SIGPROF, too_slow)
    for index, parser in enumerate(parsers):
        deadline, tried, slowest = time.monotonic() + seconds / len(parsers), 0, (0.0, b"")
        while time.monotonic() < deadline:
            head, part, tail = split_for_repeating(rng.choice(parser.inputs), rng)
            # Smaller ones too, which get past a limit on one line or list.
            size = parser.size >> rng.choice((0, 0, 1, 3, 5, 7, 9))
            data = head + part * ((size - len(head) - len(tail)) // len(part)) + tail
            began = time.process_time()
            signal.setitimer(signal.ITIMER_PROF, _MAX_SECONDS)
            try:
                parser.check(data)
            except BaseException:
                (path := _FINDINGS / f"{target}-large").write_bytes(bytes([index]) + data)
                print(f"{parser.name} fails on {part[:80]!r} after {head[-40:]!r}; see {path}")
                raise
            finally:
                signal.setitimer(signal.ITIMER_PROF, 0)
            tried, slowest = tried + 1, max(slowest, (time.process_time() - began, part[:40]))
        print(
            f"{target}.{parser.name}: {tried} inputs of up to {parser.size} bytes, "
            f"at worst {slowest[0]:.2f} s for {slowest[1]!r}"
        )


def replay(target: str, data: bytes) -> None:
    """Run one saved finding."""
    parsers, began = _parsers(target), time.process_time()
    is_taken = parsers[data[0] % len(parsers)].check(data[1:])
    if (seconds := time.process_time() - began) > _MAX_SECONDS:
        raise SystemExit(f"it took {seconds:.0f} s of CPU")
    print("taken" if is_taken else "refused")


def main() -> int:
    phases = {each.__name__: each for each in (seeds, guided, large)}
    options = argparse.ArgumentParser(prog="python -m fuzz", description=__doc__)
    options.add_argument("targets", nargs="*", metavar="TARGET", help=", ".join(TARGETS))
    options.add_argument("--seconds", type=float, default=60, help="for each target and phase")
    options.add_argument("--only", choices=phases, help="only guided needs atheris")
    options.add_argument("--replay", type=Path, metavar="FILE", help="a finding from build/fuzz")
    options.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    given = options.parse_args()
    if unknown := set(given.targets) - set(TARGETS):
        options.error(f"{min(unknown)} is no target; use {', '.join(TARGETS)}")
    if given.child:
        phases[given.only](given.targets[0], given.seconds)
        return 0
    if given.replay:
        if len(given.targets) != 1:
            options.error("name the one target that the finding is for")
        with tempfile.TemporaryDirectory() as os.environ["FUZZ_SCRATCH"]:
            replay(given.targets[0], given.replay.read_bytes())
        return 0
    _FINDINGS.mkdir(parents=True, exist_ok=True)
    failed = []
    for target in given.targets or TARGETS:
        for phase in [given.only] if given.only else ["guided", "large"]:
            print(f"== {target}, {phase}", flush=True)
            # libFuzzer ends its process without cleaning up.
            with tempfile.TemporaryDirectory() as folder:
                command = [sys.executable, "-P", "-m", "fuzz", target, "--child", f"--only={phase}"]
                # Or malloc would keep the holes of earlier inputs, which count against the limit.
                environ = os.environ | {"FUZZ_SCRATCH": folder, "MALLOC_MMAP_THRESHOLD_": str(MIB)}
                if subprocess.call([*command, f"--seconds={given.seconds}"], env=environ):
                    failed.append(f"{target} ({phase})")
    if failed:
        print("failed:", ", ".join(failed))
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
