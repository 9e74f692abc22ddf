"""dcgm-exporter's flags, variables and files."""

import asyncio
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuwarden.base.errors import InputError
from gpuwarden.dcgm_exporter.flags import FLAGS, SWITCH
from rigs.agent import run
from rigs.api import FakeApi
from rigs.settings import exporter_settings as settings
from rigs.settings import job_folder_of, kubernetes_of, slurm_of, web_of

ONE = """version: 1
metrics:
  fields:
    - name: DCGM_FI_DEV_GPU_TEMP
      prometheusType: Gauge
      help: Heat é
    - {name: DCGM_EXP_XID_ERRORS_COUNT, prometheusType: counter}
collection:
  interval: 1m30s
  watchGroups: [{name: slow, interval: 5m, fields: ["DCGM_FI_DEV_ECC_*"]}]
"""
TWO = """version: 2
metrics:
  - name: main
    every: 2s
    enrichment: {kubernetes: auto, container: false, hpc_jobs: false}
    entities: {gpu: {policy: explicit, gpus: [0, 2], instances: none}, cpu: {indices: all}}
    overrides:
      - {match: ["DCGM_EXP_XID_*"], window: 2m}
      - {match: [/CLOCK_EV/], window: 1s}
      - {match: [DCGM_FI_DEV_GPU_TEMP], every: 1s}
outputs: {prometheus: {type: prometheus, schema: dcgm/v1, listen: "127.0.0.1:9"}}
observability: {metrics: {enabled: false}, logs: {format: json, level: debug}}
sources:
  dcgm: {hostengine: "tcp://engine.example:5555"}
  kubernetes:
    pod_resources_socket: /x.sock
    pod_labels: {enabled: true, allow: ["^a{1,2}$", "(", "[[:alpha:]]"]}
  hpc_jobs: {mapping_dir: /jobs}
server: {max_concurrent_scrapes: 4, web_config_file: web.yml}
"""


@pytest.fixture
def file(tmp_path):
    def write(text, encoding="utf-8"):
        (tmp_path / "x").write_bytes(text.encode(encoding))
        return tmp_path / "x"

    return write


def test_the_defaults_are_dcgm_exporters():
    found = settings(NODE_NAME="n1")
    assert (web_of(found).listen, found.interval, len(found.counters)) == (("", 9400), 30, 26)
    assert (kubernetes_of(found).socket, slurm_of(found), found.dcgm_only) == (None, None, False)
    assert (found.hardware.options.host_labels, found.hardware.options.host_name) == (
        ("Hostname", "hostname"),
        "n1",
    )
    assert not found.warnings


@pytest.mark.parametrize(
    "words",
    ["-c 500", "--c=500", "-collect-interval 500", "--collect-interval=500", "-c 9 -c=500 --"],
)
def test_a_flag_in_any_spelling_overrides_its_variable_which_overrides_gpuwardens(words):
    environ = {"DCGM_EXPORTER_INTERVAL": "700", "GPUWARDEN_INTERVAL": "9s"}
    assert settings(*words.split(), **environ).interval == 0.5
    assert (settings(**environ).interval, settings(GPUWARDEN_INTERVAL="9s").interval) == (0.7, 9)


def test_an_interval_out_of_range_is_brought_into_it():
    found = [settings("-c", each) for each in (50, 7_200_000)]
    assert [each.interval for each in found] == [0.2, 3600]
    assert all("out of range" in each.warnings[0] for each in found)


def test_switches():
    assert (
        kubernetes_of(settings("-k")).socket
        == kubernetes_of(settings(DCGM_EXPORTER_KUBERNETES="T")).socket
    )
    assert kubernetes_of(settings("-k")).socket.name == "kubelet.sock"
    assert (
        kubernetes_of(settings("--kubernetes=false", DCGM_EXPORTER_KUBERNETES="1")).socket is None
    )
    assert (
        settings("-n").hardware.options.host_labels,
        settings("-rbmn").hardware.options.dashes_in_model,
    ) == ((), True)


def test_flags_without_effect_get_one_notice():
    ignored = [flag for flag in FLAGS.values() if not flag.help]
    words = [f"--{flag.name}" + "=x" * (flag.form != SWITCH) for flag in ignored]
    (notice,) = settings(*words).warnings
    assert all(f"--{flag.name}" in notice for flag in ignored)


@pytest.mark.parametrize(
    ("name", "first"),
    [
        ("dcp-metrics-included", "DCGM_FI_DRIVER_VERSION"),
        ("1.x-compatibility-metrics", "dcgm_sm_clock"),
    ],
)
def test_the_stock_paths_need_no_file(name, first):
    assert settings("-f", f"/etc/dcgm-exporter/{name}.csv").counters[0].name == first


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--colectors x", "did you mean collectors"),
        ("-f", "needs a value"),
        ("-k=maybe", "-k: 'maybe' is not a switch's value"),
        ("-c 30s", "-c: .*give milliseconds"),
        ("-a nowhere", "-a: .*not an address"),
        ("-d x", "-d: .*selector"),
        ("-r udp://a:2", "-r: .*not an engine's address"),
        ("-f /etc/dcgm-exporter/other.csv", "cannot read"),
        ("-m name", "not NAMESPACE:NAME"),
        ("-m a:b", "needs the API server"),
    ],
)
def test_bad_flags(words, cause):
    with pytest.raises(InputError, match=cause):
        settings(*words.split())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "text", [ONE, "---\n" + ONE.replace("\n", "\r\n")], ids=["plain", "windows"]
)
def test_version_1_as_people_save_it(file, text, encoding):
    found = settings("--config-file", file(text, encoding))
    assert [(e.name, e.kind, e.help) for e in found.counters] == [
        ("DCGM_FI_DEV_GPU_TEMP", "gauge", "Heat é"),
        ("DCGM_EXP_XID_ERRORS_COUNT", "gauge", "XID errors within the time window."),
    ]
    assert found.interval == 90
    assert "collection.watchGroups[0].interval applies to no field" in found.warnings[0]
    assert settings("--config-file", file(text), "-c", 1000).interval == 1


