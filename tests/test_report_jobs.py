"""Reports on jobs and pods with the agents' totals and without, against a real Prometheus."""

import csv
import io
import json
import os
import pty

import pytest
from pytest import approx  # noqa: PT013

from gpuwarden.base.errors import InputError
from gpuwarden.cli import report_options
from gpuwarden.reports import gathering
from gpuwarden.reports.server import PrometheusClient
from rigs.prometheus import Device, History, Hold, Prometheus
from test_report_figures import GIB, HOUR, ORIGIN, between, every, invoke, job, moment, pod

# The ids of jobs that have totals are this much higher than those of their twins without.
COUNTED = 1000
LENGTHS = (120, 70, 45, 32, 4, 12)
TIMES = every(15, -60, 1200)
TASKS = 200
AGENT = {"namespace": "gpu-operator", "pod": "agent-a", "container": "agent"}


def add_node(history, name, *gpus, times=TIMES, counted=(), **more):
    """Add a node, given the holds of each GPU. `counted` has the holds of each owner's totals."""
    target = {"node_name": name, "instance": f"{name}:9400"} | more
    restart = {"restart": target.pop("restart")} if "restart" in target else {}
    for index, holds in enumerate(gpus):
        device = holds if isinstance(holds, Device) else Device(holds)
        board = f"{name}-{index}"
        history.board(board, [device], times, gpu=str(index), **target, **restart)
    for holds in counted:
        history.totals(name, holds, times, **target)


def add_the_table(history, base):
    """Add the cases that scrapes alone get wrong."""

    def add(name, *gpus, counted, **more):
        add_node(history, f"{name}{base}", *gpus, counted=counted if base else (), **more)

    starts = (1, 136, 226, 286, 331, 346)
    short = [
        Hold(start, start + length, job(base + length, f"short{base}"), 0.5, GIB)
        for start, length in zip(starts, LENGTHS, strict=True)
    ]
    add("short", short, counted=[[each] for each in short])

    long = [Hold(1, 301, job(base + 300), 1, GIB)]
    add("outage", long, counted=[long], times=[x for x in TIMES if not 100 < x < 265])

    spiky = job(base + 78)
    phases = [Hold(0, 61, spiky, 0.05, 2 * GIB), Hold(61, 69, spiky, 0.05, 78 * GIB)]
    phases.append(Hold(69, 200, spiky, 0.05, 2 * GIB))
    add("spike", phases, counted=[phases])

    busy, idle = (Hold(0, 150, job(base + 38), load, GIB * load) for load in (1, 0))
    # The agent is away, and then its counter of the busy GPU starts again from 0.
    times = [each for each in TIMES if not 50 < each < 100]
    add("restart", [busy], [idle], counted=[[busy, idle]], times=times, restart=100)


