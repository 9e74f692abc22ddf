"""Layouts in the forms in which users of mig-parted and the GPU Operator keep them."""

import json
import subprocess
import textwrap

import pytest

from gpuwarden.base.errors import InputError
from gpuwarden.cli.mig_files import read_layouts
from gpuwarden.model.control import LayoutRequest, SliceRequest
from rigs.agent import COMMAND, TIMEOUT, environment
from rigs.slurm import write


def layouts(name="halves", devices="all", wanted="3g.40gb: 2"):
    entry = f"{{devices: {devices}, mig-enabled: true, mig-devices: {{{wanted}}}}}"
    return f"version: v1\nmig-configs:\n  {name}:\n    - {entry}\n"


def config_map(text, key="config.yaml"):
    head = "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: layouts}\ndata:\n"
    return f"{head}  {key}: |\n{textwrap.indent(text, '    ')}"


HALVES = (LayoutRequest(None, True, (SliceRequest("3g.40gb", 2),)),)
OTHERS = "kind: ServiceAccount\n---\n" + config_map("grep mig-configs: [ \n", "check.sh")
AS_JSON = {"kind": "ConfigMap", "data": {"config.yaml": layouts()}}


@pytest.fixture
def read(tmp_path):
    def read(text, select=None):
        write(tmp_path / "file", text)
        return read_layouts(tmp_path / "file", select)

    return read


FORMS = {
    "a ConfigMap": config_map(layouts()),
    "a manifest": f"---\n{OTHERS}---\n{config_map(layouts())}---\n",
    "a document among others": f"{OTHERS}---\n{layouts()}",
    "kubectl's list in JSON": json.dumps({"kind": "List", "items": [AS_JSON]}),
    "the same one twice": f"{config_map(layouts())}---\n{config_map(layouts())}",
    "Helm values": "migManager:\n  config:\n" + textwrap.indent(config_map(layouts()), "    "),
    "JSON in a ConfigMap": config_map(
        '{"version": "v1", "mig-configs": {"a": [{"devices": "all", "mig-enabled": true, '
        '"mig-devices": {"3g.40gb": 2}}]}}'
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_layout_is_found_in(read, form):
    assert read(FORMS[form]) == HALVES


def test_select_chooses_among_the_layouts_of_a_manifest(read):
    both = f"{config_map(layouts('whole', wanted='7g.80gb: 1'))}---\n{config_map(layouts())}"
    assert read(both, "halves") == HALVES
    assert read(both, "whole")[0].slices == (SliceRequest("7g.80gb", 1),)
    with pytest.raises(InputError, match="choose one; give --select one of whole, halves"):
        read(both)


REFUSALS = {
    "neither mig-configs nor": OTHERS,
    "'config.yaml' in data, line 5: .*correct the YAML": config_map(layouts() + "  - ["),
    "'config.yaml' in data: it lacks 'version: v1'": config_map(layouts().replace("v1", "v2")),
    "defines 'halves' twice": f"{layouts()}---\n{config_map(layouts(wanted='7g.80gb: 1'))}",
    "holds GKE's layout beside another": f"{layouts()}---\nGPUPartitionSize: 1g.10gb",
    "over 8 layouts": "---\n".join(config_map(layouts(f"n{number}")) for number in range(9)),
}


@pytest.mark.parametrize("cause", REFUSALS)
def test_a_refusal_says_what_is_wrong_and_where(read, cause):
    with pytest.raises(InputError, match=cause):
        read(REFUSALS[cause])


def test_all_skips_a_card_without_mig_unless_it_is_named(fast_node):
    def apply(text, *gpus):
        write(fast_node.folder / "parted.yaml", text)
        return fast_node.run("mig", "apply", *gpus, "-f", fast_node.folder / "parted.yaml")

    fast_node.machine.create("h100,t4")
    for done in (apply(layouts(devices="[0, 1]")), apply(layouts(), 1)):
        assert (done.returncode, "has no MIG" in done.stderr, fast_node.layout()) == (2, True, "")
    done = apply(layouts(wanted="1g.10gb: 7"))
    assert (done.returncode, len(fast_node.gpu()["slices"])) == (0, 7)
    assert "GPU 1: skipped, since Tesla T4 has no MIG" in done.stdout
    fast_node.machine.create("t4")
    assert apply(layouts()).returncode == 0


def test_mig_parteds_flags_and_standard_input(repair_node):
    def apply(data, *flags):
        return subprocess.run(
            [COMMAND, "mig", "apply", *flags],
            input=data,
            env=environment(**repair_node.variables),
            capture_output=True,
            timeout=TIMEOUT,
        )

    repair_node.machine.create("h100")
    text = layouts() + "  off: [{devices: all, mig-enabled: false}]\n"
    assert apply(text.encode("utf-16"), "-f", "-", "-c", "halves").returncode == 0
    assert repair_node.layout() == "3g.40gb@0,3g.40gb@4"
    assert apply(text.encode(), "--config-file", "-", "--selected-config", "off").returncode == 0
    assert not repair_node.gpu()["mig"]
    assert b"standard input has neither" in apply(b"", "-f", "-").stderr
    assert b"standard input is larger than 1 MiB" in apply(b" " * 2**21, "-f", "-").stderr
