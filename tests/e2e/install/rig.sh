# What tests/e2e/run needs to know to install the package without a network.

rig_path=$(dirname "$(command -v git)")
rig_namespaces=()

install_tools() {
  fetch_wheels
  # With these wheels, a folder stands in for the index of docs/offline-install.md.
  local index=$tools/index target own
  ! cmp --silent "$tools/wheels/.made-from" "$index/.made-from" || return 0
  rm -rf "$index"
  own=$(.venv/bin/python -c 'import sysconfig; print(sysconfig.get_python_version())')
  for target in "$own:$(uname -m)" 3.13:aarch64; do
    .venv/bin/pip download --quiet --disable-pip-version-check --dest "$index" --only-binary :all: \
      --python-version "${target%:*}" --platform={manylinux_2_28,manylinux2014}"_${target#*:}" \
      --requirement "$tools/wheels.txt" --constraint requirements-dev.txt
  done
  cp "$tools/wheels/.made-from" "$index"
}

isolate() {
  mount -t tmpfs -o mode=755 tmpfs /run
  mkdir /run/e2e
}

launch() { "$@"; }
