"""Inputs that once crashed a parser, were misread, or got a message that was of no use."""

import asyncio
import contextlib
import json
import os
import sqlite3
from pathlib import Path

import pytest

from gpuwarden.agent.config_file import read_config
from gpuwarden.agent.options import all_options
from gpuwarden.base.errors import InputError
from gpuwarden.base.yaml_files import read_yaml
from gpuwarden.cli.mig_files import read_layouts
from gpuwarden.dcgm_exporter.yaml_config import read_yaml_config
from gpuwarden.driver.known_gpus import load_gpus
from gpuwarden.health.file import HealthFile
from gpuwarden.health.kernel_log import KernelLog
from gpuwarden.host.processes import HostProcess, parse_cgroup
from gpuwarden.integrations.kubernetes.kubeconfig.credential_plugin import run_plugin
from gpuwarden.integrations.slurm.conf_syntax import ConfError, ConfReader
from gpuwarden.integrations.slurm.configuration import gres_order
from gpuwarden.integrations.slurm.gres_detail import parse_grants
from gpuwarden.integrations.slurm.job_records import parse_json, parse_text
from gpuwarden.integrations.slurm.past_jobs import parse_accounting
from gpuwarden.integrations.slurm.programs import ProgramError
from gpuwarden.integrations.web.config import parse_web_config
from gpuwarden.model.addresses import parse_device_name
from gpuwarden.model.health import HealthState
from gpuwarden.model.owners import Origin
from gpuwarden.repair.journal import Journal
from gpuwarden.repair.layout_requests import parse_layout
from gpuwarden.repair.program_fence import ProgramFence
from gpuwarden.reports.prices import parse_prices
from gpuwarden.usage.store_types import Selection
from rigs import usage_records
from rigs.slurm import jobs, record, write

STORED = Path(__file__).parent / "stored"
UUID = "0f3a1c2e-9b7d-4e61-8a55-1234567890ab"
PARSE = {option.name: option.parse for option in all_options().values()} | {"layout": parse_layout}
ACCOUNTED = "7|7|5001|alice|lab|gpu|100|200|2|gres/gpu=4|train|\n"
PARTED = "version: v1\nmig-configs:\n  a:\n  - devices: all\n    mig-enabled: true\n"


@pytest.fixture
def file(tmp_path):
    def save(text, name="file"):
        (tmp_path / name).write_text(text, encoding="utf-8")
        return tmp_path / name

    return save


def is_one_short_line(message):
    return str(message).isprintable() and len(str(message)) < 1000


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("devices", "g:1 2"),
        ("devices", "i:0\t1"),
        ("devices", f"M\u0130G-{UUID}"),
        ("interval", "1 5s"),
        ("layout", "1g.10gb@0 4"),
        ("layout", "1g.10gb" + "+me" * 5),
        ("dcgm-engine", "engine:65536"),
        ("listen", "a\0:9400"),
        ("xid-actions", "79=reset:\udcff"),
        ("xid-actions", "79=" + " " * 60_000 + "reset:\nx\0"),
    ],
    ids=lambda each: ascii(each[:20]),
)
def test_a_value_is_refused_rather_than_misread(name, text):
    with pytest.raises(InputError) as refusal:
        PARSE[name](text)
    assert is_one_short_line(refusal.value)


def test_other_blanks_still_mean_nothing():
    assert PARSE["devices"](" g : 1 , 2 - 3 ").boards == {1, 2, 3}
    assert PARSE["interval"]("1 m  30 s") == 90
    assert parse_layout("1g.10gb * 2 @ 4") == parse_layout("1g.10gb*2@4")


@pytest.mark.parametrize("text", ["!" * 60_000, "a\n!\udcff\u2028!"], ids=["long", "lines"])
def test_no_refusal_repeats_more_than_a_short_line(text):
    messages = []
    for parse in PARSE.values():
        try:
            parse(text)
        except InputError as error:
            messages.append(str(error))
    assert len(messages) > len(PARSE) / 2
    assert [each[:200] for each in messages if not is_one_short_line(each)] == []


def test_look_alike_letters_and_digits_are_not_taken():
    assert parse_device_name(f"m\u0131g-{UUID}") is None
    hashed = f"$2y$\u0661\u0660${'a' * 21}e{'a' * 31}"
    with pytest.raises(InputError, match="not a bcrypt hash"):
        parse_web_config({"basic_auth_users": {"a": hashed}})


@pytest.mark.parametrize(
    "text",
    ["a: 1\ninterval:\u00a05s", "a:\n\u00a0\u00a0b: 1", "a:\n-\u00a0b", "a:\n\u00a0 - b"],
)
def test_a_no_break_space_in_yaml_is_named(file, text):
    with pytest.raises(InputError, match=r"line 2: .*no-break space \(U\+00A0\)"):
        read_config(file(text))


@pytest.mark.parametrize(
    ("text", "cause"),
    [("a:\n\tb: 1", "a tab stands where YAML needs spaces"), ("é: 1\n```", "begin with '`'")],
)
def test_a_character_that_yaml_forbids_is_named(file, text, cause):
    with pytest.raises(InputError, match=f"line 2: .*{cause}"):
        read_config(file(text))


