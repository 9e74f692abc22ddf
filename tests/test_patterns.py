"""No pattern of a user's stalls the agent."""

import fnmatch
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuwarden.base.errors import InputError
from gpuwarden.base.patterns import Matcher
from gpuwarden.dcgm_exporter.flags import parse_flags
from gpuwarden.dcgm_exporter.source import ExporterSource
from gpuwarden.integrations.kubernetes.pods import reduce_pod
from rigs.agent import TIMEOUT, run
from rigs.settings import kubernetes_of

ALLOW = "--kubernetes-pod-label-allowlist-regex"


def allowed(*patterns):
    words = ["-k", "--kubernetes-enable-pod-labels", *(f"{ALLOW}={each}" for each in patterns)]
    source = ExporterSource(parse_flags(words, {}), {"KUBECONFIG": "unused"})
    return kubernetes_of(source.first).pod_labels


def kept(patterns, *keys):
    metadata = {"namespace": "ns", "name": "a", "uid": "1", "labels": dict.fromkeys(keys, "v")}
    return [key for key, _ in reduce_pod({"metadata": metadata}, patterns).labels]


@pytest.mark.timeout(TIMEOUT)
def test_a_pattern_that_would_backtrack_over_a_pods_label():
    assert kept(allowed("^(.*)*x$", "(a+)+b"), "a" * 63, "ax") == ["ax"]


def test_a_pattern_that_would_backtrack_over_a_fields_name(tmp_path):
    override = "{match: ['/((.*)*)*x/', '" + "[" * 16_000 + "]'], window: 1s}"
    (tmp_path / "c.yaml").write_text(f"version: 2\nmetrics: [{{overrides: [{override}]}}]")
    assert run("dcgm-exporter", "--config-file", tmp_path / "c.yaml", "-d=?").stderr.startswith(
        "gpuwarden: -d:"
    )


@pytest.mark.parametrize(
    ("pattern", "keys"),
    [
        ("^[[:alpha:]]+$", ["Team", "app"]),
        (r"^\pL+\z", ["Team", "app"]),
        (r"\Qa.b", ["a.b/c"]),
        ("^(?i)team|é?9", ["9", "Team"]),
        ("", ["9", "Team", "a.b/c", "app"]),
    ],
)
def test_the_allow_list_is_in_re2s_syntax(pattern, keys):
    assert kept(allowed(pattern), "app", "Team", "a.b/c", "9") == keys


@pytest.mark.parametrize(
    ("pattern", "keys"),
    [
        ("(?=app)", ["app"]),
        (r"^(?!a\.b/|Team).*", ["9", "app"]),
        ("^((?!am).)*$", ["9", "a.b/c", "app"]),
        (".*(?<!c)$", ["9", "Team", "app"]),
        (r"^app\Z", ["app"]),
        (r"(.)\1", ["app"]),
        ("(?x) T e", ["Team"]),
    ],
)
def test_syntax_that_only_python_has_works_too(pattern, keys):
    assert kept(allowed(pattern, "^none$"), "app", "Team", "a.b/c", "9") == keys


@pytest.mark.timeout(TIMEOUT)
@pytest.mark.parametrize(
    "slow",
    ["(.*)*x", "(a|aa)+x", ".*.*.*x", "(?:a|a.?)" * 40 + "x", "(?:){999999999}", "(?=(a+)+x)"],
)
def test_pythons_syntax_admits_nothing_where_it_could_stall(slow):
    words = ["--kubernetes-enable-pod-labels", "-k", f"{ALLOW}=(?!b){slow}"]
    found = ExporterSource(parse_flags(words, {}), {"KUBECONFIG": "unused"}).first
    assert kept(kubernetes_of(found).pod_labels, "a" * 63) == []
    assert "could take too long on Python's engine, so it matches no label" in found.warnings[0]


@pytest.mark.parametrize(
    "patterns",
    [
        ["a{1000}" * 21],
        ["a{1000}" * 3000],
        [f"{number}a{{1000}}" for number in range(21)],
        [r"(?i)\p{Any}" * 6],
        [r"\pL" * 201],
    ],
)
def test_patterns_that_are_too_large_are_refused(patterns):
    with pytest.raises(InputError, match=f"{ALLOW}: the patterns are too many or too complex"):
        allowed(*patterns)


def test_a_pod_whose_labels_would_take_too_long_gets_none(caplog):
    patterns = ["team", *(f"*{'?' * 100}{number}" for number in range(100))]
    assert kept(patterns, "team", "a") == ["team"]
    assert kept(patterns, "team", *(f"{'a' * 60}{number}" for number in range(100))) == []
    assert "the labels of the pod ns/a are left out" in caplog.text


@given(
    st.lists(st.sampled_from([*"ab./*?", "[ab]", "[!a]", "[a-c]"]), max_size=5).map("".join),
    st.text("abc./", max_size=5),
)
def test_a_shell_pattern_means_what_it_does_to_the_shell(pattern, name):
    assert Matcher([pattern]).matches(name) == fnmatch.fnmatchcase(name, pattern)


def test_re2_is_loaded_only_for_a_pattern():
    script = """import sys
from gpuwarden.dcgm_exporter.source import ExporterSource
from gpuwarden.integrations.kubernetes.pods import Matcher
ExporterSource({}, {})
for pattern in ("team", "team*"):
    print(Matcher([pattern]).matches("team"), "re2" in sys.modules)
"""
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert printed.split() == ["True", "False", "True", "True"]
