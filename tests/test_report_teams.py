"""`report usage` and `report idle` on the teams' counters, against a real Prometheus."""

import csv
import io
import json
import os
import random
import time
from datetime import UTC, datetime
from itertools import pairwise

import pytest
from click.testing import CliRunner
from pytest import approx  # noqa: PT013

from gpuwarden.base.errors import InputError
from gpuwarden.cli.main import gpuwarden
from gpuwarden.reports.prices import parse_prices, price_of
from gpuwarden.reports.server import PrometheusClient
from rigs.prometheus import Device, History, Hold, Prometheus

HOUR, DAY = 3600, 86_400
ORIGIN = int(time.time()) // DAY * DAY - 30 * DAY
END = 12 * DAY
# Just within the time for which Prometheus finds a series's last sample.
SCRAPES = range(7, END, 288)
H100, A10 = "NVIDIA H100 80GB HBM3", "NVIDIA A10"
ODD = '=x"} or up{a="\\\n\x1b[31m[red].*é🙂'
OPERATOR = {"namespace": "gpu-operator", "pod": "agent-1", "container": "agent"}


def account(name, model=H100):
    return {"source": "slurm", "model": model, "user": "ada", "account": name, "partition": "gpu"}


class Fleet(History):
    def counter(self, node, team, work, times=SCRAPES, *, busy=0.25, watts=100, **target):
        """Add a counter that begins with the first of `work`, which are times at one GPU."""
        labels = {"job": "gpuwarden", "instance": node, "node_name": node} | team | target
        start = work[0][0]
        for at in (each for each in times if each >= start):
            held = sum(max(0, min(at, end) - begin) for begin, end in work)
            self._add("usage_start_timestamp_seconds", labels, at, self.origin + start)
            self._add("usage_gpu_seconds_total", labels, at, held)
            self._add("usage_measured_gpu_seconds_total", labels, at, held * (busy is not None))
            self._add("usage_busy_gpu_seconds_total", labels, at, held * (busy or 0))
            if watts:
                self._add("usage_energy_joules_total", labels, at, held * watts)


def during(start, end):
    return [each for each in SCRAPES if start <= each < end]


def fleet():
    history = Fleet(ORIGIN)
    add = history.counter
    history.board("other", [Device([])], [-HOUR])
    add("steady", account("steady"), [(-3 * DAY, END)])
    # The whole job lies before the counter's first sample.
    add("steady", account("brief"), [(DAY + 10, DAY + 14)], during(0, 8 * DAY))
    add("steady", account("back"), [(HOUR, 2 * HOUR)], during(0, 7 * DAY + 2 * HOUR))
    add("steady", account("back"), [(7.5 * DAY, 7.5 * DAY + 3 * HOUR)], during(7.5 * DAY, END))

    for n in range(3):  # the state folder is lost twice in one day
        start = 4 * DAY + 5 * n * HOUR
        times = during(start, start + 5 * HOUR)
        add("forgetful", account("lost"), [(start, start + HOUR)], times, watts=100 * (n != 1))
    add("cloud", account("cloud", A10), [(5 * DAY, 5 * DAY + HOUR)], during(0, 5 * DAY + 2 * HOUR))
    add("cloud", account(ODD), [(5 * DAY, 5 * DAY + 36)], during(0, 5 * DAY + 2 * HOUR), busy=None)
    gap = during(DAY, 1.5 * DAY) + during(3 * DAY, 3.5 * DAY)
    add("outage", account("outage"), [(DAY, 3.25 * DAY)], gap)
    add("outage", account("unseen"), [(1.75 * DAY, 1.75 * DAY + HOUR)], during(3 * DAY, 3.5 * DAY))

    work = [(2 * DAY, 2 * DAY + 2 * HOUR)]
    early, late = during(0, 2 * DAY + HOUR), during(2 * DAY + HOUR, 2.5 * DAY)
    for replica in "ab":
        add("twice", account("twice"), work, early, replica=replica, instance="old")
        add("twice", account("twice"), work, late, replica=replica, instance="new")
    # The name of a node that is always there, in another cluster.
    add("steady", account("west"), work, early + late, cluster="west")

    pods = {"source": "kubelet", "model": H100}
    add("k1", pods | {"namespace": "lab"}, work, early + late, pod="agent-0")
    add("k2", pods | {"exported_namespace": "lab"}, work, early, **OPERATOR)
    add("k2", pods | {"exported_namespace": "lab"}, work, late, **OPERATOR | {"pod": "agent-2"})
    add("k2", account("nested"), work, early + late, **OPERATOR)

    crowd = {"source": "kubelet", "model": H100, "overflow": "true"}
    add("k4", crowd, [(9 * DAY, 9 * DAY + HOUR)], during(9 * DAY, 9.1 * DAY), **OPERATOR)

    # This agent gets its counters after an hour, and that one never.
    times = range(0, 3 * HOUR, 15)
    for node, name in (("upgraded", "mixed"), ("old", "old")):
        labels = {"source": "slurm", "job_id": name, "user": "ada", "account": name}
        history.board(node, [Device([Hold(600, 600 + 2 * HOUR, labels, 0.25)])], times)
    add("upgraded", account("mixed"), [(600 + HOUR, 600 + 2 * HOUR)], times)
    owner = {"source": "kubelet", "exported_namespace": "web", "exported_pod": "web-0"}
    history.board("k3", [Device([Hold(600, 600 + HOUR, owner, 0.1)])], times, **OPERATOR)
    return history


