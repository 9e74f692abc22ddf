"""Whatever dcgm-exporter 4.9.0 starts on, `gpuwarden dcgm-exporter` starts on too."""

import os

import pytest

from gpuwarden.base.errors import InputError
from gpuwarden.dcgm_exporter import source
from gpuwarden.dcgm_exporter.flags import parse_flags, warning_about_ignored
from gpuwarden.dcgm_exporter.source import ExporterSource
from rigs.agent import COMMAND, run, wait_for
from rigs.settings import exporter_settings as settings
from rigs.settings import kubernetes_of, web_of

EXPORTER = (COMMAND, "dcgm-exporter")
HEAT = "DCGM_FI_DEV_GPU_TEMP"
EVERY_KEY = """version: 2
metrics:
  - name: site
    fields: [{name: DCGM_FI_DEV_GPU_TEMP, prometheus_type: gauge, help: Heat}]
    every: 4s
    overrides:
      - name: quick
        match: [DCGM_FI_DEV_GPU_TEMP]
        every: 2s
        sources: {dcgm: {watch: {max_keep_age: 3m, max_keep_samples: 7}}}
      - {match: [DCGM_EXP_XID_ERRORS_COUNT], window: 7m}
    entities:
      gpu: {policy: explicit, gpus: all, instances: null}
      switch: {indices: [1], links: none}
      cpu: {indices: all, cores: [2, 3]}
    enrichment: {kubernetes: false, container: auto, dra: false, hpc_jobs: false}
outputs:
  eu.fleet: {type: prometheus, schema: dcgm/v1, listen: "127.0.0.1:9411"}
sources:
  dcgm:
    hostengine: ""
    watch: {max_keep_age: 3m, max_keep_samples: 0}
    detect_bind_unbind: {enabled: false, every: 3s}
    cleanup_timeout: 1m
    embedded_log: {level: error, file: stdout}
  kubernetes:
    pod_resources_socket: /nowhere.sock
    gpu_id_type: device-name
    additional_resource_names: [example.com/gpu]
    virtual_gpus: false
    pod_uid: false
    pod_labels: {enabled: false, allow: []}
  container: {runtime_socket: /nowhere.sock}
  dra: {mode: kubernetes}
  hpc_jobs: {mapping_dir: /jobs, max_file_bytes: 900, max_job_id_bytes: 9, max_jobs_per_file: 3}
server:
  read_timeout: 3s
  write_timeout: 9s
  max_concurrent_scrapes: 2
  systemd_socket: false
  web_config_file: ""
  health_require_gpus: true
  profiling: false
observability: {metrics: {enabled: true}, logs: {format: text, level: info}}
debug_dump:
  enabled: true
  directory: /nowhere
  retention: 90m
  compression: false
  min_interval: 9s
  max_file_bytes: 9000
  max_total_bytes: 90000
  max_files: 3
"""


@pytest.fixture
def read(tmp_path):
    def settings_of(text, *words):
        (tmp_path / "config.yaml").write_text(text)
        return settings("--config-file", tmp_path / "config.yaml", *words)

    return settings_of


@pytest.mark.parametrize(
    ("flag", "variable"),
    [
        ("dump-min-interval", "DCGM_EXPORTER_DUMP_MIN_INTERVAL"),
        ("dump-max-file-bytes", "DCGM_EXPORTER_DUMP_MAX_FILE_BYTES"),
        ("dump-max-total-bytes", "DCGM_EXPORTER_DUMP_MAX_TOTAL_BYTES"),
        ("dump-max-files", "DCGM_EXPORTER_DUMP_MAX_FILES"),
        ("hpc-job-mapping-max-file-bytes", "DCGM_HPC_JOB_MAPPING_MAX_FILE_BYTES"),
        ("hpc-job-mapping-max-job-id-bytes", "DCGM_HPC_JOB_MAPPING_MAX_JOB_ID_BYTES"),
        ("hpc-job-mapping-max-jobs-per-file", "DCGM_HPC_JOB_MAPPING_MAX_JOBS_PER_FILE"),
        ("dcgm-cleanup-timeout", "DCGM_EXPORTER_DCGM_CLEANUP_TIMEOUT"),
    ],
)
def test_a_flag_or_variable_without_effect_is_named(flag, variable):
    assert settings(f"--{flag}", "3").warnings == (f"gpuwarden ignores these settings: --{flag}",)
    assert settings(**{variable: "3"}).warnings == (
        f"gpuwarden ignores these settings: {variable}",
    )


