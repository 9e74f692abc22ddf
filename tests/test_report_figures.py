"""Reports against a real Prometheus, whose history has figures that can be worked out by hand."""

import csv
import io
import json
import os
import time
from datetime import UTC, datetime

import pytest
from click.testing import CliRunner
from pytest import approx  # noqa: PT013

from gpuwarden.base.errors import InputError
from gpuwarden.cli.main import gpuwarden
from gpuwarden.reports.server import PrometheusClient
from rigs.agent import run
from rigs.prometheus import Device, History, Hold, Prometheus, require_prometheus

HOUR, DAY, GIB = 3600, 86_400, 2**30
# Three weeks back, on the hour.
ORIGIN = int(time.time()) // HOUR * HOUR - 21 * DAY
CLOCK = "device_read_timestamp_seconds"
LONG_AGO = -35 * DAY
# The server's work grows with the steps, and tests of the output's form need few.
FEW_STEPS = ("--step", "5m")
ODD = '=x"} or up{a="\\\n\x1b[31m[red].*é🙂'


def job(number, user="ada", **more):
    return {"source": "slurm", "job_id": str(number), "user": user, "partition": "gpu"} | more


def pod(name, namespace="lab", container="main", **more):
    return {"source": "kubelet", "namespace": namespace, "pod": name, "container": container} | more


def every(seconds, start=-600, end=2 * HOUR + 600, phase=0.25):
    return [each + phase for each in range(start, end, seconds)]


def fleet():
    history = History(ORIGIN)

    def board(name, *holds, times=None, **more):
        history.board(name, [Device(list(holds))], times or every(15), **more)

    board(
        "short",
        Hold(-100, -10, job(1, "short"), load=1, memory=70 * GIB),
        Hold(-10, 10, job(2, "short"), load=0, memory=GIB),
        Hold(10, 25, job(3, "short"), load=0.9, memory=2 * GIB),
        Hold(25, 100, job(4, "short"), load=0.2, memory=60 * GIB),
        times=every(1, -120, 120),
    )
    slices = [
        Device([Hold(0, HOUR, job(10, "bob", account="ml"), 0.5, 30 * GIB)], "1", 3 / 7),
        Device([Hold(0, HOUR, job(10, "bob", account="ml"), 0, GIB)], "2", 1 / 7),
        Device([Hold(0, 2 * HOUR, job(11, "blind"), 1)], "3", 2 / 7, [(-DAY, DAY)]),
        Device([Hold(0, 60, job(12, "warm"), 0.9)], "4", 1 / 7, warming=[(0, 15)]),
    ]
    history.board("mig", slices, every(15))
    for bus, more in (("A", {}), ("B", {}), ("C", {"UUID": "GPU-missing"})):
        history.missing_gpu("mig", bus, every(15), **more)
    board("first", Hold(0, 1800, job(20), 1), Hold(1800, 2 * HOUR, job(21, "eve", account="ml")))
    board("second", Hold(HOUR, HOUR + 1800, job(20), 0.5), metered=False)
    for replica, phase in (("a", 0.25), ("b", 7.5)):
        twice = Hold(0, 2 * HOUR, job(30, "twin"), 0.25, 5 * GIB)
        board("twice", twice, times=every(15, phase=phase), replica=replica)
    moved = Hold(0, 2 * HOUR, job(31, "moved"), 0.8)
    board("moved", moved, times=every(15, end=3000), instance="old")
    board("moved", moved, times=every(15, start=3015), instance="new", restart=3005)
    board("reset", Hold(0, 2 * HOUR, job(32, "reset"), 0.8), restart=2000)
    outage = every(15, end=1800) + every(15, start=HOUR)
    board("outage", Hold(0, 2 * HOUR, job(33, "outage"), 0.5), times=outage)
    half = Device([Hold(0, 2 * HOUR, job(34, "half"), 0.6)], unmeasured=[(1800, 5400)])
    history.board("half", [half], every(15))
    board(
        "proven",
        Hold(0, HOUR, pod("worker", "proven"), 0.6, 8 * GIB, share=0.75, proven=True),
        Hold(0, HOUR, pod("sleeper", "proven"), 0, GIB, share=0.25, proven=True),
    )
    for name, load in (("murky", 0.4), ("asleep", 0)):
        sharers = (Hold(0, HOUR, pod(each, name), load, GIB, share=0.5) for each in "ab")
        board(name, *sharers)
    board(
        "pair",
        *(Hold(0, HOUR, pod("pair", container=each), 0.25, GIB, share=0.5) for each in "ab"),
        Hold(0, 2 * HOUR, pod("intruder", source="process")),
        Hold(0, 2 * HOUR, {"source": "slurm_environ", "job_id": "666"}),
    )
    board(
        "nested",
        Hold(0, 2 * HOUR, pod("slurmd", "slurm")),
        Hold(0, HOUR, job(40, "nested"), 0.5, 3 * GIB),
        Hold(0, HOUR, {"source": "job_files", "job_id": "40"}),
    )
    board("odd", Hold(0, HOUR, {"source": "job_files", "job_id": ODD}))
    board(
        "reused",
        Hold(0, 600, pod("web-0", "web", pod_uid="one"), 1),
        Hold(720, 1320, pod("web-0", "web", pod_uid="two"), 0),
    )

    start, end = LONG_AGO + 1020, LONG_AGO + 1020 + 30 * DAY
    board(
        "long",
        Hold(start - HOUR, start, job(49), 1, 79 * GIB),
        Hold(start, end, job(50), 0, 10 * GIB),
        # What the job does: ten days of work, and one minute with much memory.
        Hold(start, start + 10 * DAY, pod("work", source="process"), 0.9),
        Hold(start + 17 * DAY + 600, start + 17 * DAY + 660, pod("x", source="process"), 0, GIB),
        Hold(end, end + HOUR, job(51), 1, 79 * GIB),
        times=every(60, LONG_AGO, end + HOUR),
    )
    return history


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory):
    require_prometheus()
    with Prometheus(tmp_path_factory.mktemp("fleet"), history=fleet(), prefix="/prom") as server:
        yield server