def odd_fleet():
    """Return a day of nodes that were scraped in unusual ways, each with an account of its name."""
    history = Fleet(ORIGIN)
    add, day, work = history.counter, during(0, DAY), [(0, 20 * HOUR)]
    history.board("other", [Device([])], [-HOUR])

    add("labelled", account("labelled"), work, during(0, 10 * HOUR))
    add("labelled", account("labelled"), work, during(10 * HOUR, DAY), cluster="east")
    add("both", account("both"), work, day)
    add("both", account("both"), work, day, job="second", cluster="east")

    # Two machines of one name, of which one is not scraped for hours.
    add("twin", account("sibling"), work, day, site="a")
    add("twin", account("twin"), work, during(0, 4 * HOUR) + during(13 * HOUR, DAY), site="b")

    # The target has a label `account` of its own, and no `honor_labels`.
    add("aws", account("123456789012"), work, day, exported_account="aws")

    # Remote write has not yet delivered the energy of the last scrape.
    add("lagging", account("lagging"), work, day)
    add("lagging", account("lagging"), work, [day[-1] + 15], watts=0)

    for n in range(4):  # diskless nodes lose their counters when they reboot
        boot = (5 + 4 * n) * HOUR
        add(f"diskless{n}", account("diskless"), [(0, HOUR)], during(0, boot))
        add(f"diskless{n}", account("diskless"), [(boot, boot + HOUR)], during(boot, DAY))

    owner = {"source": "slurm", "job_id": "1", "user": "ada", "account": "stopped"}
    history.board("stopped", [Device([Hold(0, 2 * DAY, owner)])], range(22 * HOUR, DAY + 60, 60))
    add("stopped", account("stopped"), [(0, DAY)], during(0, 23 * HOUR))
    return history


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory):
    with Prometheus(tmp_path_factory.mktemp("teams"), history=fleet()) as server:
        yield server


@pytest.fixture(scope="module")
def odd_bill(tmp_path_factory):
    with Prometheus(tmp_path_factory.mktemp("odd"), history=odd_fleet()) as server:

        def bill(node, *args, since=0, until=DAY - 60):
            args = ("usage", "--json", *(["--label", f"node_name={node}"] if node else ()), *args)
            return json.loads(invoke(server, *args, since=since, until=until))

        yield bill


def moment(seconds):
    return datetime.fromtimestamp(ORIGIN + seconds, UTC).isoformat()


