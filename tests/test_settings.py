import socket

import pytest

from gpuwarden.agent.options import all_options
from gpuwarden.agent.settings import load_settings
from gpuwarden.base.errors import InputError
from rigs.settings import web_of


@pytest.fixture
def config(tmp_path):
    def write(text):
        (tmp_path / "x.yaml").write_text(text)
        return str(tmp_path / "x.yaml")

    return write


def test_a_flag_beats_a_variable_which_beats_the_file(config):
    environ = {"GPUWARDEN_CONFIG": config("interval: 3s")}
    assert load_settings({}, {}).interval == 5
    assert load_settings({}, environ).interval == 3
    assert load_settings({}, environ | {"GPUWARDEN_INTERVAL": ""}).interval == 3
    environ["GPUWARDEN_INTERVAL"] = "2s"
    assert load_settings({}, environ).interval == 2
    assert load_settings({"interval": "1s"}, environ).interval == 1


def test_every_option_works_all_three_ways(config, tmp_path):
    (tmp_path / "c.csv").write_text("DCGM_FI_DEV_GPU_TEMP, gauge, x")
    texts = {
        "listen": ":1",
        "interval": "1s",
        "counters": tmp_path / "c.csv",
        "devices": "g:1",
        "names": "both",
        "node-name": "010",
        "host-labels": "a,b",
        "host-root": tmp_path,
        "state-dir": tmp_path,
        "log-format": "json",
        "log-level": "debug",
        "demo": "yes",
    }
    texts |= {"kubelet-socket": "off", "kubeconfig": tmp_path / "c.csv", "pod-labels": "a,b/*"}
    texts |= {"pod-metadata": "true", "owner-labels": "true"}
    texts |= {"slurm": "on", "slurm-conf": "x", "slurm-bin": tmp_path, "gres-conf": "x"}
    texts |= {"gres-map": "1,0", "hpc-job-mapping-dir": "x", "node-name-from-pod": "on"}
    texts |= {"host-owners": "no", "container-runtime-socket": "x"}
    texts |= {"xid-actions": "31=reset", "kernel-log": "no", "node-events": "1"}
    texts |= {"issue-actions": "hung=inspect", "expect-gpus": 8}
    texts |= {"quarantine": "1", "quarantine-limit": "5%", "pause-file": "x", "auto-reboot": "1"}
    texts |= dict.fromkeys(("fence-command", "verify-command", "reboot-command"), "/x")
    texts |= {"verify-timeout": "1m", "restore-layout": "1", "gpu-operator": "1"}
    texts |= {"node-summary": "1", "repair-requests": "1"}
    texts |= {"usage": "no", "usage-max-age": "1d", "usage-max-mib": 1, "owner-totals": "1"}
    texts |= {"node-condition": "1", "device-plugin": "1", "cordon": "1", "fleet-namespace": "x"}
    texts |= {"auto-reset": "1", "auto-reset-limit": 1, "auto-reset-evict": "1", "reset-wait": "1s"}
    texts |= {"reset-timeout": "1s", "nvidia-smi": "x", "hooks-dir": tmp_path}
    texts |= {"strict": "1", "web-config-file": "x", "web-systemd-socket": "1"}
    texts |= {"dcgm": "on", "dcgm-engine": "/x", "dcgm-only": "1"}
    texts |= {"switch-devices": "g:1", "cpu-devices": "g"}
    of_plugin = {
        "device-plugin-dir": "x",
        "mig-strategy": "single",
        "replicas": 2,
        "sharing": "mps",
    }
    of_plugin |= {"rename-shared": "1", "allocate-by": "cdi", "cdi-kind": "a.b/c"}
    of_plugin |= {"driver-dir": "/x", "mps-pipe-dir": "/x", "mps-control": "x"}
    for option in all_options().values():
        text = str((texts | of_plugin)[option.name])
        api = {
            "KUBECONFIG": "elsewhere",
            "GPUWARDEN_DEVICE_PLUGIN": "1" * (option.name in of_plugin),
            "GPUWARDEN_QUARANTINE": "1" * (option.name == "auto-reboot"),
        }
        by_flag = load_settings({option.name: text}, api)
        assert by_flag != load_settings({}, api)
        assert by_flag == load_settings({}, api | {option.variable: text})
        for key in (option.name, option.key):
            assert by_flag == load_settings({"config": config(f"{key}: {text}")}, api)