def test_every_key_of_version_2_is_known(read):
    found = read(EVERY_KEY, "--strict")
    assert (web_of(found).listen, found.interval) == (("127.0.0.1", 9411), 2)
    assert (found.hardware.options.xid_window_ms, found.hardware.options.requires_gpus) == (
        420_000,
        True,
    )
    assert (found.devices.all_boards, found.devices.all_slices) == (True, False)
    (notice,) = found.warnings
    assert all(key in notice for key in ("sources.dcgm.embedded_log", "debug_dump"))
    assert "detect_bind_unbind" not in notice, "it is off"


def test_every_key_of_version_1_is_known(read):
    text = """version: 1
metrics: {fields: [], enableExporterMetrics: true}
collection:
  retention: {maxAge: 1m, maxSamples: 3}
  watchGroups: [{name: a, interval: 1m, fields: ["*"], retention: {maxAge: 2m, maxSamples: 1}}]
server: {maxConcurrentScrapes: 3}
"""
    (notice,) = read(text, "--strict").warnings
    assert notice.endswith("collection.retention, server.maxConcurrentScrapes")


def test_a_refusal_uses_the_outputs_own_name(read):
    with pytest.raises(InputError, match=r"outputs\.fleet\.listen: 'x' is not an address"):
        read("version: 2\noutputs: {fleet: {listen: x}}")


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("collections: [{name: a}]", "'collections' is not a key of version 2"),
        ("author: me", "'author' is not a key"),
        ("metrics: [{evry: 1s}]", "'metrics.evry' is not a key of version 2 (did you mean every?)"),
        (
            f"metrics: [{{fields: [{{name: {HEAT}, prometheus_type: gauge, halp: x}}]}}]",
            "'metrics.fields.halp' is not a key of version 2 (did you mean help?)",
        ),
        ("metrics: [{entities: {gpu: {polcy: flex}}}]", "did you mean policy"),
        ("outputs: {a: {compress: true}}", "'outputs.a.compress' is not a key"),
        ("debug_dump: {enabled: false, max_fils: 1}", "did you mean max_files"),
        ("server: {tls: null}", "'server.tls' is not a key"),
    ],
)
def test_an_unknown_key_is_a_warning_and_under_strict_an_error(read, text, complaint):
    (warning,) = read(f"version: 2\n{text}").warnings
    assert complaint in warning
    with pytest.raises(InputError, match="leave out --strict"):
        read(f"version: 2\n{text}", "--strict")


@pytest.mark.parametrize(
    "text",
    [
        "version: 2\nserver: {web_confg_file: w.yml}",
        "version: 2\nserver: {webConfigFile: w.yml}",
        "version: 2\nserver: {config_file: w.yml}",
        "version: 2\nserver: {systemd_sockt: true}",
        "version: 2\nserver: {TLS: {x: y}}",
        "version: 2\nsrever: {web_config_file: w.yml}",
        "version: 2\nweb_config_file: w.yml",
        "version: 2\nbasic_auth_users: {a: b}",
        "version: 2\ndebug_dump: {server: {web_config_file: w.yml}}",
        "version: 2\noutputs: {a: {lisen: '127.0.0.1:1'}}",
        "version: 2\noutputs: {a: {host: 127.0.0.1}}",
        "version: 2\noutput: {a: {listen: '127.0.0.1:1'}}",
        "version: 2\nsources: {kubernetes: {pod_labels: {enabled: true, alow: [a]}}}",
        "version: 1\nserver: {web_config_file: w.yml}",
    ],
)
def test_an_unknown_key_that_may_be_a_security_setting_is_refused(read, text):
    with pytest.raises(InputError, match="may be a security setting; correct or remove it"):
        read(text)


def test_a_file_of_unknown_keys_is_the_wrong_file(read):
    def keys(count):
        return "version: 2\n" + "".join(f"k{number}: 1\n" for number in range(count))

    assert len(read(keys(100)).warnings) == 100
    with pytest.raises(InputError, match="too many unknown keys"):
        read(keys(101))


@pytest.mark.parametrize("words", ["no", "12:30", "010", "1.10", "2026-02-30", "="])
def test_text_stays_as_it_is_written(read, words):
    row = f"  - name: {HEAT}\n    prometheusType:\tgauge\t# tabs\n    help: {words}\n"
    assert read(f"version: 1\nmetrics:\n  fields:\n{row}").counters[0].help == words


