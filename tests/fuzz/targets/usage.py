"""Requests on the usage socket, stored records and notes, and the options that choose and price."""

import asyncio
import contextlib
import io
import logging
import math
from types import SimpleNamespace

import msgspec

from fuzz.parser import ARGUMENT, KIB, MIB, Parser, printed, refused, scratch, stored, typed
from gpuwarden.agent.usage_socket import UsageAnswers
from gpuwarden.base.errors import InputError
from gpuwarden.cli import usage, usage_display
from gpuwarden.cli.usage_reader import Found
from gpuwarden.model.usage import RecordedXid, UsageRecord
from gpuwarden.reports.prices import parse_prices, price_of
from gpuwarden.usage import service, store_file
from gpuwarden.usage.store_types import Question, RecordsAnswer, Stored
from rigs.usage_records import START, new_store, record, save

_LOOP = asyncio.new_event_loop()
logging.disable()
_STORE = new_store(scratch())
_LOOP.run_until_complete(save(_STORE, [record(1), record(2, "bob")]))
_ANSWERS = UsageAnswers(_STORE, lambda: [record(3, is_running=True), record(4, "bob")])
_ALICE = record(1).uid
_SETTINGS = SimpleNamespace(owner_totals=True)


def question(data: bytes) -> bool:
    """Ask as an ordinary user."""

    async def ask() -> RecordsAnswer:
        reader, written = asyncio.StreamReader(), []
        reader.feed_data(data + b"\n")
        transport = SimpleNamespace(set_write_buffer_limits=id)
        writer = SimpleNamespace(
            write=written.append, drain=lambda: asyncio.sleep(0), transport=transport
        )
        await _ANSWERS._serve(reader, writer, _ALICE)
        return msgspec.json.decode(written[0], type=RecordsAnswer)

    answer = _LOOP.run_until_complete(ask())
    assert all(each.uid == _ALICE for each in answer.records), "another user's record was sent"
    assert not answer.problem
    return not answer.refusal


def stored_record(data: bytes) -> bool:
    records = store_file._decoded([(data,)], UsageRecord)
    with contextlib.redirect_stdout(io.TextIOWrapper(output := io.BytesIO(), "utf-8")) as stream:
        usage_display.print_summary(found := Found(records, [], True, False))
        stream.flush()
        assert all(line.isprintable() for line in output.getvalue().decode().split("\n"))
        usage_display.print_json(found)
        usage_display.print_csv(found)
    return bool(records)


def notes(data: bytes) -> bool:
    """Go on from the notes, with a record that was running."""
    text = printed(data)
    host = service.Host(*[None] * len(service.Host._fields))._replace(
        schedulers=(), clock=lambda: 1000.0, wall=lambda: START + 4000, interval=1, boot_id="first"
    )
    counting = service.UsageService(_STORE, _SETTINGS, host)
    running = [record(1, id="5f0c2a", is_running=True)]
    counting._begin(Stored(START + 3600, running, notes=text), (), is_marked=True)
    return bool(service._notes_in(Stored(notes=text)))


def filters(data: bytes) -> bool:
    """Give the text to each of --job, --pod, --user and --since."""
    taken = 0
    for name in (names := ("job", "pod", "user", "since")):
        try:
            chosen = usage._selections(**dict.fromkeys(names) | {name: typed(data)})
        except InputError as error:
            refused(error)
            continue
        for each in chosen:
            assert msgspec.json.decode(msgspec.json.encode(Question(each)), type=Question)
            assert each != type(each)(), "it selects everything"
        taken += 1
    return bool(taken)


def prices(data: bytes) -> bool:
    try:
        price = price_of("NVIDIA H100 80GB HBM3", parse_prices(typed(data).split("\0")))
    except InputError as error:
        return refused(error)
    assert not price or 0 <= price.amount < math.inf
    return True


_QUESTIONS = (
    '{"selection":{"job":"1","is_one_job":true,"user":"bob","uid":5002,"since":1.5},"after":0}',
    '{"selection":{"namespace":"a","pod":"b","array_task_id":"0"}}',
    '{"selection":{},"after":0}',
)
_XID = RecordedXid(code=31, count=2, at=START, meaning="a", action="none")
_RECORDS = (
    record(1, xids=[_XID], throttled_seconds={"hw_thermal": 600}, details={"run": "1"}),
    record(2, busy_gpu_seconds=200.0, peak_memory_bytes=2**30),
)
PARSERS = [
    Parser(question, _QUESTIONS, 128 * KIB),
    Parser(stored_record, [*map(msgspec.json.encode, _RECORDS)], MIB),
    Parser(notes, [stored("usage-notes-1.json")], 16 * MIB),
    Parser(filters, ("17_0", "23+1", "research/training-0", "7d", "2026-03-01T14:00Z"), ARGUMENT),
    Parser(prices, ("H100=2.50\0 1.25", "H100=2\0HBM3=3"), ARGUMENT),
]
