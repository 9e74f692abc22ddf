# What tests/e2e/run needs to know to install the package without a network.

rig_path=$(dirname "$(command -v git)")
rig_namespaces=()

install_tools() {
  if ! cmp --silent requirements-dev.txt "$tools/wheels.done"; then
    rm -rf "$tools/wheels"
    .venv/bin/python - <<'PYTHON' >"$tools/wanted.txt"
import pathlib, tomllib
project = tomllib.loads(pathlib.Path("pyproject.toml").read_text())
print(*project["project"]["dependencies"], *project["build-system"]["requires"], sep="\n")
PYTHON
    .venv/bin/pip wheel --quiet --disable-pip-version-check --wheel-dir "$tools/wheels" \
      --requirement "$tools/wanted.txt" --constraint requirements-dev.txt
    cp requirements-dev.txt "$tools/wheels.done"
  fi
}

isolate() {
  mount -t tmpfs -o mode=755 tmpfs /run
  mkdir /run/e2e
}

launch() { "$@"; }