def invoke(server, *args, since=0, until=END):
    unset = {name: None for name in os.environ if name.startswith("GPUWARDEN_")}
    period = ("--since", moment(since), "--until", moment(until), "--prometheus", server.url)
    done = CliRunner(env=unset).invoke(
        gpuwarden, ["report", *args, *period], catch_exceptions=False
    )
    return done.stdout


@pytest.fixture
def report(prometheus):
    return lambda *args, **period: json.loads(invoke(prometheus, *args, "--json", **period))


def rows_of(found):
    rows = found.get("rows") or found["ranking"]
    return {next(iter(row["owner"].values())): row for row in rows}


def hours_of(found):
    return {name: row["gpu_hours"] for name, row in rows_of(found).items()}


def test_no_way_in_which_a_counter_comes_or_goes_loses_anything(report):
    found = report("usage", since=SCRAPES[1], until=SCRAPES[-1])
    expected = {"steady": (SCRAPES[-1] - SCRAPES[1]) / HOUR, "brief": 4 / HOUR, "back": 4}
    expected |= {"lost": 3, "cloud": 1, ODD: 0.01, "outage": 54, "unseen": 1, "twice": 2}
    assert hours_of(found) == approx(expected | {"west": 2, "nested": 2, "mixed": 1}, abs=1e-6)
    assert found["total"]["gpu_hours"] == approx(sum(hours_of(found).values()), abs=1e-4)
    assert rows_of(found)["back"] == {
        "owner": {"account": "back"},
        "gpu_hours": 4,
        "measured_gpu_hours": 4,
        "busy_gpu_hours": 1,
        "idle_gpu_hours": 3,
        "energy_joules": 400 * HOUR,
        "cost": None,
        "gpu_hours_by_model": {H100: 4},
    }
    assert rows_of(found)["lost"]["energy_joules"] == 200 * HOUR
    assert (rows_of(found)[ODD]["busy_gpu_hours"], rows_of(found)[ODD]["idle_gpu_hours"]) == (
        None,
    ) * 2
    assert [note.split(" GPU")[0].split(" while")[0] for note in found["notes"]] == [
        "Another 5.00",
        "The energy leaves out 1.00",
        "GPUs were held on old, upgraded",
    ]


def test_the_bills_of_adjoining_periods_add_up(report):
    # One cut lies in the outage, and one just after a lost state folder.
    cuts = {
        2 * DAY,
        4 * DAY + 5 * HOUR + 300,
        *(x for seed in range(3) for x in random.Random(seed).sample(range(DAY, END - DAY), 2)),
    }
    parts = [
        hours_of(report("usage", since=start, until=end))
        for start, end in pairwise((SCRAPES[1], *sorted(cuts), END))
    ]
    whole = hours_of(report("usage", since=SCRAPES[1]))
    assert {name: sum(e.get(name, 0) for e in parts) for name in whole} == approx(whole, abs=1e-4)


@pytest.mark.parametrize("node", ["labelled", "both", "twin", "aws"])
@pytest.mark.parametrize("cut", [5 * HOUR, 12 * HOUR])
def test_the_targets_labels_neither_repeat_nor_move_hours(odd_bill, node, cut):
    parts = odd_bill(node, until=cut), odd_bill(node, since=cut)
    assert sum(hours_of(each)[node] for each in parts) == approx(20, abs=1e-5)
    assert [each["notes"] for each in parts] == [[], []]


def test_a_label_that_came_later_does_not_bill_earlier_periods_again(odd_bill):
    found = odd_bill("labelled", "--label", "cluster=east", since=SCRAPES[50])
    assert hours_of(found) == {"labelled": approx(20 - SCRAPES[50] / HOUR, abs=1e-5)}


def test_energy_that_lags_by_a_scrape_still_counts(odd_bill):
    assert odd_bill("lagging")["total"]["energy_joules"] == 100 * 20 * HOUR


