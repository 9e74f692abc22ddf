"""requests.json, layouts.json, history.json and fence.json, and the code that uses what loads."""

import asyncio
import logging
from pathlib import Path
from types import SimpleNamespace

import msgspec

from fuzz.parser import MIB, Parser, refused, saved, stored
from gpuwarden.agent.repairs import endings
from gpuwarden.agent.repairs.layout_memory import LayoutMemory
from gpuwarden.agent.repairs.queue import StoredRequests
from gpuwarden.base import state_files
from gpuwarden.base.text import brief
from gpuwarden.cli import health_history
from gpuwarden.cli.json_output import to_json
from gpuwarden.health.history import HistoryRecorder
from gpuwarden.health.history_service import SavedHistory
from gpuwarden.model.devices import Gpu
from gpuwarden.model.repairs import Result
from gpuwarden.model.tracking import TrackedRepair
from gpuwarden.repair import program_fence
from gpuwarden.repair.layout_requests import parse_layout_or_mode

_LOOP = asyncio.new_event_loop()
_NOW = 1_800_000_000.0
logging.disable()


def _read(data: bytes, kind: type):
    try:
        return state_files.read(saved("file.json", data), kind, 1)
    except ValueError as error:
        return refused(brief(error, 300))


def requests(data: bytes) -> bool:
    if not (found := _read(data, StoredRequests)):
        return False
    for repair in map(TrackedRepair, found.repairs):
        repair.wait_for("the agent has restarted")
        ending = endings.after_restart(repair.record, "first")
        repair.finish(ending.phase, ending.message)
        assert repair.is_finished, "an interrupted repair would never end"
    assert _read(msgspec.json.encode(found), StoredRequests) == found
    return True


def layouts(data: bytes) -> bool:
    memory = LayoutMemory(path := saved("layouts/layouts.json", data), "another boot")
    _LOOP.run_until_complete(memory.load())
    for layout in memory.due.values():
        parse_layout_or_mode(layout)
    _empty(path.parent)
    return bool(memory.due)


def history(data: bytes) -> bool:
    if not (found := _read(data, SavedHistory)):
        return False
    for each in found.gpus:
        list(health_history._lines(each))
        to_json(health_history._as_json(each))
    kept = HistoryRecorder()
    kept.restore(found.gpus, _NOW, has_rebooted=True)
    for uuid in list(kept.gpus)[:64]:
        kept.take_gpu(gpu := Gpu(0, uuid, "00000000:2B:00.0"), "1", (), _NOW)
        kept.take_crash(uuid, (), _NOW)
        kept.take_reset(gpu, Result.SUCCESS, "done", _NOW)
    return True


def fence(data: bytes) -> bool:
    path = saved("fence/fence.json", data)
    program = program_fence.ProgramFence(Path("unused"), path, SimpleNamespace(), SimpleNamespace())
    order = _LOOP.run_until_complete(program._recall())
    _empty(path.parent)
    # These become the variables of --fence-command.
    for name in order.joined(order).gpus:
        assert name.startswith("GPUWARDEN_GPU"), "the file sets a variable of its choice"
        assert name.isidentifier()
    return bool(order.reason)


def _empty(folder: Path) -> None:
    for each in folder.iterdir():
        each.unlink()


PARSERS = [
    Parser(each, [stored(f"{each.__name__}-1.json")], 16 * MIB)
    for each in (requests, layouts, history, fence)
]