def add_slurm_ids(history):
    def task(number):
        # The last task has the id that sbatch printed.
        raw = 17 if number == TASKS - 1 else 5000 + number
        return job(raw, "sweeper", array_job_id="17", array_task_id=str(number), job_name="sweep")

    tasks = [
        Hold(each // 4 * 90, each // 4 * 90 + 76, task(each), each % 2, GIB)
        for each in range(TASKS)
    ]
    add_node(history, "array", *(tasks[gpu::4] for gpu in range(4)), times=every(15, 0, 4600))
    for offset in (0, 1):
        labels = job(23 + offset, het_job_id="23", het_job_offset=str(offset))
        add_node(history, f"het{offset}", [Hold(0, 61, labels, offset)])
    add_node(history, "moved", [Hold(1, 100, job(61))], [Hold(103, 200, job(61))])
    add_node(history, "files", [Hold(0, 61, {"source": "job_files", "job_id": "9_1"})])

    for base in (0, COUNTED):
        labels = job(base + 60, job_name="again")
        first, second = Hold(1, 101, labels, 1, GIB), Hold(231, 431, labels, 0.25, GIB)
        add_node(history, f"requeue{base}", [first, second])
        for run, hold in enumerate((first, second) if base else ()):
            history.totals(f"requeue{base}", [hold], TIMES, run=run)


def add_partial_totals(history):
    wide = [Hold(1, 301, job(400), 1, GIB)]
    add_node(history, "with", wide, counted=[wide])
    add_node(history, "without", [Hold(1, 301, job(400), 0, GIB)])
    lost = [Hold(1, 901, job(401), 1, GIB)]
    add_node(history, "lost", lost, counted=[lost], times=every(15, -60, 301))

    blind = [Hold(1, 301, job(402), 1)]
    add_node(history, "blind", Device(blind, unmeasured=[(0, 200)]), [Hold(1, 301, job(402))])

    # An agent that has just started lists no owner yet, and does not know what is allocated.
    history.tells_allocated = False
    add_node(history, "blink", [Hold(1, 100, job(403)), Hold(110, 300, job(403))])
    history.tells_allocated, history.dropped = True, ["device_info"]
    bare = [Hold(1, 301, job(404), 1)]
    add_node(history, "bare", bare, counted=[bare])
    history.dropped = ()

    twice = [Hold(1, 101, job(405), 1)]
    for more in ({}, {"job": "second", "cluster": "east"}):
        add_node(history, "labelled", twice, times=every(15, 0, 150), counted=[twice], **more)

    # Two pods of one name, and so one set of series, within an hour.
    pods = [Hold(1, 101, pod("db-0"), 1, GIB), Hold(801, 851, pod("db-0"), 1, GIB)]
    add_node(history, "stateful", pods, counted=[[each] for each in pods])


def add_targets(history):
    """Add scrapes whose target is a pod, of which one kind lacks `honor_labels`."""
    for honors in (False, True):
        history.honors_labels = honors
        train = [Hold(1, 601, pod("train", f"honors-{honors}"), 0.5, GIB)]
        slurm = [Hold(1, 601, job(500 + honors))]
        sharers = [Hold(1, 601, pod("two", container=x), 0.25, share=0.25) for x in "ab"]
        gpus = (train, slurm, [], *([sharers] if not honors else []))
        # The agent's pod is replaced in mid-job.
        for name, times in (("agent-a", every(15, -60, 300)), ("agent-b", every(15, 300, 1200))):
            target = AGENT | {"pod": name, "instance": name}
            add_node(history, f"k8s-{honors}", *gpus, times=times, counted=[train], **target)
    both = [Hold(1, 601, pod("both"), 0.5, GIB)]
    for honors in (False, True):
        history.honors_labels = honors
        add_node(history, "twice", both, counted=[both], job=f"scrape-{honors}", **AGENT)


def add_faults(history):
    def xid(gpu, code, *moments, times=TIMES):
        def count(time):
            return sum(each <= time for each in moments) or None

        def last(time):
            return count(time) and ORIGIN + moments[count(time) - 1]

        history.series("xid_errors_total", gpu, times, count, xid=str(code))
        history.series("xid_last_timestamp_seconds", gpu, times, last, xid=str(code))

    for base in (0, COUNTED):
        name = f"faulty{base}"
        holds = [Hold(1, 100, job(base + 601), 1), Hold(130, 400, job(base + 602), 1)]
        holds += [Hold(400, 500, job(base + 603), 1), Hold(500, 700, job(base + 604), 1)]
        add_node(history, name, holds, [], counted=[[each] for each in holds if base])
        xid(f"{name}-0", 31, 40, 50, 99)
        xid(f"{name}-0", 79, 503)
        xid(f"{name}-1", 48, 200)
        history.series(
            "device_throttled_seconds_total",
            f"{name}-0",
            TIMES,
            lambda time: 1000 + min(max(time - 150.25, 0), 180),
            reason="hw_power_brake",
        )

    # Faults in the middle of a job that is so long that most of its samples are skipped.
    times = every(30, -60, 8 * HOUR + 60)
    add_node(history, "long", [Hold(0, 8 * HOUR, job(610), 1, 70 * GIB)], times=times)
    xid("long-0", 13, 2 * HOUR + 500, times=times)
    throttled = "device_throttled_seconds_total"
    history.series(
        throttled, "long-0", times, lambda x: min(max(x - HOUR, 0), 2400), reason="hw_thermal"
    )
    issue = {"node_name": "long", "instance": "long:9400", "reason": "pcie_width"}
    brief = [each for each in times if 5 * HOUR + 600 < each < 5 * HOUR + 700]
    history.series("health_issue", "long-0", brief, lambda _: 1, **issue, action="inspect")
    message = "The link is narrow (GPU 0, since then); have the GPU inspected."
    history.series("health_issue_info", "long-0", brief, lambda _: 1, **issue, message=message)


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory):
    history = History(ORIGIN)
    history.tells_allocated, history.model = True, "NVIDIA H100 80GB HBM3"
    for base in (0, COUNTED):
        add_the_table(history, base)
    for add in (add_slurm_ids, add_partial_totals, add_faults, add_targets):
        add(history)
    with Prometheus(tmp_path_factory.mktemp("jobs"), history=history) as server:
        yield server


