"""The chart and the agent agree on which settings are good. These need no cluster."""

import json
import re

import pytest

from chart import CHART, NAME, helm, render, variables
from gpuwarden.agent.options import _TAKEN_LABELS
from gpuwarden.agent.settings import load_settings
from gpuwarden.base.errors import InputError
from gpuwarden.integrations.kubernetes.settings import MAX_MPS_CLIENTS
from rigs.settings import plugin_of

REPAIR = {"enabled": True, "auto": True, "verifyScript": "#!/bin/sh"}
FEATURES = {"devicePlugin": {"enabled": True}, "repair": REPAIR}
UUID = "0123abcd-0123-4567-89ab-0123456789AB"

GOOD = {
    "interval": ["200ms", "1H", 3600, 0.2, " 1m 30.s ", ".1s100ms"],
    "reset-timeout": ["1s", 1, "1000h", "999ms1ms", "1000000us", "1000000000ns"],
    "verify-timeout": ["1s", "2h"],
    "usage": [True, "Off", 0],
    "usage-max-age": ["90d", 1],
    "usage-max-mib": [1, 256],
    "owner-totals": [True, "yes", 1],
    "pause-file": ["/var/lib/gpuwarden/pause"],
    "fence-command": ["/opt/fence"],
    "reset-wait": [0, "0s", "1h30m", "1w1.5d", "+1µs"],
    "devices": [
        "f",
        "g+i",
        "g:0, 2-3+i:0-6",
        ["g:0", 1],
        f"GPU-{UUID},mig-{UUID}",
        f"g:GPU-{UUID}",
    ],
    "gres-map": [0, [2, 3, "0.1"], "/dev/nvidia1, nvidia0", f"MIG-{UUID}"],
    "xid-actions": ["109=reset,", ["144-150 = Restart-App", "63=none:Row: remapped"], "13=inspect"],
    "issue-actions": ["hung=inspect,", ["Missing = Replace", "xid_13=restart-app"]],
    "expect-gpus": [8, "4"],
    "host-labels": ["node_name, Hostname", ["_a", "gpus"]],
    "names": ["classic", "current", "Both", ""],
    "slurm": ["auto", True, False, "OFF"],
    "strict": [True, False, "Yes", 1, 0, "off"],
    "node-name-from-pod": ["true"],
    "owner-labels": ["no"],
    "rename-shared": ["on"],
    "mig-strategy": ["mixed", "single"],
    "replicas": [1, 256, "256", "08", "199", "249"],
    "auto-reset-limit": [1, 256],
    "cdi-kind": ["k8s.device-plugin.nvidia.com/gpu"],
    "log-format": ["text", "json"],
    "log-level": ["debug", "info", "WARNING", "error", " info "],
}
# Apart, since helm does not come to the templates while the schema objects.
BAD_BY_SCHEMA = {
    "names": ["old", True],
    "slurm": ["yes", 1],
    "strict": ["maybe", 2],
    "node-name-from-pod": ["maybe"],
    "owner-labels": [-1],
    "rename-shared": [" "],
    "mig-strategy": ["none"],
    "replicas": [0, 257, "0", "257"],
    "auto-reset-limit": [0, 1.5],
    "expect-gpus": [0, "eight"],
    "usage": ["maybe"],
    "usage-max-mib": [0, 257],
    "cdi-kind": ["gpu"],
    "log-format": ["logfmt"],
    "log-level": ["warn"],
}
BAD_BY_TEMPLATE = {
    "interval": [5000, "100ms", "1h1ms", "1d", 0],
    "reset-timeout": ["999ms", 0, True],
    "verify-timeout": [0, "long"],
    "usage-max-age": [0, "ever"],
    "reset-wait": [-1, "1m30", "soon"],
    "devices": [0, "all", "g:", f"g:MIG-{UUID}", "g:10000"],
    "gres-map": ["0,,1", "gpu0"],
    "xid-actions": ["109", "109=restart", ["1=none", "x=reset"]],
    "issue-actions": ["hung", "hung=look"],
    "host-labels": ["a-b", "__a", "DCGM_x", ["a", "pod"]],
}


def rounds(table):
    """Group the values so that one run of helm tries a value of every setting."""
    return [
        {name: values[turn] for name, values in table.items() if turn < len(values)}
        for turn in range(max(map(len, table.values())))
    ]


def started(**values):
    return load_settings({}, variables(render(**values)) | {"NODE_NAME": "node"})


def complaint(settings):
    done = helm("template", NAME, CHART, values=FEATURES | {"settings": settings}, check=False)
    assert done.returncode == 1
    return done.stderr.partition("Error:")[2]


def text_of(value):
    if isinstance(value, list):
        return ",".join(map(str, value))
    return value if isinstance(value, str) else json.dumps(value)


@pytest.mark.parametrize("settings", rounds(GOOD))
def test_the_agent_starts_with_what_the_chart_takes(settings):
    found = started(**FEATURES, settings=settings)
    meant = load_settings({name: text_of(settings[name]) for name in ("interval", "devices")}, {})
    assert (found.interval, found.devices) == (meant.interval, meant.devices)
    assert plugin_of(found).replicas == int(settings["replicas"])


@pytest.mark.parametrize("settings", rounds(BAD_BY_SCHEMA) + rounds(BAD_BY_TEMPLATE))
def test_the_chart_refuses_what_would_end_the_agent(settings):
    for name, value in settings.items():
        with pytest.raises(InputError, match=f"--{name}:"):
            load_settings({name: text_of(value)}, {})
    assert set(re.findall(r"settings[./]([\w-]+)", complaint(settings))) == set(settings)


def test_it_knows_every_label_that_is_taken():
    said = complaint({"host-labels": sorted(_TAKEN_LABELS)})
    assert set(re.findall(r'cannot have "(\w+)"', said)) == _TAKEN_LABELS


@pytest.mark.parametrize(("limit", "of_1000"), [(3, 3), (100000, 100000), ("0.5%", 5), ("", 100)])
def test_the_quarantines_limit_arrives(limit, of_1000):
    found = started(quarantine={"enabled": True, "limit": limit}).repair
    assert (found.quarantine, found.quarantine_limit.of(1000)) == (True, of_1000)


def test_no_host_labels_means_none_and_not_the_default():
    assert started(settings={"host-labels": []}).hardware.host_labels == ()


@pytest.mark.parametrize("engine", ["tcp://dcgm.gpu-operator:5555", "[::1]", "unix:///run/dcgm"])
def test_each_form_of_engine_arrives_and_so_do_the_most_mps_clients(engine):
    found = started(
        dcgm={"enabled": True, "engine": engine},
        devicePlugin={"enabled": True, "mps": True},
        settings={"replicas": MAX_MPS_CLIENTS},
    )
    assert found.dcgm_engine == engine.rpartition("://")[2]
    assert plugin_of(found).replicas == MAX_MPS_CLIENTS