def test_a_no_break_space_that_is_no_syntax_is_taken(file):
    text = 'a: true\u00a0\nb: 5\u00a0GB # x:\u00a0y\nc: "x:\u00a0y"\nd: [x,\u00a0y]\n'
    assert read_yaml(file(text)) == {"a": True, "b": "5\u00a0GB", "c": "x:\u00a0y", "d": ["x", "y"]}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (r'a: "\ud800"', "invalid Unicode character escape|half a character"),
        (r'a: "\0"', "NUL"),
        ("a: 0x" + "f" * 4000, "a number is over"),
        ("a: 1" + ":1" * 400_000, "a number is over"),
        ("a: *" + "x" * 5000, "undefined alias"),
        (f"a: &a {'x' * 500_000}\nb: [{'*a,' * 10_000}]", "aliases"),
    ],
    ids=range(6),
)
def test_yaml_that_later_code_could_not_use(file, text, cause):
    with pytest.raises(InputError, match=cause) as refusal:
        read_yaml(file(text))
    assert is_one_short_line(refusal.value)


def test_json_may_spell_a_character_in_two_halves(file):
    assert read_yaml(file(json.dumps({"a": "\U0001f525"}))) == {"a": "\U0001f525"}


@pytest.mark.parametrize(
    ("count", "shown"),
    [("two", "'two'"), ("1.5", "'1.5'"), ("-1", "'-1'"), ("true", "'True'"), ("", "missing")],
)
def test_a_bad_count_in_a_mig_parted_file_is_named(file, count, shown):
    with pytest.raises(InputError, match=f"the count of '1g.10gb' is {shown}; give a whole number"):
        read_layouts(file(f"{PARTED}    mig-devices:\n      1g.10gb: {count}\n"), None)


def test_a_key_of_a_mig_parted_file_cannot_break_the_message(file):
    with pytest.raises(InputError, match="unknown field") as refusal:
        read_layouts(file(f'{PARTED}    "a\\n{"b" * 1000}": 1\n'), None)
    assert is_one_short_line(refusal.value)


def test_a_pattern_with_flags_that_clash(file):
    text = "version: 2\nmetrics:\n  overrides: [{match: '/(?a)(?u)/', window: 1s}]"
    with pytest.raises(InputError, match="is not a valid pattern"):
        read_yaml_config(file(text))


@pytest.mark.parametrize(
    "detail",
    [f"shard:{'9' * 400}(IDX:0)", "shard:1(-1/4,1/4)", "shard:1(1_0/4)", "gpu:\u0663(IDX:0)"],
    ids=range(4),
)
def test_slurms_counts_are_plain_digits(detail):
    with pytest.raises(ValueError, match="is not a count"):
        parse_grants(detail)


def test_records_that_no_controller_prints():
    with pytest.raises(ValueError, match="nested too deeply"):
        parse_json('{"x":' + "[" * 100_000, ["1"])
    with pytest.raises(ValueError, match="names no node"):
        parse_text(record(1, {",": "gpu:1(IDX:0)"}))
    with pytest.raises(ValueError, match="JobId"):
        parse_text(record("9" * 11, "gpu:1(IDX:0)"))


def test_a_job_without_a_user_is_not_nones():
    job = {"job_id": 1, "job_state": "RUNNING", "nodes": "a"}
    (found,) = parse_json(json.dumps({"jobs": [job]}), ["1"])
    assert found.allocation.user == ""


def test_a_huge_pid_in_scontrols_list_costs_only_its_row(hpc):
    write(hpc.slurm.programs / "pids", f"{'9' * 5000} 2 batch\n100 1 batch\n")
    hpc.slurm.answer(1, record(1, "gpu:1(IDX:1)"))
    hpc.start()
    assert jobs(hpc.cycle(2)) == [("1", "0")]


def test_no_device_gets_two_indexes():
    lines = [{"name": "gpu", "type": "a", "file": "/dev/nvidia[0-1]"}]
    assert len(gres_order("n", lines, "no_consume,gpu:a:2", {}).entries) == 2
    with pytest.raises(ValueError, match="both with and without a type"):
        gres_order("n", lines, "gpu:1,gpu:a:1", {})


@pytest.mark.parametrize(
    "text",
    ["Include a\0\x01b", f"ClusterName={'c' * 500_000}\nInclude {'%c' * 400_000}"],
    ids=["NUL", "billions"],
)
def test_an_include_that_can_name_no_file(file, text):
    with pytest.raises(ConfError) as refusal:
        ConfReader().lines(file(text))
    assert is_one_short_line(refusal.value)


def test_a_cgroup_that_repeats_the_start_of_a_pods():
    assert parse_cgroup(f"0::/{'kubepods' * 32_000}/pod{UUID}") == Origin(UUID)


