"""health.json, gpus.json and repair.json, and the code that goes on to use what loads."""

import asyncio
import logging
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import msgspec

from fuzz.parser import MIB, Parser, refused, saved, scratch, stored
from gpuwarden.agent.core import Agent
from gpuwarden.base.errors import ActionError
from gpuwarden.driver.known_gpus import load_gpus
from gpuwarden.driver.protocol import frame
from gpuwarden.health.file import HealthFile
from gpuwarden.model.operations import Answer, Operation
from gpuwarden.model.sample import Outage, Sample
from gpuwarden.model.setups import Setup
from gpuwarden.repair import programs
from gpuwarden.repair.admission import Admission
from gpuwarden.repair.context import RepairContext
from gpuwarden.repair.fence_keeper import FenceKeeper
from gpuwarden.repair.journal import Journal
from gpuwarden.repair.procedures.mig_layout import MigLayoutProcedure
from gpuwarden.repair.procedures.reset import ResetProcedure
from gpuwarden.repair.runner import RepairRunner
from gpuwarden.repair.settings import RepairSettings
from rigs.node import Node
from rigs.scrape import Scrape

_LOOP = asyncio.new_event_loop()
_HOOKS = scratch() / "hooks"


class _OneLineLog(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if "is damaged" in message:
            refused(message)


logging.basicConfig(handlers=[_OneLineLog()], force=True)

_NODE = Node(scratch() / "node")
_NODE.machine.create("h100*3")
_NODE.add_slice(0, "3g.40gb", 0)
_NODE.machine.fault("2", "lost")
_NODE.start(counters=_NODE.counters("DCGM_FI_DEV_XID_ERRORS"))
_SAMPLE = Sample(_NODE.now, 3, tuple(reader.read() for reader in _NODE.readers))
_BOOT = _NODE.agent.health.boot_id


def _was_set_aside(path: Path) -> bool:
    aside = list(path.parent.glob("*.damaged-*"))
    assert len(aside) + path.exists() == 1
    for each in aside:
        each.unlink()
    return bool(aside)


def _serve() -> Agent:
    """Load the files into an agent, and render its metrics without a driver and then with one."""
    agent = Agent(_NODE.settings, _NODE.clock)
    for load in (agent.health.load, agent.known_gpus.load):
        _LOOP.run_until_complete(load())
    for message in (Outage("no driver"), _SAMPLE):
        agent.take(message)
        agent.publish(agent.observe())
        for sample in Scrape(agent.page.body.plain.decode()).samples:
            assert abs(sample.value) < 2**80
            assert sample.value >= 0 or not sample.name.endswith("_total")
    agent.health.close()
    return agent


def health(data: bytes) -> bool:
    path = saved("node/health.simulated.json", data.replace(b'"first"', msgspec.json.encode(_BOOT)))
    file = HealthFile(path, _BOOT)
    file.load()
    if _was_set_aside(path):
        return False
    state = _serve().health.tracker.state
    for each in state.gpus.values():
        _check_numbers(each.setup)
    saved("node/health.simulated.json", file.encode(state))
    assert file.load().state == state, "what the agent saves does not load"
    path.unlink()
    return True


def gpu_list(data: bytes) -> bool:
    path = saved("node/simulated/gpus.json", data)
    found = load_gpus(path, "first")
    if found:
        _check_numbers(found)
        _serve()
    path.unlink()
    return bool(found)


def _check_numbers(value: Any) -> None:
    """Check that every number fits 32 bits, since ctypes would silently cut it down."""
    plain = msgspec.to_builtins(value)
    if isinstance(plain, dict | list | tuple):
        for each in plain.values() if isinstance(plain, dict) else plain:
            _check_numbers(each)
    assert not isinstance(plain, int) or 0 <= plain < 2**32


async def _do(operation: Operation) -> Answer:
    _check_numbers(operation)
    frame(operation)
    return Answer(setup=Setup(mig=True, mig_pending=True, compute_mode=0), is_active=True)


async def _run_no_hook(
    command: Sequence[Any], environ: Mapping[str, str], *_: object
) -> tuple[int, str]:
    path = command[0]
    assert path.parent == _HOOKS, "the journal names a program outside --hooks-dir"
    assert "\0" not in "".join([path.name, *environ.values()])
    return 0, ""


async def _nothing(*_: object) -> None:
    pass


async def _no_doubts(_: object) -> list[str]:
    return []


programs.run_to_the_end = _run_no_hook
Journal.save = _nothing
_FREE_GPU = SimpleNamespace(
    problem="", up=True, slice=None, owners=(), allocated=False, figures=None
)


class _Drain:
    name, earlier_names, is_out_of_sight = "drain", (), False
    is_needed = find = lift = _nothing


def _runner(journal: Journal) -> RepairRunner:
    context = RepairContext(
        RepairSettings(**msgspec.structs.asdict(_NODE.settings.repair) | {"hooks_dir": _HOOKS}),
        _NODE.host_root,
        _NODE.machine.folder,
        SimpleNamespace(now=time.monotonic, booted_at=lambda: 1.0, sleep=_nothing),
        journal,
        SimpleNamespace(do=_do, close=_nothing),
        SimpleNamespace(
            **dict.fromkeys(("resume", "show", "faults_since", "saved_setup"), lambda *_: ()),
            **dict.fromkeys(("read_now", "clear_health", "release", "refresh_owners"), _nothing),
            **dict.fromkeys(("gpus", "issues", "show_fences", "mark_reset_time"), lambda *_: ()),
            has_joined_fabric=lambda _: None,
            doubts=_no_doubts,
            devices=lambda _: [_FREE_GPU],
        ),
        [_Drain()],
    )
    procedures = ResetProcedure(lambda *_: None), MigLayoutProcedure()
    keeper = FenceKeeper(context, Admission(context.settings))
    return RepairRunner(context, procedures, keeper, _nothing)


def _loaded(path: Path) -> Journal:
    found = Journal(path, "first")
    _LOOP.run_until_complete(found.load())
    return found


def journal(data: bytes) -> bool:
    path = saved("journal/repair.json", data)
    found = _loaded(path)
    if _was_set_aside(path):
        return False
    try:
        _LOOP.run_until_complete(_runner(found).recover())
    except ActionError as error:
        assert found.state.repair, "only an unknown procedure is refused, and it is kept"
        return refused(error)
    assert found.state.repair is None
    # 'health clear' lifts a fence by the GPU's UUID.
    assert all(uuid == each.gpu.uuid for uuid, each in found.state.unrestored.items())
    assert all(abs(time.time() - at) < 1e13 for ats in found.state.attempts.values() for at in ats)
    saved("journal/repair.json", msgspec.json.encode(found.state))
    assert _loaded(path).state == found.state, "what the agent saves does not load"
    return True


_REPAIR = msgspec.json.decode(stored("repair-1.json"))
_GPU = _REPAIR["repair"]["gpus"][0]
_SAVED = {_GPU["uuid"]: {"gpu": _GPU, "setup": _REPAIR["repair"]["setups"][_GPU["uuid"]]}}
_UNRESTORED = _REPAIR | {"repair": None, "stranded": _SAVED, "fences": ["drain"]}
# With no layout to put back, the recovery gets as far as verifying the GPU.
_RESTORED = _REPAIR | {"repair": _REPAIR["repair"] | {"setups": {}, "had_fabric": [_GPU["uuid"]]}}
_GPUS = [*(report.gpu for report in _SAMPLE.reports[:2]), _GPU | {"index": 2, "uuid": "GPU-2"}]
PARSERS = [
    Parser(health, [stored("health-1.json"), stored("health-1-node.json")], 16 * MIB),
    Parser(
        gpu_list, [msgspec.json.encode({"version": 1, "boot_id": "first", "gpus": _GPUS})], 16 * MIB
    ),
    Parser(
        journal,
        [
            stored("repair-1.json"),
            stored("repair-1-procedure.json"),
            msgspec.json.encode(_UNRESTORED),
            msgspec.json.encode(_RESTORED),
        ],
        16 * MIB,
    ),
]
