"""Values of the released charts, and turning things off. These need no cluster."""

import pytest
import yaml

from chart import (
    CHART,
    NAME,
    RELEASED_VALUES,
    chart_with_defaults,
    helm,
    render,
    switches,
    variables,
)
from gpuwarden.agent.settings import load_settings
from gpuwarden.integrations.kubernetes import settings as kubernetes_settings

SCRIPT = "#!/bin/sh\n"
DEFAULTS = yaml.safe_load((CHART / "values.yaml").read_text())
# What depends on the switches.
DETAILS = {
    "driver": {"source": "operator", "managementDevice": False},
    "podMetadata": {"labels": ["team"]},
    "dcgm": {"engine": "dcgm:5555"},
    "devicePlugin": {"allocateBy": "cdi"},
    "repair": {"hooks": {"dcgm": SCRIPT}, "verifyScript": SCRIPT},
    "quarantine": {"limit": 3, "rebootScript": SCRIPT},
    "networkPolicy": {"apiServerPorts": [8443]},
    "webConfig": {"secretName": "web", "probes": "HTTPS"},
    "serviceAccount": {"name": "own"},
    "settings": {"mig-strategy": "mixed", "replicas": 2, "rename-shared": True, "cdi-kind": "a/b"},
}
DETAILS["settings"] |= {"mps-control": "/bin/true", "auto-reset-limit": 2, "verify-timeout": "1m"}
DETAILS["settings"] |= {"pause-file": "/pause", "fence-command": "/bin/true"}
DETAILS["settings"] |= {"usage": True, "usage-max-age": "1d", "owner-totals": True}


def with_all_on(defaults):
    """Return the values of a release that uses all that a chart with these defaults has."""

    def turned_on(value):
        if isinstance(value, dict):
            return {key: turned_on(each) for key, each in value.items()}
        return True if value is False else value

    values = turned_on(defaults)
    values.pop("image")
    for name in values.keys() & DETAILS.keys():
        values[name] |= {key: each for key, each in DETAILS[name].items() if key in values[name]}
    return values


ALL_ON = with_all_on(DEFAULTS) | {"settings": DETAILS["settings"]}
# Each of these turns something off, alone or with the other cause of a shared value.
OFF = [f"{path}=false" for path, is_on in switches(ALL_ON) if is_on]
OFF += ["repair.verifyScript=", "quarantine.rebootScript=", "webConfig.secretName=", "dcgm.engine="]
OFF += [f"quarantine.enabled=false,repair.{each}=false" for each in ("auto", "enabled")]


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Load the agent's settings from a pod's variables, with the files that the chart mounts."""
    (token := tmp_path / "token").touch()
    (script := tmp_path / "script").touch(0o755)
    monkeypatch.setattr(kubernetes_settings, "SERVICE_ACCOUNT_TOKEN", token)
    mounted = {"/etc/gpuwarden/hooks": str(tmp_path), "/etc/gpuwarden/web/web-config.yaml": ""}
    mounted |= {f"/etc/gpuwarden/scripts/{each}": str(script) for each in ("verify", "reboot")}

    def start(objects):
        given = {name: mounted.get(text, text) for name, text in variables(objects).items()}
        return load_settings({}, given | {"NODE_NAME": "node", "KUBERNETES_SERVICE_HOST": "unused"})

    return start


@pytest.fixture(scope="module")
def all_on():
    return render(**ALL_ON)


@pytest.mark.parametrize("assignments", OFF)
def test_turning_anything_off_works_and_the_agent_starts(start, all_on, assignments):
    objects = render("--is-upgrade", f"--set={assignments}", **ALL_ON)
    start(objects)
    # With repairs the pod has these rights anyway, and the switches do nothing else.
    is_covered = assignments.startswith(("placements", "hostProcesses"))
    assert (objects == all_on) == is_covered


@pytest.mark.parametrize("section", ["podMetadata", "dcgm", "devicePlugin", "repair", "quarantine"])
def test_a_feature_that_is_off_leaves_nothing_of_its_values(section):
    values = {section: ALL_ON[section] | {"enabled": False}, "settings": DETAILS["settings"].copy()}
    free = {key: each for key, each in values["settings"].items() if "usage" in key or "own" in key}
    assert render("--is-upgrade", **values) == render(settings=free)


def test_a_limit_without_automation_is_accepted_even_at_first_and_the_notes_say_so():
    flags = ("--dry-run=client", "--set=repair.enabled=true,repair.auto=false,quarantine.limit=3")
    notes = helm("install", NAME, CHART, *flags).stdout.partition("NOTES:")[2]
    assert "no effect now: quarantine.limit needs quarantine.enabled or repair.auto." in notes
    assert "admissionPolicy.enabled=true" in notes


@pytest.mark.parametrize("path", RELEASED_VALUES, ids=lambda path: path.stem)
def test_a_released_charts_values_still_work(start, tmp_path, path):
    released, reused = yaml.safe_load(path.read_text()), chart_with_defaults(path, tmp_path)
    assert render(chart=reused) == render()
    values = with_all_on(released)
    objects = render("--kube-version=1.28.0", "--is-upgrade", chart=reused, **values)
    assert start(objects).repair.auto_reset
    # Nothing that an older cluster, or whoever could install that chart, might lack.
    new_kinds = {"ValidatingAdmissionPolicy", "CustomResourceDefinition", "NetworkPolicy"}
    assert not new_kinds & {each["kind"] for each in objects}
    without_new_rights = render("--set=nodeEvents.pods=false", **values)
    assert objects == without_new_rights


def test_each_new_switch_can_be_set_on_top_of_the_oldest_values(tmp_path):
    released = dict(switches(yaml.safe_load(RELEASED_VALUES[0].read_text())))
    reused = chart_with_defaults(RELEASED_VALUES[0], tmp_path)
    for path in dict(switches(DEFAULTS)).keys() - released.keys():
        flags = ("--is-upgrade", f"--set=repair.enabled=true,{path}=true")
        assert render(*flags, chart=reused) == render(*flags), path
