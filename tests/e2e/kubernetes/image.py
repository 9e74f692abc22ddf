"""The Dockerfile, built by buildah. Its base images are made from this machine's files."""

import re
import shutil
import subprocess
import sys
import sysconfig
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from cluster import HOME, TOOLS

REPOSITORY, TAG = "localhost/gpuwarden", "e2e"

_CHECKOUT = Path(__file__).parents[3]
_FOLDER = HOME / "buildah"
_PATH = "/usr/local/bin:/usr/local/sbin:/usr/sbin:/usr/bin:/sbin:/bin"
_PYTHON = f"python{sysconfig.get_python_version()}"
# Like the official image, the base has no bytecode.
_LEFT_OUT = ("test", "tests", "site-packages", "dist-packages", "config-*", "__pycache__")
_LEFT_OUT += ("idlelib", "lib2to3", "tkinter", "_tkinter*", "turtledemo", "ensurepip")
_PROGRAMS = ("sh", "ln", "mkdir", "sleep", "cat", "touch", "cp", "find", "ldconfig")


@cache
def assemble():
    """Build the Dockerfile's default target, and hand it to the cluster's containerd."""
    name, archive = build(TAG), _FOLDER / "image.tar"
    _buildah("push", name, f"docker-archive:{archive}:{name}")
    _run("ctr", "--namespace=k8s.io", "images", "import", "--snapshotter=native", archive)
    archive.unlink()


def build(tag, *options):
    """Build the Dockerfile and return the image's name. Builds share their finished steps."""
    name = f"{REPOSITORY}:{tag}"
    _buildah(
        *("build", "--layers", "--pull-never", "--isolation=chroot", f"--tag={name}"),
        *(f"--build-arg=PYTHON_IMAGE={_python_image()}", f"--volume={TOOLS}/wheels:/wheels:ro"),
        *options,
        _CHECKOUT,
    )
    return name


def run_in(name, *command):
    container = _buildah("from", "--pull-never", name).strip()
    return _buildah("run", "--isolation=chroot", container, "--", *command)


def image_of(folder, name):
    """Make an image that holds the folder's files."""
    container = _buildah("from", "scratch").strip()
    _buildah("add", container, folder, "/")
    _buildah("config", f"--env=PATH={_PATH}", container)
    _buildah("commit", "--rm", container, f"localhost/{name}")
    return f"localhost/{name}"


def _run(*command):
    done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def _buildah(*arguments):
    storage = (f"--root={_FOLDER}/root", f"--runroot={_FOLDER}/run", "--storage-driver=overlay")
    return _run("buildah", *storage, *arguments)


@cache
def _python_image():
    """Stand in for python:slim, with Debian's programs and a pip that looks only in /wheels."""
    root = _FOLDER / "python"
    for folder in ("usr/bin", "usr/lib", "usr/lib64", "usr/local/bin", "run", "var", "etc", "tmp"):
        (root / folder).mkdir(parents=True)
    links = {"bin": "usr/bin", "lib": "usr/lib", "lib64": "usr/lib64", "var/run": "/run"}
    for link, target in (links | {"usr/local/bin/python": _PYTHON}).items():
        (root / link).symlink_to(target)
    programs = {shutil.which(name): f"usr/bin/{name}" for name in _PROGRAMS}
    programs[sys.executable] = f"usr/local/bin/{_PYTHON}"
    for source, target in programs.items():
        shutil.copy(source, root / target)

    library, ignore = root / "usr/local/lib" / _PYTHON, shutil.ignore_patterns(*_LEFT_OUT)
    shutil.copytree(sysconfig.get_path("stdlib"), library, ignore=ignore)
    shutil.copytree(Path(find_spec("pip").origin).parent, library / "site-packages/pip")
    (root / "usr/local/bin/pip").write_text('#!/bin/sh\nexec python -m pip "$@"\n')
    (root / "usr/local/bin/pip").chmod(0o755)
    (root / "etc/pip.conf").write_text("[global]\nno-index = true\nfind-links = /wheels\n")
    (root / "etc/ld.so.conf").write_text("/usr/local/lib\n")

    # Wheels count on the C++ library too, which Debian's image has for apt.
    binaries = [*programs, *library.glob("lib-dynload/*.so"), find_spec("re2._re2").origin]
    listing = subprocess.run(["ldd", *binaries], capture_output=True, text=True).stdout
    for path in set(re.findall(r"(/\S+) \(0x", listing)):
        (root / path[1:]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, root / path[1:])
    name = image_of(root, "python")
    shutil.rmtree(root)
    return name
