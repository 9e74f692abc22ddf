"""The file of usage records: its format, its bounds, and a disk that fails."""

import asyncio
import contextlib
import json
import logging
import os
import signal
import sqlite3
import subprocess
import sys
import threading
from pathlib import Path

import msgspec
import pytest

from gpuwarden.agent import logs
from gpuwarden.base.durations import DAY
from gpuwarden.model.usage import TeamCounter, UsageRecord
from gpuwarden.usage import store as store_module
from gpuwarden.usage import store_file
from gpuwarden.usage.store_types import Stored
from rigs.usage_records import START, new_store, record, save

COUNTER = TeamCounter(labels=(("user", "alice"),), start=START, last_used=START, gpu_seconds=7.0)
RUNNING = record("running", is_running=True)
run = asyncio.run


def jobs(store):
    return [each.owner["job_id"] for each in run(store.ended_since(0))]


def restarted(store, **options):
    store.close()
    again = new_store(store.path.parent, **options)
    return again, run(again.load())


def execute(path, script):
    with contextlib.closing(sqlite3.connect(path)) as database:
        database.executescript(script)


@pytest.fixture
def store(tmp_path):
    store = new_store(tmp_path)
    run(save(store, [record(1)], [RUNNING], [COUNTER]))
    return store


def test_an_agent_goes_on_from_the_last_save(store):
    later = msgspec.structs.replace(COUNTER, gpu_seconds=9.0)
    ended, new = record("running"), record(2, is_running=True)
    store.finish(ended)
    run(store.save([new], [later], START + 5000, "notes"))
    again, stored = restarted(store)
    assert stored == Stored(START + 5000, [new], [later], "notes")
    assert run(again.ended_since(0)) == [record(1), ended]
    run(save(again, running=[record(1, is_running=True)]))
    assert (jobs(again), restarted(again)[1].counters) == (["running"], [])


def test_a_file_of_version_1_is_read(tmp_path):
    store = new_store(tmp_path)
    execute(store.path, (Path(__file__).parent / "stored/usage-1.sql").read_text())
    stored = run(store.load())
    assert (stored.saved_at, stored.counters) == (START + 3600, [COUNTER])
    assert [each.owner["pod"] for each in stored.running] == ["training-0"]
    run(save(store, [record(2)]))
    old, _ = run(store.ended_since(0))
    assert (old.details["array_task_id"], old.xids[0].code, old.gpu_seconds) == ("0", 31, 3600)


def test_only_the_agents_user_can_read_the_records(tmp_path):
    before = os.umask(0)
    try:
        run(save(store := new_store(tmp_path), [record(1)]))
    finally:
        os.umask(before)
    assert {each.stat().st_mode & 0o777 for each in tmp_path.iterdir()} == {0o600}
    store.path.chmod(0o644)
    restarted(store)
    assert store.path.stat().st_mode & 0o777 == 0o600


def test_a_second_agent_leaves_the_file_alone(store):
    second = new_store(store.path.parent)
    with pytest.raises(BlockingIOError):
        run(second.load())
    assert "another agent is using it" in second.problem


def overwrite(path, offset):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(b"\xff" * (path.stat().st_size - offset))


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda path: execute(path, "PRAGMA user_version = 2"), "it has version 2"),
        (lambda path: execute(path, "DROP TABLE counters"), "it is damaged"),
        (lambda path: execute(path, "UPDATE last_save SET age_clock = 'x'"), "it is damaged"),
        (lambda path: overwrite(path, 0), "it is damaged"),
        (lambda path: overwrite(path, 4096), "it is damaged"),
        (lambda path: os.truncate(path, 5000), "it is damaged"),
    ],
)
@pytest.mark.parametrize("while_running", [False, True])
def test_an_unusable_file_is_kept_aside(store, caplog, spoil, cause, while_running):
    spoil(store.path)
    spoiled = store.path.read_bytes()
    if not while_running:
        store, stored = restarted(store)
        assert stored == Stored()
    run(save(store, [record(2)], [RUNNING], [COUNTER]))
    (aside,) = store.path.parent.glob("usage.sqlite.damaged-*[0-9]")
    assert aside.read_bytes() == spoiled
    assert cause in caplog.text
    assert aside.name in caplog.text
    assert (jobs(store), restarted(store)[1].counters) == (["2"], [COUNTER])


def test_a_python_without_sqlite_costs_only_the_records(tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, store_file.__name__)
    monkeypatch.setitem(sys.modules, "sqlite3", None)
    with pytest.raises(OSError, match="without SQLite"):
        run(save(store := new_store(tmp_path), [record(1)]))
    assert "use another Python" in store.problem


def test_a_damaged_row_costs_only_itself(store, caplog):
    execute(store.path, "UPDATE running SET json = '{'")
    again, stored = restarted(store)
    assert (stored.running, stored.counters, jobs(again)) == ([], [COUNTER], ["1"])
    assert "1 running usage records or counters are damaged" in caplog.text


def test_a_counter_with_an_impossible_value_is_damaged(store):
    execute(store.path, "UPDATE counters SET json = replace(json, '7.0', '1e300')")
    _, stored = restarted(store)
    assert (stored.running, stored.counters) == ([RUNNING], [])


def test_a_deleted_file_comes_back_with_the_counters(store):
    store.path.unlink()
    run(save(store, [], [RUNNING], [COUNTER]))
    assert restarted(store)[1] == Stored(START + 3600, [RUNNING], [COUNTER])


