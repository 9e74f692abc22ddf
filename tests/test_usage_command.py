"""`gpuwarden usage`, from the file and from an agent's socket."""

import asyncio
import contextlib
import csv
import json
import os
import re
import socket
import threading
from unittest import mock

import pytest
from click.testing import CliRunner

from gpuwarden.agent import usage_socket
from gpuwarden.agent.control import ControlSocket
from gpuwarden.base.errors import InputError
from gpuwarden.cli import usage as command
from gpuwarden.cli import usage_reader
from gpuwarden.cli.client import connect
from gpuwarden.model.usage import RecordedXid, UsedGpu
from gpuwarden.usage import store_file
from rigs.agent import run, wait_for
from rigs.usage_records import START, new_store, record, save

ALICE, BOB = 5001, 5002


def task(job, number):
    details = {"job_name": "sweep", "array_job_id": "17", "array_task_id": str(number)}
    return record(job, details=details)


def part(job, offset):
    return record(job, "bob", details={"het_job_id": "23", "het_job_offset": str(offset)})


FINISHED = [
    *(task(18, 0), task(19, 1), task(17, 2), part(23, 0), part(24, 1)),
    record("pod", uid=None, owner={"source": "kubelet", "namespace": "ns", "pod": "a"}),
    record("5_1", uid=None, owner={"source": "job_files", "job_id": "5_1"}, end=START + 7200),
]
RUNNING = record(30, is_running=True)


class Usage:
    def __init__(self, folder):
        self.folder, self.store, self.running = folder, new_store(folder), [RUNNING]

    def add(self, *finished):
        asyncio.run(save(self.store, finished, self.running))

    def run(self, *args, **variables):
        environ = {name: None for name in os.environ if name.startswith(("GPUWARDEN_", "SLURM_"))}
        arguments = ["--state-dir", str(self.folder), *args]
        runner = CliRunner(env=environ | variables, catch_exceptions=False)
        return runner.invoke(command.usage, arguments)

    def ids(self, *args, **variables):
        found = json.loads(self.run("--json", *args, **variables).stdout)
        return sorted(each["id"].partition("/")[0] for each in found["records"])

    @contextlib.contextmanager
    def agent(self):
        """The agent's sockets, as they are when its web configuration restricts `status`."""
        started, stop = threading.Event(), threading.Event()

        async def serve():
            self.answers = usage_socket.UsageAnswers(self.store, lambda: self.running)
            control = ControlSocket(
                self.folder, None, is_status_public=False, answer_usage=self.answers.handle
            )
            listening = asyncio.create_task(control.run())
            await control.has_tried.wait()
            started.set()
            await asyncio.to_thread(stop.wait)
            listening.cancel()

        thread = threading.Thread(target=asyncio.run, args=(serve(),), daemon=True)
        thread.start()
        started.wait()
        try:
            yield
        finally:
            stop.set()
            thread.join()


def as_user(uid):
    """The test on the real Slurm has real users."""
    return mock.patch.object(usage_socket, "_peer_uid", return_value=uid)


@pytest.fixture
def usage(tmp_path):
    usage = Usage(tmp_path)
    usage.add(*FINISHED)
    return usage


@pytest.fixture(params=["file", "agent"])
def either(request, usage):
    with usage.agent() if request.param == "agent" else contextlib.nullcontext():
        yield usage


def test_records_are_selected_by_the_names_that_people_have(either):
    expected = {
        "": "17 18 19 23 24 30 5_1 pod",
        "--job 17": "17 18 19",
        "--job 17;cluster": "17 18 19",
        "--job 17_0": "18",
        "--job 17_2.batch": "17",
        "--job 19": "19",
        "--job 18_0": "",
        "--job 23": "23 24",
        "--job 23+1": "24",
        "--job 5_1": "5_1",
        "--job 30": "30",
        "--job 1%": "",
        "--job '\"--": "",
        "--pod ns/a": "pod",
        "--pod other/a": "",
        "--user bob": "23 24",
        "--user bob --job 17": "",
        "--since 2026-03-01T04:30": "30 5_1",
    }
    assert {args: " ".join(either.ids(*args.split())) for args in expected} == expected