@pytest.fixture
def text(prometheus):
    return lambda *args: invoke(prometheus.url, *map(str, args))


@pytest.fixture
def report(text):
    return lambda *args: json.loads(text(*args, "--json"))


@pytest.fixture
def queries(monkeypatch):
    asked, ask = [], PrometheusClient._ask
    monkeypatch.setattr(
        PrometheusClient, "_ask", lambda *x, **form: asked.append(form) or ask(*x, **form)
    )
    return asked


def seconds(figures):
    return round(figures["gpu_hours"] * HOUR, 1)


def lines(table):
    return [" ".join(each.split()) for each in table.splitlines()]


def findings(found):
    return [each["text"] for each in found["findings"]]


@pytest.mark.parametrize("length", LENGTHS)
def test_totals_make_short_jobs_exact_even_if_no_scrape_saw_them(report, length):
    found = report("job", COUNTED + length)
    [row] = found["devices"]
    assert (found["is_estimate"], row["accuracy"]) == (False, "exact")
    assert seconds(found["total"]) == seconds(row) == row["held_seconds"] == length
    assert (row["mean_activity"], row["energy_joules"]) == (0.5, 250 * length)
    assert row["gpu"] == ("0" if length > 15 else None)


def test_without_totals_short_jobs_are_called_estimates(report, text):
    found = [report("job", length) for length in LENGTHS[:4]]
    assert [seconds(each["total"]) for each in found] == [105, 45, 30, 15]
    assert all(each["is_estimate"] for each in found)
    assert "These figures are an estimate" in text("job", 120)
    assert "The totals are exact" in text("job", COUNTED + 120)
    with pytest.raises(InputError, match="knows no job '4'"):
        report("job", 4)


def test_an_outage_of_prometheus(report):
    exact, estimate = report("job", COUNTED + 300), report("job", 300)
    assert (seconds(exact["total"]), exact["total"]["energy_joules"]) == (300, 400 * 300)
    assert (exact["notes"], len(exact["devices"][0]["tenures"])) == ([], 1)
    assert (seconds(estimate["total"]), estimate["is_estimate"]) == (75 + 30, True)
    assert "There are gaps" in estimate["notes"][0]


def test_a_peak_of_memory_between_two_scrapes(report):
    exact, estimate = report("job", COUNTED + 78), report("job", 78)
    assert (
        exact["total"]["peak_memory_bytes"] == exact["devices"][0]["peak_memory_bytes"] == 78 * GIB
    )
    assert not any("slice" in each for each in findings(exact))
    assert (estimate["total"]["peak_memory_bytes"], estimate["is_estimate"]) == (2 * GIB, True)
    assert findings(estimate)[-1].endswith("enough. But scrapes can miss a brief peak of memory.")


@pytest.mark.parametrize("number", [38, COUNTED + 38, 402], ids=["restart", "totals", "unmeasured"])
def test_two_gpus_at_100_and_0_percent_make_50(report, number):
    found = report("job", number)
    busy, idle = found["devices"]
    assert (busy["mean_activity"], idle["mean_activity"]) == (1, 0)
    assert busy["activity_measured_seconds"] < idle["activity_measured_seconds"]
    assert busy["gpu_hours"] == idle["gpu_hours"]
    assert found["total"]["mean_activity"] == 0.5
    assert any(each.startswith("GPU 1 was never used") for each in findings(found))


def test_the_rows_of_a_node_add_up_to_its_exact_total(text):
    rows = list(csv.DictReader(io.StringIO(text("job", COUNTED + 38, "--csv"))))
    assert [(row["gpu"], row["accuracy"]) for row in rows] == [("0", "divided"), ("1", "divided")]
    assert [float(row["energy_joules"]) for row in rows] == [400 * 150, 100 * 150]
    assert [float(row["gpu_hours"]) for row in rows] == approx([150 / HOUR] * 2, abs=1e-6)
    assert ",".join(rows[0]).startswith(
        "job,node_name,gpu,uuid,gpu_instance_id,model,profile,held_seconds,shared_seconds,"
        "gpu_hours,mean_activity,activity_measured_seconds,peak_memory_bytes,memory_total_bytes,"
        "energy_joules,energy_measured_seconds,energy_is_estimate,start,end,"
    )