def test_a_reboot_that_loses_the_counters_costs_few_queries(odd_bill, monkeypatch):
    asked, at = [], PrometheusClient.at
    monkeypatch.setattr(PrometheusClient, "at", lambda *args: asked.append(args) or at(*args))
    assert hours_of(odd_bill("", "--label", "account=diskless", since=600)) == {
        "diskless": approx(8 - 4 * SCRAPES[2] / HOUR, abs=1e-5)
    }
    assert len(asked) < 120


def test_a_node_that_no_longer_counts_is_noted(odd_bill):
    [note] = odd_bill("stopped")["notes"]
    assert note.startswith("GPUs were held on stopped while the agent there had no usage counters")
    assert odd_bill("stopped", until=22.5 * HOUR)["notes"] == []


def test_use_from_before_the_servers_oldest_data_is_not_billed(report):
    found = report("usage", "--label", "account=steady", since=-2 * DAY, until=SCRAPES[-1])
    assert hours_of(found) == {"steady": approx((SCRAPES[-1] - SCRAPES[0]) / HOUR)}
    assert "retention" in found["notes"][0]
    # Nodes that came and went before the oldest data leave no trace.
    [note] = report("usage", "--label", "node_name=cloud", since=-2 * DAY)["notes"]
    assert "retention" in note


def test_a_steady_node_is_read_from_a_few_samples(report, monkeypatch):
    read_in_full, at = [], PrometheusClient.at

    def noting(server, query, time):
        found = at(server, query, time)
        read_in_full.extend(found if "_over_time(gpuwarden_usage" in query else ())
        return found

    monkeypatch.setattr(PrometheusClient, "at", noting)
    found = report("usage", "--label", "instance=steady", "--label", "cluster=", since=600)
    assert (hours_of(found)["back"], read_in_full) == (4, [])


def test_the_scrapes_own_namespace_is_nobodys(report, prometheus):
    found = report("usage", "--by", "namespace")
    assert hours_of(found) == {"lab": 4, None: 1}
    assert "too many teams on k4" in found["notes"][1]
    assert hours_of(report("usage", "--by", "namespace", "--label", "namespace=lab")) == {"lab": 4}
    with pytest.raises(InputError, match="has no usage"):
        invoke(prometheus, "usage", "--by", "model", "--label", "namespace=gpu-operator")
    with pytest.raises(InputError, match="use 'gpuwarden report pod'"):
        invoke(prometheus, "usage", "--by", "namespace", "--label", "pod=agent-0")
    with pytest.raises(InputError, match="knows no namespace"):
        invoke(prometheus, "idle", "--by", "namespace", "--label", "pod=agent-0", until=3 * DAY)
    idle = report("idle", "--by", "pod", "--step", "5m", until=3 * HOUR)
    assert [(row["owner"], row["idle_ratio"]) for row in idle["ranking"]] == [
        ({"namespace": "web", "pod": "web-0"}, 0.9)
    ]


def test_models_are_listed_by_source_since_a_job_may_run_in_a_pod(report):
    found = report("usage", "--by", "model", "--label", "node_name=k2")
    assert [(row["owner"]["source"], row["gpu_hours"]) for row in found["rows"]] == [
        ("kubelet", 2),
        ("slurm", 2),
    ]
    assert "counts them twice" in found["notes"][0]


def test_the_error_names_a_grouping_that_has_usage(prometheus):
    with pytest.raises(InputError, match="try --by namespace"):
        invoke(prometheus, "usage", "--label", "node_name=k1")


def test_a_model_without_a_price_makes_no_cost_that_is_too_low(report):
    def costs(*prices):
        args = ("usage", "--by", "user", "--label", "node_name=cloud")
        found = report(*args, *(f"--price={each}" for each in prices))
        return found["rows"][0]["cost"], found["total"]["cost"], found["notes"]

    assert costs("h100=100", "A10=0.5") == costs("H100=100", "0.5") == (1.5, 1.5, [])
    assert costs("H100=100", "A10=0") == (1, 1, [])
    cost, total, (unpriced, unused) = costs("H100=100", "A100=2")
    assert (cost, total, A10 in unpriced, "A100" in unused) == (None, None, True, True)