@pytest.mark.parametrize(("word", "is_on"), [("y", True), ("On", True), ("N", False)])
def test_yamls_other_words_for_a_switch(read, word, is_on):
    found = read(f"version: 2\nserver: {{health_require_gpus: {word}}}")
    assert found.hardware.options.requires_gpus is is_on


@pytest.mark.parametrize("text", ["1500000us", "1500000µs", "1500000000ns", "+1.5s", "1s500000us"])
def test_gos_durations(read, text):
    assert read(f"version: 1\ncollection: {{interval: {text}}}").interval == 1.5


@pytest.mark.parametrize("text", ["+512", "0x200", "0512", "0o1000", "5_12"])
def test_gos_numbers(text):
    assert settings("-c", text).interval == 0.512


def test_a_leading_zero_is_decimal_with_a_warning_where_go_differs():
    found = settings("-c", "01000", "-x", "07", DCGM_EXPORTER_CLOCK_EVENTS_COUNT_WINDOW_SIZE="090")
    assert (
        found.interval,
        found.hardware.options.xid_window_ms,
        found.hardware.options.clock_window_ms,
    ) == (
        1,
        7,
        90,
    )
    (warning,) = found.warnings
    assert "-c: '01000' is 1000 ms here, but 512 ms to dcgm-exporter" in warning


def test_a_window_may_be_as_long_as_a_duration_of_go():
    assert settings("-x", 9_223_372_036_854).hardware.options.xid_window_ms == 9_223_372_036_854
    with pytest.raises(InputError, match="is not a valid time"):
        settings("-x", 9_223_372_036_855)


def test_gos_addresses(monkeypatch):
    monkeypatch.setattr("socket.getservbyname", lambda name, _: {"http": 80}[name])
    assert web_of(settings("-a", "[::1]:http")).listen == ("::1", 80)
    monkeypatch.undo()
    assert web_of(settings("-a", "localhost:")).listen == ("localhost", 0)
    assert web_of(settings("-a", "unused", "--web-systemd-socket")).systemd_socket
    assert settings("-r", "vsock://7:5555").dcgm_engine == "vsock://7:5555"


@pytest.mark.parametrize(
    ("match", "windows"),
    [
        ("/DCGM_EXP_(XID|CLOCK)_.*/", (1000, 1000)),
        ("/DCGM_EXP_XID_ERRORS_COUNT|CLOCK/", (1000, 300_000)),
        ("/DCGM_EXP_(?!XID).*/", (300_000, 1000)),
        ("/(?i)dcgm_exp_[[:alpha:]]{3}_errors_count/", (1000, 300_000)),
        ("/a(/", None),
        ("DCGM_EXP_[^X]*", (300_000, 1000)),
        ("DCGM_EXP_[W-Y]?D\\_*", (1000, 300_000)),
        ("DCGM_EXP_[X", None),
    ],
)
def test_a_match_is_for_the_whole_name_in_gos_syntax(read, match, windows):
    text = f"version: 2\nmetrics: [{{overrides: [{{match: ['{match}'], window: 1s}}]}}]"
    if windows is None:
        with pytest.raises(InputError, match="is not a valid pattern"):
            read(text)
    else:
        options = read(text).hardware.options
        assert (options.xid_window_ms, options.clock_window_ms) == windows


def test_an_expression_for_a_part_of_a_name_keeps_its_window_with_a_warning(read):
    whole = "{match: [DCGM_EXP_XID_ERRORS_COUNT], window: 2s}"
    found = read(f"version: 2\nmetrics: [{{overrides: [{whole}, {{match: /EXP/, window: 1s}}]}}]")
    assert (found.hardware.options.xid_window_ms, found.hardware.options.clock_window_ms) == (
        2000,
        1000,
    )
    (warning,) = found.warnings
    assert "'/EXP/' matches only a part of DCGM_EXP_CLOCK_EVENTS_COUNT" in warning


def test_version_1_looks_for_its_counters_in_the_working_directory_first(
    read, tmp_path, monkeypatch
):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    (tmp_path / "c.csv").write_text(f"{HEAT}, gauge, beside")
    one, two = "version: 1\nmetrics: {file: c.csv}", "version: 2\nmetrics: [{file: ' c.csv '}]"
    assert read(one).counters[0].help == "beside"
    (tmp_path / "work/c.csv").write_text(f"{HEAT}, untyped, here")
    assert [read(text).counters[0].help for text in (one, two)] == ["here", "beside"]