def test_a_save_that_is_killed_leaves_the_one_before(store):
    store.close()
    # With so many records, SQLite writes to the file before the transaction ends.
    script = """
import asyncio, os, pathlib, sys
from gpuwarden.usage import store_file
from rigs.usage_records import *
rows = store_file._finished_rows
def and_die(*args):
    yield from rows(*args)
    os.kill(os.getpid(), 9)
store_file._finished_rows = and_die
asyncio.run(save(new_store(pathlib.Path(sys.argv[1])), map(record, range(2, 1500))))
"""
    size = store.path.stat().st_size
    command = [sys.executable, "-c", script, store.path.parent]
    assert subprocess.run(command, cwd=Path(__file__).parent).returncode == -signal.SIGKILL
    assert store.path.stat().st_size > size
    assert store_file.read_running(store.path).records == [RUNNING]
    again, stored = restarted(store)
    assert (stored.counters, jobs(again)) == ([COUNTER], ["1"])


def test_old_records_go_but_not_because_the_clock_jumps(tmp_path):
    now = 0.0
    options = {"clock": lambda: now, "max_age": 10 * DAY}

    def save_at(wall_days, *finished):
        run(save(store, finished, [RUNNING], [COUNTER], START + wall_days * DAY))
        return jobs(store)

    store = new_store(tmp_path, **options)
    save_at(0, record(1))
    now = 5 * DAY
    assert save_at(5, record(2)) == save_at(5000) == save_at(-5000) == ["1", "2"]
    # Of a pause between two agents, a tenth of the age counts.
    store, _ = restarted(store, **options)
    now = 0.0
    assert save_at(5000) == ["1", "2"]
    now = 4.1 * DAY
    assert save_at(9) == ["2"]
    now = 100 * DAY
    assert save_at(105) == []
    assert restarted(store)[1] == Stored(START + 105 * DAY, [RUNNING], [COUNTER])


def test_the_oldest_records_make_room(store, monkeypatch):
    monkeypatch.setattr(store_file, "_PRUNE_SECONDS", 60)
    run(save(store, map(record, range(2, 1500))))
    store, _ = restarted(store, max_mib=1)
    run(save(store, map(record, range(1500, 2000)), [RUNNING], [COUNTER]))
    kept = jobs(store)
    assert kept == [str(each) for each in range(2000 - len(kept), 2000)]
    assert 0.6 * 2**20 < sum(each.stat().st_size for each in store.path.parent.iterdir()) <= 2**20
    assert restarted(store)[1].running == [RUNNING]


@pytest.fixture
def full_disk(monkeypatch):
    """While it is set, SQLite's file cannot grow."""
    is_full, connect = threading.Event(), sqlite3.connect

    def limited(*args, **more):
        database = connect(*args, **more)
        if is_full.is_set():
            database.execute("PRAGMA max_page_count = 1")
        return database

    monkeypatch.setattr(sqlite3, "connect", limited)
    return is_full


def test_a_full_disk_costs_only_the_oldest_waiting_records(store, full_disk, caplog, monkeypatch):
    caplog.set_level("INFO")
    monkeypatch.setattr(store_module, "_MAX_BACKLOG_BYTES", 50_000)
    full_disk.set()
    later = msgspec.structs.replace(COUNTER, gpu_seconds=9.0)
    run(save(store, map(record, range(2, 302)), [RUNNING], [later]))
    assert "No space left on device" in store.problem
    assert len([each for each in caplog.records if hasattr(each, "data")]) == 300
    with contextlib.closing(sqlite3.connect(store.path)) as database:
        assert '"gpu_seconds":9.0' in database.execute("SELECT json FROM counters").fetchone()[0]
    waiting = store.unsaved
    assert 50 < waiting < 150

    full_disk.clear()
    run(save(store))
    assert (store.problem, store.unsaved) == ("", 0)
    assert jobs(store) == ["1", *map(str, range(302 - waiting, 302))]
    assert f"{300 - waiting} usage records were not saved" in caplog.text


def test_a_stalled_disk_delays_the_records(store, monkeypatch):
    answers, connect = threading.Event(), sqlite3.connect

    def stalled(*args, **more):
        answers.wait()
        return connect(*args, **more)

    monkeypatch.setattr(sqlite3, "connect", stalled)
    monkeypatch.setattr(store._io, "_timeout", 0.05)
    for job in (2, 3):
        with pytest.raises(TimeoutError):
            run(save(store, [record(job)]))
    assert "check its disk" in store.problem
    answers.set()
    monkeypatch.setattr(store._io, "_timeout", 60)
    store._io.submit(lambda: None).result()
    run(save(store))
    assert (store.problem, jobs(store)) == ("", ["1", "2", "3"])


@pytest.mark.parametrize("as_json", [False, True])
def test_a_finished_record_is_one_line_of_the_log(tmp_path, caplog, as_json):
    caplog.set_level(logging.INFO)
    odd = record(1, details={"job_name": 'a\n"b" \x1b[2J \u2028 \udcff'})
    new_store(tmp_path).finish(odd)
    logs.RECENT.clear()
    (logged,) = caplog.records
    line = logs._Formatter(as_json).format(logged)
    assert "\n" not in line
    assert "\x1b" not in line
    if as_json:
        assert json.loads(line)["message"] == "usage record"
    found = json.loads(line)["record"] if as_json else json.loads(line.split(" record=", 1)[1])
    odd.details["job_name"] = odd.details["job_name"].replace("\udcff", "?")
    assert (msgspec.convert(found, UsageRecord), list(logs.RECENT)) == (odd, [])