def test_many_records_come_in_pages(either, monkeypatch):
    monkeypatch.setattr(store_file, "_PAGE_RECORDS", 2)
    monkeypatch.setattr(store_file, "_PAGE_POSITIONS", 3)
    assert len(either.ids()) == 8
    assert either.ids("--job", "17") == ["17", "18", "19"]
    assert either.ids("--since", "2026-03-01T04:30") == ["30", "5_1"]


def test_the_summary_has_each_run_and_ends_with_the_findings(usage):
    def of_run(number, gpu, **changes):
        details = {"job_name": "[red]train\x1b", "run": str(number)}
        times = {"start": START + 3600 * number, "end": START + 3600 * (number + 1)}
        return record(40, gpu=gpu, id=f"{number}/{gpu}", details=details, **times, **changes)

    lost = RecordedXid(code=79, count=1, at=START + 720, meaning="It is gone", action="reboot")
    unmeasured = {"measured_gpu_seconds": 0, "busy_gpu_seconds": None, "energy_joules": None}
    usage.add(
        of_run(0, 0, xids=[lost], peak_memory_bytes=None, **unmeasured),
        of_run(1, 1, busy_gpu_seconds=0.0, peak_memory_bytes=0),
        of_run(1, 2),
    )
    lines = [" ".join(each.split()) for each in usage.run("--job", "40").stdout.splitlines()]
    row = r"job 40 [red]train\x1b alice {} NVIDIA H100 80GB HBM3 2026-03-01T0{}:00:00Z 1h 1.00 {}"
    assert lines == [
        "GPU use on gpu12, 2026-03-01T03:00:00Z to 2026-03-01T05:00:00Z",
        "",
        "Owner Name User Run GPU Type Start Held GPU-hours Activity Peak memory Energy",
        row.format("0 0", 3, "n/a n/a n/a"),
        row.format("1 1", 4, "0% 0 MiB 500.00 Wh"),
        row.format("1 2", 4, "90% 60.0 GiB 500.00 Wh"),
        "Total 3.00 45% 60.0 GiB 1.00 kWh",
        "",
        "33% of this time was not measured. Activity and peak memory leave it out. "
        "The energy may be too low.",
        "Findings:",
        "job 40, run 0: XID 79 at 03:12 UTC on 2026-03-01: the hardware failed. "
        "It is gone (GPU 0 on gpu12).",
        "job 40, run 1: GPU 1 was never used.",
    ]
    found = json.loads(usage.run("--job", "40", "--json").stdout)
    assert [(e["details"]["run"], e["cause"]) for e in found["findings"]] == [
        *(("0", "hardware"), ("1", "program"))
    ]
    assert "job 17_0" in usage.run("--job", "18").stdout
    assert "job 23+1" in usage.run("--job", "24").stdout


def test_the_total_agrees_with_its_rows_when_one_was_measured_for_less_time(usage):
    busy = record(40, measured_gpu_seconds=2200.0, busy_gpu_seconds=2200.0)
    usage.add(busy, record(40, gpu=1, busy_gpu_seconds=0.0))
    assert re.findall(r"(\d+)% +60", usage.run("--job", "40").stdout) == ["100", "0", "50"]


def test_a_job_that_no_agent_saw_has_only_its_times(usage):
    unmeasured = dict.fromkeys(("busy_gpu_seconds", "energy_joules", "peak_memory_bytes"))
    unseen = record(40, gpu_seconds=None, measured_gpu_seconds=0, **unmeasured)
    unseen.gpu = UsedGpu(index=None, uuid="", model="")
    usage.add(unseen)
    shown = " ".join(usage.run("--job", "40").stdout.split())
    assert "alice unknown n/a 2026-03-01T03:00:00Z 1h n/a n/a n/a n/a An unknown GPU" in shown
    assert shown.endswith("No findings.")


def test_json_and_csv_have_the_records_figures(usage):
    usage.add(record(40, details={"job_name": "=cmd()"}, energy_joules=None))
    found = json.loads(usage.run("--job", "40", "--json").stdout)
    (only,) = found.pop("records")
    assert found == {"version": 1}
    assert (only["owner"]["user"], only["gpu"]["index"], only["start"]) == ("alice", 0, START)
    assert (only["busy_gpu_seconds"], only["energy_joules"], only["xids"]) == (3240, None, [])
    (row,) = csv.DictReader(usage.run("--job", "40", "--csv").stdout.splitlines())
    assert (row["job_name"], row["gpu_seconds"], row["energy_joules"]) == ("'=cmd()", "3600.0", "")
    assert (row["gpu"], row["end"]) == ("0", "2026-03-01T04:00:00Z")
    assert json.loads(usage.run("--job", "41", "--json").stdout) == {"version": 1, "records": []}