def test_the_file_may_have_lists_blanks_and_document_marks(config):
    path = config("---\n# note\nhost-labels: [a, b]\ncounters:\n...\n---\n")
    assert load_settings({"config": path}, {}) == load_settings({"host-labels": "a,b"}, {})


@pytest.mark.parametrize(
    ("text", "seconds"), [("200ms", 0.2), ("0.2", 0.2), ("30", 30), ("1m30s", 90), (".5 S", 0.5)]
)
def test_durations(text, seconds):
    assert load_settings({"interval": text}, {}).interval == seconds


@pytest.mark.parametrize(
    ("flags", "address"),
    [
        ({}, ("", 9400)),
        ({"listen": "9500"}, ("", 9500)),
        ({"listen": "[::1]:80"}, ("::1", 80)),
        ({"demo": "true"}, ("127.0.0.1", 9400)),
        ({"demo": "true", "listen": ":9500"}, ("127.0.0.1", 9500)),
    ],
)
def test_addresses(flags, address):
    assert web_of(load_settings(flags, {})).listen == address


def test_the_nodes_name():
    assert load_settings({}, {}).node_name == socket.gethostname()
    assert load_settings({}, {"NODE_NAME": "a"}).node_name == "a"
    assert load_settings({"node-name": "b"}, {"NODE_NAME": "a"}).node_name == "b"


def test_host_labels_never_rename_our_own_families(node):
    node.machine.create("t4")
    node.start(host_labels="hostname")
    scrape = node.cycle()
    assert scrape.names(hostname="node") == {n for n in scrape.names() if n.startswith("DCGM")}
    assert scrape.names(node_name="node") == {n for n in scrape.names() if n.startswith("gpu")}


@pytest.mark.parametrize(
    ("name", "text", "hint"),
    [
        ("interval", "199ms", "200ms or more"),
        ("interval", "30000", "unit"),
        ("interval", "nan", "write 500ms, 5s"),
        ("interval", "-1s", "write 500ms, 5s"),
        ("interval", "1,5s", "write 500ms, 5s"),
        ("interval", "1.5.2s", "write 500ms, 5s"),
        ("listen", ":99999", "write :9400"),
        ("listen", "::1:9400", r"\[::1\]"),
        ("names", "new", "classic, current, both"),
        ("host-labels", "a-b", "not a label name"),
        ("host-labels", "gpu", "already has a meaning"),
        ("host-root", "/dev/null", "not a folder"),
        ("node-name", " ", "not a value"),
    ],
)
def test_a_bad_value_names_where_it_came_from_and_the_remedy(config, name, text, hint):
    variable = "GPUWARDEN_" + name.upper().replace("-", "_")
    with pytest.raises(InputError, match=f"^--{name}: .*{hint}"):
        load_settings({name: text}, {})
    with pytest.raises(InputError, match=f"^{variable}: .*{hint}"):
        load_settings({}, {variable: text})
    with pytest.raises(InputError, match=f"x.yaml, line 2: {name}: .*{hint}"):
        load_settings({"config": config(f"\n{name}: '{text}'")}, {})


@pytest.mark.parametrize(
    ("text", "hint"),
    [
        ("intervall: 1s", "line 1: 'intervall' is not an option .did you mean interval"),
        ("interval: 1s\ninterval: 2s", "line 2: interval is set twice"),
        ("interval: [1s", "line 1"),
        ("- interval", "write lines such as"),
        ("listen: {port: 1}", "nested"),
        ("host-labels: &a [*a]", "nested"),
        ("[a]: 1", "not an option"),
        ("a: \x01", "not usable YAML"),
        pytest.param("[" * 5000, "not usable YAML", id="deep"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(config, text, hint):
    with pytest.raises(InputError, match=hint):
        load_settings({"config": config(text)}, {})