def test_a_job_folder_that_is_missing_under_auto_is_named(read, tmp_path):
    text = "version: 2\nmetrics: [{name: a}]\nsources:\n  hpc_jobs:\n"
    text += f"    mapping_dir: {tmp_path}/gone"
    assert "mapping_dir (the folder does not exist)" in read(text).warnings[0]


def test_the_stock_yaml_file_needs_no_file(tmp_path, monkeypatch):
    assert str(source.STOCK_CONFIG) == "/etc/dcgm-exporter/config.yaml"
    monkeypatch.setattr(source, "STOCK_CONFIG", tmp_path / "config.yaml")
    found = settings(DCGM_EXPORTER_CONFIG_FILE=str(tmp_path / "config.yaml"))
    assert "DCGM_FI_DEV_SM_CLOCK_HERTZ" in {each.name for each in found.counters}
    assert (kubernetes_of(found).socket, "stock settings" in found.warnings[0]) == (None, True)


@pytest.mark.parametrize(
    ("rows", "notice"),
    [("DCGM_FI_DEV_CONNECTX_HEALTH, gauge, x", "does not collect"), ("# none\n", "has no rows")],
)
def test_it_serves_though_no_counter_is_ours(serve, machine, tmp_path, rows, notice):
    machine.create("h100")
    (tmp_path / "c.csv").write_text(rows)
    agent = serve("-f", tmp_path / "c.csv", command=EXPORTER)
    assert not agent.until(lambda found: found.find("gpuwarden_device_up")).find(HEAT)
    assert notice in agent.log


@pytest.mark.parametrize("row", [f"{HEAT}, gague, x", "DCGM_FI_DEV_GPU_TMEP, gauge, x"])
def test_counters_that_are_only_mistakes_are_refused(tmp_path, row):
    (tmp_path / "c.csv").write_text(row)
    with pytest.raises(InputError, match="no usable row"):
        settings("-f", tmp_path / "c.csv")


def test_a_file_that_is_empty_at_a_reload_is_still_refused(tmp_path):
    (path := tmp_path / "c.csv").write_text(f"{HEAT}, gauge, x")
    started = ExporterSource(parse_flags(["-f", str(path)], {}), {})
    path.write_text("")
    with pytest.raises(InputError, match="no usable row"):
        started.read()


def test_false_after_a_switch_is_said_to_leave_it_on():
    assert "'false' has no effect and does not turn a switch off" in warning_about_ignored(
        ["false"]
    )


def test_words_after_the_flags_are_ignored_with_a_notice(serve, machine):
    machine.create("h100")
    agent = serve("-n", "true", "-f", os.devnull, command=EXPORTER)
    assert "Hostname" not in agent.until(lambda found: found.find(HEAT)).one(HEAT).labels
    assert "'true -f /dev/null' has no effect" in agent.log


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("-n true --web-config-file=w.yml", "'--web-config-file' would be ignored"),
        ("-n true -a 127.0.0.1:0", "'-a' would be ignored"),
        ("confg validate", "is not a command"),
        ("-n true config validate", "is not a command"),
    ],
)
def test_words_that_must_not_be_ignored(machine, tmp_path, words, cause):
    contained = {"GPUWARDEN_LISTEN": "127.0.0.1:0", "GPUWARDEN_STATE_DIR": tmp_path}
    done = run("dcgm-exporter", *words.split(), GPUWARDEN_SIM=machine.folder, **contained)
    assert (done.returncode, cause in done.stderr) == (2, True)


@pytest.mark.parametrize(("words", "status"), [(["--health-require-gpus"], 503), ([], 200)])
def test_health_without_gpus(serve, machine, words, status):
    agent = serve(*words, command=EXPORTER)
    agent.until(lambda found: found.find("gpuwarden_source_up", source="nvml"))
    assert agent.status("/health") == status
    machine.create("h100")
    agent.until(lambda found: found.find(HEAT))
    wait_for(lambda: agent.status("/health") == 200)


def test_under_a_simulated_machine_k_asks_for_the_usual_kubelet():
    def socket(*words, **environ):
        return kubernetes_of(settings(*words, GPUWARDEN_SIM="sim", **environ)).socket

    assert socket("-k") == kubernetes_of(settings("-k")).socket is not None
    assert socket("-k=false") is socket("-k", GPUWARDEN_KUBELET_SOCKET="off") is None