def test_only_some_nodes_have_totals(report):
    found = report("job", 400)
    rows = [(row["node_name"], row["accuracy"], seconds(row)) for row in found["devices"]]
    assert rows == [("with", "exact", 300), ("without", "estimate", 285)]
    assert (seconds(found["total"]), found["is_estimate"], len(found["runs"])) == (585, True, 1)
    assert found["total"]["mean_activity"] == approx(300 / 585, abs=1e-4)
    assert "from without are estimates" in found["notes"][0]


def test_totals_whose_end_was_never_scraped_are_not_called_exact(report):
    found = report("job", 401)
    assert (found["is_estimate"], found["end"]) == (True, moment(300))
    assert seconds(found["total"]) == approx(299.25, abs=0.1)
    assert "never scraped the final totals from lost" in found["notes"][0]


def test_totals_count_only_if_the_period_holds_all_of_them(report):
    assert seconds(report("job", COUNTED + 120, *between(0, 122))["total"]) == 120
    for period in (between(60, 900), between(0, 61)):
        found = report("job", COUNTED + 120, *period)
        assert found["is_estimate"]
        assert 45 <= seconds(found["total"]) <= 60
        assert any("reach beyond this period" in each for each in found["notes"])
    with pytest.raises(InputError, match="knows no job"):
        report("job", COUNTED + 120, *between(130, 900))


def test_pods_that_share_their_series_both_count(report):
    found = report("pod", "lab/db-0")
    assert [seconds(each) for each in found["devices"]] == [100, 50]
    assert not found["is_estimate"]


@pytest.mark.parametrize(
    ("args", "ids"),
    [
        (["17_0"], ["17_0"]),
        (["5001"], ["17_1"]),
        ([f"17_{TASKS - 1}"], [f"17_{TASKS - 1}"]),
        (["17", "--raw"], [f"17_{TASKS - 1}"]),
        (["23"], ["23+0", "23+1"]),
        (["23+1"], ["23+1"]),
        (["23+0"], ["23+0"]),
        (["9_1"], ["9_1"]),
    ],
)
def test_the_ids_that_people_have(report, args, ids):
    assert [each["id"] for each in report("job", *args)["runs"]] == ids


