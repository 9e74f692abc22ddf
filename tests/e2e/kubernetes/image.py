"""The Dockerfile's slim image, assembled without Docker from this machine's Python.

Its variables, its entrypoint and the commands that make its links are read from the Dockerfile.
"""

import json
import re
import shutil
import subprocess
import sys
import sysconfig
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

import gpuwarden
from cluster import HOME, busybox, import_image

REPOSITORY, TAG = "localhost/gpuwarden", "e2e"

_DOCKERFILE = Path(__file__).parents[3] / "Dockerfile"
_PATH = "/usr/local/bin:/usr/local/sbin:/usr/sbin:/usr/bin:/sbin:/bin"
_PYTHON = f"python{sysconfig.get_python_version()}"
_PACKAGES = f"/opt/gpuwarden/lib/{_PYTHON}/site-packages"
_OURS = f"{_PACKAGES}/gpuwarden"
_UNUSED = ("test", "site-packages", "dist-packages", "config-*", "idlelib", "*.opt-?.pyc")


def assemble():
    root = HOME / "image"
    _add_base(root)
    _add_package(root)
    _add_shared_libraries(root)
    _run(root, f"python -m venv --without-pip /opt/gpuwarden && python -m compileall -q {_OURS}")
    for command in instructions("RUN"):
        if "ln -s" in command:
            _run(root, command)
    (variables,), (entrypoint,) = instructions("ENV"), instructions("ENTRYPOINT")
    settings = {"Env": [f"PATH={_PATH}", *variables.split()], "Entrypoint": json.loads(entrypoint)}
    layer = subprocess.check_output(["tar", "--create", "--directory", root, "."])
    import_image(f"{REPOSITORY}:{TAG}", layer, settings)
    shutil.rmtree(root)


def instructions(kind, stage="base"):
    stages = _DOCKERFILE.read_text().replace("\\\n", "").split("\nFROM ")
    (text,) = (each for each in stages if each.partition("\n")[0].endswith(f" AS {stage}"))
    return re.findall(rf"^{kind} (.*)", text, re.MULTILINE)


def _run(root, command):
    chroot = [shutil.which("chroot"), root, "/bin/sh", "-c", command]
    subprocess.run(chroot, env={"PATH": _PATH}, check=True)


def _copy(source, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy2(source, target)


def _add_base(root):
    _copy(busybox(), root / "bin/busybox")
    for program in ("sh", "ln", "mkdir", "sleep", "cat", "touch"):
        (root / "bin" / program).symlink_to("busybox")
    for folder in ("usr/bin", "run", "var"):
        (root / folder).mkdir(parents=True)
    (root / "var/run").symlink_to("/run")
    _copy(Path(sys.executable).resolve(), root / "usr/local/bin" / _PYTHON)
    (root / "usr/local/bin/python").symlink_to(_PYTHON)
    shutil.copytree(
        sysconfig.get_path("stdlib"),
        root / "usr/local/lib" / _PYTHON,
        ignore=shutil.ignore_patterns(*_UNUSED),
    )


def _add_package(root):
    """Add gpuwarden with only its declared dependencies, so that an undeclared one fails."""
    packages = root / _PACKAGES.lstrip("/")
    shutil.copytree(
        Path(gpuwarden.__file__).parent,
        root / _OURS.lstrip("/"),
        ignore=shutil.ignore_patterns("__pycache__"),
    )
    for name in _dependencies("gpuwarden", ()):
        for file in metadata.files(name):
            if ".." not in file.parts and file.locate().exists():
                _copy(file.locate(), packages / file)
    script = Path(sys.executable).with_name("gpuwarden").read_text().partition("\n")[2]
    command = root / "opt/gpuwarden/bin/gpuwarden"
    command.parent.mkdir()
    command.write_text(f"#!/opt/gpuwarden/bin/python\n{script}")
    command.chmod(0o755)


def _dependencies(name, extras):
    found = set()
    for each in map(Requirement, metadata.requires(name) or ()):
        if not each.marker or any(each.marker.evaluate({"extra": x}) for x in ("", *extras)):
            found |= {each.name} | _dependencies(each.name, each.extras)
    return found


def _add_shared_libraries(root):
    binaries = [Path(sys.executable).resolve(), *root.rglob("*.so")]
    listing = subprocess.run(["ldd", *binaries], capture_output=True, text=True).stdout
    for library in set(re.findall(r"(/\S+) \(0x", listing)):
        if not Path(library).is_relative_to(root):
            _copy(library, root / library.lstrip("/"))