def test_an_ordinary_user_sees_only_their_own(usage):
    usage.store.finish(record(31, "bob"))
    with usage.agent():
        assert (usage.folder / "usage.sock").stat().st_mode & 0o777 == 0o666
        with as_user(ALICE):
            assert usage.ids() == ["17", "18", "19", "30"]
            assert usage.ids("--user", "bob") == usage.ids("--pod", "ns/a") == []
            assert "sees only their own" in usage.run("--job", "23").stdout
        with as_user(BOB):
            assert usage.ids() == ["23", "24", "31"]
            with connect(usage.folder / "usage.sock") as connection:
                connection.sendall(b'{"selection": {"uid": 5001}, "after": 0}\n')
                answer = json.loads(connection.makefile().readline())
            assert {each["uid"] for each in answer["records"]} == {BOB}


@pytest.mark.parametrize(
    "line", [b"{}", b"\xff", b'{"selection": {}, "after": 1e99}', b"[" * 70000]
)
def test_a_bad_question_is_refused(usage, line):
    with usage.agent(), connect(usage.folder / "usage.sock") as connection:
        connection.sendall(line + b"\n")
        assert "does not know this request" in connection.makefile().readline()


def test_one_users_connections_keep_nobody_else_out(usage, monkeypatch):
    monkeypatch.setattr(usage_reader, "_BUSY_TIMEOUT", 0.2)
    monkeypatch.setattr(usage_socket, "_TIMEOUT", 100)
    with usage.agent(), contextlib.ExitStack() as stack:
        with as_user(ALICE):
            for _ in range(4):
                stack.enter_context(connect(usage.folder / "usage.sock"))
            wait_for(lambda: usage.answers._clients[ALICE] == 4)
            with pytest.raises(InputError, match="busy with other questions"):
                usage.run()
        with as_user(BOB):
            assert usage.ids() == ["23", "24"]


def test_the_kernel_names_the_user():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        assert usage_socket._peer_uid(mock.Mock(get_extra_info=lambda _: ours)) == os.geteuid()


def test_an_epilog_waits_for_its_own_task_to_end(usage, monkeypatch):
    def end(_):
        usage.running = []
        usage.store.finish(record(30))

    monkeypatch.setattr(command, "time", mock.Mock(monotonic=lambda: 0, sleep=end))
    with usage.agent():
        assert usage.ids("--epilog", SLURM_JOB_ID="17") == ["17"]
        assert "running" in usage.run("--job", "30").stdout
        shown = usage.run("--epilog", SLURM_JOB_ID="30").stdout
    assert "job 30" in shown
    assert "running" not in shown


def test_an_agent_without_its_file_still_shows_what_runs(usage):
    usage.store.path.write_bytes(b"x" * 5000)
    with usage.agent():
        assert usage.ids() == ["30"]
        assert "the saved records are missing" in usage.run().stderr
    with pytest.raises(InputError, match="it is damaged"):
        usage.run()
    assert usage.store.path.read_bytes() == b"x" * 5000


def test_without_an_agent_a_running_record_is_in_doubt(usage):
    done = run("usage", "--job", "30", "--state-dir", usage.folder)
    assert (done.returncode, "job 30" in done.stdout) == (0, True)
    assert "no agent is counting" in done.stderr
    assert usage.ids(GPUWARDEN_SIM=str(usage.folder)) == []


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["--job", ""], "is not a name"),
        (["--user", "x" * 1000], "is not a name"),
        (["--pod", "a"], "write NAMESPACE/NAME"),
        (["--since", "lunch"], "is not a time"),
        (["--json", "--csv"], "choose one"),
        (["--job", "1", "--pod", "a/b"], "choose one"),
        (["--epilog"], "needs the variable SLURM_JOB_ID"),
        (["--epilog", "--job", "1"], "leave them out"),
        (["--state-dir", "/nonexistent/state"], "give its --state-dir"),
    ],
)
def test_bad_input_gets_its_cause_and_remedy(usage, args, cause):
    with pytest.raises(InputError, match=cause):
        usage.run(*args)