def test_numbers_that_no_kernel_prints(tmp_path):
    write(tmp_path / "proc/1/status", f"PPid:\t{'9' * 5000}\n")
    assert HostProcess(tmp_path / "proc", 1).parent is None
    for text in ("inf", "nan", "-1", "9" * 400):
        write(tmp_path / "proc/uptime", f"{text} 1\n")
        assert KernelLog(tmp_path).uptime() is None


def damaged(name, old, new):
    text = (STORED / name).read_text()
    assert old in text
    return text.replace(old, new)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"count": 3', '"count": -3', "count is out of range"),
        ('"count": 3', f'"count": {"9" * 400}', "count is out of range"),
        ("500000", str(2**32 + 500_000), "power_limit is out of range"),
        ("1798187200.0", "1e308", "cleared_at is not a valid time"),
        ("xid_62", r"\u0000", "reason has a NUL"),
        ('"reset"', f'"a\\n{"b" * 5000}"', "Invalid enum value"),
    ],
    ids=range(6),
)
def test_health_states_that_no_agent_wrote_are_set_aside(file, caplog, old, new, cause):
    path = file(damaged("health-1.json", old, new))
    assert HealthFile(path, "first").load().state == HealthState()
    (message,) = caplog.messages
    assert cause in message
    assert is_one_short_line(message)
    assert not path.exists()


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        *(("nvtop", name, "outside the hooks' folder") for name in ("../x", "/x", "..", "")),
        ("nvtop", r"a\u0000", "stopped_hooks has a NUL"),
        ('"start": 2', f'"start": {2**64}', "start is out of range"),
        ('"stranded": {}', '"stranded": {"a": {"gpu": {"index": 0}, "setup": null}}', "UUID"),
    ],
)
def test_a_journal_that_no_agent_wrote_is_not_acted_on(file, caplog, old, new, cause):
    journal = Journal(file(damaged("repair-1.json", old, new)), "first")
    asyncio.run(journal.load())
    assert journal.state.repair is None
    assert cause in caplog.text


@pytest.mark.parametrize(
    "rest", ['"gpus": [{"index": -1}]}', '"x": ' + "[" * 100_000], ids=["index", "deep"]
)
def test_a_damaged_list_of_gpus_counts_as_empty(file, rest):
    path = file('{"version": 1, "boot_id": "first", ' + rest, "gpus.json")
    assert load_gpus(path, "first") == []


def test_a_pipe_in_place_of_a_state_file_does_not_hold_up_the_start(tmp_path, caplog):
    for name in ("gpus.json", "health.json"):
        os.mkfifo(tmp_path / name)
    assert load_gpus(tmp_path / "gpus.json", "first") == []
    assert HealthFile(tmp_path / "health.json", "first").load().state == HealthState()
    assert "not a regular file" in caplog.text


def test_a_price_may_end_in_any_blank():
    assert [each.amount for each in parse_prices(["H100=1\x1f"])] == [1]


def test_a_credential_plugin_that_prints_deep_json(file):
    plugin = {"apiVersion": "v1", "command": "cat", "args": [str(file('{"a":' * 100_000))]}
    with pytest.raises(InputError, match="printed no ExecCredential"):
        run_plugin(plugin, {})


@pytest.mark.parametrize(
    ("old", "new"),
    [("|100|", "|310|"), ("|200|", f"|{'9' * 18}|"), ("|5001|", f"|{2**32}|"), ("|2|", "|0|")],
)
def test_a_row_that_no_accounting_has_is_not_billed(old, new):
    (run,) = parse_accounting(ACCOUNTED.replace(old, new) + ACCOUNTED, "|")
    assert (run.uid, run.start, run.end, run.node_count) == (5001, 100, 200, 2)


def test_more_rows_of_accounting_than_the_limit_are_refused_at_once():
    assert next(parse_accounting(ACCOUNTED * 50_000, "|")).job_id == "7"
    with pytest.raises(ProgramError, match="over 50000 jobs"):
        next(parse_accounting(ACCOUNTED * 50_001, "|"))


def test_a_fences_file_cannot_choose_the_variables_of_the_program(file, caplog):
    text = (STORED / "fence-1.json").read_text().replace("GPUWARDEN_GPUS", "LD_PRELOAD")
    assert asyncio.run(ProgramFence(Path("unused"), file(text), None, None).find()) is None
    assert "it names a variable that lists no GPUs" in caplog.text


@pytest.mark.parametrize("figure", ["start", "end", "gpu_seconds", "energy_joules"])
def test_a_stored_record_with_an_impossible_figure_counts_as_damaged(tmp_path, figure):
    async def read():
        store = usage_records.new_store(tmp_path)
        await usage_records.save(store, [usage_records.record(1), usage_records.record(2)])
        with contextlib.closing(sqlite3.connect(store.path)) as database, database:
            change = "UPDATE finished SET json = json_set(json, ?, 1e308) WHERE job_id = '1'"
            database.execute(change, (f"$.{figure}",))
        with contextlib.closing(store):
            return await store.page(Selection(), 0)

    page = asyncio.run(read())
    assert ([each.owner["job_id"] for each in page.records], page.damaged) == (["2"], 1)