def test_the_id_from_sbatch_shows_the_whole_array_in_few_queries(report, queries):
    found = report("job", 17)
    assert [each["id"] for each in found["runs"]] == [f"17_{each}" for each in range(TASKS)]
    assert [each["mean_activity"] for each in found["runs"]] == [0, 1] * (TASKS // 2)
    assert (seconds(found["total"]), found["job_name"]) == (approx(75 * TASKS, abs=1), "sweep")
    assert f"give 17_{TASKS - 1}, or add --raw" in found["notes"][0]
    assert findings(found)[0].startswith("Job 17_0: GPU 0 was never used")
    assert len(found["findings"]) < 20
    assert len(queries) < 60


def test_too_many_readings_leave_only_the_hours(report, monkeypatch):
    monkeypatch.setattr(gathering, "_MAX_GPU_HOURS", 2)
    found = report("job", 17)
    assert [seconds(each) for each in found["runs"]] == [75] * TASKS
    assert (found["total"]["mean_activity"], found["findings"]) == (None, [])
    assert any("too many samples" in each for each in found["notes"])
    assert report("job", 610)["total"]["mean_activity"] == 1


@pytest.mark.parametrize(("number", "held"), [(60, [75, 180]), (COUNTED + 60, [100, 200])])
def test_each_run_of_a_requeued_job(report, text, number, held):
    found = report("job", number)
    for rows in (found["runs"], found["devices"]):
        figures = [(each["run"], seconds(each), each["mean_activity"]) for each in rows]
        assert figures == [(0, held[0], 1), (1, held[1], 0.25)]
    assert seconds(found["total"]) == sum(held)
    table = lines(text("job", number))
    assert table[0].startswith(f"Job {number} (again), ")
    assert sum(each.startswith(f"{number} 1 again requeue") for each in table) == 1


def test_a_job_that_goes_on_with_another_gpu_was_requeued(report):
    assert [(x["run"], x["gpu"]) for x in report("job", 61)["devices"]] == [(0, "0"), (1, "1")]


def test_a_restart_of_the_agent_is_no_new_run(report):
    found = report("job", 403)
    assert (len(found["runs"]), len(found["devices"][0]["tenures"])) == (1, 2)


def test_totals_and_scrapes_count_once_without_the_devices_info(report):
    assert [seconds(each) for each in report("job", 404)["devices"]] == [300]


def test_a_job_that_was_scraped_with_a_cluster_and_without_is_noted(report):
    assert "Choose one with --label cluster=" in report("job", 405)["notes"][0]
    assert seconds(report("job", 405, "--label", "cluster=east")["total"]) == 100


def test_a_users_jobs(report, text, queries):
    mine = ("jobs", "--user", f"short{COUNTED}", *between())
    found = report(*mine)
    assert not any("gpuwarden_device" in each["query"] for each in queries)
    assert [(int(x["id"]) - COUNTED, x["seconds"]) for x in found["runs"]] == [
        (x, x) for x in LENGTHS
    ]
    assert (seconds(found["total"]), found["is_estimate"]) == (sum(LENGTHS), False)
    row = f"1004 short1000 {moment(331)} {moment(335)} 4s 0.0011 50% 1.0 GiB 0.28 Wh"
    assert row in lines(text(*mine))
    rows = csv.DictReader(io.StringIO(text("jobs", "--user", "short0", *between(), "--csv")))
    assert [(x["id"], x["seconds"], x["mean_activity"], x["is_estimate"]) for x in rows][:2] == [
        ("120", "105.0", "0.5", "true"),
        ("70", "45.0", "0.5", "true"),
    ]
    with pytest.raises(InputError, match="knows no job of 'nobody'"):
        report("jobs", "--user", "nobody")


@pytest.mark.parametrize("base", [0, COUNTED], ids=["scrapes", "totals"])
def test_findings_are_of_the_owners_own_time_and_devices(report, text, base):
    crashed, slowed, spared, failed = (report("job", base + each) for each in range(601, 605))
    # The last of the three came after the last scrape that listed the job.
    [address] = findings(crashed)
    assert address.startswith("XID 31: an illegal address, most likely the program's")
    assert "3 times" in address
    assert findings(slowed) == [
        f"GPU 0 on faulty{base} was slowed by its power brake for 3 minutes."
    ]
    assert findings(spared) == []
    assert lines(text("job", base + 602))[-2:] == ["Findings:", *findings(slowed)]
    # Without totals, nothing says who had the GPU between the scrapes of two jobs.
    assert ["the hardware failed" in each for each in findings(failed)] == [True] * bool(base)


def test_faults_in_the_middle_of_a_long_job(report, queries):
    xid, issue, slowed = findings(report("job", 610))
    assert xid.startswith("XID 13")
    assert "the health issue pcie_width" in issue
    assert issue.endswith(". The link is narrow.")
    assert slowed == "GPU 0 on long was slowed by heat for 40 minutes."
    assert any("max_over_time(gpuwarden_device_memory" in each["query"] for each in queries)


@pytest.mark.parametrize("name", ["honors-False/train", "honors-True/train", "lab/both"])
def test_a_pod_is_found_however_it_was_scraped(report, name):
    found = report("pod", name, "--label", "container=main", *between())
    assert (seconds(found["total"]), found["total"]["mean_activity"]) == (585, 0.5)
    exact = report("pod", name)
    assert (seconds(exact["total"]), len(exact["devices"]), exact["is_estimate"]) == (600, 1, False)


def test_exported_containers_each_have_their_share(report):
    assert seconds(report("pod", "lab/two")["total"]) == 585 / 2


@pytest.mark.parametrize(
    "args",
    [
        ("pod", "gpu-operator/agent-a"),
        ("pod", "gpu-operator/train"),
        ("pod", "honors-False/train", "--label", "container=agent"),
        ("job", "500", "--label", "namespace=gpu-operator"),
        ("job", "501", "--label", "pod=agent-a"),
    ],
)
def test_the_targets_labels_are_no_owners(report, args):
    with pytest.raises(InputError, match="knows no"):
        report(*args)


def test_a_slurm_job_outlasts_the_agents_pod(report):
    assert [seconds(each) for each in report("job", 500)["devices"]] == [585]


def test_progress_shows_only_on_a_terminal(prometheus, monkeypatch):
    def shown(reading, writing):
        with os.fdopen(writing, "w") as stream, os.fdopen(reading, "rb", 0) as screen:
            monkeypatch.setattr(report_options, "Console", lambda stderr: console(file=stream))
            invoke(prometheus.url, "job", "120")
            print("end", file=stream, flush=True)
            output = b""
            while b"end" not in output:
                output += screen.read(4096)
            return output.decode()

    console = report_options.Console
    monkeypatch.setattr(report_options, "_PROGRESS_AFTER", 0)
    monkeypatch.setenv("TERM", "xterm")
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.delenv(name, raising=False)
    assert "Searching" in shown(*pty.openpty())
    assert shown(*os.pipe()) == "end\n"