@pytest.mark.parametrize("price", ["H100=2,50", "H100=$2", "=2", "H100", "H100=-1", "nan", "1e9"])
def test_a_bad_price_is_refused(price):
    with pytest.raises(InputError, match="not MODEL=AMOUNT"):
        parse_prices([price])


def test_the_most_exact_price_wins_and_a_tie_is_refused():
    prices = parse_prices(["1", "A100=2", "a100 sxm4-80GB=3", "PCIe=4"])
    models = ("Tesla T4", "NVIDIA A100-SXM4-40GB", "NVIDIA A100-SXM4-80GB")
    assert [price_of(each, prices).amount for each in models] == [1, 2, 3]
    with pytest.raises(InputError, match="its full name"):
        price_of("NVIDIA A100 80GB PCIe", prices)
    with pytest.raises(InputError, match="contradicts"):
        parse_prices(["H100=1", "h100=2"])


def test_the_table_and_the_csv_keep_names_as_text(prometheus):
    args = ("usage", "--label", "node_name=cloud", "--price", "2")
    table = invoke(prometheus, *args)
    lines = [" ".join(line.split()) for line in table.splitlines()]
    assert "cloud 1.00 0.25 0.75 0.00 100.00 Wh 2.00" in lines
    assert "Total 1.01 0.25 0.75 0.0100 101.00 Wh 2.02" in lines
    assert "[red]" in table
    assert "\x1b" not in table
    cloud, odd = csv.DictReader(io.StringIO(invoke(prometheus, *args, "--csv")))
    assert (cloud["account"], cloud["cost"]) == ("cloud", "2.0")
    assert (odd["account"][:3], odd["idle_gpu_hours"]) == ("'=x", "")


def test_idle_ranks_an_account_of_jobs_that_are_shorter_than_a_step(tmp_path):
    history, scrapes = Fleet(ORIGIN), range(0, 2 * HOUR, 15)
    jobs = [(start, start + 180) for start in range(60, 60 + HOUR, 180)]
    owner = {"source": "slurm", "user": "ada"}
    holds = [Hold(*job, owner | {"job_id": str(job[0]), "account": "short"}, 0.1) for job in jobs]
    history.board("a", [Device(holds)], scrapes)
    history.counter("a", account("short"), jobs, scrapes, busy=0.1)
    history.counter("b", account("long"), [(60, 60 + HOUR)], scrapes, busy=0.5)
    with Prometheus(tmp_path, history=history) as server:
        found = json.loads(invoke(server, "idle", "--by", "account", "--json"))
    assert (found["method"], found["step_seconds"]) == ("counters", 300)
    idle = [(row["owner"]["account"], row["idle_gpu_hours"]) for row in found["ranking"]]
    assert idle == [("short", 0.9), ("long", 0.5)]


def test_idle_uses_the_scrapes_only_where_there_are_no_counters(report):
    found = report("idle", "--by", "account", "--step", "5m", since=300, until=3 * HOUR)
    assert found["method"] == "both"
    for name in ("mixed", "old"):
        assert rows_of(found)[name]["gpu_hours"] == approx(2, abs=0.01)
        assert rows_of(found)[name]["idle_ratio"] == approx(0.75)
    by_job = report("idle", "--step", "5m", since=300, until=3 * HOUR)
    assert (by_job["method"], set(rows_of(by_job))) == ("scrapes", {"mixed", "old"})


def test_a_server_with_tight_limits_is_asked_in_smaller_parts(tmp_path):
    history = Fleet(ORIGIN)
    history.counter("a", account("a"), [(DAY, DAY + HOUR)], range(DAY, 2 * DAY, 60))
    with Prometheus(tmp_path, "--query.max-samples=200", history=history) as server:
        assert hours_of(json.loads(invoke(server, "usage", "--json"))) == {"a": 1}