def invoke(url, *args):
    unset = {name: None for name in os.environ if name.startswith("GPUWARDEN_")}
    done = CliRunner(env=unset).invoke(
        gpuwarden, ["report", *args, "--prometheus", url], catch_exceptions=False
    )
    assert done.exit_code == 0, done.output
    return done.stdout


@pytest.fixture
def report(prometheus):
    return lambda *args: json.loads(invoke(prometheus.url, *args, "--json"))


def moment(seconds):
    return datetime.fromtimestamp(ORIGIN + seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def between(start=-300, end=2 * HOUR + 300):
    return "--since", moment(start), "--until", moment(end)


def by_owner(found):
    return {next(iter(row["owner"].values())): row for row in found["ranking"]}


@pytest.fixture
def answers(monkeypatch):
    """How many points each answer of the server had."""
    sizes, ask = [], PrometheusClient._ask

    def counting(*args, **form):
        found = ask(*args, **form)
        sizes.append(sum(len(each.points) for each in found))
        return found

    monkeypatch.setattr(PrometheusClient, "_ask", counting)
    return sizes


@pytest.mark.parametrize(
    ("number", "start", "end", "activity", "memory"), [(2, -10, 9, 0, 1), (3, 10, 24, 0.9, 2)]
)
def test_a_short_job_is_found_weeks_later_and_inherits_nothing(
    report, number, start, end, activity, memory
):
    found = report("job", str(number))
    [device] = found["devices"]
    assert (found["start"], found["end"]) == (moment(start), moment(end))
    assert device["held_seconds"] == end - start
    assert device["mean_activity"] == found["total"]["mean_activity"] == activity
    assert device["peak_memory_bytes"] == memory * GIB
    watts = 100 + 300 * activity
    assert device["energy_joules"] == approx(watts * (end - start - 4))
    assert not device["energy_is_estimate"]
    assert found["notes"] == []


def test_a_month_long_job_is_exact_without_all_its_samples(report, answers):
    found = report("job", "50")
    [device] = found["devices"]
    seconds = 30 * DAY - 60
    assert device["gpu_hours"] == approx(seconds / HOUR)
    assert device["mean_activity"] == approx(0.3, abs=1e-4)
    assert device["peak_memory_bytes"] == 11 * GIB
    assert device["energy_joules"] == approx(100 * seconds + 270 * 10 * DAY)
    assert device["timeline"] == [0.9] * 8 + [0] * 16
    assert len(device["tenures"]) == 1
    assert sum(answers) < 30 * DAY / 60


def test_the_period_cuts_a_job_and_says_so(report):
    found = report("job", "21", *between(HOUR, HOUR + 900))
    assert found["devices"][0]["held_seconds"] == 885
    assert "--since" in found["notes"][0]


def test_slices_are_weighted_and_their_energy_is_an_estimate(report):
    found = report("job", "10")
    large, small = found["devices"]
    hours = 3585 / HOUR
    assert (large["profile"], large["gpu_hours"]) == ("3g", approx(3 / 7 * hours, abs=1e-6))
    assert (large["mean_activity"], small["mean_activity"]) == (0.5, 0)
    board_joules = 3585 * (100 + 300 * (3 / 7 * 0.5 + 2 / 7)) + 60 * 300 * 0.9 / 7
    assert found["total"] == {
        "gpu_hours": approx(4 / 7 * hours, abs=1e-5),
        "mean_activity": 0.375,
        "peak_memory_bytes": 30 * GIB,
        "energy_joules": approx(4 / 7 * board_joules),
        "energy_is_estimate": True,
    }


def test_what_was_not_measured_is_missing(report):
    [blind] = report("job", "11")["devices"]
    assert blind["mean_activity"] is None
    assert set(blind["timeline"]) == {None}
    assert blind["gpu_hours"] == approx(2 / 7 * 7185 / HOUR, abs=1e-6)

    found = report("job", "34")
    [half] = found["devices"]
    assert (half["mean_activity"], half["activity_measured_seconds"]) == (0.6, 2 * 1785)
    assert half["timeline"][7:17] == [None] * 10
    assert "Activity was not measured for 1h on the device" in found["notes"][0]


def test_a_counter_that_stands_still_while_warming_is_not_idleness(report):
    assert report("job", "12")["total"]["mean_activity"] == 0.9


def test_a_requeued_job_has_each_device_for_its_own_time(report):
    found = report("job", "20")
    first, second = found["devices"]
    assert first["tenures"] == [{"start": moment(0), "end": moment(1785)}]
    assert second["tenures"] == [{"start": moment(HOUR), "end": moment(HOUR + 1785)}]
    assert (first["energy_joules"], second["energy_joules"]) == (400 * 1785, None)
    assert found["total"]["mean_activity"] == 0.75
    assert found["total"]["energy_joules"] is None


@pytest.mark.parametrize(
    ("number", "seconds", "activity", "tenures"),
    [(30, 7192.25, 0.25, 1), (31, 7185, 0.8, 1), (32, 7185, 0.8, 1), (33, 1785 + 3585, 0.5, 2)],
    ids=["two scrapers", "new instance", "counter reset", "outage"],
)
def test_the_way_of_scraping_changes_no_figure(report, number, seconds, activity, tenures):
    [device] = report("job", str(number))["devices"]
    assert (device["held_seconds"], device["mean_activity"]) == (seconds, activity)
    assert device["energy_joules"] == approx(seconds * (100 + 300 * activity), rel=1e-3)
    assert len(device["tenures"]) == tenures


@pytest.mark.parametrize(
    ("name", "share", "activity", "memory", "watts"),
    [
        ("proven/worker", 0.75, 0.6, 8 * GIB, 280),
        ("proven/sleeper", 0.25, 0, GIB, 280),
        ("murky/a", 0.5, None, None, 340),
        ("asleep/a", 0.5, 0, None, 100),
        ("lab/pair", 1, 0.5, 2 * GIB, 250),
    ],
)
def test_a_sharer_has_its_share_and_only_its_own_use(report, name, share, activity, memory, watts):
    assert report("pod", name)["total"] == {
        "gpu_hours": approx(share * 3585 / HOUR, abs=1e-6),
        "mean_activity": activity,
        "peak_memory_bytes": memory,
        "energy_joules": approx(share * watts * 3585),
        "energy_is_estimate": share < 1,
    }


def test_a_job_in_a_pod_and_in_a_job_file_is_one_unshared_job(report):
    [device] = report("job", "40")["devices"]
    assert (device["gpu_hours"], device["shared_seconds"]) == (approx(3585 / HOUR, abs=1e-6), 0)
    assert (device["mean_activity"], device["peak_memory_bytes"]) == (0.5, 3 * GIB)


def test_pods_of_one_name_can_be_told_apart(report):
    both = report("pod", "web/web-0")
    assert both["devices"][0]["held_seconds"] == 2 * 585
    assert "--label pod_uid=" in both["notes"][0]
    assert report("pod", "web/web-0", "--label", "pod_uid=one")["total"]["mean_activity"] == 1


@pytest.mark.parametrize(
    "args", [("job", "999"), ("job", "666"), ("job", ".*"), ("pod", "lab/intruder")]
)
def test_only_allocations_are_known(report, args):
    with pytest.raises(InputError, match=f"knows no {args[0]} .* check .*--since"):
        report(*args)


def test_idle_jobs_are_ranked(report, answers):
    found = report("idle", *between(), "--step", "1m")
    rows = by_owner(found)
    held_and_idle = {
        "21": (1.5, 1.5),
        "30": (2, 1.5),
        ODD: (1, 1),
        "33": (1.5, 0.75),
        "40": (1, 0.5),
        "31": (2, 0.4),
        "32": (2, 0.4),
        "34": (2, 0.4),
        "10": (4 / 7, 2.5 / 7),
        "20": (1, 0.25),
    }
    for name, (held, idle) in held_and_idle.items():
        # A step is lost at the beginning of each hold, and at each restart.
        assert rows[name]["gpu_hours"] == approx(held, abs=0.02), name
        assert idle - 0.04 <= rows[name]["idle_gpu_hours"] <= idle + 1e-6, name
    assert [rows[name]["idle_ratio"] for name in ("21", "30", "31", "32")] == [1, 0.75, 0.2, 0.2]
    assert rows["34"]["unmeasured_gpu_hours"] == approx(1, abs=0.04)
    wasted = [row["idle_gpu_hours"] for row in found["ranking"]]
    assert wasted == sorted(wasted, reverse=True)
    assert not rows.keys() & {"11", "666"}
    assert found["unmeasured"][0] == {
        "owner": {"job_id": "11", "user": "blind"},
        "gpu_hours": approx(4 / 7, abs=1e-6),
        "idle_gpu_hours": None,
        "unmeasured_gpu_hours": approx(4 / 7, abs=1e-6),
        "idle_ratio": None,
    }
    assert max(answers) < 20


def test_idle_short_jobs_are_not_stretched_and_inherit_nothing(report):
    rows = by_owner(report("idle", *between(-120, 200), "--label", "user=short"))
    assert [round(rows[name]["gpu_hours"] * HOUR) for name in "123"] == [90, 20, 15]
    assert [rows[name]["idle_ratio"] for name in "123"] == [0, 1, 0.1]


def test_idle_users_and_accounts(report):
    accounts = by_owner(report("idle", *between(), *FEW_STEPS, "--by", "account"))
    assert accounts.keys() == {"ml", None}
    assert accounts["ml"]["gpu_hours"] == approx(1.5 + 4 / 7, abs=1e-5)
    users = report("idle", *between(), "--by", "user", "--top", "2")
    assert by_owner(users).keys() == {"eve", "twin"}
    assert users["omitted"] == 9


def test_idle_sharers(report):
    found = report("idle", *between(), "--by", "namespace", "--step", "1m")
    rows = by_owner(found)
    assert [row["owner"] for row in found["unmeasured"]] == [{"namespace": "murky"}]
    assert [rows[name]["gpu_hours"] for name in ("proven", "asleep", "lab")] == [1, 1, 1]
    assert rows["proven"]["idle_gpu_hours"] == approx(0.25 + 0.75 - 0.6)
    assert (rows["asleep"]["idle_ratio"], rows["lab"]["idle_ratio"]) == (1, 0.5)


def test_a_shared_device_is_not_idle_between_two_readings(tmp_path):
    history = History(ORIGIN)
    sharers = [Hold(0, 100, pod(name), 0.4, share=0.5) for name in "ab"]
    history.board("fast", [Device(sharers)], every(1, 0, 100))
    with Prometheus(tmp_path, history=history) as server:
        args = ("idle", *between(10, 100), "--by", "pod", "--step", "1s", "--json")
        idle = json.loads(invoke(server.url, *args))
        one = json.loads(invoke(server.url, "pod", "lab/a", "--json"))
    assert (idle["ranking"], len(idle["unmeasured"])) == ([], 2)
    assert one["total"]["mean_activity"] is None


@pytest.fixture(scope="module")
def slow_agents(tmp_path_factory):
    """Readings every 30 s. A job comes 10 s after one, and its predecessor was fully busy."""
    history = History(ORIGIN)
    for name, dropped, first in (("clocked", (), 0), ("bare", [CLOCK], 10)):
        history.dropped = dropped
        holds = [
            Hold(-300, 10, job(first + 1, name), 1, 70 * GIB),
            Hold(10, 610, job(first + 2, name), 0.9, GIB),
            Hold(610, 655, job(first + 3, name), 0.9, GIB),
        ]
        history.board(name, [Device(holds)], every(5, -300, 900), interval=30)
    with Prometheus(tmp_path_factory.mktemp("slow"), history=history) as server:
        yield lambda *args: json.loads(invoke(server.url, *args, "--json"))


@pytest.mark.parametrize("number", ["2", "12"], ids=["with the clock", "without it"])
def test_a_long_interval_changes_no_rate(slow_agents, number):
    [device] = slow_agents("job", number)["devices"]
    assert (device["mean_activity"], device["activity_measured_seconds"]) == (0.9, 570)
    assert device["energy_joules"] == approx(370 * 570)
    assert set(device["timeline"]) == {0.9}


@pytest.mark.parametrize("number", ["3", "13"], ids=["with the clock", "without it"])
def test_a_job_with_one_reading_of_its_own_has_no_rates(slow_agents, number):
    total = slow_agents("job", number)["total"]
    assert (total["mean_activity"], total["energy_joules"]) == (None, None)


def test_a_job_does_not_get_the_memory_of_the_reading_before_it(slow_agents):
    assert slow_agents("job", "2")["total"]["peak_memory_bytes"] == GIB


@pytest.mark.parametrize("step", ["5s", "45s"])
def test_idle_with_a_long_interval(slow_agents, step):
    rows = by_owner(slow_agents("idle", *between(-60, 720), "--step", step))
    assert rows["2"]["idle_ratio"] == 0.1
    assert rows["2"]["unmeasured_gpu_hours"] * HOUR <= 150
    assert "3" not in rows


def test_idle_without_the_clock_goes_by_scrapes(slow_agents):
    rows = by_owner(slow_agents("idle", *between(-60, 720), "--step", "1m"))
    assert rows["12"]["idle_ratio"] == approx(0.1, abs=0.01)


def test_jobs_shorter_than_a_step_are_idle_where_the_counter_stood_still(tmp_path):
    history = History(ORIGIN)
    for user, load, more in (
        ("waster", 0, {}),
        ("worker", 0.5, {}),
        ("cold", 1, {"warming": [(-DAY, DAY)]}),
        ("blind", 1, {"unmeasured": [(100, DAY)]}),
    ):
        holds = [Hold(each, each + 240, job(each, user), load) for each in range(5, HOUR, 240)]
        history.board(user, [Device(holds, **more)], every(15, end=HOUR + 600))
    # Its work comes after the last reading of a step in which the counter stood still.
    history.board("late", [Device([Hold(285, 330, job(1, "late"), 1)])], every(15, end=900))
    with Prometheus(tmp_path, history=history) as server:
        args = ("idle", *between(0, HOUR), "--by", "user", "--step", "5m")
        found, table = json.loads(invoke(server.url, *args, "--json")), invoke(server.url, *args)
    [waster] = found["ranking"]
    assert (waster["owner"], waster["unmeasured_gpu_hours"]) == ({"user": "waster"}, 0)
    assert waster["idle_gpu_hours"] == approx(1, abs=0.01)
    assert len(found["unmeasured"]) == 4
    assert "shorter --step" in table


def test_idle_over_a_month(report):
    row = by_owner(report("idle", *between(LONG_AGO, LONG_AGO + 31 * DAY), "--step", "15m"))["50"]
    assert row["gpu_hours"] == approx(720)
    assert row["idle_gpu_hours"] == approx(720 * 0.7, abs=0.1)


def test_a_server_with_tight_limits_is_asked_in_smaller_parts(tmp_path):
    history = History(ORIGIN)
    history.board("one", [Device([Hold(0, 2 * HOUR, job(1), 0.25)])], every(5))
    with Prometheus(tmp_path, "--query.max-samples=1000", history=history) as server:
        one = json.loads(invoke(server.url, "job", "1", "--json"))
        idle = json.loads(invoke(server.url, "idle", *between(), "--json"))
    assert (one["devices"][0]["held_seconds"], one["total"]["mean_activity"]) == (7195, 0.25)
    assert (idle["ranking"][0]["gpu_hours"], idle["ranking"][0]["idle_ratio"]) == (2, 0.75)


def test_tables(prometheus):
    def rows(*args):
        done = run("report", *args, GPUWARDEN_PROMETHEUS=prometheus.url, COLUMNS=40)
        assert (done.returncode, done.stderr) == (0, "")
        return [" ".join(line.split()) for line in done.stdout.splitlines()]

    assert f"mig 0.1 3g 59m45s 0.43 50% 30.0 GiB ~106.97 Wh {'▅' * 24}" in rows("job", "10")
    assert "murky 0 H100 59m45s 0.50 n/a n/a ~169.29 Wh" in rows("pod", "murky/a")
    assert "11 blind n/a 0.57 0.57 n/a" in rows("idle", *between(), *FEW_STEPS)


@pytest.mark.parametrize(
    "args", [("job", ODD), ("idle", *between(), *FEW_STEPS)], ids=["job", "idle"]
)
def test_odd_names_stay_text(prometheus, args):
    spelled = '=x"} or up{a="\\\\n\\x1b[31m[red].*é🙂'
    table, sheet, data = (invoke(prometheus.url, *args, *x) for x in ((), ["--csv"], ["--json"]))
    assert spelled in table
    assert any(f"'{spelled}" in row for row in csv.reader(io.StringIO(sheet)))
    assert json.dumps(ODD) in data
    assert (table + sheet + data).replace("\n", "").isprintable()


def test_a_terminal_without_unicode(prometheus):
    done = run("report", "job", ODD, "--prometheus", prometheus.url, PYTHONIOENCODING="ascii")
    assert (done.returncode, done.stderr) == (0, "")
    assert "_" * 24 in done.stdout


def test_csv_leaves_missing_cells_empty(prometheus):
    [row] = csv.DictReader(io.StringIO(invoke(prometheus.url, "job", "11", "--csv")))
    assert (row["job"], row["mean_activity"], row["energy_is_estimate"]) == ("11", "", "true")
    rows = csv.DictReader(
        io.StringIO(invoke(prometheus.url, "idle", *between(), *FEW_STEPS, "--csv"))
    )
    blind = next(row for row in rows if row["job_id"] == "11")
    assert (blind["rank"], blind["idle_gpu_hours"], blind["gpu_hours"]) == ("", "", "0.571429")
