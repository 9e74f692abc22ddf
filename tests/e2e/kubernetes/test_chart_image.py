"""The Dockerfile's two targets, as buildah builds them. test_helm.py runs the first in pods."""

import os
from pathlib import Path

import pytest

import gpuwarden
import image


@pytest.fixture(scope="module", autouse=True)
def is_in_the_rig():
    assert os.environ.get("E2E_ISOLATED") == "yes", "run these tests with 'make e2e'"


def test_the_image_has_the_commands_and_their_bytecode_but_no_sources_to_build_from():
    name = image.build(image.TAG)
    assert gpuwarden.__version__ in image.run_in(name, "gpuwarden", "--version")
    assert "cluster" in image.run_in(name, "kubectl-gpuwarden", "--help")
    image.run_in(name, "/opt/gpuwarden/bin/python", "-c", "import gpuwarden.cli.top_app")
    wanted = ("-name", "argparse.*.pyc", "-o", "-path", "*/gpuwarden/cli/__pycache__/main.*")
    assert len(image.run_in(name, "find", "/usr/local/lib", "/opt", *wanted).split()) == 2
    assert image.run_in(name, "find", "/", "-maxdepth", "1", "-name", "source") == ""


@pytest.mark.parametrize("folder", ["lib64", "lib/x86_64-linux-gnu", "lib/aarch64-linux-gnu"])
def test_the_dcgm_target_takes_only_dcgms_libraries_from_either_distribution(tmp_path, folder):
    (source := tmp_path / "usr" / folder).mkdir(parents=True)
    # Any library will do to be loaded, once it has DCGM's name inside, which is as long.
    library = next(Path("/usr/lib").glob("*/libutil.so.1")).read_bytes()
    (source / "libdcgm.so.4.5.2").write_bytes(library.replace(b"libutil.so.1", b"libdcgm.so.4"))
    (source / "libdcgm.so.4").symlink_to("libdcgm.so.4.5.2")
    modules = {"libdcgmmoduleprofiling.so.4", "libnvperf_dcgm_host.so"}
    for each in (*modules, "libc.so.6"):
        (source / each).touch()
    dcgm = image.image_of(tmp_path, "dcgm")
    name = image.build("dcgm", "--target=dcgm", f"--build-arg=DCGM_IMAGE={dcgm}")
    listing = ("/usr/local/lib", "-maxdepth", "1", "!", "-type", "d", "-printf", r"%f%l\n")
    found = set(image.run_in(name, "find", *listing).split())
    assert found == modules | {"libdcgm.so.4.5.2", "libdcgm.so.4" + "libdcgm.so.4.5.2"}