def test_version_2(file):
    found = settings("--config-file", file(TWO), KUBECONFIG="unused")
    assert (found.interval, web_of(found).listen, job_folder_of(found)) == (
        1,
        ("127.0.0.1", 9),
        None,
    )
    assert (found.devices.boards, found.devices.all_slices) == ({0, 2}, False)
    assert (found.hardware.options.xid_window_ms, found.hardware.options.clock_window_ms) == (
        120_000,
        1000,
    )
    assert (web_of(found).config_file, found.log_level) == (file(TWO).with_name("web.yml"), "debug")
    ignored = "server.max_concurrent_scrapes"
    assert f"gpuwarden ignores these settings: {ignored}" in found.warnings
    assert (found.dcgm_engine, found.dcgm_only) == ("engine.example:5555", True)
    assert (str(kubernetes_of(found).socket), found.hardware.options.with_dra) == ("/x.sock", True)
    assert [each.pattern for each in kubernetes_of(found).pod_labels] == ["^a{1,2}$", "[[:alpha:]]"]
    assert sum("matches no label" in each for each in found.warnings) == 1
    assert {"DCGM_FI_DEV_SM_CLOCK", "DCGM_FI_DEV_SM_CLOCK_HERTZ"} <= {
        e.name for e in found.counters
    }


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (ONE.replace("version: 1", ""), "begin it with 'version: 1'"),
        (ONE.replace("1m30s", "0s"), "collection.interval: '0s' is out of range"),
        (ONE.replace("1m30s", "30000"), "has no unit"),
        ("version: 2\noutputs: {a: {listen: ':1'}, b: {listen: ':2'}}", "2 entries; keep one"),
        (ONE.replace("metrics:", "metrics:\n  file: x"), "both a file and fields"),
        ("version: 1\nmetrics: [{file: a}, {file: b}]", "use version 2"),
        ("version: 2\nmetrics: [{fields: []}]", "fields is empty"),
        (TWO.replace("explicit", "flex"), "flex alone"),
        (TWO.replace("type: prometheus", "type: otlp"), "only prometheus"),
        (TWO.replace("match: [/CLOCK_EV/], ", ""), "has no match"),
        (
            "version: 1\na0: &a0 [x]\n"
            + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(30)),
            "aliases",
        ),
    ],
    ids=range(11),
)
def test_bad_yaml(file, text, cause):
    with pytest.raises(InputError, match=cause):
        settings("--config-file", file(text))


def test_the_counters_come_from_a_config_map(tmp_path, monkeypatch):
    async def scenario():
        api = FakeApi(tmp_path, monkeypatch)
        data = {"data": {"metrics": "DCGM_FI_DEV_GPU_TEMP, gauge, x"}}
        api.bodies["/api/v1/namespaces/ns/configmaps/good"] = data
        api.bodies["/api/v1/namespaces/ns/configmaps/bare"] = {}

        def read(name):
            return asyncio.to_thread(settings, "-m", f"ns:{name}", KUBECONFIG=str(api.kubeconfig))

        async with api.running(asyncio.Event().wait):
            assert [e.name for e in (await read("good")).counters] == ["DCGM_FI_DEV_GPU_TEMP"]
            for name, cause in (("bare", "no key 'metrics'"), ("gone", "does not exist")):
                with pytest.raises(InputError, match=cause):
                    await read(name)

    asyncio.run(scenario())


def test_help_and_version():
    assert "DCGM_EXPORTER_COLLECTORS" in run("dcgm-exporter", "-h").stdout
    assert run("dcgm-exporter", "-v").stdout == run("--version").stdout


@given(
    st.lists(
        st.sampled_from([*"-=c k1", "--", "-c", "-k", "-x", "-d", "-a", "=0", "g", "-o=f"]),
        max_size=5,
    )
)
def test_any_words_give_settings_or_a_refusal(words):
    try:
        found = settings(*words)
    except InputError:
        return
    assert found.interval == 30 or "-c" in words


KEYS = st.sampled_from(
    [
        "metrics",
        "fields",
        "name",
        "every",
        "collection",
        "interval",
        "enrichment",
        "dra",
        *("hpc_jobs", "entities", "gpu", "gpus", "overrides", "match", "window"),
        *("watchGroups", "switch", "indices"),
    ]
)
TREES = st.recursive(
    st.sampled_from([None, True, 3, "", "2s", "DCGM_FI_DEV_GPU_TEMP"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=2),
)


@given(st.sampled_from([1, 2]), st.dictionaries(KEYS, TREES, max_size=2))
def test_any_tree_gives_settings_or_a_refusal(tmp_path_factory, version, tree):
    (path := tmp_path_factory.getbasetemp() / "tree.json").write_text(
        json.dumps({"version": version} | tree)
    )
    try:
        found = settings("--config-file", path)
    except InputError:
        return
    assert found.counters
